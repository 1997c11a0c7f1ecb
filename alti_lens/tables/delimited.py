"""Read CSV and TSV files. The header shows the separator, so none is guessed from the rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from ..errors import AltiError
from . import lines
from .layout import HEADER_WITHIN, ROW_LIMIT, FileLayout, Record, under_header

# The separator of a file with one column. No text holds this character.
_NO_SEPARATOR = "\x1f"


def read(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Return the rows of a CSV or TSV file."""
    text = list(lines.read_lines(path, layout.encoding))
    named_tsv = layout.format == "tsv" or ".tsv" in map(str.lower, path.suffixes[-2:])
    default = "\t" if named_tsv else ","
    delimiter, spaced = _separator(text, layout) or (default, False)
    is_tsv = delimiter == "\t" or (delimiter == _NO_SEPARATOR and named_tsv)
    check_quotes = layout.quotes is None and not is_tsv

    def parse(quotes: bool) -> Iterator[Record]:
        cells = _cells(text, path.name, delimiter, quotes, spaced, check_quotes)
        return under_header(cells, layout, path.name)

    if layout.quotes is not None or not is_tsv or not any('"' in line for line in text):
        return parse(quotes=layout.quotes is not False)
    # Spreadsheets quote cells in TSV, and most other programs take quotes as text. So try both.
    readings = []
    for quotes in (True, False):
        try:
            readings.append(list(parse(quotes)))
        except AltiError:
            if not quotes and not readings:
                raise
    if len(readings) == 1:
        return iter(readings[0])
    return iter(_likelier(*readings))


def _count_short_rows(records: list[Record]) -> int:
    return sum(None in record.values.values() for record in records)


def _likelier(quoted: list[Record], bare: list[Record]) -> list[Record]:
    """Choose between a TSV file's rows with quotes parsed, and with quotes as text, or refuse."""
    short_quoted, short_bare = _count_short_rows(quoted), _count_short_rows(bare)
    if short_quoted < short_bare:
        return quoted
    if short_bare < short_quoted:
        return bare
    doubt = None  # Where the two readings differ.
    for quoted_row, bare_row in zip_longest(quoted, bare):
        if quoted_row is None or quoted_row.where != bare_row.where:
            doubt = bare_row.where
            break
        if quoted_row.values != bare_row.values:
            if any('"' in (cell or "") for cell in quoted_row.values.values()):
                return quoted  # Doubled quotes come only from a program that quotes.
            doubt = doubt or bare_row.where
    if doubt:
        raise AltiError(
            f"{doubt} has quotes that may wrap a cell or be part of its text. Give --quotes if "
            "they wrap it, and --no-quotes if they are text."
        )
    return bare


def _separator(text: list[str], layout: FileLayout) -> tuple[str, bool] | None:
    """Return the header's separator and whether a space follows it, or None without a header."""
    if layout.headless:
        return "\t", False
    filled = (line for line in text if line.strip())
    for line in islice(filled, HEADER_WITHIN + 1):
        for delimiter in "\t,;|":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if len(cells) > 1 and layout.is_header(cells):
                    return delimiter, line.count(f"{delimiter} ") >= len(cells) - 1
        if layout.is_header([line.strip().strip('"')]):
            return _NO_SEPARATOR, False
    return None


def _cells(
    text: list[str], name: str, delimiter: str, quotes: bool, spaced: bool, check_quotes: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place in the file and its cells.

    With `check_quotes`, refuse a quoted cell whose lines each look like a row of their own.
    """
    csv.field_size_limit(max(ROW_LIMIT, csv.field_size_limit()))
    reader = csv.reader(
        text,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    start = 1
    try:
        for cells in reader:
            spanned = text[start - 1 : reader.line_num]
            if (
                check_quotes
                and len(spanned) > 1
                and _look_like_rows(spanned, delimiter, len(cells), spaced)
            ):
                raise AltiError(
                    f"{name}, line {start} opens a quote that closes on line {reader.line_num}, "
                    "but each of these lines looks like a row of its own. Give --no-quotes if the "
                    "quotes are text, and --quotes if they wrap one cell."
                )
            yield f"{name}, line {start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise AltiError(
            f"{name}, line {start} has a quote that is not closed at its cell's end, or a "
            f"cell of more than {ROW_LIMIT:,} characters ({error}). Double each quote inside a "
            "quoted cell, or give --no-quotes if quotes are text."
        ) from None


def _look_like_rows(spanned: list[str], delimiter: str, width: int, spaced: bool) -> bool:
    """Tell whether the lines of one parsed row look like rows that a stray quote has joined."""
    if width == 1:  # With no separator to go by, an inch mark is the sign.
        return re.search(r'\d"\s*$', spanned[-1]) is not None
    separator = re.escape(delimiter)
    if not spaced:
        separator += r"(?=\S)"  # In prose, a space follows a comma.
    return all(len(re.findall(separator, line)) == width - 1 for line in spanned if line.strip())
