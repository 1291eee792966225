"""PostgreSQL's answer to what the stores ask of a database. Each run has a schema of its own."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar, cast

from rowferry.core.errors import Halt, JobError, StaleOwner, missing_extra
from rowferry.state.database import Conflict, Statement
from rowferry.state.run_store import SCHEMA, VERSION
from rowferry.state.sent import KEYS_SCHEMA

try:
    import psycopg
except ImportError:
    raise missing_extra("A run on a cluster", "cluster") from None

URL_VARIABLE = "ROWFERRY_DATABASE_URL"
RECONNECT_SECONDS = 120
SCRIPT_BYTES = 32 << 20

_TYPES = {"serial": "BIGSERIAL PRIMARY KEY", "blob": "BYTEA"}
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


class UnknownRun(JobError):
    pass


class Postgres:
    def __init__(self, url: str, schema: str) -> None:
        self._url, self.schema = url, schema
        self._writer, self._writes = secrets.token_hex(8), 0
        self._in_transaction = False
        self._down_since: float | None = None
        self._writing = threading.Lock()
        """The final checkpoint writes from a thread of its own, and writes must land in the order of their counts."""
        try:
            self._db = self._connect()
        except psycopg.Error as error:
            raise JobError(f"Cannot connect to the database in {URL_VARIABLE}: {self._explain(error)}") from None

    @classmethod
    def for_run(cls, run_id: str, new_with_lanes: int | None = None) -> "Postgres":
        db = cls(database_url(), "rowferry_" + re.sub(r"\W", "_", run_id.lower(), flags=re.ASCII))
        try:
            if new_with_lanes:
                db._create(new_with_lanes)
            if not db.read("SELECT to_regclass('format') IS NOT NULL")[0][0]:
                raise UnknownRun(f"The database in {URL_VARIABLE} does not hold the run {run_id}. Is it the right one?")
            if db.read("SELECT version FROM format")[0][0] > VERSION:
                raise UnknownRun(f"The run {run_id} was written by a newer rowferry. Upgrade rowferry to use it.")
        except BaseException:
            db.close()
            raise
        return db

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._trying(lambda: self._db.execute(sql.replace("?", "%s"), parameters, binary=True).fetchall())

    def write(self, statements: Iterable[Statement], wait: bool = True) -> None:
        """One message to the server, so that a process that freezes cannot be holding a lock."""
        with self._writing:
            self._write(statements)

    async def settled(self) -> None:
        """Every write has waited."""

    def _write(self, statements: Iterable[Statement]) -> None:
        self._writes += 1
        scripts = self._scripts(chain([(_ONCE, (self._writer, self._writes))], statements))
        first, second = next(scripts), next(scripts, None)
        if second is None:
            self._trying(lambda: self._db.execute(first, prepare=False))
            return
        self._in_transaction = True  # only a command writes this much, to copy a job's memory or for --retry
        try:
            self._trying(lambda: self._write_long(chain([first, second], scripts)))
        finally:
            self._in_transaction = False

    def drop(self) -> None:
        self._trying(lambda: self._db.execute(f"DROP SCHEMA {self.schema} CASCADE"))
        self.close()

    def close(self) -> None:
        self._db.close()

    def _create(self, lanes: int) -> None:
        script = ";".join(
            [f"CREATE SCHEMA {self.schema}", SCHEMA.format(**_TYPES), KEYS_SCHEMA.format(**_TYPES), _MORE_SCHEMA]
        )
        script += f"; INSERT INTO lanes SELECT n, 0, 1, 1 FROM generate_series(1, {lanes}) AS n"
        self._trying(
            lambda: self._db.execute(f"{script}; INSERT INTO counters SELECT lane, 1 FROM lanes WHERE lane > 0")
        )

    def _connect(self) -> "psycopg.Connection[Any]":
        # Without these, a server that vanishes would be waited for as long as TCP likes.
        db = psycopg.connect(
            self._url, autocommit=True, connect_timeout=10, keepalives_idle=15, tcp_user_timeout=30_000
        )
        db.execute(f"SET search_path = {self.schema}; SET synchronous_commit = on")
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
                    raise StaleOwner("another process has taken over this lane") from None
                raise Conflict from None
            except psycopg.Error as error:
                passing = self._db.broken or isinstance(error, psycopg.errors.DeadlockDetected)
                if not passing or self._in_transaction or time.monotonic() > deadline:
                    raise Halt(f"cannot use the database in {URL_VARIABLE}: {self._explain(error)}") from None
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


def database_url() -> str:
    if not (url := os.environ.get(URL_VARIABLE)):
        raise JobError(f"{URL_VARIABLE} is not set. Set it to the cluster's database: postgresql://USER@HOST/DATABASE.")
    return url
