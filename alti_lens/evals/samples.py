"""Turn a file's rows into logits to explain, and count the unusable rows by their reason."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from torch import nn
from tqdm.auto import tqdm

from .. import tables
from ..errors import AltiError
from ..host.adapters import adapt, load_if_lazy
from ..request import readings
from ..request.questions import Answer, Objective, Question
from ..request.request import Request
from ..tables import FileLayout, Record, Role, cells, roles
from ..text import inputs
from ..text.positions import Row
from ..text.tokens import Tokens
from . import datasets

T = TypeVar("T")
# A model, a pipeline that holds one, or a function without arguments that loads one.
ModelOrLoader = nn.Module | Callable[..., object]


class Skip(Exception):
    """Raised to leave a row out. The message is the reason that the table shows."""


@dataclass(frozen=True)
class Subset:
    """One file's usable rows, a question for each, and the number of skipped rows by reason."""

    name: str
    questions: list[Question]
    records: list[Record]
    skipped: Counter[str]


def start_request(model: ModelOrLoader, paper: bool = True) -> Request:
    """Load the model if need be, and return a request for it with `paper=` set.

    If weight processing would change the papers' numbers, the request uses the invariant form.
    """
    request = Request(adapt(load_if_lazy(model)))
    if request.harmful_processing():
        return replace(request, invariant=True)
    return replace(request, paper=paper)


def progress_bar(total: int, description: str, progress: bool) -> tqdm:
    """Return a bar that counts rows. It appears after a second, and only with `progress`."""
    return tqdm(
        total=total, desc=description, unit="row", delay=1, leave=False, disable=not progress
    )


def chunks(items: Sequence[T], size: int = 256) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def read_texts(
    paths: Sequence[Path],
    task: Sequence[Role],
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> dict[str, datasets.TaskFile]:
    """Read files whose rows have a text, and return each under its name without the suffix."""
    return {
        path.stem: datasets.read(path, _layout(path, task, reading), rows, limit, progress)
        for path in paths
    }


def _layout(path: Path, task: Sequence[Role], reading: roles.ReadOptions) -> FileLayout:
    """Return a file's layout. SST-2 has no header: each line is a sentence and a number."""
    layout = roles.layout(task, **reading)
    if path.suffix.lower() == ".tsv" and not layout.required and layout.header_row is None:
        lines = tables.lines.read_lines(path, layout.encoding)
        first_line = next((line for line in lines if line.strip()), "")
        if re.fullmatch(r"[^\t]+\t\d+\s*", first_line):
            return replace(layout, quotes=bool(layout.quotes), headless=("text", "label"))
    return layout


def make_subset(
    request: Request,
    name: str,
    file: datasets.TaskFile,
    bos: bool | None,
    check: Callable[[Question, Record], object] | None = None,
) -> Subset:
    """Make a question of each usable row of a file. `check` may raise `Skip` to leave a row out."""
    has_vocabulary = request.host.task.has_vocabulary
    if has_vocabulary:
        file.layout.refuse_doubts(cells.ANSWERS, file.records)
    reader = cells.Reader.of(request.vocabulary, file.layout, file.records, has_vocabulary)
    questions, records = [], []
    skipped: Counter[str] = Counter()
    for record in file.records:
        try:
            question = _question(request, reader, record, bos)
            if check:
                check(question, record)
        except Skip as reason:
            skipped[str(reason)] += 1
        else:
            questions.append(question)
            records.append(record)
    # A row without an answer gets the model's prediction. A class is contrasted with the runner-up.
    questions = readings.with_answers(request, questions, runner_up=not has_vocabulary)
    return Subset(name, questions, records, skipped)


def require_rows(subsets: Sequence[Subset]) -> None:
    """Raise an error that lists the reasons if every row was skipped."""
    if not any(subset.questions for subset in subsets):
        reasons = sum((subset.skipped for subset in subsets), Counter[str]())
        raise AltiError(f"No row can be evaluated: {'; '.join(reasons)}. Check the data.")


def covering(tokens: Tokens, phrase: str) -> list[bool]:
    """Return for each token whether it overlaps an occurrence of the phrase as whole words."""
    phrase = phrase.strip()
    if not phrase:
        return [False] * len(tokens.pieces)
    pieces = [
        "" if special else piece
        for piece, special in zip(tokens.pieces, tokens.special, strict=True)
    ]
    matches = re.finditer(rf"(?<!\w){re.escape(phrase)}(?!\w)", "".join(pieces))
    spans = [match.span() for match in matches]
    ends = accumulate(map(len, pieces))
    covered = []
    for piece, end, special in zip(pieces, ends, tokens.special, strict=True):
        overlaps = any(end - len(piece) < stop and end > start for start, stop in spans)
        covered.append(overlaps and not special)
    return covered


def _question(request: Request, reader: cells.Reader, record: Record, bos: bool | None) -> Question:
    """Return the input and the objective of one row, or raise `Skip`."""
    host, vocabulary = request.host, request.vocabulary
    text = datasets.text(record, "text")
    if not text.strip():
        raise Skip("the text is empty")
    answers: tuple[cells.Answer, cells.Answer] = None, None
    if host.task.has_vocabulary:
        try:
            answers = reader.answers(record, text)
        except AltiError as error:
            reason = str(error).partition(". ")[0]
            raise Skip(reason[0].lower() + reason[1:]) from error

    if not reader.verbatim:
        text = text.lstrip()
    text = reader.prompt(text, answers)
    is_decoder = host.kind == "decoder"
    ids = vocabulary.prompt(text, bos) if is_decoder else vocabulary.sentence(text, None).ids
    if host.n_ctx is not None and len(ids) > host.n_ctx:
        raise Skip("the text is longer than the context")
    inputs.check(vocabulary, ids, record.where)
    pos = request.prediction(ids)
    question = Question(Row(ids), [Objective(pos)])
    if not host.task.has_vocabulary:
        return question
    if host.kind == "encoder" and ids.count(vocabulary.special_id("mask") or -1) != 1:
        raise Skip("a masked model needs exactly one mask in the text")

    # A decoder's answer follows the token at `pos`. A masked model's answer replaces that token.
    context = ids[: pos + 1] if is_decoder else ids[:pos]
    answer, incorrect = (_answer_ids(request, context, cell, record.where) for cell in answers)
    if answer is None:
        return question
    if answer == incorrect:
        raise Skip("both words start with the same token")
    return replace(question, objectives=[Objective(pos, answer, incorrect)])


def _answer_ids(request: Request, context: list[int], answer: cells.Answer, where: str) -> Answer:
    """Return the id that starts an answer, as the papers do. A set of answers has a set of ids."""
    if answer is None:
        return None
    if not isinstance(answer, set):
        return _first_token(request, context, answer, where)
    ids = frozenset(_first_token(request, context, item, where) for item in answer)
    if len(ids) > 1:
        return ids
    return next(iter(ids))


def _first_token(request: Request, context: list[int], answer: str | int, where: str) -> int:
    """Return the id of a word's first token after the context, or check an id and return it."""
    if not isinstance(answer, str):
        inputs.check(request.vocabulary, [answer], f"{where}: the answer")
        return answer
    if request.host.kind != "decoder":
        answer = f" {answer}"
    ids = request.vocabulary.after(context, answer)
    if not ids:
        raise Skip("an answer has no tokens")
    return ids[0]
