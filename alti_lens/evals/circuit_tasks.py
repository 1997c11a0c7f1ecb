"""Pairs of clean and corrupted prompts, from a file or of our own making."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import AltiError
from ..tables import Layout, Record
from ..text.inputs import spaced
from ..text.vocabulary import Vocabulary
from ..trace import Metric
from . import datasets

_COLUMNS = {
    **{
        name: name
        for name in ("clean", "corrupted", "corrupted_hard", "correct_idx", "incorrect_idx")
    },
    **{name: name for name in ("answer", "incorrect")},
}
_NOUNS = "author pilot farmer doctor teacher singer officer senator manager guard student painter"
_LINKS = ("near the", "behind the", "next to the", "in front of the")
_VERBS = (("is", "are"), ("was", "were"), ("has", "have"))


@dataclass(frozen=True)
class Pairs:
    clean: list[str]
    corrupted: list[str] | None
    objective: dict[str, Any]  # The arguments of `al.circuit` that say what is explained.


def agreement(vocabulary: Vocabulary, count: int) -> list[Record]:
    """Make prompts whose verb agrees with a distant subject, each in both numbers."""
    draw, records = random.Random(0), []
    # Patching goes by position, so the two forms of a noun must be equally long.
    size = vocabulary.bare
    nouns = [noun for noun in _NOUNS.split() if len(size(f" {noun}")) == len(size(f" {noun}s"))]
    if len(nouns) < 2:
        raise AltiError(
            "This tokenizer splits our plurals, so give a task of your own as the data."
        )
    for k in range(count):
        (subject, other), is_plural = draw.sample(nouns, 2), draw.random() < 0.5
        rest, verbs = f"{draw.choice(_LINKS)} {other}{draw.choice(['', 's'])}", draw.choice(_VERBS)
        prompts = f"The {subject} {rest}", f"The {subject}s {rest}"
        values = {
            "clean": prompts[is_plural],
            "corrupted": prompts[not is_plural],
            "answer": verbs[is_plural],
            "incorrect": verbs[not is_plural],
        }
        records.append(Record(f"row {k}", values))
    return records


def read(path: Path, rows: datasets.Rows = None, limit: int | None = None) -> list[Record]:
    return datasets.read(path, Layout(_COLUMNS, ("clean",)), rows, limit)


def pairs(vocabulary: Vocabulary, records: Sequence[Record]) -> Pairs:
    """Read rows with the columns of `alti-lens circuit`, or of Hanna et al.'s (2024) files."""
    present = records[0].values.keys()

    def column(name: str) -> list[str]:
        cells = [datasets.text(record, name) for record in records]
        if blank := next(
            (r for r, cell in zip(records, cells, strict=True) if not cell.strip()), None
        ):
            raise AltiError(f"{blank.where}: the {name} is blank. Fill it in.")
        return cells

    def ids(name: str) -> list[int]:
        if not all(cell.strip().isdecimal() for cell in column(name)):
            raise AltiError(f"The column {name} must hold whole numbers.")
        return [*map(int, column(name))]

    clean = column("clean")
    twin = next((name for name in ("corrupted_hard", "corrupted") if name in present), None)
    objective: dict[str, Any] = {}
    if {"correct_idx", "incorrect_idx"} <= present:
        objective = {"answer_tokens": ids("correct_idx"), "incorrect_tokens": ids("incorrect_idx")}
    elif "correct_idx" in present:
        if not all(
            f"{text[-2:]}{year:02d}" in text
            for text, year in zip(clean, ids("correct_idx"), strict=True)
        ):
            raise AltiError("The file has correct_idx and no incorrect_idx. Add that column.")
        objective = {"metric": [_greater_than(vocabulary, year) for year in ids("correct_idx")]}
    for role in {"answer", "incorrect"} & present:
        cells = zip(column(role), clean, strict=True)
        objective[f"{role}_tokens"] = [spaced(cell, text) for cell, text in cells]
    return Pairs(clean, column(twin) if twin else None, objective)


def _greater_than(vocabulary: Vocabulary, year: int) -> Metric:
    """Give the probability of a later two-digit year, less that of all the others."""
    years = [vocabulary.bare(f"{k:02d}") for k in range(100)]
    if any(len(ids) > 1 for ids in years):
        raise AltiError("The greater-than task needs a token for each two digits, as GPT-2 has.")
    ids = [id for (id,) in years]

    def later_less_earlier(logits: Tensor) -> Tensor:
        chances = logits.softmax(-1)[ids]
        return chances[year + 1 :].sum() - chances[: year + 1].sum()

    return later_less_earlier
