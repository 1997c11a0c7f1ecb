"""Choose some positions of each row of a batch."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .buffers import derived, moved

Columns = Int[Tensor, "batch query"]
ALL = slice(None)


def pick(
    u: Float[Tensor, "batch dest *any"], columns: Columns
) -> Float[Tensor, "batch query *any"]:
    columns = moved(columns, u.device)
    if len(u) == 1:  # `index_select` is the quickest, but first copies what is not contiguous.
        return u.index_select(1, columns[0]) if u.is_contiguous() else u[:, columns[0]]
    rows = derived(
        columns, ("rows", len(u)), lambda: torch.arange(len(u), device=u.device)[:, None]
    )
    return u[rows, columns]
