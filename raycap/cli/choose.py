"""`raycap choose`: the photos to caption next, or a fair sample to check a model on."""

import hashlib
import heapq
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from rich.console import Console

from raycap.cli.arguments import add_arguments, output_file, parsed_settings
from raycap.cli.checked import random_sample_tag
from raycap.cli.examples import read_examples
from raycap.cli.inference import CaptionFiles, captioner_for
from raycap.cli.inference_settings import CaptionInputs, CaptionSettings, ChooseSettings, ServedModelSettings
from raycap.cli.options import Commands, add_command
from raycap.cli.served import ServedCaptioner
from raycap.data.annotations import ANNOTATIONS, read_annotations_of
from raycap.data.attribute_columns import saved_table_column
from raycap.data.readers.folders import find_photos
from raycap.data.readers.output import is_output, remember
from raycap.data.record import Record, Records, each_readable, skipped_lines
from raycap.data.results import PAGE, encoded
from raycap.decoding.caption_constraints import UNCONSTRAINED
from raycap.errors import InputError
from raycap.files import writing
from raycap.locations import Files, Location, location
from raycap.models import upgrade
from raycap.models.folder import holds_a_model, model_folder
from raycap.runs.terminal import Terminal
from raycap.text.phrases import counted, counted_subject

MOST_COMPARED = 8000
"""Of a larger archive, a random sample of this size is looked at."""
_AT_ONCE = 256

_Row = dict[str, Any]


class Answered(NamedTuple):
    """The keys of the photos that a model has learnt from."""

    captioned: frozenset[str] = frozenset()
    in_any_way: frozenset[str] = frozenset()


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "choose", choose)
    server = dict.fromkeys(ServedModelSettings.model_fields, parser.add_argument_group("server"))
    add_arguments(parser, ChooseSettings, server)


def choose(arguments: Namespace) -> None:
    """Choose the photos whose captions and names would teach most."""
    settings = parsed_settings(ChooseSettings, arguments)
    settings.check_examples()
    if settings.server and not settings.model:
        raise InputError("--server needs --model, with the name of a model that it has.")
    out = output_file(settings.out, {PAGE, ".csv"})
    if out.is_file() and out.stat().st_size and not (settings.overwrite or is_output(out)):
        raise InputError(f"{out}: is there already, and is not as raycap wrote it; give another --out.")
    files = find_photos([location(text) for text in settings.photos])
    drafts, examples = _drafting(settings, len(files))
    answered = _answered(settings.run, examples)
    terminal = Terminal(Console(file=sys.stderr))

    wanted = settings.count if settings.random else MOST_COMPARED
    photos = list(islice(_in_random_order(files, settings.seed, answered.captioned, terminal), wanted))
    if not photos:
        raise InputError("The model has learnt a caption for each photo that can be read; give other photos.")

    if settings.random:
        rows: dict[str, _Row] = {photo.id: {} for photo in photos}
    else:
        if len(photos) == MOST_COMPARED < len(files):
            terminal.say(f"Looking at a random {MOST_COMPARED:,} of the {len(files):,} photos")
        rows = _covering_rows(settings, photos, examples, answered, terminal, len(files))
    if drafts:
        rows = _with_drafts(settings, drafts, rows, files, terminal)

    _write(settings, rows, files, out)
    print(f"Wrote {counted(len(rows), 'photo')} to {out}")


def _drafting(settings: ChooseSettings, photos: int) -> tuple[CaptionFiles | None, Records]:
    """With a served model's examples. Its server is tried now, before the archive is embedded."""
    if not settings.model:
        return None, ()
    how = CaptionSettings(
        model=settings.model,
        photos=(),
        device=settings.device,
        threads=settings.threads,
        confidence=not settings.server,
        **dict(settings.part(ServedModelSettings)),
    )
    inputs = CaptionInputs(UNCONSTRAINED, names=(), tags={}, facts={}, examples=read_examples(how))
    if not settings.server:
        return captioner_for(how, inputs), ()
    served = ServedCaptioner(how, inputs, siglip=settings.tagger)
    served.announce(min(settings.count, photos))
    return served, inputs.examples


def _answered(model: str, examples: Records) -> Answered:
    """`examples` are those of a served model."""
    keys = frozenset(photo.key for photo in examples)
    return Answered(*(keys | of_the_model for of_the_model in _answered_by(model)))


