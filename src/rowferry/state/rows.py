"""The `rows` table: what is known of each row that the job has sent."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from rowferry.core.known import Known
from rowferry.core.rows import FRESH, Progress
from rowferry.state.database import Database, Statement, in_bulk, read_among
from rowferry.state.lane import pack
from rowferry.state.schema import KEYLESS_ROW

MAY_BE_APPLIED = "(created_by > 0 OR in_doubt = 1)"
UNSAFELY_APPLIED = "(length(progress) > 0 OR in_doubt = 1)"
"""By a request that is not idempotent, so that what it gave cannot be had again."""

_CHANGING = (
    "content",
    "requests",
    "outcome",
    "run",
    "number",
    "occurrence",
    "last_seen",
    "created_by",
    "in_doubt",
    "progress",
)
_SAVE = "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (identity) DO UPDATE SET " + ", ".join(
    f"{column} = excluded.{column}" for column in _CHANGING
)
_MATCHABLE = {"content": KEYLESS_ROW, "requests": f"{KEYLESS_ROW} AND length(requests) > 0"}
"""The columns by which a keyless row is found, each with the condition of its index."""


class Rows:
    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, identities: Sequence[str]) -> dict[str, Known]:
        found = read_among(self._db, "SELECT * FROM rows WHERE identity IN ({})", identities)
        return {row[0]: _known(row) for row in found}

    def delivered_contents(self, identities: Sequence[str], since_run: int) -> dict[str, bytes]:
        """For those whose last request succeeded and whose key stands on one row. It is all that most reruns need."""
        sql = """SELECT identity, content FROM rows
                 WHERE identity IN ({}) AND outcome = 'succeeded' AND occurrence = 0 AND run >= ?"""
        return dict(read_among(self._db, sql, identities, since_run))

    def equal(self, column: str, digests: Sequence[bytes], before_run: int, limit: int) -> list[Known]:
        """The keyless rows with these digests that no run since `before_run` has met."""
        sql = f"SELECT * FROM rows WHERE {column} IN ({{}}) AND {_MATCHABLE[column]} AND last_seen < ? LIMIT ?"
        return list(map(_known, read_among(self._db, sql, digests, before_run, limit)))

    def twins(self, column: str, digest: bytes, before_run: int, applied: bool, after: str, limit: int) -> list[Known]:
        """The next few of many keyless rows with one digest."""
        sql = f"""SELECT * FROM rows WHERE {column} = ? AND {_MATCHABLE[column]} AND identity > ? AND last_seen < ?
                  AND {"" if applied else "NOT"} {MAY_BE_APPLIED} ORDER BY identity LIMIT ?"""
        return list(map(_known, self._db.read(sql, (digest, after, before_run, limit))))

    def is_empty(self) -> bool:
        return not self._db.read("SELECT 1 FROM rows LIMIT 1")

    def has_any(self, prefix: str) -> bool:
        return self._has(prefix, "1 = 1")

    def has_applied(self, prefix: str = "") -> bool:
        return self._has(prefix, MAY_BE_APPLIED)

    def has_sent(self, prefix: str) -> bool:
        return self._has(prefix, f"(outcome = 'succeeded' OR {MAY_BE_APPLIED})")

    def counts(self) -> dict[str, int]:
        return dict(self._db.read("SELECT outcome, count(*) FROM rows GROUP BY outcome"))

    def _has(self, prefix: str, condition: str) -> bool:
        sql = f"SELECT 1 FROM rows WHERE identity >= ? AND identity < ? AND {condition} LIMIT 1"
        return bool(self._db.read(sql, identities_with(prefix)))


def identities_with(prefix: str) -> tuple[str, str]:
    """The half-open range of those that begin with it."""
    return (prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)) if prefix else ("", "~")


def remembering(rows: Iterable[Known]) -> Iterator[Statement]:
    # sqlite3 binds a bytearray or an int several times as fast as bytes or a bool.
    values = [
        (
            row.identity,
            bytearray(row.content),
            bytearray(row.requests),
            row.outcome,
            row.run,
            row.number,
            row.occurrence,
            row.last_seen,
            row.created_by,
            +row.in_doubt,
            _NO_PROGRESS if row.progress is FRESH else _packed(row.progress),
        )
        for row in rows
    ]
    values.sort()  # in the order of the table, each of its pages is written once
    return in_bulk(_SAVE, values)


def forgetting(identities: list[str]) -> Statement:
    return "DELETE FROM rows WHERE identity = ?", [(identity,) for identity in identities]


def retiring(prefix: str, applied_too: bool, with_results: bool) -> Iterator[Statement]:
    """For a key that the job no longer has. Its rows may change unseen, so only that they were applied still holds.

    `with_results` if the rows will all be sent anew, which makes their outputs and failures out of date.
    """
    of_key, bounds = "identity >= ? AND identity < ?", identities_with(prefix)
    if with_results:
        is_applied = f"EXISTS (SELECT 1 FROM rows WHERE rows.identity = outputs.identity AND {UNSAFELY_APPLIED})"
        yield f"DELETE FROM outputs WHERE {of_key} AND NOT {is_applied}", bounds
        yield f"DELETE FROM aside WHERE {of_key} AND (outcome = 'failed' OR 1 = ?)", (*bounds, +applied_too)
    yield f"DELETE FROM rows WHERE {of_key} AND (NOT {MAY_BE_APPLIED} OR 1 = ?)", (*bounds, +applied_too)
    yield f"UPDATE rows SET outcome = 'skipped' WHERE {of_key} AND outcome = 'succeeded'", bounds


def forgetting_lookups(before_run: int) -> Statement:
    """A keyless job that is idempotent sends every row each time, so those that its input has lost are of no use."""
    return f"DELETE FROM rows WHERE {KEYLESS_ROW} AND last_seen < ? AND NOT {MAY_BE_APPLIED}", (before_run,)


_NO_PROGRESS = bytearray()
_decode = msgspec.msgpack.Decoder(Progress).decode


@lru_cache(16)
def _packed(progress: Progress) -> bytearray:
    return bytearray(pack(progress))


@lru_cache(16)
def _unpacked(packed: bytes) -> Progress:
    return _decode(packed) if packed else FRESH


def _known(row: Any) -> Known:
    return Known(*row[:9], bool(row[9]), _unpacked(row[10]))  # type: ignore[call-arg]
