"""Type aliases for the tensor shapes that the equations share.

`trace/__init__.py` names the axes.
"""

from collections.abc import Callable
from typing import Literal

from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "batch dest d_model"]  # The residual stream, or a term of it.
Reads = Float[Tensor, "batch query head d_head"]  # A direction at each head's output.
Metric = Callable[[Float[Tensor, " width"]], Float[Tensor, ""]]  # Of one position's activation.
Scalars = Float[Tensor, "batch query"]  # One number for each explained position.
Stack = Literal["encoder", "decoder"]
Kind = Literal["decoder", "encoder", "encoder-decoder"]


def centre(vectors: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    """Subtract from each vector the mean of its coordinates."""
    return vectors - vectors.mean(-1, keepdim=True)
