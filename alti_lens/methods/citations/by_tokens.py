"""Score an answer's sources by a method that scores tokens.

1. For each token of the answer, score every token of the input.
2. Sum the scores of each source's tokens.
"""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.linear.attnlrp import AttnLRP
from ...request import memory, readings
from ...request.questions import Objective, Question
from ...request.request import Request
from ..alti import logit
from ..registry import Method
from ..tokens import attribution
from .cases import CitationCase
from .groups import Groups, GroupScores
from .trial_runner import logprobs


def by_any_method(
    request: Request, case: CitationCase, groups: Groups, method: Method
) -> GroupScores:
    """Explain each token of the answer in a run of its own."""
    asked = [Question(case.row, [objective]) for objective in _objectives(case)]
    return _sum_by_group(
        request, case, groups, torch.stack(attribution.score(request, asked, method))
    )


def routed(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Explain all tokens of the answer by ALTI-Logit, in one pass."""
    (results,) = logit.explain(request, [Question(case.row, _objectives(case), many=True)])
    return _sum_by_group(request, case, groups, results.stack("scores"))


def unrouted(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Score as `routed` does, but by what the heads read from each position directly."""
    (results,) = logit.explain(request, [Question(case.row, _objectives(case), many=True)])
    return _sum_by_group(request, case, groups, results.stack("unrouted"))


def attnlrp(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Explain each sentence's log-probability, with one forward pass for all sentences.

    Each sentence takes one backward pass, whose scores are shared equally among its tokens.
    """
    asked = [Question(case.row, _objectives(case, "logprob"))]
    request.require_memory([case.row], memory.for_gradients(request.host))
    run = readings.linearise(request, case.model_inputs, asked, AttnLRP())
    direction = readings.objective(request, run.output, asked).direction
    scores = torch.zeros(len(case.answer), len(case.row.ids), dtype=torch.float32, device="cpu")
    for tokens in filter(None, case.sentences.groups):
        of_sentence = torch.zeros_like(direction)
        of_sentence[:, tokens] = direction[:, tokens]
        scores[tokens] = run.pull(of_sentence, again=True).by_position[0] / len(tokens)
    return _sum_by_group(request, case, groups, scores)


def _objectives(case: CitationCase, metric: Literal["logprob"] | None = None) -> list[Objective]:
    """Return an objective for each token of the answer, at the position that predicts it."""
    tokens = enumerate(case.answer, len(case.prompt.ids) - 1)
    return [Objective(pos, id, metric=metric) for pos, id in tokens]


def _sum_by_group(
    request: Request, case: CitationCase, groups: Groups, by_position: Float[Tensor, "target src"]
) -> GroupScores:
    """Sum the scores of the tokens in each group."""
    scores = by_position.new_zeros(len(case.answer), groups.count)
    scores.index_add_(1, groups.of_token, by_position)
    return GroupScores(scores, logprobs(request, case))
