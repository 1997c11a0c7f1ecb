"""The result of `al.compare`."""

from dataclasses import dataclass, replace
from math import nan
from typing import TYPE_CHECKING, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_choice, check_count
from ..text.inputs import plain
from .base import Result, axes
from .grouping import head_labels
from .intervals import RunningMean
from .objectives import ObjectiveLabel

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from pandas import DataFrame, Series

Unit = Literal["heads", "tokens"]
_APART = 0.01  # A smaller fraction of the largest score is rounding, or too small to matter.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Several methods' scores for the same heads and tokens. NaN where a method gave none.

    >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
    >>> both.head_scores.shape
    torch.Size([3, 12, 12])
    """

    methods: tuple[str, ...]
    head_scores: Float[Tensor, "method layer head"]
    token_scores: Float[Tensor, "method src"]
    objective: str | None = None  # None in a file from before format 4.
    at: str | None = None  # Where the objective was read, if not at the logits.
    # The scores of each prompt. `head_scores` and `token_scores` are their means.
    _head_rows: Float[Tensor, "method row layer head"] | None = None
    _token_rows: Float[Tensor, "method row src"] | None = None
    # The first prompt as its user wrote it, with any corrupted twin and answers, if recorded.
    _prompt: str | None = None
    _corrupted: str | None = None
    _answer: str | None = None
    _incorrect: str | None = None

    _ALIGNED = ("methods",)
    _KIND = "comparison"
    _TABLE = "head_scores"
    _AXES = axes(head_scores="method layer head", token_scores="method src")

    def table(self, unit: Unit = "heads") -> "DataFrame":
        """Return the scores side by side.

        Args:
            unit: "heads" or "tokens".

        Returns:
            A DataFrame with a column for each method, and a row for each head or token.

        Raises:
            AltiError: for an unknown unit.

        >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
        >>> both.table("heads").shape
        (144, 3)
        """
        import pandas

        check_choice("unit", unit, ("heads", "tokens"))
        if unit == "heads":
            scores = self.head_scores.flatten(1)
            index = pandas.Index(head_labels(*self.head_scores.shape[1:]), name="head")
        elif all(self._tokens.named):
            scores, index = self.token_scores, pandas.Index(self.str_tokens, name="token")
        else:
            scores, places = self.token_scores, enumerate(self.str_tokens)
            index = pandas.MultiIndex.from_tuples(places, names=["position", "token"])
        return pandas.DataFrame(scores.T.numpy(), index, self.methods).dropna(axis=1, how="all")

    def intervals(self, unit: Unit = "heads") -> "DataFrame":
        """Return 95% confidence intervals of `table`, which holds means over the prompts.

        Args:
            unit: "heads" or "tokens".

        Returns:
            A DataFrame like `table`, with the columns `low` and `high` under each method.

        Raises:
            AltiError: for an unknown unit, or fewer than two prompts.

        >>> both = al.compare(al.load("gpt2"), ["The keys", "The dogs"], None, " are", " is")
        >>> list(both.intervals()["alti"])
        ['low', 'high']
        """
        import pandas

        index, running = self.table(unit).index, RunningMean()
        rows = self._head_rows if unit == "heads" else self._token_rows
        if rows is not None:
            running.add(rows.flatten(2).transpose(0, 1))
        if running.error is None:
            raise AltiError("An interval needs the scores of several prompts. Give compare a list.")
        bounds = torch.stack([running.mean - running.error, running.mean + running.error], 1)
        columns = pandas.MultiIndex.from_product([self.methods, ("low", "high")])
        table = pandas.DataFrame(bounds.flatten(0, 1).T.numpy(), index, columns)
        return table.dropna(axis=1, how="all")

    def correlations(self, unit: Unit = "heads", *, absolute: bool = False) -> "DataFrame":
        """Return Spearman's rank correlation between each pair of methods.

        Args:
            unit: "heads" or "tokens".
            absolute: rank by absolute score. Use this to compare with ALTI, which has no sign.

        Returns:
            A square DataFrame.

        Raises:
            AltiError: for an unknown unit.

        >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
        >>> both.correlations().shape
        (3, 3)
        """
        table = self.table(unit)
        return (table.abs() if absolute else table).corr("spearman")

    def overlap(self, unit: Unit = "heads", k: int = 10) -> "DataFrame":
        """Return the fraction of their `k` largest absolute scores that each two methods share.

        A score of exactly zero never counts among the largest. If that leaves a method fewer than
        `k`, the other method's list is cut to the same length.

        Args:
            unit: "heads" or "tokens".
            k: how many heads or tokens to take from each method.

        Returns:
            A square DataFrame.

        Raises:
            AltiError: for an unknown unit.

        >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
        >>> float(both.overlap(k=5).alti["alti"])
        1.0
        """
        from pandas import DataFrame

        check_count("k", k)
        sizes = self.table(unit).abs()
        ranks, counts = sizes.rank(method="first", ascending=False), (sizes > 0).sum()

        def shared(first: str, second: str) -> float:
            length = min(k, counts[first], counts[second])
            in_both = (ranks[[first, second]] <= length).all(axis=1)
            return in_both.sum() / length if length else nan

        return DataFrame({a: {b: shared(a, b) for b in sizes} for a in sizes}, dtype=float)

    def outliers(self, first: str, second: str, unit: Unit = "heads", k: int = 5) -> "Series":
        """Return the heads or tokens on which two methods differ most.

        Each method's scores are divided by their largest magnitude. If one of the two has no
        negative score, as ALTI has none, then magnitudes are compared.

        Args:
            first: a method's name.
            second: another method's name.
            unit: "heads" or "tokens".
            k: the most to return. A difference below 0.01 is left out.

        Returns:
            A pandas Series of the second's scaled score minus the first's, furthest from 0 first.

        Raises:
            AltiError: for an unknown unit, or a method that does not score it.

        >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
        >>> len(both.outliers("alti", "alti_logit", k=3))
        3
        """
        check_count("k", k)
        table = self.table(unit)
        pair = [table[check_choice("method", name, table.columns)] for name in (first, second)]
        if any(scores.min() >= 0 for scores in pair):
            pair = [scores.abs() for scores in pair]
        a, b = (scores / (scores.abs().max() or 1) for scores in pair)
        apart = (b - a).sort_values(key=abs, ascending=False, kind="stable")
        return apart[apart.abs() >= _APART].head(k)

    def add(
        self, name: str, *, heads: "ArrayLike | None" = None, tokens: "ArrayLike | None" = None
    ) -> "Comparison":
        """Add your own scores as one more method.

        Args:
            name: the name of the new method.
            heads: a score for each head, of shape `[layer, head]`.
            tokens: a score for each input token, of shape `[src]`.

        Returns:
            A new comparison.

        Raises:
            AltiError: for a name that is taken, or scores of another shape.

        >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
        >>> both.add("recency", tokens=range(6)).methods[-1]
        'recency'
        """
        if name in self.methods:
            raise AltiError(f"There is already a method {name!r}. Choose another name.")
        if heads is None and tokens is None:
            raise AltiError("Give scores for heads=, tokens= or both.")

        def extended(table: Tensor, scores: object, unit: str) -> Tensor:
            if scores is None:
                return _with_nan_row(table)
            column = torch.as_tensor(plain(scores), device="cpu")
            if column.shape not in (table[0].shape, table[0].flatten().shape):
                raise AltiError(
                    f"{unit}= has shape {list(column.shape)}, and must have {list(table[0].shape)}."
                )
            return torch.cat([table, column.to(table).view_as(table[:1])])

        head_rows, token_rows = self._head_rows, self._token_rows
        if head_rows is not None:
            head_rows = _with_nan_row(head_rows)
        if token_rows is not None:
            token_rows = _with_nan_row(token_rows)
        return replace(
            self,
            methods=(*self.methods, str(name)),
            head_scores=extended(self.head_scores, heads, "heads"),
            token_scores=extended(self.token_scores, tokens, "tokens"),
            _head_rows=head_rows,
            _token_rows=token_rows,
        )

    @property
    def _explains(self) -> ObjectiveLabel | None:
        if self.objective is None:
            return None
        return ObjectiveLabel(self.objective, self.at)

    def _axis_names(self, axis: str) -> list[str] | None:
        return list(self.methods) if axis == "method" else None


def _with_nan_row(table: Tensor) -> Tensor:
    """Append a method that has no scores."""
    return torch.cat([table, torch.full_like(table[:1], torch.nan)])
