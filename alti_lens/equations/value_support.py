"""Value support: how strongly each token's values support the objective.

This is the default of `al.attribute` for a decoder (docs/methods.md).

1. Take the gradient `g` at each head's output, in the model held linear. It passes through every
   later MLP and head.
2. Find what each token's value adds to the objective through each head:

       sent[l, h, j] = sum_i A_hij * v_hj . g_hi

3. Let `own` be frozen-linear's score at the explained position, which needs no head to reach the
   objective. Combine the positive terms:

       score[j] = sqrt(sum_lh max(0, sent[l, h, j])^2 + (OWN_WEIGHT * max(0, own[j]))^2)

The squares let one head that reads a token clearly outweigh many that read all tokens a little.
The choices were made on the even rows of BLiMP (docs/evaluation.md).
"""

from jaxtyping import Bool, Float
from torch import Tensor

OWN_WEIGHT = 0.25


def sent(
    values: Float[Tensor, "batch src head d_head"],
    gradients: Float[Tensor, "batch src head d_head"],
) -> Float[Tensor, "batch src head"]:
    """Return one layer's terms. The gradient at a head's value is `sum_i A_hij * g_hi`."""
    return (values.float() * gradients.float()).sum(-1)


def own_term(
    frozen_linear: Float[Tensor, "batch src"], is_explained: Bool[Tensor, "batch src"]
) -> Float[Tensor, "batch src 1"]:
    """Return the term of the explained position, which needs no head to reach the objective."""
    return (OWN_WEIGHT * frozen_linear * is_explained)[..., None]


def scores(terms: Float[Tensor, "src term"]) -> Float[Tensor, " src"]:
    """Return the L2 norm of each token's positive terms."""
    return terms.relu().square().sum(-1).sqrt()
