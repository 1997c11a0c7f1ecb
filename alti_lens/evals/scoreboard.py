"""An evaluation's result, as text, JSON, a DataFrame or a figure."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from ..errors import AltiError, check_choice
from ..methods.tokens import attribution as attribute
from ..views import html, text
from .statistics import Estimate

Scores = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Table:
    """An evaluation's result. Each row has `method`, `subset`, `n`, `skipped` and `skipped_why`.

    `score`, `low`, `high` (a 95% interval) and `published` are for the first measure. Every measure
    is also there by its name, as in `sufficiency` and `sufficiency_low`.

    >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
    >>> table.rows[0]["method"]
    'cloze'
    """

    title: str
    model: str
    measures: tuple[str, ...]
    rows: list[Scores]
    summary: list[Scores]  # such as the mean over subsets
    notes: list[str]

    def to_json(self) -> str:
        """Give every field, as JSON.

        Returns:
            A string that holds one object.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> table.to_json()[:24]
        '{"title": "NPI licensing'
        """
        return json.dumps(asdict(self))

    def to_frame(self) -> Any:
        """Give `rows` and then `summary` as a table.

        Returns:
            A pandas DataFrame.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> len(table.to_frame())
        3
        """
        import pandas

        return pandas.DataFrame(self.rows + self.summary)

    def plot(self) -> Any:
        """Draw the scores with their intervals.

        Returns:
            A matplotlib figure.

        Raises:
            AltiError: without matplotlib.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> table.plot().savefig("table.pdf")
        """
        from . import plots

        return plots.intervals(self)

    def __repr__(self) -> str:
        parts = [text.visible(f"{self.title} · {self.model}"), *map(_aligned, self._grids())]
        notes = [*self._skips(), *self.notes]
        return "\n\n".join([*parts, "\n".join(map(text.visible, notes))]).rstrip()

    def _repr_html_(self) -> str:
        return html.card(f'<pre style="background:none;color:inherit">{escape(repr(self))}</pre>')

    def _grids(self) -> list[list[list[str]]]:
        rows = self.rows + self.summary
        columns = {key: [str(row[key]) for row in rows] for key in _KEYS if key in rows[0]}
        for measure in self.measures:
            columns[measure.replace("_", " ")] = [_with_interval(row, measure) for row in rows]
            if any(published := [row[f"{measure}_published"] for row in rows]):
                columns[f"{measure} published"] = [number(p, "") for p in published]
        columns |= {key: [str(row[key]) for row in rows] for key in ("n", "skipped")}
        head = ["published" if name.endswith(" published") else name for name in columns]
        return [[head, *map(list, zip(*columns.values(), strict=True))]]

    def _skips(self) -> list[str]:
        by_reason: dict[str, Counter[str]] = {}
        for row in self.rows:
            for reason, count in row["skipped_why"].items():
                subsets = by_reason.setdefault(reason, Counter())
                subsets[row["subset"]] = max(count, subsets[row["subset"]])
        return [f"Skipped {sum(counts.values())}: {why}." for why, counts in by_reason.items()]


_KEYS = ("subset", "method", "layer", "randomised")


def score_row(
    method: str,
    subset: str,
    estimates: Mapping[str, Estimate],
    n: int,
    skipped: Mapping[str, int],
    published: Sequence[float] = (),
    **more: Any,
) -> Scores:
    measures: Scores = {}
    for k, (name, estimate) in enumerate(estimates.items()):
        numbers = (estimate.value, *estimate.interval, published[k] if published else math.nan)
        values = [value if math.isfinite(value) else None for value in numbers]
        if k == 0:
            measures |= dict(zip(("score", "low", "high", "published"), values, strict=True))
        endings = ("", "_low", "_high", "_published")
        measures |= {name + ending: value for ending, value in zip(endings, values, strict=True)}
    counts = {"n": n, "skipped": sum(skipped.values()), "skipped_why": dict(skipped)}
    return {"method": method, "subset": subset, **more, **measures, **counts}


def chosen(methods: Any, known: Iterable[str], default: Iterable[str], best: str) -> dict[str, Any]:
    """Give the chosen methods, names or functions, by the name that the table shows."""
    if isinstance(methods, str) or callable(methods):
        methods = [methods]
    by_name: dict[str, Any] = {}
    for method in default if methods is None else methods or [""]:
        if callable(method):
            name = attribute.name(method)
        else:
            method = check_choice("method", method, (*known, "best"))
            name = method = best if method == "best" else method
        if by_name.setdefault(name, method) != method:
            raise AltiError(f"Two methods are named {name!r}. Give each function its own name.")
    return by_name


def number(value: float | None, missing: str = "-") -> str:
    return missing if value is None else f"{value:.3f}"


def _with_interval(row: Scores, name: str) -> str:
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return number(row[name]) + ("" if low is None else f" [{number(low)}, {number(high)}]")


def _aligned(grid: list[list[str]]) -> str:
    grid = [[text.visible(cell) for cell in line] for line in grid]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in grid)
