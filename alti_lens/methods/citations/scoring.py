"""Score the sources of each statement of an answer."""

from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations import citations
from ...equations.trials import search
from ...errors import AltiError, check_choice, check_count
from ...request.questions import Goal, Question
from ...request.request import Request, cpu_copy
from ...results import Citations
from ..alti import logit as by_logit
from ..tokens import attribution as attribute
from ..tokens import held_linear as frozen
from . import removal
from .cases import Answered

BEST, DIRECT, DELETE = "removal", "removal-direct", "delete"
METHODS = (BEST, DIRECT, DELETE, *attribute.METHODS)
Trials = int | Literal["all"] | None


def choose(method: str | None, trials: Trials = None) -> str | None:
    """Check the method. None stands for the best that the model allows."""
    method = None if method in (None, "best") else check_choice("method", method, METHODS)
    if trials not in (None, "all"):
        check_count("trials", trials)
    if trials is not None and method not in (None, BEST):
        raise AltiError(f"trials= is for the method {BEST}. Leave it or the method out.")
    return method


def explain(
    request: Request, case: Answered, method: str | None, trials: Trials = None
) -> Citations:
    if method is None:  # A mixer has no softmax to hide a source from.
        method = DELETE if request.host.has_mixers else BEST
    elif method == DELETE:
        trials = "all"
    found = scored(request, case, method, trials)
    rows = case.sentences.groups[case.reasoning :]
    scores = torch.stack([found.by_token[some].sum(0) for some in rows])
    is_asked = [case.question.issuperset(group) for group in case.sources.groups]
    lost = scores.masked_fill(torch.tensor(is_asked, device="cpu"), 0).amax(1)
    if found.without_all is not None:
        # Hiding all also hides what misled the model, so one source alone can cost more.
        together = torch.stack([found.without_all[some].sum() for some in rows])
        lost = torch.maximum(lost, together)
    about = request.about(case.prompt)
    authors = about["_tokens"].authors
    return Citations(
        scores=scores,
        support=lost / torch.tensor([max(1, len(some)) for some in rows], device="cpu"),
        logprob=torch.stack([found.logprob[some].mean().nan_to_num(0) for some in rows]),
        method=method,
        _measured=found.is_measured.expand_as(scores).float().clone(),
        _by_token=found.by_token,
        _sources=tuple(case.sources.texts),
        _names=case.names,
        _statements=tuple(case.sentences.texts[case.reasoning :]),
        _said=tuple(row for some in rows for row in some),
        _asked=case.asked,
        _source_of_token=_source_of_token(case) if case.prompt.sight else (),
        _authors=tuple(authors[group[0]] if group else "" for group in case.sources.groups),
        _target=request.vocabulary.tokens(case.answer),
        **about,
    )


def _source_of_token(case: Answered) -> tuple[int, ...]:
    owners = {k: source for source, group in enumerate(case.sources.groups) for k in group}
    return tuple(owners.get(k, -1) for k in range(len(case.prompt.ids)))


def contrasted(cited: Citations, rival: Citations) -> Citations:
    """Subtract what a rival answer loses."""
    if len(cited.scores) > 1 or len(rival.scores) > 1:
        raise AltiError("With incorrect=, each answer must be one statement. Shorten them.")
    by_token = cited._by_token.clone()
    by_token[list(cited._said)] -= rival.scores / len(cited._said)
    return replace(
        cited,
        scores=cited.scores - rival.scores,
        incorrect=rival.statements[0],
        _by_token=by_token,
        _measured=(cited.measured & rival.measured).float(),
    )


class Scored(NamedTuple):
    by_token: Float[Tensor, "target source"]
    is_measured: Bool[Tensor, " source"]
    logprob: Float[Tensor, " target"]
    without_all: Float[Tensor, " target"] | None  # What is lost with every supporting source.


def scored(request: Request, case: Answered, method: str, trials: Trials = None) -> Scored:
    """Score each source for each token of the answer."""
    distinct = list(dict.fromkeys(map(tuple, case.sources.groups)))  # Copies are one source.
    start, sentences = len(case.prompt.ids), case.sentences.groups
    thoughts = [tuple(start + row for row in rows) for rows in sentences[: case.reasoning]]
    groups = [*distinct, *thoughts]
    group_of_token = torch.full((len(case.row.ids),), len(groups), device="cpu")
    for k, group in enumerate(groups):
        group_of_token[list(group)] = k
    # Nothing is traced to a statement, so the estimate need not read a long answer.
    read = group_of_token[: 1 + max(chain([start - 1], *thoughts))]
    is_measured, without_all = torch.zeros(len(groups), dtype=torch.bool, device="cpu"), None
    if method == DIRECT:
        scores, logprob, _ = removal.estimated(request, case, read, len(groups) + 1, None)
    elif method in (BEST, DELETE):
        runner = (
            removal.Hiding(request, case, read, len(groups) + 1)
            if method == BEST
            else removal.Deleting(request, case, len(groups) + 1)
        )
        scores, logprob = runner.estimates, runner.logprob
        scores[:, :-1], is_measured, without_all = _by_trials(runner, case, groups, trials)
    else:
        by_position = _by_position(request, case, method).float()
        scores = by_position.new_zeros(len(case.answer), len(groups) + 1)
        scores, logprob = (
            scores.index_add_(1, group_of_token, by_position),
            removal.logprobs(request, case),
        )
    if not scores.isfinite().all():
        raise AltiError("The scores hold NaN or infinity. Load the model in float32 or bfloat16.")
    by_token = citations.traced(cpu_copy(scores), sentences, len(distinct), case.reasoning)
    columns = [distinct.index(tuple(group)) for group in case.sources.groups]
    return Scored(by_token[:, columns], is_measured[columns], cpu_copy(logprob), without_all)


def _by_trials(
    runner: removal.Hiding | removal.Deleting,
    case: Answered,
    groups: list[tuple[int, ...]],
    trials: Trials,
) -> tuple[citations.ByGroup, Bool[Tensor, " group"], Float[Tensor, " target"]]:
    without_all: list[Tensor] = []

    def measure(chosen: list[list[int]]) -> Tensor:
        positions = [[k for group in trial for k in groups[group]] for trial in chosen]
        if without_all:
            return runner.lost(positions)
        *each, whole = runner.lost([*positions, case.supporting])
        without_all.append(whole)
        return torch.stack(each)

    required = [k for k, group in enumerate(groups) if case.system.intersection(group)]
    most = len(groups) if trials == "all" else trials
    found = search(runner.estimates[:, :-1], case.sentences.groups, required, measure, most)
    return *found, without_all[0]


def _by_position(request: Request, case: Answered, method: str) -> Float[Tensor, "target src"]:
    """Score the positions by a method of `attribute`, for each token of the answer."""
    scores = torch.zeros(len(case.answer), len(case.row.ids), dtype=torch.float32, device="cpu")
    if method == "attnlrp":
        groups = [rows for rows in case.sentences.groups if rows]
        for rows, part in zip(
            groups, frozen.attnlrp_of_answer(request, case.feed, case.answer, groups), strict=True
        ):
            scores[rows] = part / len(rows)
        return scores
    goals = [Goal(pos, id) for pos, id in enumerate(case.answer, len(case.prompt.ids) - 1)]
    if method in ("alti-logit", "logit"):  # One pass serves every token.
        (whys,) = by_logit.explain(request, [Question(case.row, goals, many=True)])
        return whys.stack("scores" if method == "alti-logit" else "unrouted")
    return torch.stack(
        attribute.score(request, [Question(case.row, [goal]) for goal in goals], method)
    )
