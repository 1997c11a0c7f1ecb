"""ALTI's quadratic step for a gated attention or a mixer, whose parts fit no fused kernel:

    T_ij = scale_i * (gate_i * sum_t pattern_i(j+t) * value_tj) @ W_O

A part costs a product with all of `W_O`, so it is made only where that is needed. By Cauchy and
Schwarz, each coordinate of a part is at most the length of its gated vector times that of its
column of `W_O`. Where this is under the whole in every coordinate, the L1 term is linear, and the
gate folds into the query of one more attention. That holds wherever a scan has decayed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from ..axes import Stream
from .indexing import ALL
from .matmul import times
from .reduction import Measure, score
from .stored_pattern import Pattern
from .work import sign

_DESTS, _SOURCES = 64, 8  # In one product with W_O: 512 parts, which stay in a CPU's cache.
_MARGIN = 1.001  # Of a bound, over its own rounding.
_LEAST = 2.0**-80  # A smaller weight counts as zero, since denormal numbers are slow.
Band = Float[Tensor, "head dest src"]  # A pattern's rows, and a column of zeros for each later tap.


def proximity(
    pattern: Pattern,
    values: Sequence[Float[Tensor, "batch src head d_head"]],
    gate: Float[Tensor, "batch dest head d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    whole: Stream,
    scale: Float[Tensor, "batch dest 1"] | None,
    measure: Measure,
    want_own: bool,
) -> tuple[Float[Tensor, "batch dest src"], Stream | None]:
    """Score each part against its whole, and give `T_ii`. `values` has an entry for each tap."""
    batch, _, dests, sources = pattern.shape
    weight, gate = W_O.flatten(0, 1), gate if scale is None else gate * scale[..., None]
    raw = whole.new_zeros(batch, dests, sources)
    own = torch.empty_like(whole) if want_own else None
    lengths = torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).clamp_min(1e-30)
    for b in range(batch):
        sent = torch.stack([value[b].transpose(0, 1) for value in values], 2)
        row = _Row(sent, sent.square(), gate[b], weight, whole[b])
        reads = times(sign(whole[b]), weight.T).view_as(gate[b]) * gate[b]
        # The longest gated vector whose part is sure to be under the whole in every coordinate.
        safe = (whole[b].abs() / lengths).amin(-1, keepdim=True) / _MARGIN * (measure == "l1")
        for top in range(0, dests, _DESTS):
            some = slice(top, top + _DESTS)
            band = hardshrink(pattern.block(slice(b, b + 1), some, ALL)[0].float(), _LEAST)
            band = pad(band, (0, len(values) - 1))
            if own is not None:
                own[b, some] = row.own_parts(band, top)
            if not len(used := band.any(0).any(0)[:sources].nonzero()):
                continue
            seen = slice(max(0, int(used[0]) - len(values) + 1), int(used[-1]) + 1)
            if measure == "l1":
                raw[b, some, seen] = row.linear(band, reads[some], seen)
            is_needed = row.bound(band, some, seen) > safe[some]
            row.score_in_full(band, top, seen.start, is_needed, measure, raw[b])
    return raw, own


@dataclass(frozen=True)
class _Row:
    """One row of a batch."""

    sent: Float[Tensor, "head src tap d_head"]
    squares: Float[Tensor, "head src tap d_head"]
    gate: Float[Tensor, "dest head d_head"]  # With the destination's scale in it.
    weight: Float[Tensor, "heads d_model"]
    whole: Float[Tensor, "dest d_model"]

    def _by_tap(self, band: Band, sources: slice) -> Float[Tensor, "head dest src tap"]:
        return band.unfold(-1, self.sent.shape[2], 1)[:, :, sources]

    def _met(self, queries: Tensor, table: Tensor) -> Float[Tensor, "head dest src tap"]:
        return (queries.transpose(0, 1) @ table.flatten(1, 2).mT).unflatten(-1, table.shape[1:3])

    def linear(self, band: Band, reads: Tensor, sources: slice) -> Float[Tensor, "dest src"]:
        """Give each part along the signs of its whole."""
        edges = self._met(reads, self.sent[:, sources]).mul_(self._by_tap(band, sources))
        return edges.sum(0).sum(-1)

    def bound(self, band: Band, dests: slice, sources: slice) -> Float[Tensor, "dest src"]:
        """Give a length that each part's gated vector does not exceed."""
        sizes = self._met(self.gate[dests].square(), self.squares[:, sources]).sqrt_()
        return sizes.mul_(self._by_tap(band, sources)).abs_().sum(-1).square_().sum(0).sqrt_()

    def own_parts(self, band: Band, top: int) -> Float[Tensor, "dest d_model"]:
        dests = slice(top, top + band.shape[1])
        weights = self._by_tap(band, dests).diagonal(dim1=1, dim2=2).mT
        z = (weights[..., None] * self.sent[:, dests]).sum(2).transpose(0, 1)
        return times((z * self.gate[dests]).flatten(1), self.weight).float()

    def score_in_full(
        self,
        band: Band,
        top: int,
        left: int,
        is_needed: Bool[Tensor, "dest src"],
        measure: Measure,
        raw: Float[Tensor, "dest src"],
    ) -> None:
        """For each few sources, make the parts from their first needed destination to the last."""
        for k, columns in enumerate(is_needed.cpu().split(_SOURCES, 1)):
            if not len(needed := columns.any(1).nonzero()):
                continue
            first, stop, start = int(needed[0]), int(needed[-1]) + 1, left + k * _SOURCES
            dests, sources = slice(top + first, top + stop), slice(start, start + columns.shape[1])
            weights = self._by_tap(band[:, first:stop], sources).permute(0, 2, 1, 3)
            z = (weights @ self.sent[:, sources]).permute(1, 2, 0, 3)
            gated = torch.mul(z, self.gate[dests], out=z.new_empty(z.shape))
            parts = times(gated.flatten(2), self.weight).float()
            raw[dests, sources] = score(parts, self.whole[dests], measure).T
