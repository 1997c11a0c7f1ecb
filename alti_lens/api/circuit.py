"""`al.circuit`: score the edges between a decoder's heads and MLPs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..errors import AltiError, check_choice, check_count
from ..host.adapters import adapt
from ..host.interventions.edges import SplitModel
from ..methods.circuits import edges as by_edge
from ..request import memory, pairs, questions
from ..request import readings as trials
from ..request.questions import Question
from ..request.request import Call
from ..results.circuit import Circuit, heads_of
from ..results.combining import common_tokens
from ..results.grouping import Grouping
from ..results.intervals import RunningMean
from ..text import inputs
from ..text.positions import Padded, Row
from .logit import Answer

METHODS = ("secants", "attribution-patching", "eap-ig", "activation-patching", "routes")
_OUTPUTS = 2**28  # The bytes that the senders' outputs of one batch may take.
_PATCHED = 20  # How many of the secants' edges are really patched, unless some are chosen.


def circuit(
    model: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: str = "secants",
    edges: Sequence[Any] | None = None,
    steps: int = 5,
    spans: Any = None,
    str_tokens: Sequence[Any] | None = None,
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | Sequence[int] = -1,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Any = None,
    tokenizer: Any = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Score each edge from the embedding, a head or an MLP to a later head, MLP or the objective.

    Args:
        model: a decoder.
        clean: one prompt, or several of any lengths.
        corrupted: each with its evidence changed, and as long. Without it, another of the clean
            prompts stands in for each.
        answer_tokens: as in `alti_logit`.
        incorrect_tokens: as in `alti_logit`.
        method: "secants", whose scores sum to the gap; "attribution-patching"; "eap-ig";
            "activation-patching", which takes a pass for each edge; or ALTI's own "routes".
        edges: for "activation-patching", such as "L7H3->L9H9.q". By default the secants' top 20.
        steps: for "eap-ig", the points on its path.
        spans: for `by_position`, as in `compare`.
        str_tokens: a label for each clean token, for a model without a tokenizer.
        direction: as in `alti_logit`.
        metric: as in `alti_logit`, for all rows or for each. It need not be linear.
        at: as in `alti_logit`. The receiver "logits" then stands for that place.
        pos: where the prediction is made, for all rows or for each.
        prepend_bos: for text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids, clean and corrupted alike.
        tokenizer: for a model that does not hold its own.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        A `Circuit`, with the mean over the prompts.

    Raises:
        AltiError: if the prompts do not pair off, or for a model that cannot be split in this way.

    >>> clean = "When Mary and John went to the store, John gave a drink to"
    >>> corrupted = clean.replace(", John", ", Mary")
    >>> graph = al.circuit(al.load("gpt2"), clean, corrupted, " Mary", " John")
    >>> graph.upstream("logits")[0].sender
    'L9H9'
    """
    method = check_choice("method", method, METHODS)
    check_count("steps", steps)
    if edges is not None and method != "activation-patching":
        raise AltiError('edges= is for method="activation-patching". The others score all edges.')
    call = Call(adapt(model, tokenizer), batch_tokens=batch_tokens, progress=progress)
    call.vocabulary.choose(None, chat_options)
    asked, twins = pairs.ask(
        call,
        clean,
        corrupted,
        answer_tokens,
        incorrect_tokens,
        pos=pos,
        direction=direction,
        metric=metric,
        at=at,
        prepend_bos=prepend_bos,
        attention_mask=attention_mask,
    )
    task = Task.of(call, asked, None if corrupted is None else twins)
    groups = pairs.groups(call, [question.row for question in task.asked], spans, str_tokens)
    if method == "activation-patching":
        chosen = (
            _scored(task, groups, "secants", by_edge.secants).top(_PATCHED)
            if edges is None
            else edges
        )
        indices = [*map(task.model.graph.edge, [chosen] if isinstance(chosen, str) else chosen)]
        return _scored(task, groups, method, partial(by_edge.patched, edges=indices))
    scorers: dict[str, Any] = {
        "secants": by_edge.secants,
        "attribution-patching": partial(by_edge.integrated, steps=1),
        "eap-ig": partial(by_edge.integrated, steps=steps),
        "routes": by_edge.routes,
    }
    return _scored(task, groups, method, scorers[method])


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


def _scored(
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
