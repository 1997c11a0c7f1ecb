"""A pattern's chunks, laid out as the fused GPU kernel reads them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern, transient_block
from ..stored_pattern import Pattern
from ..work import Chunk

# `height` is the destinations and then zeros, which align each head's run for wide loads.
Packed = Float[Tensor, "rows src head height"]


class Keys(NamedTuple):
    """What the kernel that makes a pattern is compiled for."""

    groups: int
    depth: int
    causal: bool
    mask: torch.dtype | None


def keys(pattern: Pattern, like: Tensor) -> Keys | None:
    """Describe a pattern for the Triton kernel, or give None where torch has to make it."""
    if not isinstance(pattern, ComputedPattern):
        return None
    masks = [mask.dtype for mask, _ in _masks(pattern)]
    fits = all(
        (u.dtype, u.device, u.stride(-1)) == (like.dtype, like.device, 1)
        for u in (pattern.query, pattern.key)
    )
    if not fits or len(masks) > 1 or pattern.cap is not None or pattern.sinks is not None:
        return None
    _, groups, _, depth = pattern.key.shape
    return Keys(groups, depth, pattern.causal, masks[0] if masks else None)


def _masks(pattern: ComputedPattern) -> list[tuple[Tensor, float]]:
    return [*pattern.biases, *((allowed, 0.0) for allowed in pattern.allowed)]


def packer(pattern: Pattern, like: Tensor, reach: int) -> Callable[[Chunk], Packed]:
    """Make a packer of a row's chunks.

    Squares of side `reach` above the diagonal may stay unmade.
    """
    _, heads, dests, _ = pattern.shape
    if isinstance(pattern, ComputedPattern) and keys(pattern, like):
        totals = like.new_empty(pattern.shape[:3], dtype=torch.float32)
        fill = partial(_weigh, pattern, totals, reach)
    else:
        fill = partial(_copy, pattern)

    def pack(chunk: Chunk) -> Packed:
        rows, first, columns = chunk
        height = -(-(dests - first) // 16) * 16
        packed = like.new_empty(rows.stop - rows.start, columns.stop - columns.start, heads, height)
        fill(packed, chunk)
        return packed

    return pack


def _copy(pattern: Pattern, packed: Packed, chunk: Chunk) -> None:
    block = transient_block(pattern, chunk.rows, slice(chunk.first, None), chunk.columns)
    packed[..., : block.shape[2]] = block.permute(0, 3, 1, 2)
    packed[..., block.shape[2] :] = 0


def _weigh(
    pattern: ComputedPattern,
    totals: Float[Tensor, "batch head dest"],
    reach: int,
    packed: Packed,
    chunk: Chunk,
) -> None:
    from . import triton_weigh

    query, key, (rows, run, heads, height) = pattern.query, pattern.key, packed.shape
    (*_, dests, depth), (_, groups, sources, _) = query.shape, key.shape
    mask, factor = next(iter(_masks(pattern)), (None, 0.0))
    if mask is not None:
        mask = mask.to(query.device).expand(pattern.shape)
    tall, wide, deep, warps = (128, 64, 64, 8) if query.element_size() == 2 else (32, 32, 32, 4)
    triton_weigh.weigh[heads, -(-height // tall), rows](
        *(query, key, totals, mask, packed, *query.stride()[:3], *key.stride()[:3]),
        *((0, 0, 0, 0) if mask is None else mask.stride()),
        *(float(pattern.scale) * BITS, float(factor) * BITS, dests, sources, height, run),
        *(*chunk.start, heads // groups, depth, pattern.causal, reach),
        DESTS=tall,
        SOURCES=wide,
        DEPTH=deep,
        num_warps=warps,
        num_stages=2,
        enable_fp_fusion=True,
    )
