"""The one signature that every kernel has."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..trace import Stream


@dataclass(frozen=True)
class Tile:
    """With `t = sign(whole_i) * scale_i * sum_h pattern_hij * sent_jh`, a kernel adds to `out` the
    sum over coordinates of `min(t, 2 * |whole_i| - t)`, or of `t**2`.

    What each source sends to itself, by the weights `diagonal`, goes to `own`.
    """

    pattern: Float[Tensor, "batch head dest src"]
    sent: Float[Tensor, "batch src head d_model"]
    whole: Stream
    scale: Float[Tensor, "batch dest"]
    out: Float[Tensor, "batch dest src"]
    diagonal: Float[Tensor, "batch src head"] | None
    own: Float[Tensor, "batch src d_model"] | None
    lengths: Int[Tensor, " batch"]  # rows from here on are padding
    causal: bool  # whether `pattern` is zero where `src > dest`

    def fill_own(self) -> None:
        if self.diagonal is not None and self.own is not None:
            self.own.copy_((self.diagonal[:, :, None].to(self.sent) @ self.sent)[:, :, 0])


def sign(whole: Float[Tensor, "*any"]) -> Float[Tensor, "*any"]:
    # Never zero: at y = 0 either sign gives -|T|.
    return torch.copysign(whole.new_ones(()), whole)
