"""A table's finished runs as Markdown."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from raycap.data.results import read_results
from raycap.errors import InputError
from raycap.evaluation.comparison import Difference, differences
from raycap.evaluation.table import as_markdown
from raycap.recipes.finished import FinishedRun, RunScorer
from raycap.tables.table import Protocol, Row, Table

_RESAMPLES = 2000


def table_text(table: Table, runs: Mapping[str, Sequence[FinishedRun]]) -> str:
    """`runs` has each config's runs, one for each seed."""
    by_row = {row.name: runs.get(row.config or "", ()) for row in table.rows}
    for row in table.rows:
        for run in by_row[row.name]:
            if row.model not in run.metrics:
                raise InputError(
                    f"{run.folder.metrics}: has no model {row.model}, which the row {row.name!r} names; "
                    f"choose from {', '.join(run.metrics)}."
                )
    parts = [f"# {table.title}"]
    if table.protocol and (departures := _departures(table.protocol, runs)):
        ours = [row.model_copy(update={"published": ()}) for row in table.rows if row.config]
        parts += [
            "Means over the seeds, on the validation images. The published figures are left out, since these "
            f"runs depart from the paper's protocol: {'; '.join(departures)}. {table.protocol.about}",
            as_markdown(_scores(table.model_copy(update={"rows": ours}), by_row)),
        ]
    else:
        parts += [
            "Means over the seeds, on the validation images. Published figures are in brackets.",
            as_markdown(_scores(table, by_row)),
        ]
    if table.note:
        parts.append(table.note)
    if gains := _gains(table, by_row):
        parts += [
            "Differences from the control. The intervals cover images, and not seeds.",
            as_markdown(gains),
        ]
    return "\n\n".join(parts) + "\n"


def _departures(protocol: Protocol, runs: Mapping[str, Sequence[FinishedRun]]) -> list[str]:
    found = []
    for run in (run for own in runs.values() for run in own):
        scored = read_results(run.folder.captions(next(iter(run.metrics))))
        found += protocol.departures(run.settings, scored)
    return list(dict.fromkeys(found))


def _scores(table: Table, runs: Mapping[str, Sequence[FinishedRun]]) -> list[list[str]]:
    measured = {row.name: [run.metrics[str(row.model)] for run in runs[row.name]] for row in table.rows}
    keys = dict.fromkeys(key for seeds in measured.values() for values in seeds for key in values)
    columns = {
        key: place
        for place, score in enumerate(table.scores)
        for key in (score == "IS" and [key for key in keys if key.startswith("IS_")]) or [score]
    }

    def cell(row: Row, key: str) -> str:
        values = [own[key] for own in measured[row.name] if key in own]
        published = row.published[columns[key]] if row.published else None
        digits = 1 if key.startswith("IS") else 3
        ours = f"{fmean(values):.{digits}f}" if values else "-"
        return ours if published is None else f"{ours} ({published:.{digits}f})"

    rows = [[row.name, str(len(runs[row.name])), *(cell(row, key) for key in columns)] for row in table.rows]
    return [["", "Seeds", *columns], *rows]


def _gains(table: Table, runs: Mapping[str, Sequence[FinishedRun]]) -> list[list[str]]:
    scorer, cells = RunScorer.of([run for own in runs.values() for run in own]), []
    rows = {row.name: row for row in table.rows}
    for row in table.rows:
        if row.against and row.config:
            # A control that ran with more seeds is taken at this row's alone, so that both sides are paired.
            sides = zip(runs[row.name], runs[row.against], strict=False)
            ours, theirs = zip(*sides, strict=True)
            tallies = {
                "control": [scorer(run, str(rows[row.against].model)) for run in theirs],
                "row": [scorer(run, str(row.model)) for run in ours],
            }
            found = differences(tallies, "control", _RESAMPLES)
            for control, gain in zip(found[::2], found[1::2], strict=True):
                if gain.score in table.scores:
                    cells.append([row.name, row.against, gain.score, *_gain(gain, control)])
    header = ["", "Control", "Score", "Difference", "95% interval", "Over seeds: row, control"]
    return [header, *cells] if cells else []


def _gain(gain: Difference, control: Difference) -> list[str]:
    spread = "" if gain.deviation is None else f"±{gain.deviation:.3f}, ±{control.deviation:.3f}"
    return [f"{gain.difference:+.3f}", f"{gain.low:+.3f} to {gain.high:+.3f}", spread]
