"""Scores as tables, side by side and with intervals."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from raycap.metrics.bootstrap import Tally, paired_interval


def as_text(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    padded = ((str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def as_markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    escaped = [[re.sub(r"([\\|<\[*])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    header, *body = (f"| {' | '.join(row)} |" for row in escaped)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def comparison_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Plain text with a column for each model and a row for each score."""
    names = list(dict.fromkeys(name for values in scores.values() for name in values))
    rows = [["", *scores]]
    for name in names:
        rows.append([name, *(f"{values[name]:.3f}" if name in values else "-" for values in scores.values())])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    )


class Difference(NamedTuple):
    model: str
    score: str
    seeds: int
    mean: float
    deviation: float | None
    """The standard deviation over the seeds."""
    difference: float | None
    """From the reference model, which has none."""
    low: float | None
    high: float | None


def differences(
    models: Mapping[str, Sequence[Mapping[str, Tally]]], reference: str, resamples: int
) -> list[Difference]:
    """Each model has its tallies for each seed."""
    rows = []
    for score in models[reference][0]:
        theirs = [seed[score] for seed in models[reference]]
        for model, seeds in models.items():
            ours = [seed[score] for seed in seeds]
            values = [tally.value for tally in ours]
            deviation = stdev(values) if len(values) > 1 else None
            row = Difference(model, score, len(values), fmean(values), deviation, None, None, None)
            if model != reference:
                low, high = paired_interval(ours, theirs, resamples)
                gain = row.mean - fmean(tally.value for tally in theirs)
                row = row._replace(difference=gain, low=low, high=high)
            rows.append(row)
    return rows


def as_cells(rows: Sequence[Difference]) -> list[list[str]]:
    cells = [["score", "model", "seeds", "mean", "over seeds", "difference", "95% interval"]]
    for row in rows:
        spread = "" if row.deviation is None else f"±{row.deviation:.3f}"
        gain = ["", ""]
        if row.difference is not None:
            gain = [f"{row.difference:+.3f}", f"{row.low:+.3f} to {row.high:+.3f}"]
        cells.append([row.score, row.model, str(row.seeds), f"{row.mean:.3f}", spread, *gain])
    return cells
