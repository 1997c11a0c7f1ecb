"""Which columns are wanted, and how to find them under a header."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import AltiError

# The most characters in a line or cell: some 250,000 tokens.
ROW_LIMIT = 1_000_000
HEADER_WITHIN = 50


@dataclass(frozen=True)
class Record:
    where: str  # such as "prompts.csv, line 3"
    values: dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """`columns` maps the file's names to ours. A header is a row that has the first of ours."""

    columns: Mapping[str, str]
    required: Sequence[str] = field(default_factory=tuple)
    format: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    sheet: str | None = None
    # For a file that has no header, in order.
    headless: Sequence[str] = ()
    _last: dict[Any, list[str]] = field(default_factory=dict, init=False, compare=False)

    @property
    def main(self) -> str:
        return next(iter(self.columns.values()))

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
        for k, cell in enumerate(cells):
            name = "" if cell is None else self.name(cell)
            # A column that merely shares one of our names must not pass for ours.
            if name in self.columns.values() and _key(str(cell)) not in known:
                name = f"input_{name}"
            names.append(name or f"column_{k + 1}")
        if twice := next((n for n in names if [*map(_key, names)].count(_key(n)) > 1), None):
            raise AltiError(f"{where}: two columns stand for {twice!r}. Rename or remove one.")
        return names

    def known_names(self, keys: tuple[object, ...], where: str) -> list[str]:
        """`names`, worked out once for a run of rows with the same keys."""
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
    first: Sequence[Any] = ()
    header: Sequence[Any] = layout.headless
    where = name
    for count, (where, cells) in enumerate(() if header else filled):  # noqa: B007
        first = first or cells
        if layout.is_header(cells):
            header = cells
        if header or count == HEADER_WITHIN:
            break
    if not header:
        raise layout.missing(layout.main, first, name)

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


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_fence(line: str) -> bool:
    """The line round a table that was pasted from Markdown."""
    return re.fullmatch(r"```(csv|tsv|jsonl?|text)?", line.strip()) is not None


def _key(name: str) -> str:
    return "".join(c for c in name.casefold() if not c.isspace() and c not in "_-\ufeff")
