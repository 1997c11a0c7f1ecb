"""Means over rows, with 95% confidence intervals from their standard errors."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError

if TYPE_CHECKING:
    from pandas import DataFrame

# Student's t at 97.5%, for 1 to 5 degrees of freedom. Past those, a series is within 0.01.
_T = (12.706, 4.303, 3.182, 2.776, 2.571)


class RunningMean:
    """Accumulate the mean and variance of rows that arrive in batches, without keeping the rows."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = torch.zeros((), dtype=torch.float64, device="cpu")
        self._squares = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, rows: Float[Tensor, " rows *any"]) -> "RunningMean":
        rows = rows.detach()  # Otherwise every batch's autograd graph would stay alive.
        self.count += len(rows)
        self._sum = self._sum + rows.double().sum(0)
        self._squares = self._squares + rows.double().square().sum(0)
        return self

    @property
    def mean(self) -> Tensor:
        return (self._sum / self.count).float()

    @property
    def error(self) -> Tensor | None:
        """Half the width of the 95% confidence interval, or None for fewer than two rows."""
        if self.count < 2:
            return None
        freedom = self.count - 1
        variance = (self._squares - self._sum.square() / self.count).clamp_min(0) / freedom
        return (students_t(freedom) * (variance / self.count).sqrt()).float()


def students_t(freedom: int) -> float:
    """Return how many standard errors a 95% interval reaches to each side of a mean."""
    if freedom <= len(_T):
        return _T[freedom - 1]
    return 1.96 + 2.37 / freedom + 3.2 / freedom**2


def with_bounds(frame: "DataFrame", error: Tensor | None) -> "DataFrame":
    """Add the columns `low` and `high` to a tidy table of means."""
    if error is None:
        raise AltiError(
            "An interval needs the scores of several prompts, and no difference of two."
        )
    half = error.flatten().numpy()
    return frame.assign(low=frame["score"] - half, high=frame["score"] + half)
