"""`report.html`: one page that needs no other file."""

import io
from collections.abc import Mapping, Sequence

from raycap.evaluation.examples import Example
from raycap.evaluation.pages import data_address, render

Curves = dict[tuple[str, str], dict[int, float]]
"""By stage and term: the value at each step."""
_PLOTTED = ("val_CIDEr", "val_F1", "cross_entropy", "reward", "alpha", "generator", "sentence")


def report_page(
    title: str,
    scores: Mapping[str, Mapping[str, float]],
    curves: Curves,
    examples: Mapping[str, Sequence[Example]],
    findings: Sequence[str] = (),
    by_label: Mapping[str, Mapping[str, object]] | None = None,
) -> str:
    names = list(dict.fromkeys(name for values in scores.values() for name in values))
    plots = {term: plot for term in _PLOTTED if (plot := _plot(curves, term))}
    labels = {
        label: {name: value for name, value in row.items() if isinstance(value, int | float)}
        for label, row in (by_label or {}).items()
    }
    return render(
        "report.html",
        title=title,
        findings=findings,
        scores=scores,
        names=names,
        labels=labels,
        label_columns=list(dict.fromkeys(name for row in labels.values() for name in row)),
        plots=plots,
        examples=examples,
    )


def _plot(curves: Curves, term: str) -> str | None:
    from matplotlib.figure import Figure

    # A loop's left step sees drawings, so its terms do not compare with those of other stages.
    lines = {
        stage: own
        for (stage, name), own in curves.items()
        if name in (term, f"right/{term}", f"unlabelled/{term}")
    }
    if not lines:
        return None
    figure = Figure(figsize=(4.2, 2.8))
    figure.subplots_adjust(left=0.15, bottom=0.18, right=0.97, top=0.9)
    axes, stages = figure.subplots(), list(dict.fromkeys(stage for stage, _ in curves))
    for stage, points in lines.items():
        steps, values = zip(*sorted(points.items()), strict=True)
        axes.plot(
            steps,
            values,
            f"C{stages.index(stage)}",
            label=stage,
            marker="o" * (len(steps) < 10),
            markersize=3,
        )
    axes.set(title=term, xlabel="step of the stage")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file := io.BytesIO(), format="svg")
    return data_address("image/svg+xml", file)
