"""Write files atomically, and keep text from being run as a spreadsheet formula."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from .errors import AltiError

PathLike = str | os.PathLike[str]
T = TypeVar("T")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is safely on disk."""
    path = Path(path).expanduser()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.touch()
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise AltiError(
            f"Could not write {path} ({error.strerror or error}). Check that its folder exists, "
            "is writable and has room."
        ) from error
    finally:
        if draft.parent.is_dir():
            draft.unlink(missing_ok=True)


def write(path: PathLike, content: str | bytes) -> None:
    """Write a file whole or not at all. Text is encoded as UTF-8."""
    if isinstance(content, str):
        content = content.encode()
    with atomic(path) as draft:
        draft.write_bytes(content)


def as_spreadsheet_text(value: T) -> T | str:
    """Put a quote before text that a spreadsheet would run as a formula. Other values stay."""
    if not isinstance(value, str):
        return value
    if value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
