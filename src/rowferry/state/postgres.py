"""PostgreSQL's answer to what the stores ask of a database. Each store has a schema of its own."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

from rowferry.core.errors import Halt, JobError, StaleOwner, missing_extra
from rowferry.state.database import Conflict, Statement
from rowferry.state.schema import POSTGRES, VERSION

try:
    import psycopg
except ImportError:
    raise missing_extra("State in PostgreSQL", "sql") from None

CLUSTER_VARIABLE = "ROWFERRY_DATABASE_URL"
RECONNECT_SECONDS = 120
SCRIPT_BYTES = 32 << 20

# The server gives up on a machine that has vanished within half a minute, and so frees its job's lock.
_SESSION = """SET synchronous_commit = on; SET tcp_user_timeout = 30000;
              SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"""
_MORE_SCHEMA = f"""
ALTER TABLE spool ALTER lines SET STORAGE EXTERNAL, ALTER head SET STORAGE EXTERNAL;
ALTER TABLE journal ALTER entry SET STORAGE EXTERNAL;
CREATE TABLE format AS SELECT {VERSION} AS version;
CREATE TABLE writes (writer TEXT PRIMARY KEY, count BIGINT NOT NULL);
CREATE UNLOGGED TABLE paces (name TEXT PRIMARY KEY, next DOUBLE PRECISION)
"""
# A write whose reply was lost is sent again. `count` may not be null, so this fails if the first one landed.
_ONCE = """INSERT INTO writes VALUES (?, ?) ON CONFLICT (writer) DO UPDATE
           SET count = CASE WHEN writes.count < excluded.count THEN excluded.count END"""

T = TypeVar("T")


class UnknownStore(JobError):
    pass


class Address(NamedTuple):
    url: str
    label: str
    """Where the user has given it."""


def cluster_address() -> Address:
    if not (url := os.environ.get(CLUSTER_VARIABLE)):
        raise JobError(
            f"{CLUSTER_VARIABLE} is not set. Set it to the cluster's database: postgresql://USER@HOST/DATABASE."
        )
    return Address(url, CLUSTER_VARIABLE)


class Postgres:
    def __init__(self, address: Address, schema: str) -> None:
        self._address, self.schema = address, schema
        self._writer, self._writes = secrets.token_hex(8), 0
        self._in_transaction = False
        self._down_since: float | None = None
        self._writing = threading.Lock()
        """The final checkpoint writes from a thread of its own, and writes must land in the order of their counts."""
        try:
            self._db = self._connect()
        except psycopg.Error as error:
            raise JobError(f"Cannot connect to the database in {address.label}: {self._explain(error)}") from None

    @classmethod
    def create_store(cls, address: Address) -> "Postgres":
        db = cls(address, f"rowferry_{secrets.token_hex(8)}")
        db.run_script(";".join([f"CREATE SCHEMA {db.schema}", POSTGRES, _MORE_SCHEMA]))
        return db

    @classmethod
    def open_store(cls, address: Address, schema: str) -> "Postgres":
        db = cls(address, schema)
        try:
            if not db.has_table("format"):
                raise UnknownStore(f"The database in {address.label} has no schema {schema}. Is it the right one?")
            if db.read("SELECT version FROM format")[0][0] > VERSION:
                raise UnknownStore(f"The schema {schema} was written by a newer rowferry. Upgrade rowferry to use it.")
        except BaseException:
            db.close()
            raise
        return db

    def has_table(self, name: str) -> bool:
        return bool(self.read("SELECT to_regclass(?) IS NOT NULL", (name,))[0][0])

    def run_script(self, script: str) -> None:
        self._trying(lambda: self._db.execute(script))

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._trying(lambda: self._db.execute(sql.replace("?", "%s"), parameters, binary=True).fetchall())

    def write(self, statements: Iterable[Statement], wait: bool = True) -> None:
        """One message to the server, so that a process that freezes cannot be holding a lock."""
        with self._writing:
            self._write(statements)

    async def committed(self) -> None:
        """Every write has waited."""

    def _write(self, statements: Iterable[Statement]) -> None:
        self._writes += 1
        scripts = self._scripts(chain([(_ONCE, (self._writer, self._writes))], statements))
        first, second = next(scripts), next(scripts, None)
        if second is None:
            self._trying(lambda: self._db.execute(first, prepare=False))
            return
        self._in_transaction = True  # only a command writes this much, to move a store or to put rows back
        try:
            self._trying(lambda: self._write_long(chain([first, second], scripts)))
        finally:
            self._in_transaction = False

    def shrink(self) -> None:
        """The server sees to that."""

    def close(self) -> None:
        if self._writes and not self._db.broken:
            with suppress(psycopg.Error):  # or each hourly run would leave its row
                self._db.execute("DELETE FROM writes WHERE writer = %s", (self._writer,))
        self._db.close()

    def _connect(self) -> "psycopg.Connection[Any]":
        # Without these, a server that vanishes would be waited for as long as TCP likes.
        db = psycopg.connect(
            self._address.url, autocommit=True, connect_timeout=10, keepalives_idle=15, tcp_user_timeout=30_000
        )
        db.execute(f"SET search_path = {self.schema}; {_SESSION}")
        return db

    def _scripts(self, statements: Iterable[Statement]) -> Iterator[str]:
        parts, size = [], 0
        for sql, parameters in statements:
            for values in parameters if isinstance(parameters, list) else [parameters]:
                parts.append(psycopg.ClientCursor(self._db).mogrify(sql.replace("?", "%s"), values))
                size += len(parts[-1])
            if size > SCRIPT_BYTES:
                yield ";".join(parts)
                parts, size = [], 0
        if parts:
            yield ";".join(parts)

    def _write_long(self, scripts: Iterable[str]) -> None:
        with self._db.transaction():
            for script in scripts:
                self._db.execute(script, prepare=False)

    def _trying(self, action: Callable[[], T]) -> T:
        """Outlasts a restart of the server."""
        deadline = (self._down_since or time.monotonic()) + RECONNECT_SECONDS
        while True:
            try:
                return action()
            except psycopg.errors.NotNullViolation as error:
                if error.diag.table_name == "writes":
                    return cast(T, None)
                if error.diag.table_name == "lanes":
                    raise StaleOwner("another process has taken over this job") from None
                raise Conflict from None
            except psycopg.Error as error:
                passing = self._db.broken or isinstance(error, psycopg.errors.DeadlockDetected)
                if not passing or self._in_transaction or time.monotonic() > deadline:
                    raise Halt(f"cannot use the database in {self._address.label}: {self._explain(error)}") from None
            while self._db.broken and time.monotonic() < deadline:
                self._down_since = self._down_since or time.monotonic()
                time.sleep(0.2)
                with suppress(psycopg.Error):
                    self._db, self._down_since = self._connect(), None

    def _explain(self, error: Exception) -> str:
        if isinstance(error, psycopg.ProgrammingError) and not error.sqlstate:
            return (
                "it is not a PostgreSQL URL. Write postgresql://USER:PASSWORD@HOST/DATABASE."  # its text quotes the URL
            )
        return str(error).partition("\n")[0]
