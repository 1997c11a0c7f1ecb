"""A run's folder: its manifest, its shards, and who may write to it (docs/formats.md).

Workers share nothing but this folder. Names that start with `_` or `.` are no part of the table.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from .. import files
from ..errors import AltiError

FORMAT = 1
# A newer release or another host of the same model may finish a run.
_FREE = ("version", "host")


@dataclass(frozen=True)
class Worker:
    rank: int
    count: int
    run: str  # the same for every worker of one launch

    @classmethod
    def from_environment(cls) -> "Worker":
        """As torchrun and accelerate set it."""
        count = int(os.environ.get("WORLD_SIZE", 1))
        if count == 1 or "RANK" not in os.environ:
            return cls(0, 1, uuid.uuid4().hex)
        names = ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
        return cls(int(os.environ["RANK"]), count, " ".join(os.environ.get(n, "") for n in names))


class Folder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser()
        self._locks = self.path / "_locks"

    def manifest(self) -> dict[str, Any] | None:
        path = self.path / "_manifest.json"
        if self.path.exists() and not self.path.is_dir():
            raise AltiError(f"{self.path} is a file. The output needs a folder.")
        if not path.exists():
            # The manifest is written before any shard, so one may just have appeared.
            if any(self.path.glob("[!_.]*")) and not path.exists():
                raise AltiError(f"{self.path} holds other files. Give a new or empty folder.")
            return None
        try:
            stored = json.loads(path.read_text("utf-8"))
            newer = stored["format"] > FORMAT
            int(stored["shard_rows"])
        except (ValueError, KeyError, TypeError) as error:
            raise AltiError(f"{path} is damaged. Restore it, or use another folder.") from error
        if newer:
            raise AltiError(f"{self.path} has format {stored['format']}. Upgrade alti-lens.")
        return dict(stored)

    @contextmanager
    def gate(self) -> Iterator[None]:
        """One worker at a time, for the moments in which they start and finish."""
        try:
            self._locks.mkdir(parents=True, exist_ok=True)
            with FileLock(self._locks / "gate"):
                yield
        except OSError as error:
            raise AltiError(
                f"Could not write in {self.path} ({error.strerror or error}). Check that it is "
                "writable and has room, then run the same command again."
            ) from error

    @contextmanager
    def claim(self, worker: Worker) -> Iterator[None]:
        """The system frees a dead worker's lock, so there is never one to clean up."""
        mine = FileLock(self._locks / f"{worker.rank}.lock", timeout=0)
        with self.gate():
            for note in self._locks.glob("*.run"):
                if note.read_text() != worker.run or note.stem == str(worker.rank):
                    try:
                        with FileLock(note.with_suffix(".lock"), timeout=0):
                            note.unlink()
                    except Timeout:
                        raise AltiError(
                            f"Another run is writing to {self.path}. Wait for it, or use another "
                            "folder."
                        ) from None
            (self._locks / f"{worker.rank}.run").write_text(worker.run)
            mine.acquire()
        try:
            yield
        finally:
            mine.release()

    def begin(self, manifest: dict[str, Any]) -> None:
        manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
        with self.gate():
            if (before := self.manifest()) is None:
                files.write(self.path / "_manifest.json", json.dumps(manifest, indent=2) + "\n")
            else:
                self.require_same(before, manifest)

    def require_same(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        for key, value in now.items():
            if isinstance(value, dict):
                self.require_same(before.get(key, {}), value)
            elif key not in _FREE and before.get(key) != value:
                what = f"{key} {before.get(key)!r}, not {value!r}"
                what = "other input" if key == "fingerprint" else what
                raise AltiError(
                    f"{self.path} holds a run with {what}. "
                    "Give the same input and settings to resume it, or use another folder."
                )

    def shard(self, index: int) -> Path:
        return self.path / f"part-{index:07d}.parquet"

    def has(self, index: int) -> bool:
        try:
            pq.read_metadata(self.shard(index))
        except (OSError, pa.ArrowException):  # Missing, or cut short by a copy: write it again.
            return False
        return True

    def write(self, index: int, table: pa.Table) -> None:
        with files.atomic(self.shard(index)) as draft:
            pq.write_table(table, draft, compression="zstd")

    def remove_drafts(self) -> None:
        for draft in self.path.glob(".*.part"):
            draft.unlink(missing_ok=True)
