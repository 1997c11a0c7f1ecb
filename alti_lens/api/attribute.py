"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..equations.support import support
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..host.adapters.base import Host
from ..kernels.reduction import Measure
from ..methods.baselines import BASELINES, Method
from ..request import metrics, questions
from ..request import readings as trials
from ..request.questions import Goal, Question
from ..request.request import Call, collect, in_order
from ..results import Attribution, Batch, sums
from ..results.grouping import zero_first
from ..text import inputs
from . import alti, logit
from .logit import Answer

# A name, or function(model, ids, answer_id, incorrect_id) that gives a score for each id.
Chosen = str | Callable[[Any, Tensor, int, int | None], Any]


_ROLLOUTS = ("alti", "l2-norm")


def attribute(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: Chosen = "best",
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | Sequence[int] = -1,
    target: inputs.Input | None = None,
    prefix: inputs.Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    paper: bool = False,
    tokenizer: Any = None,
    steps: int = 20,
    seed: int = 0,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score the input tokens, by any method.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
        method: by default "best", which is the one that did best for this kind of model. Or a name
            from docs/evaluation.md, such as alti-logit, erasure or frozen-linear. Or your own
            `function(model, ids, answer_id, incorrect_id)`, which gives a score for each id.
        direction: a vector to read the activation along, in place of an answer.
        metric: "logprob", or a function from the 1-D activation to a scalar tensor. It is held
            linear at the real run.
        at: where that activation is, such as "blocks.8.hook_resid_pre". By default the logits.
            With answers and no metric, this is the logit lens.
        pos: one position, or one for each row.
        target: an answer of several tokens, in place of `answer_tokens`. Gives a `Batch` with a
            result for each of them.
        prefix: what an encoder-decoder has said so far.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
        paper: use the papers' form: raw weights and logits, the sink left in the first
            token, and no BOS unless you ask for one.
        tokenizer: for a model that does not hold its own.
        steps: the points on the path of integrated gradients.
        seed: for the method random.
        str_tokens: a label for each input token, for a model without a tokenizer.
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
    method = method if callable(method) else check_choice("method", method, (*METHODS, "best"))
    measure: Measure = "l2_norm" if method == "l2-norm" else "l1"
    settings: Any = {
        "batch_tokens": batch_tokens,
        "progress": progress,
        "steps": steps,
        "seed": seed,
    }
    call = Call(adapt(model, tokenizer), measure=measure, paper=paper, **settings)
    method = best(call.host) if method == "best" else method
    if method in _ROLLOUTS:
        call = call.for_shares()
    elif method in ("alti-logit", "logit", "alti-logit-support", "value-support"):
        call = call.for_logits()
    require_usable(call, method)
    call.vocabulary.choose(source_language, chat_options)
    rows, single = call.encode(input, prepend_bos, attention_mask, token_type_ids)
    call.require_one_row_under_hooks(len(rows), "Baselines run rows one by one")
    given = questions.answers(answer_tokens, incorrect_tokens, pos)
    given["metric"] = metrics.resolve(call, direction, metric, at, len(rows))
    lines = questions.per_row(rows, single, **given, target=target, prefix=prefix)
    asked = [_ask(call, method, line | {"language": target_language}) for line in lines]

    return collect(explain(call, asked, method), single, str_tokens)


def require_usable(call: Call, method: Chosen) -> None:
    if call.host.kind == "encoder-decoder" and (callable(method) or not METHODS[method].translates):
        usable = ", ".join(label for label, known in METHODS.items() if known.translates)
        raise AltiError(f"For an encoder-decoder, the methods are {usable}. Or use al.alti_plus.")


def explain(call: Call, asked: Sequence[Question], method: Chosen) -> list[Any]:
    """Give an `Attribution` for each question, or a `Batch` for one with many goals."""
    halves = [[question, *filter(None, [question.second])] for question in asked]
    each = [Question(q.row, [goal], q.source) for line in halves for q in line for goal in q.goals]
    if callable(method) or METHODS[method].needs_answer:
        each = trials.with_answers(call, each)
    found = _fields(call, each, method)
    if callable(method) or METHODS[method].needs_answer:
        described = (questions.describe(call, question.goal) for question in each)
        found = [
            one | {k: names[k] for k in ("answer", "incorrect")}
            for one, names in zip(found, described, strict=True)
        ]
    fields = iter(found)
    results: list[Any] = []
    for question, line in zip(asked, halves, strict=True):
        own = []
        for half in line:
            about = call.about(half.source, half.row)
            own += [Attribution(**next(fields), method=name(method), **about) for _ in half.goals]
        if question.second:
            own = [sums.added(own, side_by_side=True)]
        elif question.wholes:
            parts = iter(own)
            own = [
                sums.added([next(parts) for _ in whole.picks], answer=whole.label)
                for whole in question.wholes
            ]
        results.append(Batch(own) if question.many else own[0])
    return results


def _ask(call: Call, method: Chosen, line: dict[str, Any]) -> Question:
    row = line["row"]
    if callable(method) and (line["metric"] or isinstance(line["answer_tokens"], set | frozenset)):
        raise AltiError("Your own method is given one answer's id. Leave out sets and metrics.")
    if callable(method) or METHODS[method].needs_answer or line["target"] is not None or row.reply:
        return questions.ask(call, **line)
    if call.host.pools(call.place) and line["pos"] != -1:
        raise AltiError("This model predicts for the whole text. Leave pos out.")
    return Question(row, [Goal(questions.place(call, row, line["pos"]))])


def best(host: Host) -> str:
    """Name the method that did best for this kind of model (docs/evaluation.md)."""
    if host.kind == "encoder":
        return "frozen-linear"
    has_plain_layers = all(len(layer.attention) == 1 for layer in host.layers())
    is_suited = host.kind == "decoder" and has_plain_layers and not host.has_mixers
    return "value-support" if is_suited else "alti-logit"


def name(method: Chosen) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "your method")


