"""Score each source by the log-probability that the answer loses without it.

1. Run the prompt and the answer once. For each head in the upper half of the layers, compute how
   its output would move if a source left its softmax, and read that change along the head's direct
   path to each answer token's log-odds. The method `removal-direct` stops at this estimate.
2. Choose the sources to try, guided by the estimate (`equations/trials.py`).
3. Delete each of them, and subtract the answer's log-probabilities from those of step 1
   (`trial_runner.py`). In a long prompt, most are only hidden at first, which gives a better
   estimate. The sources that matter most are then deleted. This is the method `removal`.
4. Delete each step of the answer, and then all supporting sources at once.

The method `delete` makes no estimate, and deletes each source in a whole pass of its own.
docs/methods.md has the equations.
"""

from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ...equations import citations, linear_objectives, logit
from ...equations.citations import ByGroup
from ...equations.trials import MATTERS, below_deleted, by_turns, doubtful_tops, search
from ...host.interventions import source_ablation
from ...request.request import Request
from ...trace import Attention, Readout, Reads
from .cases import CitationCase
from .groups import Groups, GroupScores
from .trial_runner import Lost, Positions, TrialRunner, logprobs

Trials = int | Literal["all"] | None  # How many sources to delete. None lets a search choose.
# In a long prompt, further sources are deleted while the whole call runs fewer tokens than this.
_BUDGET = 1800
_MARGIN = 0.25  # An estimate that leads every deletion by less is within its own error.


def by_estimate(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Estimate what each token of the answer loses without each group, from one pass."""
    scores, logprob, _ = estimated(request, case, groups, None)
    return GroupScores(scores, logprob)


def by_trials(request: Request, case: CitationCase, groups: Groups, trials: Trials) -> GroupScores:
    """Measure what the answer loses without the sources that matter, and estimate the rest."""
    cache = source_ablation.new_cache(request.host, case.row)
    scores, logprob, head = estimated(request, case, groups, cache)
    cached = None
    if cache is not None:
        cached = source_ablation.CachedPass(
            request.host, cache, case.row, head, request.batch_tokens
        )
    runner = TrialRunner(request, case, logprob, cached)
    sources = groups.positions[: groups.sources]
    limit = len(sources) if trials == "all" else trials
    scores[:, : len(sources)] = _searched(runner, sources, scores[:, : len(sources)], limit)
    return _with_steps(runner, groups, scores)


def by_deleting(request: Request, case: CitationCase, groups: Groups) -> GroupScores:
    """Measure what the answer loses when each source is deleted."""
    sources = groups.positions[: groups.sources]
    for positions in sources:
        case.prompt.without(set(positions))  # This refuses an image, which the runner would hide.
    runner = TrialRunner(request, case, logprobs(request, case), None)
    scores = runner.logprob.new_zeros(len(case.answer), groups.count)
    scores[:, : len(sources)] = runner.lost(sources).T
    return _with_steps(runner, groups, scores)


def _with_steps(runner: TrialRunner, groups: Groups, scores: ByGroup) -> GroupScores:
    """Return the sources' scores, with the deletions of the answer's steps and of all sources."""
    case = runner.case
    lost = runner.lost([*case.steps, case.supporting])
    scores[:, groups.sources : -1] = lost[: case.reasoning].T
    is_measured = _is_deleted(runner, groups.positions)
    return GroupScores(scores, runner.logprob, is_measured, lost[-1], lost[:-1].T)


def _searched(
    runner: TrialRunner, sources: list[Positions], estimates: ByGroup, limit: int | None
) -> ByGroup:
    """Return the sources' scores after a search, or after `limit` deletions if that is given."""
    case = runner.case
    sentences = case.sentences.groups
    in_use = [k for k, positions in enumerate(sources) if positions]
    first = min(in_use, key=lambda k: sources[k][0])
    last = max(in_use, key=lambda k: sources[k][-1])
    # The system message always gets a trial, since the estimate misses what acts through style.
    required = [k for k in in_use if case.system.intersection(sources[k])]
    if limit is None:
        required = list(dict.fromkeys([*required, first, last]))

    def measure(trials: list[list[int]]) -> Lost:
        positions = [tuple(k for source in trial for k in sources[source]) for trial in trials]
        if limit is not None or not runner.hiding_is_cheaper:
            return runner.lost(positions)
        # Hiding the last source would leave the answer next to a gap, and deleting it is cheap.
        deleted = [k for k, trial in enumerate(trials) if trial == [last]]
        hidden = [k for k in range(len(trials)) if k not in deleted]
        lost = runner.lost([positions[k] for k in deleted], [positions[k] for k in hidden])
        return lost[torch.tensor(deleted + hidden, device="cpu").argsort()]

    scores, was_tried = search(estimates, sentences, required, measure, limit)
    if limit is not None:
        return scores
    # Hiding understates the first source: its first token stays, and so does the tone that it set.
    if any(scores[tokens, first].sum().abs() > MATTERS for tokens in sentences):
        scores[:, first] = runner.lost([sources[first]])[0]
    return _confirmed(runner, sources, scores, was_tried, first)


def _confirmed(
    runner: TrialRunner,
    sources: list[Positions],
    scores: ByGroup,
    was_tried: Bool[Tensor, " group"],
    first: int,
) -> ByGroup:
    """Delete the sources whose estimates matter most, and return the scores with those replaced.

    After the statements' top sources, the `first` source has the first claim on the budget.
    """
    case = runner.case
    statements = case.sentences.groups[case.reasoning :]

    def delete(chosen: list[int]) -> None:
        if chosen:
            scores[:, chosen] = runner.lost([sources[k] for k in chosen]).T

    def delete_tops(margin: float) -> float:
        while True:
            tops = doubtful_tops(scores, _is_deleted(runner, sources), statements, margin)
            if not tops:
                return margin
            delete(tops)
            # Where no source matters, each deletion leaves another estimate on top. This ends that.
            margin *= 2

    # After trials as long as the prompt itself, only a clear lead is worth another pass.
    length = len(case.row.ids)
    is_spent = runner.tokens_run > max(length, _BUDGET - length)
    margin = delete_tops(MATTERS if is_spent else _MARGIN)
    room = _BUDGET - length - runner.tokens_run - runner.cost(case.supporting)
    affordable = []
    for k in dict.fromkeys([first, *by_turns(scores, statements)]):
        if was_tried[k] and runner.cost(sources[k]) <= room:
            affordable.append(k)
            room -= runner.cost(sources[k])
    delete(affordable)
    delete_tops(margin)
    return below_deleted(scores, _is_deleted(runner, sources), statements)


def _is_deleted(runner: TrialRunner, groups: list[Positions]) -> Bool[Tensor, " group"]:
    return torch.tensor([positions in runner.deleted for positions in groups], device="cpu")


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
