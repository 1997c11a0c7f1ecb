"""ALTI's contribution matrix: how much of an attention step's output each source token makes up.

From Ferrando et al. (2022), "Measuring the Mixing of Contextual Information in the Transformer".

1. Split the output `y_i` at each destination into one part `T_ij` for each source (`parts.py`).
   The residual belongs to the token's own part, `T_ii`.
2. Score each part by its proximity to the output:  c_ij = max(0, |y_i|_1 - |y_i - T_ij|_1)
3. Scale each row to sum to 1.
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
    """Return the step's contribution matrix, whose rows sum to 1.

    Cross-attention has one more column, the last, for the residual. Rows from `lengths` on are
    padding, and hold no meaning. If you pass `own_score(step)` as `own`, the step's residual is
    not read.
    """
    output = whole_of(step)
    is_cross = step.attention.cross
    want_own = own is None and not is_cross
    scores, own_part = proximities(step, output, lengths, measure, want_own=want_own)

    if own is None:
        if own_part is None:
            own_part = residual_part(step).clone()
        else:
            own_part.add_(residual_part(step))
        own = score_in_place(own_part, output, measure)

    # In both cases, `own_entries` is a view of `scores`.
    if is_cross:
        scores = torch.cat([scores, own[..., None]], -1)
        own_entries = scores[..., -1]
    else:
        own_entries = scores.diagonal(dim1=-2, dim2=-1).copy_(own)

    totals = scores.clamp_min_(0).sum(-1)
    # A row to which nothing contributes keeps its own token.
    is_empty = totals == 0
    own_entries += is_empty
    return scores.div_((totals + is_empty)[..., None])


def own_score(step: AttentionStep, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Return a self-attention's diagonal scores: the residual plus what a token sends itself."""
    return score_in_place(own_parts(step).add_(residual_part(step)), whole_of(step), measure)


def kept_share(step: EditStep, measure: Measure) -> Float[Tensor, "batch dest"]:
    """Return the share of `J x` in the output of an edit `J x + offset` of the residual stream."""
    output, offset = step.output, step.edit.offset
    kept = output - offset
    if step.centred:
        kept, offset, output = centre(kept), centre(offset), centre(output)
    kept_score = score(kept, output, measure).clamp_min(0)
    offset_score = score(offset, output, measure).clamp_min(0)
    return (kept_score / (kept_score + offset_score)).nan_to_num(0)
