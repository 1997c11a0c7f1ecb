"""Rows from files as people save them. Text stays text; what is ambiguous is refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import AltiError, check_choice
from . import delimited, lines, objects, sheets
from .layout import FileLayout, Record, Role

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx", "txt")
_ALIASES = dict(tab="tsv", ndjson="jsonl", json="jsonl", pq="parquet", xlsm="xlsx", text="txt")
__all__ = ["FORMATS", "FileLayout", "Record", "Role", "read"]


def read(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Stream each row that is not blank. Columns that the layout knows get its names."""
    if not path.is_file():
        what = "is a folder" if path.is_dir() else "does not exist"
        raise AltiError(f"{path} {what}. Give the path of a file with rows.")
    kind = check_choice(
        "format", _ALIASES.get(layout.format or "", layout.format) or _format(path), FORMATS
    )
    if kind in ("xlsx", "parquet") and path.suffix.lower() == ".gz":
        raise AltiError(f"{path.name} is compressed twice. Unpack it first.")
    try:
        if kind in ("csv", "tsv"):
            yield from delimited.read(path, layout)
        elif kind == "txt":
            yield from lines.plain(path, layout)
        elif kind == "jsonl":
            yield from objects.read(path, layout)
        else:
            yield from (sheets.xlsx if kind == "xlsx" else sheets.parquet)(path, layout)
    except OSError as error:
        raise AltiError(f"Could not read {path}: {error.strerror or error}.") from error


def _format(path: Path) -> Any:
    ending = Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")
    if (kind := _ALIASES.get(ending, ending)) not in FORMATS:
        raise AltiError(
            f"The name {path.name} does not show its format. Give --format, one of "
            f"{', '.join(FORMATS)}; save an old .xls or an .ods file as .xlsx first."
        )
    return kind
