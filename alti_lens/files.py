"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import AltiError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A hidden path to write to, which takes the place of `path` once it is safely on disk."""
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
