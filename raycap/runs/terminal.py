"""What the user sees while a job runs."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from rich import progress
from rich.console import Console

from raycap.runs.events import Progress

_SECONDS_TO_FIRST_LINE = 5
_SECONDS_BETWEEN_LINES = 60
_LOSSES = ("cross_entropy", "completion_cross_entropy", "sentence", "generator")
_HEADLINE_TERMS = ("right/alpha", "right/reward", "reward", *_LOSSES)


class Terminal:
    """A progress bar for each stage on a terminal, and a few plain lines anywhere else."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.bars = progress.Progress(
            progress.TextColumn("{task.description:<9}"),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            progress.TextColumn("{task.fields[terms]}"),
            console=console,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar: progress.TaskID | None = None
        self._stage = ""
        self._started = self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        """Print text as it is: no markup, and no line break inside a path or a command."""
        self.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, event: Progress) -> None:
        shown = [name for name in _HEADLINE_TERMS if name in event.terms][:2]
        terms = "  ".join(f"{name.rpartition('/')[2]} {event.terms[name]:.2f}" for name in shown)
        now, finished = time.monotonic(), event.step == event.steps
        if event.step == 0 or event.stage != self._stage:
            self._stage = event.stage
            self._started = now
            self._last_line = now - _SECONDS_BETWEEN_LINES + _SECONDS_TO_FIRST_LINE
        if self.console.is_terminal:
            if self._bar is None:
                self._bar = self.bars.add_task(event.stage, total=event.steps, terms="")
                self.bars.start()
            self.bars.update(self._bar, completed=event.step, terms=terms)
            if finished:
                self.end_bar()
        elif finished or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            elapsed = timedelta(seconds=round(now - self._started))
            self.say(f"{event.stage:<9} {f'{event.step}/{event.steps}':>11}  {elapsed}  {terms}".rstrip())

    def end_bar(self) -> None:
        if self._bar is not None:
            self.bars.stop()
            self.bars.remove_task(self._bar)
            self._bar = None


@contextmanager
def quiet_terminal(log: Path) -> Iterator[Terminal]:
    """Send all that this process and its children print to `log`, apart from what the terminal is given."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with (
        os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as screen,
        os.fdopen(os.dup(2), "w") as errors,
        log.open("a") as file,
    ):
        width = os.get_terminal_size(1).columns if screen.isatty() else None
        terminal = Terminal(Console(file=screen, width=width or None))
        try:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
            yield terminal
        finally:
            terminal.end_bar()
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(screen.fileno(), 1)
            os.dup2(errors.fileno(), 2)
