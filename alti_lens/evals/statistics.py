"""Scores with percentile-bootstrap intervals."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: Array

    @property
    def interval(self) -> tuple[float, float]:
        defined = self.resampled[numpy.isfinite(self.resampled)]
        low, high = numpy.percentile(defined, [2.5, 97.5]) if len(defined) else (math.nan,) * 2
        return float(low), float(high)


def bootstrap(statistic: Callable[..., Any], *columns: ArrayLike, seed: str = "") -> Estimate:
    """Estimate a statistic with its interval.

    Rows are drawn alike for one `seed`, so that methods meet the same resamples.
    """
    arrays = [numpy.asarray(column) for column in columns]
    if not (count := len(arrays[0])):
        return Estimate(math.nan, numpy.full(_RESAMPLES, math.nan))
    generator = numpy.random.default_rng(zlib.crc32(seed.encode()))
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    resampled = [statistic(*(array[draw] for array in arrays)) for draw in draws]
    return Estimate(float(statistic(*arrays)), numpy.array(resampled, float))


def mean(values: ArrayLike, seed: str = "") -> Estimate:
    return bootstrap(numpy.mean, values, seed=seed)


def average(estimates: Sequence[Estimate]) -> Estimate:
    """Average estimates. Each subset counts the same, whatever its size."""
    value = float(numpy.mean([e.value for e in estimates]))
    return Estimate(value, numpy.mean([e.resampled for e in estimates], 0))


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
