"""Read any input once into a temporary file of shards, which checks and fingerprints all of it."""

import hashlib
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from .. import tables
from ..errors import AltiError, warn
from ..tables import Layout, Record, lines
from ..tables.layout import ROW_LIMIT

ROLES = ("text", "answer", "incorrect", "target")


def layout(columns: Mapping[str, str], **reading: Any) -> Layout:
    """`columns` names the user's column for some of our roles. A source is the same as a text."""
    columns = {"text" if role == "source" else role: name for role, name in columns.items()}
    if unknown := set(columns) - set(ROLES):
        raise AltiError(
            f"columns= has no role {unknown.pop()!r}. Use {', '.join(ROLES)} or source."
        )
    known = {columns["text"]: "text"} if "text" in columns else {"text": "text", "source": "text"}
    known |= {role: role for role in ROLES[1:] if role not in (*columns, *columns.values())}
    known |= {name: role for role, name in columns.items()}
    return Layout(known, tuple(columns), **reading)


def records(data: Any, layout: Layout) -> Iterator[Record]:
    if isinstance(data, tuple) and len(data) == 2 and all(isinstance(p, os.PathLike) for p in data):
        yield from lines.parallel(Path(data[0]), Path(data[1]), layout)
    elif isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        yield from _standard_input(layout) if str(path) == "-" else tables.read(path, layout)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        yield from _objects(data, layout)
    else:
        raise AltiError(
            f"The data is a {type(data).__name__}. Give a path, a DataFrame, one split of a "
            "Dataset, or an iterable of strings or dicts."
        )


def _standard_input(layout: Layout) -> Iterator[Record]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise AltiError("Several workers cannot share standard input. Give them a file.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stdin.txt")
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        if layout.format is None and next(lines.raw(path, layout.encoding), "").startswith('{"'):
            layout = replace(layout, format="jsonl")
        yield from tables.read(path, layout)


def _objects(data: Any, layout: Layout) -> Iterator[Record]:
    if hasattr(data, "itertuples"):  # pandas
        frame = data
        data = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(False, None))
        layout.header(list(frame.columns), "The DataFrame")
    elif hasattr(data, "iter_rows"):  # Polars
        data = data.iter_rows(named=True)
    for k, item in enumerate(data):
        if isinstance(item, str) or item is None:
            yield Record(f"row {k}", {"text": item})
            continue
        if not isinstance(item, Mapping):
            raise AltiError(f"Row {k} is a {type(item).__name__}. Each must be a string or a dict.")
        names = layout.known_names(tuple(item), f"Row {k}")
        yield Record(f"row {k}", dict(zip(names, map(_present, item.values()), strict=True)))


def _present(value: Any) -> Any:
    """None for pandas's ways to say that a value is missing."""
    missing = type(value).__name__ in ("NAType", "NaTType")
    return None if missing or (isinstance(value, float) and math.isnan(value)) else value


class Source:
    """The rows, in shards that can be read in any order."""

    def __init__(self, data: Any, layout: Layout, shard_rows: int) -> None:
        self.shard_rows, self.rows = shard_rows, 0
        self.types: dict[str, pa.DataType] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = [0]
        digest = hashlib.sha256()
        try:
            stream = _with_warnings(records(data, layout))
            while chunk := [_checked(record) for record in islice(stream, shard_rows)]:
                for values in chunk:
                    digest.update(json.dumps(values, default=str).encode())
                self._add(chunk)
            if not self.rows:
                raise AltiError("The input has no rows. Give at least one text.")
            for role in ("text", *layout.required):
                if role not in self.types:
                    raise layout.missing(role, list(self.types), "The input")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise AltiError(
                    f"Could not copy the input to {tempfile.gettempdir()} ({error}). Free some "
                    "room there, or set TMPDIR."
                ) from error
            raise
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def close(self) -> None:
        self._file.close()

    def shard(self, index: int) -> pa.Table:
        """With every column of the whole input, each in one type."""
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

    def _add(self, chunk: list[dict[str, Any]]) -> None:
        columns = {}
        for name in dict.fromkeys(["text", *(name for values in chunk for name in values)]):
            values = [row.get(name) for row in chunk]
            try:
                columns[name] = pa.array(values)
            except (pa.ArrowException, OverflowError, UnicodeError):
                columns[name] = _as_text(values)
            if any(name in row for row in chunk):
                self.types[name] = _common(self.types.get(name, pa.null()), columns[name].type)
        table = pa.table(columns)
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._ends.append(self._file.tell())
        self.rows += len(chunk)


def _with_warnings(stream: Iterator[Record]) -> Iterator[Record]:
    """Texts are never changed, but editors add characters that cannot be seen and that tokenise."""
    pending = {
        "a non-breaking space": re.compile("\xa0"),
        "a space at its end": re.compile(r"[ \t]\Z"),
    }
    for record in stream:
        text = record.values.get("text")
        for what in [
            w for w, sign in pending.items() if isinstance(text, str) and sign.search(text)
        ]:
            del pending[what]
            warn(
                f"{record.where}: the text has {what}, as later rows may. It is kept, and may "
                "change the tokens. Remove it if you did not mean it."
            )
        yield record


def _checked(record: Record) -> dict[str, Any]:
    values = dict(record.values)
    for role in values.keys() & ROLES:
        value = values[role]
        if type(value) is int or (
            hasattr(value, "dtype") and value.dtype.kind in "iu" and not value.shape
        ):
            value = str(value)
        if value is not None and not isinstance(value, str):
            raise AltiError(
                f"{record.where}: the {role} is the {type(value).__name__} {str(value)[:40]}, and "
                "what was typed is lost. Store the column as text."
            )
        if len(value or "") > ROW_LIMIT:
            raise AltiError(
                f"{record.where}: the {role} has more than {ROW_LIMIT:,} characters, the limit "
                "for a row. Split or remove it."
            )
        if value and not value.isascii() and value != value.encode(errors="replace").decode():
            raise AltiError(f"{record.where}: the {role} is not valid Unicode. Mend or remove it.")
        values[role] = value or None
    return values


def _common(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (a, b)]
        unified = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if "struct<>" in str(unified) else unified  # Parquet has no empty struct.


def _as_text(values: list[Any]) -> pa.Array:
    texts = (v if v is None or isinstance(v, str) else json.dumps(v, default=str) for v in values)
    return pa.array([t and t.encode(errors="backslashreplace") for t in texts], pa.string())
