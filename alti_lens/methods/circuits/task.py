"""A data set of clean and corrupted prompts, and the mean scores of its edges."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...host.interventions.edges import SplitModel
from ...request import memory, pairs, questions, readings
from ...request.questions import Question
from ...request.request import Request
from ...results.circuit import Circuit, heads_of
from ...results.combining import common_tokens
from ...results.grouping import Grouping
from ...results.intervals import RunningMean
from ...text.positions import Padded, Row
from . import edges as by_edge

_OUTPUTS = 2**28  # The bytes that the senders' outputs of one batch may take.


@dataclass(frozen=True)
class Task:
    """A data set of pairs, and the model as a graph."""

    request: Request
    model: SplitModel
    asked: list[Question]
    twins: list[Row]

    @classmethod
    def of(cls, request: Request, asked: list[Question], twins: list[Row] | None) -> "Task":
        """Split the model, and fill in open answers. Without `twins`, other rows stand in."""
        model = SplitModel(request.host, request.place, request.attended)
        asked = readings.with_answers(request, asked)
        return cls(request, model, asked, pairs.other_rows(asked) if twins is None else twins)

    def batches(self, doing: str) -> Iterator[tuple[list[int], by_edge.Pairs]]:
        """Give a few pairs at a time, so that memory does not grow with the rows."""
        request = self.request
        per_token = 4 * len(self.model.graph.senders) * request.host.weight.shape[1]
        limit = request.batch_tokens or min(
            memory.batch_tokens(request.host), _OUTPUTS // per_token or 1
        )
        groups = replace(request, batch_tokens=limit).group([len(row.ids) for row in self.twins])
        for group in request.track(groups, doing):
            asked = [self.asked[k] for k in group]
            sides = [question.row for question in asked], [self.twins[k] for k in group]
            yield (
                group,
                by_edge.Pairs(
                    request, self.model, asked, *({request.last: Padded.of(rows)} for rows in sides)
                ),
            )

    def about(self, tokens: Any) -> dict[str, Any]:
        """Give the fields that a circuit and its test both have."""
        written, info = self.request.about(self.asked[0].row).values()
        described = questions.describe(self.request, self.asked[0].goal)
        objective = "logit" if described["incorrect"] is None else "logit difference"
        objective = {"logprob": "log-probability", "function": "metric"}.get(
            described["metric"], objective
        )
        return {
            "objective": objective,
            "n_rows": len(self.asked),
            "_prompt": written.text(k for k in range(len(written)) if written.authors[k]),
            "_tokens": tokens,
            "info": replace(info, bos=info.bos and not tokens.names),
        }


def scored(
    task: Task,
    groups: list[Grouping],
    method: str,
    score: Callable[[by_edge.Pairs], by_edge.Effects],
) -> Circuit:
    graph, means = task.model.graph, defaultdict[str, RunningMean](RunningMean)
    for group, batch in task.batches("scoring edges"):
        effects = score(batch)
        means["scores"].add(effects.scores)
        means["heads"].add(heads_of(graph, effects.scores))
        means["gap"].add(effects.gaps)
        if effects.neurons is not None:
            means["neurons"].add(effects.neurons)
        if effects.by_position is not None:
            real = batch.clean[task.request.last].real
            rows = (groups[k].add(effects.by_position[b][:, real(b)]) for b, k in enumerate(group))
            means["by_position"].add(torch.stack(list(rows)))
    found: Any = {name: running.mean for name, running in means.items() if name != "heads"}
    errors: Any = {
        f"_{name}_error": means[name].error
        for name in ("scores", "heads", "by_position")
        if name in means
    }
    return Circuit(
        **found,
        **errors,
        method=method,
        _d_model=task.request.host.weight.shape[1],
        _shape=(graph.layers, graph.heads, graph.is_parallel, graph.has_mlps, graph.depth),
        **task.about(common_tokens([group.tokens for group in groups])),
    )
