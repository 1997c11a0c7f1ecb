"""Score the edges of a graph, and feed a circuit's receivers.

    score[s, r] = direction[r] . (output[s] - corrupted output[s])      summed over positions

A receiver's direction is what the objective gains for each unit that is added to its input alone.
With secants for gradients, every cut of the graph sums to the gap between the two runs.
"""

from collections.abc import Sequence

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError
from ..kernels.reduction import score
from ..trace import Stream, centre
from ..trace.graph import AttentionInput, Graph, Outputs

Scores = Float[Tensor, "batch sender receiver"]
Directions = Float[Tensor, "batch receiver dest d_model"]
AtHeads = Float[Tensor, "batch dest head d_head"]


def directions(
    slopes: Sequence[AtHeads], reading: AttentionInput, other: AttentionInput
) -> Directions:
    """Pull the slopes at each head's query, key and value back to the stream."""
    each = []
    for slope, weight in zip(slopes, reading.weights, strict=True):
        by_group = slope.float().unflatten(2, (weight.shape[1], -1))
        axes = "batch dest group member e, d_model group e -> batch group member dest d_model"
        each.append(einsum(by_group, weight.float(), axes).flatten(1, 2))
    w = torch.stack(each, 2).flatten(1, 2)
    if reading.norm.sigma is None or other.norm.sigma is None:
        return w
    terms = reading.stream, other.stream, other.norm.sigma
    return reading.norm.pull_between(w.transpose(0, 1), *terms).transpose(0, 1)


def add_edges(scores: Scores, receivers: slice, seen: int, w: Directions, change: Outputs) -> None:
    """Score the edges from the first `seen` senders into some receivers."""
    products = change[:, :seen].flatten(2) @ w.flatten(2).mT.to(change.device)
    scores[:, :seen, receivers] += products


def check_cuts(
    graph: Graph, scores: Scores, gaps: Float[Tensor, " batch"], tolerance: float
) -> None:
    """Refuse scores unless all that enters each layer's heads, and each MLP, also leaves them."""
    leaving, entering = scores.sum(2), scores.sum(1)
    misses = [leaving[:, 0] - gaps, entering[:, -1] - gaps]
    for layer in range(graph.layers):
        heads, inputs = graph.heads_of(layer), graph.inputs_of(layer)
        misses.append(leaving[:, heads].sum(1) - entering[:, inputs].sum(1))
        misses.append(leaving[:, heads.stop] - entering[:, inputs.stop])
    error = torch.stack(misses).abs().amax(0)
    if not (error <= 5 * tolerance * (1 + scores.abs().sum(2).amax(1))).all():
        raise AltiError(
            f"The edges miss the gap between the two runs by {error.max():.3g}, so the model has "
            'a step without a secant. Use float32, or method="eap-ig".'
        )


def proximities(outputs: Outputs, seen: int, centred: bool) -> Float[Tensor, "batch sender dest"]:
    """Give ALTI's share of each of the first senders in the stream that they sum to."""
    parts = centre(outputs[:, :seen]) if centred else outputs[:, :seen]
    raw = score(parts, parts.sum(1, keepdim=True), "l1").clamp_min(0)
    return raw / raw.sum(1, keepdim=True).clamp_min(1e-30)


def inputs(
    kept: Bool[Tensor, "sender receiver"], outputs: Outputs, ablated: Outputs, stream: Stream
) -> Directions:
    """Give receivers their inputs: the ablated stream, and the change along each kept edge."""
    senders = kept.any(1).nonzero()[:, 0].to(outputs.device)
    change = outputs[:, senders].sub_(ablated[:, senders])
    moved = kept.to(change)[senders].T @ change.flatten(2)
    return stream[:, None] + moved.unflatten(2, outputs.shape[2:])


def without_dead_ends(graph: Graph, kept: Bool[Tensor, "sender receiver"]) -> Tensor:
    """Drop the edges of every head or MLP that nothing reaches, as the MIB benchmark does."""
    kept = kept.clone()
    for layer in range(graph.layers):
        heads, fed = graph.heads_of(layer), graph.inputs_of(layer)
        kept[heads] &= kept[:, fed].any(0).view(-1, 3).any(1)[:, None]
        kept[heads.stop] &= kept[:, fed.stop].any()
    return kept


def area(x: Sequence[float], y: Float[Tensor, " point"]) -> float:
    return float(torch.trapezoid(y.double(), y.new_tensor(x, dtype=torch.float64)))
