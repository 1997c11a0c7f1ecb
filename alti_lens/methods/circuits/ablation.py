"""Run a batch with some of its edges and neurons ablated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from ...equations import circuits
from ...host.interventions.edges import Activations, Recorded
from ...host.interventions.reading import refusal
from ...trace.graph import EdgeMask, Outputs
from .batch import GraphBatch, Values

NeuronMask = Bool[Tensor, "place neuron"]


@dataclass(frozen=True)
class Kept:
    """What is left intact in a run. Layers that `neurons` does not name keep all their neurons."""

    edges: EdgeMask
    neurons: Mapping[int, NeuronMask] = field(default_factory=dict)


class Ablation:
    """Runs a batch's clean prompts, with the batch's baseline in place of all that is not kept."""

    @torch.no_grad()
    def __init__(self, batch: GraphBatch) -> None:
        model, self.batch = batch.model, batch
        clean = model.record(batch.reader(batch.clean))
        model.readings(clean)  # This finds each layer's norm, which `value` needs.
        self.baseline = batch.baseline(batch, clean)
        self._all_edges = model.graph.edges[..., None]
        # Split runs round in their own way, so they are compared only with each other.
        self.whole = self._run(Kept(self._all_edges))
        self.empty = self._run(Kept(torch.zeros_like(self._all_edges)))
        self._require_own_output(clean)

    def _require_own_output(self, clean: Recorded) -> None:
        real = self.batch.values(clean.activation).cpu()
        allowed = 20 * self.batch.model.tolerance(clean) * (1 + real.abs() + self.empty.abs())
        if not ((self.whole - real).abs() <= allowed).all():
            reason = "with every edge kept, it does not give its own output"
            raise refusal(self.batch.request.host, reason)

    def value(self, kept: Kept) -> Values:
        """Return each row's objective when only `kept` is left intact."""
        if not kept.edges.any():
            return self.empty
        if not kept.neurons and (kept.edges == self._all_edges).all():
            return self.whole
        return self._run(kept)

    @torch.no_grad()
    def _run(self, kept: Kept) -> Values:
        return objective_with(self.batch, self.baseline, kept)


def objective_with(batch: GraphBatch, baseline: Activations, kept: Kept) -> Values:
    """Return each row's objective when all that is not `kept` carries the baseline."""

    def inputs_of(receivers: slice, outputs: Outputs, stream: int) -> Tensor:
        edges, ablated_stream = kept.edges[:, receivers], baseline.streams[stream]
        return circuits.inputs(edges, batch.places, outputs, baseline.outputs, ablated_stream)

    def ablate_neurons(layer: int, neurons: Tensor) -> Tensor:
        mask = kept.neurons[layer]
        is_kept = mask[batch.places if len(mask) > 1 else torch.zeros_like(batch.places)]
        ablated = baseline.neurons[layer].to(neurons).reshape(neurons.shape)
        return neurons.where(is_kept.to(neurons.device).reshape(neurons.shape), ablated)

    at_neurons = {layer: partial(ablate_neurons, layer) for layer in kept.neurons}
    activation = batch.model.with_inputs(batch.reader(batch.clean), inputs_of, at_neurons)
    return batch.values(activation).cpu()