def score(call: Call, asked: Sequence[Question], method: Chosen) -> list[Tensor]:
    """Give a score for each token of each question."""
    return [fields["scores"] for fields in _fields(call, asked, method)]


def _fields(call: Call, asked: Sequence[Question], method: Chosen) -> list[dict[str, Any]]:
    if callable(method):
        each = call.one_by_one(asked, name(method))
        return [{"scores": _theirs(call, question, method)} for question in each]
    tokens = METHODS[method].tokens
    assert tokens is not None
    return [one if isinstance(one, dict) else {"scores": one} for one in tokens(call, asked)]


def _rollout(measure: Measure, call: Call, asked: Sequence[Question]) -> list[Tensor]:
    rows = alti.rolled_out(replace(call, measure=measure), [question.row for question in asked])
    if call.host.pools(call.place):
        return [matrix.mean(0) for matrix in rows]
    shares = [matrix[q.goal.pos].clone() for matrix, q in zip(rows, asked, strict=True)]
    return [*map(zero_first, shares)] if call.has_sink else shares


def _logit(field: str, call: Call, asked: Sequence[Question]) -> list[Tensor]:
    whys = logit.explain(replace(call, routes=field != "unrouted"), asked)
    return [getattr(why, field) for why in whys]


def _support(call: Call, asked: Sequence[Question]) -> list[Tensor]:
    scores = {}
    for k, one in logit.each(call, asked, with_layers=True):
        if (why := one.result).pos is None:
            raise AltiError("This model pools its positions, so use alti-logit.")
        scores[k] = support(why.direct.sum(1), why.mlp, why.embed, one.layers, why.pos)
    return in_order(scores)


def _theirs(call: Call, question: Question, method: Callable[..., Any]) -> Tensor:
    ids = torch.tensor(question.row.shown, device=call.host.device)
    given = method(call.host.model, ids, question.goal.answer, question.goal.incorrect)
    try:
        scores = (
            torch.as_tensor(getattr(given, "scores", given), device="cpu").detach().float().cpu()
        )
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0, dtype=torch.float32, device="cpu")
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(given)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores


METHODS = {
    "alti": Method(partial(_rollout, "l1"), needs_answer=False),
    "alti-logit": Method(partial(_logit, "scores"), translates=True),
    "alti-logit-support": Method(_support),
    "logit": Method(partial(_logit, "unrouted"), translates=True),
    "l2-norm": Method(partial(_rollout, "l2_norm"), needs_answer=False),
    **{label: method for label, method in BASELINES.items() if method.tokens},
}
