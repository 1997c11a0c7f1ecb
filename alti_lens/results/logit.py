"""The result of `al.alti_logit`."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from .base import Result, axes
from .grouping import Grouping, Ranked, Spans, after_first, head_labels, top, top_heads

Scalar = Float[Tensor, ""]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitResult(Result):
    """`scores.sum() + mlp.sum() + bias == logit`.

    In an encoder-decoder, `src` is the `n_source` source tokens and then the decoder's input.
    """

    scores: Float[Tensor, " src"]  # by_layer summed, plus `embed` at `pos`
    by_layer: Float[Tensor, "layer src"]  # routed to the input tokens
    direct: Float[Tensor, "layer head src"]  # before routing
    mlp: Float[Tensor, " layer"]
    patched: Float[Tensor, "layer head"]  # what hooks put in heads' places; a part of `bias`
    embed: Scalar
    bias: Scalar
    logit: Scalar  # before `soft_cap`, where the model has one
    answer: str
    answer_id: int | None
    incorrect: str | None
    incorrect_id: int | None
    pos: int | None
    n_source: int
    soft_cap: float | None

    _ALIGNED = ("n_source",)
    _AXES = axes(
        scores="src",
        unrouted="src",
        by_layer="layer src",
        direct="layer head src",
        heads="layer head",
        patched="layer head",
        mlp="layer",
    )

    @property
    def unrouted(self) -> Float[Tensor, " src"]:
        """`scores` without ALTI's routing: the paper's baseline "Logit"."""
        return self.direct.sum((0, 1)) + (self.scores - self.by_layer.sum(0))

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's direct logit attribution."""
        if self.n_source:
            raise AltiError(
                "An encoder-decoder has two sets of heads. Use direct[..., :n_source].sum(-1) for "
                "cross-attention, and direct[..., n_source:].sum(-1) for self-attention."
            )
        return self.direct.sum(-1) + self.patched

    def head(self, label: str) -> Float[Tensor, " src"]:
        """One head's part from each source, by TransformerLens's label, such as `"L9H9"`."""
        labels = head_labels(*self.patched.shape)
        if label not in labels:
            raise AltiError(f"{label!r} is not a head. Use {labels[0]!r} to {labels[-1]!r}.")
        return self.direct.flatten(0, 1)[labels.index(label)]

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """The heads that add most to the logit; with a negative `k`, those that take most away."""
        return top_heads(self.heads, k)

    def top(self, k: int = 5) -> list[Ranked]:
        """The tokens with the highest scores."""
        return top(self.scores, self._tokens, k)

    def merge(self, spans: Spans | None = None) -> "LogitResult":
        """By word, or by named spans of text or positions: `{"subject": "The keys"}`."""
        groups = Grouping.by(self._tokens, spans, self.n_source)
        return self._derive(
            "merge",
            scores=groups.add(self.scores),
            by_layer=groups.add(self.by_layer),
            direct=groups.add(self.direct),
            pos=None if self.pos is None else groups.of[self.pos],
            n_source=len(set(groups.of[: self.n_source])),
            _tokens=groups.tokens,
        )

    @property
    def bos_share(self) -> float:
        """The BOS's part of the scores' absolute sum."""
        sizes = self.scores.abs()
        return float(sizes[0] / sizes.sum()) if self.info.bos and sizes.any() else 0.0

    def without_bos(self) -> "LogitResult":
        """With the BOS's score moved into `bias`, so that the parts still sum to the logit."""
        if not self.info.bos:
            return self
        return self._derive(
            "without_bos",
            _tokens=after_first(self._tokens),
            scores=self.scores[1:].clone(),
            by_layer=self.by_layer[:, 1:].clone(),
            direct=self.direct[..., 1:].clone(),
            bias=self.bias + self.scores[0],
            pos=self.pos - 1 if self.pos else None,
            n_source=max(0, self.n_source - 1),
        )
