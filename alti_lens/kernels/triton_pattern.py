"""A pattern's chunks, laid out as the fused GPU kernel reads them."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern
from ..trace import Pattern
from .tile import Chunk

# `height` is the destinations and then zeros, which align each head's run for wide loads.
Packed = Float[Tensor, "rows src head height"]


def packer(pattern: Pattern, like: Tensor, reach: int) -> Callable[[Chunk], Packed]:
    """For a row's chunks in order. Squares of side `reach` above the diagonal may stay unmade."""
    _, heads, dests, _ = pattern.shape
    if isinstance(pattern, ComputedPattern) and _is_fusable(pattern, like):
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


def _is_fusable(pattern: ComputedPattern, like: Tensor) -> bool:
    return (
        pattern.cap is None
        and pattern.sinks is None
        and len(pattern.biases) + len(pattern.allowed) <= 1
        and all(
            (u.dtype, u.device, u.stride(-1)) == (like.dtype, like.device, 1)
            for u in (pattern.query, pattern.key)
        )
    )


def _copy(pattern: Pattern, packed: Packed, chunk: Chunk) -> None:
    block = pattern.block(chunk.rows, slice(chunk.first, None), chunk.columns, fleeting=True)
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
    masks = [*pattern.biases, *((allowed, 0.0) for allowed in pattern.allowed)]
    mask, factor = masks[0] if masks else (None, 0.0)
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
