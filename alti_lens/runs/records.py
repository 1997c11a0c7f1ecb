"""Read a run's input, whether a file, a DataFrame or an iterable, as records with role names."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from .. import tables
from ..errors import AltiError, advice
from ..tables import FileLayout, Record, lines
from ..text import inputs

_OTHER_NAMES_FOR_TEXT = {
    "prompt",
    "question",
    "sentence",
    "input",
    "query",
    "instruction",
    "content",
}


def read(data: object, layout: FileLayout) -> Iterator[Record]:
    """Yield a record for each row. A cell of messages is parsed as JSON."""
    for k, record in enumerate(_records(data, layout)):
        if k == 0 and "text" not in layout.required:
            _check_source(record, layout)
        text = record.values.get("text")
        if layout.took("messages") and isinstance(text, str) and text.lstrip().startswith("["):
            record = replace(record, values=record.values | {"text": _chat(text, record.where)})
        yield record


def _chat(cell: str, where: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise AltiError(
            f'{where}: the messages are not JSON. Write [{{"role": "user", "content": "..."}}].'
        ) from None


def _check_source(record: Record, layout: FileLayout) -> None:
    """Refuse a column `source` that may say where a row came from, and not be its text."""
    if not layout.took("source"):
        return
    is_one_word = len(str(record.values.get("text")).split()) == 1
    looks_like_label = is_one_word and "target" not in record.values
    for name, value in record.values.items():
        if name in layout.columns.values():
            continue
        has_words = isinstance(value, str) and len(value.split()) > 1
        if name.casefold() in _OTHER_NAMES_FOR_TEXT or (looks_like_label and has_words):
            flags = f"--text-column {name} or --source-column source"
            remedy = advice(f"{flags} (in Python, columns=)", flags)
            raise AltiError(
                f"{record.where}: the text may be in the column 'source' or in {name!r}. Choose "
                f"with {remedy}."
            )


def _records(data: object, layout: FileLayout) -> Iterator[Record]:
    if isinstance(data, list | tuple) and 0 < len(data) < 100 and all(map(_names_a_file, data)):
        if not isinstance(data, tuple) or len(data) != 2:
            raise AltiError(
                f"The data looks like the names of files, such as {os.fspath(data[0])!r}. Give one "
                'path, or a tuple of two parallel files. For prompts, write [{"text": ...}].'
            )
        source, target = (Path(name).expanduser() for name in data)
        yield from lines.parallel(source, target, layout)
    elif isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if str(path) == "-":
            yield from _standard_input(layout)
        else:
            yield from tables.read(path, layout)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        yield from _objects(data, layout)
    else:
        raise AltiError(
            f"The data is a {type(data).__name__}. Give a path, a DataFrame, one split of a "
            "Dataset, or an iterable of strings or dicts."
        )


def _names_a_file(item: object) -> bool:
    """Tell whether an item is a path, and not a prompt."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if re.fullmatch(r"[\w/~.-]+\.(txt|csv|tsv|jsonl?|gz|src|tgt)", item):
        return True
    return bool(re.search("[./]", item)) and os.path.isfile(os.path.expanduser(item))


def _standard_input(layout: FileLayout) -> Iterator[Record]:
    with lines.standard_input() as path:
        if layout.format is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The real read below repeats any warning.
                start = "".join(islice(lines.read_lines(path, layout.encoding, limit=2**31), 3))
            if re.match(r'\s*(\[\s*)?\{\s*"', start):
                layout = replace(layout, format="jsonl")
        yield from tables.read(path, layout)


def _objects(data: Any, layout: FileLayout) -> Iterator[Record]:
    """Yield a record for each row of a DataFrame, or each string, dict or chat of an iterable."""
    if hasattr(data, "itertuples"):  # pandas
        frame = data
        data = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(False, None))
        layout.header(list(frame.columns), "The DataFrame")
    elif hasattr(data, "iter_rows"):  # Polars
        data = data.iter_rows(named=True)
    for k, item in enumerate(data):
        if isinstance(item, str) or item is None:
            layout.found.taken.setdefault("text", "each string")
            yield Record(f"row {k}", {"text": item})
            continue
        if inputs.is_chat(item):
            item = {"messages": item}
        if not isinstance(item, Mapping):
            raise AltiError(f"Row {k} is a {type(item).__name__}. Each must be a string or a dict.")
        names = layout.known_names(tuple(item), f"Row {k}")
        yield Record(f"row {k}", dict(zip(names, map(_present, item.values()), strict=True)))


def _present(value: object) -> object:
    """Turn pandas's ways to say that a value is missing into None."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
