"""What an answer loses without some of its context: estimated, by hiding it, or by deleting it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ...equations import citations, linear_objectives, logit
from ...equations.trials import rerun_length, search, unseen_by_last
from ...errors import AltiError
from ...host.interventions import outputs, source_ablation
from ...request.request import Request
from ...trace import Attention, Readout, Reads
from .cases import Answered
from .groups import Groups, GroupScores

Lost = Float[Tensor, "trial target"]
Trials = int | Literal["all"] | None  # How many sources to measure. None lets a search choose.


def by_estimate(request: Request, case: Answered, groups: Groups) -> GroupScores:
    """Estimate what each token of the answer loses without each group, from one pass."""
    scores, logprob, _ = estimated(request, case, groups, None)
    return GroupScores(scores, logprob)


def by_hiding(request: Request, case: Answered, groups: Groups, trials: Trials) -> GroupScores:
    """Measure it by hiding groups from attention. The estimate helps to choose which."""
    return _by_trials(Hiding(request, case, groups), case, groups, trials)


def by_deleting(request: Request, case: Answered, groups: Groups) -> GroupScores:
    """Measure it by deleting each group."""
    return _by_trials(Deleting(request, case, groups.count), case, groups, "all")


def _by_trials(
    runner: "Hiding | Deleting", case: Answered, groups: Groups, trials: Trials
) -> GroupScores:
    without_all: list[Tensor] = []

    def measure(chosen: list[list[int]]) -> Lost:
        positions = [[k for group in trial for k in groups.positions[group]] for trial in chosen]
        if without_all:
            return runner.lost(positions)
        *each, whole = runner.lost([*positions, case.supporting])
        without_all.append(whole)
        return torch.stack(each)

    required = [k for k, group in enumerate(groups.positions) if case.system.intersection(group)]
    most = len(groups.positions) if trials == "all" else trials
    scores, statements = runner.estimates, case.sentences.groups
    scores[:, :-1], is_measured = search(scores[:, :-1], statements, required, measure, most)
    return GroupScores(scores, runner.logprob, is_measured, without_all[0])


@torch.no_grad()
def estimated(
    request: Request,
    case: Answered,
    groups: Groups,
    cache: Any,
) -> tuple[citations.ByGroup, Float[Tensor, " target"], Readout]:
    """Give each group's estimate, the answer's log-probabilities and the head, from one pass."""
    host, length = request.host, len(case.row.ids)
    group_of_token = groups.of_token[: groups.traced_length]
    columns = torch.arange(len(case.prompt.ids) - 1, length, device="cpu")[None]
    trail = logit.Trail(columns, lazily=True)
    scores = torch.zeros(groups.count, len(case.answer), dtype=torch.float32, device=host.device)

    def visit(attention: Attention, reads: Reads) -> None:
        scores.add_(citations.removed(attention, reads, group_of_token, groups.count).to(scores))

    # The lower heads work through the upper ones. What they tell the logits directly is noise.
    lower = host.n_layers // 2
    head = request.capture(
        case.model_inputs, trail.add, columns=columns, options=cache, skipped=lower
    )
    assert head is not None
    with torch.autocast(host.device.type, enabled=False):
        objective = linear_objectives.of_log_odds(head, torch.tensor([case.answer], device="cpu"))
        logit.decompose(trail, objective, host.n_layers, host.n_heads, [length], visit)
    odds = objective.value[0].cpu()
    return citations.lost(scores.T.cpu(), odds), logsigmoid(odds), head


class Hiding:
    """Trials in which attention cannot see some positions. Making one runs the first pass."""

    def __init__(self, request: Request, case: Answered, groups: Groups) -> None:
        self.request, self.case, self.cache = (
            request,
            case,
            source_ablation.new_cache(request.host, case.prompt),
        )
        self.estimates, self.logprob, self.head = estimated(request, case, groups, self.cache)
        require_steady_hooks(request, case, self.logprob)

    @torch.no_grad()
    def lost(self, positions: Sequence[Sequence[int]]) -> Lost:
        """Run a trial for each set of positions."""
        request, case = self.request, self.case
        hidden = torch.zeros(len(positions), len(case.row.ids), dtype=torch.bool, device="cpu")
        for row, some in zip(hidden, positions, strict=True):
            row[list(some)] = True
        unseen = unseen_by_last(hidden, rerun_length(len(case.prompt.ids), len(case.answer)))
        if self.cache is not None:
            terms = self.cache, case.row, unseen, case.answer, self.head
            if (left := source_ablation.with_kv_cache(request.host, *terms)) is not None:
                return self.logprob - left.cpu()
            self.cache = None
        passes = request.trials([{"decoder": case.row}] * len(unseen), "hiding")
        each = [
            source_ablation.with_full_passes(request.host, model_inputs, unseen[group], case.answer)
            for group, model_inputs in passes
        ]
        return self.logprob - torch.cat(each).cpu()


class Deleting:
    """Trials in which some tokens are deleted, each a whole pass."""

    def __init__(self, request: Request, case: Answered, groups: int) -> None:
        self.request, self.case, self.logprob = request, case, logprobs(request, case)
        self.estimates = self.logprob.new_zeros(len(case.answer), groups)
        require_steady_hooks(request, case, self.logprob)

    def lost(self, positions: Sequence[Sequence[int]]) -> Lost:
        """Run a trial for each set of positions. A deleted token of the answer loses nothing."""
        case, start = self.case, len(self.case.prompt.ids)
        lost = self.logprob.new_zeros(len(positions), len(case.answer))
        for trial in self.request.one_by_one(range(len(positions)), "deleting"):
            gone = set(positions[trial])
            if gone.issuperset(range(start)):
                gone.remove(0)  # The answer has to follow something.
            kept = [k for k in range(len(case.answer)) if start + k not in gone]
            shorter = replace(
                case, prompt=case.prompt.without(gone), answer=[case.answer[k] for k in kept]
            )
            lost[trial, kept] = self.logprob[kept] - logprobs(self.request, shorter)
        return lost


@torch.no_grad()
def logprobs(request: Request, case: Answered) -> Float[Tensor, " target"]:
    return outputs.logprobs(request.host, case.model_inputs, case.answer)[0].cpu()


def require_steady_hooks(
    request: Request, case: Answered, logprob: Float[Tensor, " target"]
) -> None:
    """Refuse hooks under which two passes differ, since a trial would measure that difference."""
    allowed = 1e-3 if request.host.weight.element_size() > 2 else 0.5
    if request.host.hooks and (logprobs(request, case) - logprob).abs().max() > allowed:
        raise AltiError(
            "Under your hooks, two passes over the same input differ, and a source's score would "
            "hold that difference. Draw any noise once, outside the hook."
        )
