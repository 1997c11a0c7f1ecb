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
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..errors import AltiError
from ..kernels.reduction import score
from ..trace import Stream, centre
from ..trace.graph import ROLES, AttentionInput, EdgeMask, Graph, Outputs

# Without positions, all tokens count as one place.
Scores = Float[Tensor, "batch sender receiver place"]
Places = Int[Tensor, "batch dest"]  # Each token's place.
Directions = Float[Tensor, "receiver batch dest d_model"]
AtHeads = Float[Tensor, "batch dest head d_head"]


def directions(
    gradients: Sequence[AtHeads],
    total: Stream,
    reading: AttentionInput,
    other: AttentionInput,
    out: Directions,
) -> None:
    """Fill `out` with a layer's directions: of all queries, keys, values, and then the MLP.

    `gradients` are those at each head's query, key and value, which are pulled back to the residual
    stream. `reading` and `other` are the layer's inputs in two runs. The norm counts as its secant
    between them, which is its gradient if they are the same run. The MLP's direction is what the
    heads leave of the `total` of the layer's directions.
    """
    n_heads, d_head = gradients[0].shape[2:]
    of_heads = out[:-1]
    for gradient, weight, of_role in zip(
        gradients, reading.weights, of_heads.split(n_heads), strict=True
    ):
        by_group = gradient.float().movedim(2, 0).reshape(weight.shape[1], -1, d_head)
        torch.bmm(by_group, weight.movedim(0, 2).float(), out=of_role.view(*by_group.shape[:2], -1))
    if reading.norm.sigma is not None and other.norm.sigma is not None:
        reading.norm.pull_between_(of_heads, reading.stream, other.stream, other.norm.sigma)
    out[-1] = total.to(out) - of_heads.sum(0)


def edge_scores(direction: Directions, change: Outputs, places: Places, n_places: int) -> Scores:
    """Return the scores of the edges from some senders into some receivers, at each place.

    `change` is each sender's output minus its output in the corrupted run.
    """
    direction = direction.to(change.device)
    if n_places == 1:
        return (change.flatten(2).transpose(0, 1) @ direction.flatten(2).movedim(0, 2))[..., None]
    axes = "sender batch dest d, receiver batch dest d -> batch sender receiver dest"
    is_in_place = torch.nn.functional.one_hot(places, n_places).to(change)
    return einsum(change, direction, axes) @ is_in_place[:, None]


def check_cuts(
    graph: Graph, scores: Scores, gaps: Float[Tensor, " batch"], tolerance: float
) -> None:
    """Raise an error unless the scores are conserved through the graph.

    What enters a layer's heads, or an MLP, must also leave. What leaves the embedding, and what
    enters the objective, must equal the gap between the two runs.
    """
    scores = scores.sum(-1)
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
    parts = outputs[:n_senders].transpose(0, 1)
    if centred:
        parts = centre(parts)
    scores = score(parts, parts.sum(1, keepdim=True), "l1").clamp_min(0)
    return scores / scores.sum(1, keepdim=True).clamp_min(1e-30)


def inputs(
    kept: EdgeMask,
    places: Int[Tensor, " token"],
    change: Float[Tensor, "sender token d_model"],
    stream: Float[Tensor, "token d_model"],
) -> Float[Tensor, "receiver token d_model"]:
    """Return each receiver's input: the ablated stream plus the change along each kept edge."""
    weights = kept.to(change)
    if kept.shape[-1] == 1:
        kept_change = (weights[..., 0].T @ change.flatten(1)).unflatten(1, stream.shape)
    else:
        axes = "sender receiver token, sender token d -> receiver token d"
        kept_change = einsum(weights[:, :, places.to(change.device)], change, axes)
    return kept_change.add_(stream)


def running_senders(
    graph: Graph, kept: EdgeMask, *, baseline_is_run: bool, has_coupled_heads: bool
) -> Bool[Tensor, " sender"]:
    """Return the senders that have to run, if only the `kept` edges are intact.

    A node's output matters only if kept edges lead from it to the objective. If the baseline is a
    real run, a node also writes its baseline unless kept edges lead to it from the embedding.
    """
    # An edge for each pair of nodes. The objective takes the column of the embedding.
    owners = torch.tensor(graph.owners, device="cpu")
    n_nodes = len(graph.senders)
    links = owners.new_zeros(n_nodes, n_nodes).index_add_(1, owners, kept.any(-1).long()).bool()
    stages = []
    for layer in range(graph.layers):
        heads = graph.heads_of(layer)
        stages += [heads, slice(heads.stop, heads.stop + 1)]

    def together(nodes: Tensor) -> Tensor:
        return nodes.any() if has_coupled_heads else nodes

    differs, matters = torch.ones_like(links[0]), links[:, 0].clone()
    if baseline_is_run:
        for stage in stages:
            differs[stage] = together((links[:, stage] & differs[:, None]).any(0))
    for stage in reversed(stages):
        matters[stage] = together(matters[stage] & differs[stage])
        matters |= (links[:, stage] & matters[stage]).any(1)
    return matters


def without_dead_ends(graph: Graph, kept: EdgeMask) -> EdgeMask:
    """Drop the edges of each head or MLP that receives nothing or sends nothing, as MIB does.

    A head's keys and values can serve its output at any place. Its query and an MLP's input serve
    only their own place.
    """
    kept = kept.clone()
    by_role = -1, len(ROLES), kept.shape[-1]
    for layer in range(graph.layers):
        heads, head_inputs = graph.heads_of(layer), graph.inputs_of(layer)
        receives = kept[:, head_inputs].any(0).view(by_role)
        is_reached = receives[:, 0] | receives[:, 1:].flatten(1).any(1, keepdim=True)
        kept[heads] &= is_reached[:, None]
        kept[heads.stop] &= kept[:, head_inputs.stop].any(0)
    for layer in reversed(range(graph.layers)):
        heads, head_inputs = graph.heads_of(layer), graph.inputs_of(layer)
        kept[:, head_inputs.stop] &= kept[heads.stop].any(0)
        sends = kept[heads].any(1)
        sends_anywhere = sends.any(1, keepdim=True).expand_as(sends)
        is_used = torch.stack([sends, sends_anywhere, sends_anywhere], 1)
        kept[:, head_inputs] &= is_used.flatten(0, 1)
    return kept


def faithfulness(
    values: Float[Tensor, "size row"], whole: Float[Tensor, " row"], empty: Float[Tensor, " row"]
) -> Float[Tensor, " size"]:
    """Return the part of the gap between no edges and all edges that each circuit keeps."""
    return (values - empty).mean(1) / (whole - empty).mean()


def area(x: Sequence[float], y: Float[Tensor, " point"]) -> float:
    """Return the area under a curve, by the trapezoid rule."""
    return float(torch.trapezoid(y.double(), y.new_tensor(x, dtype=torch.float64)))
