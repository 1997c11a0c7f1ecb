"""ALTI-Logit: one objective, split among the input tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...axes import centre
from ...equations import linear_objectives, logit
from ...equations.chain import Chain
from ...host.edits.metrics import linearised
from ...kernels.buffers import return_freed_memory
from ...request import questions
from ...request.memory import Kept
from ...request.questions import Objective, Question
from ...request.request import Example, Request, cpu_copy, cut, in_order
from ...results import Batch, LogitResult, sums
from ...results.edits import ByHook
from ...text.positions import ModelInputs
from ...trace import LinearObjective, Readout, Step, pick
from ...trace.steps import AttentionStep, EditStep


@dataclass(frozen=True)
class Explained:
    result: Any  # a LogitResult, or a Batch of them
    by_output: Float[Tensor, "layer head"]  # the first goal's direct logit attribution
    layers: list[Float[Tensor, "dest src"]]  # ALTI's matrices, where they were asked for


def explain(request: Request, asked: Sequence[Question]) -> list[Any]:
    """Return a `LogitResult` for each question, or a `Batch` for one with many goals."""
    runs = [[*question.runs, *filter(None, [question.second])] for question in asked]
    if any(len(own) > 1 for own in runs):
        request = replace(request, rows_alone=True)
    found = dict(each(request, [run for own in runs for run in own]))
    whys = (one.result for one in in_order(found))
    return [
        _joined(request, question, list(islice(whys, len(own))))
        for question, own in zip(asked, runs, strict=True)
    ]


def _joined(request: Request, question: Question, whys: list[LogitResult]) -> LogitResult:
    """Join the results of a question's runs."""
    if question.second:
        return sums.added(whys, side_by_side=True, pos=None)
    if question.long_answer is None:
        return whys[0]
    on_prompt = [_without_answer_tokens(why, question.length) for why in whys]
    tokens = request.about(question.source, question.row)["_tokens"]
    return sums.added(on_prompt, _tokens=tokens, **questions.describe(request, question))


def _without_answer_tokens(why: LogitResult, length: int) -> LogitResult:
    """Keep a result's first tokens, and move what the forced answer's tokens add into `bias`."""
    from_answer, read_by_heads = why.scores[length:].sum(), why.direct[..., length:].sum(-1)
    return replace(
        why,
        scores=why.scores[:length],
        by_layer=why.by_layer[:, :length],
        direct=why.direct[..., :length],
        embed=why.scores[length - 1] - why.by_layer[:, length - 1].sum(),
        bias=why.bias + from_answer,
        from_answer=from_answer,
        _constants=read_by_heads if why._constants is None else why._constants + read_by_heads,
    )


def each(
    request: Request, asked: Sequence[Question], with_layers: bool = False
) -> Iterator[tuple[int, Explained]]:
    """Yield each question's index with its parts, in the order in which the batches run."""
    has_lone_logit = any(q.goal.incorrect is None and not q.goal.metric for q in asked)
    request, host = request.for_logits(has_lone_logit), request.host
    kinds: dict[bool, list[int]] = defaultdict(list)
    may_split = request.rows_alone or not request.as_given
    for k, question in enumerate(asked):  # Logits and metrics are read from the head in two ways.
        kinds[may_split and bool(question.goal.metric)].append(k)
    held = host.n_layers * request.routes
    for indices in kinds.values():
        chosen = [asked[k] for k in indices]
        vectors = [len(_positions(request, q)) * host.n_layers * (host.n_heads + 1) for q in chosen]
        kept = Kept(held * with_layers, 0, vectors=vectors, routed=held * (not with_layers))
        for group, model_inputs in request.batches([_needed(request, q) for q in chosen], kept):
            found = _explain(request, model_inputs, [chosen[k] for k in group], with_layers)
            yield from zip((indices[k] for k in group), found, strict=True)


def _needed(request: Request, question: Question) -> Example:
    """Cut a question's row to what has to run.

    A causal stack need not run past the last explained position.
    """
    row = question.row
    if request.host.causal and not (
        request.as_given or row.hidden or request.host.pools(request.place)
    ):
        # Two tokens at least, so that the pattern shows whether the model really is causal.
        row = replace(row, ids=row.ids[: max(1, *(goal.pos for goal in question.objectives)) + 1])
    return replace(question, row=row).example(request)


