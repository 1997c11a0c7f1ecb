"""Chain the layers' matrices:  R_l = C_l @ ... @ C_1."""

from collections.abc import Sequence
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor

from ..kernels.triangular import Matrix, product


def rollout(layers: Sequence[Matrix] | Tensor) -> Matrix:
    return reduce(lambda earlier, later: product(later, earlier), layers)


@torch.autocast("cpu", enabled=False)
def route(
    rows: Float[Tensor, "*batch row dest"], layers: Sequence[Matrix] | Tensor
) -> Float[Tensor, "*batch row src"]:
    """Give `rows @ rollout(layers)`, without making the rollout."""
    for k in reversed(range(len(layers))):
        rows = rows.to(layers[k].device) @ layers[k]
    return rows
