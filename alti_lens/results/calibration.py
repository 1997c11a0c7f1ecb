"""Choose a hallucination threshold on a labelled sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from ..errors import AltiError
from .base import Result
from .cite import Citations
from .combining import check_alike
from .plus import PlusResult


@dataclass(frozen=True)
class Calibration:
    """A threshold, and how well it does on the sample from which it was chosen."""

    threshold: float
    recall: float
    precision: float
    false_alarm_rate: float


def calibrate(
    results: Iterable[PlusResult | Citations | float],
    labels: Iterable[object],
    *,
    recall: float | None = None,
) -> Calibration:
    """Return a threshold for `result.hallucination(threshold)`, for this model and kind of text.

    Args:
        results: results of `alti_plus`, their hallucination scores, or results of `cite`. For
            citations, a statement is unsupported if its `support` is at or below the threshold.
        labels: 1 or True for each hallucination, else 0 or False. For citations, one for each
            statement; or one for each answer, which counts as its least supported statement.
        recall: take the highest threshold that reaches this recall. By default,
            take the one with the widest gap between recall and false alarms.

    Returns:
        The `threshold`, and its `recall`, `precision` and `false_alarm_rate` on this sample.

    Raises:
        AltiError: unless there is one label for each result, with some of each kind.

    >>> al.calibrate([0.2, 0.3, 0.7, 0.8], [0, 0, 1, 1]).threshold
    0.7
    """
    results = [_unbatched(result) for result in results]
    _require_comparable(results)
    flat_labels = _flattened(labels)
    citations = [result for result in results if isinstance(result, Citations)]
    if citations and len(citations) < len(results):
        raise AltiError("Citations have a score of their own. Calibrate them apart from the rest.")
    if citations:
        supports = [result.support for result in citations]
        if len(flat_labels) == len(citations):  # There is one label for each answer.
            supports = [support.min()[None] for support in supports]
        scores = (-torch.cat(supports)).tolist()  # Negated, so that a high score is suspect.
    else:
        scores = [_score(result) for result in results if not isinstance(result, Citations)]

    if len(flat_labels) != len(scores):
        raise AltiError(
            f"There are {len(scores)} results and {len(flat_labels)} labels. Give one each."
        )
    if not all(label in (0, 1) for label in flat_labels) or len(set(map(bool, flat_labels))) < 2:
        raise AltiError("Labels must be 1 for a hallucination and 0 otherwise, with some of each.")
    if recall is not None and not 0 < recall <= 1:
        raise AltiError(f"recall={recall} must be above 0 and at most 1.")
    if not all(map(math.isfinite, scores)):
        raise AltiError(
            "Some scores are missing or NaN. Leave out the rows that could not be explained."
        )

    best = _best_threshold(scores, [bool(label) for label in flat_labels], recall)
    if citations:
        return replace(best, threshold=-best.threshold)
    return best


def _best_threshold(scores: list[float], labels: list[bool], recall: float | None) -> Calibration:
    """Try each distinct score as the threshold, from the highest down, and return the best."""
    descending, order = torch.tensor(scores, dtype=torch.float64, device="cpu").sort(
        descending=True
    )
    thresholds, counts = descending.unique_consecutive(return_counts=True)
    flagged = counts.cumsum(0)
    hits = torch.tensor(labels, device="cpu")[order].double().cumsum(0)[flagged - 1]
    positives = hits[-1]
    recalls = hits / positives
    false_alarm_rates = (flagged - hits) / (len(labels) - positives)
    if recall is None:
        best = (recalls - false_alarm_rates).argmax()
    else:
        best = (recalls >= recall).int().argmax()
    return Calibration(
        threshold=float(thresholds[best]),
        recall=float(recalls[best]),
        precision=float(hits[best] / flagged[best]),
        false_alarm_rate=float(false_alarm_rates[best]),
    )


def _unbatched(result: PlusResult | Citations | float) -> PlusResult | Citations | float:
    """Return the only result of a batch of one. Anything else stays as it is."""
    if isinstance(result, Sequence) and len(result) == 1:
        return result[0]
    return result


def _require_comparable(items: Sequence[object]) -> None:
    """Refuse results that have no hallucination score, or that explain different objectives."""
    results = [item for item in items if isinstance(item, Result)]
    for result in results:
        if not isinstance(result, PlusResult | Citations):
            raise AltiError(
                f"A {type(result).__name__} has no hallucination score. Give results of alti_plus "
                "or cite, or numbers."
            )
    if results:
        check_alike(results, "threshold")


def _flattened(labels: Iterable[object]) -> list[object]:
    flat: list[object] = []
    for label in labels:
        if isinstance(label, list | tuple):
            flat.extend(label)
        else:
            flat.append(label)
    return flat


def _score(result: PlusResult | float | None) -> float:
    if result is None:
        return math.nan
    if isinstance(result, PlusResult):
        return result.hallucination().score
    return float(result)
