"""Draw a table's scores with their intervals, and its deletion and insertion curves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from ..views.figure import NotebookFigure, style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "osD^vP<X>*hp"
_CURVES_HEIGHT = 3  # inches
_Rows = Sequence[Mapping[str, Any]]


def draw_scores(title: str, measures: Sequence[str], rows: _Rows, summary: _Rows) -> NotebookFigure:
    """Return a figure with a panel for each measure, and the curves below if the rows have any."""
    all_rows = [*rows, *summary]
    methods = list(dict.fromkeys(row["method"] for row in all_rows))
    # The y axis shows the keys in which the rows differ. If there are none, it shows the methods.
    keys = [
        key
        for key in ("subset", "layer", "randomised")
        if len({row.get(key) for row in all_rows}) > 1
    ]
    labels = list(dict.fromkeys(_y_label(row, keys) for row in all_rows))
    has_curves = "deletion_curve" in all_rows[0]

    markers_per_label = len(methods) if keys else 2
    heights = [1.4 + len(labels) * (0.12 + 0.08 * markers_per_label)]
    if has_curves:
        heights.append(_CURVES_HEIGHT)
    figure = NotebookFigure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(heights), len(measures), squeeze=False, height_ratios=heights)

    for axes, measure in zip(grid[0], measures, strict=True):
        for k, method in enumerate(methods):
            method_rows = [row for row in all_rows if row["method"] == method]
            # Methods that share a label are moved apart, so that their intervals do not overlap.
            shift = 0.7 * ((k + 0.5) / len(methods) - 0.5) if keys else 0
            ys = [labels.index(_y_label(row, keys)) + shift for row in method_rows]
            score, low, high, published = (
                numpy.array([row[measure + suffix] for row in method_rows], float)
                for suffix in ("", "_low", "_high", "_published")
            )
            axes.hlines(ys, low, high, color=f"C{k}", linewidth=1)
            axes.plot(score, ys, _MARKERS[k % len(_MARKERS)], color=f"C{k}", ms=4, label=method)
            axes.plot(published, ys, "k|", ms=7)
        tick_labels = labels if axes is grid[0, 0] else [""] * len(labels)
        axes.set_yticks(range(len(labels)), tick_labels, **style(8))
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_xlabel(f"{measure.replace('_', ' ')}; | marks a published figure", **style(8))
        axes.grid(alpha=0.3)
    if has_curves:
        _draw_curves(grid[1], rows, methods)
    if keys or has_curves:
        handles = grid[0, 0].get_legend_handles_labels()
        legend = figure.legend(*handles, loc="outside lower center", ncols=4, fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.suptitle(title, **style(10))
    return figure


def _y_label(row: Mapping[str, Any], keys: list[str]) -> str:
    """Return a row's values for `keys` as one label, or its method if that label is empty."""
    parts = []
    for key in keys:
        if key == "layer":
            parts.append(f"layer {row[key]}")
        else:
            parts.append(row[key])
    return ", ".join(parts) or row["method"]


def _draw_curves(panels: Iterable["Axes"], rows: _Rows, methods: list[str]) -> None:
    """Draw each method's mean deletion curve in one panel, and its insertion curve in the other."""
    kinds = (("deletion_curve", "deleted"), ("insertion_curve", "kept"))
    for axes, (key, action) in zip(panels, kinds, strict=True):
        for k, method in enumerate(methods):
            curves = [row[key] for row in rows if row["method"] == method and row["n"]]
            percents = [int(percent) for percent in curves[0]]
            means = numpy.mean([list(curve.values()) for curve in curves], 0)
            axes.plot(percents, means, marker=_MARKERS[k % len(_MARKERS)], color=f"C{k}", ms=4)
        axes.set_xlabel(f"% of tokens {action}, best first", **style(8))
        axes.set_ylabel("probability of the answer", **style(8))
