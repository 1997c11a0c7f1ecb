"""ALTI-Logit: split one objective, such as a logit difference, among the input tokens.

1. Run the model once. Keep what each layer writes at the explained positions, and what is needed
   for each layer's ALTI matrix.
2. Hold the objective linear at that run, with every norm frozen at its real scale.
3. Split the objective into what each head reads from each position, each MLP's term, the
   embedding's term and the biases (`equations/logit.py`).
4. Route what each layer reads down to the input tokens, through the rollout of the layers below.
5. Sum over the layers. Unless `paper=True`, move the attention sink's part into `bias`.

Ferrando, Gállego, Tsiamas and Costa-jussà (2023), "Explaining How Transformers Use Context to
Build Predictions".
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...axes import centre
from ...equations import linear_objectives, logit
from ...equations.chain import Chain
from ...host.edits.metrics import linearised
from ...kernels.buffers import return_freed_memory
from ...request import questions
from ...request.memory import MemoryNeeds
from ...request.questions import Objective, Question
from ...request.request import Example, Request, cpu_copy, cut, in_order
from ...results import Batch, LogitResult, sums
from ...results.edits import ByHook
from ...text.positions import ModelInputs
from ...trace import LinearObjective, Readout, Step, pick
from ...trace.steps import AttentionStep, EditStep


@dataclass(frozen=True)
class Explained:
    """One question's result, with the by-products that other methods build on."""

    result: Any  # A `LogitResult`, or a `Batch` of them if the question has `many` set.
    # Direct logit attribution of each head's real output. Of a `Batch`, only its first objective's.
    by_output: Float[Tensor, "layer head"]
    layers: list[Float[Tensor, "dest src"]]  # ALTI's matrices. Empty without `with_layers`.


def explain(request: Request, asked: Sequence[Question]) -> list[Any]:
    """Return a `LogitResult` for each question, or a `Batch` for one that has `many` set."""
    runs_by_question = [_runs_of(question) for question in asked]
    if any(len(runs) > 1 for runs in runs_by_question):
        request = replace(request, rows_alone=True)
    all_runs = [run for runs in runs_by_question for run in runs]
    by_index = dict(explain_each(request, all_runs))
    results = (explained.result for explained in in_order(by_index))
    return [
        _join_runs(request, question, list(islice(results, len(runs))))
        for question, runs in zip(asked, runs_by_question, strict=True)
    ]


def _runs_of(question: Question) -> list[Question]:
    """Return a question for each pass of the model that this question needs."""
    runs = list(question.runs)
    if question.second:
        runs.append(question.second)
    return runs


def _join_runs(request: Request, question: Question, results: list[LogitResult]) -> LogitResult:
    """Join the results of a question's runs into one."""
    if question.second:
        return sums.add_results(results, side_by_side=True, pos=None)
    if question.long_answer is None:
        return results[0]
    on_prompt = [result._on_prompt(question.length) for result in results]
    tokens = request.about(question.source, question.row)["_tokens"]
    return sums.add_results(on_prompt, _tokens=tokens, **questions.describe(request, question))


def explain_each(
    request: Request, asked: Sequence[Question], with_layers: bool = False
) -> Iterator[tuple[int, Explained]]:
    """Yield each question's index and explanation, in the order in which the batches run."""
    has_lone_logit = any(
        q.first_objective.incorrect is None and not q.first_objective.metric for q in asked
    )
    request = request.for_logits(has_lone_logit)
    host = request.host

    # Logits and metrics are read from the head in different ways, so they run apart if they may.
    may_split = request.rows_alone or not request.keeps_user_batch
    indices_by_kind: dict[bool, list[int]] = defaultdict(list)
    for k, question in enumerate(asked):
        indices_by_kind[may_split and bool(question.first_objective.metric)].append(k)

    routed_layers = host.n_layers if request.routes else 0
    vectors_per_position = host.n_layers * (host.n_heads + 1)
    for indices in indices_by_kind.values():
        selected = [asked[k] for k in indices]
        vectors = [len(_positions(request, q)) * vectors_per_position for q in selected]
        if with_layers:
            kept = MemoryNeeds(while_running=routed_layers, vectors=vectors)
        else:
            kept = MemoryNeeds(routed=routed_layers, vectors=vectors)
        examples = [_shortest_example(request, question) for question in selected]
        for group, model_inputs in request.batches(examples, kept):
            batch = [selected[k] for k in group]
            explained = _explain_batch(request, model_inputs, batch, with_layers)
            yield from zip((indices[k] for k in group), explained, strict=True)


