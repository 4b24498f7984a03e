"""Tables as plain text."""

import re
from collections.abc import Mapping, Sequence


def as_text(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    )


def as_markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    escaped = [[re.sub(r"([\\|<\[*])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    header, *body = (f"| {' | '.join(row)} |" for row in escaped)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def comparison_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Plain text with a column for each model and a row for each score."""
    names = list(dict.fromkeys(name for values in scores.values() for name in values))
    rows = [["", *scores]]
    rows += [
        [name, *(f"{values[name]:.3f}" if name in values else "-" for values in scores.values())]
        for name in names
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    )
