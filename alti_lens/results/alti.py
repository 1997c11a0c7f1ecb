"""The result of `al.alti`."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..methods.rollout import rollout
from .base import Result, axes
from .grouping import Grouping, Ranked, Spans, after_first, rescaled, top


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AltiResult(Result):
    """`scores` is the rollout's row at `pos`: a decoder's last token, else the mask or [CLS]."""

    layers: Float[Tensor, "layer dest src"] | None  # None with keep="rollout"
    scores: Float[Tensor, " src"]
    pos: int | None
    _rollout: Float[Tensor, "dest src"] | None

    _AXES = axes(scores="src", layers="layer dest src", rollout="dest src")

    def rollout(self, start: int = 0, stop: int | None = None) -> Float[Tensor, "dest src"]:
        """How much the output of layer `stop - 1` draws on the input of layer `start`."""
        if self._rollout is not None and (start, stop) == (0, None):
            return self._rollout.clone()
        if self.layers is None:
            raise AltiError('A window needs every layer. Call al.alti without keep="rollout".')
        self._require_underived("a window of the rollout")
        count = len(self.layers)
        stop = count if stop is None else stop
        if not (-count <= start < count and -count <= stop <= count):
            raise AltiError(f"The window ({start}, {stop}) lies outside the {count} layers.")
        if not len(window := self.layers[start:stop]):
            raise AltiError(f"The window ({start}, {stop}) is empty. `stop` is not included.")
        return rollout(window).clone()

    def top(self, k: int = 5) -> list[Ranked]:
        """The tokens with the highest scores."""
        return top(self.scores, self._tokens, k)

    def merge(self, spans: Spans | None = None) -> "AltiResult":
        """By word, or by named spans of text or positions: `{"subject": "The keys"}`."""
        groups = Grouping.by(self._tokens, spans)
        return self._derive(
            "merge",
            layers=None if self.layers is None else groups.average(groups.add(self.layers)),
            scores=groups.add(self.scores),
            pos=None if self.pos is None else groups.of[self.pos],
            _rollout=groups.average(groups.add(self.rollout())),
            _tokens=groups.tokens,
        )

    @property
    def bos_share(self) -> float:
        """The part of `scores` that goes to the BOS or [CLS]."""
        return float(self.scores[0]) if self.info.bos else 0.0

    def without_bos(self) -> "AltiResult":
        """Without the BOS's row and column, and the rest scaled to sum to 1 again."""
        if not self.info.bos:
            return self
        self._require_shares("without_bos")

        def rest(matrix: Tensor) -> Tensor:
            matrix = rescaled(matrix[..., 1:, 1:])
            matrix.diagonal(dim1=-2, dim2=-1).add_(matrix.sum(-1) == 0)
            return matrix

        return self._derive(
            "without_bos",
            _tokens=after_first(self._tokens),
            layers=None if self.layers is None else rest(self.layers),
            scores=rescaled(self.scores[1:]),
            pos=self.pos - 1 if self.pos else None,
            _rollout=rest(self.rollout()),
        )

    def _settled(self) -> "AltiResult":
        # The rollout of a mean is not the mean of the rollouts.
        return replace(self, _rollout=self.rollout())
