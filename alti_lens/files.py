"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import AltiError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Give a hidden path to write to, which takes the place of `path` once it is safely on disk."""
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
    with atomic(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def as_spreadsheet_text(value: Any) -> Any:
    """Mark text that a spreadsheet would run as a formula. Other values stay as they are."""
    is_text = isinstance(value, str)
    if is_text and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in tuple("=+-@")):
        return f"'{value}"
    return value
