"""The one signature that every kernel has."""

from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from ..trace import Stream


@dataclass(frozen=True)
class Tile:
    """With `t = signs_i * sum_h pattern_hij * sent_jh`, sum `min(t, bounds_i - t)` or `t**2`.

    That goes to `out`. What each source sends to itself, by the weights `diagonal`, goes to `own`.
    """

    pattern: Float[Tensor, "batch head dest src"]
    sent: Float[Tensor, "batch src head d_model"]
    signs: Stream
    bounds: Stream
    out: Float[Tensor, "batch dest src"]
    diagonal: Float[Tensor, "batch src head"] | None
    own: Float[Tensor, "batch src d_model"] | None
    lengths: Int[Tensor, " batch"]  # rows from here on are padding
