"""The loop that the evidence and faithfulness tests share: score each file's tokens in chunks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import TypeVar

from torch import Tensor

from ..methods import registry
from ..methods.tokens import attribution
from ..request.request import Request
from . import samples, statistics
from .samples import Subset
from .scoreboard import ScoreRow, score_row
from .statistics import Estimate

T = TypeVar("T")
# Takes a subset, the index of a chunk's first question, and the chunk's token scores. Returns what
# the test measures for each question of the chunk.
Judge = Callable[[Subset, int, list[Tensor]], Sequence[T]]


def judge_method(
    request: Request,
    name: str,
    method: attribution.Chosen,
    subsets: Sequence[Subset],
    judge: Judge[T],
    chunk_size: int,
    progress: bool,
) -> list[tuple[Subset, list[T]]]:
    """Score all questions with one method, and return each subset with the judge's values."""
    seeds = count()
    results = []
    total = sum(len(subset.questions) for subset in subsets)
    with samples.progress_bar(total, name, progress) as bar:
        for subset in subsets:
            values: list[T] = []
            for chunk in samples.chunks(subset.questions, chunk_size):
                scores = attribution.score(request, chunk, _seeded(method, next(seeds)))
                values += judge(subset, len(values), scores)
                bar.update(len(chunk))
            results.append((subset, values))
    return results


def _seeded(method: attribution.Chosen, seed: int) -> attribution.Chosen:
    """Seed the random baseline, so that chunks get different numbers. Other methods stay as is."""
    if method == "random":
        return registry.find("random", "tokens").with_options(seed=seed)
    return method


def mean_rows(
    name: str,
    by_subset: Sequence[tuple[Subset, Mapping[str, Estimate]]],
    published: Sequence[float] = (),
) -> list[ScoreRow]:
    """Return one row with the mean over the non-empty subsets, or no row if fewer than two are."""
    subsets = [subset for subset, _ in by_subset if subset.questions]
    if len(subsets) < 2:
        return []
    estimates = [by_measure for subset, by_measure in by_subset if subset.questions]
    means = {
        measure: statistics.average([by_measure[measure] for by_measure in estimates])
        for measure in estimates[0]
    }
    skipped = sum((subset.skipped for subset in subsets), Counter[str]())
    n_rows = sum(len(subset.questions) for subset in subsets)
    return [score_row(name, f"mean of {len(subsets)}", means, n_rows, skipped, published)]
