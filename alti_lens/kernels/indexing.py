"""Choose some positions of each row of a batch."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .buffers import derived, moved

Columns = Int[Tensor, "batch query"]  # The chosen positions of each row.
ALL = slice(None)


def pick(
    tensor: Float[Tensor, "batch dest *any"], columns: Columns
) -> Float[Tensor, "batch query *any"]:
    """Return `tensor[b, columns[b]]` for each row `b` of the batch."""
    batch, device = len(tensor), tensor.device
    columns = moved(columns, device)
    if batch == 1:
        # `index_select` is the quickest, but it first copies a tensor that is not contiguous.
        if tensor.is_contiguous():
            return tensor.index_select(1, columns[0])
        return tensor[:, columns[0]]
    rows = derived(columns, ("rows", batch), lambda: torch.arange(batch, device=device)[:, None])
    return tensor[rows, columns]
