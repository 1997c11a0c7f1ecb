"""The result of `al.alti`."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.rollout import multiplied
from ..errors import AltiError
from .base import Shares, axes
from .grouping import Grouping, Spans, after_first, without_first, zero_first


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AltiResult(Shares):
    """`scores` is the rollout's row at `pos`: a decoder's last token, else the mask or [CLS].

    >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
    >>> round(float(mix.scores.sum() + mix.sink), 3)
    1.0
    """

    layers: Float[Tensor, "layer dest src"] | None  # None with keep="rollout"
    scores: Float[Tensor, " src"]
    pos: int | None
    _rollout: Float[Tensor, "dest src"] | None

    _sink: Float[Tensor, ""] | None = None
    # Where edits are folded into `layers`: the diagonals without them, which damping needs.
    _own_shares: Float[Tensor, "layer dest"] | None = None

    _KIND = "alti"
    _AXES = axes(scores="src", layers="layer dest src", rollout="dest src")

    @property
    def sink(self) -> Float[Tensor, ""]:
        """The share of a decoder's first position, where idle heads rest. `scores` has 0 there.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> bool(0 < mix.sink < 1)
        True
        """
        return self.scores.new_zeros(()) if self._sink is None else self._sink

    def rollout(self, start: int = 0, stop: int | None = None) -> Float[Tensor, "dest src"]:
        """Give how much the output of layer `stop - 1` draws on the input of layer `start`.

        Args:
            start: the first layer.
            stop: one past the last.

        Returns:
            The product of those layers' matrices, each calibrated as `info.rollout` says.

        Raises:
            AltiError: for an empty window, or a window of a result that was merged or kept no
                layers.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.rollout(2, 6).shape
        torch.Size([6, 6])
        """
        if self._rollout is not None and (start, stop) == (0, None):
            return self._rollout.clone()
        if self.layers is None:
            raise AltiError('A window needs every layer. Call al.alti without keep="rollout".')
        self._require_underived("a window of the rollout")
        count = len(self.layers)
        stop = count if stop is None else stop
        if not (-count <= start < count and -count <= stop <= count):
            raise AltiError(f"The window ({start}, {stop}) lies outside the {count} layers.")
        window = range(count)[start:stop]
        if not window:
            raise AltiError(f"The window ({start}, {stop}) is empty. `stop` is not included.")
        return multiplied(map(self._calibrated_layer, window)).clone()

    def _calibrated_layer(self, layer: int) -> Float[Tensor, "dest src"]:
        assert self.layers is not None
        own = None if self._own_shares is None else self._own_shares[layer]
        return self.info.rollout.for_shares(self.layers[layer], own)

    def merge(self, spans: Spans | None = None) -> "AltiResult":
        """Merge tokens into words or named spans. Sources add, and destinations average.

        Args:
            spans: names, each with its text, positions or `Box`; "messages", for a chat; or
                "regions", for pictures. By default, words.

        Returns:
            A result of this kind, with a token for each word or span.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.merge({"subject": "The keys"}).str_tokens[1:3]
        ['subject', ' to']
        """
        return self._grouped(Grouping.by(self._tokens, spans))

    def _grouped(self, groups: Grouping) -> "AltiResult":
        def merged(matrix: Tensor) -> Tensor:
            if self._has_sink_column and not groups.leaves_first_alone:
                matrix = zero_first(matrix)
            return groups.average(groups.add(matrix))

        return self._derive(
            "merge",
            layers=None if self.layers is None else merged(self.layers),
            scores=groups.add(self.scores),
            pos=None if self.pos is None else groups.of[self.pos],
            _rollout=merged(self.rollout()),
            _own_shares=None,
            _tokens=groups.tokens,
        )

    @property
    def _has_sink_column(self) -> bool:
        """Tell whether the first column of the matrices is the sink, and nothing else."""
        return self._sink is not None and self._tokens.ids[0] >= 0

    def without_bos(self) -> "AltiResult":
        """Drop the BOS's row and column, and scale the rest to sum to 1 again.

        Returns:
            A result of this kind; this one, if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.without_bos().str_tokens[0]
        'The'
        """
        if not self.info.bos:
            return self
        self._require_shares("without_bos")

        def rest(matrix: Tensor) -> Tensor:
            matrix = without_first(matrix[..., 1:, :], bool(self.edits))
            matrix.diagonal(dim1=-2, dim2=-1).add_((matrix.sum(-1) == 0) & (not self.edits))
            return matrix

        scores = torch.cat([self.scores[:1] + self.sink, self.scores[1:]])
        return self._derive(
            "without_bos",
            _sink=None,
            _tokens=after_first(self._tokens),
            layers=None if self.layers is None else rest(self.layers),
            scores=without_first(scores, bool(self.edits)),
            edits=self.edits.map(lambda share: share / (1 - scores[0]).clamp_min(1e-30)),
            pos=self.pos - 1 if self.pos else None,
            _rollout=rest(self.rollout()),
            _own_shares=None,
        )

    def _settled(self) -> "AltiResult":
        # The rollout of a mean is not the mean of the rollouts.
        return replace(self, _rollout=self.rollout(), _own_shares=None)
