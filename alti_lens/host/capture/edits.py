"""Follow a user's edit of the heads' outputs (`hook_z`)."""

from jaxtyping import Float
from torch import Tensor

Heads = Float[Tensor, "batch dest head d_head"]
Pattern = Float[Tensor, "batch head dest src"]


def follow(
    pattern: Pattern, before: Heads, after: Heads, tolerance: float
) -> tuple[Pattern, Heads | None]:
    """A pattern and a sourceless rest that together give the edited outputs.

    A head scaled at a position, by zero too, still draws on its sources there. Anything else that
    a hook put in its place was made by no token of this run.
    """
    edited = (before != after).any(-1)
    if not edited.any():
        return pattern, None
    factor = ((before * after).sum(-1) / before.square().sum(-1)).nan_to_num(0, 0, 0)
    scaled = (after - factor[..., None] * before).norm(dim=-1) <= tolerance * after.norm(dim=-1)
    factor = (factor * scaled).where(edited, 1)
    replaced = edited & ~scaled
    patched = after * replaced[..., None] if replaced.any() else None
    return pattern * factor.transpose(1, 2)[..., None], patched
