"""Follow a user's edit of the heads' outputs (`hook_z`)."""

from jaxtyping import Float
from torch import Tensor

from ...trace import Edit

Heads = Float[Tensor, "batch dest head d_head"]


def follow(before: Heads, after: Heads, tolerance: float) -> Edit | None:
    """A head scaled at a position, by zero too, still draws on its sources there.

    Anything else that a hook put in its place was made by no token of this run.
    """
    edited = (before != after).any(-1)
    if not edited.any():
        return None
    factor = ((before * after).sum(-1) / before.square().sum(-1)).nan_to_num(0, 0, 0)
    scaled = (after - factor[..., None] * before).norm(dim=-1) <= tolerance * after.norm(dim=-1)
    return Edit((factor * scaled).where(edited, 1), after * (edited & ~scaled)[..., None])
