"""Does an explanation depend on what the model has learned? (after Adebayo et al. 2018)"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

import numpy
import torch
from torch import nn

from ..methods import registry
from ..methods.tokens import attribution as attribute
from ..tables import roles
from . import datasets, samples, statistics
from .evidence import BEST
from .faithfulness import prepare
from .scoreboard import Table, chosen, score_row

_MEASURES = ("rank_correlation", "change")


def sanity(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
    rows: datasets.Rows = None,
    limit: int | None = 20,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure how far attributions move when the blocks' weights are shuffled, from the top down.

    The weights are put back.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: as in `faithfulness`.
        methods: those of `al.attribute`.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        progress: say which column was taken for what, and show a bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> model = al.load("EleutherAI/pythia-70m")
    >>> _ = Path("mine.csv").write_text("text,answer\nThe keys,are")
    >>> [row["randomised"] for row in al.evals.sanity(model, "mine.csv", methods="alti").rows]
    ['top layer', 'top half', 'all']
    """
    methods = chosen(methods, registry.methods("tokens"), ("alti", "alti-logit"), BEST)
    request, subsets = prepare(model, data, rows, limit, progress, reading)
    asked = [question for subset in subsets for question in subset.questions]
    ranked = [
        ~numpy.array(request.vocabulary.tokens(question.row.ids).special) for question in asked
    ]
    skipped = sum((subset.skipped for subset in subsets), Counter())
    name = subsets[0].name if len(subsets) == 1 else f"{len(subsets)} files"
    blocks = [
        request.host.find(layer.block)
        for layer in request.host.layers(request.host.wiring.stacks[0])
    ]
    stages = {"top layer": blocks[-1:], "top half": blocks[len(blocks) // 2 :], "all": blocks}

    def attributions(method: Any) -> list[Any]:
        scored = zip(attribute.score(request, asked, method), ranked, strict=True)
        bar.update(len(asked))
        return [scores.double().numpy()[kept] for scores, kept in scored]

    table = []
    with samples.bar(len(asked) * len(methods) * (1 + len(stages)), "sanity", progress) as bar:
        before = {label: attributions(method) for label, method in methods.items()}
        for stage, modules in stages.items():
            with request.host.running(), shuffled(modules):
                after = {label: attributions(method) for label, method in methods.items()}
            for label in methods:
                pairs = list(zip(before[label], after[label], strict=True))
                values = zip(*(_compare(*pair) for pair in pairs), strict=True)
                estimates = dict(zip(_MEASURES, map(statistics.mean, values), strict=True))
                table.append(
                    score_row(label, name, estimates, len(pairs), skipped, randomised=stage)
                )

    notes = [
        "change is |before - after| / (|before| + |after|), summed over tokens: 0 for a method "
        "that ignores the weights. A rank correlation that stays high shows an order that comes "
        "from the architecture."
    ]
    table.sort(key=lambda row: list(methods).index(row["method"]))
    return Table("Randomised weights", request.host.name, _MEASURES, table, [], notes)


def _compare(a: Any, b: Any) -> tuple[float, float]:
    size = abs(a).sum() + abs(b).sum()
    same_order = statistics.correlation(statistics.ranks(a), statistics.ranks(b))
    return same_order if len(a) > 1 else 1.0, float(abs(a - b).sum() / size) if size else 0.0


@contextmanager
def shuffled(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Shuffle some weights for the time of the block.

    A shuffle keeps each weight's scale. The real tensors are set aside, never written to.
    """
    generator = torch.Generator().manual_seed(0)
    real = {weight: weight.data for module in modules for weight in module.parameters()}
    try:
        for weight, data in real.items():
            order = torch.randperm(data.numel(), generator=generator, device="cpu").to(data.device)
            weight.data = data.flatten()[order].view(data.shape)
        yield
    finally:
        for weight, data in real.items():
            weight.data = data
