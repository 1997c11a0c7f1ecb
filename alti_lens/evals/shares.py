"""The test of shares: do a method's scores match how much each part of a text matters?

1. Draw windows of one length from the data, and cut each window into four quarters.
2. Replace one quarter by other text, and measure how far the last position's final hidden state
   moves. The four distances, scaled to sum to 1, are the true shares.
3. Sum a method's absolute scores over each quarter, and scale the sums likewise.
4. Report the mean absolute difference between the method's shares and the true ones.

The first and the last token are never replaced and belong to no quarter: the first is the attention
sink, and the last is the position that is explained.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Unpack

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_count
from ..host.adapters import adapt, load_if_lazy
from ..methods import registry
from ..methods.tokens import attribution
from ..request import readings
from ..request.questions import Objective, Question
from ..request.request import Request, in_order
from ..tables import roles
from ..text.positions import Row
from . import citation_cases, datasets, samples, statistics
from .scoreboard import MethodChoice, MethodChoices, ScoreRow, Table, choose_methods, score_row

_PAPERS_ALTI, _TRUTH = "alti-paper", "truth"
_DEFAULT = ("alti", _PAPERS_ALTI, "attention-rollout")
_QUARTERS = ("first", "second", "third", "fourth")
_LENGTHS = (32, 256)
_WINDOWS = 30
_SHORTEST = 6  # tokens: one for each quarter, the first and the last


def shares(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    lengths: Sequence[int] = _LENGTHS,
    rows: datasets.Rows = None,
    limit: int | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    """Compare each quarter's share of a text with the effect of really replacing that quarter.

    Args:
        model: a decoder, or a function that loads one once the data has been checked.
        data: a file with the column text, or one in SQuAD's format. Its texts are joined. By
            default SST-2, downloaded once.
        methods: those of `al.attribute`, or "alti-paper", which is "alti" with `paper=True`.
        lengths: the windows' lengths in tokens.
        rows: "even", "odd" or a slice of the file's rows; for SQuAD's format, of its articles.
        limit: how many windows of each length. By default 30.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table` with each method's mean `distance` from the truth, and its four mean shares.

    Raises:
        AltiError: for too little text, a length beyond the context, or a model that is no decoder.

    >>> from pathlib import Path
    >>> _ = Path("mine.txt").write_text(" ".join(f"Room {k} is free." for k in range(20)))
    >>> table = al.evals.shares(al.load("gpt2"), "mine.txt", lengths=[16], limit=2)
    >>> [row["method"] for row in table.rows]
    ['truth', 'alti', 'alti-paper', 'attention-rollout']
    """
    methods = choose_methods(methods, (*registry.methods("tokens"), _PAPERS_ALTI), _DEFAULT, "alti")
    if limit is None:
        limit = _WINDOWS
    check_count("limit", limit)
    texts = _read_texts(data, rows, progress, reading)
    request = Request(adapt(load_if_lazy(model)), progress=progress)
    if request.host.kind != "decoder":
        raise AltiError("The test of shares is for decoder-only models, such as gpt2.")
    ids = [id for text in texts for id in request.vocabulary.encode_without_specials(f"{text}\n\n")]
    for length in lengths:
        _check_length(request, length, len(ids))
    table = [row for length in lengths for row in _table_rows(request, methods, ids, length, limit)]
    notes = ["The distance is the mean absolute error of a window's four shares. Lower is better."]
    return Table("Shares", request.host.name, ("distance", *_QUARTERS), table, [], notes)


def _read_texts(
    data: datasets.Data, rows: datasets.Rows, progress: bool, reading: roles.ReadOptions
) -> list[str]:
    # A JSON file is in SQuAD's format, unless an option describes it as a table.
    if str(data).lower().endswith(".json") and not any(reading.values()):
        (path,) = datasets.locate(data, [])
        return datasets.choose(citation_cases.articles(path), rows, None)
    paths = datasets.locate(data, ["sst2"])
    files = samples.read_texts(paths, roles.TEXTS, rows, None, progress, reading)
    return [datasets.text(record, "text") for file in files.values() for record in file.records]


def _check_length(request: Request, length: int, available: int) -> None:
    """Refuse a length unless it fits the model's context, and fits the data twice."""
    check_count("lengths", length)
    longest = min(request.host.n_ctx or available, available // 2)
    if not _SHORTEST <= length <= longest:
        raise AltiError(
            f"A window of {length} tokens does not fit. It needs at least {_SHORTEST}, and the "
            f"model's context and the data's {available:,} tokens allow {longest}. Choose other "
            "lengths, or give more text."
        )


def _table_rows(
    request: Request, methods: dict[str, MethodChoice], ids: list[int], length: int, count: int
) -> list[ScoreRow]:
    """Return the rows for windows of one length: the truth first, and then each method."""
    windows, others = _windows(request, ids, length, count)
    ends = numpy.linspace(1, length - 1, len(_QUARTERS) + 1).round().astype(int).tolist()
    quarters = [slice(*pair) for pair in pairwise(ends)]
    totals = {_TRUTH: _distances_moved(request, windows, others, quarters)}
    questions = readings.with_answers(
        request, [Question(Row(ids), [Objective(length - 1)]) for ids in windows]
    )
    for name, method in methods.items():
        if method == _PAPERS_ALTI:
            scores = attribution.score(replace(request, paper=True), questions, "alti")
        else:
            scores = attribution.score(request, questions, method)
        sizes = torch.stack(scores).abs()
        totals[name] = torch.stack([sizes[:, quarter].sum(1) for quarter in quarters], 1)

    fractions = {name: sums / sums.sum(1, keepdim=True) for name, sums in totals.items()}
    table = []
    for name, by_quarter in fractions.items():
        columns = {"distance": (by_quarter - fractions[_TRUTH]).abs().mean(1)}
        columns |= zip(_QUARTERS, by_quarter.T, strict=True)
        estimates = {
            measure: statistics.mean(column.numpy()) for measure, column in columns.items()
        }
        table.append(score_row(name, f"{length} tokens", estimates, count, {}))
    return table


def _windows(
    request: Request, ids: list[int], length: int, count: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Draw windows of the text, and for each another one that does not overlap it."""
    rng = random.Random(length)
    bos = request.vocabulary.prompt("", None)
    size = length - len(bos)
    ring = ids + ids[:length]  # The other window may wrap around the end of the text.
    windows, others = [], []
    for _ in range(count):
        start = rng.randrange(len(ids) - size)
        other = (start + rng.randint(size, len(ids) - size)) % len(ids)
        windows.append(bos + ring[start : start + size])
        others.append(bos + ring[other : other + size])
    return windows, others


@torch.no_grad()
def _distances_moved(
    request: Request, windows: list[list[int]], others: list[list[int]], quarters: list[slice]
) -> Float[Tensor, "window quarter"]:
    """Return how far the last position's final hidden state moves when each quarter is replaced."""
    request = replace(request, place=request.host.place("unembed.hook_in"))
    variants = []
    for ids, other in zip(windows, others, strict=True):
        variants.append(ids)
        for quarter in quarters:
            variants.append(ids[: quarter.start] + other[quarter] + ids[quarter.stop :])
    questions = [Question(Row(ids), [Objective(len(ids) - 1)]) for ids in variants]
    states: dict[int, Tensor] = {}
    for group, model_inputs, batch in readings.batches(request, questions, "replacing"):
        states |= zip(group, readings.read(request, model_inputs, batch)[:, 0].cpu(), strict=True)
    by_window = torch.stack(in_order(states)).unflatten(0, (len(windows), -1))
    return (by_window[:, 1:] - by_window[:, :1]).norm(dim=-1)
