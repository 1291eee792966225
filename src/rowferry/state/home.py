"""A home: the place where jobs keep their stores, and the little that they share. It is a folder or a database."""

import errno
import re
import secrets
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from rowferry.core.errors import JobError
from rowferry.state import schema
from rowferry.state.database import Database, Sqlite, Statement, creating, move_database
from rowferry.state.disk import is_locked, locked, replace_file, sync_folder
from rowferry.state.store import setting

HOME = ".rowferry"


class Memory(NamedTuple):
    """Names a store. A job has one for each set of hosts, and for each account that is kept apart."""

    name: str
    slot: str
    """A digest of the hosts and of `state.account`."""
    copy: int = 1
    """Above 1 for the memories of further accounts."""

    def __str__(self) -> str:
        return f"{self.name}.{self.slot}" + (f"-{self.copy}" if self.copy > 1 else "")

    @classmethod
    def parse(cls, text: str) -> "Memory | None":
        found = re.fullmatch(r"(.+)\.([0-9a-f]{16})(?:-(\d+))?", text)
        return cls(found[1], found[2], int(found[3] or 1)) if found else None


class Home(Protocol):
    label: str
    """Names it in messages."""

    @property
    def folder(self) -> Path | None: ...

    def memories(self) -> list[Memory]: ...

    def open(self, memory: Memory) -> Database: ...

    def create(self, memory: Memory, content: Iterable[Statement]) -> None:
        """It appears whole or not at all, in the place of any that had this name."""

    def rename(self, memory: Memory, new: Memory) -> None: ...

    def remove(self, memory: Memory) -> None: ...

    def lock(self, name: str, seconds: float) -> AbstractContextManager[None]:
        """It ends with the process that holds it. Raises Busy if it cannot be had in that time."""

    def is_locked(self, name: str) -> bool: ...

    def read_shared(self, name: str) -> bytes | None: ...

    def write_shared(self, name: str, value: bytes, durable: bool = True) -> None: ...

    def close(self) -> None: ...


def new_store() -> list[Statement]:
    return [setting("id", secrets.token_hex(8))]


class FolderHome:
    def __init__(self, folder: Path) -> None:
        self.folder = self.path = folder
        self.label = str(folder)

    def memories(self) -> list[Memory]:
        found = (Memory.parse(path.stem) for path in sorted(self.path.glob("*.db")))
        return [memory for memory in found if memory]

    def file_of(self, memory: Memory) -> Path:
        return self.path / f"{memory}.db"

    def open(self, memory: Memory) -> Database:
        return Sqlite(self.file_of(memory), schema.VERSION)

    def create(self, memory: Memory, content: Iterable[Statement]) -> None:
        with creating(self.file_of(memory), schema.SQLITE, schema.VERSION) as db:
            db.write(content)

    def rename(self, memory: Memory, new: Memory) -> None:
        move_database(self.file_of(memory), self.file_of(new))

    def remove(self, memory: Memory) -> None:
        for ending in ("", "-wal", "-shm"):
            Path(f"{self.file_of(memory)}{ending}").unlink(missing_ok=True)
        sync_folder(self.path)

    def lock(self, name: str, seconds: float) -> AbstractContextManager[None]:
        self.make_folder()
        return locked(self.path / f"{name}.lock", seconds)

    def is_locked(self, name: str) -> bool:
        path = self.path / f"{name}.lock"
        return path.exists() and is_locked(path)

    def read_shared(self, name: str) -> bytes | None:
        path = self.path / f"{name}.json"
        return path.read_bytes() if path.is_file() else None

    def write_shared(self, name: str, value: bytes, durable: bool = True) -> None:
        self.make_folder()
        replace_file(self.path / f"{name}.json", value, durable)

    def close(self) -> None:
        pass

    def make_folder(self) -> None:
        if self.path.is_dir():
            return
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise JobError(
                f"Cannot make {self.path}, where the job keeps what it has done ({error.strerror}). "
                "Name another place in the job: state: {name: NAME, folder: PATH}."
            ) from None
        (self.path / ".gitignore").write_text("*\n")
        sync_folder(self.path.parent)
