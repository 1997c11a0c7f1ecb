"""A run's folder: its manifest, its shards, and who may write to it (docs/formats.md).

Workers share nothing but this folder. Names that start with `_` or `.` are no part of the table.
"""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import AcquireReturnProxy, BaseFileLock, FileLock, SoftFileLock, Timeout

from .. import files
from ..errors import AltiError
from .workers import Worker

FORMAT = 4
# These may differ on resuming: a newer release, or another wrapper of the model, may finish a run.
_MAY_DIFFER = ("version", "host")
_LOCK_TIMEOUT = 600  # seconds
_FLOOR = 0.1  # Numbers near zero still carry the rounding of the activations behind them.
# How an error describes a difference whose values would tell the user nothing.
_IN_WORDS = {
    "fingerprint": "other input",
    "weights": "other weights",
    "signature": "another metric",
    "images": "other images as its input",
    "reading": "cells that an older release read in another way",
}


class ProbeNumbers(TypedDict):
    """A few results on the first rows, with which a resumed run recognises the model."""

    numbers: list[float]
    groups: list[int]  # the length of each run of `numbers` that is compared as one vector
    tolerance: float


class Folder:
    """The output folder of a run."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser()
        self._locks = self.path / "_locks"
        self._verified: set[int] = set()

    def manifest(self) -> dict[str, Any] | None:
        """Return the stored manifest, or None if no run has begun here."""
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
            is_newer = stored["format"] > FORMAT
            if not is_newer:
                # These raise if a part is missing or has the wrong type.
                int(stored["shard_rows"])
                for section in ("model", "settings", "input"):
                    stored[section].keys()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise AltiError(f"{path} is damaged. Restore it, or use another folder.") from error
        if is_newer:
            raise AltiError(f"{self.path} has format {stored['format']}. Upgrade alti-lens.")
        return dict(stored)

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Admit one worker at a time, for the moments in which they start and finish."""
        try:
            self._locks.mkdir(parents=True, exist_ok=True)
            with self._acquire(FileLock(self._locks / "gate")):
                yield
        except OSError as error:
            raise AltiError(
                f"Could not write in {self.path} ({error.strerror or error}). Check that it is "
                "writable and has room, then run the same command again."
            ) from error

    def _acquire(self, lock: BaseFileLock, once: bool = False) -> AcquireReturnProxy:
        """Acquire a lock. With `once`, refuse at once if another run holds it."""
        while True:
            try:
                return lock.acquire(timeout=0 if once else _LOCK_TIMEOUT)
            except Timeout:
                # Without `flock`, a lock is a file that a killed worker leaves behind.
                if once or isinstance(lock, SoftFileLock):
                    raise AltiError(
                        f"Another run holds {lock.lock_file}. Wait for it. If none is running, "
                        f"delete {self._locks}."
                    ) from None

    @contextmanager
    def claim(self, worker: Worker) -> Iterator[None]:
        """Hold this worker's lock, or refuse if another run is writing to the folder.

        The system frees a dead worker's lock, where the file system has `flock`.
        """
        own_lock = FileLock(self._locks / f"{worker.rank}.lock", timeout=0)
        with self.gate():
            for note in self._locks.glob("*.run"):
                if note.read_text() != worker.run or note.stem == str(worker.rank):
                    try:
                        with FileLock(note.with_suffix(".lock"), timeout=0):
                            note.unlink()
                    except Timeout:
                        raise AltiError(
                            f"Another run is writing to {self.path}. Wait for it, or use another "
                            f"folder. If none is, delete {self._locks}."
                        ) from None
            (self._locks / f"{worker.rank}.run").write_text(worker.run)
            self._acquire(own_lock, once=True)
        try:
            yield
        finally:
            own_lock.release()

    def begin(self, manifest: dict[str, Any]) -> int:
        """Write a new run's manifest, or check it against the stored one. Return the format."""
        manifest = json.loads(json.dumps({"format": FORMAT, **manifest}))
        with self.gate():
            before = self.manifest()
            if before is None:
                files.write(self.path / "_manifest.json", json.dumps(manifest, indent=2) + "\n")
                return FORMAT
            probe, stored_probe = manifest.pop("probe", None), before.get("probe")
            if "rollout" in manifest["model"] and "rollout" not in before["model"]:
                self.require_same(before["settings"], manifest["settings"])
                raise AltiError(
                    f"{self.path} was begun by an older release, whose rollout gave other scores. "
                    "Its rows still open with pandas.read_parquet. Use a new folder."
                )
            self.require_same(before, {k: v for k, v in manifest.items() if k != "format"})
            if stored_probe and not _same_numbers(stored_probe["numbers"], probe):
                raise AltiError(
                    f"{self.path} holds a run in which the first rows got other numbers, so the "
                    "model's hooks, its adapters or the release have changed. Restore them to "
                    "resume it, or use another folder."
                )
            return before["format"]

    def require_same(self, before: dict[str, Any], now: Mapping[str, object]) -> None:
        """Refuse to resume if an entry of `now` differs from the stored one in `before`."""
        for key, value in now.items():
            if key != "chat_options" and isinstance(value, dict):
                self.require_same(before.get(key, {}), value)
            elif key == "revision" and None in (before.get(key), value):
                continue  # It is known only for a model from al.load.
            elif key == "images" and key not in before:
                continue  # Earlier releases did not record them.
            elif key not in _MAY_DIFFER and before.get(key) != value:
                difference = f"{key} {before.get(key)!r}, not {value!r}"
                difference = _IN_WORDS.get(key, difference)
                raise AltiError(
                    f"{self.path} holds a run with {difference}. "
                    "Give the same input and settings to resume it, or use another folder."
                )

    def shard(self, index: int) -> Path:
        return self.path / f"part-{index:07d}.parquet"

    def read(self, index: int) -> pa.Table:
        with pq.ParquetFile(self.shard(index), page_checksum_verification=True) as file:
            return file.read()

    def has(self, index: int) -> bool:
        """Tell whether a shard is complete. One that is cut short or damaged counts as missing."""
        if index not in self._verified:
            try:
                table = self.read(index)
                table.validate(full=True)
                table.select(["row", "error"])  # Another table may have been copied over it.
            except (OSError, pa.ArrowException, ValueError, KeyError):
                return False
            self._verified.add(index)
        return True

    def write(self, index: int, table: pa.Table) -> None:
        with files.atomic(self.shard(index)) as draft:
            pq.write_table(table, draft, compression="zstd", write_page_checksum=True)

    def remove_drafts(self) -> None:
        """Delete the half-written files that killed workers left behind."""
        for draft in self.path.glob(".*.part"):
            draft.unlink(missing_ok=True)


def _same_numbers(stored: list[float], probe: ProbeNumbers) -> bool:
    """Compare a probe with an earlier one by groups, so that no large logit hides the scores."""
    numbers, tolerance = probe["numbers"], probe["tolerance"]
    if len(stored) != len(numbers):
        return False
    groups = (slice(*ends) for ends in pairwise(accumulate(probe["groups"], initial=0)))
    return all(
        math.dist(stored[group], numbers[group])
        <= tolerance * (_FLOOR + math.hypot(*stored[group]))
        for group in groups
    )
