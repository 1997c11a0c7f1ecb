"""Choose the trials that measure a citation's sources (`removal` in docs/methods.md).

A trial deletes some sources. In a long prompt, a cheaper trial only hides them from the last
positions. That finds the sources that matter, but it is not what deleting them costs.

1. With few sources, each source has a trial of its own.
2. With many, only the required sources do, and those that the estimate ranks first.
3. The estimate misses a source that acts through style or through later tokens, so the rest are
   tried in groups. The groups that matter most are split until their causes stand alone.
4. Each statement's top source is deleted, if it was only hidden or estimated.
"""

import math
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .citations import ByGroup

# Takes the sources to remove in each trial. Returns the log-probability that each token loses.
RunTrials = Callable[[list[list[int]]], Float[Tensor, "trial target"]]

FEW = 24  # With up to this many sources, each has its own trial.
_LEADING = 4  # With more, at least this many of the estimate's best sources do.
_GROUPS = 6  # The number of groups that the other sources start in.
_SPLIT = 2  # The most groups that one round splits for each statement.
MATTERS = 1.0  # A trial matters if it moves a statement's log-probability by more.
_GAP = 0.01  # The most that a lowered estimate lies below the best deletion.


def unseen_by_last(hidden: Bool[Tensor, "trial src"], last: int) -> Bool[Tensor, "trial last src"]:
    """Return a mask of what each of the last positions cannot see. Each still sees itself."""
    length = hidden.shape[1]
    mask = hidden[:, None].repeat(1, last, 1)
    mask[:, range(last), range(length - last, length)] = False
    # Idle heads rest on the first position. If its token were deleted, they would use the next.
    mask[..., 0] = False
    return mask


def search(
    estimates: ByGroup,
    statements: Sequence[list[int]],
    required: Sequence[int],
    measure: RunTrials,
    most: int | None = None,
) -> tuple[ByGroup, Bool[Tensor, " group"]]:
    """Return each source's scores, and whether a trial of that source alone measured them.

    `statements` has the tokens of each statement. `most` limits the number of trials. A source
    without a trial of its own keeps its estimate, which its group's trial may cap.
    """
    n_sources = estimates.shape[1]
    ranked = list(dict.fromkeys([*required, *by_turns(estimates, statements)]))
    if most is not None or n_sources <= FEW:
        trials = [[source] for source in ranked[:most]]
    else:
        n_alone = len(required) + max(_LEADING, 2 * len(statements))
        trials = [[source] for source in ranked[:n_alone]]
        trials += _split(sorted(ranked[n_alone:]), _GROUPS)

    scores = estimates.clone()
    is_measured = estimates.new_zeros(n_sources, dtype=torch.bool)
    while trials:
        moved = []  # Each group of several sources, with how far it moves each statement.
        for group, lost in zip(trials, measure(trials), strict=True):
            if len(group) == 1:
                scores[:, group[0]] = lost
                is_measured[group[0]] = True
                continue
            effects = [abs(float(lost[tokens].sum())) for tokens in statements]
            moved.append((group, effects))
            scores[:, group] = _capped(scores[:, group], statements, max(effects))
        # Most large groups matter a little. Splitting them all would try nearly every source.
        causes = []
        for k in range(len(statements)):
            strongest = sorted(moved, key=lambda pair: -pair[1][k])[:_SPLIT]
            causes += [tuple(group) for group, effects in strongest if effects[k] > MATTERS]
        trials = [part for group in dict.fromkeys(causes) for part in _split(list(group), 3)]
    return scores, is_measured


def doubtful_tops(
    scores: ByGroup,
    is_deleted: Bool[Tensor, " group"],
    statements: Sequence[list[int]],
    margin: float,
) -> list[int]:
    """Return each statement's top source, if its estimate leads every deletion by over `margin`."""
    leads = [_leads(scores[tokens], is_deleted) for tokens in statements]
    return list(dict.fromkeys(int(lead.argmax()) for lead in leads if lead.max() > margin))


def below_deleted(
    scores: ByGroup, is_deleted: Bool[Tensor, " group"], statements: Sequence[list[int]]
) -> ByGroup:
    """Lower the estimates that still lead to just below the best deletion, in the same order."""
    scores = scores.clone()
    for tokens in filter(None, statements):
        lead = _leads(scores[tokens], is_deleted)
        excess = lead + _GAP / (1 + lead)
        scores[tokens] -= excess.where(~is_deleted & (lead >= 0), 0) / len(tokens)
    return scores


def _leads(scores: ByGroup, is_deleted: Bool[Tensor, " group"]) -> Float[Tensor, " group"]:
    """Return how far each source's total lies above that of the best deleted source."""
    totals = scores.sum(0)
    return totals - totals.where(is_deleted, -torch.inf).max()


def by_turns(estimates: ByGroup, statements: Sequence[list[int]]) -> list[int]:
    """Rank the sources: every statement's best, then every statement's second, with repeats."""
    orders = [
        estimates[rows].abs().sum(0).argsort(descending=True, stable=True) for rows in statements
    ]
    return torch.stack(orders, 1).flatten().tolist()


def _split(sources: list[int], count: int) -> list[list[int]]:
    """Split the sources into at most `count` runs of equal size. The last may be shorter."""
    size = max(1, math.ceil(len(sources) / count))
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def _capped(estimates: ByGroup, statements: Sequence[list[int]], effect: float) -> ByGroup:
    """Scale a group's estimates down to at most the `effect` that the whole group's trial had."""
    largest = torch.stack([estimates[rows].sum(0).abs() for rows in statements]).amax(0)
    return estimates * torch.where(largest > effect, effect / largest, 1)
