"""Names for the shapes that every equation shares."""

from collections.abc import Callable
from typing import Literal

from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "batch dest d_model"]
Reads = Float[Tensor, "batch query head d_head"]  # a direction at each head's output
Metric = Callable[[Float[Tensor, " width"]], Float[Tensor, ""]]
Scalars = Float[Tensor, "batch query"]
Stack = Literal["encoder", "decoder"]
Kind = Literal["decoder", "encoder", "encoder-decoder"]


def centre(u: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    return u - u.mean(-1, keepdim=True)
