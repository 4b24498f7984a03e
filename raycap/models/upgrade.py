"""What earlier releases stored, converted as it is read. No other module knows their formats.

| Written by   | Differs in                                                                             |
|--------------|----------------------------------------------------------------------------------------|
| Up to 0.4.0  | A model lists the settings of both kinds. Checkpoints have identities that were hashed |
|              | from the names of classes and fields. A base has a style, guessed kinds and captions   |
|              | to offer, and learnt its names in a `ps3` stage.                                       |
| Up to 0.3.0  | A run knows its photos by name and not by key, and has other defaults and stage names. |
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from raycap.data.readers.folders import Folder
from raycap.data.record import DataSet, Records
from raycap.data.split import BY_NAME, KEYS, MOST_VALIDATION, NAMES, NO_SPLIT, Split, read_split_file
from raycap.data.table import PhotoTable
from raycap.files import copy_file, fingerprint, read_json, read_yaml
from raycap.locations import Location, location, matching, stamps
from raycap.settings import flatten
from raycap.text.english import with_both_articles
from raycap.text.phrases import holds, joined
from raycap.text.repetition import has_a_template

# Models

_ONLY_WITH_A_BASE = ("base", "style", "naming", "siglip", "offers")
_OPENINGS_WITHOUT_CAPTIONS = ["", "A", "The"]
_ONLY_WITHOUT_A_BASE = ("backbone", "captioner", "text_encoder", "drawing", "channels", "names_once")


def model_settings(description: dict[str, Any]) -> dict[str, Any]:
    """The settings in a `model.json` of any format, less those of the other kind of model."""
    stored = description["settings"]
    unused = _ONLY_WITHOUT_A_BASE if stored.get("base") else _ONLY_WITH_A_BASE
    settings = {name: value for name, value in stored.items() if name not in unused}
    if settings.get("siglip"):
        settings["siglip"] = _name_and_revision(settings["siglip"])
    if settings.get("base") and description["format"] < 5:
        settings = _with_a_prior(settings)
    return settings


def _with_a_prior(settings: dict[str, Any]) -> dict[str, Any]:
    """The captions that it offered become its prior's. Of its style, the openings are still used."""
    style, offers = settings.pop("style", None) or {}, settings.pop("offers", ())
    if offers:
        # It had offers only where its captions repeat.
        settings["prior"] = {"captions": offers, "share": 0.3 if has_a_template(offers) else 0.98}
    if list(style.get("openings", _OPENINGS_WITHOUT_CAPTIONS)) != _OPENINGS_WITHOUT_CAPTIONS:
        settings["openings"] = with_both_articles(style["openings"])
    if settings.get("naming"):
        naming = settings["naming"]
        settings["naming"] = naming | {
            "encoder": _name_and_revision(naming["encoder"]),
            "names": {key: _name(stored) for key, stored in naming["names"].items()},
            "is_in_prompt": True,
            "is_subject": True,
        }
    return settings


def _name(stored: dict[str, Any]) -> dict[str, Any]:
    """A name that was always written with its kind gets that as its wording."""
    name = {
        field: value for field, value in stored.items() if field not in ("is_plural", "is_opaque", "instead")
    }
    wording, kind = stored["phrases"][0], stored["kind"]
    if stored["is_opaque"] and not holds(wording, kind):
        name["phrases"] = [joined(wording, noun) for noun in kind]
    return name


def _name_and_revision(backbone: dict[str, Any]) -> dict[str, Any]:
    return {"name": backbone["name"], "revision": backbone.get("revision")}


# Settings

RETIRED_SETTINGS = (
    "reward",
    "labels.source",
    "labels.words",
    "labels.count",
    "labels.stems",
    "ps3.contrast",
    "ps3.name_weight",
    "control_learning_rate",
    "teacher.share",
    "teacher.ridge",
    "teacher.memory",
)
"""A stored `config.yaml` may have them, though its job no longer does."""

_CHANGED_DEFAULTS = (
    "adversarial.",
    "alpha",
    "backbone.",
    "beta",
    "captioned",
    "captions_per_image",
    "control",
    "damsm.",
    "gamma",
    "gan.",
    "matching.",
    "pick",
    "picture_size",
    "ps3.batch_size",
    "ps3.steps",
    "samples",
    "search.max_words",
    "turbo.",
    "xe.",
)
"""The starts of the names of the settings whose defaults have changed since 0.3.0 or 0.4.0."""


