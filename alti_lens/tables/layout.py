"""Which columns are wanted, and how to find them under a header."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import AltiError, warn

# The most characters in a line or cell: some 250,000 tokens.
ROW_LIMIT = 1_000_000
HEADER_WITHIN = 50
# A column that holds only these marks a class or a verdict, and is no answer.
_FLAG = re.compile(r"-?\d(\.0)?|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    """What a command reads from one column."""

    name: str
    columns: Sequence[str]  # The columns that play it unasked.
    resembles: str | None = None  # A pattern for the names of columns that may be meant for it.
    holds: str | None = None  # A pattern for the cells of such columns.
    also: Sequence[str] = ()  # Other names for the role itself.
    required: bool = False


@dataclass
class Found:
    """What the rows read so far have shown."""

    taken: dict[str, str] = field(default_factory=dict)  # The column that last played each role.
    unused: list[str] = field(default_factory=list)
    # For each role, the unused columns in rows that lack it.
    beside: dict[str, dict[str, None]] = field(default_factory=dict)
    key: str | None = None  # The key of a JSON object that the rows were under.
    has_types: bool = True  # False where a number and its digits look the same, as in a CSV.


@dataclass(frozen=True)
class Record:
    where: str  # such as "prompts.csv, line 3"
    values: dict[str, Any]
    # After `cells.checked`: "chat", "passages", "set", "integer" or "blank", by role.
    forms: Mapping[str, str] = field(default_factory=dict)

    def flag(self, column: str) -> bool:
        value = str(self.values.get(column)).strip().lower()
        if value not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise AltiError(f"{self.where}: {column} is {value[:30]!r}. Write 1 or 0.")
        return value in ("1", "1.0", "true")


@dataclass(frozen=True)
class FileLayout:
    """`columns` maps the file's names to ours. A header is a row that has the first of ours."""

    columns: Mapping[str, str]
    required: Sequence[str] = field(default_factory=tuple)
    format: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    sheet: str | None = None
    header_row: int | None = None  # the header's line, or row of the sheet
    key: str | None = None  # the key of a JSON object that holds the rows
    verbatim: bool = False
    ids: bool | None = None  # whether whole numbers in answers are token ids
    roles: Sequence[Role] = ()
    declined: Sequence[str] = ()  # the roles that, by the user's word, no column plays
    # For a file that has no header, in order.
    headless: Sequence[str] = ()
    _last: dict[Any, list[str]] = field(default_factory=dict, init=False, compare=False)
    found: Found = field(default_factory=Found, compare=False)

    @property
    def main(self) -> str:
        return next(iter(self.columns.values()))

    def took(self, column: str) -> bool:
        """Tell whether this is the column that last stood for the main one."""
        return _key(column) == _key(self.found.taken.get(self.main, ""))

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
            if name in (*self.columns.values(), *self.declined) and _key(str(cell)) not in known:
                name = f"input_{name}"
            names.append(name or f"column_{k + 1}")
        if twice := next((n for n in names if [*map(_key, names)].count(_key(n)) > 1), None):
            remedy = f", or name the right one with {_option(twice)}" * self._has_role(twice)
            raise AltiError(f"{where}: two columns stand for {twice!r}. Rename one{remedy}.")
        self._note(cells, names)
        return names

    def _has_role(self, name: str) -> bool:
        return any(role.name == name for role in self.roles)

    def _note(self, cells: Sequence[object], names: list[str]) -> None:
        unused = []
        for cell, name in zip(cells, names, strict=True):
            if name in self.columns.values():
                self.found.taken[name] = str(cell).strip()
            elif not is_blank(cell):
                unused.append(name)
        self.found.unused += [name for name in unused if name not in self.found.unused]
        for role in self.roles:
            if role.name not in names:
                self.found.beside.setdefault(role.name, {}).update(dict.fromkeys(unused))

    def require_columns(self, where: str) -> None:
        """Refuse an input in which no row had a column that is needed."""
        for ours in (self.main, *self.required):
            if ours not in self.found.taken:
                raise self.missing(ours, [*self.found.taken.values(), *self.found.unused], where)

    def refuse_doubts(
        self, roles: Iterable[str], records: Sequence[Record], unread: Sequence[str] = ()
    ) -> None:
        """Refuse where one of these roles is empty while an unused column may be meant for it.

        `records` are some of the rows. `unread` are roles that the method has no use for, whose
        columns may be meant for the first of `roles`.
        """
        doubts = []
        wanted = [role for name in roles for role in self.roles if role.name == name]
        for role in wanted:
            if role.name in self.declined or role.name not in self.found.beside:
                continue
            unused = self.found.beside[role.name]
            columns = [name for name in unused if _may_play(role, name, records)]
            if role is wanted[0] and role.name not in self.found.taken:
                columns += [name for name in unread if name in self.found.taken]
            columns = [name for name in columns if not _holds(_FLAG, name, records)]
            if columns:
                names = [self.found.taken.get(name, name) for name in columns]
                doubts.append((role.name, names))
        if doubts:
            findings = [f"the {role} may be in {_either(names)}" for role, names in doubts]
            options = [f"{_option(role)} {names[0]}" for role, names in doubts]
            raise AltiError(
                f"No column is taken for the {' or the '.join(role for role, _ in doubts)}, but "
                f"{', and '.join(findings)}. Name the column, as in {' '.join(options)} "
                f"(in Python, columns=), or give {_option(doubts[0][0])} '' if there is none. "
                f"The unused columns are {_listing(self.found.unused) or 'no others'}."
            )

    def announce(self, name: str, unread: Sequence[str] = ()) -> None:
        """Say on standard error which column was taken for what."""
        taken = {role: column for role, column in self.found.taken.items() if role not in unread}
        unused = [column for column in self.found.unused if column not in taken.values()]
        unused += [self.found.taken[role] for role in unread if role in self.found.taken]
        under = f", under {self.found.key!r}" if self.found.key else ""
        roles = ", ".join(f"{role} from {column!r}" for role, column in taken.items())
        rest = f"; not used: {_listing(unused)}" if unused else ""
        print(f"Reading {name}{under}: {roles}{rest}.", file=sys.stderr)

    def known_names(self, keys: tuple[object, ...], where: str) -> list[str]:
        """Give `names`, worked out once for a run of rows with the same keys."""
        if keys not in self._last:
            self._last.clear()
            self._last[keys] = self.names(keys, where)
        return self._last[keys]

    def missing(self, ours: str, cells: Sequence[object], where: str) -> AltiError:
        theirs = " or ".join(repr(name) for name, to in self.columns.items() if to == ours)
        remedy = f", or name the column with {_option(ours)} (in Python, columns=)"
        return AltiError(
            f"{where}: there is no column {theirs}; found {_listing(cells) or 'nothing'}. Add a "
            f"header with that name{remedy * self._has_role(ours)}."
        )


