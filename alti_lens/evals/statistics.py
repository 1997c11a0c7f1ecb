"""Scores with 95% intervals.

A mean has the same interval as in every result, from its standard error. Any other statistic has no
such formula, and gets a percentile bootstrap.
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
    value: float
    interval: tuple[float, float] = (math.nan, math.nan)


def bootstrap(statistic: Callable[..., Any], *columns: ArrayLike, seed: str = "") -> Estimate:
    """Estimate a statistic of some rows. With one `seed`, methods meet the same resamples."""
    arrays = [numpy.asarray(column) for column in columns]
    count = len(arrays[0])
    if not count:
        return Estimate(math.nan)
    generator = numpy.random.default_rng(zlib.crc32(seed.encode()))
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    resampled = numpy.array(
        [statistic(*(array[draw] for array in arrays)) for draw in draws], float
    )
    value, defined = float(statistic(*arrays)), resampled[numpy.isfinite(resampled)]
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
    return _around(float(rows.mean()), math.nan if error is None else float(error))


def average(estimates: Sequence[Estimate], same_rows: bool = False) -> Estimate:
    """Average some estimates, each with the same weight.

    Estimates from different rows have independent errors, which partly cancel. Those from the
    `same_rows` do not.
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
    hits = int(labels.sum())
    if hits in (0, len(labels)):
        return math.nan
    return float(ranks(scores)[labels].sum() - hits * (hits + 1) / 2) / hits / (len(labels) - hits)


def correlation(a: Array, b: Array) -> float:
    """Give Pearson's correlation, or zero where one side is constant."""
    a, b = a - a.mean(), b - b.mean()
    size = math.sqrt((a @ a) * (b @ b))
    return float(a @ b / size) if size else 0.0


def reciprocal_rank(scores: ArrayLike, is_evidence: ArrayLike) -> float:
    """Give one over the evidence's best rank.

    Ties count against the evidence, so that a constant score earns nothing.
    """
    scores, is_evidence = numpy.asarray(scores), numpy.asarray(is_evidence)
    return 1 / (1 + int((scores[~is_evidence] >= scores[is_evidence].max()).sum()))
