"""Whether torch can use the GPUs that Ray counts. Ray also counts Apple's, and those of a CPU build."""

from typing import NamedTuple

_BUSY = ("out of memory", "busy or unavailable")


class Gpu(NamedTuple):
    name: str = ""
    problem: str = ""
    """Why torch cannot use it."""


def own_gpu() -> Gpu:
    """It starts CUDA in this process, so call it in one that ends."""
    import torch

    if not torch.backends.cuda.is_built():
        return Gpu(problem=f"torch {torch.__version__} is built without CUDA")
    try:
        name = torch.cuda.get_device_name()  # raises where the driver is missing or too old
    except RuntimeError as error:
        return Gpu(problem=_first_sentence(error))
    try:
        torch.ones(1, device="cuda").add(1).item()  # raises where torch has no kernels for this card
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _BUSY):  # another job's use of it is Ray's business
            return Gpu(name, _first_sentence(error))
    return Gpu(name)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
