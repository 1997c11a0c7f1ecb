"""Run any method that scores tokens, and do the book-keeping that all of them share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...request import questions, readings
from ...request.questions import Question
from ...request.request import Request
from ...results import Attribution, Batch, edits, sums
from ...results.edits import ByHook
from .. import choice, registry
from ..registry import Method
from .terms import Terms

# The user's own method: function(model, ids, answer_id, incorrect_id), with a score for each id.
OwnMethod = Callable[[Any, Tensor, int, int | None], Any]
Chosen = str | Method | OwnMethod


class TokenScores(NamedTuple):
    scores: Float[Tensor, " src"]
    logit: Float[Tensor, ""] | None
    edits: ByHook
    from_answer: Float[Tensor, ""] | None


def name(method: Chosen) -> str:
    if isinstance(method, Method):
        return method.name
    return method if isinstance(method, str) else getattr(method, "__name__", "your method")


def entry(request: Request, method: Chosen) -> Method:
    """Return a method's entry in the registry, and refuse one that does not take the model."""
    if method == "best":
        method = choice.best_for_tokens(request.host)
    if callable(method):
        method = Method(name(method), "the user's own function")
    elif not isinstance(method, Method):
        method = registry.find(method, "tokens")
    choice.require_usable(request.host, method, "tokens")
    return method


def explain(
    request: Request, asked: Sequence[Question], method: Chosen
) -> list[Attribution | Batch[Attribution]]:
    """Return an `Attribution` for each question, or a `Batch` for one with many goals."""
    known = entry(request, method)
    request = request.in_form(known.form)
    each = [part for question in asked for part in _with_one_goal(question)]
    if known.needs_answer:
        each = readings.with_answers(request, each)
    results: list[Attribution] = []
    for question, found in zip(each, _scored(request, each, method), strict=True):
        fields = found._asdict() | request.about(question.source, question.row)
        if found.logit is not None:
            fields["bias"] = found.logit - found.scores.sum()
        if known.needs_answer:
            described = questions.describe(request, question)
            fields |= {key: described[key] for key in ("answer", "incorrect", "at", "metric")}
        results.append(Attribution(method=known.name, **fields))
    parts = iter(results)
    return [_assembled(question, parts) for question in asked]


def score(request: Request, asked: Sequence[Question], method: Chosen) -> list[Tensor]:
    """Return a score for each token of each question, which has one goal and its answer."""
    return [found.scores for found in _scored(request, asked, method)]


def without_constant_tokens(
    request: Request, question: Question, scores: Float[Tensor, " src"]
) -> Float[Tensor, " src"]:
    """Give 0 to a first token that the user did not write, which is the same in every input."""
    if request.paper:
        return scores
    scores, first_row = scores.clone(), question.source or question.row
    if not request.vocabulary.tokens_of(first_row).authors[0]:
        scores[0] = 0
    if question.source:
        scores[len(question.source.shown)] = 0  # The decoder's start token.
    return scores


def _with_one_goal(question: Question) -> list[Question]:
    halves = [question, *filter(None, [question.second])]
    return [
        Question(half.row, [goal], half.source, long_answer=half.long_answer)
        for half in halves
        for goal in half.objectives
    ]


def _assembled(
    question: Question, parts: Iterator[Attribution]
) -> Attribution | Batch[Attribution]:
    """Join the next results, which are those of `_with_one_goal(question)`."""
    if question.second:
        return sums.added(list(islice(parts, 2)), side_by_side=True)
    results = [
        sums.added(list(islice(parts, len(whole.picks))), answer=whole.label)
        for whole in question.predictions
    ]
    results = results or list(islice(parts, len(question.objectives)))
    return Batch(results) if question.many else results[0]


def _scored(request: Request, asked: Sequence[Question], method: Chosen) -> Iterator[TokenScores]:
    known = entry(request, method)
    if callable(method):
        for question in request.one_by_one(asked, known.name):
            yield TokenScores(_own_scores(request, question, method), None, ByHook(), None)
        return
    request = request.in_form(known.form)
    summands = [_summands(question, known) for question in asked]
    runs = [run for question in summands for summand in question for run in summand]
    terms = iter(known.function("tokens")(request, runs))
    for question, own in zip(asked, summands, strict=True):
        found = _joined(question, [list(islice(terms, len(summand))) for summand in own])
        if known.form != "shares":  # ALTI's shares have their own term for the sink.
            found = found._replace(scores=without_constant_tokens(request, question, found.scores))
        yield found


def _summands(question: Question, method: Method) -> list[list[Question]]:
    """Split a question into objectives whose scores add, and each into runs whose terms add."""
    if question.long_answer is None or not method.needs_answer:
        return [[question]]
    if question.long_answer.incorrect is not None:
        return [list(question.runs)]
    (run,) = question.runs  # A lone answer is the sum over its tokens, as with `target=`.
    return [[replace(run, objectives=[goal])] for goal in run.objectives]


def _joined(question: Question, summands: list[list[Terms]]) -> TokenScores:
    size, runs = question.length, [terms for summand in summands for terms in summand]
    scores = _total(
        summand[0].to_scores(_total(terms.values[:size] for terms in summand))
        for summand in summands
    )
    from_answer = None
    if question.long_answer:
        from_answer = _total(terms.to_scores(terms.values[size:]).sum() for terms in runs)
    values = [terms.objective for terms in runs if terms.objective is not None]
    by_hook = edits.combined([ByHook(terms.edits) for terms in runs], _total)
    return TokenScores(scores, _total(values) if values else None, by_hook, from_answer)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(parts)).sum(0)


def _own_scores(request: Request, question: Question, method: OwnMethod) -> Tensor:
    goal = question.goal
    if question.long_answer or goal.metric or not isinstance(goal.answer, int):
        raise AltiError(
            "Your own method is given one answer's id. Leave out sets, metrics and answers of "
            "several tokens."
        )
    assert not isinstance(goal.incorrect, frozenset)
    ids = torch.tensor(question.row.shown, device=request.host.device)
    given = method(request.host.model, ids, goal.answer, goal.incorrect)
    try:
        scores = torch.as_tensor(getattr(given, "scores", given), device="cpu").detach().float()
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0, dtype=torch.float32, device="cpu")
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(given)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores
