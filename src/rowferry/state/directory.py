"""A run's directory, and its record."""

import os
import secrets
import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rowferry.core.errors import JobError, RowferryError, damaged
from rowferry.state.database import Sqlite
from rowferry.state.disk import is_locked, replace_file, sync_folder
from rowferry.state.run_store import SCHEMA, SQLITE_TYPES, VERSION, RunStore

HOME = ".rowferry"
FORMAT_VERSION = 1
TAKEOVER_SECONDS = 30
RESERVE_BYTES = 2 << 20

State = Literal["running", "stopped", "forced", "halted", "completed", "completed_with_failures"]


class Fingerprints(Struct):
    job: str
    input: str | None
    """None for an input that cannot be read twice."""
    hosts: str
    settings: str = ""


class RunRecord(Struct, kw_only=True):
    """run.json. It holds nothing of the job but digests, so a resume reads the job file again."""

    format_version: int = FORMAT_VERSION
    run_id: str
    state: State = "running"
    created_at: float
    job_name: str
    job_file: str | None
    home: str
    """This and `job_file` are relative to the run directory, so that a project can be moved whole."""
    input_file: str | None = None
    fingerprints: Fingerprints
    risks: list[str]
    lanes: int = 0
    """For a run on a cluster, whose store is in PostgreSQL, the number of lanes that workers take."""
    reads: bool = False
    """Whether its rows come from anything but files."""
    skip_invalid: bool = False
    skip_sent: bool = False
    again: bool = False
    salt: str = ""
    """Part of the digest of each keyed row's request."""
    resumed: bool = False
    superseded: bool = False
    halt_reason: str | None = None


def relative_to(path: Path, folder: Path) -> str:
    try:
        return os.path.relpath(path.resolve(), folder.resolve())
    except ValueError:  # another drive
        return str(path.resolve())


class RunDirectory:
    def __init__(self, path: Path, record: RunRecord | None = None) -> None:
        self.path = path.absolute()
        self.results, self.lock = self.path / "results.jsonl", self.path / "lock"
        self.timeline, self._reserve = self.path / "timeline.jsonl", self.path / "reserve"
        self.record = record or self._read_record()

    @staticmethod
    def new_id(now: float) -> str:
        return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}-{secrets.token_hex(4)}"

    def create(self) -> RunStore:
        self.path.mkdir(0o700, parents=True)
        sync_folder(self.path.parent)
        try:
            store = self.open_store(create=True)
        except RowferryError:
            shutil.rmtree(self.path)
            raise
        self.save_record()
        return store

    def open_store(self, create: bool = False) -> RunStore:
        if self.record.lanes:
            from rowferry.state.postgres import Postgres

            return RunStore(Postgres.for_run(self.record.run_id, self.record.lanes if create else None))
        if not create and not (self.path / "run.db").is_file():
            raise damaged(self.path, "run.db is missing")
        db = Sqlite(self.path / "run.db", SCHEMA.format(**SQLITE_TYPES), VERSION, create)
        db.make_room = self.release_space
        return RunStore(db)

    def has_crashed(self) -> bool:
        """It says that it is running, but neither a command nor a worker is."""
        return self.record.state == "running" and not is_locked(self.lock) and not self.has_live_workers()

    def has_live_workers(self) -> bool:
        if self.record.state != "running" or not self.record.lanes:
            return False
        store = self.open_store()
        with closing(store.db):
            reports = store.notes("report ", dict[str, Any]).values()
        return any(not report["done"] and report["at"] >= time.time() - TAKEOVER_SECONDS for report in reports)

    def remove(self) -> None:
        if self.record.lanes:
            from rowferry.state.postgres import Postgres

            Postgres.for_run(self.record.run_id).drop()
        shutil.rmtree(self.path, ignore_errors=True)

    def resolve(self, relative: str) -> Path:
        return Path(os.path.normpath(self.path.resolve() / relative))

    def save_record(self) -> None:
        self.write_json("run.json", self.record, durable=True)

    def write_json(self, name: str, value: Any, durable: bool = False) -> None:
        replace_file(self.path / name, msgspec.json.format(msgspec.json.encode(value)) + b"\n", durable)

    def reserve_space(self) -> None:
        """Sets room aside, so that the replies in flight can still be recorded when the disk fills."""
        with suppress(OSError), self._reserve.open("wb") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
            else:
                file.write(bytes(RESERVE_BYTES))

    def release_space(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def _read_record(self) -> RunRecord:
        path = self.path / "run.json"
        try:
            content = msgspec.json.decode(path.read_bytes(), type=dict)
            if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
                raise JobError(f"{self.path} was written by a newer rowferry. Upgrade rowferry to use it.")
            return msgspec.convert(content, RunRecord)
        except OSError:
            raise JobError(
                f"{self.path} is not a run directory: it has no run.json. Runs are in {HOME}/runs."
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(path, error) from None
