"""Score each source by the log-probability that the answer loses without it.

1. Run the prompt and the answer once. For each head in the upper half of the layers, compute how
   its output would move if a source left its softmax, and read that change along the head's direct
   path to each answer token's log-odds. The method `removal-direct` stops at this estimate.
2. Choose the sources to measure, guided by the estimate (`equations/trials.py`).
3. Run a trial for each: hide the source from the answer's attention, and subtract the answer's
   log-probabilities from those of step 1. This is the method `removal`.

The method `delete` makes no estimate, and deletes each source in a whole pass of its own.
docs/methods.md has the equations.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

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
from .cases import CitationCase
from .groups import Groups, GroupScores

# The log-probability that each token of the answer loses in each trial.
Lost = Float[Tensor, "trial target"]
Trials = int | Literal["all"] | None  # How many sources to measure. None lets a search choose.


def by_estimate(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Estimate what each token of the answer loses without each group, from one pass."""
    scores, logprob, _ = estimated(request, case, groups, None)
    return GroupScores(scores, logprob)


def by_hiding(request: Request, case: CitationCase, groups: Groups, trials: Trials) -> GroupScores:
    """Measure what the answer loses when a group is hidden from attention."""
    return _by_trials(Hiding(request, case, groups), case, groups, trials)


def by_deleting(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Measure what the answer loses when a group is deleted."""
    return _by_trials(Deleting(request, case, groups.count), case, groups, "all")


def _by_trials(
    runner: "Hiding | Deleting", case: CitationCase, groups: Groups, trials: Trials
) -> GroupScores:
    """Return the runner's estimates, with those of the groups that trials measured replaced."""
    without_all: Float[Tensor, " target"] | None = None

    def measure(groups_by_trial: list[list[int]]) -> Lost:
        nonlocal without_all
        positions = [
            [k for group in trial for k in groups.positions[group]] for trial in groups_by_trial
        ]
        if without_all is not None:
            return runner.lost(positions)
        # The first round of trials has one more, which removes all supporting sources at once.
        *by_trial, without_all = runner.lost([*positions, case.supporting])
        return torch.stack(by_trial)

    # The system message always gets a trial, since the estimate misses what acts through style.
    required = [k for k, group in enumerate(groups.positions) if case.system.intersection(group)]
    max_trials = len(groups.positions) if trials == "all" else trials
    scores = runner.estimates
    # The last group holds the tokens of no source, and gets no trial.
    scores[:, :-1], is_measured = search(
        scores[:, :-1], case.sentences.groups, required, measure, max_trials
    )
    return GroupScores(scores, runner.logprob, is_measured, without_all)


@torch.no_grad()
def estimated(
    request: Request,
    case: CitationCase,
    groups: Groups,
    cache: source_ablation.CacheArguments | None,
) -> tuple[citations.ByGroup, Float[Tensor, " target"], Readout]:
    """Return each group's estimate, the answer's log-probabilities and the head, from one pass."""
    host = request.host
    length = len(case.row.ids)
    group_of_token = groups.of_token[: groups.traced_length]
    columns = torch.arange(len(case.prompt.ids) - 1, length, device="cpu")[None]
    trail = logit.NarrowedSteps(columns, lazily=True)
    scores = torch.zeros(groups.count, len(case.answer), dtype=torch.float32, device=host.device)

    def visit(attention: Attention, reads: Reads) -> None:
        scores.add_(
            citations.removal_effects(attention, reads, group_of_token, groups.count).to(scores)
        )

    # The lower heads work through the upper ones. Their direct effect on the logits is noise.
    n_lower = host.n_layers // 2
    head = request.capture(
        case.model_inputs, trail.add, columns=columns, options=cache, skipped=n_lower
    )
    assert head is not None
    with torch.autocast(host.device.type, enabled=False):
        objective = linear_objectives.of_log_odds(head, torch.tensor([case.answer], device="cpu"))
        logit.decompose(trail, objective, host.n_layers, host.n_heads, [length], visit)
    log_odds = objective.value[0].cpu()
    return citations.lost_logprob(scores.T.cpu(), log_odds), logsigmoid(log_odds), head


class Hiding:
    """Trials in which attention cannot see some positions. The constructor runs the first pass."""

    def __init__(self, request: Request, case: CitationCase, groups: Groups) -> None:
        self.request = request
        self.case = case
        self.cache = source_ablation.new_cache(request.host, case.prompt)
        self.estimates, self.logprob, self.head = estimated(request, case, groups, self.cache)
        require_steady_hooks(request, case, self.logprob)

    @torch.no_grad()
    def lost(self, positions: Sequence[Sequence[int]]) -> Lost:
        """Return what the answer loses when each set of positions is hidden."""
        request, case = self.request, self.case
        hidden = torch.zeros(len(positions), len(case.row.ids), dtype=torch.bool, device="cpu")
        for row, of_trial in zip(hidden, positions, strict=True):
            row[list(of_trial)] = True
        unseen = unseen_by_last(hidden, rerun_length(len(case.prompt.ids), len(case.answer)))
        if self.cache is not None:
            remaining = source_ablation.with_kv_cache(
                request.host, self.cache, case.row, unseen, case.answer, self.head
            )
            if remaining is not None:
                return self.logprob - remaining.cpu()
            self.cache = None  # The cache does not reproduce the first pass, so stop using it.
        passes = request.trials([{"decoder": case.row}] * len(unseen), "hiding")
        by_pass = [
            source_ablation.with_full_passes(request.host, model_inputs, unseen[group], case.answer)
            for group, model_inputs in passes
        ]
        return self.logprob - torch.cat(by_pass).cpu()


class Deleting:
    """Trials in which some tokens are deleted, each a whole pass."""

    def __init__(self, request: Request, case: CitationCase, n_groups: int) -> None:
        self.request = request
        self.case = case
        self.logprob = logprobs(request, case)
        self.estimates = self.logprob.new_zeros(len(case.answer), n_groups)
        require_steady_hooks(request, case, self.logprob)

    def lost(self, positions: Sequence[Sequence[int]]) -> Lost:
        """Return what the answer loses when each set of positions is deleted.

        A token of the answer that is itself deleted loses nothing.
        """
        case, start = self.case, len(self.case.prompt.ids)
        lost = self.logprob.new_zeros(len(positions), len(case.answer))
        for trial in self.request.one_by_one(range(len(positions)), "deleting"):
            deleted = set(positions[trial])
            if deleted.issuperset(range(start)):
                deleted.remove(0)  # The answer has to follow something.
            kept = [k for k in range(len(case.answer)) if start + k not in deleted]
            shorter = replace(
                case, prompt=case.prompt.without(deleted), answer=[case.answer[k] for k in kept]
            )
            lost[trial, kept] = self.logprob[kept] - logprobs(self.request, shorter)
        return lost


@torch.no_grad()
def logprobs(request: Request, case: CitationCase) -> Float[Tensor, " target"]:
    """Return the log-probability of each token of the answer, from a plain forward pass."""
    return outputs.logprobs(request.host, case.model_inputs, case.answer)[0].cpu()


def require_steady_hooks(
    request: Request, case: CitationCase, logprob: Float[Tensor, " target"]
) -> None:
    """Refuse hooks under which two passes differ, since a trial would measure that difference."""
    is_half_precision = request.host.weight.element_size() <= 2
    allowed = 0.5 if is_half_precision else 1e-3
    if request.host.hooks and (logprobs(request, case) - logprob).abs().max() > allowed:
        raise AltiError(
            "Under your hooks, two passes over the same input differ, and a source's score would "
            "hold that difference. Draw any noise once, outside the hook."
        )
