"""Run any method that scores tokens, and do the work that all such methods share.

1. Look the method up, and check that it is defined for the model.
2. Split each question into runs of the model. An answer of several tokens may need more than one.
3. Call the method's function, which returns the `Terms` of each run.
4. Add up the runs' terms, turn them into scores, and put those in an `Attribution`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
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
# The model's type is `Any` so that the function may be annotated with the user's own class.
OwnMethod = Callable[[Any, Tensor, int, int | None], object]
Chosen = str | Method | OwnMethod


class TokenScores(NamedTuple):
    """The fields of an `Attribution` that a method computes."""

    scores: Float[Tensor, " src"]
    logit: Float[Tensor, ""] | None
    edits: ByHook
    from_answer: Float[Tensor, ""] | None


def name(method: Chosen) -> str:
    """Return a method's name, however the method was given."""
    if isinstance(method, Method):
        return method.name
    if isinstance(method, str):
        return method
    return getattr(method, "__name__", "your method")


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
    """Return an `Attribution` for each question, or a `Batch` for one that has `many` set."""
    registered = entry(request, method)
    request = request.in_form(registered.form)
    singles = [part for question in asked for part in _split_by_objective(question)]
    if registered.needs_answer:
        singles = readings.with_answers(request, singles)
    results: list[Attribution] = []
    for question, scored in zip(singles, _scored(request, singles, method), strict=True):
        fields = scored._asdict() | request.about(question.source, question.row)
        if scored.logit is not None:
            fields["bias"] = scored.logit - scored.scores.sum()
        if registered.needs_answer:
            described = questions.describe(request, question)
            fields |= {key: described[key] for key in ("answer", "incorrect", "at", "metric")}
        n_source = len(question.source.shown) if question.source else 0
        fields["_pos"] = n_source + question.first_objective.pos
        results.append(Attribution(method=registered.name, **fields))
    parts = iter(results)
    return [_join_objectives(question, parts) for question in asked]


def score(request: Request, asked: Sequence[Question], method: Chosen) -> list[Tensor]:
    """Return a score for each token of each question, which has one objective and its answer."""
    return [scored.scores for scored in _scored(request, asked, method)]


def without_constant_tokens(
    request: Request, question: Question, scores: Float[Tensor, " src"]
) -> Float[Tensor, " src"]:
    """Zero the score of a first token that the user did not write, since every input has it."""
    if request.paper:
        return scores
    scores = scores.clone()
    first_row = question.source or question.row
    if not request.vocabulary.tokens_of(first_row).authors[0]:
        scores[0] = 0
    if question.source:
        scores[len(question.source.shown)] = 0  # The decoder's start token.
    return scores


def _split_by_objective(question: Question) -> list[Question]:
    """Split a question into one question for each objective, in both texts of a similarity."""
    halves = [question]
    if question.second:
        halves.append(question.second)
    return [
        Question(half.row, [objective], half.source, long_answer=half.long_answer)
        for half in halves
        for objective in half.objectives
    ]


def _join_objectives(
    question: Question, parts: Iterator[Attribution]
) -> Attribution | Batch[Attribution]:
    """Take the results of `_split_by_objective(question)` from `parts`, and join them."""
    if question.second:
        return sums.add_results(list(islice(parts, 2)), side_by_side=True)
    if question.predictions:
        results = [
            sums.add_results(list(islice(parts, len(prediction.picks))), answer=prediction.label)
            for prediction in question.predictions
        ]
    else:
        results = list(islice(parts, len(question.objectives)))
    return Batch(results) if question.many else results[0]


def _scored(request: Request, asked: Sequence[Question], method: Chosen) -> Iterator[TokenScores]:
    """Yield the scores of each question."""
    registered = entry(request, method)
    if callable(method):
        for question in request.one_by_one(asked, registered.name):
            yield TokenScores(_own_scores(request, question, method), None, ByHook(), None)
        return
    request = request.in_form(registered.form)
    summands = [_summands(question, registered) for question in asked]
    runs = [run for summand in chain.from_iterable(summands) for run in summand]
    terms = iter(registered.function("tokens")(request, runs))
    for question, of_question in zip(asked, summands, strict=True):
        scored = _join_runs(
            question, [list(islice(terms, len(summand))) for summand in of_question]
        )
        if registered.form != "shares":  # ALTI's shares have their own term for the sink.
            scored = scored._replace(
                scores=without_constant_tokens(request, question, scored.scores)
            )
        yield scored


def _summands(question: Question, method: Method) -> list[list[Question]]:
    """Split a question into objectives whose scores add, and each into runs whose terms add."""
    if question.long_answer is None or not method.needs_answer:
        return [[question]]
    if question.long_answer.incorrect is not None:
        return [list(question.runs)]
    (run,) = question.runs  # A lone answer is the sum over its tokens, as with `target=`.
    return [[replace(run, objectives=[objective])] for objective in run.objectives]


def _join_runs(question: Question, summands: list[list[Terms]]) -> TokenScores:
    """Add up the terms of a question's runs, which are nested as `_summands` returns them."""
    size = question.length
    runs = list(chain.from_iterable(summands))
    scores = _total(
        summand[0].to_scores(_total(terms.values[:size] for terms in summand))
        for summand in summands
    )
    from_answer = None
    if question.long_answer:
        from_answer = _total(terms.to_scores(terms.values[size:]).sum() for terms in runs)
    values = [terms.objective for terms in runs if terms.objective is not None]
    by_hook = edits.combined([ByHook(terms.edits) for terms in runs], _total)
    logit = None
    if values:
        logit = _total(values)
    return TokenScores(scores, logit, by_hook, from_answer)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(parts)).sum(0)


def _own_scores(request: Request, question: Question, method: OwnMethod) -> Tensor:
    """Call the user's own method on one question, and check what it returns."""
    objective = question.first_objective
    if question.long_answer or objective.metric or not isinstance(objective.answer, int):
        raise AltiError(
            "Your own method is given one answer's id. Leave out sets, metrics and answers of "
            "several tokens."
        )
    assert not isinstance(objective.incorrect, frozenset)
    ids = torch.tensor(question.row.shown, device=request.host.device)
    returned = method(request.host.model, ids, objective.answer, objective.incorrect)
    try:
        scores = (
            torch.as_tensor(getattr(returned, "scores", returned), device="cpu").detach().float()
        )
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0, dtype=torch.float32, device="cpu")
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(returned)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores
