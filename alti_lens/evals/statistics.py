"""Statistics of an evaluation's rows, with 95% confidence intervals.

The interval of a mean comes from its standard error, as in every other result of the package. Other
statistics have no such formula, so they get a percentile bootstrap.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy.typing import ArrayLike, NDArray

from ..results.intervals import RunningMean

Array = NDArray[Any]
_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. NaN stands for a number that is not defined."""

    value: float
    interval: tuple[float, float] = (math.nan, math.nan)


def bootstrap(statistic: Callable[..., float], *columns: ArrayLike, seed: str = "") -> Estimate:
    """Estimate `statistic(*columns)`, with an interval from resampling the rows.

    The same `seed` and number of rows draw the same resamples, so that methods compare fairly.
    """
    arrays = [numpy.asarray(column) for column in columns]
    count = len(arrays[0])
    if not count:
        return Estimate(math.nan)
    generator = numpy.random.default_rng(zlib.crc32(seed.encode()))
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    resampled = numpy.array(
        [statistic(*(array[draw] for array in arrays)) for draw in draws], float
    )
    value = float(statistic(*arrays))
    defined = resampled[numpy.isfinite(resampled)]
    if not len(defined):
        return Estimate(value)
    low, high = numpy.percentile(defined, [2.5, 97.5])
    return Estimate(value, (float(low), float(high)))


def mean(values: ArrayLike) -> Estimate:
    """Estimate the mean of some rows. A single row has no interval."""
    rows = numpy.array(values, float)
    if not len(rows):
        return Estimate(math.nan)
    error = RunningMean().add(torch.from_numpy(rows)).error
    if error is None:
        return Estimate(float(rows.mean()))
    return _around(float(rows.mean()), float(error))


def average(estimates: Sequence[Estimate], same_rows: bool = False) -> Estimate:
    """Average some estimates, each with the same weight.

    Estimates from different rows have independent errors, which partly cancel. With `same_rows`,
    the errors add up instead.
    """
    errors = [(estimate.interval[1] - estimate.interval[0]) / 2 for estimate in estimates]
    value = float(numpy.mean([estimate.value for estimate in estimates]))
    error = sum(errors) if same_rows else math.hypot(*errors)
    return _around(value, error / len(estimates))


def _around(value: float, error: float) -> Estimate:
    return Estimate(value, (value - error, value + error))


def ranks(values: ArrayLike) -> Array:
    """Rank values from 1 up. Ties share their mean rank."""
    _, group, sizes = numpy.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - (sizes - 1) / 2)[group]


def roc_auc(scores: Array, labels: Array) -> float:
    """Return the area under the ROC curve, or NaN if all the boolean labels are equal."""
    positives = int(labels.sum())
    negatives = len(labels) - positives
    if not positives or not negatives:
        return math.nan
    # The Mann-Whitney U: the number of (positive, negative) pairs that are in the right order.
    ordered_pairs = float(ranks(scores)[labels].sum() - positives * (positives + 1) / 2)
    return ordered_pairs / positives / negatives


def correlation(a: Array, b: Array) -> float:
    """Return Pearson's correlation, or zero if either array is constant."""
    a, b = a - a.mean(), b - b.mean()
    norms = math.sqrt((a @ a) * (b @ b))
    if not norms:
        return 0.0
    return float(a @ b / norms)


def reciprocal_rank(scores: ArrayLike, is_evidence: ArrayLike) -> float:
    """Return one over the evidence's best rank.

    Ties count against the evidence, so that a constant score earns nothing.
    """
    scores, is_evidence = numpy.asarray(scores), numpy.asarray(is_evidence)
    ranked_ahead = scores[~is_evidence] >= scores[is_evidence].max()
    return 1 / (1 + int(ranked_ahead.sum()))
