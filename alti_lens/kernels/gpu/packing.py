"""Lay the chunks of an attention pattern out as the fused GPU kernel reads them."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern, transient_block
from ..stored_pattern import Pattern
from ..work import Chunk

# The `height` axis is the destinations, padded with zeros to align each head for wide loads.
Packed = Float[Tensor, "rows src head height"]


class Keys(NamedTuple):
    """What the kernel that computes a pattern from its queries and keys is compiled for."""

    groups: int
    depth: int
    causal: bool
    mask: torch.dtype | None


def keys(pattern: Pattern, like: Tensor) -> Keys | None:
    """Describe a pattern for the Triton kernel, or return None if torch has to compute it."""
    if not isinstance(pattern, ComputedPattern):
        return None
    masks = [mask.dtype for mask, _ in _masks(pattern)]
    fits = all(
        (tensor.dtype, tensor.device, tensor.stride(-1)) == (like.dtype, like.device, 1)
        for tensor in (pattern.query, pattern.key)
    )
    if not fits or len(masks) > 1 or pattern.cap is not None or pattern.sinks is not None:
        return None
    _, groups, _, depth = pattern.key.shape
    return Keys(groups, depth, pattern.causal, masks[0] if masks else None)


def _masks(pattern: ComputedPattern) -> list[tuple[Tensor, float]]:
    """Return the pattern's biases and masks, each with its factor. A mask's factor is unused."""
    return [*pattern.biases, *((allowed, 0.0) for allowed in pattern.allowed)]


def packer(pattern: Pattern, like: Tensor, reach: int) -> Callable[[Chunk], Packed]:
    """Return a function that packs a chunk of the pattern, in the dtype and device of `like`.

    Call it on a row's chunks in order. Squares of side `reach` above the diagonal may stay
    uninitialised. Pass 0 to have all weights computed.
    """
    _, heads, dests, _ = pattern.shape
    if isinstance(pattern, ComputedPattern) and keys(pattern, like):
        totals = like.new_empty(pattern.shape[:3], dtype=torch.float32)
        fill = partial(_weigh, pattern, totals, reach)
    else:
        fill = partial(_copy, pattern)

    def pack(chunk: Chunk) -> Packed:
        rows, first, columns = chunk
        height = math.ceil((dests - first) / 16) * 16
        packed = like.new_empty(rows.stop - rows.start, columns.stop - columns.start, heads, height)
        fill(packed, chunk)
        return packed

    return pack


def _copy(pattern: Pattern, packed: Packed, chunk: Chunk) -> None:
    """Fill `packed` with weights that torch computes or has stored."""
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
    """Fill `packed` by the Triton kernel. A row's first chunk also fills `totals`."""
    from . import triton_weigh

    query, key = pattern.query, pattern.key
    rows, run, heads, height = packed.shape
    _, _, dests, depth = query.shape
    _, groups, sources, _ = key.shape
    mask, factor = next(iter(_masks(pattern)), (None, 0.0))
    mask_strides: tuple[int, ...] = (0, 0, 0, 0)
    if mask is not None:
        mask = mask.to(query.device).expand(pattern.shape)
        mask_strides = mask.stride()
    if query.element_size() == 2:
        tile_dests, tile_sources, tile_depth, warps = 128, 64, 64, 8
    else:
        tile_dests, tile_sources, tile_depth, warps = 32, 32, 32, 4
    triton_weigh.weigh[heads, math.ceil(height / tile_dests), rows](
        *(query, key, totals, mask, packed, *query.stride()[:3], *key.stride()[:3]),
        *mask_strides,
        *(float(pattern.scale) * BITS, float(factor) * BITS, dests, sources, height, run),
        *(*chunk.start, heads // groups, depth, pattern.causal, reach),
        DESTS=tile_dests,
        SOURCES=tile_sources,
        DEPTH=tile_depth,
        num_warps=warps,
        num_stages=2,
        enable_fp_fusion=True,
    )
