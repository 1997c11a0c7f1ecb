"""Choose the trials that measure a citation's sources (`removal` in docs/methods.md).

A trial runs the model with some sources hidden from the answer.

1. With few sources, each source has a trial of its own.
2. With many, only the required sources do, and those that the estimate ranks first.
3. The estimate misses a source that acts through style or through later tokens, so the rest are
   hidden in groups. A group that matters is split until its cause stands alone.
"""

import math
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .citations import ByGroup

# Takes the sources to hide in each trial. Returns the log-probability that each token loses.
RunTrials = Callable[[list[list[int]]], Float[Tensor, "trial target"]]

FEW = 24  # With up to this many sources, each has its own trial.
_LEADING = 8  # With more, at least this many of the estimate's best sources do.
_GROUPS = 6  # The number of groups that the other sources start in.
_MATTERS = 1.0  # A group matters if hiding it moves a statement's log-probability by more.
_WHOLE_PROMPT = 256  # A prompt of up to this many tokens runs again whole.
_LAST_TOKENS = 32  # Of a longer prompt, this many tokens run again.


def rerun_length(prompt: int, answer: int) -> int:
    """Return how many of the last positions a trial runs again with its sources hidden.

    A short prompt runs again whole, which is nearest to deleting the sources. With a long prompt,
    only the answer and the prompt's last tokens do. Those tokens are the question, which reads the
    sources before the answer does.
    """
    if prompt <= _WHOLE_PROMPT:
        return prompt + answer - 1
    return _LAST_TOKENS + answer - 1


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
    ranked = list(dict.fromkeys([*required, *_by_turns(estimates, statements)]))
    if most is not None or n_sources <= FEW:
        trials = [[source] for source in ranked[:most]]
    else:
        n_alone = len(required) + max(_LEADING, 2 * len(statements))
        trials = [[source] for source in ranked[:n_alone]]
        trials += _split(sorted(ranked[n_alone:]), _GROUPS)

    scores = estimates.clone()
    is_measured = estimates.new_zeros(n_sources, dtype=torch.bool)
    while trials:
        next_trials = []
        for group, lost in zip(trials, measure(trials), strict=True):
            if len(group) == 1:
                scores[:, group[0]] = lost
                is_measured[group[0]] = True
            elif max(abs(float(lost[tokens].sum())) for tokens in statements) > _MATTERS:
                next_trials += _split(group, 3)
            else:
                scores[:, group] = _capped(scores[:, group], statements)
        trials = next_trials
    return scores, is_measured


def _by_turns(estimates: ByGroup, statements: Sequence[list[int]]) -> list[int]:
    """Rank the sources: every statement's best, then every statement's second, with repeats."""
    orders = [
        estimates[rows].abs().sum(0).argsort(descending=True, stable=True) for rows in statements
    ]
    return torch.stack(orders, 1).flatten().tolist()


def _split(sources: list[int], count: int) -> list[list[int]]:
    """Split the sources into at most `count` runs of equal size. The last may be shorter."""
    size = max(1, math.ceil(len(sources) / count))
    return [sources[start : start + size] for start in range(0, len(sources), size)]


def _capped(estimates: ByGroup, statements: Sequence[list[int]]) -> ByGroup:
    """Scale a group's estimates down to at most `_MATTERS`, the limit that its trial showed."""
    largest = torch.stack([estimates[rows].sum(0).abs() for rows in statements]).amax(0)
    return estimates * (_MATTERS / largest).clamp_max(1)