def _answered_by(model: str) -> Answered:
    if not (model and holds_a_model(model)):
        return Answered()
    run = model_folder(location(model)).parent
    if not (run / ANNOTATIONS).is_file():  # a model's folder by itself says only which photos it has seen
        return Answered(in_any_way=upgrade.read_split(model_folder(location(model))).trained_on)
    photos = read_annotations_of(run, ()).photos
    return Answered(
        captioned=frozenset(photo.key for photo in photos if photo.captions),
        in_any_way=frozenset(photo.key for photo in photos if photo.is_annotated),
    )


def _in_random_order(
    files: Files, seed: int, left_out: frozenset[str], terminal: Terminal
) -> Iterator[Record]:
    """Each readable photo once, with its key. Only those that are asked for are read.

    A photo's place depends on its name alone, so a grown archive gets mostly the same, cached, photos.
    """
    order = [
        (hashlib.blake2b(f"{seed}/{name}".encode(errors="replace")).digest()[:8], name) for name in files
    ]
    heapq.heapify(order)
    seen = set(left_out)
    while order:
        names = [heapq.heappop(order)[1] for _ in range(min(_AT_ONCE, len(order)))]
        photos, unreadable = each_readable([Record(name, files[name], "train") for name in names], _as_seen)
        for line in skipped_lines(unreadable):
            terminal.say(line)
        for photo in photos:
            if photo.key not in seen:
                seen.add(photo.key)
                yield photo


def _as_seen(photo: Record) -> Record:
    return photo.with_key().with_sidecar_rotation()


def _covering_rows(
    settings: ChooseSettings,
    photos: Records,
    examples: Records,
    answered: Answered,
    terminal: Terminal,
    archive_size: int,
) -> dict[str, _Row]:
    from raycap.cli.choose_embeddings import embed, what_it_knows
    from raycap.tagging import choice

    known = what_it_knows(settings, examples, terminal)
    scale = archive_size / len(photos) if len(photos) == MOST_COMPARED else 1
    photos, embeddings = embed(settings, known, photos, terminal)
    is_answered = [photo.key in answered.in_any_way for photo in photos]

    rows: dict[str, _Row] = {}
    for chosen in choice.choose(embeddings, settings.count, known.captioned, known.named, is_answered):
        rows[photos[chosen.photo].id] = {
            "stands_for": round(scale * chosen.stands_for),
            "similar": [photos[index].id for index in chosen.similar],
        }
    if len(rows) < settings.count:
        photos_differ = counted_subject(len(rows), "photo", "differs", "differ from each other and")
        terminal.say(f"Only {photos_differ} from those with a caption")
    return rows


def _with_drafts(
    settings: ChooseSettings, generate: CaptionFiles, rows: dict[str, _Row], files: Files, terminal: Terminal
) -> dict[str, _Row]:
    """Their confidence is left out, since it would sway who checks a sample."""
    with_drafts = {}
    with closing(generate({name: files[name] for name in rows})) as drafts:
        for draft in drafts:
            if draft.problem:
                terminal.say(f"Skipped {draft.name}: {draft.problem}")
                continue
            with_drafts[draft.name] = rows[draft.name] | {"caption": draft.text, "names": list(draft.names)}
            if draft.attributes:
                with_drafts[draft.name]["attributes"] = dict(draft.attributes)
            if not settings.random:
                with_drafts[draft.name]["doubtful"] = list(draft.doubtful)
    if not with_drafts:
        raise InputError(f"{settings.model}: wrote no draft, for the reasons above.")
    return with_drafts


def _write(settings: ChooseSettings, rows: dict[str, _Row], files: Files, out: Location) -> None:
    from raycap.evaluation.review import ReviewPage

    sample = random_sample_tag(settings, len(rows), len(files)) if settings.random else "chosen"
    page = ReviewPage(out, files, settings.run, sample=sample)
    cards = [{"image_id": name, "caption": "", **row, **page.columns(name)} for name, row in rows.items()]

    content = (
        page(cards, True) if out.suffix.lower() == PAGE else encoded(list(map(_table_row, cards)), ".csv")
    )
    remember(hashlib.sha256(content).hexdigest())
    with writing(out) as scratch:
        scratch.write_bytes(content)
    page.tidy()


def _table_row(card: _Row) -> _Row:
    """To be filled in like a saved table. A draft has its own column, so that it is never learnt."""
    row = {"image": card["image_id"], "caption": "", "key": card.get("key"), "names": ""}
    if "stands_for" in card:
        row["stands_for"] = card["stands_for"]
    if card["caption"]:
        row["draft"] = card["caption"]
    for attribute, value in card.get("attributes", {}).items():
        row[saved_table_column(attribute)] = ""
        row[f"draft_{attribute}"] = value
    return row
