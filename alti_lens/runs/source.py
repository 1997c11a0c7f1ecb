"""Copy a run's input into a temporary file of shards.

This reads the input only once, and checks and fingerprints every row before the model runs.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice

import pyarrow as pa

from ..errors import AltiError
from ..tables import FileLayout, Record, cells
from ..text import inputs
from . import records

# A hidden column: as JSON, the form of each role's cell that was not text.
FORMS = "\0forms"


class ShardedRows:
    """The rows, in shards that can be read in any order."""

    def __init__(self, data: object, layout: FileLayout, shard_rows: int) -> None:
        self.layout = layout
        self.roles = [role.name for role in layout.roles if role.name in layout.columns.values()]
        self.shard_rows, self.rows = shard_rows, 0
        self.types: dict[str, pa.DataType] = {}  # for each column, a type that fits all shards
        self.forms: set[tuple[str, str]] = set()  # each (role, form) that some row has
        self.has_trailing_space = False
        self._has_long_integers: set[str] = set()  # columns with an integer that no float holds
        self._ends = [0]  # Shard k is the file's bytes from _ends[k] to _ends[k + 1].
        self._stack = ExitStack()
        digest = hashlib.sha256()
        try:
            self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            unchecked = cells.warn_of_oddities(records.read(data, layout))
            stream = (cells.checked(record, self.roles) for record in unchecked)
            while True:
                chunk = list(islice(stream, shard_rows))
                if not chunk:
                    break
                for row in chunk:
                    digest.update(json.dumps(row.values, default=str).encode())
                    self.forms |= row.forms.items()
                    self.has_trailing_space |= (row.values.get("text") or "").endswith(" ")
                self._add([row.values | {FORMS: json.dumps(row.forms)} for row in chunk])
            if not self.rows:
                raise AltiError("The input has no rows. Give at least one text.")
            layout.require_columns("The input")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise AltiError(
                    f"Could not copy the input to a temporary file ({error}). Free some room, or "
                    "set TMPDIR."
                ) from error
            raise
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, closing tries to write once more.
            self._stack.close()

    def shard(self, index: int) -> pa.Table:
        """Read a shard with every column of the whole input, each in one type."""
        start, end = self._ends[index], self._ends[index + 1]
        self._file.seek(start)
        table = pa.ipc.open_stream(self._file.read(end - start)).read_all()
        columns = {}
        for name, dtype in self.types.items():
            values: list[object] = [None] * len(table)
            if name in table.column_names:
                values = table[name].to_pylist()
            if dtype in (pa.null(), pa.string()):
                columns[name] = _as_text(values)
            else:
                columns[name] = pa.array(values, dtype)
        return pa.table(columns)

    def records(self, index: int) -> list[Record]:
        """Return a shard's rows with all their columns."""
        return list(self._records(self.shard(index), index))

    def tasks(self, index: int) -> list[Record]:
        """Return a shard's rows with only their roles, and their number as `row`."""
        table = self.shard(index)
        table = table.select([name for name in (*self.roles, FORMS) if name in table.column_names])
        first = index * self.shard_rows
        numbers = pa.array(range(first, first + len(table)))
        return list(self._records(table.append_column("row", numbers), index))

    def _records(self, table: pa.Table, index: int) -> Iterator[Record]:
        for number, values in enumerate(table.to_pylist(), index * self.shard_rows):
            forms = json.loads(values.pop(FORMS))
            yield Record(f"row {number}", values, forms)

    def _add(self, chunk: list[dict[str, object]]) -> None:
        """Append one shard to the file, and widen `types` so that they fit it."""
        columns = {}
        for name in dict.fromkeys(["text", *(name for row in chunk for name in row)]):
            values = [row.get(name) for row in chunk]
            columns[name] = _as_array(values)
            if not any(name in row for row in chunk):
                continue
            self.types[name] = _common_type(self.types.get(name, pa.null()), columns[name].type)
            # Arrow would round a long integer beside a float.
            if any(map(_is_long, values)):
                self._has_long_integers.add(name)
            if name in self._has_long_integers and "double" in str(self.types[name]):
                self.types[name] = pa.string()
        table = pa.table(columns)
        content = pa.BufferOutputStream()
        with pa.ipc.new_stream(content, table.schema) as writer:
            writer.write_table(table)
        self._file.write(content.getvalue())
        self._file.flush()
        self._ends.append(self._file.tell())
        self.rows += len(chunk)


def _common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    """Return a type that holds the values of both types. Text is the last resort."""
    if pa.null() not in (a, b) and pa.types.is_decimal(a) != pa.types.is_decimal(b):
        return pa.string()  # No other type holds both a decimal and a float as they were.
    try:
        schemas = [pa.schema([("column", dtype)]) for dtype in (a, b)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    if "struct<>" in str(unified):  # Parquet has no empty struct.
        return pa.string()
    return unified


def _as_array(values: list[object]) -> pa.Array:
    """Return the values in the type that Arrow infers, or as text if no type holds them all."""
    is_bool = [isinstance(inputs.plain(value), bool) for value in values if value is not None]
    if any(is_bool) and not all(is_bool):  # Arrow would make 1.0 of True beside a number.
        return _as_text(values)
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        return _as_text(values)


def _as_text(values: list[object]) -> pa.Array:
    texts = map(_spelled, values)
    return pa.array(
        [text and text.encode(errors="backslashreplace") for text in texts], pa.string()
    )


def _spelled(value: object) -> str | None:
    """Return a value as text: JSON for numbers and containers. None stays None."""
    if value is None or isinstance(value, str):
        return value
    value = inputs.plain(value)
    if isinstance(value, bool | int | float | list | tuple | dict):
        return json.dumps(value, default=str)
    return str(value)


def _is_long(value: object) -> bool:
    """Tell whether a value holds an integer that a float64 would round."""
    value = inputs.plain(value)
    if isinstance(value, dict):
        return any(map(_is_long, value.values()))
    if isinstance(value, list):
        return any(map(_is_long, value))
    return isinstance(value, int) and abs(value) > 2**53
