"""Multiply activations with one of the model's weight matrices, by the quickest route."""

import platform

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from .. import compat

_FEWEST = 8  # The fewest rows for which oneDNN's fixed cost pays.
_FEW = 64  # With fewer rows, the transposed product is quicker.
# oneDNN keeps about half a megabyte for each shape that it has met, so limit the shapes.
_STEP = 16  # The rows are padded to a multiple of this.
_MOST = 512  # The most rows in one call.
# On AMD processors, the BLAS behind torch's own product runs at under half of oneDNN's speed.
_ONEDNN = platform.machine() in ("x86_64", "AMD64") and compat.onednn_linear() is not None


def times(
    rows: Float[Tensor, "*any d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "*any d_out"]:
    """Return `rows @ matrix` in the matrix's dtype, so that the matrix is not copied."""
    rows = rows.to(matrix)
    if (
        _ONEDNN
        and matrix.is_cpu
        and matrix.dtype == torch.float32
        and rows.shape[:-1].numel() >= _FEWEST
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
        and torch.backends.mkldnn.enabled
        and not torch.is_grad_enabled()  # oneDNN's product has no derivative.
    ):
        parts = [_by_onednn(chunk, matrix) for chunk in rows.flatten(0, -2).split(_MOST)]
        product = torch.cat(parts) if len(parts) > 1 else parts[0]
        return product.view(*rows.shape[:-1], -1)
    if rows.shape[:-1].numel() < _FEW and matrix.T.is_contiguous():
        # This way round, BLAS does not have to repack the large matrix.
        return (matrix.T @ rows.flatten(0, -2).T).T.contiguous().view(*rows.shape[:-1], -1)
    return rows @ matrix


def _by_onednn(
    rows: Float[Tensor, "row d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "row d_out"]:
    n_rows = len(rows)
    padding = -n_rows % _STEP
    if padding:
        rows = pad(rows, (0, 0, 0, padding))
    linear = compat.onednn_linear()
    assert linear is not None
    return linear(rows, matrix.T, None, "none", [], "")[:n_rows]
