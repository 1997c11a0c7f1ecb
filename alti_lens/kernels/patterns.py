"""An attention pattern that is never whole: each block is made from the queries and keys."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm

from .buffers import derived, moved, scratch
from .indexing import ALL, Columns, pick
from .stored_pattern import Pattern

# Made only if asked for. Of large queries and keys, it keeps only the lengths.
Rounding = Callable[[], Float[Tensor, "batch dest"]]
_KEPT = 2**19  # bytes
_CORNER = 128  # positions
_ELEMENTS = {"cpu": 2**21, "other": 2**28}
BITS = math.log2(math.e)  # On a CPU, `exp` is twenty times slower than `exp2` where it gives zero.
_LOWEST = torch.finfo(torch.float32).min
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
    known_totals: Float[Tensor, "batch head dest"] | None = None  # each row's logsumexp

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.query.shape[:3], self.key.shape[2]))

    @property
    def is_plain(self) -> bool:
        """Whether its scores are no more than the products, perhaps under a causal mask."""
        return self.cap is None and not (self.biases or self.allowed)

    def block(
        self,
        rows: slice = ALL,
        dests: slice = ALL,
        sources: slice = ALL,
        reuse_buffer: bool = False,
    ) -> Tensor:
        if rows == dests == sources == ALL and self.known_totals is None:  # In one sweep.
            scores = self._scores(ALL, ALL, ALL, reuse_buffer)
            return scores.div_(_raised(scores, self.sinks)[1]).mT
        totals = self.totals[rows, :, None, dests]  # First, since it uses the same buffer.
        return _power(self._scores(rows, dests, sources, reuse_buffer).sub_(totals)).mT

    def at(self, columns: Columns) -> Tensor:
        if not self.is_plain or self.sinks is not None:
            return self.rows(columns).block().transpose(1, 2)
        # The same in a few steps, which are most of what a few rows cost.
        (batch, heads, _, depth), (_, groups, sources, _) = self.query.shape, self.key.shape
        columns = moved(columns, self.query.device)
        index = columns.view(batch, 1, -1, 1).expand(-1, heads, -1, depth)
        query = self.query.gather(2, index).view(batch * groups, -1, depth)
        products = _products(query, self.key.flatten(0, 1).mT).view(batch, heads, -1, sources)
        scale = self.scale * (1 if self.known_totals is None else BITS)
        if self.causal:
            later = derived(columns, ("later", sources), lambda: _later(columns, sources))
            scores = torch.add(later, products, alpha=scale, out=products)
        else:
            scores = products.mul_(scale)
        if self.known_totals is None:
            return scores.softmax(-1).transpose(1, 2)
        return _power(scores.sub_(self.totals[..., None].gather(2, index[..., :1]))).transpose(1, 2)

    def rows(self, columns: Columns) -> "ComputedPattern":
        columns = moved(columns, self.query.device)

        def chosen(u: Tensor) -> Tensor:
            return pick(
                u.expand(self.shape[0], -1, self.shape[2], -1).transpose(1, 2), columns
            ).transpose(1, 2)

        causal = [_seen(columns, self.shape[3])] if self.causal else []
        known = self.known_totals
        return ComputedPattern(
            chosen(self.query),
            self.key,
            self.scale,
            self.cap,
            tuple((chosen(bias), factor) for bias, factor in self.biases),
            (*map(chosen, self.allowed), *causal),
            sinks=None if self.sinks is None else chosen(self.sinks),
            # A few rows find their own totals, which spares a sweep over all the others.
            known_totals=None if known is None else chosen(known[..., None])[..., 0],
        )

    def diagonal(self) -> Float[Tensor, "batch head dest"]:
        """Give what each position gives itself."""
        if not self.is_plain:
            corners = (slice(k, k + _CORNER) for k in range(0, self.shape[2], _CORNER))
            return torch.cat([self.block(ALL, k, k).diagonal(0, -2, -1) for k in corners], -1)
        query = self.query.float().unflatten(1, (self.key.shape[1], -1))
        products = torch.linalg.vecdot(query, self.key[:, :, None].float()).flatten(1, 2)
        return _power(products.mul_(self.scale * BITS).sub_(self.totals))

    def rounding(self) -> Rounding:
        """Give how far float32 may move a row's weights. Pythia's scores reach 100,000."""
        kept = [
            u if u.untyped_storage().nbytes() <= _KEPT else vector_norm(u, dim=-1, keepdim=True)
            for u in (self.query, self.key)
        ]
        step = abs(self.scale) * torch.finfo(torch.float32).eps

        def of_rows() -> Tensor:
            query, key = (vector_norm(u.float(), dim=-1) for u in kept)
            sizes = query.unflatten(1, (key.shape[1], -1)) * key.amax(-1)[..., None, None]
            return sizes.amax((1, 2)) * step

        return of_rows

    def centred(self) -> "ComputedPattern":
        """Give the same pattern from smaller scores: a softmax ignores what all keys share."""
        if self.cap is not None or self.sinks is not None or self.key.element_size() < 4:
            return self
        return replace(self, key=self.key - self.key.mean(2, keepdim=True))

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
        """The logarithm of each row's softmax denominator, in bits."""
        if self.known_totals is not None:
            return (self.known_totals.float() * BITS).clamp_min(_LOWEST).contiguous()
        sinks = None if self.sinks is None else self.sinks.expand(-1, -1, self.shape[2], -1)
        parts = [
            _raised(
                self._scores(ALL, band, seen, True), None if sinks is None else sinks[:, :, band]
            )
            for band, seen in self._bands()
        ]
        return torch.cat([(top + total.log2())[:, :, 0] for top, total in parts], 2)

    def _bands(self) -> list[tuple[slice, slice]]:
        batch, heads, dests, sources = self.shape
        height = max(
            1, _ELEMENTS["cpu" if self.query.is_cpu else "other"] // (batch * heads * sources)
        )
        bands = (slice(top, top + height) for top in range(0, dests, height))
        return [(band, slice(band.stop) if self.causal else ALL) for band in bands]

    def _scores(
        self, rows: slice, dests: slice, sources: slice, reuse_buffer: bool
    ) -> Float[Tensor, "batch head src dest"]:
        """Give the scores in bits, transposed as the kernels read them."""
        query, key = self.query[rows, :, dests], self.key[rows, :, sources]
        shape = (*query.shape[:2], key.shape[2], query.shape[2])
        if key.shape[1] != query.shape[1]:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scale = self.scale * (BITS if self.cap is None else 1)
        query, key = query.flatten(0, 1).mT, key.flatten(0, 1)
        if not query.is_cpu:
            scores = _products(key, query).mul_(scale).view(shape)
        else:
            scores = (
                scratch("scores", shape, query, torch.float32)
                if reuse_buffer
                else query.new_empty(shape, dtype=torch.float32)
            )
            flat = scores.flatten(0, 1)
            torch.baddbmm(flat, key.float(), query.float(), beta=0, alpha=scale, out=flat)
        if self.cap is not None:
            scores.tanh_().mul_(self.cap * BITS)

        def part(u: Tensor) -> Tensor:
            return u.expand(self.shape[0], -1, *self.shape[2:])[rows, :, dests, sources].mT

        for bias, factor in self.biases:
            scores.add_(part(bias), alpha=factor * BITS)
        for allowed in self.allowed:
            # Heads share a mask, so adding it is quicker than filling by it.
            scores += torch.where(part(allowed), 0.0, -torch.inf).contiguous()
        if self.causal:
            # Only the first destinations of a block can come before one of its sources.
            shift = (sources.start or 0) - (dests.start or 0)
            corner = scores[..., max(0, 1 - shift) :, : max(0, shape[2] + shift)]
            later = scores.new_full(corner.shape[2:], -torch.inf)
            corner += later.tril_(max(0, 1 - shift) + shift - 1)
        return scores


