"""Processes that can die at any step of I/O, and their disk. All that is wired into the product is here."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from rowferry.core.errors import Halt, StaleOwner
from rowferry.core.protocols import Clock, Stop
from rowferry.core.rows import Entry
from rowferry.engine import checkpoint
from rowferry.run import publish_file, streams, workspace
from rowferry.run.options import Options
from rowferry.run.services import Services
from rowferry.sql.table import Table
from rowferry.state import home, ledger, report, schema
from rowferry.state.home import FolderHome, Memory
from simulation.world import Loop, World

# The product clears its journal once that is folded. The checks want all of it.
KEEPING_THE_JOURNAL = """
CREATE TABLE kept (run, entry);
CREATE TRIGGER keeping AFTER INSERT ON journal BEGIN INSERT INTO kept SELECT max(number), new.entry FROM runs; END
"""


class Frozen(BaseException):
    """Every fake answers a dead process with this, so nothing that it does while it unwinds has any effect."""


class Process(Loop):
    """One command. `incident` is called at its step of I/O numbered `at`."""

    def __init__(self, world: World, at: int = 0, incident: Callable[["Process"], None] | None = None) -> None:
        super().__init__(world)
        self.stop = Stop()
        self.dead = self.disk_full = self.stale = self.struck = False
        self.started = False
        self._at, self._incident, self._steps = at, incident, 0

    def options(self, disk: "Disk", transport, **given) -> Options:
        clock = Clock(self.time, self.world.wall)
        services = Services(clock, self.world.random.random, transport, folder_home=disk.home, run_id=disk.run_id)
        return Options(stop=self.stop, services=services, **given)

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        try:
            done.set_result(function(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done

    def start(self, command: Coroutine) -> None:
        self.main = self.create_task(command)

    def has_ended(self) -> bool:
        return self.dead or self.main.done()

    def die(self) -> None:
        self.dead = self.frozen = True

    def step(self) -> None:
        self._steps += 1
        if self._steps == self._at and self._incident and not self.dead:
            self.struck = True
            self._incident(self)
        self.check_alive()

    def check_alive(self) -> None:
        if self.dead:
            raise Frozen


class Database:
    """The store's own SQL on SQLite in memory. A process can die just before a commit lands, or just after."""

    def __init__(self, disk: "Disk", connection: sqlite3.Connection) -> None:
        self._disk, self._connection, self._process = disk, connection, disk.world.running

    def read(self, sql, parameters=()):
        if self._process:
            self._process.check_alive()
        return self._connection.execute(sql, parameters).fetchall()

    def write(self, statements, wait=True):
        process, connection = self._process, self._connection
        process.step()
        if process.disk_full:
            raise Halt("the disk is full")
        try:
            with connection:
                connection.execute("BEGIN")
                for sql, parameters in statements:
                    (connection.executemany if isinstance(parameters, list) else connection.execute)(sql, parameters)
        except sqlite3.IntegrityError as error:
            if "lanes.fence" in str(error):
                raise StaleOwner("another process has taken over this run") from None
            raise
        process.world.now += self._disk.sync_seconds
        process.step()

    async def committed(self):
        await asyncio.sleep(self._disk.sync_seconds)

    def shrink(self):
        pass

    def close(self):
        pass


class Home(FolderHome):
    """It has no locks, so that owners can overlap."""

    def __init__(self, disk: "Disk", folder: Path) -> None:
        super().__init__(folder)
        self._disk, self._databases = disk, disk.databases

    def memories(self):
        return sorted(memory for folder, memory in self._databases if folder == self.path)

    def open(self, memory):
        return Database(self._disk, self._databases[self.path, memory])

    def create(self, memory, content):
        connection = sqlite3.connect(":memory:", isolation_level=None)
        _empty_store().backup(connection)
        Database(self._disk, connection).write(content)
        self._databases[self.path, memory] = connection

    def rename(self, memory, new):
        self._disk.step()
        self._databases[self.path, new] = self._databases.pop((self.path, memory))

    def remove(self, memory):
        self._disk.step()
        del self._databases[self.path, memory]

    def lock(self, name, seconds):
        self.make_folder()
        return nullcontext()


@cache
def _empty_store() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.executescript(f"{schema.SQLITE}; {KEEPING_THE_JOURNAL}")
    return connection


def journal_of(db: Database, run: int) -> list[Entry]:
    found = db.read("SELECT entry FROM kept WHERE run = ? ORDER BY rowid", (run,))
    return [msgspec.msgpack.decode(entry, type=Entry) for (entry,) in found]


class Disk:
    """Stores are in memory. Files are real, and lose what was not synced when the power goes."""

    def __init__(self, world: World, sync_seconds: float) -> None:
        self.world, self.sync_seconds = world, sync_seconds
        self.databases: dict[tuple[Path, Memory], sqlite3.Connection] = {}
        self._synced: dict[int, int] = {}

    def home(self, folder: Path) -> Home:
        return Home(self, folder)

    def run_id(self, now: float) -> str:
        return f"{now:.0f}-{self.world.random.randbytes(4).hex()}"

    def step(self, *_) -> None:
        if self.world.running:
            self.world.running.step()

    def in_steps(self, action: Callable) -> Callable:
        """A process can die just before it, or just after."""

        def stepping(*arguments):
            self.step()
            result = action(*arguments)
            self.step()
            return result

        return stepping

    def replace_file(self, path: Path, content: bytes, durable: bool = True) -> None:
        self.step()
        path.write_bytes(content)

    def fsync(self, descriptor: int) -> None:
        self.step()
        file = os.fstat(descriptor)
        self._synced[file.st_ino] = file.st_size

    def lose_power(self, appended: Path) -> None:
        if appended.exists():
            file = appended.stat()
            safe = min(self._synced.get(file.st_ino, 0), file.st_size)
            os.truncate(appended, self.world.random.randint(safe, file.st_size))

    def close(self) -> None:
        for connection in self.databases.values():
            connection.close()


class SmallPages:
    """Reads a file with no thread, a few rows at a time, so that a short input fills many blocks."""

    def __init__(self, size: int, read) -> None:
        self._size, self._read = size, read

    async def pages(self, partition):
        for page in self._read(partition):
            for start in range(0, len(page.rows), self._size):
                yield page.select(range(start, min(start + self._size, len(page.rows))))


@contextmanager
def installed(disk: Disk, block_rows: int) -> Iterator[None]:
    """Stands in for what `Services` does not reach: files, tables and threads."""
    world = disk.world

    def thread(target, daemon):
        return SimpleNamespace(start=lambda: world.running.call_soon(target))

    with ExitStack() as stack:
        stack.callback(disk.close)
        replace = stack.enter_context(pytest.MonkeyPatch.context()).setattr
        for module in (home, report, workspace):
            replace(module, "replace_file", disk.replace_file)
        replace(home, "sync_folder", lambda folder: None)
        replace(report, "RESERVE_BYTES", 1)
        replace(ledger, "sync", disk.fsync)
        replace(publish_file, "sync_file", disk.step)
        replace(publish_file, "sync_folder", disk.step)
        replace(publish_file, "os", SimpleNamespace(replace=disk.in_steps(os.replace)))
        replace(Table, "load", disk.in_steps(Table.load))
        replace(Table, "replace", disk.in_steps(Table.replace))
        replace(checkpoint, "threading", SimpleNamespace(Thread=thread))
        replace(streams, "BlockingSource", partial(SmallPages, block_rows))
        yield
