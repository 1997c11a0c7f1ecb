"""Text files by the line: plain lines, parallel files and JSON Lines."""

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
from typing import Any

from bs4 import UnicodeDammit

from ..errors import AltiError, warn
from .layout import ROW_LIMIT, FileLayout, Record

_LARGEST = 2**31


def raw(path: Path, encoding: str | None = None, limit: int = ROW_LIMIT) -> Iterator[str]:
    """Yield lines, each ending in a plain newline. Only with an `encoding` are they streamed."""
    number = 0
    try:
        with io.TextIOWrapper(opened(path), encoding) if encoding else _decoded(path) as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 2), ""), 1):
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


def _decoded(path: Path) -> io.StringIO:
    with opened(path) as file:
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


def opened(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def standard_input() -> Iterator[Path]:
    """Copy standard input to a file, so that it is read as one."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            start = sys.stdin.buffer.read(2)
            path = Path(folder, "stdin.txt.gz" if start == b"\x1f\x8b" else "stdin.txt")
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
    first = True
    for number, line in enumerate(raw(path, layout.encoding), 1):
        if not line.strip():
            continue
        if first and layout.format is None and _looks_like_header(line, layout):
            raise AltiError(
                f"{path.name}, line {number} looks like a header. Give --format tsv or csv for a "
                "table, or --format txt to take every line as a prompt."
            )
        first = False
        layout.found.taken[layout.main] = "each line"
        yield Record(f"{path.name}, line {number}", {layout.main: line.removesuffix("\n")})


def parallel(source: Path, target: Path, layout: FileLayout) -> Iterator[Record]:
    for path in (source, target):
        if not path.is_file():
            raise AltiError(f"{path} is not a file. Give two text files with a sentence a line.")
    layout.found.taken |= {layout.main: source.name, "target": target.name}
    for number, pair in enumerate(
        zip_longest(raw(source, layout.encoding), raw(target, layout.encoding)), 1
    ):
        if not any(line and line.strip() for line in pair):
            continue
        if None in pair:
            raise AltiError(
                f"{(source, target)[pair.index(None)].name} ends before line {number}, and the "
                "other file does not, so they are not parallel. Give each the same lines."
            )
        texts = (line.removesuffix("\n") for line in pair)
        yield Record(f"line {number}", dict(zip((layout.main, "target"), texts, strict=True)))


def _looks_like_header(line: str, layout: FileLayout) -> bool:
    cells = [line.replace('"', "").split(delimiter) for delimiter in "\t,;"]
    return any(layout.is_header(row) and all(len(c.split()) <= 2 for c in row) for row in cells)
