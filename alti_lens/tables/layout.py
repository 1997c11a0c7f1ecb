"""Match a file's columns to the roles that a command needs, and find the header above the rows.

A role is what a column is used for, such as "text" or "answer". `roles.py` lists each command's.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..errors import AltiError, advice, warn

# The most characters in a line or cell: some 250,000 tokens.
ROW_LIMIT = 1_000_000
HEADER_WITHIN = 50  # How many rows, such as titles, may stand above the header.
# A column that holds only these marks a class or a verdict, and is no answer.
_FLAG = re.compile(r"-?\d(\.0)?|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    """What a command reads from one column."""

    name: str
    columns: Sequence[str]  # The names of the columns that play this role by default.
    resembles: str | None = None  # A pattern for the names of columns that may be meant for it.
    holds: str | None = None  # A pattern for the cells of such columns.
    also: Sequence[str] = ()  # Other names for the role itself.
    required: bool = False


@dataclass
class Found:
    """What the reader has learnt about a file's columns so far."""

    taken: dict[str, str] = field(default_factory=dict)  # The column that last played each role.
    unused: list[str] = field(default_factory=list)
    # For each role, the unused columns in rows that lack it.
    beside: dict[str, dict[str, None]] = field(default_factory=dict)
    key: str | None = None  # The key of a JSON object that the rows were under.
    has_types: bool = True  # False where a number and its digits look the same, as in a CSV.


@dataclass(frozen=True)
class Record:
    """One row of a file. A column that plays a role is stored under the role's name."""

    where: str  # such as "prompts.csv, line 3"
    values: dict[str, Any]
    # After `cells.checked`: "chat", "passages", "set", "integer" or "blank", by role.
    forms: Mapping[str, str] = field(default_factory=dict)

    def flag(self, column: str) -> bool:
        """Return a cell that holds 1, 0, true or false as a bool. Refuse anything else."""
        value = str(self.values.get(column)).strip().lower()
        if value not in ("0", "1", "0.0", "1.0", "true", "false"):
            raise AltiError(f"{self.where}: {column} is {value[:30]!r}. Write 1 or 0.")
        return value in ("1", "1.0", "true")


@dataclass(frozen=True)
class FileLayout:
    """How to read one file.

    `columns` maps a column's name in the file to its role. The first role is the main one, and a
    header is a row that names a column for it.
    """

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
    declined: Sequence[str] = ()  # the roles for which the user said that there is no column
    # The columns' names, in order, for a file that has no header.
    headless: Sequence[str] = ()
    # The last result of `known_names`, by its keys.
    _last: dict[tuple[object, ...], list[str]] = field(
        default_factory=dict, init=False, compare=False
    )
    found: Found = field(default_factory=Found, compare=False)

    @property
    def main(self) -> str:
        """The role that every file must have a column for."""
        return next(iter(self.columns.values()))

    def took(self, column: str) -> bool:
        """Tell whether this is the column that last played the main role."""
        return _normalised(column) == _normalised(self.found.taken.get(self.main, ""))

    def name(self, column: object) -> str:
        """Return the role that a column plays, or else the column's own name."""
        text = str(column).strip().strip("\ufeff")
        for name, role in self.columns.items():
            if _normalised(name) == _normalised(text):
                return role
        return text

    def is_header(self, cells: Iterable[object]) -> bool:
        """Tell whether one of these cells names a column for the main role."""
        wanted = {_normalised(name) for name, role in self.columns.items() if role == self.main}
        return any(_normalised(str(cell)) in wanted for cell in cells)

    def header(self, cells: Sequence[object], where: str) -> list[str]:
        """Return the `names` of a header's cells. Refuse if a required role has no column."""
        names = self.names(cells, where)
        for role in (self.main, *self.required):
            if role not in names:
                raise self.missing(role, cells, where)
        return names

    def names(self, cells: Sequence[object], where: str) -> list[str]:
        """Return the name under which each column is stored, and record the columns in `found`."""
        known = set(map(_normalised, self.columns))
        names = []
        if any(re.search("[\ud800-\udfff]", str(cell)) for cell in cells):
            raise AltiError(f"{where}: a column's name is not valid Unicode. Rename it.")
        for k, cell in enumerate(cells):
            name = "" if cell is None else self.name(cell)
            # A column that has a role's name, but does not play that role, gets another name.
            if (
                name in (*self.columns.values(), *self.declined)
                and _normalised(str(cell)) not in known
            ):
                name = f"input_{name}"
            names.append(name or f"column_{k + 1}")
        self._refuse_duplicates(names, where)
        self._record_columns(cells, names)
        return names

    def _refuse_duplicates(self, names: list[str], where: str) -> None:
        counts = Counter(map(_normalised, names))
        for name in names:
            if counts[_normalised(name)] > 1:
                remedy = "Rename one"
                if self._has_role(name):
                    remedy += f", or name the right one with {_column_flag(name)}"
                raise AltiError(f"{where}: two columns stand for {name!r}. {remedy}.")

    def _has_role(self, name: str) -> bool:
        return any(role.name == name for role in self.roles)

    def _record_columns(self, cells: Sequence[object], names: list[str]) -> None:
        """Record in `found` which columns play a role, and which are unused."""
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
        for role in (self.main, *self.required):
            if role not in self.found.taken:
                raise self.missing(role, [*self.found.taken.values(), *self.found.unused], where)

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
            options = [f"{_column_flag(role)} {names[0]}" for role, names in doubts]
            raise AltiError(
                f"No column is taken for the {' or the '.join(role for role, _ in doubts)}, but "
                f"{', and '.join(findings)}. Name the column, as in {' '.join(options)}"
                f"{_in_python()}, or give {_column_flag(doubts[0][0])} '' if there is none. "
                f"The unused columns are {_listing(self.found.unused) or 'no others'}."
            )

    def announce(self, name: str, unread: Sequence[str] = ()) -> None:
        """Print to standard error which column plays which role."""
        taken = {role: column for role, column in self.found.taken.items() if role not in unread}
        unused = [column for column in self.found.unused if column not in taken.values()]
        unused += [self.found.taken[role] for role in unread if role in self.found.taken]
        message = f"Reading {name}"
        if self.found.key:
            message += f", under {self.found.key!r}"
        message += ": " + ", ".join(f"{role} from {column!r}" for role, column in taken.items())
        if unused:
            message += f"; not used: {_listing(unused)}"
        print(f"{message}.", file=sys.stderr)

    def known_names(self, keys: tuple[object, ...], where: str) -> list[str]:
        """Return `names(keys)`, computed only once for consecutive rows with the same keys."""
        if keys not in self._last:
            self._last.clear()
            self._last[keys] = self.names(keys, where)
        return self._last[keys]

    def missing(self, role: str, cells: Sequence[object], where: str) -> AltiError:
        """Return the error for a role that none of these header cells names."""
        expected = _either([name for name, played in self.columns.items() if played == role])
        remedy = "Add a header with that name"
        if self._has_role(role):
            remedy += f", or name the column with {_column_flag(role)}{_in_python()}"
        return AltiError(
            f"{where}: there is no column {expected}; found {_listing(cells) or 'nothing'}. "
            f"{remedy}."
        )


