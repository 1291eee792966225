"""A run's directory. It is only a report: everything in it comes from the store, and it may be deleted."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rowferry.core.errors import JobError, damaged
from rowferry.state.disk import replace_file
from rowferry.state.runs import State
from rowferry.state.schema import VERSION

RESERVE_BYTES = 2 << 20


class Label(Struct, kw_only=True):
    """run.json: which run this is, and the way back to its job and its store."""

    format_version: int = VERSION
    run_id: str
    state: State
    created_at: float
    job_name: str
    job_file: str | None
    home: str | None
    """This and `job_file` start from the run's directory. None if the job's `state.database` is its home."""
    memory: str
    store_id: str
    halt_reason: str | None = None


def relative_to(path: Path, folder: Path) -> str:
    try:
        return os.path.relpath(path.resolve(), folder.resolve())
    except ValueError:  # another drive
        return str(path.resolve())


def resolved(relative: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder.resolve() / relative))


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.results, self.timeline = self.path / "results.jsonl", self.path / "timeline.jsonl"
        self.summary, self.checkpoint = self.path / "summary.json", self.path / "checkpoint.json"
        self.label, self._reserve = self.path / "run.json", self.path / "reserve"

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def write(self, file: Path, value: Any) -> None:
        replace_file(file, msgspec.json.format(msgspec.json.encode(value)) + b"\n", durable=False)

    def read_label(self) -> dict[str, Any]:
        """As it stands, since an older format has other fields."""
        try:
            content: dict[str, Any] = msgspec.json.decode(self.label.read_bytes(), type=dict)
        except OSError:
            raise JobError(
                f"{self.path} is not a run directory: it has no run.json. Name the job file instead."
            ) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise JobError(f"{self.label} is damaged ({error}). Name the job file instead of its run.") from None
        version = content.get("format_version")
        if not isinstance(version, int):
            raise damaged(self.label, "it has no format_version")
        if version > VERSION:
            raise JobError(f"{self.path} was written by a newer rowferry. Upgrade rowferry to use it.")
        return content

    def reserve_space(self) -> None:
        """Sets room aside, so that the replies in flight can still be recorded when the disk fills."""
        with suppress(OSError), self._reserve.open("wb") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
            else:
                file.write(bytes(RESERVE_BYTES))

    def release_space(self) -> None:
        self._reserve.unlink(missing_ok=True)
