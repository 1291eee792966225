"""`.rowferry`, beside the job file: its locks, memories and latest run, and the vault of rotated refresh tokens."""

import hashlib
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from rowferry.core.errors import JobError
from rowferry.core.wire import Grant
from rowferry.state.directory import FORMAT_VERSION, HOME, relative_to
from rowferry.state.disk import replace_file, sync_folder

UNNAMED = re.compile(r"job-[0-9a-f]{8}")
"""What the library calls a job that has no name."""


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def beside(cls, folder: Path) -> "Home":
        return cls(folder / HOME)

    def create(self) -> None:
        if not self.path.is_dir():
            self.path.mkdir(0o700, exist_ok=True)
            (self.path / ".gitignore").write_text("*\n")
            sync_folder(self.path.parent)

    def lock_of(self, job_name: str) -> Path:
        return self.path / f"{job_name}.lock"

    def memory_of(self, job_name: str, hosts: str) -> Path:
        return self.path / f"{job_name}.{hosts[:16]}.db"

    def memories_like(self, job_name: str) -> list[tuple[str, Path]]:
        """The job's memories under any hosts, the latest first. Jobs with no name of their own count as one."""
        name = UNNAMED.pattern if UNNAMED.fullmatch(job_name) else re.escape(job_name)
        paths = sorted(self.path.glob("*.db"), key=os.path.getmtime, reverse=True)
        return [
            (found[1], path) for path in paths if (found := re.fullmatch(rf"({name})\.[0-9a-f]{{16}}\.db", path.name))
        ]

    def latest(self) -> Path | None:
        pointer = self.path / "latest"
        return (
            Path(os.path.normpath(self.path.resolve() / os.fsdecode(pointer.read_bytes())))
            if pointer.is_file()
            else None
        )

    def set_latest(self, run: Path) -> None:
        replace_file(self.path / "latest", os.fsencode(relative_to(run, self.path)), durable=False)

    def load(self, grant: Grant) -> str | None:
        path = self._token_file(grant)
        try:
            return msgspec.json.decode(path.read_bytes(), type=_Token).refresh_token if path.exists() else None
        except msgspec.DecodeError as error:
            raise JobError(f"{path} is damaged ({error}). Delete it, and give the job a new refresh token.") from None

    def save(self, grant: Grant, refresh_token: str) -> None:
        self.create()
        replace_file(self._token_file(grant), msgspec.json.encode(_Token(FORMAT_VERSION, refresh_token)))

    def _token_file(self, grant: Grant) -> Path:
        # The job's own token is part of the name, so giving the job a new one starts a new chain.
        identity = msgspec.json.encode([grant.token_url, grant.client_id, grant.refresh_token])
        return self.path / f"token-{hashlib.sha256(identity).hexdigest()[:16]}.json"


class _Token(Struct):
    format_version: int
    refresh_token: str


def latest_run(folder: Path) -> Path:
    """The run last started or resumed by a job in this folder, or up to three folders below it."""
    if (folder / "run.json").is_file():
        return folder
    runs = []
    for pointer in (found for depth in range(4) for found in folder.glob(f"{'*/' * depth}{HOME}/latest")):
        if (run := Home(pointer.parent).latest()) and (run / "run.json").is_file():
            runs.append((pointer.stat().st_mtime_ns, run))
    if not runs:
        raise JobError(f"There is no run under {folder}. Name a run directory, or start one with `rowferry run JOB`.")
    return max(runs)[1]