def setting_name(stored_name: str) -> str:
    return re.sub(r"^loop\.", "scst.", stored_name)


def kept_settings(out: str | None) -> dict[str, Any]:
    """Defaults that the run in this folder must keep, since its checkpoints were trained with them."""
    run = _run_of_an_earlier_release(out)
    if run is None:
        return {}
    stored = {setting_name(name): value for name, value in flatten(read_yaml(run / "config.yaml")).items()}
    kept = {name: value for name, value in stored.items() if name.startswith(_CHANGED_DEFAULTS)}
    # Its pre-training has seen every captioned photo, so none is left to measure the loop's judges on.
    return {"picture_size": 0, "judges.held_out": 0.0, "turbo.unlabelled_ratio": 3} | kept


def keeps_its_own_plan(out: str | None) -> bool:
    """Whether the run in this folder goes on with its own split and defaults."""
    return _run_of_an_earlier_release(out) is not None


# Splits


def read_split(folder: Location) -> Split:
    """Of a run, or of one of its models."""
    for place in (folder, folder.parent):
        if (place / KEYS).is_file():
            return read_split_file(place / KEYS)
        if (place / NAMES).is_file():
            names = read_split_file(place / NAMES)
            return _split_by_name(names.trained_on, names.set_aside)
    return NO_SPLIT


