"""Many rows times one of the model's matrices."""

import platform
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from .. import compat

_FEWEST = 8  # rows, for which oneDNN's fixed cost pays
_FEW = 64  # rows
# oneDNN keeps about half a megabyte for each shape that it has met, so it meets only a few.
_STEP, _MOST = 16, 512  # rows
# On AMD processors, the BLAS behind torch's own product runs at under half of oneDNN's speed.
_ONEDNN = platform.machine() in ("x86_64", "AMD64") and compat.onednn_linear() is not None


def times(
    rows: Float[Tensor, "*any d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "*any d_out"]:
    """Multiply rows by a matrix in the matrix's dtype, so that it is not copied."""
    rows = rows.to(matrix)
    if (
        _ONEDNN
        and matrix.is_cpu
        and matrix.dtype == torch.float32
        and rows.shape[:-1].numel() >= _FEWEST
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
        and torch.backends.mkldnn.enabled
        and not torch.is_grad_enabled()  # It has no derivative.
    ):
        parts = [_by_onednn(some, matrix) for some in rows.flatten(0, -2).split(_MOST)]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*rows.shape[:-1], -1)
    if rows.shape[:-1].numel() < _FEW and matrix.T.is_contiguous():
        # This way round, BLAS does not have to repack the large matrix.
        return (matrix.T @ rows.flatten(0, -2).T).T.contiguous().view(*rows.shape[:-1], -1)
    return rows @ matrix


def _by_onednn(
    rows: Float[Tensor, "row d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "row d_out"]:
    padded = pad(rows, (0, 0, 0, extra)) if (extra := -len(rows) % _STEP) else rows
    product: Any = compat.onednn_linear()
    return product(padded, matrix.T, None, "none", [], "")[: len(rows)]
