"""CSV and TSV. The header shows the separator, so nothing is guessed from the rows."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from ..errors import AltiError
from . import lines
from .layout import HEADER_WITHIN, ROW_LIMIT, Layout, Record, under_header

# No text holds this, so with it a file has one column.
_NONE = "\x1f"


def read(path: Path, layout: Layout) -> Iterator[Record]:
    layout = lines.with_encoding(path, layout)
    delimiter, spaced = _separator(path, layout)
    is_tsv = delimiter == "\t" or (delimiter == _NONE and "tsv" in (layout.format, path.suffix[1:]))

    def parse(quotes: bool) -> Iterator[Record]:
        return under_header(_cells(path, layout, delimiter, quotes, spaced), layout, path.name)

    if layout.quotes is not None or not is_tsv:
        return parse(layout.quotes is not False)

    # Spreadsheets quote cells in TSV, and most other programs take quotes as they are.
    failures = {}
    for quotes in (True, False):
        try:
            short = sum(None in record.values.values() for record in parse(quotes))
            failures[quotes] = short
        except AltiError as error:
            if not quotes and not failures:
                raise error from None
    if len(failures) == 1 or failures[True] != failures[False]:
        return parse(min(failures, key=failures.__getitem__))
    doubt = None
    for quoted, bare in zip_longest(parse(True), parse(False)):
        if quoted is None or quoted.where != bare.where:
            doubt = bare.where
            break
        if quoted.values != bare.values:
            if any('"' in (cell or "") for cell in quoted.values.values()):
                return parse(True)  # Doubled quotes come only from a program that quotes.
            doubt = doubt or bare.where
    if doubt:
        raise AltiError(
            f"{doubt} has quotes that may wrap a cell or be part of its text. Give --quotes if "
            "they wrap it, and --no-quotes if they are text."
        )
    return parse(False)


def _separator(path: Path, layout: Layout) -> tuple[str, bool]:
    """The separator, and whether a space follows it."""
    if layout.headless:
        return "\t", False
    filled = (line for line in lines.raw(path, layout) if line.strip())
    for line in islice(filled, HEADER_WITHIN + 1):
        for delimiter in "\t,;|":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if len(cells) > 1 and layout.is_header(cells):
                    return delimiter, line.count(f"{delimiter} ") >= len(cells) - 1
        if layout.is_header([line.strip().strip('"')]):
            return _NONE, False
    return "\t" if "tsv" in (layout.format, path.suffix[1:]) else ",", False


def _cells(
    path: Path, layout: Layout, delimiter: str, quotes: bool, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(ROW_LIMIT, csv.field_size_limit()))
    reader = csv.reader(
        lines.raw(path, layout),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    start = 1
    try:
        for cells in reader:
            yield f"{path.name}, line {start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise AltiError(
            f"{path.name}, line {start} has a quote that is not closed at its cell's end, or a "
            f"cell of more than {ROW_LIMIT:,} characters ({error}). Double each quote inside a "
            "quoted cell, or give --no-quotes if quotes are text."
        ) from None
