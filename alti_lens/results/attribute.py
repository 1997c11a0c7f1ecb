"""The result of `al.attribute`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ..views import scenes, text
from ..views.panels import Panel, Strip
from .base import Scored, axes
from .grouping import Grouping, Spans, after_first


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribution(Scored):
    """One score for each input token, by any method.

    >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
    >>> keys.method
    'erasure'
    """

    scores: Float[Tensor, " src"]
    method: str
    # For frozen-linear: the objective, and the part of it that comes from no token.
    logit: Float[Tensor, ""] | None = None
    bias: Float[Tensor, ""] | None = None

    _KIND = "attribution"
    _VIEWS = ("tokens",)
    _AXES = axes(scores="src")

    def merge(self, spans: Spans | None = None) -> "Attribution":
        """By word, or by named spans. Sources add.

        Args:
            spans: names, each with its text or positions; or "messages", for a chat. By default,
                words.

        Returns:
            A result of this kind, with a token for each word or span.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
        >>> keys.merge({"subject": "The keys"}).str_tokens[1:3]
        ['subject', ' to']
        """
        return self._grouped(Grouping.by(self._tokens, spans))

    def _grouped(self, groups: Grouping) -> "Attribution":
        return self._derive("merge", scores=groups.add(self.scores), _tokens=groups.tokens)

    def without_bos(self) -> "Attribution":
        """Without the BOS or [CLS]. The other scores stay as they are.

        Returns:
            A result of this kind; this one, if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
        >>> keys.without_bos().str_tokens[0]
        'The'
        """
        if not self.info.bos:
            return self
        bias = None if self.bias is None else self.bias + self.scores[0]
        rest = after_first(self._tokens)
        return self._derive("without_bos", scores=self.scores[1:].clone(), bias=bias, _tokens=rest)

    def _view_tokens(self) -> list[Panel]:
        scale = self._scale(self.scores, bool((self.scores < 0).any()))
        title = text.visible(self.method)
        if self.logit is not None and self.bias is not None:
            title += f": {self.logit:.2f} = tokens {self.scores.sum():.2f}, biases {self.bias:+.2f}"
        return [
            Strip(title, self._tokens, self.scores, scale),
            *self._edits_strip("Your edits, among the biases", scale),
        ]

    def _scene(self, room: int) -> scenes.Scene:
        return scenes.strips([panel for panel in self._view_tokens() if isinstance(panel, Strip)])
