"""ALTI: how much of a step's output each source makes up.

c_ij = max(0, |y_i|_1 - |y_i - T_ij|_1),  each row scaled to sum to 1
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.reduction import Measure, score, score_in_place
from ..trace import centre
from ..trace.steps import AttentionStep, EditStep
from .parts import own_parts, proximities, residual_part, whole_of


def contributions(
    step: AttentionStep,
    lengths: Int[Tensor, " batch"],
    measure: Measure,
    own: Float[Tensor, "batch dest"] | None = None,
) -> Float[Tensor, "batch dest src"]:
    """Give the step's matrix. Cross-attention has one more column, the last, for the residual.

    Rows from `lengths` on are padding, and hold no meaning. With `own_score(step)` as `own`, the
    step's residual is not read.
    """
    whole, cross = whole_of(step), step.attention.cross
    raw, part = proximities(step, whole, lengths, measure, want_own=own is None and not cross)
    if own is None:
        part = residual_part(step).clone() if part is None else part.add_(residual_part(step))
        own = score_in_place(part, whole, measure)
    if cross:
        raw = torch.cat([raw, own[..., None]], -1)
    kept = raw[..., -1] if cross else raw.diagonal(dim1=-2, dim2=-1).copy_(own)

    total = raw.clamp_min_(0).sum(-1)
    # A row to which nothing contributes keeps its own token.
    empty = total == 0
    kept += empty
    return raw.div_((total + empty)[..., None])


def own_score(step: AttentionStep, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Score a self-attention step's diagonal: the residual, and what a token sends to itself."""
    return score_in_place(own_parts(step).add_(residual_part(step)), whole_of(step), measure)


def kept_share(step: EditStep, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Give the share of `J x`, from the position itself, in an edit of the stream."""
    edit = step.edit
    terms = step.output - edit.offset, edit.offset, step.output
    *parts, whole = map(centre, terms) if step.centred else terms
    own, offset = (score(part, whole, measure).clamp_min(0) for part in parts)
    return (own / (own + offset)).nan_to_num(0)