def _explain(
    request: Request, model_inputs: ModelInputs, asked: list[Question], with_layers: bool
) -> Iterator[Explained]:
    host, place = request.host, request.place
    columns = model_inputs[request.last].columns([_positions(request, q) for q in asked])
    layers, pools = len(host.layers()), host.pools(place)
    top = request.attended - 1
    trail = logit.Trail(columns)
    chain = Chain(request.measure, request.rollout, keeps="matrix" if with_layers else "smaller")

    def consume(step: Step) -> None:
        if step.stack == request.last:
            trail.add(step)
        if isinstance(step, EditStep):
            chain.add_edit(step)
        elif isinstance(step, AttentionStep):
            # Nothing is routed through the top layer.
            routes = request.routes and (
                step.stack != request.last or step.layer < top or with_layers
            )
            chain.add_attention(step, model_inputs[step.stack].ends if routes else None)
            return_freed_memory(step.layer, step.output)

    head = request.capture(model_inputs, consume, columns=columns, place=place)
    assert head is not None
    widths = [padded.ids.shape[1] for padded in model_inputs.values()]
    with torch.no_grad(), torch.autocast(host.device.type, enabled=False):
        objectives = _answered(request, head, asked)
        chances, objective = (
            _chances(request, head, asked, objectives),
            _objective(request, head, objectives),
        )
        if request.invariant and not request.paper and trail.has_free_mean:
            objective = linear_objectives.without_stream_mean(objective, pick(trail.last, columns))
        if pools:
            counts = model_inputs[request.last].mask.sum(1, keepdim=True)
            weights = (torch.arange(columns.shape[1], device="cpu") < counts) / counts
            objective = linear_objectives.spread(objective, pick(trail.last, columns), weights)
            objectives = [
                [replace(line[0], pos=pos) for pos in _positions(request, question)]
                for line, question in zip(objectives, asked, strict=True)
            ]
        parts = logit.decompose(trail, objective, layers, host.n_heads, widths)
        routed = parts.direct.sum(-2).transpose(1, 2)
        if request.routes:
            below = routed[:, : top + 1]
            routed[:, : top + 1], taken = chain.route(below, request.last, sum(widths[:-1]))
            for name, part in taken.items():
                parts.edits[name] += part
                parts.bias.add_(part)

    cap = None if objectives[0][0].metric else head.cap
    for b, question in enumerate(asked):
        source = question.source.shown if question.source else []
        about: Any = request.about(question.source, question.row) | {
            "n_source": len(source),
            "soft_cap": cap,
        }
        real = torch.cat([padded.mask[b] for padded in model_inputs.values()])
        whys = []
        for q, goal in enumerate(objectives[b]):
            by_layer, direct = (
                _widened(u[..., real], len(about["_tokens"]))
                for u in (routed[b, :, q], parts.direct[b, q])
            )
            fields: Any = {
                name: cpu_copy(getattr(parts, name)[b, q])
                for name in ("patched", "mlp", "embed", "bias", "logit")
            }
            if request.invariant:
                fields["_constants"] = cpu_copy(parts.constants[b, q])
            fields["edits"] = ByHook({name: cpu_copy(u[b, q]) for name, u in parts.edits.items()})
            scores, pos = by_layer.sum(0), len(source) + goal.pos
            scores[pos] += fields["embed"]
            fields |= questions.describe(request, question, goal) | about
            fields["probability"] = chances and chances[b][0 if pools else q]
            why = LogitResult(scores=scores, by_layer=by_layer, direct=direct, pos=pos, **fields)
            whys.append(why if request.paper else _with_sink_apart(why, request.host.kind))
        summed = 1 if question.many else len(whys)
        if pools:
            whys = [sums.added(whys, pos=None)]
        elif question.predictions:
            whys = _wholes(question, whys)
        elif summed > 1:
            whys = [sums.added(whys)]
        shown = model_inputs[request.last].real(b)
        matrices = (
            [cut(u[b], shown, shown) for u in chain.layers(request.last)] if with_layers else []
        )
        by_output = cpu_copy((parts.by_output[b, :summed] + parts.patched[b, :summed]).sum(0))
        yield Explained(Batch(whys) if question.many else whys[0], by_output, matrices)


