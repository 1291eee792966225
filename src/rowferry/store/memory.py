"""What a job remembers across runs. It is folded from each run's journal, so a crash can only make it late."""

import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from rowferry.core.retry import IDEMPOTENT
from rowferry.core.rows import FAILED, FRESH, SUCCEEDED, UNKNOWN, Progress, Result
from rowferry.store import outputs
from rowferry.store.database import Database, Sqlite, Statement, in_bulk, marks
from rowferry.store.directory import relative_to
from rowferry.store.lane import pack
from rowferry.store.run_store import POSITIONS_SCHEMA, SQLITE_TYPES, JournalPlace, RunStore, copy_positions

VERSION = 1
KEYS_SCHEMA = """CREATE TABLE keys (
    stream TEXT, key TEXT, ordinal INTEGER, outcome TEXT, digests {blob}, repeats INTEGER, progress {blob},
    PRIMARY KEY (stream, key)
)"""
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

# A key keeps the digests of its last 64 requests, the latest last.
_REMEMBER_KEY = """INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    ordinal = excluded.ordinal, outcome = excluded.outcome, progress = excluded.progress,
    repeats = repeats OR excluded.repeats, digests = substr(CAST(digests || excluded.digests AS BLOB), -1024)"""
_ONLY_STEP_APPLIED = pack(Progress(step_count=1, applied=(0,)))
_progress = msgspec.msgpack.Decoder(Progress).decode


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
    ordinal: int = 0
    finished: bool = False


class KnownKey(Struct, gc=False):
    ordinal: int
    outcome: str
    digests: bytes
    repeats: bool
    """It has stood on several rows of one input."""
    packed_progress: bytes | None

    @property
    def progress(self) -> Progress:
        return _progress(self.packed_progress) if self.packed_progress else FRESH


class KeyMemory:
    """The keys alone, which workers read from a copy."""

    def __init__(self, db: Database) -> None:
        self.db = db

    def keys(self, stream: str, keys: Sequence[str]) -> dict[str, KnownKey]:
        sql = f"""SELECT key, ordinal, outcome, digests, repeats, progress FROM keys
                  WHERE stream = ? AND key IN ({marks(len(keys))})"""
        return {row[0]: KnownKey(*row[1:]) for row in self.db.read(sql, (stream, *keys))}

    def copy(self) -> Iterator[Statement]:
        yield "DELETE FROM keys", ()
        after = ("", "")
        while found := self.db.read("SELECT * FROM keys WHERE (stream, key) > (?, ?) ORDER BY 1, 2 LIMIT 1000", after):
            after = found[-1][:2]
            yield from in_bulk("INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?, ?)", found)


