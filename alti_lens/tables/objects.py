"""JSON: an object on each line, or one array of them."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import AltiError
from . import lines
from .layout import Layout, Record, is_fence


def read(path: Path, layout: Layout) -> Iterator[Record]:
    # An array may stand on one line, so here only the cells have a limit.
    numbered = enumerate(lines.raw(path, layout.encoding, limit=2**31), 1)
    filled = ((k, line) for k, line in numbered if line.strip() and not is_fence(line))
    for number, line in filled:
        where = f"{path.name}, line {number}"
        if line.lstrip().startswith("["):
            whole = "".join(chain([line], (rest for _, rest in filled)))
            items = zip(*_parsed(whole, f"{path.name}, from line {number} on,"), strict=True)
            for k, (item, spelled) in enumerate(items, 1):
                yield _record(item, spelled, f"{path.name}, item {k}", layout)
        else:
            yield _record(*_parsed(line, where), where, layout)


def _parsed(text: str, where: str) -> tuple[Any, Any]:
    """Parse JSON as it is, and with numbers as they were spelled, since 1e5 may be a prompt."""
    try:
        return json.loads(text), json.loads(text, parse_float=str)
    except RecursionError:
        raise AltiError(f"{where} is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise AltiError(
            f"{where} is not JSON ({error}). Write one whole object on each line, or one array "
            "of objects."
        ) from None


def _record(item: Any, spelled: Any, where: str, layout: Layout) -> Record:
    if isinstance(item, str):
        return Record(where, {layout.main: item})
    if not isinstance(item, dict):
        raise AltiError(f'{where} is not an object. Write each row as {{"{layout.main}": ...}}.')
    pairs = zip(
        layout.known_names(tuple(item), where), item.values(), spelled.values(), strict=True
    )
    return Record(where, {n: s if n in layout.columns.values() else v for n, v, s in pairs})