def transient_block(pattern: Pattern, rows: slice, dests: slice, sources: slice) -> Tensor:
    """Give a block of any pattern, in memory that the next such block may overwrite."""
    if isinstance(pattern, ComputedPattern):
        return pattern.block(rows, dests, sources, reuse_buffer=True)
    return pattern.block(rows, dests, sources)


def is_recent_card(device: torch.device) -> bool:
    """Tell whether a CUDA card has tensor cores for bfloat16, which a T4 has not."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _products(left: Tensor, right: Tensor) -> Tensor:
    """Multiply queries with keys, in float32."""
    is_half = left.element_size() == 2 and left.dtype == right.dtype
    if is_half and left.is_cuda and _WIDE_PRODUCT and is_recent_card(left.device):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def _seen(columns: Columns, sources: int) -> Bool[Tensor, "batch 1 query src"]:
    """Give the causal mask, which all layers share."""

    def make() -> Tensor:
        return torch.arange(sources, device=columns.device) <= columns[:, None, :, None]

    return derived(columns, ("seen", sources), make)


def _later(columns: Columns, sources: int) -> Float[Tensor, "batch 1 query src"]:
    """Give the causal mask, as a bias."""
    is_later = ~_seen(columns, sources)
    return torch.zeros_like(is_later, dtype=torch.float32).masked_fill_(is_later, -torch.inf)


def _power(bits: Tensor) -> Tensor:
    """Raise 2 to each number in place. What would be subnormal, and so slow, is zero."""
    return torch.threshold_(bits, -100, -torch.inf).exp2_()


def _raised(
    scores: Float[Tensor, "batch head src dest"], sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Turn scores into weights whose largest is 1, and give that largest score and their sum."""
    top = scores.amax(2, keepdim=True).clamp_min_(_LOWEST)  # A row may see nothing.
    total = _power(scores.sub_(top)).sum(2, keepdim=True).clamp_min_(1)
    return top, total if sinks is None else total + (sinks.mT.float() * BITS - top).exp2()
