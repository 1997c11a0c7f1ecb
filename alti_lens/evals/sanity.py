"""The sanity check: does an explanation depend on what the model has learned?

After Adebayo et al. (2018), "Sanity Checks for Saliency Maps".

1. Score the tokens of each text with each method.
2. Shuffle the weights of the top layer, of the top half of the layers, and of all layers in turn.
3. Score the tokens again, and compare with step 1: by rank correlation, and by relative change.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Unpack

import numpy
import torch
from torch import nn

from ..methods import registry
from ..methods.tokens import attribution
from ..tables import roles
from . import datasets, samples, statistics
from .evidence import BEST
from .faithfulness import load_subsets
from .scoreboard import MethodChoice, MethodChoices, Table, choose_methods, score_row
from .statistics import Array

_MEASURES = ("rank_correlation", "change")


def sanity(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    rows: datasets.Rows = None,
    limit: int | None = 20,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure how far attributions move when the blocks' weights are shuffled, from the top down.

    The weights are restored afterwards.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: as in `faithfulness`.
        methods: those of `al.attribute`.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        progress: report the role of each column, and show a progress bar.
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
    methods = choose_methods(methods, registry.methods("tokens"), ("alti", "alti-logit"), BEST)
    request, subsets = load_subsets(model, data, rows, limit, progress, reading)
    questions = [question for subset in subsets for question in subset.questions]
    is_ranked = [
        ~numpy.array(request.vocabulary.tokens(question.row.ids).special) for question in questions
    ]
    skipped = sum((subset.skipped for subset in subsets), Counter())
    subset_name = subsets[0].name if len(subsets) == 1 else f"{len(subsets)} files"
    host = request.host
    blocks = [host.find(layer.block) for layer in host.layers(host.wiring.stacks[0])]
    stages = {"top layer": blocks[-1:], "top half": blocks[len(blocks) // 2 :], "all": blocks}

    def attributions(method: MethodChoice) -> list[Array]:
        """Return each question's token scores, without the special tokens."""
        scored = zip(attribution.score(request, questions, method), is_ranked, strict=True)
        bar.update(len(questions))
        return [scores.double().numpy()[mask] for scores, mask in scored]

    table = []
    total = len(questions) * len(methods) * (1 + len(stages))
    with samples.progress_bar(total, "sanity", progress) as bar:
        before = {name: attributions(method) for name, method in methods.items()}
        for stage, modules in stages.items():
            with host.running(), shuffled(modules):
                after = {name: attributions(method) for name, method in methods.items()}
            for name in methods:
                pairs = list(zip(before[name], after[name], strict=True))
                estimates = {
                    "rank_correlation": statistics.mean([_rank_correlation(*p) for p in pairs]),
                    "change": statistics.mean([_relative_change(*p) for p in pairs]),
                }
                table.append(
                    score_row(name, subset_name, estimates, len(pairs), skipped, randomised=stage)
                )

    notes = [
        "change is |before - after| / (|before| + |after|), summed over tokens: 0 for a method "
        "that ignores the weights. A rank correlation that stays high shows an order that comes "
        "from the architecture."
    ]
    table.sort(key=lambda row: list(methods).index(row["method"]))
    return Table("Randomised weights", request.host.name, _MEASURES, table, [], notes)


def _rank_correlation(before: Array, after: Array) -> float:
    if len(before) <= 1:
        return 1.0  # A single token cannot change its rank.
    return statistics.correlation(statistics.ranks(before), statistics.ranks(after))


def _relative_change(before: Array, after: Array) -> float:
    size = abs(before).sum() + abs(after).sum()
    if not size:
        return 0.0
    return float(abs(before - after).sum() / size)


@contextmanager
def shuffled(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Shuffle the entries of each of the modules' parameters, within a `with` block.

    A shuffle keeps each parameter's scale. The original tensors are set aside, never written to.
    """
    generator = torch.Generator().manual_seed(0)
    originals = {weight: weight.data for module in modules for weight in module.parameters()}
    try:
        for weight, data in originals.items():
            order = torch.randperm(data.numel(), generator=generator, device="cpu").to(data.device)
            weight.data = data.flatten()[order].view(data.shape)
        yield
    finally:
        for weight, data in originals.items():
            weight.data = data
