"""Choose a hallucination threshold on a labelled sample."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import AltiError
from .base import Result
from .cite import Citations
from .combining import check_alike
from .plus import PlusResult


@dataclass(frozen=True)
class Calibration:
    """A threshold, and how it does on the sample that chose it."""

    threshold: float
    recall: float
    precision: float
    false_alarm_rate: float


def calibrate(
    results: Iterable[PlusResult | Citations | float],
    labels: Iterable[Any],
    *,
    recall: float | None = None,
) -> Calibration:
    """Give a threshold for `result.hallucination(threshold)`, for this model and kind of text.

    Args:
        results: from `alti_plus`, or their hallucination scores. Or from `cite`: the threshold is
            then one of `support`, and a statement is unsupported from there down.
        labels: 1 or True for each hallucination, else 0 or False. For citations, one for each
            statement; or one for each answer, which counts as its least supported statement.
        recall: take the highest threshold that finds this part of the hallucinations. By default,
            take the one with the widest gap between recall and false alarms.

    Returns:
        The `threshold`, and its `recall`, `precision` and `false_alarm_rate` on this sample.

    Raises:
        AltiError: unless there is one label for each result, with some of each kind.

    >>> al.calibrate([0.2, 0.3, 0.7, 0.8], [0, 0, 1, 1]).threshold
    0.7
    """
    results = [r[0] if isinstance(r, Sequence) and len(r) == 1 else r for r in results]
    scored = [r for r in results if isinstance(r, Result)]
    others = [r for r in scored if not isinstance(r, PlusResult | Citations)]
    if others:
        raise AltiError(
            f"A {type(others[0]).__name__} has no hallucination score. Give results of alti_plus "
            "or cite, or numbers."
        )
    if scored:
        check_alike(scored, "threshold")
    labels = [x for line in labels for x in (line if isinstance(line, list | tuple) else [line])]
    cited = [r for r in results if isinstance(r, Citations)]
    if cited and len(cited) < len(results):
        raise AltiError("Citations have a score of their own. Calibrate them apart from the rest.")
    if cited:
        each = (r.support.min()[None] if len(labels) == len(cited) else r.support for r in cited)
        given = (-torch.cat(list(each))).tolist()
    else:
        plain: list[Any] = [math.nan if r is None else r for r in results]
        given = [r.hallucination().score if isinstance(r, PlusResult) else float(r) for r in plain]
    if len(labels) != len(given):
        raise AltiError(f"There are {len(given)} results and {len(labels)} labels. Give one each.")
    if not all(label in (0, 1) for label in labels) or len({bool(x) for x in labels}) < 2:
        raise AltiError("Labels must be 1 for a hallucination and 0 otherwise, with some of each.")
    if recall is not None and not 0 < recall <= 1:
        raise AltiError(f"recall={recall} must be above 0 and at most 1.")
    scores = torch.tensor(given, dtype=torch.float64, device="cpu")
    if not scores.isfinite().all():
        raise AltiError(
            "Some scores are missing or NaN. Leave out the rows that could not be explained."
        )

    scores, order = scores.sort(descending=True)
    thresholds, counts = scores.unique_consecutive(return_counts=True)
    flagged = counts.cumsum(0)
    is_positive = torch.tensor([bool(x) for x in labels], device="cpu")
    hits = is_positive[order].double().cumsum(0)[flagged - 1]
    recalls, alarms = hits / hits[-1], (flagged - hits) / (len(labels) - hits[-1])
    best = (recalls - alarms if recall is None else (recalls >= recall).int()).argmax()
    thresholds = -thresholds if cited else thresholds
    return Calibration(*(float(u[best]) for u in (thresholds, recalls, hits / flagged, alarms)))
