"""The result of `al.compare`."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_choice
from .base import Result, axes
from .grouping import head_labels

Unit = Literal["heads", "tokens"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Several methods' scores for the same heads and tokens. NaN where a method gave none."""

    methods: tuple[str, ...]
    head_scores: Float[Tensor, "method layer head"]
    token_scores: Float[Tensor, "method src"]

    _ALIGNED = ("methods",)
    _AXES = axes(head_scores="method layer head", token_scores="method src")

    def table(self, unit: Unit = "heads") -> Any:
        """A DataFrame with a column for each method, and a row for each head or token."""
        import pandas

        check_choice("unit", unit, ("heads", "tokens"))
        if unit == "heads":
            scores = self.head_scores.flatten(1)
            index = pandas.Index(head_labels(*self.head_scores.shape[1:]), name="head")
        else:
            scores = self.token_scores
            index = pandas.MultiIndex.from_tuples(
                enumerate(self.str_tokens), names=["position", "token"]
            )
        return pandas.DataFrame(scores.T.numpy(), index, self.methods).dropna(axis=1, how="all")

    def correlations(self, unit: Unit = "heads", *, absolute: bool = False) -> Any:
        """Spearman's rank correlation of each two methods. ALTI has no sign: try `absolute`."""
        table = self.table(unit)
        return (table.abs() if absolute else table).corr("spearman")

    def overlap(self, unit: Unit = "heads", k: int = 10) -> Any:
        """The part of the `k` largest absolute scores that each two methods share.

        A score of exactly zero is never among the largest; then it is a part of the shorter list.
        """
        if k < 1:
            raise AltiError(f"k={k} must be at least 1.")
        sizes = self.table(unit).abs()
        chosen = ((sizes.rank(method="first", ascending=False) <= k) & (sizes > 0)).astype(float)
        counts = chosen.sum().to_numpy()
        return chosen.T @ chosen / counts[:, None].clip(max=counts[None])

    def add(self, name: str, *, heads: Any = None, tokens: Any = None) -> "Comparison":
        """A copy with your own scores as one more method: `[layer, head]`, `[src]` or both."""
        if name in self.methods:
            raise AltiError(f"There is already a method {name!r}. Choose another name.")
        if heads is None and tokens is None:
            raise AltiError("Give scores for heads=, tokens= or both.")

        def extended(table: Tensor, scores: Any, unit: str) -> Tensor:
            if scores is None:
                return torch.cat([table, torch.full_like(table[:1], torch.nan)])
            column = torch.as_tensor(scores.tolist() if hasattr(scores, "tolist") else scores)
            if column.shape not in (table[0].shape, table[0].flatten().shape):
                raise AltiError(
                    f"{unit}= has shape {list(column.shape)}, and must have {list(table[0].shape)}."
                )
            return torch.cat([table, column.to(table).view_as(table[:1])])

        return replace(
            self,
            methods=(*self.methods, str(name)),
            head_scores=extended(self.head_scores, heads, "heads"),
            token_scores=extended(self.token_scores, tokens, "tokens"),
        )
