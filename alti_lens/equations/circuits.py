"""Score the edges of a model's graph, and compute the inputs of a circuit's receivers.

Edges are scored as in edge attribution patching (Syed et al. 2023):

1. Find each receiver's direction: what the objective gains for each unit that is added to that
   receiver's input alone.
2. Multiply it with the change of each earlier sender's output, and sum over the positions:

       score[s, r] = direction[r] . (output[s] - corrupted output[s])

3. If secants took the place of gradients (docs/methods.md), check that every cut of the graph sums
   to the gap between the objectives of the two runs.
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
    gradients: Sequence[AtHeads], reading: AttentionInput, other: AttentionInput
) -> Directions:
    """Pull the gradients at each head's query, key and value back to the residual stream.

    `reading` and `other` are the layer's inputs in two runs. The norm counts as its secant between
    them, which is its gradient if they are the same run.
    """
    by_role = []
    for gradient, weight in zip(gradients, reading.weights, strict=True):
        by_group = gradient.float().unflatten(2, (weight.shape[1], -1))
        axes = "batch dest group member e, d_model group e -> batch group member dest d_model"
        by_role.append(einsum(by_group, weight.float(), axes).flatten(1, 2))
    after_norm = torch.stack(by_role, 2).flatten(1, 2)
    if reading.norm.sigma is None or other.norm.sigma is None:
        return after_norm
    before_norm = reading.norm.pull_between(
        after_norm.transpose(0, 1), reading.stream, other.stream, other.norm.sigma
    )
    return before_norm.transpose(0, 1)


def add_edges(
    scores: Scores, receivers: slice, n_senders: int, direction: Directions, change: Outputs
) -> None:
    """Add the scores of the edges from the first `n_senders` senders into some receivers.

    `change` is each sender's output minus its output in the corrupted run.
    """
    products = change[:, :n_senders].flatten(2) @ direction.flatten(2).mT.to(change.device)
    scores[:, :n_senders, receivers] += products


def check_cuts(
    graph: Graph, scores: Scores, gaps: Float[Tensor, " batch"], tolerance: float
) -> None:
    """Raise an error unless the scores are conserved through the graph.

    What enters a layer's heads, or an MLP, must also leave. What leaves the embedding, and what
    enters the objective, must equal the gap between the two runs.
    """
    leaving, entering = scores.sum(2), scores.sum(1)
    misses = [leaving[:, 0] - gaps, entering[:, -1] - gaps]
    for layer in range(graph.layers):
        heads, inputs = graph.heads_of(layer), graph.inputs_of(layer)
        misses.append(leaving[:, heads].sum(1) - entering[:, inputs].sum(1))
        misses.append(leaving[:, heads.stop] - entering[:, inputs.stop])
    error = torch.stack(misses).abs().amax(0)
    allowed = 5 * tolerance * (1 + scores.abs().sum(2).amax(1))
    if not (error <= allowed).all():
        raise AltiError(
            f"The edges miss the gap between the two runs by {error.max():.3g}, so the model has "
            'a step without a secant. Use float32, or method="eap-ig".'
        )


def proximities(
    outputs: Outputs, n_senders: int, centred: bool
) -> Float[Tensor, "batch sender dest"]:
    """Return ALTI's share of each of the first `n_senders` senders in the sum of their outputs."""
    parts = outputs[:, :n_senders]
    if centred:
        parts = centre(parts)
    scores = score(parts, parts.sum(1, keepdim=True), "l1").clamp_min(0)
    return scores / scores.sum(1, keepdim=True).clamp_min(1e-30)


def inputs(
    kept: Bool[Tensor, "sender receiver"], outputs: Outputs, ablated: Outputs, stream: Stream
) -> Directions:
    """Return each receiver's input: the ablated stream plus the change along each kept edge."""
    senders = kept.any(1).nonzero()[:, 0].to(outputs.device)
    change = outputs[:, senders].sub_(ablated[:, senders])
    kept_change = kept.to(change)[senders].T @ change.flatten(2)
    return stream[:, None] + kept_change.unflatten(2, outputs.shape[2:])


def without_dead_ends(graph: Graph, kept: Bool[Tensor, "sender receiver"]) -> Tensor:
    """Drop the edges of every head or MLP that nothing reaches, as the MIB benchmark does."""
    kept = kept.clone()
    for layer in range(graph.layers):
        heads, head_inputs = graph.heads_of(layer), graph.inputs_of(layer)
        kept[heads] &= kept[:, head_inputs].any(0).view(-1, 3).any(1)[:, None]
        kept[heads.stop] &= kept[:, head_inputs.stop].any()
    return kept


def area(x: Sequence[float], y: Float[Tensor, " point"]) -> float:
    """Return the area under a curve, by the trapezoid rule."""
    return float(torch.trapezoid(y.double(), y.new_tensor(x, dtype=torch.float64)))
