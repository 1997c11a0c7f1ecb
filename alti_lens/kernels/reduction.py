"""The quadratic step of ALTI: score every part `T_ij` against its whole `y_i`.

The parts are `[dest, src, d_model]`, gigabytes at long context, so they are made and reduced a
tile at a time. Per coordinate, with `t = sign(y) * T`:

    |y| - |y - T| = min(t, 2|y| - t)

The right side subtracts no two large numbers, so a small part of a large whole keeps its digits.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..trace import Pattern, Stream
from . import llvm, tiled
from .tile import Tile

Measure = Literal["l1", "l2_norm"]

# Elements of `value @ W_O` alive at once: on a CPU, what stays in the last-level cache.
_CHUNK = {"cpu": 2**21, "other": 2**26}


def score(
    part: Float[Tensor, "*any d_model"], whole: Float[Tensor, "*any d_model"], measure: Measure
) -> Float[Tensor, "*any"]:
    """One part for each whole, before clamping."""
    if measure == "l2_norm":
        return torch.linalg.vector_norm(part, dim=-1)
    t = part * _sign(whole)
    return torch.minimum(t, 2 * whole.abs() - t).sum(-1)


def proximity(
    pattern: Pattern,
    value: Float[Tensor, "batch src head d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    whole: Stream,
    scale: Float[Tensor, "batch dest 1"] | None,
    lengths: Int[Tensor, " batch"],
    measure: Measure,
    want_own: bool,
    causal: bool = False,
) -> tuple[Float[Tensor, "batch dest src"], Stream | None]:
    """`score` of each `T_ij = scale_i * sum_h pattern_hij * value_jh @ W_O[h]`; and `T_ii`."""
    batch, heads, dests, sources = pattern.shape
    d_model = W_O.shape[-1]
    kernel = llvm.kernel(heads, measure == "l2_norm") if whole.is_cpu else None
    signs, bounds = _sign(whole), whole.abs().mul_(2)
    if scale is not None:
        signs *= scale
    if kernel and (extra := -d_model % llvm.LANES):
        W_O, signs, bounds = (pad(u, (0, extra)) for u in (W_O, signs, bounds))
    width = W_O.shape[-1]

    raw = whole.new_zeros(batch, dests, sources)
    own = whole.new_empty(batch, dests, width) if want_own else None
    limit = max(1, _CHUNK["cpu" if whole.is_cpu else "other"] // (heads * width))
    for rows, columns in _chunks(batch, sources, limit):
        chunk, first = value[rows, columns], columns.start if causal else 0
        sent = torch.bmm(chunk.flatten(0, 1).transpose(0, 1), W_O).transpose(0, 1)
        block = pattern.block(rows, slice(first, None), columns)
        tile = Tile(
            block,
            sent.unflatten(0, chunk.shape[:2]),
            signs[rows, first:],
            bounds[rows, first:],
            raw[rows, first:, columns],
            None if own is None else block.diagonal(first - columns.start, -2, -1).mT,
            None if own is None else own[rows, columns],
            lengths[rows] - first,
        )
        if kernel:
            kernel(tile)
        else:
            tiled.reduce(tile, measure == "l2_norm")

    if own is not None:
        own = own[..., :d_model] if scale is None else own[..., :d_model] * scale
    return raw.sqrt_() if measure == "l2_norm" else raw, own


def _sign(whole: Float[Tensor, "*any"]) -> Float[Tensor, "*any"]:
    # Never zero: at y = 0 either sign gives -|T|.
    return torch.copysign(whole.new_ones(()), whole)


def _chunks(batch: int, sources: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Whole rows of the batch where they fit `limit` tokens, else equal runs of one row."""
    rows = max(1, limit // sources)
    pieces = -(-sources // limit)
    columns = -(-sources // pieces)
    for row in range(0, batch, rows):
        for column in range(0, sources, columns):
            yield slice(row, row + rows), slice(column, column + columns)
