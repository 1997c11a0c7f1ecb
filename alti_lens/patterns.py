"""An attention pattern that is never whole: each block is made from the queries and keys."""

import functools
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .scratch import scratch
from .trace import ALL, Columns

_ELEMENTS = {"cpu": 2**21, "other": 2**28}
# Half-precision factors with a float32 product, which CUDA has from torch 2.8 on.
_WIDE_PRODUCT = "out_dtype" in (torch.bmm.__doc__ or "")


@dataclass(frozen=True)
class ComputedPattern:
    """`softmax(cap * tanh(scale * q @ k.T) + biases)`, with no tanh where there is no cap."""

    query: Float[Tensor, "batch head dest d_key"]
    key: Float[Tensor, "batch group src d_key"]
    scale: float = 1.0
    cap: float | None = None
    biases: tuple[tuple[Float[Tensor, "#batch #head #dest #src"], float], ...] = ()  # with factors
    allowed: tuple[Bool[Tensor, "#batch #head #dest #src"], ...] = ()
    causal: bool = False
    sinks: Float[Tensor, "#batch head #dest 1"] | None = None  # a score that leads to no source
    known_totals: Float[Tensor, "batch head dest"] | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.query.shape[:3], self.key.shape[2]))

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Tensor:
        totals = self.totals[rows, :, None, dests]
        return self._scores(rows, dests, sources, fleeting).sub_(totals).exp_().mT

    def at(self, columns: Columns) -> Tensor:
        columns = columns.to(self.query.device, non_blocking=True)
        rows = torch.arange(len(columns), device=columns.device)[:, None]

        def chosen(u: Tensor) -> Tensor:
            return u.expand(self.shape[0], -1, self.shape[2], -1)[rows, :, columns].transpose(1, 2)

        later = torch.arange(self.shape[3], device=columns.device) <= columns[:, None, :, None]
        few = ComputedPattern(
            chosen(self.query),
            self.key,
            self.scale,
            self.cap,
            tuple((chosen(bias), factor) for bias, factor in self.biases),
            (*map(chosen, self.allowed), *[later] * self.causal),
            sinks=None if self.sinks is None else chosen(self.sinks),
            known_totals=None
            if self.known_totals is None
            else chosen(self.known_totals[..., None])[..., 0],
        )
        return few.block().transpose(1, 2)

    def times(
        self, value: Float[Tensor, "batch group src d_head"]
    ) -> Float[Tensor, "batch head dest d_head"]:
        value = value.repeat_interleave(self.shape[1] // value.shape[1], 1)
        parts = [
            self.block(ALL, *both, True).to(value) @ value[:, :, both[1]] for both in self._bands()
        ]
        return torch.cat(parts, 2)

    @functools.cached_property
    def totals(self) -> Float[Tensor, "batch head dest"]:
        """The logarithm of each row's softmax denominator."""
        totals = self.known_totals
        if totals is None:
            totals = torch.cat(
                [self._scores(ALL, *both, True).logsumexp(2) for both in self._bands()], 2
            )
            if self.sinks is not None:
                totals = torch.logaddexp(totals, self.sinks[..., 0].float())
        return totals.float().clamp_min(torch.finfo(torch.float32).min)  # A row may see nothing.

    def _bands(self) -> list[tuple[slice, slice]]:
        batch, heads, dests, sources = self.shape
        height = max(
            1, _ELEMENTS["cpu" if self.query.is_cpu else "other"] // (batch * heads * sources)
        )
        bands = (slice(top, top + height) for top in range(0, dests, height))
        return [(band, slice(band.stop) if self.causal else ALL) for band in bands]

    def _scores(
        self, rows: slice, dests: slice, sources: slice, fleeting: bool
    ) -> Float[Tensor, "batch head src dest"]:
        """Transposed, as the kernels read them."""
        query, key = self.query[rows, :, dests], self.key[rows, :, sources]
        shape = (*query.shape[:2], key.shape[2], query.shape[2])
        if key.shape[1] != query.shape[1]:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        query, key = query.flatten(0, 1).mT, key.flatten(0, 1)
        if query.is_cuda and query.element_size() == 2 and _WIDE_PRODUCT:
            scores = torch.bmm(key, query, out_dtype=torch.float32).mul_(self.scale).view(shape)
        else:
            scores = (
                scratch("scores", shape, query, torch.float32)
                if fleeting
                else query.new_empty(shape, dtype=torch.float32)
            )
            torch.bmm(key.float() * self.scale, query.float(), out=scores.flatten(0, 1))
        if self.cap is not None:
            scores.tanh_().mul_(self.cap)

        def part(u: Tensor) -> Tensor:
            return u.expand(self.shape[0], -1, *self.shape[2:])[rows, :, dests, sources].mT

        for bias, factor in self.biases:
            scores.add_(part(bias), alpha=factor)
        for allowed in self.allowed:
            scores.masked_fill_(~part(allowed), -torch.inf)
        if self.causal:
            # Only the first destinations of a block can come before one of its sources.
            shift = (sources.start or 0) - (dests.start or 0)
            corner = scores[..., max(0, 1 - shift) :, : max(0, shape[2] + shift)]
            later = torch.ones(corner.shape[2:], dtype=torch.bool, device=scores.device)
            corner.masked_fill_(later.tril_(max(0, 1 - shift) + shift - 1), -torch.inf)
        return scores
