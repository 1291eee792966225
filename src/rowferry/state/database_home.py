"""A home in PostgreSQL. Each store has a schema of its own, and the schema `rowferry` lists them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from xxhash import xxh3_64_intdigest

from rowferry.core.errors import Halt, JobError
from rowferry.state.database import Database, Statement
from rowferry.state.disk import Busy
from rowferry.state.home import Memory
from rowferry.state.postgres import Address, Postgres

_CATALOGUE = """
SELECT pg_advisory_xact_lock(0);
CREATE SCHEMA IF NOT EXISTS rowferry;
CREATE TABLE IF NOT EXISTS writes (writer TEXT PRIMARY KEY, count BIGINT NOT NULL);
CREATE TABLE IF NOT EXISTS memories (memory TEXT PRIMARY KEY, schema TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS shared (name TEXT PRIMARY KEY, value BYTEA NOT NULL)
"""
RETRY_SECONDS = 0.05


class DatabaseHome:
    folder = None

    def __init__(self, address: Address) -> None:
        self.label, self._address = f"the database in {address.label}", address
        self._db = Postgres(address, "rowferry")
        if not self._db.has_table("shared"):
            self._db.run_script(_CATALOGUE)

    def memories(self) -> list[Memory]:
        found = (Memory.parse(name) for (name,) in self._db.read("SELECT memory FROM memories ORDER BY memory"))
        return [memory for memory in found if memory]

    def open(self, memory: Memory) -> Database:
        schema = self._schema_of(memory)
        if schema is None:
            raise JobError(f"{self.label} no longer holds {memory}. Run the command again.")
        return Postgres.open_store(self._address, schema)

    def create(self, memory: Memory, content: Iterable[Statement]) -> None:
        with closing(Postgres.create_store(self._address)) as db:
            db.write(content)
        listing = "INSERT INTO memories VALUES (?, ?)", (str(memory), db.schema)
        self._db.write([*self._removing(memory), listing])

    def rename(self, memory: Memory, new: Memory) -> None:
        renaming = "UPDATE memories SET memory = ? WHERE memory = ?", (str(new), str(memory))
        self._db.write([*self._removing(new), renaming])

    def remove(self, memory: Memory) -> None:
        self._db.write(self._removing(memory))

    @contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """The server gives it up when the connection ends. Should that happen early, the lanes' fences still hold."""
        deadline = time.monotonic() + seconds
        while not self._db.read("SELECT pg_try_advisory_lock(?)", (_lock_number(name),))[0][0]:
            if time.monotonic() >= deadline:
                raise Busy
            time.sleep(RETRY_SECONDS)
        try:
            yield
        finally:
            with suppress(Halt):
                self._db.read("SELECT pg_advisory_unlock(?)", (_lock_number(name),))

    def is_locked(self, name: str) -> bool:
        sql = """SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND (classid::bigint << 32) + objid::bigint = ?
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        return bool(self._db.read(sql, (_lock_number(name),)))

    def read_shared(self, name: str) -> bytes | None:
        found = self._db.read("SELECT value FROM shared WHERE name = ?", (name,))
        return found[0][0] if found else None

    def write_shared(self, name: str, value: bytes, durable: bool = True) -> None:
        sql = "INSERT INTO shared VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        self._db.write([(sql, (name, value))])

    def close(self) -> None:
        self._db.close()

    def _schema_of(self, memory: Memory) -> str | None:
        found = self._db.read("SELECT schema FROM memories WHERE memory = ?", (str(memory),))
        return found[0][0] if found else None

    def _removing(self, memory: Memory) -> list[Statement]:
        if schema := self._schema_of(memory):
            return [("DELETE FROM memories WHERE memory = ?", (str(memory),)), (f"DROP SCHEMA {schema} CASCADE", ())]
        return []


def _lock_number(name: str) -> int:
    return xxh3_64_intdigest(f"rowferry {name}".encode()) >> 1
