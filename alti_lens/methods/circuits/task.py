"""Batch a data set of clean and corrupted prompts, and average its edges' scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.edges import SplitModel
from ...request import memory, pairs
from ...request.memory import MemoryNeeds
from ...request.pairs import Pair
from ...request.request import Request
from ...results.circuit import Circuit, sum_edges_by_head
from ...results.intervals import RunningMean
from ..registry import Method
from .edges import GraphBatch

_OUTPUT_BYTES = 2**28  # The bytes that the senders' outputs of one batch may take.
# The memory that a method needs, if it differs from that of one backward pass.
_MEMORY_NEEDS = {
    "secants": memory.for_secants,
    "activation-patching": memory.for_forward,
    "routes": memory.for_forward,
}


@dataclass(frozen=True)
class TaskBatch:
    """Some pairs of a task, as the runs whose scores add up to theirs."""

    indices: list[int]  # The pairs' indices in the task.
    owners: list[int]  # Each run's pair, counted within the batch.
    runs: GraphBatch

    def by_pair(self, by_run: Float[Tensor, " run *any"]) -> Float[Tensor, " pair *any"]:
        """Sum the values of each pair's runs."""
        if len(by_run) == len(self.indices):
            return by_run
        totals = by_run.new_zeros(len(self.indices), *by_run.shape[1:])
        return totals.index_add_(0, torch.tensor(self.owners, device=by_run.device), by_run)


@dataclass(frozen=True)
class CircuitTask:
    """A data set of pairs, and the model as a graph."""

    request: Request
    model: SplitModel
    pairs: Sequence[Pair]

    @classmethod
    def of(cls, request: Request, all_pairs: Sequence[Pair], needs_twins: bool) -> "CircuitTask":
        """Return the task of these pairs, with the model split into a graph.

        With `needs_twins`, other rows of the data set stand in for the corrupted prompts.
        """
        model = SplitModel(request.host, request.place, request.n_attention_layers)
        if needs_twins:
            all_pairs = pairs.with_other_rows(all_pairs)
        return cls(request, model, all_pairs)

    def batches(
        self, doing: str, needs: MemoryNeeds, patching: object = None
    ) -> Iterator[TaskBatch]:
        """Yield a few pairs at a time, so that memory does not grow with the data set."""
        request = self.request
        n_senders = len(self.model.graph.senders)
        runs = [pair.runs(patching) for pair in self.pairs]
        bytes_per_token = 4 * n_senders * request.host.weight.shape[1]
        default_tokens = min(
            memory.batch_tokens(request.host), max(1, _OUTPUT_BYTES // bytes_per_token)
        )
        request = replace(request, batch_tokens=request.batch_tokens or default_tokens)
        lengths = [
            len(of_pair) * max(len(run.corrupted.ids) for run in of_pair) for of_pair in runs
        ]
        groups = request.group(lengths)
        needs = replace(needs, streams=needs.streams + 2 * n_senders)
        memory.check(request.host, lengths, groups, needs)
        for group in request.track(groups, doing):
            owners = [b for b, k in enumerate(group) for _ in runs[k]]
            batch = GraphBatch(self.request, [run for k in group for run in runs[k]], self.model)
            yield TaskBatch(group, owners, batch)

    def about(self) -> dict[str, Any]:
        """Return the fields that `Circuit` and `CircuitTest` share."""
        tokens = self.request.vocabulary.tokens_of(self.pairs[0].question.row)
        prompt = tokens.text(k for k in range(len(tokens)) if tokens.authors[k])
        return pairs.about(self.request, self.pairs) | {
            "n_rows": len(self.pairs),
            "_prompt": prompt,
        }


def score_edges(task: CircuitTask, method: Method, **arguments: object) -> Circuit:
    """Return the mean scores of the edges. `arguments` go to the method's function."""
    host, graph = task.request.host, task.model.graph
    score = method.function("edges")
    needs = _MEMORY_NEEDS.get(method.name, memory.for_gradients)(host)
    means = defaultdict[str, RunningMean](RunningMean)
    for batch in task.batches("scoring edges", needs, method.options.get("patching")):
        effects = score(batch.runs, **arguments)
        scores = batch.by_pair(effects.scores)
        means["scores"].add(scores)
        means["heads"].add(sum_edges_by_head(graph, scores))
        means["gap"].add(batch.by_pair(effects.gaps))
        if effects.neurons is not None:
            means["neurons"].add(batch.by_pair(effects.neurons))
        if effects.by_position is not None:
            padded = batch.runs.clean[task.request.last]
            rows = [
                run.by_group(effects.by_position[b][:, padded.real(b)])
                for b, run in enumerate(batch.runs.pairs)
            ]
            means["by_position"].add(batch.by_pair(torch.stack(rows)))
    # `Circuit` derives the heads' means from the edges', so only their error is stored.
    fields: dict[str, Any] = {
        name: running.mean for name, running in means.items() if name != "heads"
    }
    for name in means.keys() & {"scores", "heads", "by_position"}:
        fields[f"_{name}_error"] = means[name].error
    return Circuit(
        method=method.name,
        _d_model=host.weight.shape[1],
        _shape=(graph.layers, graph.heads, graph.is_parallel, graph.has_mlps, graph.depth),
        **fields,
        **task.about(),
    )
