"""Information Flow Routes (Ferrando and Voita, 2024): ALTI's proximity for every part of a step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.reduction import score
from ..trace import ALL, StoredPattern, centre
from ..trace.steps import AttentionStep, LocalStep
from .parts import proximities, residual_part, whole_of

# "embed" (in layer -1), "attn", "mlp" or "resid"; the layer; the position.
Node = tuple[str, int, int]


class RouteEdge(NamedTuple):
    start: Node
    end: Node
    kind: Literal["attention", "residual", "mlp"]
    weight: float


def attention_shares(
    step: AttentionStep, lengths: Int[Tensor, " batch"]
) -> tuple[Float[Tensor, "batch head dest src"], Float[Tensor, "batch dest"]]:
    """Give the share of each (head, source) part, and of the residual. Together they sum to 1."""
    residual, whole = residual_part(step), whole_of(step)
    # The result is as large as the pattern, so it is made once and not for each head.
    stored = StoredPattern(step.attention.pattern.block())
    step = replace(
        step, attention=replace(step.attention, pattern=stored, value=step.attention.values())
    )
    each = (slice(head, head + 1) for head in range(stored.shape[1]))
    chosen = [ALL] if step.attention.merge_heads else each
    heads = [proximities(step, whole, lengths, "l1", False, head)[0] for head in chosen]
    parts, kept = torch.stack(heads, 1).clamp_min_(0), score(residual, whole, "l1").clamp_min_(0)
    others = reduce(parts, "batch head dest src -> batch dest", "sum")
    kept += (others + kept) == 0
    total = others + kept
    return parts.div_(rearrange(total, "batch dest -> batch 1 dest 1")), kept / total


def mlp_share(step: LocalStep) -> Float[Tensor, "batch dest"]:
    """Give the MLP's share of its step. The residual has the rest."""
    assert step.local is not None
    residual, whole = residual_part(step), whole_of(step)
    # What an edit added is like a bias: it is in the whole, and is no part.
    offset = torch.zeros_like(step.local)
    for edit in step.edits:
        offset = edit.push(offset) + edit.offset
    local = (step.unedited_norm or step.norm).linear(step.local - offset)
    parts = centre(local) if step.centred else local, residual
    mlp, kept = (score(part, whole, "l1").clamp_min_(0) for part in parts)
    return (mlp / (mlp + kept)).nan_to_num(0)


def edges(
    attention: Float[Tensor, "layer dest src"],
    residual: Float[Tensor, "layer dest"],
    mlp: Float[Tensor, "layer dest"],
    pos: int,
    threshold: float,
) -> Iterator[RouteEdge]:
    """Yield every edge above the threshold that leads to the prediction, from the top down."""
    reached = {pos}
    for layer in reversed(range(len(attention))):
        below = ("resid", layer - 1) if layer else ("embed", -1)
        senders = set()
        for i in sorted(reached):
            attn, ffn, out = (("attn", layer, i), ("mlp", layer, i), ("resid", layer, i))
            share = float(mlp[layer, i])
            top = [
                RouteEdge(ffn, out, "mlp", share),
                RouteEdge(attn, ffn, "mlp", share),
                RouteEdge(attn, out, "residual", 1 - share),
            ]
            if not (top := [edge for edge in top if edge.weight > threshold]):
                continue
            row = attention[layer, i].tolist()
            bottom = [
                RouteEdge((*below, j), attn, "attention", weight) for j, weight in enumerate(row)
            ]
            bottom.append(RouteEdge((*below, i), attn, "residual", float(residual[layer, i])))
            bottom = [edge for edge in bottom if edge.weight > threshold]
            senders |= {edge.start[2] for edge in bottom}
            yield from top + bottom
        reached = senders