def _option(role: str) -> str:
    return f"--{role}-column"


def _either(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))


def _listing(cells: Sequence[object]) -> str:
    return ", ".join(repr(str(cell)[:30]) for cell in cells[:20])


def _may_play(role: Role, column: str, records: Sequence[Record]) -> bool:
    if role.resembles and re.fullmatch(role.resembles, _key(column)):
        return True
    return role.holds is not None and _holds(re.compile(role.holds, re.IGNORECASE), column, records)


def _holds(pattern: re.Pattern[str], column: str, records: Sequence[Record]) -> bool:
    """Tell whether a column has cells, and all of them fit the pattern."""
    cells = [record.values.get(column) for record in records]
    filled = [str(cell).strip() for cell in cells if not is_blank(cell)]
    return bool(filled) and all(map(pattern.fullmatch, filled))


def under_header(
    rows: Iterator[tuple[str, Sequence[Any]]], layout: FileLayout, name: str
) -> Iterator[Record]:
    """Skip titles above the header, blank rows, and the header where it is repeated."""
    filled = (
        (where, cells)
        for where, cells in rows
        if not all(map(is_blank, cells)) and not (len(cells) == 1 and is_fence(str(cells[0])))
    )
    where, header = (name, layout.headless) if layout.headless else _header(filled, layout, name)
    names = layout.header(header, where)
    layout.found.has_types = False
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
    rows: Iterator[tuple[str, Sequence[Any]]], layout: FileLayout, name: str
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
