"""Where an evaluation's files come from: the user, or a public origin at a fixed commit."""

import hashlib
import http.client
import json
import os
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from .. import files, tables
from ..errors import AltiError, check_count
from ..tables import cells

T = TypeVar("T")
Data = files.PathLike | None
Rows = str | slice | None

ORIGINS: dict[str, Any] = json.loads(Path(__file__).with_name("origins.json").read_text())
_SERVER = "https://raw.githubusercontent.com"
_LARGEST = 2**25


@dataclass(frozen=True)
class TaskFile:
    """A file's checked rows, and the layout that knows which of its columns they came from."""

    layout: tables.FileLayout
    records: list[tables.Record]


def cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "alti-lens")
    return Path(os.environ.get("ALTI_LENS_CACHE") or home).expanduser()


def locate(data: Data, sets: Iterable[str], endings: Iterable[str] = tables.FORMATS) -> list[Path]:
    """Give the user's file, the tables in their folder or in its `sets`, or else the
    public `sets`.
    """
    if data is None:
        return [download(name, file) for name in sets for file in ORIGINS[name]["sha256"]]
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise AltiError(f"{path} does not exist. Give a file or a folder as the data.")
    paths = []
    for folder in [path / name for name in sets if (path / name).is_dir()] or [path]:
        inside = [p for p in sorted(folder.glob("[!._~]*")) if p.suffix[1:].lower() in endings]
        # A copy of a public set may hold more files than the paper used.
        used = ORIGINS.get(folder.resolve().name, {}).get("sha256", ())
        whole = used and set(used) <= {p.name for p in inside}
        paths += [p for p in inside if not whole or p.name in used]
    if not paths:
        raise AltiError(f"{path} holds no file that ends in {', '.join(endings)}. Give the file.")
    stems = [p.stem for p in paths]
    if "csv" in endings and (twice := next((s for s in stems if stems.count(s) > 1), None)):
        raise AltiError(f"{path} holds two files named {twice}. Give the one to use.")
    return paths


class DownloadError(AltiError):
    """A public file could not be fetched."""


def download(name: str, file: str, option: str = "--data") -> Path:
    path, checksum = cache() / name / file, ORIGINS[name]["sha256"][file]
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
        return path
    server = os.environ.get("ALTI_LENS_MIRROR", _SERVER).rstrip("/")
    address = f"{server}/{ORIGINS[name]['path']}/{file}"
    remedy = f"Fetch it by other means and put it at {path}, or give a copy with {option}."
    try:
        with urllib.request.urlopen(address, timeout=20) as response:
            content = response.read(_LARGEST)
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise DownloadError(f"Could not download {address} ({reason}). {remedy}") from error
    if hashlib.sha256(content).hexdigest() != checksum:
        raise DownloadError(f"{address} came with the wrong checksum, so it is not used. {remedy}")
    files.write(path, content)
    return path


def choose(items: Iterable[T], rows: Rows, limit: int | None) -> list[T]:
    if limit is not None:
        check_count("limit", limit)
    named = {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}
    part = rows if isinstance(rows, slice) else named.get(rows)
    try:
        part = part or slice(*(int(k) if k else None for k in str(rows).split(":", 2)))
        if isinstance(rows, str) and rows not in named and ":" not in rows:
            raise ValueError(rows)
        return list(islice(islice(items, part.start, part.stop, part.step), limit))
    except ValueError:
        raise AltiError(f"rows={rows!r} is unknown. Use even, odd, or a slice like ::3.") from None


def read(
    path: Path, layout: tables.FileLayout, rows: Rows, limit: int | None, progress: bool
) -> TaskFile:
    """Read the chosen rows of a file, and with `progress` say which column was taken for what."""
    records = choose(tables.read(path, layout), rows, limit)
    if not records:
        raise AltiError(f"{path.name} has no rows to evaluate. Check the file and --rows.")
    layout.require_columns(path.name)
    if not is_public(path):
        records = list(cells.warn_of_oddities(records))
    if progress:
        layout.announce(path.name)
    played = list(layout.columns.values())
    return TaskFile(layout, [cells.checked(record, played) for record in records])


def text(record: tables.Record, role: str) -> str:
    """Return the text that a row has in a role, or "" if it has none."""
    if record.forms.get(role) == "chat":
        raise AltiError(f"{record.where}: the {role} is a chat. This evaluation needs plain text.")
    value = record.values.get(role)
    if value is not None and type(value) not in (str, int):
        raise AltiError(f"{record.where}: the {role} is not text. Store the column as text.")
    return "" if value is None else str(value)


def is_public(*paths: Path) -> bool:
    """Tell by its content whether a file is a public set, since a user's own may have that name."""
    known = {checksum for origin in ORIGINS.values() for checksum in origin["sha256"].values()}
    return all(hashlib.sha256(path.read_bytes()).hexdigest() in known for path in paths)
