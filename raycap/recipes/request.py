"""From what a user typed to checked settings. Options beat the config file, which beats the preset."""

import difflib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from raycap.data.settings import SCENES
from raycap.errors import InputError
from raycap.files import check_format, local_path, read_yaml
from raycap.locations import Location, location
from raycap.models.settings import HUB, split_sources
from raycap.recipes.presets import FEATURE_PRESETS, PRESETS, PS3_PRESETS
from raycap.recipes.settings import JobSettings, PS3Settings
from raycap.runs.folder import CONFIG_FORMAT, flatten
from raycap.settings import Settings

S = TypeVar("S", bound=JobSettings)
_PATHS: dict[str, Callable[[str], Location]] = {"backbone.features": local_path}
_PATHS |= dict.fromkeys(("labelled", "labels.words", "start", "synonyms", "unlabelled"), location)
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

    def resolve(self, kind: type[S], default_preset: str = "laptop") -> S:
        """`default_preset` counts where neither the user nor the data decides."""
        names = [name for name, _ in setting_fields(kind)]
        given = self._from_file() | self.options
        for name in given.keys() - names:
            guess = difflib.get_close_matches(name, names, n=1)
            fix = f"did you mean {guess[0]}?" if guess else "--help lists the settings."
            raise InputError(f"{self._source(name)}: no such setting; {fix}")

        data = _data(given)
        preset = _chosen_preset(given) or default_preset
        if preset not in PRESETS:
            source = self._source("preset") if "preset" in given else "RAYCAP_PRESET"
            raise InputError(f"{source} is {preset}; choose one of {', '.join(PRESETS)}.")
        values = flatten(kind().model_dump())
        values |= {name: value for name, value in flatten(PRESETS[preset]).items() if name in values}
        values |= flatten(PS3_PRESETS.get(preset, {})) if issubclass(kind, PS3Settings) else {}
        values |= flatten(FEATURE_PRESETS[preset]) if given.get("draws") == "features" else {}
        values |= {name: os.environ[key] for name, key in _FROM_ENVIRONMENT.items() if os.environ.get(key)}
        values |= {"beta1": 0.85} if given.get("captioned") or given.get("unlabelled") else {}
        values |= given | {"preset": preset, "data": data if data == SCENES else str(location(data))}
        values |= {name: str(place(str(values[name]))) for name, place in _PATHS.items() if values.get(name)}
        if values["captioner.vectors"]:
            sources = split_sources(str(values["captioner.vectors"]))
            values["captioner.vectors"] = ",".join(
                source if source.startswith(HUB) else str(local_path(source)) for source in sources
            )
        try:
            return kind.model_validate(_nest(values))
        except ValidationError as error:
            raise InputError(self._explain(error)) from None

    def leaves_preset_open(self) -> bool:
        return _chosen_preset(self._from_file() | self.options) is None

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


def _data(given: dict[str, Any]) -> str:
    return str(given.get("data") or os.environ.get("RAYCAP_DATA") or SCENES)


def _chosen_preset(given: dict[str, Any]) -> str | None:
    if "preset" in given:
        return str(given["preset"])
    return "demo" if _data(given) == SCENES else os.environ.get("RAYCAP_PRESET") or None


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        group, _, key = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[key] = value
    return nested
