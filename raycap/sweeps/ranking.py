"""A sweep's results, as a table and a plot."""

import csv
import math
from collections.abc import Sequence

from raycap.files import spreadsheet_cell, writing
from raycap.locations import Location
from raycap.sweeps.space import Range, Space
from raycap.sweeps.trials import Trial

_MARKS = {"finished": ("o", "tab:blue"), "stopped": ("x", "tab:gray")}


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Finished ones first, since the others have early scores alone."""
    return sorted(
        trials,
        key=lambda trial: (trial.status != "finished", math.inf if trial.score is None else -trial.score),
    )


def ranking_rows(space: Space, trials: Sequence[Trial], control: Trial) -> list[list[object]]:
    rows: list[list[object]] = [["trial", "status", "+".join(space.metric), *space.space]]
    for trial in [*ranked(trials), control]:
        score = "" if trial.score is None else round(trial.score, 4)
        rows.append(
            [trial.name, trial.status, score, *(trial.settings.get(name, "") for name in space.space)]
        )
    return rows


def write_csv(path: Location, rows: list[list[object]]) -> None:
    with writing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([map(spreadsheet_cell, row) for row in rows])


def write_plot(path: Location, space: Space, trials: Sequence[Trial], control: Trial) -> None:
    """The score against each setting."""
    from matplotlib.figure import Figure

    columns = min(len(space.space), 4)
    figure = Figure((3.6 * columns, 3.2 * math.ceil(len(space.space) / columns)), layout="constrained")
    for place, (name, values) in enumerate(space.space.items()):
        axes = figure.add_subplot(math.ceil(len(space.space) / columns), columns, place + 1)
        for status, (marker, colour) in _MARKS.items():
            own = [trial for trial in trials if trial.status == status and trial.score is not None]
            across = [trial.settings[name] for trial in own]
            if not isinstance(values, Range):
                across = [values.index(value) for value in across]
            axes.plot(across, [trial.score or 0.0 for trial in own], marker, color=colour, label=status)
        if not isinstance(values, Range):
            axes.set_xticks(range(len(values)), [str(value) for value in values], parse_math=False)
        elif values.log:
            axes.set_xscale("log")
        axes.axhline(control.score or 0.0, color="tab:orange", linestyle="--", label="control")
        axes.set_xlabel(name)
        if not place:
            axes.set_ylabel(" + ".join(space.metric))
            axes.legend(fontsize="small")
    with writing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
