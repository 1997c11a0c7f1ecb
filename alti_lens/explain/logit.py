"""`al.alti_logit`: one logit, split among the input tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..calls import questions
from ..calls.call import BATCH_TOKENS, Call, Example, collect, own, real
from ..calls.memory import Kept
from ..calls.questions import Question
from ..host.adapters.base import Feed
from ..host.capture import readout
from ..host.capture.run import capture
from ..kernels.reduction import Measure
from ..methods import logit
from ..methods.contributions import contributions
from ..results import Batch, LogitResult
from ..text import inputs
from ..trace import Step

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
    target_language: str | None = None,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    cache: Any = None,
    invariant: bool = False,
    batch_tokens: int = BATCH_TOKENS,
    progress: bool = True,
) -> LogitResult | Batch[Any]:
    """Split a logit, or the difference of two, among the input tokens, the MLPs and the biases.

    For a batch, each of the arguments below is one value for all rows or a list with one for
    each. The others are those of `alti`.

    Args:
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
        pos: where the prediction is made. For an encoder, -1 means its class or its one mask.
            A list or slice gives a `Batch` over positions, from one pass.
        target: an answer of several tokens, in place of `answer_tokens`. Gives a `Batch` with a
            result for each of them, from one pass.
        prefix: what an encoder-decoder has said so far.
        target_language: the language tag, for a model that translates into many.
    """
    call = Call(model, measure, invariant, cache, batch_tokens, progress)
    readout.wiring(call.host)
    rows, single = inputs.encode(
        call.vocabulary, input, prepend_bos, attention_mask, token_type_ids
    )
    arguments = {
        "answer_tokens": answer_tokens,
        "incorrect_tokens": incorrect_tokens,
        "pos": pos,
        "target": target,
        "prefix": prefix,
    }
    columns = [questions.per_row(*item, len(rows), single) for item in arguments.items()]
    asked = [
        questions.ask(call, target_language, *line) for line in zip(rows, *columns, strict=True)
    ]
    call.warn_of_processing(single_logit=any(q.incorrect is None for q in asked))

    results: dict[int, Any] = {}
    kept = Kept(call.host.n_layers, 0)
    for group, feed in call.batches([_needed(call, question) for question in asked], kept):
        found = _explain(call, feed, [asked[k] for k in group], measure, invariant)
        results |= dict(zip(group, found, strict=True))
    return collect(results, single)


def _needed(call: Call, question: Question) -> Example:
    """A causal stack need not run past the last explained position."""
    row = question.example[call.last]
    if call.as_given or not call.host.causal or row.hidden:
        return question.example
    return question.example | {call.last: replace(row, ids=row.ids[: max(question.positions) + 1])}


def _explain(
    call: Call, feed: Feed, asked: list[Question], measure: Measure, invariant: bool
) -> list[LogitResult | Batch[LogitResult]]:
    host = call.host
    queries = max(len(question.positions) for question in asked)

    def table(lines: Sequence[list[int]]) -> Tensor:
        return torch.tensor([line + line[-1:] * (queries - len(line)) for line in lines])

    places = [mask.nonzero()[:, 0].tolist() for mask in feed[call.last].mask]
    positions = table([[at[p] for p in q.positions] for at, q in zip(places, asked, strict=True)])
    top = len(host.find(host.wiring.stacks[-1].blocks)) - 1
    steps: list[Step] = []
    matrices: dict[str, list[Tensor]] = {"own": [], "cross": [], "encoder": []}

    def consume(step: Step) -> None:
        if step.stack == call.last:
            steps.append(logit.narrow(step, positions))
        # Nothing is routed through the top layer.
        if step.attention and (step.stack != call.last or step.layer < top):
            kind = "encoder" if step.stack != call.last else "own"
            kind = "cross" if step.attention.cross else kind
            matrices[kind].append(contributions(step, feed[step.stack].ends, measure))

    head = capture(
        host,
        feed,
        consume,
        cache=call.cache,
        invariant=invariant,
        positions=positions,
        unbroken=True,
    )
    assert head is not None

    with torch.no_grad(), torch.autocast(host.device.type, enabled=False):
        answers = [question.answers for question in asked]
        if None in answers:
            predicted = head.logits().argmax(-1).tolist()
            answers = [given or top for given, top in zip(answers, predicted, strict=True)]
        answer = table([line or [] for line in answers])
        # -1 stands for no incorrect answer.
        incorrect = table([question.incorrect or [-1] for question in asked])
        for line, question in zip(answer.tolist(), asked, strict=True):
            if question.incorrect:
                questions.check_different(call, line[: len(question.incorrect)], question.incorrect)
        parts = logit.decompose(steps, head, answer, incorrect, invariant and head.cap is None)
        routed = logit.by_layer(parts.direct.sum(-2), **matrices)

    shown = torch.cat([padded.mask for padded in feed.values()], 1)
    results: list[LogitResult | Batch[LogitResult]] = []
    for b, question in enumerate(asked):
        sequences = [row.shown for row in question.example.values()]
        tokens = call.vocabulary.tokens([id for ids in sequences for id in ids])
        n_source, columns = len(tokens) - len(sequences[-1]), real(shown[b])
        found = []
        for q, pos in enumerate(question.positions):
            by_layer = _widened(routed[b, q][..., columns], len(tokens))
            embed, scores = own(parts.embed[b, q]), by_layer.sum(0)
            scores[n_source + pos] += embed
            answer_id, incorrect_id = int(answer[b, q]), int(incorrect[b, q])
            found.append(
                LogitResult(
                    scores=scores,
                    by_layer=by_layer,
                    direct=_widened(parts.direct[b, q][..., columns], len(tokens)),
                    mlp=own(parts.mlp[b, q]),
                    patched=own(parts.patched[b, q]),
                    embed=embed,
                    bias=own(parts.bias[b, q]),
                    logit=own(parts.logit[b, q]),
                    answer=questions.label(call, answer_id),
                    answer_id=answer_id,
                    incorrect=questions.label(call, incorrect_id) if question.incorrect else None,
                    incorrect_id=incorrect_id if question.incorrect else None,
                    pos=n_source + pos,
                    n_source=n_source,
                    soft_cap=head.cap,
                    _tokens=tokens,
                    info=call.info(tokens.ids),
                )
            )
        results.append(Batch(found) if question.many else found[0])
    return results


def _widened(u: Tensor, width: int) -> Tensor:
    """With zeros for the tokens that did not need to run."""
    return own(u if u.shape[-1] == width else torch.nn.functional.pad(u, (0, width - u.shape[-1])))
