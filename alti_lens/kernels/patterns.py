"""An attention pattern that is never stored whole: each block is computed from queries and keys.

Scores here are "in bits", that is, multiplied by `log2(e)`, so that the softmax can use `exp2`.
"""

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

# Estimates each row's rounding error when it is called.
Rounding = Callable[[], Float[Tensor, "batch dest"]]
_KEPT = 2**19  # Of queries or keys with more bytes, a `Rounding` keeps only the norms.
_CORNER = 128  # The side of the squares in which a diagonal is computed.
_ELEMENTS = {"cpu": 2**21, "other": 2**28}  # The most weights in a band.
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
    # Each bias comes with a factor to multiply it by.
    biases: tuple[tuple[Float[Tensor, "#batch #head #dest #src"], float], ...] = ()
    allowed: tuple[Bool[Tensor, "#batch #head #dest #src"], ...] = ()
    causal: bool = False
    sinks: Float[Tensor, "#batch head #dest 1"] | None = None  # An extra score, of no source.
    known_totals: Float[Tensor, "batch head dest"] | None = None  # Each row's logsumexp.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.query.shape[:3], self.key.shape[2]))

    @property
    def is_plain(self) -> bool:
        """Whether the scores are only the scaled products, perhaps under a causal mask."""
        return self.cap is None and not (self.biases or self.allowed)

    def block(
        self,
        rows: slice = ALL,
        dests: slice = ALL,
        sources: slice = ALL,
        reuse_buffer: bool = False,
    ) -> Tensor:
        """Return a block of the weights. With `reuse_buffer`, the next call may overwrite it."""
        if rows == dests == sources == ALL and self.known_totals is None:  # One pass is enough.
            scores = self._scores(ALL, ALL, ALL, reuse_buffer)
            _, total = _exponentiate_(scores, self.sinks)
            return scores.div_(total).mT
        totals = self.totals[rows, :, None, dests]  # First, since it uses the same buffer.
        return _exp2_(self._scores(rows, dests, sources, reuse_buffer).sub_(totals)).mT

    def at(self, columns: Columns) -> Tensor:
        """Return the weights of the destinations at these positions."""
        if not self.is_plain or self.sinks is not None:
            return self.rows(columns).block().transpose(1, 2)

        # The same in fewer operations, whose overhead is most of the cost of a few rows.
        batch, heads, _, d_key = self.query.shape
        _, groups, sources, _ = self.key.shape
        columns = moved(columns, self.query.device)
        index = columns.view(batch, 1, -1, 1).expand(-1, heads, -1, d_key)
        query = self.query.gather(2, index).view(batch * groups, -1, d_key)
        products = _products(query, self.key.flatten(0, 1).mT).view(batch, heads, -1, sources)
        scale = self.scale
        if self.known_totals is not None:
            scale = scale * BITS
        if self.causal:
            bias = derived(
                columns, ("causal bias", sources), lambda: _causal_bias(columns, sources)
            )
            scores = torch.add(bias, products, alpha=scale, out=products)
        else:
            scores = products.mul_(scale)
        if self.known_totals is None:
            return scores.softmax(-1).transpose(1, 2)
        totals = self.totals[..., None].gather(2, index[..., :1])
        return _exp2_(scores.sub_(totals)).transpose(1, 2)

    def rows(self, columns: Columns) -> "ComputedPattern":
        """Return the pattern with only these positions as destinations, still unevaluated."""
        batch, _, dests, sources = self.shape
        columns = moved(columns, self.query.device)

        def at_columns(tensor: Tensor) -> Tensor:
            by_dest = tensor.expand(batch, -1, dests, -1).transpose(1, 2)
            return pick(by_dest, columns).transpose(1, 2)

        allowed = [at_columns(mask) for mask in self.allowed]
        if self.causal:
            allowed.append(_causal_mask(columns, sources))
        # Without known totals, the few rows find their own. That spares a pass over all rows.
        known_totals = None
        if self.known_totals is not None:
            known_totals = at_columns(self.known_totals[..., None])[..., 0]
        return ComputedPattern(
            at_columns(self.query),
            self.key,
            self.scale,
            self.cap,
            biases=tuple((at_columns(bias), factor) for bias, factor in self.biases),
            allowed=tuple(allowed),
            sinks=None if self.sinks is None else at_columns(self.sinks),
            known_totals=known_totals,
        )

    def diagonal(self) -> Float[Tensor, "batch head dest"]:
        """Return the weight with which each position attends to itself."""
        if not self.is_plain:
            corners = (slice(k, k + _CORNER) for k in range(0, self.shape[2], _CORNER))
            return torch.cat([self.block(ALL, k, k).diagonal(0, -2, -1) for k in corners], -1)
        query = self.query.float().unflatten(1, (self.key.shape[1], -1))
        products = torch.linalg.vecdot(query, self.key[:, :, None].float()).flatten(1, 2)
        return _exp2_(products.mul_(self.scale * BITS).sub_(self.totals))

    def rounding(self) -> Rounding:
        """Return a function that estimates how far float32 rounding may move each row's weights.

        That grows with the size of the scores, which reach 100,000 in Pythia.
        """
        kept = []
        for vectors in (self.query, self.key):
            if vectors.untyped_storage().nbytes() <= _KEPT:
                kept.append(vectors)
            else:
                kept.append(vector_norm(vectors, dim=-1, keepdim=True))
        relative_error = abs(self.scale) * torch.finfo(torch.float32).eps

        def of_rows() -> Tensor:
            query_norms, key_norms = (vector_norm(vectors.float(), dim=-1) for vectors in kept)
            by_group = query_norms.unflatten(1, (key_norms.shape[1], -1))
            largest_products = by_group * key_norms.amax(-1)[..., None, None]
            return largest_products.amax((1, 2)) * relative_error

        return of_rows

    def centred(self) -> "ComputedPattern":
        """Return the same pattern with centred keys, whose scores are smaller.

        A softmax ignores what all keys share.
        """
        if self.cap is not None or self.sinks is not None or self.key.element_size() < 4:
            return self
        return replace(self, key=self.key - self.key.mean(2, keepdim=True))

    def times(
        self, value: Float[Tensor, "batch group src d_head"]
    ) -> Float[Tensor, "batch head dest d_head"]:
        """Return `pattern @ value`, computed a band of destinations at a time."""
        value = value.repeat_interleave(self.shape[1] // value.shape[1], 1)
        outputs = [
            self.block(ALL, dests, sources, reuse_buffer=True).to(value) @ value[:, :, sources]
            for dests, sources in self._bands()
        ]
        return torch.cat(outputs, 2)

    def pull(
        self, gradient: Float[Tensor, "batch head dest d_head"]
    ) -> Float[Tensor, "batch head src d_head"]:
        """Return `pattern.T @ gradient`, computed a band of destinations at a time."""
        batch, heads, _, n_sources = self.shape
        total = gradient.new_zeros(batch, heads, n_sources, gradient.shape[-1], dtype=torch.float32)
        for dests, sources in self._bands():
            with torch.no_grad():  # A mask or a sink may be a weight of the model.
                weights = self.block(ALL, dests, sources, reuse_buffer=True)
            total[:, :, sources] += weights.mT.to(gradient) @ gradient[:, :, dests]
        return total

    @functools.cached_property
    def totals(self) -> Float[Tensor, "batch head dest"]:
        """The base-2 logarithm of each row's softmax denominator."""
        if self.known_totals is not None:
            return (self.known_totals.float() * BITS).clamp_min(_LOWEST).contiguous()
        totals = []
        for dests, sources in self._bands():
            sinks = None
            if self.sinks is not None:
                sinks = self.sinks.expand(-1, -1, self.shape[2], -1)[:, :, dests]
            largest, total = _exponentiate_(
                self._scores(ALL, dests, sources, reuse_buffer=True), sinks
            )
            totals.append((largest + total.log2())[:, :, 0])
        return torch.cat(totals, 2)

    def _bands(self) -> list[tuple[slice, slice]]:
        """Return bands of destinations that fit in memory, each with the sources that it sees."""
        batch, heads, dests, sources = self.shape
        elements = _ELEMENTS["cpu" if self.query.is_cpu else "other"]
        height = max(1, elements // (batch * heads * sources))
        bands = [slice(top, top + height) for top in range(0, dests, height)]
        if self.causal:
            return [(band, slice(band.stop)) for band in bands]
        return [(band, ALL) for band in bands]

    def _scores(
        self, rows: slice, dests: slice, sources: slice, reuse_buffer: bool
    ) -> Float[Tensor, "batch head src dest"]:
        """Return the scores in bits, transposed as the kernels read them."""
        query, key = self.query[rows, :, dests], self.key[rows, :, sources]
        shape = (*query.shape[:2], key.shape[2], query.shape[2])
        if key.shape[1] != query.shape[1]:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        scale = self.scale
        if self.cap is None:  # With a cap, the scores are converted to bits after the tanh.
            scale = scale * BITS
        query, key = query.flatten(0, 1).mT, key.flatten(0, 1)
        if not query.is_cpu:
            scores = _products(key, query).mul_(scale).view(shape)
        else:
            if reuse_buffer:
                scores = scratch("scores", shape, query, torch.float32)
            else:
                scores = query.new_empty(shape, dtype=torch.float32)
            flat = scores.flatten(0, 1)
            torch.baddbmm(flat, key.float(), query.float(), beta=0, alpha=scale, out=flat)
        if self.cap is not None:
            scores.tanh_().mul_(self.cap * BITS)

        def block_of(mask: Tensor) -> Tensor:
            return mask.expand(self.shape[0], -1, *self.shape[2:])[rows, :, dests, sources].mT

        for bias, factor in self.biases:
            scores.add_(block_of(bias), alpha=factor * BITS)
        for allowed in self.allowed:
            # Heads share a mask, so adding it is quicker than filling by it.
            scores += torch.where(block_of(allowed), 0.0, -torch.inf).contiguous()
        if self.causal:
            # Only the first destinations of a block can come before one of its sources.
            shift = (sources.start or 0) - (dests.start or 0)
            corner = scores[..., max(0, 1 - shift) :, : max(0, shape[2] + shift)]
            later = scores.new_full(corner.shape[2:], -torch.inf)
            corner += later.tril_(max(0, 1 - shift) + shift - 1)
        return scores


def transient_block(pattern: Pattern, rows: slice, dests: slice, sources: slice) -> Tensor:
    """Return a block of any pattern, in memory that the next such block may overwrite."""
    if isinstance(pattern, ComputedPattern):
        return pattern.block(rows, dests, sources, reuse_buffer=True)
    return pattern.block(rows, dests, sources)


def is_recent_card(device: torch.device) -> bool:
    """Tell whether a CUDA card has tensor cores for bfloat16, which a T4 does not."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _products(left: Tensor, right: Tensor) -> Tensor:
    """Multiply queries with keys, in float32."""
    is_half = left.element_size() == 2 and left.dtype == right.dtype
    if is_half and left.is_cuda and _WIDE_PRODUCT and is_recent_card(left.device):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def _causal_mask(columns: Columns, sources: int) -> Bool[Tensor, "batch 1 query src"]:
    """Return whether each query may see each source. It is cached, since all layers share it."""

    def make() -> Tensor:
        return torch.arange(sources, device=columns.device) <= columns[:, None, :, None]

    return derived(columns, ("causal mask", sources), make)


def _causal_bias(columns: Columns, sources: int) -> Float[Tensor, "batch 1 query src"]:
    """Return the causal mask as a bias to add to the scores: 0 or minus infinity."""
    is_later = ~_causal_mask(columns, sources)
    return torch.zeros_like(is_later, dtype=torch.float32).masked_fill_(is_later, -torch.inf)


def _exp2_(bits: Tensor) -> Tensor:
    """Apply `exp2` in place. Tiny results become zero, since subnormal numbers are slow."""
    return torch.threshold_(bits, -100, -torch.inf).exp2_()


def _exponentiate_(
    scores: Float[Tensor, "batch head src dest"], sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Turn scores into unnormalised weights in place, so that each row's largest is 1.

    Return each row's largest score, and the sum of its weights with the sink's.
    """
    largest = scores.amax(2, keepdim=True).clamp_min_(_LOWEST)  # A row may see nothing.
    total = _exp2_(scores.sub_(largest)).sum(2, keepdim=True).clamp_min_(1)
    if sinks is not None:
        total = total + (sinks.mT.float() * BITS - largest).exp2()
    return largest, total
