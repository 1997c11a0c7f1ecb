"""Score ALTI's parts for a gated attention or a token mixer, which fit no fused kernel.

With `t` running over the taps of a convolution, a part is

    T_ij = scale_i * (gate_i * sum_t pattern_i(j+t) * value_tj) @ W_O

Each part costs a product with all of `W_O`, so it is computed only where that is needed:

1. Assume that the part is smaller than the whole `y_i` in every coordinate. Its L1 score is then
   linear, `sign(y_i) . T_ij`, and the gate folds into the query of one more attention.
2. Check that assumption by Cauchy-Schwarz. Each coordinate of a part is at most the length of its
   gated vector times the length of that column of `W_O`.
3. Compute the parts that fail the check in full. The check holds wherever a scan has decayed.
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
_MARGIN = 1.001  # Widens the bound to cover its own rounding error.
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
    """Return each part's score, and with `want_own` also `T_ii`. `values` has one entry per tap."""
    batch, _, n_dests, n_sources = pattern.shape
    later_taps = len(values) - 1
    weight = W_O.flatten(0, 1)
    if scale is not None:
        gate = gate * scale[..., None]
    scores = whole.new_zeros(batch, n_dests, n_sources)
    own = torch.empty_like(whole) if want_own else None
    column_norms = torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).clamp_min(1e-30)

    for b in range(batch):
        sent = torch.stack([value[b].transpose(0, 1) for value in values], 2)
        row = _BatchRow(sent, sent.square(), gate[b], weight, whole[b])
        reads = times(sign(whole[b]), weight.T).view_as(gate[b]) * gate[b]
        # The longest gated vector whose part is sure to be under the whole in every coordinate.
        safe_length = (whole[b].abs() / column_norms).amin(-1, keepdim=True) / _MARGIN
        if measure != "l1":  # Only the L1 score has a linear shortcut.
            safe_length *= 0

        for top in range(0, n_dests, _DESTS):
            dests = slice(top, top + _DESTS)
            band = hardshrink(pattern.block(slice(b, b + 1), dests, ALL)[0].float(), _LEAST)
            band = pad(band, (0, later_taps))
            if own is not None:
                own[b, dests] = row.own_parts(band, top)
            attended = band.any(0).any(0)[:n_sources].nonzero()
            if len(attended) == 0:
                continue
            sources = slice(max(0, int(attended[0]) - later_taps), int(attended[-1]) + 1)
            if measure == "l1":
                scores[b, dests, sources] = row.linear(band, reads[dests], sources)
            is_needed = row.bound(band, dests, sources) > safe_length[dests]
            row.score_in_full(band, top, sources.start, is_needed, measure, scores[b])
    return scores, own


@dataclass(frozen=True)
class _BatchRow:
    """The tensors of one row of a batch, and the steps that score its parts."""

    sent: Float[Tensor, "head src tap d_head"]
    squares: Float[Tensor, "head src tap d_head"]
    gate: Float[Tensor, "dest head d_head"]  # With the destination's scale in it.
    weight: Float[Tensor, "heads d_model"]
    whole: Float[Tensor, "dest d_model"]

    def _by_tap(self, band: Band, sources: slice) -> Float[Tensor, "head dest src tap"]:
        """Return `pattern_i(j+t)` for each source `j` and tap `t`."""
        return band.unfold(-1, self.sent.shape[2], 1)[:, :, sources]

    def _dot_products(self, queries: Tensor, table: Tensor) -> Float[Tensor, "head dest src tap"]:
        """Return each destination's dot product with each source and tap, within each head."""
        return (queries.transpose(0, 1) @ table.flatten(1, 2).mT).unflatten(-1, table.shape[1:3])

    def linear(self, band: Band, reads: Tensor, sources: slice) -> Float[Tensor, "dest src"]:
        """Return `sign(y_i) . T_ij`, the L1 score of a part that is smaller than its whole."""
        edges = self._dot_products(reads, self.sent[:, sources]).mul_(self._by_tap(band, sources))
        return edges.sum(0).sum(-1)

    def bound(self, band: Band, dests: slice, sources: slice) -> Float[Tensor, "dest src"]:
        """Return an upper bound on the length of each part's gated vector."""
        sizes = self._dot_products(self.gate[dests].square(), self.squares[:, sources]).sqrt_()
        return sizes.mul_(self._by_tap(band, sources)).abs_().sum(-1).square_().sum(0).sqrt_()

    def own_parts(self, band: Band, top: int) -> Float[Tensor, "dest d_model"]:
        """Return `T_ii` for the band whose first destination is `top`."""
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
        scores: Float[Tensor, "dest src"],
    ) -> None:
        """Compute the needed parts, and write their exact scores to `scores`.

        `is_needed` starts at destination `top` and source `left`. Each run of sources is computed
        from its first needed destination to its last.
        """
        for k, columns in enumerate(is_needed.cpu().split(_SOURCES, 1)):
            needed = columns.any(1).nonzero()
            if len(needed) == 0:
                continue
            first, stop = int(needed[0]), int(needed[-1]) + 1
            dests = slice(top + first, top + stop)
            start = left + k * _SOURCES
            sources = slice(start, start + columns.shape[1])
            weights = self._by_tap(band[:, first:stop], sources).permute(0, 2, 1, 3)
            z = (weights @ self.sent[:, sources]).permute(1, 2, 0, 3)
            gated = torch.mul(z, self.gate[dests], out=z.new_empty(z.shape))
            parts = times(gated.flatten(2), self.weight).float()
            scores[dests, sources] = score(parts, self.whole[dests], measure).T
