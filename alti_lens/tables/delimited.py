"""CSV and TSV. The header shows the separator, so nothing is guessed from the rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from ..errors import AltiError
from . import lines
from .layout import HEADER_WITHIN, ROW_LIMIT, FileLayout, Record, under_header

# No text holds this, so with it a file has one column.
_NONE = "\x1f"


def read(path: Path, layout: FileLayout) -> Iterator[Record]:
    text = list(lines.raw(path, layout.encoding))
    named_tsv = layout.format == "tsv" or ".tsv" in map(str.lower, path.suffixes[-2:])
    delimiter, spaced = _separator(text, layout) or ("\t" if named_tsv else ",", False)

    def parse(quotes: bool) -> Iterator[Record]:
        cells = _cells(
            text, path.name, delimiter, quotes, spaced, doubts=layout.quotes is None and not is_tsv
        )
        return under_header(cells, layout, path.name)

    is_tsv = delimiter == "\t" or (delimiter == _NONE and named_tsv)
    if layout.quotes is not None or not is_tsv or not any('"' in line for line in text):
        return parse(layout.quotes is not False)
    # Spreadsheets quote cells in TSV, and most other programs take quotes as they are.
    readings = []
    for quotes in (True, False):
        try:
            readings.append(list(parse(quotes)))
        except AltiError:
            if not quotes and not readings:
                raise
    return iter(_likelier(*readings) if len(readings) > 1 else readings[0])


def _likelier(quoted: list[Record], bare: list[Record]) -> list[Record]:
    short = [sum(None in record.values.values() for record in rows) for rows in (quoted, bare)]
    if short[0] != short[1]:
        return quoted if short[0] < short[1] else bare
    doubt = None
    for one, other in zip_longest(quoted, bare):
        if one is None or one.where != other.where:
            doubt = other.where
            break
        if one.values != other.values:
            if any('"' in (cell or "") for cell in one.values.values()):
                return quoted  # Doubled quotes come only from a program that quotes.
            doubt = doubt or other.where
    if doubt:
        raise AltiError(
            f"{doubt} has quotes that may wrap a cell or be part of its text. Give --quotes if "
            "they wrap it, and --no-quotes if they are text."
        )
    return bare


def _separator(text: list[str], layout: FileLayout) -> tuple[str, bool] | None:
    """Give the separator, and whether a space follows it."""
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
            return _NONE, False
    return None


def _cells(
    text: list[str], name: str, delimiter: str, quotes: bool, spaced: bool, doubts: bool
) -> Iterator[tuple[str, list[str]]]:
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
                doubts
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
    if width == 1:  # With no separator to go by, an inch mark is the sign.
        return re.search(r'\d"\s*$', spanned[-1]) is not None
    # In prose, a space follows a comma.
    separator = re.escape(delimiter) + ("" if spaced else r"(?=\S)")
    return all(len(re.findall(separator, line)) == width - 1 for line in spanned if line.strip())
