"""The quadratic step of ALTI: score every part `T_ij` against its whole `y_i`.

The parts are `[dest, src, d_model]`, gigabytes at long context, so they are made and reduced a
tile at a time. Per coordinate, with `t = sign(y) * T`:

    |y| - |y - T| = min(t, 2|y| - t)

The right side subtracts no two large numbers, so a small part of a large whole keeps its digits.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..errors import check_choice
from ..scratch import scratch
from ..trace import Pattern, Stream
from . import llvm, tiled, triton
from .tile import Tile, sign

Measure = Literal["l1", "l2_norm"]

# Elements of `value @ W_O` alive at once: on a CPU, what stays in the last-level cache.
_CHUNK = {"cpu": 2**21, "other": 2**26}


def score(
    part: Float[Tensor, "*any d_model"], whole: Float[Tensor, "*any d_model"], measure: Measure
) -> Float[Tensor, "*any"]:
    """One part for each whole, before clamping."""
    if measure == "l2_norm":
        return torch.linalg.vector_norm(part, dim=-1)
    t = part * sign(whole)
    return torch.minimum(t, 2 * whole.abs() - t).sum(-1)


def score_in_place(part: Stream, whole: Stream, measure: Measure) -> Float[Tensor, "batch dest"]:
    """With no fresh memory, for a part that holds the residual and so is not small."""
    if measure == "l2_norm":
        return score(part, whole, measure)
    distance = part.sub_(whole).abs_().sum(-1)
    return torch.abs(whole, out=part).sum(-1) - distance


def proximity(
    pattern: Pattern,
    value: Float[Tensor, "batch src group d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    whole: Stream,
    scale: Float[Tensor, "batch dest 1"] | None,
    lengths: Int[Tensor, " batch"],
    measure: Measure,
    want_own: bool,
    causal: bool = False,
) -> tuple[Float[Tensor, "batch dest src"], Stream | None]:
    """`score` of each `T_ij = scale_i * sum_h pattern_hij * value_jh @ W_O[h]`; and `T_ii`.

    Heads in one group share their values. `T_ii` lasts until the next call.
    """
    batch, heads, dests, sources = pattern.shape
    d_model, on = W_O.shape[-1], "cpu" if whole.is_cpu else "other"
    kernel = _kernel(heads, measure == "l2_norm", W_O.dtype, whole.device)
    if whole.is_cpu and (extra := -d_model % llvm.LANES):
        W_O, whole = pad(W_O, (0, extra)), pad(whole, (0, extra))
    width = W_O.shape[-1]
    scales = whole.new_ones(()).expand(batch, dests) if scale is None else scale[..., 0]

    raw = whole.new_zeros(batch, dests, sources)
    own = scratch("own", (batch, dests, width), whole) if want_own else None
    limit = max(1, _CHUNK[on] // (heads * max(width, dests)))
    for rows, columns in _chunks(batch, sources, limit):
        chunk, first = value[rows, columns].to(W_O), columns.start if causal else 0
        sent = _sent(chunk.flatten(0, 1), W_O, kernel)
        block = pattern.block(rows, slice(first, None), columns, fleeting=True)
        tile = Tile(
            block,
            sent.transpose(0, 1).unflatten(0, chunk.shape[:2]),
            whole[rows, first:],
            scales[rows, first:],
            raw[rows, first:, columns],
            None if own is None else block.diagonal(first - columns.start, -2, -1).mT,
            None if own is None else own[rows, columns],
            lengths[rows] - first,
            causal,
        )
        kernel(tile)

    if own is not None:
        own = own[..., :d_model] if scale is None else own[..., :d_model].mul_(scale)
    return raw.sqrt_() if measure == "l2_norm" else raw, own


def _sent(
    value: Float[Tensor, "token group d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    kernel: Callable[[Tile], None],
) -> Float[Tensor, "head token d_model"]:
    heads, shared = len(W_O), value.transpose(0, 1)
    sent = scratch("sent", (heads, len(value), W_O.shape[-1]), W_O)
    if isinstance(kernel, llvm.Kernel) and kernel.project(value, W_O, sent):
        return sent
    if len(shared) != heads:
        shared = shared.repeat_interleave(heads // len(shared), 0)
    return torch.bmm(shared, W_O, out=sent)


def _kernel(
    heads: int, squares: bool, dtype: torch.dtype, device: torch.device
) -> Callable[[Tile], None]:
    choice = os.environ.get("ALTI_LENS_KERNEL") or "fused"
    choice, fused = check_choice("ALTI_LENS_KERNEL", choice, ("fused", "torch", "triton")), None
    if choice == "triton" or (choice == "fused" and device.type == "cuda"):
        fused = triton.kernel(heads, squares, dtype, device)
    elif choice == "fused" and device.type == "cpu":
        fused = llvm.kernel(heads, squares)
    return fused or partial(tiled.reduce, squares=squares)


def _chunks(batch: int, sources: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Whole rows of the batch where they fit `limit` tokens, else equal runs of one row."""
    rows = max(1, limit // sources)
    pieces = -(-sources // limit)
    columns = -(-sources // pieces) | 1  # Odd, so that the heads' rows share few cache sets.
    for row in range(0, batch, rows):
        for column in range(0, sources, columns):
            yield slice(row, row + rows), slice(column, column + columns)