def _shortest_example(request: Request, question: Question) -> Example:
    """Return the rows to run. A causal stack need not run past the last explained position."""
    row, host = question.row, request.host
    if host.causal and not (request.keeps_user_batch or row.hidden or host.pools(request.place)):
        last_position = max(objective.pos for objective in question.objectives)
        # Two tokens at least, so that the pattern shows whether the model really is causal.
        row = replace(row, ids=row.ids[: max(2, last_position + 1)])
    return replace(question, row=row).example(request)


def _explain_batch(
    request: Request, model_inputs: ModelInputs, batch: list[Question], with_layers: bool
) -> Iterator[Explained]:
    """Yield the explanation of each row of one batch. The steps are the module docstring's."""
    host = request.host
    padded = model_inputs[request.last]
    columns = padded.columns([_positions(request, question) for question in batch])
    widths = [stack.ids.shape[1] for stack in model_inputs.values()]
    pools = host.pools(request.place)

    # 1. Run the model.
    head, trail, chain = _run(request, model_inputs, columns, with_layers)

    with torch.no_grad(), torch.autocast(host.device.type, enabled=False):
        # 2. Hold the objective linear.
        objectives = _objectives_with_answers(request, head, batch)
        probabilities = _probabilities(request, head, batch, objectives)
        linear, centred = _linear_objective(request, head, objectives)
        if request.invariant and not request.paper and trail.has_free_mean:
            linear = linear_objectives.without_stream_mean(linear, pick(trail.last, columns))
        if pools:
            # The head reads the mean over the positions, so each position explains its share.
            counts = padded.mask.sum(1, keepdim=True)
            weights = (torch.arange(columns.shape[1], device="cpu") < counts) / counts
            linear = linear_objectives.spread(linear, pick(trail.last, columns), weights)
            objectives = [
                [replace(of_row[0], pos=pos) for pos in _positions(request, question)]
                for of_row, question in zip(objectives, batch, strict=True)
            ]

        # 3. Split it among the heads' sources, the MLPs, the embedding and the biases.
        parts = logit.decompose(trail, linear, len(host.layers()), host.n_heads, widths)

        # 4. Route what each layer read to the input tokens.
        routed = parts.direct.sum(-2).transpose(1, 2)  # [batch, layer, query, src]
        if request.routes:
            attended = request.n_attention_layers
            routed[:, :attended], to_edits = chain.route(
                routed[:, :attended], request.last, sum(widths[:-1])
            )
            for name, part in to_edits.items():
                parts.edits[name] += part
                parts.bias.add_(part)

    # 5. Sum over the layers, into a result for each objective of each row.
    soft_cap = None if objectives[0][0].metric else head.cap
    for b, question in enumerate(batch):
        n_source = len(question.source.shown) if question.source else 0
        about = request.about(question.source, question.row)
        n_tokens = len(about["_tokens"])
        is_real = torch.cat([stack.mask[b] for stack in model_inputs.values()])
        results = []
        for q, objective in enumerate(objectives[b]):
            by_layer = _pad_to(routed[b, :, q][..., is_real], n_tokens)
            embed = cpu_copy(parts.embed[b, q])
            pos = n_source + objective.pos
            scores = by_layer.sum(0)
            scores[pos] += embed
            probability = None
            if probabilities is not None:
                # A pooled prediction has one probability, which all its positions share.
                probability = probabilities[b][0] if pools else probabilities[b][q]
            constants, centred_logit = None, None
            if centred is not None and objective.incorrect is None and not pools:
                centred_logit = cpu_copy(centred[b, q])
            if request.invariant:
                constants = cpu_copy(parts.constants[b, q])
            result = LogitResult(
                scores=scores,
                by_layer=by_layer,
                direct=_pad_to(parts.direct[b, q][..., is_real], n_tokens),
                patched=cpu_copy(parts.patched[b, q]),
                mlp=cpu_copy(parts.mlp[b, q]),
                embed=embed,
                bias=cpu_copy(parts.bias[b, q]),
                logit=cpu_copy(parts.logit[b, q]),
                _constants=constants,
                edits=ByHook({name: cpu_copy(part[b, q]) for name, part in parts.edits.items()}),
                pos=pos,
                n_source=n_source,
                probability=probability,
                centred_logit=centred_logit,
                soft_cap=soft_cap,
                **questions.describe(request, question, objective),
                **about,
            )
            if not request.paper:
                result = _with_sink_apart(result, host.kind)
            results.append(result)

        matrices = []
        if with_layers:
            real = padded.real(b)
            matrices = [cut(matrix[b], real, real) for matrix in chain.layers(request.last)]
        n_summed = 1 if question.many else len(results)
        by_output = (parts.by_output[b, :n_summed] + parts.patched[b, :n_summed]).sum(0)
        yield Explained(_join_objectives(question, results, pools), cpu_copy(by_output), matrices)


