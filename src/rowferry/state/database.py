"""The little that the stores ask of a database, and SQLite's answer to it."""

import asyncio
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from rowferry.core.errors import Halt, JobError, RowferryError, StaleOwner, damaged
from rowferry.state.disk import sync_file, sync_folder

Statement = tuple[str, tuple[Any, ...] | list[tuple[Any, ...]]]
"""SQL with ? for each parameter, and its parameters. A list of them runs it once for each."""

BUSY_SECONDS = 5
BULK_ROWS = 50
AMONG_ROWS = 1000


class Conflict(Exception):
    """Another writer has changed what this write was based on."""


class OlderFormat(Exception):
    """The database must be migrated first."""


class Database(Protocol):
    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def write(self, statements: Iterable[Statement], wait: bool = True) -> None:
        """All or none, and durable on return. Raises StaleOwner if the fence refuses, and Halt if the store does.

        Without `wait` it may return before the disk has answered, and `settled` must follow. Any other use of the
        database waits for that answer, so nothing is ever read that is not durable.
        """

    async def committed(self) -> None:
        """Returns when the write that did not wait is durable, or raises what it would have."""

    def shrink(self) -> None:
        """Gives back the space of what has been deleted, if the database does not see to that."""

    def close(self) -> None: ...


def read_among(db: Database, sql: str, values: Sequence[Any], *more: Any) -> list[Any]:
    """For a query whose first parameters are the list in `IN ({})`."""
    found = []
    for at in range(0, len(values), AMONG_ROWS):
        marks, some = _among(values[at : at + AMONG_ROWS])
        found += db.read(sql.format(marks), (*some, *more))
    return found


def _among(values: Sequence[Any]) -> tuple[str, list[Any]]:
    """The marks for an IN, and their parameters. Nulls round them up, so that few statements must be prepared."""
    padded = [*values, *[None] * (-len(values) % BULK_ROWS)]
    return ",".join("?" * len(padded)), padded


def in_bulk(insert: str, rows: Sequence[tuple[Any, ...]]) -> Iterator[Statement]:
    """An INSERT of one row, widened to take many at once, which halves its cost."""
    if full := len(rows) - len(rows) % BULK_ROWS:
        head, one_row, tail = re.split(r"(?<=VALUES )(\([^)]*\))", insert)
        wide = [tuple(chain.from_iterable(rows[at : at + BULK_ROWS])) for at in range(0, full, BULK_ROWS)]
        yield head + ",".join([one_row] * BULK_ROWS) + tail, wide
    yield insert, list(rows[full:])


class Sqlite:
    def __init__(self, path: Path | None, version: int = 0) -> None:
        """With no path it is scratch space, which spills to a temporary file and ends with the process."""
        self.path = path
        self.make_room: Callable[[], None] = lambda: None
        """Called when the disk is full, so that the next write can record the replies still in flight."""
        self._committer = futures.ThreadPoolExecutor(1)
        self._committing: futures.Future[None] | None = None
        try:
            address = f"{path.absolute().as_uri()}?mode=rw" if path else ""
            self._db = sqlite3.connect(
                address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            if path is None:
                self._db.executescript("PRAGMA journal_mode=OFF; PRAGMA cache_size=-16000")
                return
            self._db.executescript("PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA secure_delete=OFF")
            found = self._db.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            raise _explained(path, error) from None
        if found != version:
            self._db.close()
        if found > version:
            raise JobError(f"{path} was written by a newer rowferry (format {found}). Upgrade rowferry to use it.")
        if not found:
            raise damaged(path, "it is empty")
        if found < version:
            raise OlderFormat(found)

    @classmethod
    def scratch(cls, *definitions: str) -> "Sqlite":
        db = cls(None)
        db.write((definition, ()) for definition in definitions)
        return db

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        self._wait_for_commit()
        try:
            return self._db.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def write(self, statements: Iterable[Statement], wait: bool = True) -> None:
        self._wait_for_commit()
        db = self._db
        with self._rolling_back():
            db.execute("BEGIN IMMEDIATE")
            for sql, parameters in statements:
                (db.executemany if isinstance(parameters, list) else db.execute)(sql, parameters)
        if wait:
            self._commit()
        else:
            # Only the commit goes to the thread: there, each statement would have to queue for the GIL.
            self._committing = self._committer.submit(self._commit)

    async def committed(self) -> None:
        if self._committing:
            await asyncio.shield(asyncio.wrap_future(self._committing))
            self._committing = None

    def _wait_for_commit(self) -> None:
        if committing := self._committing:
            committing.exception()  # which is for `settled` to raise

    def _commit(self) -> None:
        with self._rolling_back():
            self._db.execute("COMMIT")

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(sqlite3.Error):
                self._db.rollback()
            if isinstance(error, sqlite3.Error):
                raise self._explain(error) from None
            raise

    def shrink(self) -> None:
        with suppress(sqlite3.Error, RowferryError):
            if self.read("PRAGMA freelist_count")[0][0]:
                self._db.executescript("PRAGMA incremental_vacuum")

    def close(self) -> None:
        self._committer.shutdown()
        with suppress(sqlite3.ProgrammingError):
            if self._db.in_transaction:  # a final checkpoint is still trying
                self._db.interrupt()
        self._db.close()

    def _explain(self, error: sqlite3.Error) -> RowferryError:
        if _is_full(error):
            self.make_room()
        return _explained(self.path, error)


def _is_full(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR"))


def _explained(path: Path | None, error: sqlite3.Error) -> RowferryError:
    name = getattr(error, "sqlite_errorname", "")
    if "lanes.fence" in str(error):
        return StaleOwner("another process has taken over this job")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) or "no such" in str(error):
        return damaged(path, error)
    if _is_full(error):
        return Halt(f"the disk is full, or failing: cannot write {path or 'a temporary file'}. Free some space.")
    return Halt(f"cannot use {path or 'a temporary file'}: {error}.")


@contextmanager
def creating(path: Path, schema: str, version: int) -> Iterator[Sqlite]:
    """Gives a new database to fill. It then appears whole, so one that is empty later was damaged."""
    partial = path.with_name(path.name + ".new")
    for ending in ("", "-wal", "-shm", "-journal"):
        Path(f"{partial}{ending}").unlink(missing_ok=True)
    partial.touch(0o600)
    try:
        with closing(sqlite3.connect(partial)) as db:
            db.executescript("PRAGMA page_size=8192; PRAGMA auto_vacuum=INCREMENTAL; PRAGMA synchronous=OFF")
            db.executescript(f"PRAGMA user_version={version}; BEGIN; {schema}; COMMIT; PRAGMA journal_mode=WAL")
    except sqlite3.Error as error:
        raise _explained(path, error) from None
    with closing(Sqlite(partial, version)) as filling:
        yield filling
    move_database(partial, path)


def move_database(source: Path, target: Path) -> None:
    """Its log goes into the file first, so that one rename moves all of it."""
    try:
        with closing(sqlite3.connect(source, timeout=BUSY_SECONDS)) as db:
            is_busy = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    except sqlite3.Error as error:
        raise _explained(source, error) from None
    if is_busy:
        raise Halt(f"cannot move {source}, which another process is reading.")
    sync_file(source)
    for ending in ("-wal", "-shm"):  # a log that is left under the new name would be played into this file
        Path(f"{target}{ending}").unlink(missing_ok=True)
    os.replace(source, target)
    sync_folder(target.parent)
