"""A data set of clean and corrupted prompts, and the mean scores of its edges."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...host.interventions.edges import SplitModel
from ...request import memory, pairs, questions
from ...request import readings as trials
from ...request.questions import Question
from ...request.request import Call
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

    call: Call
    model: SplitModel
    asked: list[Question]
    twins: list[Row]

    @classmethod
    def of(cls, call: Call, asked: list[Question], twins: list[Row] | None) -> "Task":
        """Split the model, and fill in open answers. Without `twins`, other rows stand in."""
        model = SplitModel(call.host, call.place, call.attended)
        asked = trials.with_answers(call, asked)
        return cls(call, model, asked, pairs.other_rows(asked) if twins is None else twins)

    def batches(self, doing: str) -> Iterator[tuple[list[int], by_edge.Pairs]]:
        """Give a few pairs at a time, so that memory does not grow with the rows."""
        call = self.call
        per_token = 4 * len(self.model.graph.senders) * call.host.weight.shape[1]
        limit = call.batch_tokens or min(memory.batch_tokens(call.host), _OUTPUTS // per_token or 1)
        groups = replace(call, batch_tokens=limit).group([len(row.ids) for row in self.twins])
        for group in call.track(groups, doing):
            asked = [self.asked[k] for k in group]
            sides = [question.row for question in asked], [self.twins[k] for k in group]
            yield (
                group,
                by_edge.Pairs(
                    call, self.model, asked, *({call.last: Padded.of(rows)} for rows in sides)
                ),
            )

    def about(self, tokens: Any) -> dict[str, Any]:
        """Give the fields that a circuit and its test both have."""
        written, info = self.call.about(self.asked[0].row).values()
        described = questions.describe(self.call, self.asked[0].goal)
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
            real = batch.clean[task.call.last].real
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
        _d_model=task.call.host.weight.shape[1],
        _shape=(graph.layers, graph.heads, graph.is_parallel, graph.has_mlps, graph.depth),
        **task.about(common_tokens([group.tokens for group in groups])),
    )
