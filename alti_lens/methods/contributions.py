"""ALTI: how much of an attention step's output each source makes up.

c_ij = max(0, |y_i|_1 - |y_i - T_ij|_1),  each row scaled to sum to 1
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.reduction import Measure, proximity, score
from ..trace import Step, Stream, centre


def contributions(
    step: Step, lengths: Int[Tensor, " batch"], measure: Measure
) -> Float[Tensor, "batch dest src"]:
    """The step's matrix. Cross-attention has one more column, the last, for the residual.

    Rows from `lengths` on are padding, and hold no meaning.
    """
    attention = step.attention
    assert attention is not None
    W_O, whole, residual, scale = factors(step)
    terms = attention.pattern, attention.value, W_O, whole, scale
    raw, own = proximity(*terms, lengths, measure, not attention.cross, attention.causal)
    if own is None:
        raw = torch.cat([raw, score(residual, whole, measure)[..., None]], -1)
        kept = raw[..., -1]
    else:
        kept = raw.diagonal(dim1=-2, dim2=-1)
        kept.copy_(score(own.add_(residual), whole, measure))

    total = raw.clamp_min_(0).sum(-1)
    # A row to which nothing contributes keeps its own token.
    empty = total == 0
    kept += empty
    return raw.div_((total + empty)[..., None])


def factors(
    step: Step,
) -> tuple[
    Float[Tensor, "head d_head d_model"], Stream, Stream, Float[Tensor, "batch dest 1"] | None
]:
    """W_O, the whole, the residual's part and a scale for each row, all after the frozen norms."""
    attention = step.attention
    assert attention is not None
    # The frozen norms split into a map of columns, which folds into W_O, and a scale per row.
    W_O = step.norm.columns(attention.norm.columns(attention.W_O.float()))
    whole, residual = step.output, step.norm.linear(step.residual)
    if step.centred:
        W_O, whole, residual = centre(W_O), centre(whole), centre(residual)
    scale = None
    for sigma in (attention.norm.sigma, step.norm.sigma):
        if sigma is not None:
            scale = 1 / sigma if scale is None else scale / sigma
    return W_O, whole, residual, scale
