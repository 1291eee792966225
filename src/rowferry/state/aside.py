"""The `aside` table: each row that is failed or unknown, kept whole for `export` and `--retry`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rowferry.core.rows import NO_HISTORY, History, Result
from rowferry.state.database import Database, Statement, in_bulk, read_among
from rowferry.state.lane import pack
from rowferry.state.schema import KEYLESS_ROW

PAGE_ROWS = 100

Slot = tuple[str, int]
"""A row's identity, and which row with that key it is."""

_decode = msgspec.msgpack.Decoder(Result).decode
_SELECT = "SELECT run, number, identity, occurrence, result FROM aside"


class AsideRow(Struct):
    identity: str
    run: int
    result: Result

    @property
    def history(self) -> History:
        return self.result.history or NO_HISTORY

    @property
    def slot(self) -> Slot:
        return self.identity, self.history.occurrence

    @property
    def shown_number(self) -> int:
        """Its `_row_number`, which stays that of the original input through any number of exports."""
        return self.history.exported_number or self.result.number


class Aside:
    def __init__(self, db: Database) -> None:
        self._db = db

    def is_empty(self) -> bool:
        return not self._db.read("SELECT 1 FROM aside LIMIT 1")

    def has_halfway(self) -> bool:
        return bool(self._db.read("SELECT 1 FROM aside WHERE is_halfway = 1 LIMIT 1"))

    def counts(self, before_run: int | None = None) -> dict[str, int]:
        """By outcome."""
        if before_run is None:
            return dict(self._db.read("SELECT outcome, count(*) FROM aside GROUP BY outcome"))
        return dict(self._db.read("SELECT outcome, count(*) FROM aside WHERE run < ? GROUP BY outcome", (before_run,)))

    def in_order(self, outcomes: Collection[str]) -> Iterator[AsideRow]:
        """By run, and within a run by row number."""
        sql = (
            f"{_SELECT} WHERE (run, number, identity, occurrence) > (?, ?, ?, ?) ORDER BY 1, 2, 3, 4 LIMIT {PAGE_ROWS}"
        )
        after = (-1, 0, "", 0)
        while found := self._db.read(sql, after):
            after = found[-1][:4]
            yield from (row for row in map(_row, found) if row.result.outcome in outcomes)

    def numbered(self, shown_numbers: Sequence[int]) -> list[AsideRow]:
        return list(map(_row, read_among(self._db, f"{_SELECT} WHERE shown_number IN ({{}})", shown_numbers)))

    def runs_by_occurrence(self, identities: Sequence[str]) -> dict[str, dict[int, int]]:
        found: dict[str, dict[int, int]] = {}
        sql = "SELECT identity, occurrence, run FROM aside WHERE identity IN ({})"
        for identity, occurrence, run in read_among(self._db, sql, identities):
            found.setdefault(identity, {})[occurrence] = run
        return found


def putting_aside(rows: Iterable[AsideRow]) -> Iterator[Statement]:
    values = []
    for row in rows:
        result, is_halfway = row.result, bool(row.history.progress.applied)
        about = (result.outcome, row.run, result.number, row.shown_number, +result.was_sent, +is_halfway)
        values.append((*row.slot, *about, pack(result)))
    return in_bulk("INSERT INTO aside VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)


def clearing(slots: Iterable[Slot]) -> Statement:
    return "DELETE FROM aside WHERE identity = ? AND occurrence = ?", list(slots)


def clearing_corrected(before_run: int) -> Statement:
    """For an input that was edited and read again: the failed rows that it no longer has were corrected or removed.

    A row with a key that was sent stays, as its correction would have had the same key. So does one that is halfway.
    """
    may_have_changed = f"({KEYLESS_ROW} OR was_sent = 0 OR occurrence > 0)"
    return f"DELETE FROM aside WHERE run < ? AND outcome = 'failed' AND is_halfway = 0 AND {may_have_changed}", (
        before_run,
    )


def _row(found: Any) -> AsideRow:
    return AsideRow(found[2], found[0], _decode(found[4]))
