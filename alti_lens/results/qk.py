"""The result of `al.qk`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from .base import Result, axes
from .objectives import ObjectiveLabel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QKResult(Result):
    """One attention score, split in two ways: by what wrote its query, and what wrote its key.

    >>> look = al.qk(al.load("gpt2"), "The keys to the cabinet", "L5H5", src=2)
    >>> abs(sum(look.by_query.values()) - float(look.score)) < 1e-3
    True
    """

    score: Float[Tensor, ""]  # The model's attention score, after scaling and before the softmax.
    # All the parts but "bias", routed to the input tokens. The first position holds the sink.
    query_tokens: Float[Tensor, " src"]
    key_tokens: Float[Tensor, " src"]
    head: str
    # A position is None in a mean or difference of results that disagree on it.
    dest: int | None
    src: int | None
    against: int | None
    _query: Float[Tensor, " sender"]
    _key: Float[Tensor, " sender"]
    _senders: tuple[str, ...]

    _ALIGNED = ("_senders",)
    _KIND = "qk"
    _TABLE = "query"
    _AXES = axes(query="sender", key="sender", query_tokens="src", key_tokens="src")

    @property
    def by_query(self) -> dict[str, float]:
        """The part of `score` that each sender, or "bias", wrote into the query.

        >>> list(al.qk(al.load("gpt2"), "The keys to", "L0H1", src=2).by_query)
        ['embed', 'bias']
        """
        return dict(zip(self._senders, self._query.tolist(), strict=True))

    @property
    def by_key(self) -> dict[str, float]:
        """The part of `score` that each sender, or "bias", wrote into the key."""
        return dict(zip(self._senders, self._key.tolist(), strict=True))

    @property
    def _explains(self) -> ObjectiveLabel | None:
        if self.against is not None:
            return ObjectiveLabel("score against another source", None)
        if self.info.derived:  # Combining may have dropped `against`, so the objective is unknown.
            return None
        return ObjectiveLabel("score", None)

    def _axis_names(self, axis: str) -> list[str] | None:
        return list(self._senders) if axis == "sender" else None
