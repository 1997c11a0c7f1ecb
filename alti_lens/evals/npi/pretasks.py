"""Read a task to fine-tune on before the study: sentence pairs as in MNLI, or tags as in CCG."""

import random
from pathlib import Path
from typing import Any

from ... import tables
from ...errors import AltiError
from ...tables import FileLayout, Record
from .. import datasets
from .tuning import Examples, LabelledText

_COLUMNS = {
    **dict.fromkeys(("sentence1", "premise", "tokens", "words"), "first"),
    **dict.fromkeys(("sentence2", "hypothesis"), "second"),
    **dict.fromkeys(("gold_label", "label"), "label"),
    "tags": "tags",
}
# How MNLI marks a pair on which its annotators did not agree.
_UNLABELLED = ("-", "-1")


def read(path: Path) -> tuple[Examples, str]:
    """Return the task and a description of it. A tenth, up to 2,000 rows, becomes the dev split."""
    examples: list[tuple[Any, ...]] = []
    unlabelled = 0
    # In MNLI's TSV, a quotation mark is an ordinary character.
    layout = FileLayout(_COLUMNS, quotes=False if path.suffix == ".tsv" else None)
    for record in tables.read(path, layout):
        example = _example(record)
        if examples and len(example) != len(examples[0]):
            raise AltiError(f"{record.where} mixes sentence pairs and tags. Give one task a file.")
        if example[-1] in _UNLABELLED:
            unlabelled += 1
        else:
            examples.append(example)

    is_tagging = bool(examples) and len(examples[0]) == 2
    if is_tagging:
        labels = sorted({tag for _, tags in examples for tag in tags})
    else:
        labels = sorted({label for *_, label in examples})
    if len(examples) < 10 or len(labels) < 2:
        raise AltiError(
            f"{path.name} has too little to train on. Give ten rows and two labels at least."
        )
    index = {label: k for k, label in enumerate(labels)}
    numbered: list[LabelledText]
    if is_tagging:
        numbered = [(words, [index[tag] for tag in tags]) for words, tags in examples]
    else:
        numbered = [(first, second, index[label]) for first, second, label in examples]
    random.Random(0).shuffle(numbered)
    dev_size = min(len(numbered) // 10, 2000)
    description = (
        f"{path.name}: {len(numbered)} rows, {len(labels)} labels, {unlabelled} rows without one"
    )
    return Examples(numbered[dev_size:], numbered[:dev_size], len(labels)), description


def _example(record: Record) -> tuple[list[str], list[str]] | tuple[str, ...]:
    """Return a row as (words, tags), or as (first sentence, second sentence, label)."""
    if "tags" in record.values:
        words, tags = _items(record, "first"), _items(record, "tags")
        if not words or len(words) != len(tags):
            raise AltiError(
                f"{record.where} has {len(words)} tokens and {len(tags)} tags. Give one each."
            )
        return words, tags
    cells = tuple(datasets.text(record, name).strip() for name in ("first", "second", "label"))
    if not all(cells):
        raise AltiError(f"{record.where} needs sentence1, sentence2 and label; or tokens and tags.")
    return cells


def _items(record: Record, name: str) -> list[str]:
    """Return the items of a cell that holds a list, or a text with spaces between its items."""
    value = record.values.get(name)
    if isinstance(value, list):
        return [str(item) for item in value]
    return datasets.text(record, name).split()
