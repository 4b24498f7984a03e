"""Weights on disk. They are safetensors files, so reading one never unpickles anything."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.files import check_format, writing

FORMAT = 1


def save_weights(path: Path, networks: Mapping[str, nn.Module]) -> None:
    tensors = {
        f"{name}.{key}": value.detach().cpu().contiguous()
        for name, network in networks.items()
        for key, value in network.state_dict().items()
    }
    with writing(path) as scratch:
        scratch.write_bytes(save(tensors, metadata={"raycap_format": str(FORMAT)}))


def load_weights(path: Path, networks: Mapping[str, nn.Module]) -> None:
    """Fill each network whole from the tensors stored under its name."""
    try:
        with safe_open(path, "pt") as file:
            check_format(path, int((file.metadata() or {}).get("raycap_format", 0)), FORMAT)
            keys = list(file.keys())
            for name, network in networks.items():
                prefix = f"{name}."
                state: dict[str, Tensor] = {
                    key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)
                }
                network.load_state_dict(state)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{path}: cannot be read ({error}); restore it, or delete it and train again."
        ) from None
    except RuntimeError:
        raise InputError(
            f"{path}: its weights do not fit the model's settings; restore both from one run."
        ) from None
