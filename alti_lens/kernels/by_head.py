"""Multiply the activations of some heads with those heads' own weights."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor


def products(
    inputs: Float[Tensor, "chosen row d_in"],
    matrices: Float[Tensor, "head d_in d_out"],
    chosen: Sequence[int],
    out: Float[Tensor, "chosen row d_out"],
) -> None:
    """Write `inputs @ matrices[chosen]` to `out`, in the dtype and on the device of `out`."""
    inputs = inputs.to(out)
    if not out.is_cpu:  # One launch in place of one for each head.
        torch.bmm(inputs, matrices[list(chosen)].to(out), out=out)
        return
    # For short inputs, gathering the matrices would take as long as the products.
    for rows, index, product in zip(inputs, chosen, out, strict=True):
        torch.mm(rows, matrices[index].to(out), out=product)
