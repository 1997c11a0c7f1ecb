"""Read text files line by line: decode them, and make rows of plain and parallel files."""

import gzip
import io
import json
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO

from bs4 import UnicodeDammit

from ..errors import AltiError, warn
from .layout import ROW_LIMIT, FileLayout, Record

_LARGEST = 2**31  # The most bytes that are decoded at once.


def read_lines(path: Path, encoding: str | None = None, limit: int = ROW_LIMIT) -> Iterator[str]:
    """Yield a file's lines, with every kind of line break as a plain newline.

    With an `encoding` the file is streamed. Without one, it is read whole to detect its encoding.
    """
    number = 0
    try:
        with _open_text(path, encoding) as file:
            read_line = partial(file.readline, limit + 2)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) > limit + 1:
                    raise AltiError(
                        f"{path.name}, line {number} has more than {ROW_LIMIT:,} characters, the "
                        "limit for a row. Split or remove it."
                    )
                if "\0" in line:
                    raise AltiError(
                        f"{path.name}, line {number} holds a NUL byte, so it is not text in this "
                        "encoding. Check --format and --encoding."
                    )
                # Files that were joined keep their byte-order marks; DOS ends one with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except (UnicodeError, LookupError) as error:
        raise AltiError(
            f"{path.name} cannot be decoded after line {number} ({error}). Save it as UTF-8, or "
            "give its --encoding."
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise AltiError(
            f"{path.name} is not a whole gzip file ({error}). Copy it again."
        ) from error


def _open_text(path: Path, encoding: str | None) -> io.TextIOWrapper | io.StringIO:
    """Open a file as text. Without an `encoding`, detect it, and warn unless it is a UTF."""
    if encoding:
        return io.TextIOWrapper(_open_bytes(path), encoding)
    with _open_bytes(path) as file:
        content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        raise AltiError(f"{path.name} is too large to decode at once. Give its --encoding.")
    text = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "windows-1252"])
    guess = text.original_encoding or "utf-8"
    if text.contains_replacement_characters and text.unicode_markup:
        raise UnicodeError("no encoding fits its bytes")
    if not guess.startswith("utf"):
        warn(f"{path.name} is not UTF-8, so it is read as {guess.title()}. See --encoding.")
    return io.StringIO(text.unicode_markup, newline=None)


def _open_bytes(path: Path) -> gzip.GzipFile | BinaryIO:
    """Open a file for reading bytes, and decompress it if its name ends in `.gz`."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    return path.open("rb")


@contextmanager
def standard_input() -> Iterator[Path]:
    """Yield the path of a temporary copy of standard input, to be read like any other file."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            start = sys.stdin.buffer.read(2)
            is_gzip = start == b"\x1f\x8b"
            path = Path(folder, "stdin.txt.gz" if is_gzip else "stdin.txt")
            with path.open("wb") as file:
                file.write(start)
                shutil.copyfileobj(sys.stdin.buffer, file)
            yield path
    except OSError as error:
        raise AltiError(
            f"Could not copy standard input to a temporary file ({error}). Free some room, or "
            "set TMPDIR."
        ) from error


def plain(path: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield each line that is not blank as a row with one column."""
    is_first = True
    for number, line in enumerate(read_lines(path, layout.encoding), 1):
        if not line.strip():
            continue
        if is_first and layout.format is None and _looks_like_header(line, layout):
            raise AltiError(
                f"{path.name}, line {number} looks like a header. Give --format tsv or csv for a "
                "table, or --format txt to take every line as a prompt."
            )
        is_first = False
        layout.found.taken[layout.main] = "each line"
        yield Record(f"{path.name}, line {number}", {layout.main: line.removesuffix("\n")})


def parallel(source: Path, target: Path, layout: FileLayout) -> Iterator[Record]:
    """Yield a row for each pair of lines in two parallel files."""
    for path in (source, target):
        if not path.is_file():
            raise AltiError(f"{path} is not a file. Give two text files with a sentence a line.")
    layout.found.taken |= {layout.main: source.name, "target": target.name}
    pairs = zip_longest(read_lines(source, layout.encoding), read_lines(target, layout.encoding))
    for number, pair in enumerate(pairs, 1):
        if not any(line and line.strip() for line in pair):
            continue
        if None in pair:
            shorter = (source, target)[pair.index(None)]
            raise AltiError(
                f"{shorter.name} ends before line {number}, and the "
                "other file does not, so they are not parallel. Give each the same lines."
            )
        texts = (line.removesuffix("\n") for line in pair)
        yield Record(f"line {number}", dict(zip((layout.main, "target"), texts, strict=True)))


def _looks_like_header(line: str, layout: FileLayout) -> bool:
    """Tell whether some separator splits a line into short names, among them the main column's."""
    for delimiter in "\t,;":
        cells = line.replace('"', "").split(delimiter)
        if layout.is_header(cells) and all(len(cell.split()) <= 2 for cell in cells):
            return True
    return False
