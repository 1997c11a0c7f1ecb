"""ALTI's rollout: chain the layers' contribution matrices (Ferrando et al. 2022).

1. In a decoder, calibrate each layer's matrix `C_l`, and scale its rows to sum to 1 again:

       for shares of the output     multiply other tokens' entries by `damping`
       for routing scores           raise every entry to `power`

2. Multiply the matrices:  R_l = C_l @ ... @ C_1

Step 1 is not in the paper. A layer's parts are nearly orthogonal, so their L1 shares overstate how
far the small parts move the output. Over many causal layers, that error flows to the first tokens.
docs/methods.md has the measurements.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from ..kernels.triangular import Matrix, product
from ..trace.steps import AttentionStep

_DAMPING = 0.25
_POWER = 2.0


@dataclass(frozen=True)
class Rollout:
    """How a result's layers are chained. The defaults are the papers' plain product."""

    damping: float = 1.0
    power: float = 1.0
    # Whether the MLP of a parallel block counts as its token's own part.
    counts_parallel_mlp: bool = False

    @classmethod
    def calibrated(cls, has_parallel_mlp: bool) -> "Rollout":
        """Return the default for a decoder.

        A parallel MLP already enlarges each token's own part. Damping as well would overshoot.
        """
        damping = 1.0 if has_parallel_mlp else _DAMPING
        return cls(damping, _POWER, counts_parallel_mlp=has_parallel_mlp)

    def measured_step(self, step: AttentionStep) -> AttentionStep:
        """Return the step whose parts make up the layer's matrix."""
        if self.counts_parallel_mlp:
            return step.with_parallel_mlp()
        return step

    def for_shares(self, matrix: Matrix, own: Float[Tensor, "*batch dest"] | None = None) -> Matrix:
        """Return a layer's matrix with the other tokens' shares damped.

        If edits have been folded into the matrix, `own` is the diagonal that it had before.
        """
        if self.damping == 1:
            return matrix
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        if own is None:
            own = diagonal
        totals = own + self.damping * (1 - own)
        damped = matrix * (self.damping / totals)[..., None]
        damped.diagonal(dim1=-2, dim2=-1).copy_(diagonal / totals)
        return damped

    def for_routing(self, matrix: Matrix) -> Matrix:
        """Return a layer's matrix with every share raised to the power."""
        if self.power == 1:
            return matrix
        raised = matrix**self.power
        return raised.div_(raised.sum(-1, keepdim=True))


def multiplied(layers: Iterable[Matrix]) -> Matrix:
    """Return the product of the layers' matrices, with the first layer on the right."""
    return reduce(lambda earlier, later: product(later, earlier), layers)


@torch.autocast("cpu", enabled=False)
def route(
    rows: Float[Tensor, "*batch row dest"], layers_from_top: Iterable[Matrix]
) -> Float[Tensor, "*batch row src"]:
    """Return `rows` times the product of the layers, without making that product."""
    for matrix in layers_from_top:
        rows = rows.to(matrix.device) @ matrix
    return rows


def route_each(
    rows: Float[Tensor, "depth dest"], layers: Sequence[Matrix]
) -> Float[Tensor, "depth src"]:
    """Route row `k` down through the first `k` layers. Each matrix is read once."""
    rows = rows.clone()
    for k in reversed(range(len(layers))):
        rows[k + 1 :] = route(rows[k + 1 :], [layers[k]])
    return rows