class Memory(KeyMemory):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = Sqlite(path, f"{SCHEMA} INSERT INTO identity VALUES ('{secrets.token_hex(8)}')", VERSION, create=True)
        self.outputs = outputs.Outputs(self.db)

    @property
    def identity(self) -> str:
        return str(self.db.read("SELECT id FROM identity")[0][0])

    def run(self, run_id: str | None = None) -> KnownRun | None:
        """That run, or the latest."""
        sql = "SELECT ordinal, finished, run FROM runs WHERE id = coalesce(?, id) ORDER BY ordinal DESC LIMIT 1"
        for ordinal, finished, packed in self.db.read(sql, (run_id,)):
            run = msgspec.msgpack.decode(packed, type=KnownRun)
            run.ordinal, run.finished = ordinal, bool(finished)
            return run
        return None

    def directory_of(self, run: KnownRun) -> Path:
        return (self.path.parent / run.directory).resolve()

    def register(self, run: KnownRun, directory: Path) -> KnownRun:
        run.sent_before = self.db.read("SELECT coalesce(max(rowid), 0) FROM sent")[0][0]
        run.directory = relative_to(directory, self.path.parent)
        self.db.write([("INSERT INTO runs VALUES (NULL, ?, 0, 0, ?, ?)", (run.id, pack({}), pack(run)))])
        return self.run(run.id) or run

    def unregister(self, run: KnownRun) -> None:
        self.db.write([("DELETE FROM runs WHERE id = ?", (run.id,))])

    def set_finished(self, run: KnownRun, finished: bool) -> None:
        self.db.write([("UPDATE runs SET finished = ?, settled = ? WHERE id = ?", (finished, finished, run.id))])

    def set_settled(self, run: KnownRun) -> None:
        self.db.write([("UPDATE runs SET settled = 1 WHERE id = ?", (run.id,))])

    def unsettled(self) -> list[KnownRun]:
        """The runs that may have applied rows which are not in this memory yet."""
        return [run for (name,) in self.db.read("SELECT id FROM runs WHERE NOT settled") if (run := self.run(name))]

    def keep_positions(self, store: RunStore) -> None:
        self.db.write(copy_positions(store.db))

    def positions(self) -> dict[str, str]:
        return dict(self.db.read("SELECT scope, position FROM positions ORDER BY scope"))

    def counts(self) -> dict[str, int]:
        """The rows that it knows, by outcome. Those with no key count as `sent`."""
        sent = self.db.read("SELECT coalesce(sum(length(digests)), 0) / 16 FROM sent")[0][0]
        return dict(self.db.read("SELECT outcome, count(*) FROM keys GROUP BY outcome")) | (
            {"sent": sent} if sent else {}
        )

    def has_applied_keys(self) -> bool:
        return bool(self.db.read(f"SELECT 1 FROM keys WHERE progress IS NOT NULL OR outcome = '{UNKNOWN}' LIMIT 1"))

    def forget_keys(self) -> None:
        self.db.write([("DELETE FROM keys", ())])

    def distrust(self, keys: list[tuple[str, str]]) -> None:
        """An idempotent request for each may or may not have been applied, so it must go again."""
        self.db.write([(f"UPDATE keys SET outcome = '{FAILED}' WHERE stream = ? AND key = ?", keys)])

    def sent_columns(self, run_id: str) -> list[list[str] | None]:
        """The sets of columns over which other runs' digests were taken."""
        sql = "SELECT DISTINCT columns FROM sent WHERE ordinal NOT IN (SELECT ordinal FROM runs WHERE id = ?)"
        found = [each for (packed,) in self.db.read(sql, (run_id,)) for each in msgspec.msgpack.decode(packed)]
        return [columns for at, columns in enumerate(found) if columns not in found[:at]]

    def sent_digests(self, run_id: str, after: int = 0) -> Iterator[bytes]:
        sql = """SELECT rowid, digests FROM sent WHERE rowid > ?
                 AND ordinal NOT IN (SELECT ordinal FROM runs WHERE id = ?) ORDER BY rowid LIMIT 100"""
        while found := self.db.read(sql, (after, run_id)):
            after = found[-1][0]
            yield from (digests for _, digests in found)

    def fold(self, run: KnownRun, store: RunStore, risks: Sequence[str]) -> None:
        """Takes in whatever of the run's journal it has not yet."""
        place = msgspec.msgpack.decode(
            self.db.read("SELECT folded FROM runs WHERE id = ?", (run.id,))[0][0], type=JournalPlace
        )
        columns = pack(store.note("digest columns", list[list[str] | None]) or [None])
        only_step = _ONLY_STEP_APPLIED if len(risks) == 1 and risks[0] != IDEMPOTENT else None

        def statements() -> Iterator[Statement]:
            for entry in store.entries(place):
                tried = [result for result in entry.results if result.retries >= 0]
                if run.keyed:
                    yield from in_bulk(_REMEMBER_KEY, [_key_values(result, run.ordinal, only_step) for result in tried])
                elif not run.idempotent and (
                    digests := [r.digest for r in tried if r.past is None or _newly_applied(r)]
                ):
                    yield "INSERT INTO sent VALUES (?, ?, ?)", (run.ordinal, columns, b"".join(digests))
                if run.has_output:
                    yield from self.outputs.take(entry.results, run.ordinal, run.partial)
            yield "UPDATE runs SET folded = ? WHERE id = ?", (pack(place), run.id)

        if risks:
            self.db.write(statements())


def _newly_applied(result: Result) -> bool:
    past = result.past
    if past and past.previous and past.previous[0] == UNKNOWN:
        return False  # it was counted when it became unknown
    return result.outcome in (SUCCEEDED, UNKNOWN) or bool(past and past.progress.applied)


def _key_values(result: Result, ordinal: int, only_step: bytes | None) -> tuple[object, ...]:
    past, outcome = result.past, result.outcome
    progress = pack(past.progress) if past and past.progress.applied else only_step if outcome == SUCCEEDED else None
    return result.stream, str(result.key), ordinal, outcome, result.digest, bool(past and past.repeat), progress
