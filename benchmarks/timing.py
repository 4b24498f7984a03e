"""Clocks, memory and the lines of the result."""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Line(NamedTuple):
    work: str
    ours: str
    baseline: str = ""
    ratio: str = ""
    note: str = ""


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """For one call."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


class Stopwatch:
    """Adds up CPU time, that of ended child processes too. Other work on the machine changes it little."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, whose calls are counted."""

        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = _cpu_clock()
            result = function(*args, **kwargs)
            self.seconds += _cpu_clock() - began
            return result

        return timed


def _cpu_clock() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def cpu_seconds(work: Callable[[], object]) -> float:
    watch = Stopwatch()
    watch.around(work)()
    return watch.seconds


def in_turns(works: Sequence[Callable[[], object]], repeats: int, calls: int = 1) -> list[list[float]]:
    """The times of each. They take turns, so that a slow minute of the machine slows all of them."""
    rounds = [[seconds(work, calls) for work in works] for _ in range(repeats)]
    return [list(times) for times in zip(*rounds, strict=True)]


def duration(times: Sequence[float]) -> str:
    middle = median(times)
    if middle >= 100:
        return f"{middle:,.0f} s"
    return f"{middle:.3g} s" if middle >= 1 else f"{1000 * middle:.3g} ms"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median over the repeats, and their range."""
    each = [top / bottom for top, bottom in zip(above, below, strict=True)]
    return f"{median(each):.3g}" + (f" ({min(each):.3g} to {max(each):.3g})" if len(each) > 1 else "")


def faster(work: str, ours: Sequence[float], theirs: Sequence[float], note: str = "") -> Line:
    return Line(work, duration(ours), duration(theirs), f"{ratio(theirs, ours)} times as fast", note)


def agree(condition: object, what: str) -> None:
    if not condition:
        raise SystemExit(f"raycap and the baseline differ in {what}, so their times do not compare.")


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the block hold at once, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(values: Any) -> dict[int, Any]:
            tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
            return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}

        result, given = function(*args, **kwargs or {}), storages((args, kwargs))
        for address, storage in storages(result).items():
            if address not in given and address not in self.live:
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def matrix_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in the fastest of some large matrix products."""
    speeds = []
    for side in 4 * ((1024, 2048) if device.type == "cpu" else (4096, 8192)):
        matrix = torch.randn(side, side, device=device).to(dtype)
        for other in (matrix, matrix.T):
            speeds += [2 * side**3 / seconds(partial(torch.mm, matrix, other), 2) for _ in range(4)]
    return max(speeds)
