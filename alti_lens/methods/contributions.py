"""ALTI: how much of a step's output each source makes up.

c_ij = max(0, |y_i|_1 - |y_i - T_ij|_1),  each row scaled to sum to 1
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.reduction import Measure, score
from ..trace import Step, centre
from .parts import proximities, residual_and_whole


def contributions(
    step: Step, lengths: Int[Tensor, " batch"], measure: Measure
) -> Float[Tensor, "batch dest src"]:
    """The step's matrix. Cross-attention has one more column, the last, for the residual.

    Rows from `lengths` on are padding, and hold no meaning.
    """
    assert step.attention is not None
    residual, whole = residual_and_whole(step)
    raw, own = proximities(step, whole, lengths, measure, want_own=not step.attention.cross)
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


def kept_share(step: Step, measure: Measure) -> Float[Tensor, "batch dest"]:
    """An edit of the stream has two parts: `J x` from the position itself, and its offset."""
    (edit,) = step.edits
    terms = step.output - edit.offset, edit.offset, step.output
    *parts, whole = map(centre, terms) if step.centred else terms
    own, offset = (score(part, whole, measure).clamp_min(0) for part in parts)
    return (own / (own + offset)).nan_to_num(0)
