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

_STDOUT = 1
_STDERR = 2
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
        self._stage_started = time.monotonic()
        self._next_line_due = self._stage_started + _SECONDS_BETWEEN_LINES

    def say(self, text: str) -> None:
        """Print text as it is: no markup, and no line break inside a path or a command."""
        self.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, event: Progress) -> None:
        now = time.monotonic()
        if event.step == 0 or event.stage != self._stage:
            self._stage = event.stage
            self._stage_started = now
            self._next_line_due = now + _SECONDS_TO_FIRST_LINE
        is_finished = event.step == event.steps
        if self.console.is_terminal:
            self._update_bar(event)
            if is_finished:
                self.end_bar()
        elif is_finished or now >= self._next_line_due:
            self._next_line_due = now + _SECONDS_BETWEEN_LINES
            steps = f"{event.step}/{event.steps}"
            elapsed = timedelta(seconds=round(now - self._stage_started))
            self.say(f"{event.stage:<9} {steps:>11}  {elapsed}  {_headline(event)}".rstrip())

    def _update_bar(self, event: Progress) -> None:
        if self._bar is None:
            self._bar = self.bars.add_task(event.stage, total=event.steps, terms="")
            self.bars.start()
        self.bars.update(self._bar, completed=event.step, terms=_headline(event))

    def end_bar(self) -> None:
        if self._bar is not None:
            self.bars.stop()
            self.bars.remove_task(self._bar)
            self._bar = None


def _headline(event: Progress) -> str:
    """Format the event's two most telling terms, without the prefixes of their names."""
    names = [name for name in _HEADLINE_TERMS if name in event.terms]
    cells = []
    for name in names[:2]:
        short_name = name.rpartition("/")[2]
        cells.append(f"{short_name} {event.terms[name]:.2f}")
    return "  ".join(cells)


@contextmanager
def quiet_terminal(log: Path, on_stderr: bool = False) -> Iterator[Terminal]:
    """Redirect the output of this process and its children to `log`. Only the Terminal reaches the user."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with (
        os.fdopen(os.dup(_STDOUT), "w", encoding=sys.stdout.encoding, errors="replace") as real_stdout,
        os.fdopen(os.dup(_STDERR), "w") as real_stderr,
        log.open("a") as log_file,
    ):
        screen = real_stderr if on_stderr else real_stdout
        width = os.get_terminal_size(screen.fileno()).columns if screen.isatty() else None
        terminal = Terminal(Console(file=screen, width=width or None))
        try:
            os.dup2(log_file.fileno(), _STDOUT)
            os.dup2(log_file.fileno(), _STDERR)
            yield terminal
        finally:
            terminal.end_bar()
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(real_stdout.fileno(), _STDOUT)
            os.dup2(real_stderr.fileno(), _STDERR)
