"""An evaluation's result, as text, JSON, a DataFrame or a figure."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from ..errors import AltiError, check_choice
from ..methods.tokens import attribution
from ..views import html, text
from .statistics import Estimate

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

# One row of a table. Its keys depend on the evaluation.
ScoreRow = dict[str, Any]
# A method's name, or the user's own function. Each evaluation says what the function takes.
MethodChoice = str | Callable[..., Any]
MethodChoices = MethodChoice | Iterable[MethodChoice] | None
# Each measure fills four keys of a row: its name with each of these suffixes.
MEASURE_SUFFIXES = ("", "_low", "_high", "_published")
_LABEL_KEYS = ("subset", "method", "layer", "randomised")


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
    rows: list[ScoreRow]
    summary: list[ScoreRow]  # such as the mean over subsets
    notes: list[str]

    def to_json(self) -> str:
        """Return every field of the table as JSON.

        Returns:
            A string that holds one object.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> table.to_json()[:24]
        '{"title": "NPI licensing'
        """
        return json.dumps(asdict(self))

    def to_frame(self) -> "pandas.DataFrame":
        """Return `rows` and then `summary` as one DataFrame.

        Returns:
            A pandas DataFrame.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> len(table.to_frame())
        3
        """
        import pandas

        return pandas.DataFrame(self.rows + self.summary)

    def plot(self) -> "Figure":
        """Draw the scores with their intervals.

        Returns:
            A matplotlib figure.

        Raises:
            AltiError: without matplotlib.

        >>> table = al.evals.npi.study("gpt2", methods="cloze", environments="only", limit=8)
        >>> table.plot().savefig("table.pdf")
        """
        from . import plots

        title = f"{self.title} · {self.model}"
        return plots.draw_scores(title, self.measures, self.rows, self.summary)

    def __repr__(self) -> str:
        parts = [text.visible(f"{self.title} · {self.model}"), *map(_aligned, self._grids())]
        notes = [*self._skips(), *self.notes]
        return "\n\n".join([*parts, "\n".join(map(text.visible, notes))]).rstrip()

    def _repr_html_(self) -> str:
        return html.card(f'<pre style="background:none;color:inherit">{escape(repr(self))}</pre>')

    def _grids(self) -> list[list[list[str]]]:
        """Return the grids of text to print. A grid is a list of lines of cells, header first."""
        rows = self.rows + self.summary
        columns = {key: [str(row[key]) for row in rows] for key in _LABEL_KEYS if key in rows[0]}
        for measure in self.measures:
            columns[measure.replace("_", " ")] = [_with_interval(row, measure) for row in rows]
            published = [row[f"{measure}_published"] for row in rows]
            if any(published):
                columns[f"{measure} published"] = [format_score(value, "") for value in published]
        columns |= {key: [str(row[key]) for row in rows] for key in ("n", "skipped")}
        header = ["published" if name.endswith(" published") else name for name in columns]
        lines = [list(cells) for cells in zip(*columns.values(), strict=True)]
        return [[header, *lines]]

    def _skips(self) -> list[str]:
        """Return a sentence for each reason why rows were skipped, with their number."""
        by_reason: dict[str, Counter[str]] = {}
        for row in self.rows:
            for reason, count in row["skipped_why"].items():
                # Every method reports a subset's skipped rows, so a sum would count them again.
                by_subset = by_reason.setdefault(reason, Counter())
                by_subset[row["subset"]] = max(count, by_subset[row["subset"]])
        return [f"Skipped {counts.total()}: {reason}." for reason, counts in by_reason.items()]


def score_row(
    method: str,
    subset: str,
    estimates: Mapping[str, Estimate],
    n: int,
    skipped: Mapping[str, int],
    published: Sequence[float] = (),
    **extra: object,
) -> ScoreRow:
    """Return one row of a `Table`. A number that is not finite becomes None.

    `published` is empty, or has the paper's value for each estimate. `extra` adds further keys.
    """
    measures: ScoreRow = {}
    for k, (name, estimate) in enumerate(estimates.items()):
        in_paper = published[k] if published else math.nan
        numbers = (estimate.value, *estimate.interval, in_paper)
        values = [value if math.isfinite(value) else None for value in numbers]
        if k == 0:
            measures.update(zip(("score", "low", "high", "published"), values, strict=True))
        for suffix, value in zip(MEASURE_SUFFIXES, values, strict=True):
            measures[name + suffix] = value
    counts = {"n": n, "skipped": sum(skipped.values()), "skipped_why": dict(skipped)}
    return {"method": method, "subset": subset, **extra, **measures, **counts}


def choose_methods(
    methods: MethodChoices, known: Iterable[str], default: Iterable[str], best: str
) -> dict[str, MethodChoice]:
    """Check the user's `methods=`, and return each method under the name that the table shows.

    None stands for the `default` methods, and "best" for the method named `best`.
    """
    if methods is None:
        methods = default
    elif isinstance(methods, str) or callable(methods):
        methods = [methods]
    elif not methods:
        methods = [""]  # An empty list is refused below, like an unknown name.
    by_name: dict[str, MethodChoice] = {}
    for method in methods:
        if not callable(method):
            method = check_choice("method", method, (*known, "best"))
            if method == "best":
                method = best
        name = attribution.name(method)
        if by_name.setdefault(name, method) != method:
            raise AltiError(f"Two methods are named {name!r}. Give each function its own name.")
    return by_name


def format_score(value: float | None, missing: str = "-") -> str:
    if value is None:
        return missing
    return f"{value:.3f}"


def _with_interval(row: ScoreRow, measure: str) -> str:
    """Format a measure as `0.500 [0.400, 0.600]`, or alone if it has no interval."""
    score, low, high = row[measure], row[f"{measure}_low"], row[f"{measure}_high"]
    if low is None:
        return format_score(score)
    return f"{format_score(score)} [{format_score(low)}, {format_score(high)}]"


def _aligned(grid: list[list[str]]) -> str:
    """Return a grid as lines of text, with its columns padded to equal widths."""
    grid = [[text.visible(cell) for cell in line] for line in grid]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in grid)
