"""From what a user typed to checked settings. Options beat the config file, which beats the preset."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from raycap.cluster.slots import from_environment
from raycap.data.settings import SCENES
from raycap.engine.settings import JobSettings
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.models.upgrade import RETIRED_SETTINGS
from raycap.runs.folder import read_settings
from raycap.settings import NamesAPath, Settings, flatten, nested

S = TypeVar("S", bound=JobSettings)
_PRESETS = get_args(JobSettings.model_fields["preset"].annotation)


def setting_fields(settings_class: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting under its dotted name."""
    for name, info in settings_class.model_fields.items():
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
    """What the model that a run starts from decides. It beats the options."""
    ignored: Mapping[str, str] = field(default_factory=dict)
    """Given settings that belong to another recipe than the chosen one, each with the reason."""

    @property
    def given(self) -> dict[str, Any]:
        from_file = read_settings(location(self.config)).values if self.config else {}
        given = from_file | self.options | self.fixed
        return {name: value for name, value in given.items() if name not in self.ignored}

    def resolve(
        self, settings_class: type[S], default_preset: str = "laptop", defaults: dict[str, Any] | None = None
    ) -> S:
        """`default_preset` counts where neither the user nor the data decides. `defaults` beat the preset."""
        values = flatten(settings_class().model_dump())
        given = self._given_among(list(values))
        given["data"] = given.get("data") or settings_class.default_data(given)
        given["preset"] = self._preset(given, default_preset)

        defaults = settings_class.of_preset(given["preset"], given) | (defaults or {})
        values |= {name: value for name, value in defaults.items() if name in values}
        values |= from_environment()
        values |= given
        try:
            return settings_class.model_validate(nested(_with_absolute_paths(values, settings_class)))
        except ValidationError as error:
            raise InputError(self._explain(error)) from None

    def without_effect(self, settings: JobSettings) -> list[str]:
        """A line for each group of options that the job ignores. A config file holds all, so it gets none."""
        names_by_reason: dict[str, list[str]] = {}
        for name, value in self.options.items():
            reason = self.ignored.get(name) or reason_unused(name, settings)
            if name in self.fixed and str(self.fixed[name]).lower() != str(value).lower():
                names_by_reason.setdefault(", since --start decides them", []).append(name)
            elif reason:
                names_by_reason.setdefault(f" {reason}", []).append(name)
        return [
            f"No effect{reason}: {', '.join(map(option_name, names))}"
            for reason, names in names_by_reason.items()
        ]

    def _given_among(self, known: list[str]) -> dict[str, Any]:
        """Refuses a setting that the job does not have."""
        given = self.given
        for name in given.keys() - known:
            if name in RETIRED_SETTINGS and name not in self.options:
                del given[name]
                continue
            guesses = difflib.get_close_matches(name, known, n=1)
            fix = f"did you mean {guesses[0]}?" if guesses else "--help lists the settings."
            raise InputError(f"{self._source(name)}: no such setting; {fix}")
        return given

    def _preset(self, given: dict[str, Any], default_preset: str) -> str:
        if "preset" in given:
            preset, source = str(given["preset"]), self._source("preset")
        elif given["data"] in (SCENES, [SCENES]):
            return "demo"
        else:
            preset, source = os.environ.get("RAYCAP_PRESET") or default_preset, "RAYCAP_PRESET"
        if preset not in _PRESETS:
            raise InputError(f"{source} is {preset}; choose one of {', '.join(_PRESETS)}.")
        return preset

    def _source(self, name: str) -> str:
        """Where the user gave a setting."""
        if name in self.options or not self.config:
            return option_name(name)
        return f"{self.config}: {name}"

    def _explain(self, error: ValidationError) -> str:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":  # a rule over several settings
            return f"{name or 'Settings'}: {first['msg'].removeprefix('Value error, ')}."
        return f"{self._source(name)} is {first['input']}, but {first['msg'].replace('Input', 'it', 1)}."


def reason_unused(name: str, settings: JobSettings) -> str | None:
    """Why a setting has no effect beside the others, if it has none."""
    group = name.partition(".")[0]
    return next(
        (reason for reason, names in settings.unused().items() if name in names or group in names), None
    )


def named_paths(settings: JobSettings, read_by_workers: bool) -> list[Location]:
    """The files and folders that the settings name: either those that workers read, or the others."""
    values = flatten(settings.model_dump())
    texts = []
    for name, _, mark in _path_settings(type(settings), values):
        if mark.is_read_by_workers == read_by_workers and values[name]:
            texts += _as_list(values[name])
    return [location(text) for text in texts if Path(text).is_absolute() or "://" in text]


def _path_settings(
    settings_class: type[Settings], values: Mapping[str, Any]
) -> Iterator[tuple[str, FieldInfo, NamesAPath]]:
    for name, info in setting_fields(settings_class):
        for mark in info.metadata:
            if isinstance(mark, NamesAPath) and not values.get(mark.unless):
                yield name, info, mark


def _with_absolute_paths(values: dict[str, Any], settings_class: type[Settings]) -> dict[str, Any]:
    values = dict(values)
    for name, info, mark in _path_settings(settings_class, values):
        may_be_repeated = isinstance(info.default, tuple)
        if may_be_repeated:
            paths = [str(mark.absolute(str(text))) for text in _as_list(values[name]) if text]
            values[name] = tuple(dict.fromkeys(paths))
        elif values[name]:
            values[name] = str(mark.absolute(str(values[name])))
    return values


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