def kept_split(out: str | None, data: DataSet) -> Split:
    """The split that the run in this folder must keep. Any other run makes its split anew."""
    run = _run_of_an_earlier_release(out)
    if run is None:
        return NO_SPLIT
    if (run / KEYS).exists() or (run / NAMES).exists():
        return read_split(run)._replace(inherited=True)

    # Up to 0.2.0 a run stored no split, but drew it like this.
    photos = [] if data.names_validation else data.records
    names = [photo.id for photo in photos if photo.captions and photo.split == "train"]
    if not names:
        return NO_SPLIT
    names.sort(key=lambda name: fingerprint(["validation", unicodedata.normalize("NFC", name)]))
    count = min(max(len(names) // 10, 1), MOST_VALIDATION)
    return _split_by_name(trained_on=names[count:], set_aside=names[:count])._replace(inherited=True)


def _split_by_name(trained_on: Iterable[str], set_aside: Iterable[str]) -> Split:
    return Split(
        frozenset(BY_NAME + name for name in trained_on), frozenset(BY_NAME + name for name in set_aside)
    )


def _run_of_an_earlier_release(out: str | None) -> Location | None:
    """The run in this folder, or a sweep's control, if an earlier release began it.

    A run that 0.4.0 finished has nothing to go on with, so it is planned anew.
    """
    if not out:
        return None
    control = location(out) / "trials" / "control"
    run = control if control.is_dir() else location(out)
    if (run / KEYS).exists():
        return run if read_split(run).inherited or _was_stopped_by_0_4(run) else None
    return run if (run / "checkpoints").is_dir() else None


def _was_stopped_by_0_4(run: Location) -> bool:
    if not (run / "checkpoints").is_dir() or read_yaml(run / "config.yaml").get("format", 1) > 1:
        return False
    return not ((run / "run.json").exists() and read_json(run / "run.json").get("finished"))


# Checkpoints


class StageToResume(NamedTuple):
    name: str
    identity: str
    steps: int
    networks: Collection[str]
    """Those that it trains."""
    after: Collection[str]
    """The stages that it starts from."""
    is_trained: bool
    is_control: bool
    vocabulary_size: int
    """0 for a pretrained base."""
    completions: Location
    """The folder of its rounds of offline completions."""
    completion_files: Sequence[str]
    """The names that the files of one round have."""


class RunInputs(NamedTuple):
    """What a job would learn from now."""

    table: PhotoTable
    trained_on: Records
    files: Collection[Location]
    """The other files that its settings name."""


def adopt_checkpoints(run: Location, stages: Sequence[StageToResume], inputs: RunInputs) -> None:
    """Give the checkpoints of an earlier release the identities that their stages have now.

    The caller has found the settings unchanged. An old identity cannot be computed again to check the
    rest, so the files must be older than the run's last start. Otherwise the stages start again.
    """
    config = read_yaml(run / "config.yaml")
    if config.get("format", 1) > 1 or not (run / "checkpoints").is_dir() or _has_other_data(run, inputs):
        return

    for file in matching(run / "checkpoints", "*loop*.safetensors"):
        copy_file(file, file.with_name(file.name.replace("loop", "scst")))

    # The stages after `xe` have changed for a base with a tagger. What they finished is still of use.
    taught_names = config.get("base") and config.get("tagger") and (run / "completions").is_dir()

    adopted = set[str]()
    for stage in stages:
        may_be_stale = stage.is_control and config.get("no_control")  # the last start did not look at it
        if stage.is_trained and adopted.issuperset(stage.after) and not may_be_stale:
            has_changed = bool(taught_names) and stage.name != "xe"
            if _adopt_stage(run, stage, only_finished=has_changed):
                adopted.add(stage.name)


def _adopt_stage(run: Location, stage: StageToResume, only_finished: bool) -> bool:
    from raycap.models.weights import peek_state, read_tensors, replace_state

    has_keys = (run / KEYS).exists()
    files = matching(run / "checkpoints", f"{stage.name}.safetensors")
    if not only_finished:
        files += matching(run / "checkpoints", f"{stage.name}-{'[0-9]' * 8}.safetensors")
    is_adopted = False
    for file in files:
        state = peek_state(file)
        if state is None:
            continue
        networks = [read_tensors(file, name) for name in stage.networks]
        if not all(networks):  # the stage trained fewer networks then
            continue
        if stage.vocabulary_size and _vocabulary_sizes(networks) - {stage.vocabulary_size}:
            return False
        if not has_keys:  # completions under way were for rows in another order
            for worker in state.get("workers", ()):
                worker["feed"] = {"orders": []}
        identity = {"format": 1, "identity": stage.identity, "key": "adopted"}
        replace_state(file, {"step": stage.steps} | state | identity)
        is_adopted = True

    if is_adopted and has_keys:
        _adopt_completions(stage)
    return is_adopted


def _vocabulary_sizes(networks: Sequence[dict[str, Any]]) -> set[int]:
    return {len(tensors[key]) for tensors in networks for key in tensors if key.endswith("embedding.weight")}


def _adopt_completions(stage: StageToResume) -> None:
    """A round's files are named by the stage's identity. They are read as one, so any may get any name."""
    for folder in matching(stage.completions, "round-*"):
        files = matching(folder, "*.jsonl")
        if len(files) == len(stage.completion_files):
            for file, name in zip(files, sorted(stage.completion_files), strict=True):
                if file.name != name:
                    copy_file(file, folder / name)


def _has_other_data(run: Location, inputs: RunInputs) -> bool:
    table = inputs.table
    config = read_yaml(run / "config.yaml")
    other_runs = [location(config[name]) for name in ("start", "learn_from") if config.get(name)]
    files = list(inputs.files)
    files += [folder / "model.json" for other in other_runs for folder in (other, other / "model")]
    photo_files = set[Location]()
    for source in table.sources:
        path = location(source.source)
        if source.records[0].path or path.is_file():  # and not a prepared set, which never changes
            photo_files.update(record.path for record in source.records if record.path)
            files += [path, *Folder(path).files.values()]

    if (run / KEYS).exists():
        # Keys show any change to a photo. A folder's time shows that a text file has gone.
        now = table.earlier.joined(Split.of(inputs.trained_on, table.of_split("val")))
        has_other_photos = read_split(run)._replace(inherited=now.inherited) != now
        if not other_runs:  # `now` has the run's own split too, so it does not show that a photo has gone
            has_other_photos |= not {photo.key for photo in table.photos}.issuperset(
                key for key in now.trained_on if not key.startswith(BY_NAME)
            )
        files = [file for file in files if file not in photo_files] + list(
            {file.parent for file in photo_files}
        )
    else:
        names = {BY_NAME + record.id for source in table.sources for record in source.records}
        # The split of a run that goes on from another lists that one's photos too.
        has_other_photos = not other_runs and not names.issuperset(read_split(run).trained_on)
        files += photo_files

    last_start = (run / "config.yaml").stat().st_mtime_ns
    return has_other_photos or any(stamp.st_mtime_ns > last_start for stamp in stamps(files).values())
