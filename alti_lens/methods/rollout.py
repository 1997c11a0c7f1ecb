"""Chain the layers' matrices:  R_l = C_l @ ... @ C_1."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

Matrix = Float[Tensor, "*batch dest src"]
_BLOCK = 128


@torch.autocast("cpu", enabled=False)
def compose(later: Matrix, earlier: Matrix | None) -> Matrix:
    """`later @ earlier`. Two causal matrices take a third of the work."""
    if earlier is None:
        return later
    earlier = earlier.to(later.device)
    size = later.shape[-1]
    if size <= 2 * _BLOCK or not later.is_cpu or not (_is_causal(later) and _is_causal(earlier)):
        return later @ earlier
    product = torch.zeros_like(later)
    for start in range(0, size, _BLOCK):
        stop = start + _BLOCK
        product[..., start:stop, :stop] = later[..., start:stop, :stop] @ earlier[..., :stop, :stop]
    return product


def rollout(layers: Sequence[Matrix] | Tensor) -> Matrix:
    product = None
    for layer in layers:
        product = compose(layer, product)
    assert product is not None
    return product


@torch.autocast("cpu", enabled=False)
def route(
    rows: Float[Tensor, "*batch row dest"], layers: Sequence[Matrix] | Tensor
) -> Float[Tensor, "*batch row src"]:
    """`rows @ rollout(layers)`, without the rollout."""
    for k in reversed(range(len(layers))):
        rows = rows.to(layers[k].device) @ layers[k]
    return rows


def _is_causal(matrix: Matrix) -> bool:
    starts = range(0, matrix.shape[-1], _BLOCK)
    return not any(matrix[..., k : k + _BLOCK, k + _BLOCK :].any() for k in starts)
