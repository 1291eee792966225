"""What a job's memory knows of the rows that were sent: by key where the job has one, else by digest."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from rowferry.core.retry import IDEMPOTENT
from rowferry.core.rows import FAILED, FRESH, SUCCEEDED, UNKNOWN, Progress, Result
from rowferry.state.bag import DIGEST_BYTES
from rowferry.state.database import Database, Statement, among, in_bulk
from rowferry.state.lane import pack

Columns = list[str] | None
"""What a row's digest is taken over. None is the whole row."""

KEYS_SCHEMA = """CREATE TABLE keys (
    stream TEXT, key TEXT, ordinal INTEGER, outcome TEXT, digests {blob}, repeats INTEGER, progress {blob},
    PRIMARY KEY (stream, key)
)"""
# A key keeps the digests of its last 64 requests, the latest last.
_REMEMBER_KEY = """INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    ordinal = excluded.ordinal, outcome = excluded.outcome, progress = excluded.progress,
    repeats = repeats OR excluded.repeats, digests = substr(CAST(digests || excluded.digests AS BLOB), -1024)"""
_ONLY_STEP_APPLIED = pack(Progress(step_count=1, applied=(0,)))
_progress = msgspec.msgpack.Decoder(Progress).decode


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
    """The last word on each key. Workers read it from a copy."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, stream: str, keys: Sequence[str]) -> dict[str, KnownKey]:
        marks, padded = among(keys)
        sql = f"""SELECT key, ordinal, outcome, digests, repeats, progress FROM keys
                  WHERE stream = ? AND key IN ({marks})"""
        return {row[0]: KnownKey(*row[1:]) for row in self._db.read(sql, (stream, *padded))}

    def copy(self) -> Iterator[Statement]:
        yield "DELETE FROM keys", ()
        after = ("", "")
        while found := self._db.read("SELECT * FROM keys WHERE (stream, key) > (?, ?) ORDER BY 1, 2 LIMIT 1000", after):
            after = found[-1][:2]
            yield from in_bulk("INSERT INTO keys VALUES (?, ?, ?, ?, ?, ?, ?)", found)

    def counts(self) -> dict[str, int]:
        return dict(self._db.read("SELECT outcome, count(*) FROM keys GROUP BY outcome"))

    def has_applied(self, stream: str | None = None) -> bool:
        sql = "SELECT 1 FROM keys WHERE stream = coalesce(?, stream) AND (progress IS NOT NULL OR outcome = ?) LIMIT 1"
        return bool(self._db.read(sql, (stream, UNKNOWN)))

    def forget(self) -> None:
        self._db.write([("DELETE FROM keys", ())])

    def distrust(self, keys: list[tuple[str, str]]) -> None:
        """An idempotent request for each may or may not have been applied, so it must go again."""
        self._db.write([(f"UPDATE keys SET outcome = '{FAILED}' WHERE stream = ? AND key = ?", keys)])

    def taking(self, results: list[Result], ordinal: int, risks: Sequence[str]) -> Iterator[Statement]:
        only_step = _ONLY_STEP_APPLIED if len(risks) == 1 and risks[0] != IDEMPOTENT else None
        values = []
        for result in results:
            past, verdict = result.past, result.verdict
            outcome, progress = (verdict.outcome, None) if verdict else (SUCCEEDED, only_step)
            if past and past.progress.applied:
                progress = pack(past.progress)
            repeats = 1 if past and past.repeat else 0  # sqlite3 binds a bool far more slowly
            values.append((result.stream, str(result.key), ordinal, outcome, result.digest, repeats, progress))
        return in_bulk(_REMEMBER_KEY, values)


class DigestMemory:
    """The digests of the rows that were applied, or may have been, a record for each commit of a run."""

    _OF_OTHER_RUNS = "ordinal NOT IN (SELECT ordinal FROM runs WHERE id = ?)"

    def __init__(self, db: Database) -> None:
        self._db = db

    def count(self) -> int:
        return int(self._db.read("SELECT coalesce(sum(length(digests)), 0) FROM sent")[0][0]) // DIGEST_BYTES

    def last_record(self) -> int:
        return int(self._db.read("SELECT coalesce(max(rowid), 0) FROM sent")[0][0])

    def column_sets(self, run_id: str) -> list[Columns]:
        """The sets of columns over which other runs' digests were taken."""
        sql = f"SELECT DISTINCT columns FROM sent WHERE {self._OF_OTHER_RUNS}"
        found = [each for (packed,) in self._db.read(sql, (run_id,)) for each in msgspec.msgpack.decode(packed)]
        return [columns for at, columns in enumerate(found) if columns not in found[:at]]

    def digests(self, run_id: str, after: int = 0) -> Iterator[bytes]:
        """Those of other runs, from the records after `after`."""
        sql = f"SELECT rowid, digests FROM sent WHERE rowid > ? AND {self._OF_OTHER_RUNS} ORDER BY rowid LIMIT 100"
        while found := self._db.read(sql, (after, run_id)):
            after = found[-1][0]
            yield from (digests for _, digests in found)

    def taking(self, results: list[Result], ordinal: int, column_sets: list[Columns]) -> Iterator[Statement]:
        if digests := [result.digest for result in results if result.past is None or _newly_applied(result)]:
            yield "INSERT INTO sent VALUES (?, ?, ?)", (ordinal, pack(column_sets), b"".join(digests))


def _newly_applied(result: Result) -> bool:
    past = result.past
    if past and past.previous and past.previous[0] == UNKNOWN:
        return False  # it was counted when it became unknown
    return result.outcome in (SUCCEEDED, UNKNOWN) or bool(past and past.progress.applied)
