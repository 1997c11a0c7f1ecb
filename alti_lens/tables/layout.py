"""Which columns are wanted, and how to find them under a header."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import AltiError, warn

# The most characters in a line or cell: some 250,000 tokens.
ROW_LIMIT = 1_000_000
HEADER_WITHIN = 50


@dataclass(frozen=True)
class Record:
    where: str  # such as "prompts.csv, line 3"
    values: dict[str, Any]

    def flag(self, column: str) -> bool:
        value = str(self.values.get(column)).strip().lower()
        if value not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise AltiError(f"{self.where}: {column} is {value[:30]!r}. Write 1 or 0.")
        return value in ("1", "1.0", "true")


@dataclass(frozen=True)
class Layout:
    """`columns` maps the file's names to ours. A header is a row that has the first of ours."""

    columns: Mapping[str, str]
    required: Sequence[str] = field(default_factory=tuple)
    format: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    sheet: str | None = None
    header_row: int | None = None  # the header's line, or row of the sheet
    # For a file that has no header, in order.
    headless: Sequence[str] = ()
    _last: dict[Any, list[str]] = field(default_factory=dict, init=False, compare=False)
    _mains: list[str] = field(default_factory=list, init=False, compare=False)

    @property
    def main(self) -> str:
        return next(iter(self.columns.values()))

    def took(self, column: str) -> bool:
        """Tell whether this is the column that last stood for the main one."""
        return _key(column) in self._mains

    def name(self, column: object) -> str:
        text = str(column).strip().strip("\ufeff")
        return next(
            (ours for theirs, ours in self.columns.items() if _key(theirs) == _key(text)), text
        )

    def is_header(self, cells: Iterable[object]) -> bool:
        wanted = {_key(theirs) for theirs, ours in self.columns.items() if ours == self.main}
        return any(_key(str(cell)) in wanted for cell in cells)

    def header(self, cells: Sequence[object], where: str) -> list[str]:
        names = self.names(cells, where)
        for ours in (self.main, *self.required):
            if ours not in names:
                raise self.missing(ours, cells, where)
        return names

    def names(self, cells: Sequence[object], where: str) -> list[str]:
        known = set(map(_key, self.columns))
        names = []
        if any(re.search("[\ud800-\udfff]", str(cell)) for cell in cells):
            raise AltiError(f"{where}: a column's name is not valid Unicode. Rename it.")
        for k, cell in enumerate(cells):
            name = "" if cell is None else self.name(cell)
            # A column that merely shares one of our names must not pass for ours.
            if name in self.columns.values() and _key(str(cell)) not in known:
                name = f"input_{name}"
            names.append(name or f"column_{k + 1}")
        theirs = (
            _key(str(cell)) for cell, name in zip(cells, names, strict=True) if name == self.main
        )
        self._mains[:] = theirs
        if twice := next((n for n in names if [*map(_key, names)].count(_key(n)) > 1), None):
            raise AltiError(
                f"{where}: two columns stand for {twice!r}. Rename one, or name the right one "
                "with an option (see --help)."
            )
        return names

    def known_names(self, keys: tuple[object, ...], where: str) -> list[str]:
        """Give `names`, worked out once for a run of rows with the same keys."""
        if keys not in self._last:
            self._last.clear()
            self._last[keys] = self.names(keys, where)
        return self._last[keys]

    def missing(self, ours: str, cells: Sequence[object], where: str) -> AltiError:
        theirs = " or ".join(repr(name) for name, to in self.columns.items() if to == ours)
        present = ", ".join(repr(str(cell)[:30]) for cell in cells[:8]) or "nothing"
        return AltiError(
            f"{where}: there is no column {theirs}; found {present}. Add a header with that name, "
            "or name the column with an option (see --help)."
        )


def under_header(
    rows: Iterator[tuple[str, Sequence[Any]]], layout: Layout, name: str
) -> Iterator[Record]:
    """Skip titles above the header, blank rows, and the header where it is repeated."""
    filled = (
        (where, cells)
        for where, cells in rows
        if not all(map(is_blank, cells)) and not (len(cells) == 1 and is_fence(str(cells[0])))
    )
    where, header = (name, layout.headless) if layout.headless else _header(filled, layout, name)
    names = layout.header(header, where)
    width = max(k for k, cell in enumerate(header) if not is_blank(cell)) + 1
    for where, cells in filled:
        if width > 1 and list(cells) == list(header):
            continue
        if not all(map(is_blank, cells[width:])):
            raise AltiError(
                f"{where} has more cells than the header's {width}. Put quotes round a text that "
                "holds the separator, or give the column a name."
            )
        # An empty margin beside the table is no column.
        cells_by_name = zip(names[:width], header, [*cells, *[None] * width], strict=False)
        values = {
            n: cell for n, top, cell in cells_by_name if not (is_blank(top) and is_blank(cell))
        }
        yield Record(where, values)


def _header(
    rows: Iterator[tuple[str, Sequence[Any]]], layout: Layout, name: str
) -> tuple[str, Sequence[Any]]:
    above: list[Sequence[Any]] = []
    for where, cells in islice(rows, max(layout.header_row or 0, HEADER_WITHIN + 1)):
        number = int(where.rpartition(" ")[2])
        if layout.header_row == number:
            return where, cells
        if layout.header_row is None and layout.is_header(cells):
            # One of our names alone may be a row's word, if the rows above are as wide.
            named = sum(layout.name(cell) in layout.columns.values() for cell in cells)
            doubt = (
                f"{where} may be the header, or a row of a file that has none. Give --header-row "
                f"{number} if all above it is a title; otherwise add a header."
            )
            if named < 2 and any(_width(row) >= _width(cells) > 1 for row in above):
                raise AltiError(doubt)
            if above and _width(cells) == 1:
                warn(f"The {len(above)} line(s) above the header are left out. {doubt}")
            return where, cells
        above.append(cells)
    raise layout.missing(layout.main, above[0] if above else (), name)


def _width(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_fence(line: str) -> bool:
    """Tell whether this is the line round a table that was pasted from Markdown."""
    return re.fullmatch(r"```(csv|tsv|jsonl?|text)?", line.strip()) is not None


def _key(name: str) -> str:
    return "".join(c for c in name.casefold() if not c.isspace() and c not in "_-\ufeff")
