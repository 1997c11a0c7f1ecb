"""Score the sources of each statement of an answer, by any citation method.

1. Group the tokens by source (`groups.py`), and let the method score each group for each token of
   the answer (`removal.py` or `by_tokens.py`).
2. Pass what a statement takes from the model's reasoning on to the reasoning's own sources.
3. Sum over each statement's tokens, and compute its support and its need for earlier steps.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations import citations
from ...errors import AltiError, check_count, option
from ...request import memory
from ...request.request import Request, cpu_copy
from ...results import Citations
from .. import choice, registry
from ..registry import Method
from .by_tokens import by_any_method
from .cases import CitationCase
from .groups import Groups
from .removal import Trials

_NEGLIGIBLE = 0.01  # in nats


def choose(name: str | None, trials: Trials = None) -> Method | None:
    """Return the named method with its trials, or None for the best that the model allows."""
    if trials not in (None, "all"):
        check_count("trials", trials)
    if name in (None, "best"):
        if trials is None:
            return None
        name = "removal"  # No other method takes trials.
    return registry.find(name, "sources").with_options(trials=trials)


def explain(request: Request, case: CitationCase, method: Method | str | None) -> Citations:
    """Return the citations of one answer. Without a method, use the best that the model allows."""
    if method is None:  # A mixer has no softmax to hide a source from.
        method = "delete" if request.host.has_mixers else "removal"
    result = score_sources(request, case, method)
    statements = case.sentences.groups[case.reasoning :]
    scores = torch.stack([result.by_token[statement].sum(0) for statement in statements])
    between = None
    if result.by_step is not None:
        between = torch.stack([result.by_step[step].sum(0) for step in case.sentences.groups])
    # A score that holds a share from the reasoning is no longer what its deletion cost.
    passed_on = torch.stack([result.passed_on[statement].sum(0) for statement in statements])
    is_measured = result.is_measured & (passed_on.abs() < _NEGLIGIBLE)

    without_all = None
    if result.without_all is not None and case.question is not None:
        without_all = torch.stack([result.without_all[statement].sum() for statement in statements])

    about = request.about(case.prompt)
    authors = about["_tokens"].authors
    return Citations(
        scores=scores,
        between=between,
        without_all=without_all,
        _support=_support(case, scores, without_all),
        logprob=torch.stack(
            [result.logprob[statement].mean().nan_to_num(0) for statement in statements]
        ),
        method=method if isinstance(method, str) else method.name,
        _measured=is_measured.float(),
        _by_token=result.by_token,
        _sources=tuple(case.sources.texts),
        _names=case.names,
        _statements=tuple(case.sentences.texts[case.reasoning :]),
        _reasoning=tuple(case.sentences.texts[: case.reasoning]),
        _said=tuple(pos for statement in statements for pos in statement),
        _asked=case.asked,
        _source_of_token=_source_of_token(case),
        _authors=tuple(authors[group[0]] if group else "" for group in case.sources.groups),
        _target=request.vocabulary.tokens(case.answer),
        **about,
    )


def _support(
    case: CitationCase,
    scores: Float[Tensor, "statement source"],
    without_all: Float[Tensor, " statement"] | None,
) -> Float[Tensor, " statement"] | None:
    """Return what each statement loses per token without its sources, if the question is known."""
    if case.question is None:
        return None
    statements = case.sentences.groups[case.reasoning :]
    distinct, columns = case.sources.distinct
    holds_question = [not case.question.isdisjoint(group) for group in distinct]
    is_question = torch.tensor(holds_question, device="cpu")[columns]
    lost = scores.masked_fill(is_question, -torch.inf).amax(1).nan_to_num(neginf=0)
    if without_all is not None:
        # Deleting all sources also deletes what misled the model, so one alone can cost more.
        lost = torch.maximum(lost, without_all)
    return lost / torch.tensor([max(1, len(statement)) for statement in statements], device="cpu")


def _source_of_token(case: CitationCase) -> tuple[int, ...]:
    """Return the index of each prompt token's source, or -1 for a token of no source.

    Only a prompt with an image needs this, so any other gets an empty tuple.
    """
    if not case.prompt.sight:
        return ()
    owners = {k: source for source, group in enumerate(case.sources.groups) for k in group}
    return tuple(owners.get(k, -1) for k in range(len(case.prompt.ids)))


def contrasted(cited: Citations, rival: Citations) -> Citations:
    """Return the citations of one answer minus those of a rival answer."""
    if len(cited.scores) > 1 or len(rival.scores) > 1:
        raise AltiError(
            f"With {option('incorrect')}, each answer must be one statement. Shorten them."
        )
    by_token = cited._by_token.clone()
    by_token[list(cited._said)] -= rival.scores / len(cited._said)
    without_all = None
    if cited.without_all is not None and rival.without_all is not None:
        without_all = cited.without_all - rival.without_all
    return replace(
        cited,
        without_all=without_all,
        scores=cited.scores - rival.scores,
        incorrect=rival.statements[0],
        _by_token=by_token,
        _measured=(cited.measured & rival.measured).float(),
    )


class SourceScores(NamedTuple):
    """The score of each source for each token of the answer."""

    by_token: Float[Tensor, "target source"]
    is_measured: Bool[Tensor, " source"]
    logprob: Float[Tensor, " target"]
    # The log-probability that each token loses when all supporting sources are removed.
    without_all: Float[Tensor, " target"] | None
    by_step: Float[Tensor, "target step"] | None
    passed_on: Float[
        Tensor, "target source"
    ]  # The part of `by_token` that the reasoning passed on.


def score_sources(request: Request, case: CitationCase, method: Method | str) -> SourceScores:
    """Score each source for each token of the answer."""
    if isinstance(method, str):
        method = registry.find(method, "sources")
    choice.require_usable(request.host, method, "sources")
    request.require_memory([case.row], memory.for_capture(request.host))
    groups = Groups.of(case)
    if method.sources:
        result = method.function("sources")(request, case, groups)
    else:
        result = by_any_method(request, case, groups, method)
    if not result.scores.isfinite().all():
        raise AltiError("The scores hold NaN or infinity. Load the model in float32 or bfloat16.")
    scores, sentences = cpu_copy(result.scores), case.sentences.groups
    by_token = citations.through_reasoning(scores, sentences, groups.sources, case.reasoning)
    _, columns = case.sources.distinct  # Copies of a source share one group.
    is_measured = torch.zeros(len(columns), dtype=torch.bool, device="cpu")
    if result.is_measured is not None:
        is_measured = result.is_measured[columns]
    return SourceScores(
        by_token[:, columns],
        is_measured,
        cpu_copy(result.logprob),
        result.without_all,
        result.by_step,
        by_token[:, columns] - scores[:, columns],
    )
