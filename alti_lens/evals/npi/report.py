"""The study's table, laid out as the paper's heat maps: one column for each environment."""

from typing import Any

import numpy

from ..scoreboard import Table, number
from .grammar import ENVIRONMENTS

_NAMES = ("adv", "cond", "d-neg", "only", "qnt", "ques", "s-neg", "smp-q", "sup")
_SHORT = dict(zip(ENVIRONMENTS, _NAMES, strict=True))
Panels = dict[str, dict[str, dict[str, float | None]]]


class StudyTable(Table):
    def plot(self) -> Any:
        """Draw a heat map for each method and contrast."""
        from ...views.figure import NotebookFigure, style

        panels, columns = self._panels(), self._columns()
        across = min(3, len(panels))
        down = -(-len(panels) // across)
        tallest = max(map(len, panels.values()))
        figure = NotebookFigure(
            figsize=(5 * across, 0.4 + down * (0.9 + 0.26 * tallest)), layout="constrained"
        )
        for k, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, k)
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
                known = [value for value in line.values() if value is not None]
                mean = sum(known) / len(known) if known else None
                grid.append([f"  {name}", *(number(line.get(c)) for c in columns), number(mean)])
            grids.append(grid)
        return grids

    def _skips(self) -> list[str]:
        by_reason: dict[tuple[str, str], dict[Any, int]] = {}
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
            for measure in filter(row.__contains__, self.measures):
                title = row["method"]
                if "train" in row:
                    title, line = ", ".join(filter(None, (title, row["contrast"]))), row["train"]
                elif "explainer" in row:
                    title, line = f"{title}, {row['explainer']}", f"{row['word']}, {row['scope']}"
                else:
                    line = row["contrast"]
                panel = panels.setdefault(f"{title} ({measure.replace('_', ' ')})", {})
                panel.setdefault(line, {})[row["subset"]] = row[measure]
        return panels
