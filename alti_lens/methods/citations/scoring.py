"""Score the sources of each statement of an answer."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations import citations
from ...errors import AltiError, check_count
from ...request import memory
from ...request.request import Request, cpu_copy
from ...results import Citations
from .. import choice, registry
from ..registry import Method
from .by_tokens import by_any_method
from .cases import Answered
from .groups import Groups
from .removal import Trials


def choose(name: str | None, trials: Trials = None) -> Method | None:
    """Check a method and its trials. None stands for the best method that the model allows."""
    if trials not in (None, "all"):
        check_count("trials", trials)
    if name in (None, "best") and trials is None:
        return None
    name = "removal" if name in (None, "best") else name
    return registry.find(name, "sources").with_options(trials=trials)


def explain(request: Request, case: Answered, method: Method | str | None) -> Citations:
    if method is None:  # A mixer has no softmax to hide a source from.
        method = "delete" if request.host.has_mixers else "removal"
    found = scored(request, case, method)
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
        method=method if isinstance(method, str) else method.name,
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


class SourceScores(NamedTuple):
    by_token: Float[Tensor, "target source"]
    is_measured: Bool[Tensor, " source"]
    logprob: Float[Tensor, " target"]
    without_all: Float[Tensor, " target"] | None  # What is lost with every supporting source.


def scored(request: Request, case: Answered, method: Method | str) -> SourceScores:
    """Score each source for each token of the answer."""
    method = registry.find(method, "sources") if isinstance(method, str) else method
    choice.require_usable(request.host, method, "sources")
    request.require_memory([case.row], memory.for_capture(request.host))
    score = method.function("sources") if method.sources else partial(by_any_method, method=method)
    groups = Groups.of(case)
    found = score(request, case, groups)
    if not found.scores.isfinite().all():
        raise AltiError("The scores hold NaN or infinity. Load the model in float32 or bfloat16.")
    scores, sentences = cpu_copy(found.scores), case.sentences.groups
    by_token = citations.traced(scores, sentences, groups.sources, case.reasoning)
    columns = [groups.positions.index(tuple(group)) for group in case.sources.groups]
    is_measured = torch.zeros(len(columns), dtype=torch.bool, device="cpu")
    if found.is_measured is not None:
        is_measured = found.is_measured[columns]
    return SourceScores(
        by_token[:, columns], is_measured, cpu_copy(found.logprob), found.without_all
    )
