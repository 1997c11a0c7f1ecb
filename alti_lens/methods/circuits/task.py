"""A data set of clean and corrupted prompts, and the mean scores of its edges."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.edges import SplitModel
from ...request import memory, pairs
from ...request.memory import Kept
from ...request.pairs import Pair
from ...request.request import Request
from ...results.circuit import Circuit, heads_of
from ...results.intervals import RunningMean
from ..registry import Method
from .edges import GraphBatch

_OUTPUTS = 2**28  # The bytes that the senders' outputs of one batch may take.
# What a method holds in memory, where that is not one backward pass.
_NEEDS = {
    "secants": memory.for_secants,
    "activation-patching": memory.for_forward,
    "routes": memory.for_forward,
}


@dataclass(frozen=True)
class TaskBatch:
    """Some pairs of a task, as the runs whose scores add up to theirs."""

    indices: list[int]  # Of the pairs.
    owners: list[int]  # Each run's pair, counted within the batch.
    runs: GraphBatch

    def by_pair(self, by_run: Float[Tensor, " run *any"]) -> Float[Tensor, " pair *any"]:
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
    def of(cls, request: Request, given: Sequence[Pair], needs_twins: bool) -> "CircuitTask":
        """Split the model. If the rows need twins, other rows stand in for those."""
        model = SplitModel(request.host, request.place, request.attended)
        return cls(request, model, pairs.with_other_rows(given) if needs_twins else given)

    def batches(self, doing: str, needs: Kept, patching: object = None) -> Iterator[TaskBatch]:
        """Yield a few pairs at a time, so that memory does not grow with the rows."""
        request, senders = self.request, len(self.model.graph.senders)
        runs = [pair.runs(patching) for pair in self.pairs]
        per_token = 4 * senders * request.host.weight.shape[1]
        usual = min(memory.batch_tokens(request.host), _OUTPUTS // per_token or 1)
        request = replace(request, batch_tokens=request.batch_tokens or usual)
        lengths = [len(own) * max(len(run.corrupted.ids) for run in own) for own in runs]
        groups = request.group(lengths)
        memory.check(
            request.host, lengths, groups, replace(needs, streams=needs.streams + 2 * senders)
        )
        for group in request.track(groups, doing):
            owners = [b for b, k in enumerate(group) for _ in runs[k]]
            batch = GraphBatch(self.request, [run for k in group for run in runs[k]], self.model)
            yield TaskBatch(group, owners, batch)

    def about(self) -> dict[str, Any]:
        """Return the fields that a circuit and its test both have."""
        written = self.request.vocabulary.tokens_of(self.pairs[0].question.row)
        prompt = written.text(k for k in range(len(written)) if written.authors[k])
        return pairs.about(self.request, self.pairs) | {
            "n_rows": len(self.pairs),
            "_prompt": prompt,
        }


def scored(task: CircuitTask, method: Method, **arguments: Any) -> Circuit:
    """Return the mean scores of the edges. `arguments` go to the method's function."""
    host, graph, score = task.request.host, task.model.graph, method.function("edges")
    needs = _NEEDS.get(method.name, memory.for_gradients)(host)
    means = defaultdict[str, RunningMean](RunningMean)
    for batch in task.batches("scoring edges", needs, method.options.get("patching")):
        effects = score(batch.runs, **arguments)
        scores = batch.by_pair(effects.scores)
        means["scores"].add(scores)
        means["heads"].add(heads_of(graph, scores))
        means["gap"].add(batch.by_pair(effects.gaps))
        if effects.neurons is not None:
            means["neurons"].add(batch.by_pair(effects.neurons))
        if effects.by_position is not None:
            real, runs = batch.runs.clean[task.request.last].real, enumerate(batch.runs.pairs)
            rows = [run.by_group(effects.by_position[b][:, real(b)]) for b, run in runs]
            means["by_position"].add(batch.by_pair(torch.stack(rows)))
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
