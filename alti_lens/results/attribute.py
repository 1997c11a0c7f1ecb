"""The result of `al.attribute`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from .base import Result, axes
from .grouping import Grouping, Ranked, Spans, after_first, top


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribution(Result):
    """One score for each input token, by any method."""

    scores: Float[Tensor, " src"]
    method: str

    _AXES = axes(scores="src")

    def top(self, k: int = 5) -> list[Ranked]:
        """The tokens with the highest scores."""
        return top(self.scores, self._tokens, k)

    def merge(self, spans: Spans | None = None) -> "Attribution":
        """By word, or by named spans of text or positions: `{"subject": "The keys"}`."""
        groups = Grouping.by(self._tokens, spans)
        return self._derive("merge", scores=groups.add(self.scores), _tokens=groups.tokens)

    def without_bos(self) -> "Attribution":
        """Without the BOS or [CLS]. The other scores stay as they are."""
        if not self.info.bos:
            return self
        rest = after_first(self._tokens)
        return self._derive("without_bos", scores=self.scores[1:].clone(), _tokens=rest)
