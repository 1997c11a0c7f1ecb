"""Multiply a gradient with a weight matrix, and skip its rows and columns that are all zero.

A gradient is zero after the position that it explains. With frozen attention patterns, it is also
zero at the queries and keys of a layer that makes those together with the values.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vector_norm

_SMALL = 2**19  # With fewer weights, looking for zeros costs what skipping them saves.
_LONG = 2**10  # The most terms that a single row sums in one go.
_DENSE = 0.85  # If a larger share of the rows or columns is used, picking them out does not pay.


def pays(matrix: object) -> bool:
    """Tell whether `times` is quicker for this matrix. A GPU would have to wait for it."""
    return type(matrix) is Tensor and matrix.is_cpu and matrix.ndim == 2 and matrix.numel() > _SMALL


def times(
    rows: Float[Tensor, "*any d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "*any d_out"]:
    """Return `rows @ matrix`. The rows may be batched by `torch.vmap`, and may need a gradient."""
    return _TimesNonzero.apply(rows.to(matrix), matrix)


class _TimesNonzero(torch.autograd.Function):
    """An autograd function, since only that can look at the values of a batch under `vmap`."""

    @staticmethod
    def forward(rows: Tensor, matrix: Tensor) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        (used,) = vector_norm(flat, dim=1).nonzero(as_tuple=True)
        shape = *rows.shape[:-1], matrix.shape[1]
        if len(used) > _DENSE * len(flat):
            return _times_nonzero_columns(flat, matrix).view(shape)
        product = flat.new_zeros(len(flat), matrix.shape[1])
        if len(used):
            product.index_copy_(0, used, _times_nonzero_columns(flat.index_select(0, used), matrix))
        return product.view(shape)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], _output: Tensor) -> None:
        context.matrix = inputs[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return times(gradient, context.matrix.T), None

    @staticmethod
    def vmap(
        _info: object, axes: tuple[int, None], rows: Tensor, matrix: Tensor
    ) -> tuple[Tensor, int]:
        return times(rows.movedim(axes[0], 0), matrix), 0


def _times_nonzero_columns(
    rows: Float[Tensor, "row d_in"], matrix: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "row d_out"]:
    if len(rows) == 1 and len(matrix) > _LONG:
        # BLAS adds up a single row's terms one by one, which over a vocabulary loses three digits.
        pieces = zip(rows.split(_LONG, 1), matrix.split(_LONG), strict=True)
        return torch.stack([piece @ weights for piece, weights in pieces]).sum(0)
    if rows[0].count_nonzero() > _DENSE * len(matrix):  # One row is enough to rule it out.
        return rows @ matrix
    (used,) = rows.abs().sum(0).nonzero(as_tuple=True)
    if len(used) > _DENSE * len(matrix):
        return rows @ matrix
    columns: Tensor | slice = used
    if used[-1] - used[0] == len(used) - 1:  # A slice copies nothing.
        columns = slice(used[0], used[-1] + 1)
    return rows[:, columns] @ matrix[columns]
