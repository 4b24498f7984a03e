"""A command whose time is read while it runs: the elapsed time, and the CPU time of all its processes."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from timing import Line, duration, ratio

_SECONDS_BETWEEN_READINGS = 0.5


class Spent(NamedTuple):
    """In seconds. Other work on the machine changes the CPU time little."""

    elapsed: float
    cpu: float


class Watched:
    """A command that is still running at the end of its block is stopped, as by Ctrl-C."""

    def __init__(
        self, command: Sequence[object], environment: Mapping[str, str] = {}, folder: Path | None = None
    ) -> None:
        self._began = time.monotonic()
        self._cpu_by_process: dict[psutil.Process, float] = {}
        self._ended = threading.Event()
        self.process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            text=True,
        )
        # Ray does not wait for its workers, so the time of one that has ended could not be read later.
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def __enter__(self) -> "Watched":
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
        self.process.communicate()

    def lines(self) -> Iterator[str]:
        return iter(self.process.stdout)

    def until(self, start: str) -> Spent:
        """Wait for a line of its output that starts with this text."""
        earlier = []
        for line in self.lines():
            if line.startswith(start):
                return self.spent()
            earlier.append(line)
        raise SystemExit(f"{''.join(earlier)}The command ended without printing {start!r}.")

    def spent(self) -> Spent:
        elapsed = time.monotonic() - self._began
        self._read_cpu_times()
        return Spent(elapsed, sum(list(self._cpu_by_process.values())))

    def _keep_reading(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_READINGS):
            self._read_cpu_times()

    def _read_cpu_times(self) -> None:
        with contextlib.suppress(psutil.Error):
            for process in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    times = process.cpu_times()
                    self._cpu_by_process[process] = times.user + times.system


def on_both_clocks(work: str, ours: Sequence[Spent], theirs: Sequence[Spent]) -> Iterator[Line]:
    """raycap's time as a share of the other's."""
    for clock, name in (("elapsed", "elapsed time"), ("cpu", "CPU time")):
        above, below = ([getattr(spent, clock) for spent in side] for side in (ours, theirs))
        yield Line(f"{work}: {name}", duration(above), duration(below), f"{ratio(above, below)} of its time")
