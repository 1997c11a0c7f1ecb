"""The study's table, laid out as the paper's heat maps: one column for each environment."""

from typing import TYPE_CHECKING

import numpy

from ..scoreboard import ScoreRow, Table, format_score
from .grammar import ENVIRONMENTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMES = ("adv", "cond", "d-neg", "only", "qnt", "ques", "s-neg", "smp-q", "sup")
_SHORT = dict(zip(ENVIRONMENTS, _NAMES, strict=True))
# Scores by the panel's title, the line's label, and the environment.
Panels = dict[str, dict[str, dict[str, float | None]]]


class StudyTable(Table):
    """A `Table` that is printed and drawn as one panel for each method, contrast and measure."""

    def plot(self) -> "Figure":
        """Draw a heat map for each method and contrast."""
        from ...views.figure import NotebookFigure, style

        panels, columns = self._panels(), self._columns()
        n_columns = min(3, len(panels))
        n_rows = -(-len(panels) // n_columns)
        tallest = max(map(len, panels.values()))
        figure = NotebookFigure(
            figsize=(5 * n_columns, 0.4 + n_rows * (0.9 + 0.26 * tallest)), layout="constrained"
        )
        for k, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(n_rows, n_columns, k)
            values = numpy.array([[line.get(c) for c in columns] for line in lines.values()], float)
            image = axes.imshow(values, cmap="viridis", vmin=0, vmax=1, aspect="auto")
            for (y, x), value in numpy.ndenumerate(values):
                label = "-" if numpy.isnan(value) else f"{value:.2f}"
                colour = "w" if value < 0.6 else "k"
                axes.text(x, y, label, ha="center", va="center", color=colour, **style(7))
            axes.set_xticks(range(len(columns)), [_SHORT[c] for c in columns], **style(7))
            axes.set_yticks(range(len(lines)), list(lines), **style(7))
            axes.set_title(title, **style(9))
        figure.colorbar(image, ax=figure.axes, fraction=0.02, pad=0.01)
        figure.suptitle(f"{self.title} · {self.model}", **style(10))
        return figure

    def _grids(self) -> list[list[list[str]]]:
        columns, grids = self._columns(), []
        for title, lines in self._panels().items():
            grid = [[title, *(_SHORT[c] for c in columns), "mean"]]
            for name, line in lines.items():
                scores = [value for value in line.values() if value is not None]
                mean = sum(scores) / len(scores) if scores else None
                grid.append(
                    [f"  {name}", *(format_score(line.get(c)) for c in columns), format_score(mean)]
                )
            grids.append(grid)
        return grids

    def _skips(self) -> list[str]:
        by_reason: dict[tuple[str, str], dict[tuple[object, ...], int]] = {}
        for row in self.rows:
            # The same sentences are skipped for every training set and explainer.
            cell = tuple(row.get(key) for key in ("subset", "contrast", "word", "scope"))
            for reason, count in row["skipped_why"].items():
                by_reason.setdefault((row["method"], reason), {})[cell] = count
        totals = {key: sum(cells.values()) for key, cells in by_reason.items()}
        return [f"Skipped {n} in {method}: {why}." for (method, why), n in totals.items()]

    def _columns(self) -> list[str]:
        return [name for name in ENVIRONMENTS if any(row["subset"] == name for row in self.rows)]

    def _panels(self) -> Panels:
        panels: Panels = {}
        for row in self.rows:
            title, label = _title_and_label(row)
            for measure in self.measures:
                if measure in row:
                    panel = panels.setdefault(f"{title} ({measure.replace('_', ' ')})", {})
                    panel.setdefault(label, {})[row["subset"]] = row[measure]
        return panels


def _title_and_label(row: ScoreRow) -> tuple[str, str]:
    """Return the title of a row's panel, and the label of its line in that panel."""
    method = row["method"]
    if "explainer" in row:
        return f"{method}, {row['explainer']}", f"{row['word']}, {row['scope']}"
    if "train" not in row:
        return method, row["contrast"]
    if row["contrast"]:
        return f"{method}, {row['contrast']}", row["train"]
    return method, row["train"]
