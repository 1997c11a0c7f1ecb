"""Read any input once into a temporary file of shards, which checks and fingerprints all of it."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from ..errors import AltiError
from ..tables import FileLayout, Record, cells
from ..text import inputs
from . import records

# A hidden column: as JSON, the form of each role's cell that was not text.
FORMS = "\0forms"


class ShardedRows:
    """The rows, in shards that can be read in any order."""

    def __init__(self, data: Any, layout: FileLayout, shard_rows: int) -> None:
        self.layout = layout
        self.roles = [role.name for role in layout.roles if role.name in layout.columns.values()]
        self.shard_rows, self.rows = shard_rows, 0
        self.types: dict[str, pa.DataType] = {}
        self.forms: set[tuple[str, str]] = set()
        self.has_trailing_space = False
        self._long: set[str] = set()  # columns with an integer that no float holds
        self._ends, self._stack = [0], ExitStack()
        digest = hashlib.sha256()
        try:
            self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            read = cells.warn_of_oddities(records.read(data, layout))
            stream = (cells.checked(record, self.roles) for record in read)
            while chunk := list(islice(stream, shard_rows)):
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
        self._file.seek(self._ends[index])
        table = pa.ipc.open_stream(
            self._file.read(self._ends[index + 1] - self._ends[index])
        ).read_all()
        columns = {}
        for name, kind in self.types.items():
            kind = pa.string() if kind == pa.null() else kind
            values = table[name].to_pylist() if name in table.column_names else [None] * len(table)
            columns[name] = _as_text(values) if kind == pa.string() else pa.array(values, kind)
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

    def _add(self, chunk: list[dict[str, Any]]) -> None:
        columns = {}
        for name in dict.fromkeys(["text", *(name for values in chunk for name in values)]):
            values = [row.get(name) for row in chunk]
            # Arrow would make 1.0 of True beside a number, and round a long integer beside a float.
            sorts = {isinstance(inputs.plain(v), bool) for v in values if v is not None}
            try:
                columns[name] = pa.array(values) if len(sorts) < 2 else _as_text(values)
            except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
                columns[name] = _as_text(values)
            if any(name in row for row in chunk):
                self.types[name] = _common(self.types.get(name, pa.null()), columns[name].type)
                self._long |= {name} if any(map(_is_long, values)) else set()
                if name in self._long and "double" in str(self.types[name]):
                    self.types[name] = pa.string()
        table = pa.table(columns)
        with pa.ipc.new_stream(content := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        self._file.write(content.getvalue())
        self._file.flush()
        self._ends.append(self._file.tell())
        self.rows += len(chunk)


def _common(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if pa.null() not in (a, b) and pa.types.is_decimal(a) != pa.types.is_decimal(b):
        return pa.string()  # No other type holds both a decimal and a float as they were.
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (a, b)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if "struct<>" in str(unified) else unified  # Parquet has no empty struct.


def _as_text(values: list[Any]) -> pa.Array:
    texts = (v if v is None or isinstance(v, str) else _spelled(v) for v in values)
    return pa.array([t and t.encode(errors="backslashreplace") for t in texts], pa.string())


def _spelled(value: Any) -> str:
    value = inputs.plain(value)
    is_json = isinstance(value, bool | int | float | list | tuple | dict)
    return json.dumps(value, default=str) if is_json else str(value)


def _is_long(value: Any) -> bool:
    value = inputs.plain(value)
    if isinstance(value, list | dict):
        return any(map(_is_long, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53
