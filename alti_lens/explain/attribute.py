"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..baselines import BASELINES, Method, trials
from ..calls import questions
from ..calls.call import BATCH_TOKENS, Call, collect, in_order
from ..calls.questions import Goal, Question
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..kernels.reduction import Measure
from ..methods.support import support
from ..results import Attribution, Batch
from ..text import inputs
from . import alti, logit
from .logit import Answer

# A name, or function(model, ids, answer_id, incorrect_id) that gives a score for each id.
Chosen = str | Callable[[Any, Tensor, int, int | None], Any]


def attribute(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: Chosen,
    pos: int | Sequence[int] = -1,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    steps: int = 20,
    seed: int = 0,
    batch_tokens: int = BATCH_TOKENS,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score a decoder's or an encoder's input tokens, by any method.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
        method: a name from docs/evaluation.md, such as alti-logit, erasure or frozen-linear. Or
            your own `function(model, ids, answer_id, incorrect_id)`, which gives a score for each
            id.
        pos: one position, or one for each row.
        prepend_bos: for a decoder's text; by default what the model does. The papers use False.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
        steps: the points on the path of integrated gradients.
        seed: for the method random.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        An `Attribution`, or a `Batch` of them.

    Raises:
        AltiError: for an unknown method, for input that does not fit the model, or a run that
            cannot be split exactly.

    >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
    >>> keys.scores.shape
    torch.Size([6])
    """
    method = method if callable(method) else check_choice("method", method, METHODS)
    measure: Measure = "l2_norm" if method == "l2-norm" else "l1"
    call = Call(adapt(model), measure, False, None, batch_tokens, progress, steps, seed)
    if call.host.kind == "encoder-decoder":
        raise AltiError("al.attribute is for decoders and encoders. Here, use al.alti_plus.")
    call.vocabulary.choose(None, chat_options)
    rows, single = call.encode(input, prepend_bos, attention_mask, token_type_ids)
    if call.as_given and len(rows) > 1:
        raise AltiError("Baselines run rows one by one under your hooks. Give one input a call.")
    tokens = {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens}
    lines = questions.per_row(rows, single, **tokens, pos=pos)
    if callable(method) or METHODS[method].needs_answer:
        asked = [
            questions.ask(call, **line | {"row": replace(line["row"], reply=0)}) for line in lines
        ]
        if any(question.many for question in asked):
            raise AltiError("al.attribute explains one position a row. Give pos= as a number.")
        asked = trials.with_answers(call, asked)
    else:
        asked = [
            Question(x["row"], [Goal(questions.place(call, x["row"], x["pos"]))]) for x in lines
        ]
    pairs = zip(score(call, asked, method), rows, strict=True)
    results = [Attribution(scores=u, method=name(method), **call.about(r.shown)) for u, r in pairs]
    return collect(results, single)


def name(method: Chosen) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "your method")


def score(call: Call, asked: Sequence[Question], method: Chosen) -> list[Tensor]:
    """A score for each token of each question."""
    if callable(method):
        rows = call.track([[k] for k in range(len(asked))], name(method))
        return [_theirs(call, asked[k], method) for (k,) in rows]
    tokens = METHODS[method].tokens
    assert tokens is not None
    return tokens(call, asked)


def _rollout(measure: Measure, call: Call, asked: Sequence[Question]) -> list[Tensor]:
    mixes = alti.explain(replace(call, measure=measure), [q.row for q in asked], every_layer=False)
    return [mix.rollout()[q.goal.pos].clone() for mix, q in zip(mixes, asked, strict=True)]


def _logit(field: str, call: Call, asked: Sequence[Question]) -> list[Tensor]:
    return [getattr(why, field) for why in logit.explain(call, asked)]


def _support(call: Call, asked: Sequence[Question]) -> list[Tensor]:
    scores = {}
    for k, why, layers in logit.each(call, asked, with_layers=True):
        scores[k] = support(why.direct.sum(1), why.mlp, why.embed, torch.stack(layers), why.pos)
    return in_order(scores)


def _theirs(call: Call, question: Question, method: Callable[..., Any]) -> Tensor:
    ids = torch.tensor(question.row.shown, device=call.host.device)
    given = method(call.host.model, ids, question.goal.answer, question.goal.incorrect)
    try:
        scores = torch.as_tensor(getattr(given, "scores", given)).detach().float().cpu()
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0)
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(given)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores


METHODS = {
    "alti": Method(partial(_rollout, "l1"), needs_answer=False),
    "alti-logit": Method(partial(_logit, "scores")),
    "alti-logit-support": Method(_support),
    "logit": Method(partial(_logit, "unrouted")),
    "l2-norm": Method(partial(_rollout, "l2_norm"), needs_answer=False),
    **{label: method for label, method in BASELINES.items() if method.tokens},
}
