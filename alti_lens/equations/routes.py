"""Information Flow Routes (Ferrando and Voita 2024): the graph that leads to a prediction.

1. Share each attention step among its (head, source) parts and the residual, by ALTI's proximity.
2. Share each MLP step between the MLP and the residual in the same way.
3. From the predicting position, walk down the layers along every edge above a threshold.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.reduction import score
from ..trace import ALL, StoredPattern
from ..trace.steps import AttentionStep, LocalStep
from .parts import as_part, proximities, residual_part, whole_of

# A kind, a layer and a position. The kind is "attn", "mlp", "resid", or "embed" in layer -1.
Node = tuple[str, int, int]


class RouteEdge(NamedTuple):
    """An edge of the graph, with its share of the step that it belongs to."""

    start: Node
    end: Node
    kind: Literal["attention", "residual", "mlp"]
    weight: float


def attention_shares(
    step: AttentionStep, lengths: Int[Tensor, " batch"]
) -> tuple[Float[Tensor, "batch head dest src"], Float[Tensor, "batch dest"]]:
    """Return the share of each (head, source) part, and of the residual. Together they sum to 1."""
    residual, output = residual_part(step), whole_of(step)
    # The result is as large as the pattern anyway, so store the pattern once for all heads.
    pattern = StoredPattern(step.attention.pattern.block())
    attention = replace(step.attention, pattern=pattern, value=step.attention.values())
    step = replace(step, attention=attention)

    if attention.merge_heads:
        head_slices = [ALL]
    else:
        head_slices = [slice(head, head + 1) for head in range(pattern.shape[1])]
    by_head = [
        proximities(step, output, lengths, "l1", want_own=False, heads=heads)[0]
        for heads in head_slices
    ]
    head_scores = torch.stack(by_head, 1).clamp_min_(0)
    residual_score = score(residual, output, "l1").clamp_min_(0)

    head_total = reduce(head_scores, "batch head dest src -> batch dest", "sum")
    # If nothing contributes to a position, its residual gets the whole share.
    residual_score += (head_total + residual_score) == 0
    total = head_total + residual_score
    head_shares = head_scores.div_(rearrange(total, "batch dest -> batch 1 dest 1"))
    return head_shares, residual_score / total


def mlp_share(step: LocalStep) -> Float[Tensor, "batch dest"]:
    """Return the MLP's share of its step. The residual has the rest."""
    assert step.local is not None
    # An edit's offset is like a bias: it is in the output, but belongs to neither part.
    offset = torch.zeros_like(step.local)
    for edit in step.edits:
        offset = edit.push(offset) + edit.offset
    output = whole_of(step)
    mlp_score = score(as_part(step, step.local - offset), output, "l1").clamp_min_(0)
    residual_score = score(residual_part(step), output, "l1").clamp_min_(0)
    return (mlp_score / (mlp_score + residual_score)).nan_to_num(0)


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
        for dest in sorted(reached):
            attn_node = ("attn", layer, dest)
            mlp_node = ("mlp", layer, dest)
            resid_node = ("resid", layer, dest)

            share = float(mlp[layer, dest])
            mlp_edges = [
                RouteEdge(mlp_node, resid_node, "mlp", share),
                RouteEdge(attn_node, mlp_node, "mlp", share),
                RouteEdge(attn_node, resid_node, "residual", 1 - share),
            ]
            mlp_edges = [edge for edge in mlp_edges if edge.weight > threshold]
            if not mlp_edges:
                continue

            attn_edges = [
                RouteEdge((*below, src), attn_node, "attention", weight)
                for src, weight in enumerate(attention[layer, dest].tolist())
            ]
            residual_share = float(residual[layer, dest])
            attn_edges.append(RouteEdge((*below, dest), attn_node, "residual", residual_share))
            attn_edges = [edge for edge in attn_edges if edge.weight > threshold]
            senders |= {edge.start[2] for edge in attn_edges}
            yield from mlp_edges + attn_edges
        reached = senders
