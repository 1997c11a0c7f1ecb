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
from ..request.questions import Goal, Question
from ..request.request import Request
from ..tables import Layout, Record
from ..text import inputs
from ..text.positions import Row
from ..text.tokens import Tokens
from . import datasets

COLUMNS = {
    **dict.fromkeys(("one_prefix_prefix", "text", "sentence"), "text"),
    **dict.fromkeys(("one_prefix_word_good", "answer"), "answer"),
    **dict.fromkeys(("one_prefix_word_bad", "incorrect"), "incorrect"),
    **dict.fromkeys(("target", "evidence"), "evidence"),
    "target_phrase": "phrase",
}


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
    data: datasets.Data, sets: Sequence[str], rows: datasets.Rows, limit: int | None
) -> dict[str, list[Record]]:
    """Read rows with a text, and perhaps an answer."""
    return {p.stem: datasets.read(p, _layout(p), rows, limit) for p in datasets.locate(data, sets)}


def _layout(path: Path) -> Layout:
    """Describe a file's columns. SST-2 has no header: each line is a sentence and a number."""
    if path.suffix.lower() == ".tsv":
        first = next((line for line in tables.lines.raw(path) if line.strip()), "")
        if re.fullmatch(r"[^\t]+\t\d+\s*", first):
            return Layout(COLUMNS, quotes=False, headless=("text", "label"))
    return Layout(COLUMNS)


def subset(
    request: Request, name: str, records: list[Record], bos: bool | None, check: Any = None
) -> Subset:
    asked, kept, skipped = [], [], Counter[str]()
    for record in records:
        try:
            question = _question(request, record, bos)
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


def _question(request: Request, record: Record, bos: bool | None) -> Question:
    host, text = request.host, datasets.text(record, "text").strip()
    if not text:
        raise Skip("the text is empty")
    vocabulary = request.vocabulary
    is_decoder = host.kind == "decoder"
    ids = vocabulary.prompt(text, bos) if is_decoder else vocabulary.sentence(text, None).ids
    if host.n_ctx is not None and len(ids) > host.n_ctx:
        raise Skip("the text is longer than the context")
    inputs.check(vocabulary, ids, record.where)
    question = Question(Row(ids), [Goal(request.prediction(ids))])
    if not host.task.has_vocabulary:
        return question
    if host.kind == "encoder" and ids.count(vocabulary.special_id("mask") or -1) != 1:
        raise Skip("a masked model needs exactly one mask in the text")
    words = [datasets.text(record, role).strip() for role in ("answer", "incorrect")]
    if not words[0]:
        if "answer" in record.values:
            raise Skip("the answer is empty")
        return question
    context = ids[: question.goal.pos + is_decoder]
    answer, incorrect = (
        vocabulary.after(context, f" {word}")[0] if word else None for word in words
    )
    if answer == incorrect:
        raise Skip("both words start with the same token")
    return replace(question, goals=[Goal(question.goal.pos, answer, incorrect)])
