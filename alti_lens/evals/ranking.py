"""The loop that the tests of token scores share: each method, on each file, in chunks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor

from ..methods import registry
from ..methods.tokens import attribution as attribute
from ..request.request import Request
from . import samples, statistics
from .samples import Subset
from .scoreboard import Scores, score_row
from .statistics import Estimate

# For the questions of a subset from some index on, and their scores: what each is worth.
Judge = Callable[[Subset, int, list[Tensor]], Sequence[Any]]


def judged(
    request: Request,
    name: str,
    method: Any,
    subsets: Sequence[Subset],
    judge: Judge,
    size: int,
    progress: bool,
) -> list[tuple[Subset, list[Any]]]:
    seeds, results = count(), []
    with samples.bar(sum(len(subset.questions) for subset in subsets), name, progress) as bar:
        for subset in subsets:
            values: list[Any] = []
            for chunk in samples.chunks(subset.questions, size):
                scores = attribute.score(request, chunk, _seeded(method, next(seeds)))
                values += judge(subset, len(values), scores)
                bar.update(len(chunk))
            results.append((subset, values))
    return results


def _seeded(method: attribute.Chosen, seed: int) -> attribute.Chosen:
    """Give the random control other numbers for each chunk."""
    return registry.find(method, "tokens").with_options(seed=seed) if method == "random" else method


def mean_rows(
    name: str,
    estimated: Sequence[tuple[Subset, Mapping[str, Estimate]]],
    published: Sequence[float] = (),
) -> list[Scores]:
    """Give the mean over the subsets that have rows, where there are several."""
    if len(kept := [pair for pair in estimated if pair[0].questions]) < 2:
        return []
    means = {measure: statistics.average([e[measure] for _, e in kept]) for measure in kept[0][1]}
    skipped = sum((subset.skipped for subset, _ in kept), Counter[str]())
    rows = sum(len(subset.questions) for subset, _ in kept)
    return [score_row(name, f"mean of {len(kept)}", means, rows, skipped, published)]
