"""Pairs of clean and corrupted prompts, from a file or of our own making."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import AltiError
from ..tables import Record, cells, roles
from ..tables.layout import is_blank
from ..text import inputs
from ..text.vocabulary import Vocabulary
from ..trace import Metric
from . import datasets
from .datasets import TaskFile

_SIDES = ("clean", "corrupted")
_NOUNS = "author pilot farmer doctor teacher singer officer senator manager guard student painter"
_LINKS = ("near the", "behind the", "next to the", "in front of the")
_VERBS = (("is", "are"), ("was", "were"), ("has", "have"))


@dataclass(frozen=True)
class TaskPairs:
    clean: list[Any]  # Each a text or a chat.
    corrupted: list[Any] | None
    objective: dict[str, Any]  # The arguments of `al.circuit` that say what is explained.
    unequal: int = 0  # How many pairs were left out, because their prompts differ in length.

    def every_other(self, start: int) -> "TaskPairs":
        """Return the even rows for a `start` of 0, and the odd ones for 1."""
        objective = {name: values[start::2] for name, values in self.objective.items()}
        return TaskPairs(
            self.clean[start::2], self.corrupted and self.corrupted[start::2], objective
        )


def agreement(vocabulary: Vocabulary, count: int) -> TaskFile:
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
    return TaskFile(roles.layout(roles.CIRCUIT), records)


def read(path: Path, limit: int | None, progress: bool, reading: roles.ReadOptions) -> TaskFile:
    """Read a file of pairs, and refuse it if a column that may be needed would go unused."""
    layout = roles.layout(roles.CIRCUIT, **reading)
    file = datasets.read(path, layout, None, limit, progress)
    layout.refuse_doubts(("corrupted", *cells.ANSWERS), file.records)
    for role in layout.found.taken:
        for record in file.records:
            if role not in record.values:
                raise AltiError(f"{record.where} has no {role}, as other rows do. Add it.")
            if role not in cells.ANSWERS and is_blank(record.values[role]):
                raise AltiError(f"{record.where}: the {role} is blank. Fill it in.")
    return file


def pairs(vocabulary: Vocabulary, file: TaskFile, skip_unequal: bool) -> TaskPairs:
    """Turn a file's rows into the arguments of `al.circuit`."""
    years = _years(file)
    reader = cells.Reader(vocabulary, file.layout.verbatim)
    if not years:
        reader = cells.Reader.of(vocabulary, file.layout, file.records, has_tokens=True)
    columns, unequal = defaultdict[str, list[Any]](list), []
    for k, record in enumerate(file.records):
        try:
            row = _arguments(reader, record, years[k] if years else None)
            prompts = [row[side] for side in _SIDES if side in row]
            lengths = {len(inputs.one(vocabulary, prompt).ids) for prompt in prompts}
        except AltiError as error:
            raise AltiError(f"{record.where}: {error}") from error
        if len(lengths) > 1:
            unequal.append(record.where)
            continue
        for name, value in row.items():
            columns[name].append(value)
    if unequal and not (skip_unequal and columns):
        remedy = ", or leave them out with --skip-unequal (in Python, `skip_unequal`)"
        raise AltiError(
            f"In {len(unequal)} of {len(file.records)} pairs the two prompts differ in their "
            f"number of tokens, first at {unequal[0]}. Patching goes by position, so swap words "
            f"of equal length{remedy if columns else ''}."
        )
    return TaskPairs(
        columns.pop("clean"), columns.pop("corrupted", None), dict(columns), len(unequal)
    )


def _arguments(reader: cells.Reader, record: Record, year: int | None) -> dict[str, Any]:
    """Return one row's prompts and objective."""
    answers: tuple[cells.Answer, cells.Answer] = None, None
    if year is None:
        before = "\n" if cells.chat(record, "clean") else record.values["clean"]
        answers = reader.answers(record, before)
    row: dict[str, Any] = {
        side: cells.chat(record, side) or reader.prompt(record.values[side], answers)
        for side in _SIDES
        if side in record.values
    }
    if year is not None:
        return row | {"metric": _greater_than(reader.vocabulary, year)}
    named = zip(("answer_tokens", "incorrect_tokens"), answers, strict=True)
    return row | {name: answer for name, answer in named if answer is not None}


def _years(file: TaskFile) -> list[int]:
    """Return each row's year if this is the greater-than task (Hanna et al. 2023), or else none.

    Its prompts end with a century, and its only answer is the year that they name before.
    """
    if "incorrect" in file.layout.found.taken or file.layout.ids is not None:
        return []
    years, odd = [], []
    for record in file.records:
        century, cell = record.values["clean"].rstrip()[-2:], datasets.text(record, "answer")
        is_year = re.fullmatch(r"\d{3,4}", century + cell.strip()) and cell.strip()
        if is_year and f"{century}{int(cell):02d}" in record.values["clean"]:
            years.append(int(cell))
        else:
            odd.append(record.where)
    if len(years) >= len(odd) > 0:
        raise AltiError(
            f"{odd[0]}: the answer is not the prompt's first year, as it is in other rows. Mend "
            "it, or give --ids or --no-ids if this is not the greater-than task."
        )
    return [] if odd else years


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
