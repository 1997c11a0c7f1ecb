"""The result of `al.attribute`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ..views import text
from ..views.panels import Panel, Strip
from .base import Scored, axes
from .grouping import Grouping, Spans, after_first


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribution(Scored):
    """One score for each input token, by any method."""

    scores: Float[Tensor, " src"]
    method: str

    _KIND = "attribution"
    _VIEWS = ("tokens",)
    _AXES = axes(scores="src")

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

    def _view_tokens(self) -> list[Panel]:
        scale = self._scale(self.scores, bool((self.scores < 0).any()))
        return [Strip(text.visible(self.method), self._tokens, self.scores, scale)]