def _run(
    request: Request,
    model_inputs: ModelInputs,
    columns: Int[Tensor, "batch query"],
    with_layers: bool,
) -> tuple[Readout, logit.NarrowedSteps, Chain]:
    """Run the model once. Return its head, the layers' steps at `columns`, and ALTI's matrices."""
    top_layer = request.n_attention_layers - 1
    trail = logit.NarrowedSteps(columns)
    chain = Chain(request.measure, request.rollout, keeps="smaller")
    if with_layers:
        chain.keeps = "matrix"

    def consume(step: Step) -> None:
        if step.stack == request.last:
            trail.add(step)
        if isinstance(step, EditStep):
            chain.add_edit(step)
        elif isinstance(step, AttentionStep):
            # Nothing is routed through the top layer, so its matrix is made only on request.
            is_top = step.stack == request.last and step.layer >= top_layer
            if request.routes and (with_layers or not is_top):
                chain.add_attention(step, model_inputs[step.stack].ends)
            else:
                chain.add_attention(step, lengths=None)
            return_freed_memory(step.layer, step.output.shape[1], step.output.device)

    head = request.capture(model_inputs, consume, columns=columns, place=request.place)
    assert head is not None
    return head, trail, chain


def _with_sink_apart(result: LogitResult, kind: str) -> LogitResult:
    """Move the attention sink's score, at each stack's first position, into `bias`.

    A BOS, a [CLS] or a template's token is the same in every input, so all of its score goes. A
    causal model's first word keeps what the heads read from it directly, and loses what routing
    adds: idle heads attend to that position, so every later position seems to be made of it.
    """
    scores, by_layer = result.scores.clone(), result.by_layer.clone()
    for first in {0, result.n_source}:
        if not result._tokens.authors[first] or first > 0:
            scores[first] = 0
            by_layer[:, first] = 0
        elif kind == "decoder":
            scores[0] = result.unrouted[0]
            by_layer[:, 0] = result.direct[..., 0].sum(1)
    sink = (result.scores - scores).sum()
    return replace(result, scores=scores, by_layer=by_layer, bias=result.bias + sink, _sink=sink)


def _positions(request: Request, question: Question) -> Sequence[int]:
    """Return the positions to explain, which are all of them if the head pools."""
    if request.host.pools(request.place):
        return range(len(question.row.shown))
    return [objective.pos for objective in question.objectives]


def _join_objectives(
    question: Question, results: list[LogitResult], pools: bool
) -> LogitResult | Batch[LogitResult]:
    """Join the results of a question's objectives into what the user asked for."""
    if pools:
        results = [sums.add_results(results, pos=None)]
    elif question.predictions:
        results = _sum_by_prediction(question, results)
    elif len(results) > 1 and not question.many:
        results = [sums.add_results(results)]
    return Batch(results) if question.many else results[0]


def _sum_by_prediction(question: Question, results: list[LogitResult]) -> list[LogitResult]:
    """Add up the logits that make each prediction, such as a span's start and end."""
    remaining = iter(results)
    return [
        sums.add_results(
            [next(remaining) for _ in prediction.picks],
            answer=prediction.label,
            answer_id=None,
            probability=torch.tensor(prediction.probability, device="cpu"),
        )
        for prediction in question.predictions
    ]


