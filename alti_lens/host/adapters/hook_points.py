"""What the adapters for HookedTransformer and TransformerBridge share: reading hook points."""

from collections.abc import Callable
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError
from ..intercept.hooks import is_spliced
from ..structure.places import Linear, Place
from ..structure.weights import linear, parameter, vector
from ..structure.wiring import AttentionWiring, Wiring
from .base import Host

# Takes the path of a hook point's owner and the point's name. Returns a function that reads the
# linear layer whose output the point shows, or None if there is no such layer.
LinearAt = Callable[[str, str], Callable[[], Linear] | None]


def wiring_from(host: Host, table: dict[str, Wiring]) -> Wiring:
    """Return the entry of a wiring table that fits this model's blocks."""
    entry = table.get("sandwich" if host.find("blocks.0.ln1_post") else host.family.wiring)
    if entry is None or any(host.find(stack.blocks) is None for stack in entry.stacks):
        raise AltiError(
            f"There is no wiring for {host.model_type} models: their blocks are not where a "
            "known family keeps them. See docs/models.md."
        )
    if entry.kind != "decoder":
        return entry
    (stack,) = entry.stacks
    if getattr(host.model.cfg, "attn_only", False):
        stack = replace(stack, mlp=None)
    if not host.find("ln_final"):
        stack = replace(stack, final_norm=None)
    is_parallel = bool(stack.mlp and getattr(host.model.cfg, "parallel_attn_mlp", False))
    stack = replace(stack, has_parallel_mlp=is_parallel)
    return replace(entry, stacks=(stack,))


def value_bias(host: Host, block: str, wiring: AttentionWiring) -> Tensor | None:
    """Return `b_V + ln1.b @ W_V`, from the weights as TransformerLens shows them."""
    attention = host.find(f"{block}.{wiring.weights}")
    b_V = vector(attention, "b_V")
    norm_bias = vector(host.input_norm(block, wiring), "b", "bias")
    if norm_bias is None:
        return None if b_V is None else b_V.flatten()
    total = norm_bias @ attention.W_V.float()
    if b_V is not None:
        total = b_V.view_as(total) + total
    return total.flatten()


def processing(host: Host, is_folded: Callable[[nn.Module | None], bool]) -> tuple[str, ...]:
    """Return the kinds of weight processing that the first block and the unembedding show.

    `is_folded` tells whether a norm was folded into the weights that follow it.
    """
    stack, head = host.wiring.stacks[0], host.wiring.head
    step = stack.attention[0]
    attention = host.find(f"{stack.blocks}.0.{step.weights}")
    if attention is None or not compat.has_processed_weights(host.model, default=True):
        return ()
    norm = host.input_norm(f"{stack.blocks}.0", step)
    b_Q, b_V = parameter(attention, "b_Q"), parameter(attention, "b_V")
    shown = {
        "fold_ln": is_folded(norm),
        "center_writing_weights": _has_zero_mean(attention.W_O[0]),
        "center_unembed": head and _has_zero_mean(linear(host.find(head.unembed))[0][:4]),
        # No family has query biases without value biases, unless the latter were folded.
        "fold_value_biases": b_Q is not None and b_V is not None and b_Q.any() and not b_V.any(),
    }
    return tuple(name for name, present in shown.items() if present)


def place_at(host: Host, place: Place, block: str, name: str, linear_at: LinearAt) -> Place | None:
    """Return `place` with the site of the hook point `name`, or None if the model has none."""
    points = host.hook_points
    spellings = [block + name, f"{block}self_{name}"]
    if not block:
        spellings.append(f"decoder_{name}")
    point = next((points[spelling] for spelling in spellings if spelling in points), None)
    if point is None:
        return None
    # A hook point may have several names. Its site is the name that is also its path.
    aliases = (alias for alias, other in points.items() if other is point)
    site = next((alias for alias in aliases if host.find(alias) is point), None)
    hooked = host.survey.hooked.items()
    sae_prefixes = (f"{path}." for path, module in hooked if is_spliced(path, module))
    if site is None or site.startswith(tuple(sae_prefixes)):
        raise AltiError(
            f"at={place.name!r} lies at or inside an attached SAE, which is followed only as a "
            "whole. Detach that SAE, and explain a feature at its hook with "
            "metric=lambda x: sae.encode(x)[feature]."
        )
    linear = None
    if "." in site:
        owner, _, point_name = site.rpartition(".")
        linear = linear_at(owner, point_name)
    return replace(place, site=site, linear=linear)


def _has_zero_mean(rows: Float[Tensor, "row column"]) -> bool:
    # Rows that were not centred have a sum about as large as their norm.
    tolerance = 1e-3 if rows.element_size() >= 4 else 2e-2
    rows = rows.float()
    return bool(rows.sum(-1).norm() < tolerance * rows.norm())
