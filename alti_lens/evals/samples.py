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
from ..baselines import probes
from ..baselines.probes import Case
from ..calls.call import BATCH_TOKENS, Call
from ..errors import AltiError
from ..host.adapters.base import loaded
from ..host.capture import readout
from ..tables import Layout, Record
from ..text import inputs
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
    cases: list[Case]
    records: list[Record]
    skipped: Counter[str]


def begin(model: Any) -> Call:
    return Call(loaded(model), "l1", False, None, BATCH_TOKENS, False)


def bar(total: int, doing: str, progress: bool) -> tqdm:
    return tqdm(total=total, desc=doing, unit="row", delay=1, leave=False, disable=not progress)


def chunks(items: Sequence[Any], size: int = 256) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def texts(
    data: datasets.Data, sets: Sequence[str], rows: datasets.Rows, limit: int | None
) -> dict[str, list[Record]]:
    """Rows with a text, and perhaps an answer."""
    return {p.stem: datasets.read(p, _layout(p), rows, limit) for p in datasets.locate(data, sets)}


def _layout(path: Path) -> Layout:
    """SST-2 has no header: each line is a sentence and a number."""
    if path.suffix.lower() == ".tsv":
        first = next((line for line in tables.lines.raw(path, Layout(COLUMNS)) if line.strip()), "")
        if re.fullmatch(r"[^\t]+\t\d+\s*", first):
            return Layout(COLUMNS, quotes=False, headless=("text", "label"))
    return Layout(COLUMNS)


def subset(
    call: Call, name: str, records: list[Record], bos: bool | None, check: Any = None
) -> Subset:
    found = Subset(name, [], [], Counter())
    for record in records:
        try:
            case = _case(call, record, bos)
            if check:
                check(case, record)
        except Skip as reason:
            found.skipped[str(reason)] += 1
        else:
            found.cases.append(case)
            found.records.append(record)

    # Without an answer, the model's own is explained; a class against the next likeliest.
    blank = [k for k, case in enumerate(found.cases) if case.answer < 0]
    rows, positions = ([getattr(found.cases[k], f) for k in blank] for f in ("row", "pos"))
    has_classes = readout.wiring(call.host).predicts != "token"
    for k, (top, *rest) in zip(blank, probes.predictions(call, rows, positions), strict=True):
        contrast = rest[0] if has_classes and rest else None
        found.cases[k] = replace(found.cases[k], answer=top, incorrect=contrast)
    return found


def require_rows(subsets: Sequence[Any]) -> None:
    if not any(found.cases for found in subsets):
        reasons = sum((found.skipped for found in subsets), Counter[str]())
        raise AltiError(f"No row can be evaluated: {'; '.join(reasons)}. Check the data.")


def covering(tokens: Tokens, phrase: str) -> list[bool]:
    """The tokens of every occurrence of a phrase as whole words."""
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


def _case(call: Call, record: Record, bos: bool | None) -> Case:
    host, text = call.host, datasets.text(record, "text").strip()
    if not text:
        raise Skip("the text is empty")
    vocabulary = call.vocabulary
    ids = (
        vocabulary.prompt(text, bos)
        if host.kind == "decoder"
        else vocabulary.sentence(text, None)[0]
    )
    if host.n_ctx is not None and len(ids) > host.n_ctx:
        raise Skip("the text is longer than the context")
    inputs.check(host, ids, record.where)
    case = Case(inputs.Row(ids), call.prediction(ids), -1)
    if readout.wiring(host).predicts != "token":
        return case
    if host.kind == "encoder" and ids.count(vocabulary.special_id("mask") or -1) != 1:
        raise Skip("a masked model needs exactly one mask in the text")
    words = [datasets.text(record, role).strip() for role in ("answer", "incorrect")]
    if not words[0]:
        if "answer" in record.values:
            raise Skip("the answer is empty")
        return case
    answer, incorrect = (vocabulary.continuation(f" {word}")[0] if word else None for word in words)
    if answer == incorrect:
        raise Skip("both words start with the same token")
    return replace(case, answer=answer or 0, incorrect=incorrect)
