"""The result of `al.alti`."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.rollout import multiplied
from ..errors import AltiError
from .base import Shares, axes
from .grouping import Grouping, Spans, tokens_without_bos, without_first, zero_first


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AltiResult(Shares):
    """ALTI's contribution matrix for each layer, and their rollout.

    `scores` is the rollout's row at `pos`: a decoder's last token, or an encoder's mask or [CLS].

    >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
    >>> round(float(mix.scores.sum() + mix.sink), 3)
    1.0
    """

    layers: Float[Tensor, "layer dest src"] | None  # None with keep="rollout"
    scores: Float[Tensor, " src"]
    pos: int | None
    _rollout: Float[Tensor, "dest src"] | None

    _sink: Float[Tensor, ""] | None = None
    # If edits are folded into `layers`, these are the diagonals without edits. Damping needs them.
    _own_shares: Float[Tensor, "layer dest"] | None = None

    _KIND = "alti"
    _AXES = axes(scores="src", layers="layer dest src", rollout="dest src")

    @property
    def sink(self) -> Float[Tensor, ""]:
        """The share of a decoder's first position, which idle heads attend to.

        This share is kept out of `scores`, which has 0 at that position.
        """
        return self.scores.new_zeros(()) if self._sink is None else self._sink

    @property
    def terms(self) -> dict[str, float]:
        """The shares that sum to 1, by name: the tokens', and any of the sink or of your edits."""
        terms = {"tokens": float(self.scores.sum())}
        if self._sink is not None:
            terms["the sink"] = float(self._sink)
        return terms | self._edit_terms()

    def rollout(self, start: int = 0, stop: int | None = None) -> Float[Tensor, "dest src"]:
        """Return how much the output of layer `stop - 1` draws on the input of layer `start`.

        Args:
            start: the first layer of the window.
            stop: one past its last layer. By default the window ends with the model.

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
        if stop is None:
            stop = count
        if not (-count <= start < count and -count <= stop <= count):
            raise AltiError(f"The window ({start}, {stop}) lies outside the {count} layers.")
        window = range(count)[start:stop]
        if not window:
            raise AltiError(f"The window ({start}, {stop}) is empty. `stop` is not included.")
        return multiplied(map(self._calibrated_layer, window)).clone()

    def _calibrated_layer(self, layer: int) -> Float[Tensor, "dest src"]:
        """Return one layer's matrix as the rollout multiplies it."""
        assert self.layers is not None
        own_shares = None if self._own_shares is None else self._own_shares[layer]
        return self.info.rollout.for_shares(self.layers[layer], own_shares)

    def merge(self, spans: Spans | None = None) -> "AltiResult":
        """Merge tokens into words or named spans. Sources add, and destinations average.

        Args:
            spans: a dict from each span's name to its text, positions or `Box`. "messages" merges
                each message of a chat, and "regions" each region of an image. By default, tokens
                merge into words.

        Returns:
            A new result in which each word or span counts as one token.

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

        layers = None
        if self.layers is not None:
            layers = merged(self.layers)
        return self._derive(
            "merge",
            layers=layers,
            scores=groups.add(self.scores),
            pos=groups.new_position(self.pos),
            _rollout=merged(self.rollout()),
            _own_shares=None,
            _tokens=groups.tokens,
        )

    @property
    def _has_sink_column(self) -> bool:
        """Tell whether the first column of the matrices is the sink, and nothing else."""
        is_alone = self._tokens.ids[0] >= 0 or "merge" not in self.info.derived
        return self._sink is not None and is_alone

    def without_bos(self) -> "AltiResult":
        """Drop the BOS's row and column, and scale the rest to sum to 1 again.

        Returns:
            A new result, or this same result if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.without_bos().str_tokens[0]
        'The'
        """
        if not self.info.bos:
            return self
        self._require_shares("without_bos")

        has_edits = bool(self.edits)

        def renormalised(matrix: Tensor) -> Tensor:
            matrix = without_first(matrix[..., 1:, :], has_edits)
            if not has_edits:
                # A token that drew on the BOS alone now draws on itself.
                matrix.diagonal(dim1=-2, dim2=-1).add_(matrix.sum(-1) == 0)
            return matrix

        layers = None
        if self.layers is not None:
            layers = renormalised(self.layers)
        scores = torch.cat([self.scores[:1] + self.sink, self.scores[1:]])
        return self._derive(
            "without_bos",
            _sink=None,
            _tokens=tokens_without_bos(self._tokens),
            layers=layers,
            scores=without_first(scores, has_edits),
            edits=self.edits.map(lambda share: share / (1 - scores[0]).clamp_min(1e-30)),
            pos=self.pos - 1 if self.pos else None,
            _rollout=renormalised(self.rollout()),
            _own_shares=None,
        )

    def _settled(self) -> "AltiResult":
        # The rollout of a mean is not the mean of the rollouts.
        return replace(self, _rollout=self.rollout(), _own_shares=None)
