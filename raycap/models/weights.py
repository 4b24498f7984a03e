"""Weights on disk. They are safetensors files, so reading one never unpickles anything."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.files import check_format, reading, writing
from raycap.locations import Location, retried

FORMAT = 1
_TENSOR = "$tensor"
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class Buffers(nn.Module):
    """A module with no parameters: it is fitted in one go, and its tensors may have any size."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


def save_weights(
    path: Location, networks: Mapping[str, nn.Module], state: Mapping[str, Any] | None = None
) -> None:
    """`state` is anything that JSON holds, with tensors anywhere inside it."""
    tensors: dict[str, Tensor] = {}
    for name, network in networks.items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in network.state_dict().items()}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        key = f"$state.{len(tensors)}"
        tensors[key] = tensor
        return {_TENSOR: key}

    metadata = {"raycap_format": str(FORMAT)}
    if state is not None:
        metadata["raycap_state"] = json.dumps(state, default=set_aside)
    with writing(path) as scratch:
        stored = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
        scratch.write_bytes(save(stored, metadata))


def load_weights(path: Location, networks: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Fill each network whole from the tensors stored under its name, and return the state."""
    with _explained(path), reading(path) as local, safe_open(local, "pt") as file:
        metadata = file.metadata() or {}
        check_format(path, int(metadata.get("raycap_format", 0)), FORMAT)
        for name, network in networks.items():
            network.load_state_dict(_tensors_of(file, name))

        def tensor_in(value: dict[str, Any]) -> Any:
            return file.get_tensor(value[_TENSOR]) if _TENSOR in value else value

        return json.loads(metadata.get("raycap_state", "{}"), object_hook=tensor_in)


def read_tensors(path: Location, network: str) -> dict[str, Tensor]:
    """Those stored under a network's name."""
    with _explained(path), reading(path) as local, safe_open(local, "pt") as file:
        return _tensors_of(file, network)


def _tensors_of(file: Any, network: str) -> dict[str, Tensor]:
    prefix = f"{network}."
    keys = [key for key in list(file.keys()) if key.startswith(prefix)]
    return {key.removeprefix(prefix): file.get_tensor(key) for key in keys}


def replace_state(path: Location, state: Mapping[str, Any]) -> None:
    """`state` is as `peek_state` gives it."""
    with reading(path) as local, writing(path) as scratch:
        metadata = {"raycap_format": str(FORMAT), "raycap_state": json.dumps(state)}
        scratch.write_bytes(save(load_file(local), metadata))


def peek_state(path: Location) -> dict[str, Any] | None:
    """The state without its tensors, from the header alone. None if the file is not whole."""
    return retried(lambda: _state_in_header(path), path)


def _state_in_header(path: Location) -> dict[str, Any] | None:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length) if length < _LARGEST_HEADER else b"")
            state = json.loads(header.pop("__metadata__").get("raycap_state", "{}"))
            size = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
    return dict(state) if path.stat().st_size == size else None


@contextmanager
def _explained(path: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read ({error}); restore it, or train again.") from None
    except RuntimeError:
        raise InputError(f"{path}: its weights do not fit the model; restore its whole folder.") from None
