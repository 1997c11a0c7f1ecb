"""A task to train on before the study: sentence pairs as in MNLI, or tags as in CCG."""

import random
from pathlib import Path
from typing import Any

from ... import tables
from ...errors import AltiError
from ...tables import FileLayout, Record
from .. import datasets
from .tuning import Examples

_COLUMNS = {
    **dict.fromkeys(("sentence1", "premise", "tokens", "words"), "first"),
    **dict.fromkeys(("sentence2", "hypothesis"), "second"),
    **dict.fromkeys(("gold_label", "label"), "label"),
    "tags": "tags",
}
# How MNLI marks a pair on which its annotators did not agree.
_UNLABELLED = ("-", "-1")


def read(path: Path) -> tuple[Examples, str]:
    """Give the task, with a tenth held out to stop on, and a description of it."""
    examples: list[tuple[Any, ...]] = []
    skipped = 0
    # MNLI's TSV takes quotes as they are.
    layout = FileLayout(_COLUMNS, quotes=False if path.suffix == ".tsv" else None)
    for record in tables.read(path, layout):
        if "tags" in record.values:
            words, tags = (_items(record, name) for name in ("first", "tags"))
            if not words or len(words) != len(tags):
                raise AltiError(
                    f"{record.where} has {len(words)} tokens and {len(tags)} tags. Give one each."
                )
            example: tuple[Any, ...] = (words, tags)
        else:
            example = tuple(
                datasets.text(record, name).strip() for name in ("first", "second", "label")
            )
            if not all(example):
                raise AltiError(
                    f"{record.where} needs sentence1, sentence2 and label; or tokens and tags."
                )
        if examples and len(example) != len(examples[0]):
            raise AltiError(f"{record.where} mixes sentence pairs and tags. Give one task a file.")
        skipped += example[-1] in _UNLABELLED
        examples += [example] * (example[-1] not in _UNLABELLED)

    tagged = bool(examples) and len(examples[0]) == 2
    names = sorted({name for *_, label in examples for name in (label if tagged else [label])})
    if len(examples) < 10 or len(names) < 2:
        raise AltiError(
            f"{path.name} has too little to train on. Give ten rows and two labels at least."
        )
    index = {name: k for k, name in enumerate(names)}
    numbered = [
        (*texts, [index[t] for t in label] if tagged else index[label])
        for *texts, label in examples
    ]
    random.Random(0).shuffle(numbered)
    held = min(len(numbered) // 10, 2000)
    about = f"{path.name}: {len(numbered)} rows, {len(names)} labels, {skipped} rows without one"
    return Examples(numbered[held:], numbered[:held], len(names)), about


def _items(record: Record, name: str) -> list[str]:
    value = record.values.get(name)
    return list(map(str, value)) if isinstance(value, list) else datasets.text(record, name).split()
