"""Run a batch with some of its edges and neurons ablated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from ...equations import circuits
from ...host.interventions.edges import Activations
from ...host.interventions.reading import refusal
from ...host.interventions.split_run import SplitRun
from ...trace.graph import EdgeMask
from .batch import GraphBatch, Values, corrupted_run

NeuronMask = Bool[Tensor, "place neuron"]
_FINE_ROUNDING = 1e-4  # The relative error of an ordinary model in float32.


@dataclass(frozen=True)
class Kept:
    """What is left intact in a run. Layers that `neurons` does not name keep all their neurons."""

    edges: EdgeMask
    neurons: Mapping[int, NeuronMask] = field(default_factory=dict)


class Ablation:
    """Runs a batch's clean prompts, with the batch's baseline in place of all that is not kept."""

    @torch.no_grad()
    def __init__(self, batch: GraphBatch, with_neurons: bool = False) -> None:
        model, self.batch = batch.model, batch
        self._all_edges = model.graph.edges[..., None]
        if model.splits_exactly is None and model.shortcuts.are_sound and len(batch.pairs) > 1:
            Ablation(replace(batch, pairs=batch.pairs[:1]))  # One row is enough to find that out.
        needs_check = not model.splits_exactly
        clean = model.record(batch.reader(batch.clean), lean=not (needs_check or with_neurons))
        if needs_check:
            model.readings(clean)  # This finds each layer's norm, which every split run needs.
        self.baseline = batch.baseline(batch, clean)
        self.empty = objective_with(batch, self.baseline, Kept(torch.zeros_like(self._all_edges)))
        self.whole = batch.values(clean.activation).cpu()
        if needs_check:
            # Where rounding is coarse, split runs are compared only with each other.
            tolerance = model.tolerance(clean)
            self.whole = self._checked_split_run(self.whole, tolerance)
            model.splits_exactly = model.shortcuts.are_sound and tolerance <= _FINE_ROUNDING

    def _checked_split_run(self, real: Values, tolerance: float) -> Values:
        """Return the objective with every edge kept, and refuse one that is not the `real` one."""
        split = objective_with(self.batch, self.baseline, Kept(self._all_edges))
        if not ((split - real).abs() <= 20 * tolerance * (1 + real.abs() + self.empty.abs())).all():
            reason = "with every edge kept, it does not give its own output"
            raise refusal(self.batch.request.host, reason)
        return split

    def value(self, kept: Kept) -> Values:
        """Return each row's objective when only `kept` is left intact."""
        if not kept.edges.any():
            return self.empty
        if not kept.neurons and (kept.edges == self._all_edges).all():
            return self.whole
        return objective_with(self.batch, self.baseline, kept)


@torch.no_grad()
def objective_with(batch: GraphBatch, baseline: Activations, kept: Kept) -> Values:
    """Return each row's objective when all that is not `kept` carries the baseline."""
    model = batch.model

    def inputs_of(
        senders: list[int], receivers: list[int], tokens: slice, change: Tensor, stream: Tensor
    ) -> Tensor:
        edges = kept.edges[:, receivers][senders]
        return circuits.inputs(edges, batch.places.flatten()[tokens], change, stream)

    def ablate_neurons(layer: int, neurons: Tensor) -> Tensor:
        mask = kept.neurons[layer]
        is_kept = mask[batch.places if len(mask) > 1 else torch.zeros_like(batch.places)]
        ablated = baseline.neurons[layer].to(neurons).reshape(neurons.shape)
        return neurons.where(is_kept.to(neurons.device).reshape(neurons.shape), ablated)

    at_neurons = {layer: partial(ablate_neurons, layer) for layer in kept.neurons}
    run = SplitRun(model, baseline, _running_senders(batch, kept), inputs_of)
    return batch.values(run(batch.reader(batch.clean), at_neurons)).cpu()


def _running_senders(batch: GraphBatch, kept: Kept) -> list[bool]:
    model = batch.model
    if not model.shortcuts.are_sound:  # A hook may carry one head's output to any other node.
        return [True] * len(model.graph.senders)
    running = circuits.running_senders(
        model.graph,
        kept.edges,
        baseline_is_run=batch.baseline is corrupted_run,
        has_coupled_heads=any(layer.has_coupled_heads for layer in model.layers),
    )
    return running.tolist()
