"""Read rows from xlsx and Parquet files."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import AltiError
from .layout import HEADER_WITHIN, FileLayout, Record, under_header

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import EmptyCell, ReadOnlyCell
    from openpyxl.worksheet.worksheet import Worksheet


def xlsx(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield the rows of a workbook's sheet."""
    try:
        import openpyxl
    except ImportError as error:
        raise AltiError("Reading xlsx needs openpyxl: pip install openpyxl.") from error
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            rows = (
                (f"{path.name}, row {number}", [_value(cell) for cell in cells])
                for number, cells in enumerate(_sheet(book, path, layout).iter_rows(), 1)
            )
            yield from under_header(rows, layout, path.name)
        except (AltiError, Warning):
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
            raise AltiError(
                f"{path.name} is cut short, damaged or not an xlsx file ({error}). Save it again."
            ) from error


def _sheet(book: "Workbook", path: Path, layout: FileLayout) -> "Worksheet":
    """Return the sheet that the user named, or else the only one with a header, or the first."""
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size.
    if layout.sheet is not None:
        if layout.sheet not in book.sheetnames:
            raise AltiError(f"{path.name} has no sheet {layout.sheet!r}, only {book.sheetnames}.")
        return book[layout.sheet]
    first_rows = {sheet: islice(sheet.values, HEADER_WITHIN) for sheet in book.worksheets}
    with_header = [sheet for sheet, rows in first_rows.items() if any(map(layout.is_header, rows))]
    if len(with_header) > 1:
        titles = [sheet.title for sheet in with_header]
        raise AltiError(f"{path.name} has rows on the sheets {titles}. Choose one with --sheet.")
    return (with_header or book.worksheets)[0]


def _value(cell: "ReadOnlyCell | EmptyCell") -> object:
    """Return a cell as text, as a CSV would hold it.

    A date or a formatted number keeps its type, since the text that was typed is lost.
    """
    value = cell.value
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    if type(value) in (int, float) and cell.number_format in ("General", "@"):
        return str(value)
    return "" if value is None else value


def parquet(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield the rows of a Parquet file, with each cell in its own type."""
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = layout.header(file.schema_arrow.names, path.name)
            for batch in file.iter_batches(1024):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield Record(
                        f"{path.name}, row {number}", dict(zip(names, values, strict=True))
                    )
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise AltiError(
            f"{path.name} is not a whole Parquet file ({error}). Copy it again."
        ) from error
