"""The quadratic step of ALTI: score every part `T_ij` against its whole `y_i`.

The parts are `[dest, src, d_model]`, gigabytes at long context, so they are made and reduced a
tile at a time. Per coordinate, with `t = sign(y) * T`:

    |y| - |y - T| = min(t, 2|y| - t)

The right side subtracts no two large numbers, so a small part of a large whole keeps its digits.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..axes import Stream
from ..errors import check_choice, log
from . import cpu, reference
from .buffers import scratch
from .gpu import launch
from .patterns import is_recent_card
from .stored_pattern import Pattern
from .work import Work, by_tiles, sign

Measure = Literal["l1", "l2_norm"]


def score(
    part: Float[Tensor, "*any d_model"], whole: Float[Tensor, "*any d_model"], measure: Measure
) -> Float[Tensor, "*any"]:
    """Score one part against each whole, before clamping."""
    if measure == "l2_norm":
        return torch.linalg.vector_norm(part, dim=-1)
    t = part * sign(whole)
    return torch.minimum(t, 2 * whole.abs() - t).sum(-1)


def score_in_place(part: Stream, whole: Stream, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Score a part that holds the residual, and so is not small, by overwriting it."""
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
    """Score each `T_ij = scale_i * sum_h pattern_hij * value_jh @ W_O[h]`, and give `T_ii`.

    Heads in one group share their values. `T_ii` lasts until the next call.
    """
    batch, _, dests, sources = pattern.shape
    scales = whole.new_ones(batch, dests) if scale is None else scale[..., 0]
    raw = whole.new_zeros(batch, dests, sources)
    own = scratch("own", whole.shape, whole) if want_own else None
    work = Work(pattern, value, W_O, whole, scales, raw, own, lengths, causal)
    _kernel(work, measure == "l2_norm")(work)
    if own is not None and scale is not None:
        own.mul_(scale)
    return raw.sqrt_() if measure == "l2_norm" else raw, own


def chosen_kernel() -> str:
    choice = os.environ.get("ALTI_LENS_KERNEL") or "fused"
    return check_choice("ALTI_LENS_KERNEL", choice, ("fused", "torch", "triton"))


def _kernel(work: Work, squares: bool) -> Callable[[Work], None]:
    choice, fused = chosen_kernel(), None
    # On an older card, Triton finds no tensor-core code for our kernel, and spills its registers.
    is_suited = choice == "fused" and work.whole.is_cuda and is_recent_card(work.whole.device)
    if choice == "triton" or is_suited:
        fused = launch.kernel(launch.Variant.of(work, squares))
    elif choice == "fused" and work.whole.is_cpu:
        fused = cpu.kernel(len(work.W_O), squares, work.W_O.dtype == torch.bfloat16)
    name = (
        "torch"
        if fused is None
        else "fused CPU"
        if choice == "fused" and work.whole.is_cpu
        else "Triton"
    )
    log.debug("Scoring %s pairs with the %s kernel", list(work.out.shape), name)
    return fused or partial(by_tiles, partial(reference.reduce, squares=squares))
