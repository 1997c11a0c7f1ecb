"""The quadratic step of ALTI: score every part `T_ij` against its whole `y_i`.

The parts have the shape `[dest, src, d_model]`, which is gigabytes at long context. So a kernel
computes and reduces them a tile at a time. In each coordinate, with `t = sign(y) * T`:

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
    """Return `|whole|_1 - |whole - part|_1`, not clamped. For "l2_norm", return `|part|_2`."""
    if measure == "l2_norm":
        return torch.linalg.vector_norm(part, dim=-1)
    t = part * sign(whole)
    return torch.minimum(t, 2 * whole.abs() - t).sum(-1)


def score_in_place(part: Stream, whole: Stream, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Return `score(part, whole, measure)` for a large part, which may be overwritten.

    This subtracts the two norms directly. That is accurate for a part that holds the residual.
    """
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
    """Return the score of each `T_ij = scale_i * sum_h pattern_hij * value_jh @ W_O[h]`.

    With `want_own`, also return `T_ii`, in a buffer that the next call may overwrite. The heads of
    a group share their values.
    """
    batch, _, dests, sources = pattern.shape
    scales = whole.new_ones(batch, dests) if scale is None else scale[..., 0]
    scores = whole.new_zeros(batch, dests, sources)
    own = scratch("own", whole.shape, whole) if want_own else None
    squares = measure == "l2_norm"

    work = Work(pattern, value, W_O, whole, scales, scores, own, lengths, causal)
    kernel = _kernel(work, squares)
    kernel(work)

    if own is not None and scale is not None:
        own.mul_(scale)
    if squares:
        scores.sqrt_()
    return scores, own


def chosen_kernel() -> str:
    """Return the kernel that the environment variable ALTI_LENS_KERNEL asks for."""
    choice = os.environ.get("ALTI_LENS_KERNEL") or "fused"
    return check_choice("ALTI_LENS_KERNEL", choice, ("fused", "torch", "triton"))


def _kernel(work: Work, squares: bool) -> Callable[[Work], None]:
    """Return the fused kernel that suits this work, or else the plain torch kernel."""
    choice = chosen_kernel()
    # On an older card, Triton finds no tensor-core code for our kernel, and spills its registers.
    suits_triton = choice == "fused" and work.whole.is_cuda and is_recent_card(work.whole.device)
    kernel = None
    if choice == "triton" or suits_triton:
        name = "Triton"
        kernel = launch.kernel(launch.Variant.of(work, squares))
    elif choice == "fused" and work.whole.is_cpu:
        name = "fused CPU"
        kernel = cpu.kernel(len(work.W_O), squares, work.W_O.dtype == torch.bfloat16)
    if kernel is None:
        name = "torch"
        kernel = partial(by_tiles, partial(reference.reduce, squares=squares))
    log.debug("Scoring %s pairs with the %s kernel", list(work.out.shape), name)
    return kernel
