"""Read rows from CSV, TSV, JSON, Parquet, xlsx and plain text files.

A cell that holds text is never converted. A file that can be read in two ways is refused, with the
option that settles the question.
"""

from collections.abc import Iterator
from pathlib import Path

from ..errors import AltiError, check_choice
from . import delimited, lines, objects, sheets
from .layout import FileLayout, Record, Role

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx", "txt")
_ALIASES = dict(tab="tsv", ndjson="jsonl", json="jsonl", pq="parquet", xlsm="xlsx", text="txt")
__all__ = ["FORMATS", "FileLayout", "Record", "Role", "read"]


def read(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield each row that is not blank. A column that plays a role gets that role's name."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise AltiError(f"{path} {problem}. Give the path of a file with rows.")
    if layout.format:
        kind = check_choice("format", _ALIASES.get(layout.format, layout.format), FORMATS)
    else:
        kind = _format_from_name(path)
    if kind in ("xlsx", "parquet") and path.suffix.lower() == ".gz":
        raise AltiError(f"{path.name} is compressed twice. Unpack it first.")
    try:
        if kind in ("csv", "tsv"):
            yield from delimited.read(path, layout)
        elif kind == "txt":
            yield from lines.plain(path, layout)
        elif kind == "jsonl":
            yield from objects.read(path, layout)
        elif kind == "xlsx":
            yield from sheets.xlsx(path, layout)
        else:
            yield from sheets.parquet(path, layout)
    except OSError as error:
        raise AltiError(f"Could not read {path}: {error.strerror or error}.") from error


def _format_from_name(path: Path) -> str:
    """Return the format that a file's name shows, or refuse."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")
    kind = _ALIASES.get(ending, ending)
    if kind not in FORMATS:
        raise AltiError(
            f"The name {path.name} does not show its format. Give --format, one of "
            f"{', '.join(FORMATS)}; save an old .xls or an .ods file as .xlsx first."
        )
    return kind
