"""Does the prediction follow the tokens that an explanation ranks first? (Ferrando et al. 2022)"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy
import torch
from torch import Tensor

from ..errors import AltiError
from ..host.interventions import outputs
from ..methods import choice, registry
from ..request.questions import Objective, Question
from ..request.request import Request
from ..tables import roles
from ..text.positions import Row
from . import datasets, ranking, samples, statistics
from .scoreboard import Table, chosen, score_row
from .statistics import Array

PERCENTS = (0, 1, 5, 10, 20, 50)
_MEASURES = ("comprehensiveness", "sufficiency")
_PUBLISHED = {
    "alti": (0.332, 0.034),
    "integrated-gradients": (0.295, 0.048),
    "gradient-norm": (0.230, 0.066),
    "attention-rollout": (0.152, 0.147),
}


def faithfulness(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure comprehensiveness (higher is better), sufficiency (lower) and their curves.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a file or folder with a column text, and for a language model perhaps answer and
            incorrect. By default SST-2 for a classifier, and BLiMP for a decoder.
        methods: those of `al.attribute`, or "best". By default the paper's.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        progress: say which column was taken for what, and show a bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> _ = Path("mine.csv").write_text("text,answer\nThe keys,are")
    >>> al.evals.faithfulness(al.load("gpt2"), "mine.csv", methods="alti").measures
    ('comprehensiveness', 'sufficiency')
    """
    chosen(
        methods, registry.methods("tokens"), (), ""
    )  # A wrong name should not wait for the model.
    request, subsets = prepare(model, data, rows, limit, progress, reading)
    is_decoder = request.host.kind == "decoder"
    default = ["alti-logit", "logit", "erasure", "gradient-norm"] if is_decoder else _PUBLISHED
    best = choice.best_for_tokens(request.host)
    methods = chosen(methods, registry.methods("tokens"), [*default, "random"], best)
    public = (
        []
        if is_decoder
        else [
            p.stem
            for p in datasets.locate(data, ["sst2"])
            if p.stem == "test" and datasets.is_public(p)
        ]
    )
    known: dict[tuple[Any, ...], float] = {}

    def judge(subset: samples.Subset, start: int, scores: list[Tensor]) -> list[Array]:
        return list(curves(request, subset.questions[start : start + len(scores)], scores, known))

    table, summary = [], []
    for name, method in methods.items():
        estimated = []
        for subset, values in ranking.judged(request, name, method, subsets, judge, 128, progress):
            drops = numpy.reshape(values, (-1, 2, len(PERCENTS)))
            estimates = {
                m: statistics.mean(u) for m, u in zip(_MEASURES, areas(drops), strict=True)
            }
            published = _PUBLISHED.get(name, ()) if subset.name in public and request.paper else ()
            table.append(
                score_row(name, subset.name, estimates, len(drops), subset.skipped, published)
            )
            for k, kind in enumerate(("deletion", "insertion")):
                means = drops[:, k].mean(0).tolist() if values else []
                table[-1][f"{kind}_curve"] = dict(zip(map(str, PERCENTS), means, strict=False))
            estimated.append((subset, estimates))
        summary += ranking.mean_rows(name, estimated)

    notes = ["Higher comprehensiveness and lower sufficiency are better."]
    if any(row["published"] for row in table):
        notes.append("Published figures are for DistilBERT on SST-2 (Ferrando et al. 2022).")
    table.sort(key=lambda row: [subset.name for subset in subsets].index(row["subset"]))
    return Table("Faithfulness", request.host.name, _MEASURES, table, summary, notes)


def prepare(
    model: Any,
    data: datasets.Data,
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> tuple[Request, list[samples.Subset]]:
    if data is not None:
        datasets.locate(data, ("sst2", "blimp"))
    request = samples.begin(model)
    if request.host.kind == "encoder-decoder" or request.host.task.picks_positions:
        raise AltiError("This test is for sentence classifiers, decoders and masked models.")
    is_decoder = request.host.kind == "decoder"
    request = replace(
        request, paper=request.paper and not is_decoder
    )  # The paper tests classifiers.
    paths = datasets.locate(data, ["blimp" if is_decoder else "sst2"])
    files = samples.texts(paths, roles.PROMPTS, rows, limit, progress, reading)
    # With a BOS, a decoder still has an input when every word is gone.
    subsets = [samples.subset(request, *item, is_decoder or None) for item in files.items()]
    samples.require_rows(subsets)
    return request, subsets


def curves(
    request: Request,
    asked: Sequence[Question],
    scores: Sequence[Tensor],
    known: dict[tuple[Any, ...], float],
) -> Array:
    """Give the answer's probability by question, by deleting or keeping, and by percentage."""
    trials = []
    for question, values in zip(asked, scores, strict=True):
        ids = question.row.ids
        special = request.vocabulary.tokens(ids).special
        order = [k for k in values.argsort(descending=True, stable=True).tolist() if not special[k]]
        counts = [-(-percent * len(order) // 100) for percent in PERCENTS]
        for gone in [*(set(order[:n]) for n in counts), *(set(order[n:]) for n in counts)]:
            kept = tuple(id for k, id in enumerate(ids) if k not in gone)
            trials.append((kept, question.goal.answer, question.goal.incorrect))

    new = [trial for trial in dict.fromkeys(trials) if trial not in known]
    rows = [Row(list(ids)) for ids, *_ in new]
    has_classes = not request.host.task.has_vocabulary
    for group, model_inputs in request.trials([{request.last: row} for row in rows], "deleting"):
        positions = [0 if has_classes else request.prediction(rows[k].ids) for k in group]
        with torch.no_grad():
            batch = outputs.activation(request.host, model_inputs, [[p] for p in positions])[:, 0]
        for k, logits in zip(group, batch, strict=True):
            _, answer, incorrect = new[k]
            if incorrect is None or has_classes:
                known[new[k]] = float(logits.softmax(0)[list(Objective(0, answer).terms)].sum())
            else:
                known[new[k]] = float(Objective(0, answer, incorrect)(logits).sigmoid())
    return numpy.array([known[trial] for trial in trials]).reshape(len(asked), 2, len(PERCENTS))


def areas(drops: Array) -> tuple[Array, Array]:
    """Sum up the curves as the authors do: running extremes, and five drops divided by six."""
    whole = drops[:, 0, :1]
    deleted = numpy.minimum.accumulate(drops[:, 0], 1)
    kept = numpy.maximum.accumulate(drops[:, 1], 1)
    return (whole - deleted[:, 1:]).sum(1) / 6, (whole - kept[:, 1:]).sum(1) / 6
