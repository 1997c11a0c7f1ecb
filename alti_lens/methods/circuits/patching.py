"""Score edges and positions by activation patching, with a run of the model for each.

1. For each chosen edge, ablate that edge alone, and measure what the objective loses.
2. For each layer and each position or span, ablate the residual stream before that layer there, and
   measure the same. This is the causal trace of Meng et al. (2022).
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.edges import Activations
from ...host.interventions.patches import Patches
from . import trials
from .ablation import Ablation, Kept
from .batch import GraphBatch
from .edges import Effects


@torch.no_grad()
def activation_patching(
    batch: GraphBatch, edges: Sequence[Sequence[int]], with_trace: bool
) -> Effects:
    """Return what the objective loses when each of `edges` alone is ablated. Others get NaN.

    Each edge is the index of its sender, its receiver and its place.
    """
    ablation = Ablation(batch)
    all_edges = batch.model.graph.edges[..., None].repeat(1, 1, batch.n_places)
    scores = torch.zeros(len(batch.pairs), *all_edges.shape, dtype=torch.float32, device="cpu")
    scores.masked_fill_(all_edges, torch.nan)
    for sender, receiver, place in batch.request.one_by_one(edges, "patching"):
        kept = all_edges.clone()
        kept[sender, receiver, place] = False
        scores[:, sender, receiver, place] = ablation.whole - ablation.value(Kept(kept))
    trace = _causal_trace(batch, ablation.baseline) if with_trace else None
    return Effects(scores, ablation.whole - ablation.empty, trace)


def _causal_trace(batch: GraphBatch, baseline: Activations) -> Float[Tensor, "batch layer group"]:
    """Return what the objective loses when one group's stream is ablated before one layer."""
    request, model, groups = batch.request, batch.model, batch.token_groups
    clean = model.record(batch.reader(batch.clean), lean=True)
    whole = batch.values(clean.activation)
    shape = len(groups), model.graph.layers, len(batch.pairs[0].groups.tokens)
    trace = torch.zeros(shape, dtype=torch.float32, device="cpu")
    layers = request.host.layers()
    if request.place and request.place.layer is not None:
        layers = layers[: request.place.layer + 1]  # The run ends before it reaches the others.
    streams = zip(layers, clean.inputs, baseline.streams[::2], strict=False)
    for layer, (wiring, stream, ablated) in request.one_by_one([*enumerate(streams)], "tracing"):
        site = f"{wiring.block}.{wiring.input}"
        patches = Patches(layer, site, stream, ablated, trials.each_group(batch))
        trace[:, layer] = trials.losses(batch, model.shortcuts, patches, stream, whole)
    return trace