def _probabilities(
    request: Request, head: Readout, batch: list[Question], objectives: list[Sequence[Objective]]
) -> list[list[Float[Tensor, ""] | None]] | None:
    """Return the probability of each row's answers, or None where it would cost much extra work.

    It is free for a classifier, which has few logits, and where the logits are computed anyway to
    find the top prediction. For a lone answer, it costs the logits of one position.
    """
    task = request.host.task
    if request.place or task.extracts or task.embeds:
        return None
    classifies = not task.has_vocabulary
    if not (classifies or any(map(_wants_probability, batch))):
        return None
    logits, problem = head.logits, request.host.setting("problem_type")
    if logits.shape[-1] == 1 or problem == "regression":
        return None
    if problem == "multi_label_classification":
        probabilities = logits.sigmoid().cpu()
    else:
        probabilities = logits.softmax(-1).cpu()

    by_row = []
    for b, question in enumerate(batch):
        of_row: list[Tensor | None] = []
        for q, objective in enumerate(objectives[b]):
            if isinstance(objective.answer, int) and (classifies or _wants_probability(question)):
                of_row.append(probabilities[b, q, objective.answer].clone())
            else:
                of_row.append(None)
        by_row.append(of_row)
    return by_row


def _wants_probability(question: Question) -> bool:
    """Tell whether a question is about the top prediction, or about one lone logit."""
    first, *others = question.objectives
    return first.is_open or not (others or first.metric or first.incorrect is not None)


def _objectives_with_answers(
    request: Request, head: Readout, batch: list[Question]
) -> list[Sequence[Objective]]:
    """Return each row's objectives, with the top prediction in place of a missing answer."""
    if not any(question.first_objective.is_open for question in batch):
        return [question.objectives for question in batch]
    fill_in = partial(questions.answered, request)
    return [
        list(map(fill_in, question.objectives, top_ids))
        for question, top_ids in zip(batch, head.logits.argmax(-1).tolist(), strict=True)
    ]


def _linear_objective(
    request: Request, head: Readout, objectives: list[Sequence[Objective]]
) -> tuple[LinearObjective, Float[Tensor, "batch query"] | None]:
    """Return the objectives as linear functions of what the head reads, at the real run.

    If their value is the model's own logit, also return that value minus the mean logit.
    """
    if any(of_row[0].metric for of_row in objectives):
        values, gradients = linearised(head.logits, [list(of_row) for of_row in objectives])
        if request.centres_gradients:
            gradients = centre(gradients)
        return linear_objectives.of_metrics(head, values, gradients), None

    ids, weights = _logit_weights(objectives)
    if request.paper:
        centred = request.centres_logits and head.cap is None
        return linear_objectives.of_tokens(head, ids, weights, centred), None
    uncentred = linear_objectives.of_tokens(head, ids, weights, centred=False)
    # The weights of a logit difference sum to zero, so the mean logit cancels without centring.
    if not (request.centres_logits and weights.sum(-1).abs().max() > 1e-6):
        return uncentred, None
    from_mean = linear_objectives.of_tokens(head, ids, weights, centred=True)
    return linear_objectives.with_value(from_mean, uncentred.value), from_mean.value


def _logit_weights(
    objectives: list[Sequence[Objective]],
) -> tuple[Int[Tensor, "batch query term"], Float[Tensor, "batch query term"]]:
    """Return the ids and weights of the logits that each objective sums, padded with zeros."""
    terms_by_row = [[objective.terms for objective in of_row] for of_row in objectives]
    n_queries = max(map(len, terms_by_row))
    n_terms = max(len(terms) for of_row in terms_by_row for terms in of_row)
    shape = len(terms_by_row), n_queries, n_terms
    ids = torch.zeros(shape, dtype=torch.long, device="cpu")
    weights = torch.zeros(shape, dtype=torch.float32, device="cpu")
    for b, of_row in enumerate(terms_by_row):
        for q, terms in enumerate(of_row):
            ids[b, q, : len(terms)] = ids.new_tensor(list(terms))
            weights[b, q, : len(terms)] = weights.new_tensor(list(terms.values()))
    return ids, weights


def _pad_to(scores: Float[Tensor, "*any ran"], width: int) -> Float[Tensor, "*any src"]:
    """Return scores on the CPU, with zeros for the tokens that did not need to run."""
    if scores.shape[-1] != width:
        scores = torch.nn.functional.pad(scores, (0, width - scores.shape[-1]))
    return cpu_copy(scores)
