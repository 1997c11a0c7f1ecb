"""One batch of a circuit's task: its prompts, the model as a graph, and what ablation means."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations.circuits import Places
from ...host.interventions.edges import Activations, Read, Recorded, SplitModel
from ...request import readings
from ...request.pairs import PairBatch
from ...text.positions import ModelInputs

Values = Float[Tensor, " batch"]
# Returns what a batch's ablated edges carry. It also gets the batch's clean run.
Baseline = Callable[["GraphBatch", Recorded], Activations]


@dataclass(frozen=True)
class GraphBatch(PairBatch):
    """A batch of clean and corrupted rows, with the model that runs them as a graph."""

    model: SplitModel
    baseline: Baseline
    n_places: int = 1  # With 1, edges have no positions.

    def reader(self, model_inputs: ModelInputs) -> Read:
        """Return a function that runs these inputs and returns the objective's activation."""
        return functools.partial(readings.read, self.request, model_inputs, self.asked)

    def values(self, activation: Tensor) -> Values:
        """Return each row's objective at this activation."""
        return readings.values_of(self.request, activation, self.asked)

    @functools.cached_property
    def places(self) -> Places:
        """Each token's place. A forced answer has the last place, and padding does not matter."""
        if self.n_places == 1:
            return torch.zeros_like(self.token_groups)
        return self.token_groups.where(self.token_groups >= 0, self.n_places - 1)


def corrupted_run(batch: GraphBatch, clean: Recorded) -> Activations:
    """The baseline of counterfactual ablation: each node's output on the corrupted prompt."""
    run = batch.model.record(batch.reader(batch.corrupted), lean=not clean.neurons)
    return batch.model.activations(run)


def zeros(batch: GraphBatch, clean: Recorded) -> Activations:
    """The baseline of zero ablation."""
    return batch.model.zeros(clean)
