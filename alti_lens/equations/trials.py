"""Choose the trials that measure a citation's sources. A trial takes some away from the answer.

1. With few sources, each has a trial of its own.
2. With many, those have one that must, and those that the estimate ranks first.
3. The estimate does not see a source that acts through style or through later tokens, so the rest
   are taken away in groups. A group that matters is split until its cause stands alone.
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .citations import ByGroup

# Runs trials, each of some sources, and gives the log-probability that each token loses.
Measure = Callable[[list[list[int]]], Float[Tensor, "trial target"]]

FEW = 24  # Up to so many sources, each has a trial.
_LEADING = 8  # How many of the estimate's first sources have one.
_GROUPS = 6
_MATTERS = 1.0  # The log-probability that a statement must gain or lose with a group.
_WHOLE_PROMPT, _LAST = 256, 32


def rerun_length(prompt: int, answer: int) -> int:
    """Count the last positions from which a trial hides its sources.

    A short prompt runs again whole, which is nearest to a deletion. Of a long one, only the answer
    and the last tokens do: those are the question, which has read the sources first.
    """
    return (prompt if prompt <= _WHOLE_PROMPT else _LAST) + answer - 1


def unseen_by_last(hidden: Bool[Tensor, "trial src"], last: int) -> Bool[Tensor, "trial last src"]:
    """Say what each of the last positions cannot see. Each still sees itself."""
    length = hidden.shape[1]
    table = hidden[:, None].repeat(1, last, 1)
    table[:, range(last), range(length - last, length)] = False
    # Idle heads rest on the first position. Were its token deleted, the next would take its part.
    table[..., 0] = False
    return table


def search(
    estimates: ByGroup,
    statements: Sequence[list[int]],
    required: Sequence[int],
    measure: Measure,
    most: int | None = None,
) -> tuple[ByGroup, Bool[Tensor, " group"]]:
    """Give the scores, and which of them a trial gave. `most` limits the trials to so many."""
    count = estimates.shape[1]
    ranked = list(dict.fromkeys([*required, *_by_turns(estimates, statements)]))
    if most is not None or count <= FEW:
        trials = [[k] for k in ranked[:most]]
    else:
        alone = len(required) + max(_LEADING, 2 * len(statements))
        trials = [[k] for k in ranked[:alone]] + _split(sorted(ranked[alone:]), _GROUPS)
    scores, is_measured = estimates.clone(), estimates.new_zeros(count, dtype=torch.bool)
    while trials:
        done, trials = zip(trials, measure(trials), strict=True), []
        for group, lost in done:
            if len(group) == 1:
                scores[:, group[0]], is_measured[group[0]] = lost, True
            elif max(abs(float(lost[rows].sum())) for rows in statements) > _MATTERS:
                trials += _split(group, 3)
            else:
                scores[:, group] = _within(scores[:, group], statements)
    return scores, is_measured


def _by_turns(estimates: ByGroup, statements: Sequence[list[int]]) -> list[int]:
    """Rank the sources so that each statement names its next in turn."""
    orders = [
        estimates[rows].abs().sum(0).argsort(descending=True, stable=True) for rows in statements
    ]
    return torch.stack(orders, 1).flatten().tolist()


def _split(sources: list[int], count: int) -> list[list[int]]:
    size = -(-len(sources) // count) or 1
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def _within(estimates: ByGroup, statements: Sequence[list[int]]) -> ByGroup:
    """Cap the estimates of a group at `_MATTERS`, which its trial has shown it to be under."""
    largest = torch.stack([estimates[rows].sum(0).abs() for rows in statements]).amax(0)
    return estimates * (_MATTERS / largest).clamp_max(1)