def _in_python() -> str:
    """Return the hint that follows a column's flag in a message. A command needs none."""
    return advice(" (in Python, columns=)", "")


def _column_flag(role: str) -> str:
    return f"--{role}-column"


def _either(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))


def _listing(cells: Sequence[object]) -> str:
    return ", ".join(repr(str(cell)[:30]) for cell in cells[:20])


def _may_play(role: Role, column: str, records: Sequence[Record]) -> bool:
    """Tell whether a column's name or cells suggest that it was meant for a role."""
    if role.resembles and re.fullmatch(role.resembles, _normalised(column)):
        return True
    return role.holds is not None and _holds(re.compile(role.holds, re.IGNORECASE), column, records)


def _holds(pattern: re.Pattern[str], column: str, records: Sequence[Record]) -> bool:
    """Tell whether a column has cells, and all of them fit the pattern."""
    cells = [record.values.get(column) for record in records]
    filled = [str(cell).strip() for cell in cells if not is_blank(cell)]
    return bool(filled) and all(map(pattern.fullmatch, filled))


def under_header(
    rows: Iterator[tuple[str, Sequence[object]]], layout: FileLayout, name: str
) -> Iterator[Record]:
    """Yield the rows under the header. Skip titles above it, blank rows and repeated headers."""
    filled = ((where, cells) for where, cells in rows if _has_content(cells))
    header: Sequence[object]
    if layout.headless:
        where, header = name, layout.headless
    else:
        where, header = _find_header(filled, layout, name)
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
        padded = [*cells, *[None] * width]
        values = {
            column: cell
            for column, heading, cell in zip(names[:width], header, padded, strict=False)
            # An empty margin beside the table is no column.
            if not (is_blank(heading) and is_blank(cell))
        }
        yield Record(where, values)


def _has_content(cells: Sequence[object]) -> bool:
    """Tell whether a row is neither blank nor a Markdown code fence."""
    if all(map(is_blank, cells)):
        return False
    return not (len(cells) == 1 and is_fence(str(cells[0])))


def _find_header(
    rows: Iterator[tuple[str, Sequence[object]]], layout: FileLayout, name: str
) -> tuple[str, Sequence[object]]:
    """Consume rows up to the header, and return the header's place and cells."""
    above: list[Sequence[object]] = []
    for where, cells in islice(rows, max(layout.header_row or 0, HEADER_WITHIN + 1)):
        number = int(where.rpartition(" ")[2])
        if layout.header_row == number:
            return where, cells
        if layout.header_row is None and layout.is_header(cells):
            # If the rows above are as wide, a single known name may just be a word in the data.
            named = sum(layout.name(cell) in layout.columns.values() for cell in cells)
            doubt = (
                f"{where} may be the header, or a row of a file that has none. Give --header-row "
                f"{number} if all above it is a title; otherwise add a header."
            )
            if named < 2 and any(_count_filled(row) >= _count_filled(cells) > 1 for row in above):
                raise AltiError(doubt)
            if above and _count_filled(cells) == 1:
                warn(f"The {len(above)} line(s) above the header are left out. {doubt}")
            return where, cells
        above.append(cells)
    raise layout.missing(layout.main, above[0] if above else (), name)


def _count_filled(cells: Sequence[object]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_fence(line: str) -> bool:
    """Tell whether this is a Markdown code fence, as found around a pasted table."""
    return re.fullmatch(r"```(csv|tsv|jsonl?|text)?", line.strip()) is not None


def _normalised(name: str) -> str:
    """Return a column's name in lower case, without spaces, hyphens and underscores."""
    return "".join(c for c in name.casefold() if not c.isspace() and c not in "_-\ufeff")
