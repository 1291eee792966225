"""Processes that can die at any step of I/O, and their disk. All that is wired into the product is here."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from rowferry.core.errors import Halt, StaleOwner
from rowferry.core.protocols import Clock, Stop
from rowferry.engine import checkpoint
from rowferry.run import place, streams
from rowferry.run.options import Options
from rowferry.run.outside import Outside
from rowferry.state import directory, home, ledger, memory
from simulation.world import Loop, World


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

    def options(self, transport, **given) -> Options:
        outside = Outside(Clock(self.time, self.world.wall), self.world.random.random, transport)
        return Options(stop=self.stop, outside=outside, **given)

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

    async def settled(self):
        await asyncio.sleep(self._disk.sync_seconds)

    def shrink(self):
        pass

    def close(self):
        pass


class Disk:
    """Databases are in memory. Files are real, and lose what was not synced when the power goes."""

    def __init__(self, world: World, sync_seconds: float) -> None:
        self.world, self.sync_seconds = world, sync_seconds
        self._databases: dict[Path, sqlite3.Connection] = {}
        self._synced: dict[int, int] = {}

    def open(self, path: Path, schema: str, *_, **__) -> Database:
        if path not in self._databases:
            self.world.running.step()
            path.touch()
            self._databases[path] = sqlite3.connect(":memory:", isolation_level=None)
            self._databases[path].executescript(schema)
        return Database(self, self._databases[path])

    def replace_file(self, path: Path, content: bytes, durable: bool = True) -> None:
        self.world.running.step()
        if durable:
            path.write_bytes(content)

    def fsync(self, descriptor: int) -> None:
        self.world.running.step()
        file = os.fstat(descriptor)
        self._synced[file.st_ino] = file.st_size

    def lose_power(self, appended: Path) -> None:
        if appended.exists():
            file = appended.stat()
            safe = min(self._synced.get(file.st_ino, 0), file.st_size)
            os.truncate(appended, self.world.random.randint(safe, file.st_size))

    def close(self) -> None:
        for connection in self._databases.values():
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
    """Stands in for what `Outside` does not reach: the disk, threads and run ids. With no lock, owners can overlap."""
    world = disk.world

    def thread(target, daemon):
        return SimpleNamespace(start=lambda: world.running.call_soon(target))

    with ExitStack() as stack:
        stack.callback(disk.close)
        replace = stack.enter_context(pytest.MonkeyPatch.context()).setattr
        replace(directory, "Sqlite", disk.open)
        replace(memory, "Sqlite", disk.open)
        for module in (directory, home):
            replace(module, "replace_file", disk.replace_file)
            replace(module, "sync_folder", lambda folder: None)
        replace(directory, "RESERVE_BYTES", 1)
        replace(directory, "secrets", SimpleNamespace(token_hex=lambda size: world.random.randbytes(size).hex()))
        replace(ledger, "sync", disk.fsync)
        replace(place, "locked", lambda *_: nullcontext())
        replace(directory, "is_locked", lambda path: False)
        replace(checkpoint, "threading", SimpleNamespace(Thread=thread))
        replace(streams, "BlockingSource", partial(SmallPages, block_rows))
        yield
