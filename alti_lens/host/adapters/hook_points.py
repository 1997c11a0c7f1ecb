"""Read a model through TransformerLens's hook points, as both of its kinds of model allow."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ... import compat
from ...errors import AltiError
from ..intercept.hooks import is_spliced
from ..structure.places import Linear, Place
from ..structure.weights import linear, parameter, vector
from ..structure.wiring import AttentionWiring, Wiring
from .base import Host

# Is given a hook point's owner and its name, and gives the layer whose output it shows, if any.
LinearAt = Callable[[str, str], Callable[[], Linear] | None]


def wiring_from(host: Host, table: dict[str, Wiring]) -> Wiring:
    """Give the row of a table that fits this model's blocks."""
    row = table.get("sandwich" if host.find("blocks.0.ln1_post") else host.family.wiring)
    if row is None or any(host.find(stack.blocks) is None for stack in row.stacks):
        raise AltiError(
            f"There is no wiring for {host.model_type} models: their blocks are not where a "
            "known family keeps them. See docs/models.md."
        )
    if row.kind != "decoder":
        return row
    (stack,) = row.stacks
    mlp = None if getattr(host.model.cfg, "attn_only", False) else stack.mlp
    final_norm = stack.final_norm if host.find("ln_final") else None
    is_parallel = bool(mlp and getattr(host.model.cfg, "parallel_attn_mlp", False))
    stack = replace(stack, mlp=mlp, final_norm=final_norm, has_parallel_mlp=is_parallel)
    return replace(row, stacks=(stack,))


def value_bias(host: Host, block: str, wiring: AttentionWiring) -> Tensor | None:
    """Give `b_V + ln1.b @ W_V`, from the weights as TransformerLens shows them."""
    attention = host.find(f"{block}.{wiring.weights}")
    total = vector(attention, "b_V")
    norm = host.find(f"{block}.{wiring.input_norm}") if wiring.input_norm else None
    if (shift := vector(norm, "b", "bias")) is not None:
        through = shift @ attention.W_V.float()
        total = through if total is None else total.view_as(through) + through
    return None if total is None else total.flatten()


def processing(host: Host, is_folded: Callable[[Any], bool]) -> tuple[str, ...]:
    """Name the kinds of processing that show in the weights. `is_folded` judges a norm."""
    stack, head = host.wiring.stacks[0], host.wiring.head
    step = stack.attention[0]
    attention = host.find(f"{stack.blocks}.0.{step.weights}")
    if attention is None or not compat.has_processed_weights(host.model, default=True):
        return ()
    norm = host.find(f"{stack.blocks}.0.{step.input_norm}") if step.input_norm else None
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
    """Give the place at the hook point of this name, if the model has one."""
    points = host.hook_points
    point = next((points[n] for n in (block + name, f"{block}self_{name}") if n in points), None)
    if point is None and not block:
        point = points.get(f"decoder_{name}")
    if point is None:
        return None
    site = next((n for n, p in points.items() if p is point and host.find(n) is point), None)
    inside = (f"{hook}." for hook, module in host.survey.hooked.items() if is_spliced(hook, module))
    if site is None or site.startswith(tuple(inside)):
        raise AltiError(
            f"at={place.name!r} lies at or inside an attached SAE, which is followed only as a "
            "whole. Detach that SAE, and explain a feature at its hook with "
            "metric=lambda x: sae.encode(x)[feature]."
        )
    return replace(
        place, site=site, linear=linear_at(*site.rsplit(".", 1)) if "." in site else None
    )


def _has_zero_mean(rows: Float[Tensor, "row column"]) -> bool:
    # Rows that were not centred have a sum about as large as their norm.
    tolerance = 1e-3 if rows.element_size() >= 4 else 2e-2
    rows = rows.float()
    return bool(rows.sum(-1).norm() < tolerance * rows.norm())
