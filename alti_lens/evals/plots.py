"""A table's scores with their intervals, and its deletion curves."""

from typing import Any

import numpy

from ..views.figure import NotebookFigure, style

_MARKERS = "osD^vP<X>*hp"


def intervals(table: Any) -> Any:
    rows = table.rows + table.summary
    keys = [key for key in ("subset", "layer", "randomised") if len({r.get(key) for r in rows}) > 1]
    methods = list(dict.fromkeys(row["method"] for row in rows))

    def place(row: dict[str, Any]) -> str:
        return ", ".join(f"{k} {row[k]}" if k == "layer" else row[k] for k in keys) or row["method"]

    places = list(dict.fromkeys(map(place, rows)))
    curves = "deletion_curve" in rows[0]
    height = 1.4 + len(places) * (0.12 + 0.08 * (len(methods) if keys else 2))
    figure = NotebookFigure(figsize=(9, height + 3 * curves), layout="constrained")
    grid = figure.subplots(
        1 + curves, len(table.measures), squeeze=False, height_ratios=[height, 3][: 1 + curves]
    )
    for axes, measure in zip(grid[0], table.measures, strict=True):
        for k, method in enumerate(methods):
            own = [row for row in rows if row["method"] == method]
            shift = 0.7 * ((k + 0.5) / len(methods) - 0.5) if keys else 0
            ys = [places.index(place(row)) + shift for row in own]
            score, low, high, published = (
                numpy.array([row[measure + ending] for row in own], float)
                for ending in ("", "_low", "_high", "_published")
            )
            axes.hlines(ys, low, high, color=f"C{k}", linewidth=1)
            axes.plot(score, ys, _MARKERS[k % len(_MARKERS)], color=f"C{k}", ms=4, label=method)
            axes.plot(published, ys, "k|", ms=7)
        first = axes is grid[0, 0]
        axes.set_yticks(range(len(places)), places if first else [""] * len(places), **style(8))
        axes.set_ylim(len(places) - 0.5, -0.5)
        axes.set_xlabel(f"{measure.replace('_', ' ')}; | marks a published figure", **style(8))
        axes.grid(alpha=0.3)
    if curves:
        _curves(grid[1], table.rows, methods)
    if keys or curves:
        handles = grid[0, 0].get_legend_handles_labels()
        legend = figure.legend(*handles, loc="outside lower center", ncols=4, fontsize=8)
        for label in legend.get_texts():
            label.set_parse_math(False)
    figure.suptitle(f"{table.title} · {table.model}", **style(10))
    return figure


def _curves(pair: Any, rows: list[dict[str, Any]], methods: list[str]) -> None:
    for axes, name, done in zip(pair, ("deletion", "insertion"), ("deleted", "kept"), strict=True):
        for k, method in enumerate(methods):
            own = [row[f"{name}_curve"] for row in rows if row["method"] == method and row["n"]]
            values = numpy.mean([list(curve.values()) for curve in own], 0)
            marker = _MARKERS[k % len(_MARKERS)]
            axes.plot(list(map(int, own[0])), values, marker=marker, color=f"C{k}", ms=4)
        axes.set_xlabel(f"% of tokens {done}, best first", **style(8))
        axes.set_ylabel("probability of the answer", **style(8))
