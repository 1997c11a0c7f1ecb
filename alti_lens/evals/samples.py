"""A file's rows as logits to explain. A row that cannot be one is counted with its reason."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from .. import tables
from ..errors import AltiError
from ..host.adapters import adapt, loaded
from ..request import readings
from ..request.questions import Objective, Question
from ..request.request import Request
from ..tables import FileLayout, Record, Role, cells, roles
from ..text import inputs
from ..text.positions import Row
from ..text.tokens import Tokens
from . import datasets


class Skip(Exception):
    """The reason that a row is left out."""


@dataclass(frozen=True)
class Subset:
    name: str
    questions: list[Question]
    records: list[Record]
    skipped: Counter[str]


def begin(model: Any, paper: bool = True) -> Request:
    """Start a call in the papers' form, unless the weights have been processed."""
    request = Request(adapt(loaded(model)))
    if request.harmful_processing():
        return replace(request, invariant=True)
    return replace(request, paper=paper)


def bar(total: int, doing: str, progress: bool) -> tqdm:
    return tqdm(total=total, desc=doing, unit="row", delay=1, leave=False, disable=not progress)


def chunks(items: Sequence[Any], size: int = 256) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def texts(
    paths: Sequence[Path],
    task: Sequence[Role],
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> dict[str, datasets.TaskFile]:
    """Read files whose rows have a text, and return them by name."""
    return {
        path.stem: datasets.read(path, _layout(path, task, reading), rows, limit, progress)
        for path in paths
    }


def _layout(path: Path, task: Sequence[Role], reading: roles.ReadOptions) -> FileLayout:
    """Describe a file's columns. SST-2 has no header: each line is a sentence and a number."""
    layout = roles.layout(task, **reading)
    if path.suffix.lower() == ".tsv" and not layout.required and layout.header_row is None:
        lines = tables.lines.raw(path, layout.encoding)
        first = next((line for line in lines if line.strip()), "")
        if re.fullmatch(r"[^\t]+\t\d+\s*", first):
            return replace(layout, quotes=bool(layout.quotes), headless=("text", "label"))
    return layout


def subset(
    request: Request, name: str, file: datasets.TaskFile, bos: bool | None, check: Any = None
) -> Subset:
    asked, kept, skipped = [], [], Counter[str]()
    has_tokens = request.host.task.has_vocabulary
    if has_tokens:
        file.layout.refuse_doubts(cells.ANSWERS, file.records)
    reader = cells.Reader.of(request.vocabulary, file.layout, file.records, has_tokens)
    for record in file.records:
        try:
            question = _question(request, reader, record, bos)
            if check:
                check(question, record)
        except Skip as reason:
            skipped[str(reason)] += 1
        else:
            asked.append(question)
            kept.append(record)
    # Without an answer, the model's own is explained; a class against the next likeliest.
    asked = readings.with_answers(request, asked, runner_up=not request.host.task.has_vocabulary)
    return Subset(name, asked, kept, skipped)


def require_rows(subsets: Sequence[Any]) -> None:
    if not any(subset.questions for subset in subsets):
        reasons = sum((subset.skipped for subset in subsets), Counter[str]())
        raise AltiError(f"No row can be evaluated: {'; '.join(reasons)}. Check the data.")


def covering(tokens: Tokens, phrase: str) -> list[bool]:
    """Give the tokens of every occurrence of a phrase as whole words."""
    pieces = [
        "" if special else p for p, special in zip(tokens.pieces, tokens.special, strict=True)
    ]
    ends = list(accumulate(map(len, pieces)))
    hits = re.finditer(rf"(?<!\w){re.escape(phrase.strip())}(?!\w)", "".join(pieces))
    spans = [hit.span() for hit in hits if phrase.strip()]
    return [
        any(end - len(piece) < stop and end > start for start, stop in spans) and not special
        for piece, end, special in zip(pieces, ends, tokens.special, strict=True)
    ]


def _question(request: Request, reader: cells.Reader, record: Record, bos: bool | None) -> Question:
    host, text = request.host, datasets.text(record, "text")
    if not text.strip():
        raise Skip("the text is empty")
    try:
        answers = reader.answers(record, text) if host.task.has_vocabulary else (None, None)
    except AltiError as error:
        reason = str(error).partition(". ")[0]
        raise Skip(reason[0].lower() + reason[1:]) from error
    text = reader.prompt(text if reader.verbatim else text.lstrip(), answers)
    vocabulary = request.vocabulary
    is_decoder = host.kind == "decoder"
    ids = vocabulary.prompt(text, bos) if is_decoder else vocabulary.sentence(text, None).ids
    if host.n_ctx is not None and len(ids) > host.n_ctx:
        raise Skip("the text is longer than the context")
    inputs.check(vocabulary, ids, record.where)
    question = Question(Row(ids), [Objective(request.prediction(ids))])
    if not host.task.has_vocabulary:
        return question
    if host.kind == "encoder" and ids.count(vocabulary.special_id("mask") or -1) != 1:
        raise Skip("a masked model needs exactly one mask in the text")
    context = ids[: question.goal.pos + is_decoder]
    answer, incorrect = (_first_token(request, context, one, record.where) for one in answers)
    if answer is None:
        return question
    if answer == incorrect:
        raise Skip("both words start with the same token")
    return replace(question, objectives=[Objective(question.goal.pos, answer, incorrect)])


def _first_token(request: Request, context: list[int], answer: cells.Answer, where: str) -> Any:
    """Return the id that starts an answer, as the papers do. A set gives a set of ids."""
    if isinstance(answer, set):
        ids = frozenset(_first_token(request, context, item, where) for item in answer)
        return ids if len(ids) > 1 else next(iter(ids))
    if isinstance(answer, str):
        word = answer if request.host.kind == "decoder" else f" {answer}"
        first = request.vocabulary.after(context, word)[:1]
        if not first:
            raise Skip("an answer has no tokens")
        return first[0]
    if answer is not None:
        inputs.check(request.vocabulary, [answer], f"{where}: the answer")
    return answer
