"""From what a user typed to checked settings. Options beat the config file, which beats the preset."""

import difflib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from raycap.data.settings import SCENES
from raycap.errors import InputError
from raycap.files import check_format, local_path, read_yaml
from raycap.locations import Location, location
from raycap.models.settings import HUB, split_sources
from raycap.recipes.presets import FEATURE_PRESETS, PRESETS, PS3_PRESETS, TRAIN_PRESETS
from raycap.recipes.settings import JobSettings, PS3Settings, TrainSettings
from raycap.runs.folder import CONFIG_FORMAT, flatten
from raycap.settings import Settings

S = TypeVar("S", bound=JobSettings)
_PATHS: dict[str, Callable[[str], Location]] = {"backbone.features": local_path}
_PATHS |= dict.fromkeys(("labels.words", "start", "learn_from", "synonyms", "wording"), location)
_DATA_SETS = ("data", "labelled", "unlabelled")
_FROM_ENVIRONMENT = {"workers": "RAYCAP_WORKERS", "wait_minutes": "RAYCAP_WAIT_MINUTES"}


def setting_fields(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting under its dotted name."""
    for name, info in kind.model_fields.items():
        if isinstance(info.default, Settings):
            yield from setting_fields(type(info.default), f"{prefix}{name}.")
        else:
            yield prefix + name, info


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


@dataclass(frozen=True)
class Request:
    options: dict[str, Any] = field(default_factory=dict)
    """By dotted name. Values may be text."""
    config: str | None = None
    out: str | None = None
    fixed: dict[str, Any] = field(default_factory=dict)
    """What the model that a run starts from decides."""

    @property
    def given(self) -> dict[str, Any]:
        return self._from_file() | self.options | self.fixed

    def resolve(
        self, kind: type[S], default_preset: str = "laptop", defaults: dict[str, Any] | None = None
    ) -> S:
        """`default_preset` counts where neither the user nor the data decides. `defaults` beat the preset."""
        names, given = [name for name, _ in setting_fields(kind)], self.given
        if issubclass(kind, TrainSettings) and isinstance(given.get("labelled"), str):
            given["labelled"] = [given["labelled"]]
        for name in given.keys() - names:
            guess = difflib.get_close_matches(name, names, n=1)
            fix = f"did you mean {guess[0]}?" if guess else "--help lists the settings."
            raise InputError(f"{self._source(name)}: no such setting; {fix}")
        preset = _chosen_preset(given) or default_preset
        if preset not in PRESETS:
            source = self._source("preset") if "preset" in given else "RAYCAP_PRESET"
            raise InputError(f"{source} is {preset}; choose one of {', '.join(PRESETS)}.")
        values = _preset_values(kind, preset, given) | (defaults or {})
        values = {name: value for name, value in values.items() if name in names}
        values |= {name: os.environ[key] for name, key in _FROM_ENVIRONMENT.items() if os.environ.get(key)}
        values |= given | {"preset": preset, "data": _data(given)}
        try:
            return kind.model_validate(_nest(_with_whole_paths(values, issubclass(kind, TrainSettings))))
        except ValidationError as error:
            raise InputError(self._explain(error)) from None

    def without_effect(self, settings: JobSettings) -> list[str]:
        """A line for the options that the mode ignores. A run's config file holds all, so it gets none."""
        lines = []
        if overruled := [
            name for name, value in self.options.items() if str(self.fixed.get(name, value)) != str(value)
        ]:
            lines.append(f"No effect, since --start decides them: {', '.join(map(option_name, overruled))}")
        for reason, unused in settings.unused().items():
            if names := [name for name in self.options if {name, name.partition(".")[0]} & set(unused)]:
                lines.append(f"No effect {reason}: {', '.join(map(option_name, names))}")
        return lines

    def leaves_preset_open(self) -> bool:
        return _chosen_preset(self.given) is None

    def _from_file(self) -> dict[str, Any]:
        if self.config is None:
            return {}
        path = location(self.config)
        values = {name.replace("-", "_"): value for name, value in flatten(read_yaml(path)).items()}
        check_format(path, values.pop("format", CONFIG_FORMAT), CONFIG_FORMAT)
        return values

    def _source(self, name: str) -> str:
        return option_name(name) if name in self.options or not self.config else f"{self.config}: {name}"

    def _explain(self, error: ValidationError) -> str:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":  # a rule over several settings
            return f"{name or 'Settings'}: {first['msg'].removeprefix('Value error, ')}."
        return f"{self._source(name)} is {first['input']}, but {first['msg'].replace('Input', 'it', 1)}."


def _data(given: dict[str, Any]) -> Any:
    """`raycap train` may have labelled photos alone."""
    if not given.get("data") and isinstance(given.get("labelled"), list | tuple) and given["labelled"]:
        return ()
    return given.get("data") or os.environ.get("RAYCAP_DATA") or SCENES


def _chosen_preset(given: dict[str, Any]) -> str | None:
    if "preset" in given:
        return str(given["preset"])
    return "demo" if _data(given) in (SCENES, [SCENES]) else os.environ.get("RAYCAP_PRESET") or None


def _preset_values(kind: type[JobSettings], preset: str, given: dict[str, Any]) -> dict[str, Any]:
    values = flatten(kind().model_dump())
    if issubclass(kind, TrainSettings):
        return values | flatten(TRAIN_PRESETS.get(preset, {}))
    values |= flatten(PRESETS[preset])
    if issubclass(kind, PS3Settings):
        values |= flatten(PS3_PRESETS.get(preset, {}))
    if given.get("draws") == "features":
        values |= flatten(FEATURE_PRESETS[preset])
    if given.get("captioned") or given.get("unlabelled"):
        values["beta1"] = 0.85
    return values


def _with_whole_paths(values: dict[str, Any], several: bool) -> dict[str, Any]:
    """Absolute, so that they mean the same to every process."""
    values = dict(values)
    for name in _DATA_SETS:
        if several:
            own = values[name] if isinstance(values[name], list | tuple) else [values[name]]
            values[name] = tuple(dict.fromkeys(_data_path(path) for path in own if path))
        elif values.get(name):
            values[name] = _data_path(values[name])
    values |= {name: str(place(str(values[name]))) for name, place in _PATHS.items() if values.get(name)}
    if str(values.get("base")).lower() == "none" and "base" in values:
        values["base"] = None
    for name in ("base", "backbone.name", "draws"):
        if (
            values.get(name)
            and (folder := Path(str(values[name])).expanduser()).joinpath("config.json").is_file()
        ):
            values[name] = str(folder.resolve())
    if values["captioner.vectors"]:
        sources = split_sources(str(values["captioner.vectors"]))
        values["captioner.vectors"] = ",".join(
            own if own.startswith(HUB) else str(local_path(own)) for own in sources
        )
    return values


def _data_path(path: object) -> str:
    return SCENES if path == SCENES else str(location(str(path)))


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, _, key = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[key] = value
    return nested
