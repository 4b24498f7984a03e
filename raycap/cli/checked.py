"""`raycap caption --checked`: what the user's answers to a random sample show of all the captions."""

import re
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from raycap.cli.inference import CaptionFiles
from raycap.cli.inference_settings import CaptionSettings, ChooseSettings
from raycap.data.readers.corrections import Verdict, read_verdicts
from raycap.data.record import some_names
from raycap.engine.request import option_name
from raycap.errors import InputError, Say
from raycap.files import fingerprint
from raycap.locations import Files, Location, location
from raycap.models.folder import StoredModel, holds_a_model

if TYPE_CHECKING:
    from raycap.metrics.precision import Check
    from raycap.models.generation import CaptionStream

_RANDOM_SAMPLE = re.compile(r"random (?P<count>\d+) of (?P<photos>\d+) by (?P<model>\w+)")
_CHANGE_THE_CAPTIONS = (
    "beam_size",
    "sample",
    "prompt",
    "tags",
    "facts",
    "names",
    "must",
    "never",
    "pattern",
    "template",
    "max_characters",
)
_MOST_GROWTH = 1.1
"""A sample still speaks for an archive that has grown by this factor."""
_DRAW_ANOTHER = "draw one with `raycap choose PHOTOS --model RUN --random`"


def random_sample_tag(settings: ChooseSettings, count: int, photos: int) -> str:
    """What a page writes into each row of its table."""
    return f"random {count} of {photos} by {_version_of(settings)}"


def _version_of(settings: CaptionSettings | ChooseSettings) -> str:
    """Of the model. A served one writes otherwise with other examples."""
    run = settings.run
    version = StoredModel.of(run).version if run and holds_a_model(run) else fingerprint(run)
    if settings.server:
        examples = [str(location(path)) for path in settings.examples if path != settings.run]
        version = fingerprint([version, settings.model, settings.server, settings.server_pictures, examples])
    return version[:12]


def read_sample(settings: CaptionSettings, files: Files) -> list[Verdict]:
    """Refuses one that says nothing fair about this model's captions of these photos."""
    if not settings.checked:
        if settings.precision:
            raise InputError(f"--precision needs --checked, with your answers to a sample; {_DRAW_ANOTHER}.")
        return []
    for name in _CHANGE_THE_CAPTIONS:
        if getattr(settings, name):
            raise InputError(
                f"{option_name(name)} gives other captions than those you checked; leave it out."
            )
    if settings.precision and not settings.out:
        raise InputError("--precision adds the column `accepted` to a file; give --out.")

    table = location(settings.checked)
    verdicts = read_verdicts(table)
    _check_is_a_whole_random_sample(table, verdicts, _version_of(settings), len(files))
    strangers = [verdict.photo for verdict in verdicts if verdict.photo not in files]
    if strangers:
        raise InputError(
            f"{table}: has photos that are not among these, such as {some_names(strangers, 3)}; "
            "give the folder that its sample was drawn from."
        )
    return verdicts


def _check_is_a_whole_random_sample(
    table: Location, verdicts: Sequence[Verdict], version: str, photos: int
) -> None:
    tags = {verdict.sample for verdict in verdicts}
    sample = _RANDOM_SAMPLE.fullmatch(tags.pop()) if len(tags) == 1 else None
    if not sample:
        raise InputError(f"{table}: is not of one random sample, so it would mislead; {_DRAW_ANOTHER}.")
    if sample["model"] != version:
        raise InputError(f"{table}: checks the captions of another model; {_DRAW_ANOTHER}.")
    if photos > _MOST_GROWTH * int(sample["photos"]):
        then = int(sample["photos"])
        raise InputError(f"{table}: was drawn from {then:,} photos, not these {photos:,}; {_DRAW_ANOTHER}.")
    answered = len({verdict.key for verdict in verdicts})
    if not answered == len(verdicts) == int(sample["count"]):
        raise InputError(
            f"{table}: has {len(verdicts)} answers for the {sample['count']} photos of its sample, and "
            "a part of one is not random; tick or correct each photo on the page, and save again."
        )


def accepted_confidence(
    settings: CaptionSettings, generate: CaptionFiles, files: Files, verdicts: Sequence[Verdict], say: Say
) -> float | None:
    """Says what share is right. With --precision, returns the least confidence of an accepted caption."""
    from raycap.metrics.precision import RISK, least_confidence, more_checks_needed, right_share_interval

    right = sum(verdict.verdict == "right" for verdict in verdicts)
    low, high = right_share_interval(right, len(verdicts))
    say(
        f"You found {right} of {len(verdicts)} captions right, so about {right / len(verdicts):.0%} "
        f"of all are (95% interval {low:.0%} to {high:.0%})."
    )
    if not settings.precision:
        return None

    checks = _with_confidences(generate, files, verdicts)
    wanted = f"at least {settings.precision:.0%} are right, with {1 - RISK:.0%} confidence"
    threshold = least_confidence(checks, settings.precision)
    if threshold is not None:
        share = sum(check.confidence >= threshold for check in checks) / len(checks)
        say(
            f"Captions with a confidence of {threshold:g} or more are accepted: about {share:.0%}. "
            f"Of those, {wanted}."
        )
        return threshold

    more = more_checks_needed(checks, settings.precision)
    advice = "More checks are unlikely to help; train on these corrections, or ask for less."
    if more:
        advice = f"About {more:,} more checks might show it: draw a sample with --count {len(checks) + more}."
    say(f"No caption is accepted, since the sample does not show of any part that {wanted}. {advice}")
    return float("inf")


def with_acceptance(generate: CaptionFiles, threshold: float, files: Files) -> "CaptionStream":
    with closing(generate(files)) as captions:
        for caption in captions:
            yield caption._replace(accepted=(caption.confidence or 0.0) >= threshold)


def _with_confidences(generate: CaptionFiles, files: Files, verdicts: Sequence[Verdict]) -> list["Check"]:
    from raycap.metrics.precision import Check

    is_right = {verdict.photo: verdict.verdict == "right" for verdict in verdicts}
    with closing(generate({name: files[name] for name in is_right})) as captions:
        return [Check(caption.confidence or 0.0, is_right[caption.name]) for caption in captions]
