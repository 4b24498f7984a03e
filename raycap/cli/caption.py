"""`raycap caption`: check the user's files, then caption the photos and deliver the captions."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from raycap.cli.arguments import add_arguments, output_file, parsed_settings
from raycap.cli.caption_output import job_fingerprint, print_captions, with_sidecars, write_captions
from raycap.cli.checked import accepted_confidence, read_sample, with_acceptance
from raycap.cli.examples import read_examples
from raycap.cli.fill import fill
from raycap.cli.inference import CaptionFiles, captioner_for
from raycap.cli.inference_settings import CaptionInputs, CaptionSettings, ServedModelSettings
from raycap.cli.options import Commands, add_command
from raycap.data.readers.folders import find_photos
from raycap.data.results import OUTPUT_SUFFIXES, PAGE
from raycap.data.settings import DataSettings
from raycap.data.tags import read_facts, read_tags
from raycap.decoding.caption_constraints import Constraints
from raycap.errors import InputError
from raycap.evaluation.attributes import attribute_values
from raycap.files import local_path
from raycap.locations import Files, location
from raycap.models.folder import fact_columns
from raycap.text.forms import WordForms
from raycap.text.labels import Texts
from raycap.text.phrases import counted
from raycap.text.template import parse_template, template_columns
from raycap.text.wording import read_names

if TYPE_CHECKING:
    from raycap.models.generation import CaptionStream


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "caption", caption)
    search_or_sample = parser.add_mutually_exclusive_group()
    constraints = parser.add_argument_group("constraints", "A phrase stands for its plural and synonyms too.")
    groups = dict.fromkeys(("must", "never", "pattern", "synonyms"), constraints)
    groups |= dict.fromkeys(("beam_size", "sample"), search_or_sample)
    groups |= dict.fromkeys(ServedModelSettings.model_fields, parser.add_argument_group("server"))
    add_arguments(parser, CaptionSettings, groups)


def caption(arguments: Namespace) -> None:
    """Caption photos."""
    settings = parsed_settings(CaptionSettings, arguments)
    settings.check_server()
    if settings.template is not None:
        parse_template(settings.template)
    if settings.fill is not None:
        names = read_names(location(settings.names)) if settings.names else []
        constraints, examples = _read_constraints(settings), read_examples(settings)
        fill(settings, CaptionInputs(constraints, names, tags={}, facts={}, examples=examples))
        return

    with _warnings_shown():
        files = find_photos([location(text) for text in settings.photos])

    out = output_file(settings.out, OUTPUT_SUFFIXES) if settings.out else None
    verdicts = read_sample(settings, files)
    is_for_a_page = out and out.suffix.lower() == PAGE  # which is sorted by confidence
    if settings.precision or (is_for_a_page and not settings.server):
        settings = settings.model_copy(update={"confidence": True})
    if settings.workers and (settings.attention or settings.features or settings.sample):
        raise InputError("--attention, --features and --sample work in one process; leave out --workers.")

    inputs = CaptionInputs(
        constraints=_read_constraints(settings),
        names=read_names(location(settings.names)) if settings.names else [],
        tags=_read_tags(settings, files),
        facts=_read_facts(settings, files),
        examples=read_examples(settings),
    )
    sample = [verdict.photo for verdict in verdicts] if settings.precision else []
    generate = captioner_for(settings, inputs, sample)
    if verdicts:
        say = partial(print, file=sys.stderr)
        threshold = accepted_confidence(settings, generate, files, verdicts, say)
        if threshold is not None:
            generate = partial(with_acceptance, generate, threshold)
    if settings.is_for_one_file:
        generate = partial(_skipping_none, generate)

    job = job_fingerprint(settings, inputs, out) if out or settings.sidecars else ""
    with with_sidecars(settings, generate, files, out, job) as (generate, files):
        if out:
            count = write_captions(settings, generate, files, out, job)
            print(f"Wrote {counted(count, 'caption')} to {out}")
        else:
            print_captions(settings, generate, files)


def _skipping_none(generate: CaptionFiles, files: Files) -> "CaptionStream":
    from raycap.models.generation import refusal

    with closing(generate(files)) as captions:
        for caption in captions:
            if caption.problem:
                raise refusal(files[caption.name], caption.problem, caption.fix)
            yield caption


def _read_constraints(settings: CaptionSettings) -> Constraints:
    synonyms = WordForms.read(local_path(settings.synonyms)) if settings.synonyms else WordForms()
    if settings.sample and (settings.must or settings.never or settings.pattern):
        raise InputError("--sample cannot keep to constraints; leave it out.")
    return Constraints.parse(settings.must, settings.never, settings.pattern, synonyms)


def _read_tags(settings: CaptionSettings, files: Files) -> Texts:
    if not settings.tags:
        if settings.wording:
            raise InputError("--wording says how tags are worded; give --tags too.")
        return {}
    if settings.sample:
        raise InputError("--sample cannot keep to --tags; leave it out.")

    with _warnings_shown():
        tags = read_tags(settings.tags, files, settings.part(DataSettings), _columns_of_the_prompt(settings))
    untagged = len(files) - len(tags)
    if untagged > 0:
        _warn(f"{untagged:,} of {len(files):,} photos have no tag, and are captioned freely")
    return tags


def _read_facts(settings: CaptionSettings, files: Files) -> Texts:
    columns = settings.fact_columns
    if not columns:
        if settings.facts:
            raise InputError(
                "--facts needs attributes, or a {column} in the prompt or the template; leave it out."
            )
        return {}

    attributes = attribute_values(settings.run)
    facts: Texts = {}
    if settings.facts:
        with _warnings_shown():
            table = location(settings.facts)
            facts = read_facts(table, files, columns, settings.part(DataSettings), optional=attributes)
    elif unknown := [column for column in columns if column not in fact_columns(settings.run)]:
        option = "--template" if unknown[0] in template_columns(settings.template) else "--prompt"
        raise InputError(f"{option} names {{{unknown[0]}}}, which the model does not know; give --facts.")

    unseen = [column for column in columns if column not in attributes]  # a photo does not show these
    without_facts = len(files) - sum(any(values) for values in facts.values())
    if unseen and without_facts:
        _warn(f"{without_facts:,} of {len(files):,} photos have no {' or '.join(unseen)} from --facts")
    return facts


def _columns_of_the_prompt(settings: CaptionSettings) -> tuple[str, ...]:
    return settings.model_copy(update={"template": None}).fact_columns


@contextmanager
def _warnings_shown() -> Iterator[None]:
    """Prints Python's warnings as the command's own lines."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        _warn(str(warning.message))


def _warn(text: str) -> None:
    print(f"raycap: {text}.", file=sys.stderr)
