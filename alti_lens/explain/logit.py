"""`al.alti_logit`: one logit, split among the input tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..calls import questions
from ..calls.call import BATCH_TOKENS, Call, Example, collect, cut, in_order, own
from ..calls.memory import Kept
from ..calls.questions import Goal, Question
from ..host.adapters import adapt
from ..kernels.reduction import Measure
from ..methods import logit, objectives
from ..results import Batch, LogitResult
from ..text import inputs, targets
from ..text.positions import Feed, ragged
from ..trace import Readout, Step

Answer = str | int | Tensor | Sequence[Any] | None


def alti_logit(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    pos: int | slice | Sequence[Any] | Tensor = -1,
    target: inputs.Input | None = None,
    prefix: inputs.Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    cache: Any = None,
    invariant: bool = False,
    batch_tokens: int = BATCH_TOKENS,
    progress: bool = True,
) -> LogitResult | Batch[Any]:
    """Split a logit, or the difference of two, among the input tokens, the MLPs and the biases.

    For a batch, each of the arguments that say what is explained is one value for all rows, or a
    list with one for each.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
        pos: where the prediction is made. For an encoder, -1 means its class or its one mask. A
            list or slice gives a `Batch` over positions, from one pass.
        target: an answer of several tokens, in place of `answer_tokens`. Gives a `Batch` with a
            result for each of them, from one pass.
        prefix: what an encoder-decoder has said so far.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        measure: `"l1"` is ALTI; `"l2_norm"` is the earlier measure that it corrects.
        prepend_bos: for a decoder's text; by default what the model does. The papers use False.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
        cache: an `ActivationCache` of this input, used in place of a forward pass.
        invariant: use the form that is the same under every weight processing.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        A `LogitResult`, or a `Batch` of them.

    Raises:
        AltiError: for input that does not fit the model, or a run that cannot be split exactly.

    >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
    >>> why.top(1)[0].token
    ' keys'
    """
    call = Call(adapt(model), measure, invariant, cache, batch_tokens, progress)
    call.vocabulary.choose(source_language, chat_options)
    rows, single = call.encode(input, prepend_bos, attention_mask, token_type_ids)
    tokens = {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens}
    lines = questions.per_row(rows, single, **tokens, pos=pos, target=target, prefix=prefix)
    targets.warn_of_padding(call.vocabulary, [line["target"] for line in lines])
    asked = [questions.ask(call, **line, language=target_language) for line in lines]
    return collect(explain(call, asked), single)


def explain(call: Call, asked: Sequence[Question]) -> list[Any]:
    return in_order({k: result for k, result, _ in each(call, asked)})


def each(
    call: Call, asked: Sequence[Question], with_layers: bool = False
) -> Iterator[tuple[int, Any, list[Tensor]]]:
    """Each question's index and result, and if wanted its ALTI layers from the same pass."""
    call.warn_of_processing(single_logit=any(q.goal.incorrect is None for q in asked))
    examples = [_needed(call, question) for question in asked]
    vectors = [len(q.goals) * call.host.n_layers * (call.host.n_heads + 1) for q in asked]
    for group, feed in call.batches(examples, Kept(call.host.n_layers, 0, vectors=vectors)):
        results, layers = _explain(call, feed, [asked[k] for k in group], with_layers)
        for b, k in enumerate(group):
            real = feed[call.last].real(b)
            own_layers = [cut(matrix[b], real, real) for matrix in layers if with_layers]
            yield k, results[b], own_layers


def _needed(call: Call, question: Question) -> Example:
    """A causal stack need not run past the last explained position."""
    row = question.row
    if call.host.causal and not (call.as_given or row.hidden):
        row = replace(row, ids=row.ids[: max(goal.pos for goal in question.goals) + 1])
    return {"encoder": question.source, "decoder": row} if question.source else {call.last: row}


def _explain(
    call: Call, feed: Feed, asked: list[Question], with_top: bool
) -> tuple[list[Any], list[Tensor]]:
    columns = feed[call.last].columns([[goal.pos for goal in q.goals] for q in asked])
    top = len(call.host.find(call.host.wiring.stacks[-1].blocks)) - 1
    steps: list[Step] = []
    matrices: dict[str, list[Tensor]] = {"own": [], "cross": [], "encoder": []}

    def consume(step: Step) -> None:
        if step.stack == call.last:
            steps.append(logit.narrow(step, columns))
        # Nothing is routed through the top layer.
        if step.attention and (step.stack != call.last or step.layer < top or with_top):
            kind = "encoder" if step.stack != call.last else "own"
            matrices["cross" if step.attention.cross else kind].append(call.matrix(step, feed))

    head = call.capture(feed, consume, columns=columns, unbroken=True)
    assert head is not None
    with torch.no_grad(), torch.autocast(call.host.device.type, enabled=False):
        goals = _answered(call, head, asked)
        answers = ragged([[goal.answer or 0 for goal in line] for line in goals])
        incorrect = ragged(
            [[-1 if g.incorrect is None else g.incorrect for g in line] for line in goals]
        )
        centred = call.invariant and head.cap is None
        parts = logit.decompose(steps, objectives.of_logits(head, answers, incorrect, centred))
        routed = logit.by_layer(parts.direct.sum(-2), **matrices)

    results = []
    for b, question in enumerate(asked):
        source = question.source.shown if question.source else []
        about = call.about(source + question.row.shown)
        real = torch.cat([padded.mask[b] for padded in feed.values()])
        whys = []
        for q, goal in enumerate(goals[b]):
            by_layer, direct = (
                _widened(u[b, q][..., real], len(about["_tokens"])) for u in (routed, parts.direct)
            )
            rest: Any = {name: own(u[b, q]) for name, u in vars(parts).items() if name != "direct"}
            scores, pos = by_layer.sum(0), len(source) + goal.pos
            scores[pos] += rest["embed"]
            whys.append(
                LogitResult(
                    scores=scores,
                    by_layer=by_layer,
                    direct=direct,
                    **rest,
                    answer=questions.label(call, goal.answer),
                    answer_id=goal.answer,
                    incorrect=questions.label(call, goal.incorrect),
                    incorrect_id=goal.incorrect,
                    pos=pos,
                    n_source=len(source),
                    soft_cap=head.cap,
                    **about,
                )
            )
        results.append(Batch(whys) if question.many else whys[0])
    return results, matrices["own"]


def _answered(call: Call, head: Readout, asked: list[Question]) -> list[Sequence[Goal]]:
    if all(question.goal.answer is not None for question in asked):
        return [question.goals for question in asked]
    tops = zip(asked, head.logits().argmax(-1).tolist(), strict=True)
    return [[*map(partial(questions.answered, call), q.goals, line)] for q, line in tops]


def _widened(u: Tensor, width: int) -> Tensor:
    """With zeros for the tokens that did not need to run."""
    return own(u if u.shape[-1] == width else torch.nn.functional.pad(u, (0, width - u.shape[-1])))
