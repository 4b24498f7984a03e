"""Whole models for transformers, from the Hugging Face hub or from a folder."""

from pathlib import Path
from typing import Any

import huggingface_hub

from raycap.errors import InputError
from raycap.files import file_fingerprint, fingerprint, read_json
from raycap.models.hub import pinned

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_NO_SUBFOLDERS = ["*/*"]


def is_folder(name: str) -> bool:
    return Path(name).is_dir()


def description_folder(name: str, revision: str | None = None) -> Path:
    """A folder with the model's configuration, tokenizer and processor. No weights are downloaded."""
    if not is_folder(name):
        name, revision = pinned(name).repository, revision or pinned(name).revision
    if is_folder(name):
        folder = Path(name)
    elif not ((folder := _on_disk(name, revision)) and (folder / "preprocessor_config.json").is_file()):
        folder = _download(name, revision, _DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise InputError(f"{name}: has no config.json; give a model that transformers saved.")
    return folder


def whole_folder(name: str, revision: str | None = None) -> Path:
    """The same with its weights. The hub is asked only if they are not on disk."""
    folder = description_folder(name, revision)
    if not _has_weights(folder) and not is_folder(name):
        folder = _download(pinned(name).repository, folder.name, [*_DESCRIPTIONS, "model*.safetensors"])
    if not _has_weights(folder):
        raise InputError(
            f"{name}: has no whole {_WEIGHTS}, and raycap opens no pickled weights; save the model again "
            "with transformers."
        )
    return folder


def revision_of(name: str, revision: str | None = None) -> str:
    """The hub's commit, or a hash of a folder's weights."""
    if not is_folder(name):
        return description_folder(name, revision).name
    return fingerprint([file_fingerprint(file) for file in _weight_files(whole_folder(name))])


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config, dict):
        raise InputError(f"{folder / 'config.json'}: does not describe a model; save the model again.")
    return config


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX).is_file():
        return [folder / _WEIGHTS]
    return sorted({folder / name for name in read_json(folder / _INDEX)["weight_map"].values()})


def _has_weights(folder: Path) -> bool:
    return all(file.is_file() for file in _weight_files(folder))


def _on_disk(name: str, revision: str | None) -> Any:
    try:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:
        raise InputError(f"{name}: is neither a folder nor a name on the hub; check the path.") from None
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=_NO_SUBFOLDERS
        )
    except Exception as error:  # the hub's client passes on its HTTP library's errors, of no common class
        raise InputError(
            f"{name}: is no folder, and cannot be downloaded ({type(error).__name__}); check the name, or "
            f"where huggingface.co is in reach run: hf download {name}"
        ) from None
    return Path(str(folder))
