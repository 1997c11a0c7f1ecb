"""Find and read an evaluation's data: the user's files, or a public data set.

origins.json lists each public set's address at a fixed commit, and the checksums of its files.
"""

import hashlib
import http.client
import json
import os
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypedDict, TypeVar

from .. import files, tables
from ..errors import AltiError, check_count, option
from ..tables import cells

T = TypeVar("T")
Data = files.PathLike | None
Rows = str | slice | None


class DataOrigin(TypedDict):
    """Where a public data set lies on the server, and each file's checksum by the file's name."""

    path: str
    sha256: dict[str, str]


ORIGINS: dict[str, DataOrigin] = json.loads(Path(__file__).with_name("origins.json").read_text())
_SERVER = "https://raw.githubusercontent.com"
_MAX_DOWNLOAD_BYTES = 2**25
_NAMED_ROWS = {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


@dataclass(frozen=True)
class TaskFile:
    """A file's checked rows, and the layout that knows which of its columns they came from."""

    layout: tables.FileLayout
    records: list[tables.Record]


def cache() -> Path:
    """Return the folder for downloads and other cached files."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "alti-lens")
    return Path(os.environ.get("ALTI_LENS_CACHE") or home).expanduser()


def locate(data: Data, sets: Iterable[str], endings: Iterable[str] = tables.FORMATS) -> list[Path]:
    """Return the paths of the files to evaluate on.

    `data` is a file or a folder. If the folder has subfolders named after the `sets`, only those
    are searched. Without `data`, the public `sets` are downloaded.
    """
    if data is None:
        return [download(name, file) for name in sets for file in ORIGINS[name]["sha256"]]
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise AltiError(f"{path} does not exist. Give a file or a folder as the data.")
    folders = [path / name for name in sets if (path / name).is_dir()] or [path]
    paths = [file for folder in folders for file in _data_files(folder, endings)]
    if not paths:
        raise AltiError(f"{path} holds no file that ends in {', '.join(endings)}. Give the file.")
    if "csv" in endings:  # Each table becomes a subset, which is named after the file's stem.
        stems = [file.stem for file in paths]
        for stem in stems:
            if stems.count(stem) > 1:
                raise AltiError(f"{path} holds two files named {stem}. Give the one to use.")
    return paths


def _data_files(folder: Path, endings: Iterable[str]) -> list[Path]:
    """Return a folder's files that have one of the endings, without hidden and temporary ones."""
    paths = [path for path in sorted(folder.glob("[!._~]*")) if path.suffix[1:].lower() in endings]
    # A copy of a public set may hold more files than the paper used.
    origin = ORIGINS.get(folder.resolve().name)
    if origin and set(origin["sha256"]) <= {path.name for path in paths}:
        return [path for path in paths if path.name in origin["sha256"]]
    return paths


class DownloadError(AltiError):
    """A public file could not be fetched."""


def download(name: str, file: str, flag: str = "--data") -> Path:
    """Return the path of a public file in the cache, downloading it unless its checksum is right.

    `flag` is the option by which the user can pass a copy if the download fails.
    """
    path = cache() / name / file
    checksum = ORIGINS[name]["sha256"][file]
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
        return path
    server = os.environ.get("ALTI_LENS_MIRROR", _SERVER).rstrip("/")
    address = f"{server}/{ORIGINS[name]['path']}/{file}"
    remedy = f"Fetch it by other means and put it at {path}, or give a copy with {flag}."
    try:
        with urllib.request.urlopen(address, timeout=20) as response:
            content = response.read(_MAX_DOWNLOAD_BYTES)
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise DownloadError(f"Could not download {address} ({reason}). {remedy}") from error
    if hashlib.sha256(content).hexdigest() != checksum:
        raise DownloadError(f"{address} came with the wrong checksum, so it is not used. {remedy}")
    files.write(path, content)
    return path


def choose(items: Iterable[T], rows: Rows, limit: int | None) -> list[T]:
    """Return the items that `rows` selects, and at most `limit` of them."""
    if limit is not None:
        check_count("limit", limit)
    try:
        part = _as_slice(rows)
        return list(islice(islice(items, part.start, part.stop, part.step), limit))
    except ValueError:
        raise AltiError(
            f"{option('rows', rows)} is unknown. Use even, odd, or a slice like ::3."
        ) from None


def _as_slice(rows: Rows) -> slice:
    """Return the slice that `rows` stands for, or raise ValueError."""
    if isinstance(rows, slice):
        return rows
    if rows in _NAMED_ROWS:
        return _NAMED_ROWS[rows]
    if isinstance(rows, str) and ":" not in rows:
        raise ValueError(rows)
    bounds = [int(bound) if bound else None for bound in str(rows).split(":", 2)]
    return slice(*bounds)


def read(
    path: Path, layout: tables.FileLayout, rows: Rows, limit: int | None, progress: bool
) -> TaskFile:
    """Read and check the selected rows of a file. With `progress`, report each column's role."""
    records = choose(tables.read(path, layout), rows, limit)
    if not records:
        raise AltiError(f"{path.name} has no rows to evaluate. Check the file and --rows.")
    layout.require_columns(path.name)
    if not is_public(path):
        records = list(cells.warn_of_oddities(records))
    if progress:
        layout.announce(path.name)
    used_roles = list(layout.columns.values())
    return TaskFile(layout, [cells.checked(record, used_roles) for record in records])


def text(record: tables.Record, role: str) -> str:
    """Return the text that a row has in a role, or "" if it has none."""
    if record.forms.get(role) == "chat":
        raise AltiError(f"{record.where}: the {role} is a chat. This evaluation needs plain text.")
    value = record.values.get(role)
    if value is not None and type(value) not in (str, int):
        raise AltiError(f"{record.where}: the {role} is not text. Store the column as text.")
    if value is None:
        return ""
    return str(value)


def is_public(*paths: Path) -> bool:
    """Tell whether all files are public ones, by content: a user's file may have the same name."""
    known = {checksum for origin in ORIGINS.values() for checksum in origin["sha256"].values()}
    return all(hashlib.sha256(path.read_bytes()).hexdigest() in known for path in paths)
