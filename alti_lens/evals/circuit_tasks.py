"""Read or generate the pairs of clean and corrupted prompts on which circuits are found."""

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
from ..text.chats import Chat
from ..text.vocabulary import Vocabulary
from ..trace import Metric
from . import datasets
from .datasets import TaskFile

_SIDES = ("clean", "corrupted")
_NOUNS = "author pilot farmer doctor teacher singer officer senator manager guard student painter"
_PREPOSITIONS = ("near the", "behind the", "next to the", "in front of the")
_VERBS = (("is", "are"), ("was", "were"), ("has", "have"))


@dataclass(frozen=True)
class TaskPairs:
    """A task's prompts and objective, as the arguments of `al.circuit`."""

    clean: list[str | Chat]
    corrupted: list[str | Chat] | None
    objective: dict[str, Any]  # The arguments of `al.circuit` that say what is explained.
    unequal: int = 0  # How many pairs were left out, because their prompts differ in length.

    def every_other(self, start: int) -> "TaskPairs":
        """Return the even rows for a `start` of 0, and the odd ones for 1."""
        objective = {name: values[start::2] for name, values in self.objective.items()}
        return TaskPairs(
            self.clean[start::2], self.corrupted and self.corrupted[start::2], objective
        )


def agreement(vocabulary: Vocabulary, count: int) -> TaskFile:
    """Generate a subject-verb agreement task. Corrupting a prompt changes the subject's number."""
    # Patching goes by position, so the two forms of a noun must have as many tokens.
    encode = vocabulary.encode_without_specials
    nouns = [noun for noun in _NOUNS.split() if len(encode(f" {noun}")) == len(encode(f" {noun}s"))]
    if len(nouns) < 2:
        raise AltiError(
            "This tokenizer splits our plurals, so give a task of your own as the data."
        )
    rng = random.Random(0)
    records = []
    for k in range(count):
        subject, distractor = rng.sample(nouns, 2)
        is_plural = rng.random() < 0.5
        rest = f"{rng.choice(_PREPOSITIONS)} {distractor}{rng.choice(['', 's'])}"
        verbs = rng.choice(_VERBS)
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
    """Read a file of pairs. Refuse incomplete rows, and unused columns that may be needed."""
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
    columns: dict[str, list[Any]] = defaultdict(list)
    unequal = []
    for k, record in enumerate(file.records):
        year = years[k] if years else None
        try:
            row = _arguments(reader, record, year)
            prompts = [row[side] for side in _SIDES if side in row]
            lengths = {len(inputs.encode_single(vocabulary, prompt).ids) for prompt in prompts}
        except AltiError as error:
            raise AltiError(f"{record.where}: {error}") from error
        if len(lengths) > 1:
            unequal.append(record.where)
            continue
        for name, value in row.items():
            columns[name].append(value)
    if unequal and not (skip_unequal and columns):
        remedy = ""
        if columns:
            remedy = ", or leave them out with --skip-unequal (in Python, `skip_unequal`)"
        raise AltiError(
            f"In {len(unequal)} of {len(file.records)} pairs the two prompts differ in their "
            f"number of tokens, first at {unequal[0]}. Patching goes by position, so swap words "
            f"of equal length{remedy}."
        )
    return TaskPairs(
        columns.pop("clean"), columns.pop("corrupted", None), dict(columns), len(unequal)
    )


def _arguments(reader: cells.Reader, record: Record, year: int | None) -> dict[str, Any]:
    """Return one row's prompts and objective."""
    answers: tuple[cells.Answer, cells.Answer] = None, None
    if year is None:
        context = record.values["clean"]
        if cells.chat(record, "clean"):
            context = "\n"  # The answer to a chat starts a new line.
        answers = reader.answers(record, context)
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
    """Return each row's year if this is the greater-than task (Hanna et al. 2023), or else [].

    Such a prompt reads "The war lasted from the year 1732 to the year 17", and its answer is 32.
    """
    if "incorrect" in file.layout.found.taken or file.layout.ids is not None:
        return []
    years, exceptions = [], []
    for record in file.records:
        prompt = record.values["clean"]
        century = prompt.rstrip()[-2:]
        answer = datasets.text(record, "answer").strip()
        is_year = answer and re.fullmatch(r"\d{3,4}", century + answer)
        if is_year and f"{century}{int(answer):02d}" in prompt:
            years.append(int(answer))
        else:
            exceptions.append(record.where)
    if not exceptions:
        return years
    if len(years) >= len(exceptions):
        raise AltiError(
            f"{exceptions[0]}: the answer is not the prompt's first year, as it is in other rows. "
            "Mend it, or give --ids or --no-ids if this is not the greater-than task."
        )
    return []


def _greater_than(vocabulary: Vocabulary, year: int) -> Metric:
    """Return the metric: the probability of later two-digit years minus that of the others."""
    years = [vocabulary.encode_without_specials(f"{k:02d}") for k in range(100)]
    if any(len(ids) > 1 for ids in years):
        raise AltiError("The greater-than task needs a token for each two digits, as GPT-2 has.")
    ids = [id for (id,) in years]

    def later_minus_earlier(logits: Tensor) -> Tensor:
        probabilities = logits.softmax(-1)[ids]
        return probabilities[year + 1 :].sum() - probabilities[: year + 1].sum()

    return later_minus_earlier
