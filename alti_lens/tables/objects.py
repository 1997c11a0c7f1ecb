"""Read JSON rows: an object on each line, one array of objects, or such an array under a key."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import AltiError
from . import lines
from .layout import FileLayout, Record, is_fence


def read(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield the rows of a JSON or JSON Lines file."""
    # An array may stand on one line, so here only the cells have a limit.
    numbered = enumerate(lines.read_lines(path, layout.encoding, limit=2**31), 1)
    filled = ((k, line) for k, line in numbered if line.strip() and not is_fence(line))
    start = list(islice(filled, 2))
    if not start:
        return
    number, first = start[0]
    if len(start) > 1 and not _opens_document(first, start[1][1]):
        for number, line in chain(start, filled):
            where = f"{path.name}, line {number}"
            item, spelled = _parsed(line, where)
            yield _record(item, spelled, where, layout)
        return

    text = "".join(line for _, line in chain(start, filled))
    document, spelled = _parsed(text, f"{path.name}, from line {number} on,")
    key = _key_of_rows(document, layout, path.name)
    layout.found.key = key
    if key is not None:
        document, spelled = document[key], spelled[key]
    if not isinstance(document, list):
        yield _record(document, spelled, f"{path.name}, line {number}", layout)
        return
    for k, (item, spelled_item) in enumerate(zip(document, spelled, strict=True), 1):
        yield _record(item, spelled_item, f"{path.name}, item {k}", layout)


def _opens_document(first: str, second: str) -> bool:
    """Tell whether a file's first two lines belong to one value, and are not two rows."""
    first, second = first.strip(), second.strip()
    is_open = first.startswith("{") and not first.endswith("}")
    continues = first.endswith((",", "[")) or not second.startswith("{")
    return first.startswith("[") or (is_open and continues) or second.startswith((",", "]", "}"))


def _key_of_rows(document: object, layout: FileLayout, name: str) -> str | None:
    """Return the key that holds the rows, or None if the document is itself the rows or a row."""
    members = document if isinstance(document, dict) else {}
    arrays = {key: value for key, value in members.items() if isinstance(value, list) and value}
    if layout.key is not None:
        if layout.key not in arrays:
            raise AltiError(
                f"{name} has no rows under the key {layout.key!r}. Give --key one of {[*arrays]}."
            )
        return layout.key
    tables = [key for key, rows in arrays.items() if isinstance(rows[0], dict)]
    with_header = [key for key in tables if layout.is_header(arrays[key][0])]
    # The document is itself one row if its own main column holds a chat or any other cell.
    is_chat = any("role" in arrays[key][0] for key in tables if layout.is_header([key]))
    if is_chat or layout.is_header(key for key in members if key not in with_header):
        return None
    keys = with_header or tables or [*arrays]
    if len(keys) > 1 or (keys and not tables):
        raise AltiError(f"{name} may have its rows under the keys {keys}. Choose one with --key.")
    return keys[0] if keys else None


def _parsed(text: str, where: str) -> tuple[Any, Any]:
    """Parse JSON twice: as usual, and with each float as the text that spells it.

    A role's cell takes the second value, since `1e5` may be a prompt.
    """
    try:
        return json.loads(text), json.loads(text, parse_float=str)
    except RecursionError:
        raise AltiError(f"{where} is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise AltiError(
            f"{where} is not JSON ({error}). Write one whole object on each line, or one array "
            "of objects, which may stand under a key."
        ) from None


def _record(item: object, spelled: object, where: str, layout: FileLayout) -> Record:
    """Return the row for one JSON value, from both results of `_parsed`."""
    if isinstance(item, str):
        layout.found.taken.setdefault(layout.main, "each string")
        return Record(where, {layout.main: item})
    if not (isinstance(item, dict) and isinstance(spelled, dict)):
        raise AltiError(f'{where} is not an object. Write each row as {{"{layout.main}": ...}}.')
    names = layout.known_names(tuple(item), where)
    values = {}
    for name, value, as_spelled in zip(names, item.values(), spelled.values(), strict=True):
        values[name] = as_spelled if name in layout.columns.values() else value
    return Record(where, values)