def _with_sink_apart(why: LogitResult, kind: str) -> LogitResult:
    """Move what rests on each stack's first position into `bias`.

    A BOS, a [CLS] or a template's token is the same in every input, so all of its score goes. A
    causal model's first word keeps what the heads read from it directly, and loses what routing
    adds: idle heads rest on that position, so every later one seems to be made of it.
    """
    scores, by_layer = why.scores.clone(), why.by_layer.clone()
    for first in {0, why.n_source}:
        if not why._tokens.authors[first] or first > 0:
            scores[first], by_layer[:, first] = 0, 0
        elif kind == "decoder":
            scores[0], by_layer[:, 0] = why.unrouted[0], why.direct[..., 0].sum(1)
    sink = (why.scores - scores).sum()
    return replace(why, scores=scores, by_layer=by_layer, bias=why.bias + sink, _sink=sink)


def _positions(request: Request, question: Question) -> Sequence[int]:
    if request.host.pools(request.place):
        return range(len(question.row.shown))
    return [goal.pos for goal in question.objectives]


def _wholes(question: Question, whys: list[LogitResult]) -> list[LogitResult]:
    each = iter(whys)
    return [
        sums.added(
            [next(each) for _ in whole.picks],
            answer=whole.label,
            answer_id=None,
            probability=torch.tensor(whole.probability, device="cpu"),
        )
        for whole in question.predictions
    ]


def _chances(
    request: Request, head: Readout, asked: list[Question], objectives: list[Sequence[Objective]]
) -> Any:
    """Give each answer's probability, where the logits are few or are made in any case."""
    if request.place or request.host.task.extracts or request.host.task.embeds:
        return None
    classifies = not request.host.task.has_vocabulary
    if not (classifies or any(question.goal.is_open for question in asked)):
        return None
    logits, problem = head.logits, request.host.setting("problem_type")
    if logits.shape[-1] == 1 or problem == "regression":
        return None
    chances = (
        logits.sigmoid() if problem == "multi_label_classification" else logits.softmax(-1)
    ).cpu()
    return [
        [
            chances[b, q, goal.answer].clone()
            if isinstance(goal.answer, int) and (classifies or question.goal.is_open)
            else None
            for q, goal in enumerate(line)
        ]
        for b, (question, line) in enumerate(zip(asked, objectives, strict=True))
    ]


def _answered(request: Request, head: Readout, asked: list[Question]) -> list[Sequence[Objective]]:
    if not any(question.goal.is_open for question in asked):
        return [question.objectives for question in asked]
    tops = zip(asked, head.logits.argmax(-1).tolist(), strict=True)
    return [[*map(partial(questions.answered, request), q.objectives, line)] for q, line in tops]


def _objective(
    request: Request, head: Readout, objectives: list[Sequence[Objective]]
) -> LinearObjective:
    if any(line[0].metric for line in objectives):
        values, slopes = linearised(head.logits, [list(line) for line in objectives])
        slopes = centre(slopes) if request.centres_gradients else slopes
        return linear_objectives.of_metrics(head, values, slopes)
    terms = [[goal.terms for goal in line] for line in objectives]
    shape = len(terms), max(map(len, terms)), max(len(one) for line in terms for one in line)
    ids, weights = (
        torch.zeros(shape, dtype=torch.long, device="cpu"),
        torch.zeros(shape, dtype=torch.float32, device="cpu"),
    )
    for b, line in enumerate(terms):
        for q, one in enumerate(line):
            ids[b, q, : len(one)] = ids.new_tensor(list(one))
            weights[b, q, : len(one)] = weights.new_tensor(list(one.values()))
    if request.paper:
        return linear_objectives.of_tokens(
            head, ids, weights, request.centres_logits and head.cap is None
        )
    objective = linear_objectives.of_tokens(head, ids, weights, centred=False)
    if not (request.centres_logits and weights.sum(-1).abs().max() > 1e-6):
        return objective
    return linear_objectives.with_value(
        linear_objectives.of_tokens(head, ids, weights, True), objective.value
    )


def _widened(u: Tensor, width: int) -> Tensor:
    """Pad scores with zeros for the tokens that did not need to run."""
    return cpu_copy(
        u if u.shape[-1] == width else torch.nn.functional.pad(u, (0, width - u.shape[-1]))
    )
