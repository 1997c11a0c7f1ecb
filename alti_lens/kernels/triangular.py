"""Multiply two matrices, with a third of the work if both are lower triangular (causal)."""

import torch
from jaxtyping import Float
from torch import Tensor

Matrix = Float[Tensor, "*batch dest src"]
_BLOCK = 128


@torch.autocast("cpu", enabled=False)
def product(later: Matrix, earlier: Matrix) -> Matrix:
    """Return `later @ earlier`. Large causal matrices on a CPU skip their blocks of zeros."""
    size, earlier = later.shape[-1], earlier.to(later.device)
    if size <= 2 * _BLOCK or not later.is_cpu or not (_is_causal(later) and _is_causal(earlier)):
        return later @ earlier
    result = torch.zeros_like(later)
    for start in range(0, size, _BLOCK):
        stop = start + _BLOCK
        result[..., start:stop, :stop] = later[..., start:stop, :stop] @ earlier[..., :stop, :stop]
    return result


def _is_causal(matrix: Matrix) -> bool:
    """Tell whether every block above the diagonal blocks is zero."""
    starts = range(0, matrix.shape[-1], _BLOCK)
    return not any(matrix[..., k : k + _BLOCK, k + _BLOCK :].any() for k in starts)
