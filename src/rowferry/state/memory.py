"""What a job remembers across runs. It is folded from each run's journal, so a crash can only make it late."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from rowferry.state import outputs
from rowferry.state.database import Sqlite, Statement
from rowferry.state.directory import relative_to
from rowferry.state.disk import sync_folder
from rowferry.state.lane import pack
from rowferry.state.run_store import (
    POSITIONS_SCHEMA,
    SQLITE_TYPES,
    JournalPlace,
    RunStore,
    copy_positions,
    read_positions,
)
from rowferry.state.sent import KEYS_SCHEMA, Columns, DigestMemory, KeyMemory

VERSION = 1
SCHEMA = (
    POSITIONS_SCHEMA.format(**SQLITE_TYPES)
    + outputs.SCHEMA
    + """
CREATE TABLE identity (id TEXT);
CREATE TABLE runs (
    ordinal INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, finished INTEGER, settled INTEGER, folded BLOB, run BLOB
);
CREATE TABLE sent (ordinal INTEGER, columns BLOB, digests BLOB);
"""
    + KEYS_SCHEMA.format(**SQLITE_TYPES)
    + " WITHOUT ROWID;"
)


class KnownRun(Struct):
    id: str
    directory: str
    idempotent: bool
    keyed: bool
    has_output: bool
    partial: bool = False
    """It was given its input with --input, so it says nothing of rows that it lacks."""
    key: str = ""
    """The job's key expressions, as written."""
    sent_before: int = 0
    """The last record in `sent` when it began. A run that began earlier may add more, by --retry."""
    again: bool = False
    keeps_input: bool = False
    streams: dict[str, bool] = {}
    """Whether each is incremental."""
    targets: list[str] = []
    settings: str = ""
    route: str = ""
    """These three are fingerprints; see job/fingerprint.py."""
    failed: int = 0
    """The rows that --retry could send, when it last ended."""
    ordinal: int = 0
    finished: bool = False

    @property
    def sends_rows_once(self) -> bool:
        """Whether a row that it sends is a new one, even if it equals an earlier run's."""
        return not (self.idempotent or self.keyed or self.again)


class Memory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = Sqlite(path, f"{SCHEMA} INSERT INTO identity VALUES ('{secrets.token_hex(8)}')", VERSION, create=True)
        self.keys, self.sent, self.outputs = KeyMemory(self.db), DigestMemory(self.db), outputs.Outputs(self.db)

    @property
    def identity(self) -> str:
        return str(self.db.read("SELECT id FROM identity")[0][0])

    def run(self, run_id: str | None = None) -> KnownRun | None:
        """That run, or the latest."""
        return next(self._runs("WHERE id = coalesce(?, id) ORDER BY ordinal DESC LIMIT 1", run_id), None)

    def runs(self, latest_first: bool = True) -> Iterator[KnownRun]:
        return self._runs("ORDER BY ordinal DESC" if latest_first else "ORDER BY ordinal")

    def _runs(self, clauses: str, *parameters: object) -> Iterator[KnownRun]:
        for ordinal, finished, packed in self.db.read(f"SELECT ordinal, finished, run FROM runs {clauses}", parameters):
            run = msgspec.msgpack.decode(packed, type=KnownRun)
            run.ordinal, run.finished = ordinal, bool(finished)
            yield run

    def directory_of(self, run: KnownRun) -> Path:
        return (self.path.parent / run.directory).resolve()

    def register(self, run: KnownRun, directory: Path) -> KnownRun:
        run.sent_before = self.sent.last_record()
        run.directory = relative_to(directory, self.path.parent)
        self.db.write([("INSERT INTO runs VALUES (NULL, ?, 0, 0, ?, ?)", (run.id, pack({}), pack(run)))])
        return self.run(run.id) or run

    def unregister(self, run: KnownRun) -> None:
        self.db.write([("DELETE FROM runs WHERE id = ?", (run.id,))])

    def set_finished(self, run: KnownRun, finished: bool) -> None:
        sql = "UPDATE runs SET finished = ?, settled = ?, run = ? WHERE id = ?"
        self.db.write([(sql, (finished, finished, pack(run), run.id))])

    def set_settled(self, run: KnownRun) -> None:
        self.db.write([("UPDATE runs SET settled = 1 WHERE id = ?", (run.id,))])

    def unsettled(self) -> list[KnownRun]:
        """The runs that may have applied rows which are not in this memory yet."""
        return list(self._runs("WHERE NOT settled"))

    def may_have_applied(self) -> bool:
        return bool(self.sent.count() or self.keys.has_applied() or self.unsettled())

    def keep_positions(self, store: RunStore) -> None:
        self.db.write(copy_positions(store.db))

    def positions(self) -> dict[str, str]:
        return read_positions(self.db)

    def add_positions(self, positions: dict[str, str]) -> None:
        self.db.write([("INSERT INTO positions VALUES (?, ?)", list(positions.items()))])

    def counts(self) -> dict[str, int]:
        """The rows that it knows, by outcome. Those with no key count as `sent`."""
        sent = self.sent.count()
        return self.keys.counts() | ({"sent": sent} if sent else {})

    def fold(self, run: KnownRun, store: RunStore, risks: Sequence[str]) -> None:
        """Takes in whatever of the run's journal it has not yet."""
        place = msgspec.msgpack.decode(
            self.db.read("SELECT folded FROM runs WHERE id = ?", (run.id,))[0][0], type=JournalPlace
        )
        columns = store.note("digest columns", list[Columns]) or [None]

        def statements() -> Iterator[Statement]:
            for entry in store.entries(place):
                tried = [result for result in entry.results if result.retries >= 0]
                if run.keyed:
                    yield from self.keys.taking(tried, run.ordinal, risks)
                elif not run.idempotent:
                    yield from self.sent.taking(tried, run.ordinal, columns)
                for result in entry.results if run.keeps_input else ():
                    result.output = result.output or result.data  # one that was settled without its job has none
                if run.has_output:
                    yield from self.outputs.take(entry.results, run.ordinal, run.partial, run.sends_rows_once)
            yield "UPDATE runs SET folded = ? WHERE id = ?", (pack(place), run.id)

        if risks:
            self.db.write(statements())


def move_memory(source: Path, target: Path | None) -> None:
    """With no `target` it is deleted."""
    for ending in ("-wal", "-shm", ""):
        if (file := source.with_name(source.name + ending)).exists():
            if target:
                file.replace(target.with_name(target.name + ending))
            else:
                file.unlink()
    sync_folder(source.parent)
