"""The keys that a run has met, in flat memory, and the rows that wait to see whether their key comes again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS
from rowferry.core.rows import Row
from rowferry.core.values import from_json, to_json
from rowferry.state.database import Sqlite, in_bulk, read_among
from rowferry.state.lane import pack

_PLACE_BITS = 40


class Meeting(NamedTuple):
    """The last row of this run that had a key."""

    identity: str
    place: int
    occurrence: int
    request: bytes | None
    """That of the last row with the key which this run sends."""


class Met:
    def __init__(self) -> None:
        self._db = Sqlite.scratch(
            "CREATE TABLE met (identity TEXT PRIMARY KEY, place, occurrence DEFAULT 0, request) WITHOUT ROWID",
            "CREATE TABLE withheld (identity TEXT UNIQUE, row, data)",
        )
        self._origins: list[str] = []
        self._has_withheld = False

    def close(self) -> None:
        self._db.close()

    def forget(self) -> None:
        self._db.write([("DELETE FROM met", ()), ("DELETE FROM withheld", ())])

    def first_place(self, origin: str) -> int:
        """A place is this plus a line's number, so that the many which are never shown cost no text."""
        if self._origins[-1:] != [origin]:
            self._origins.append(origin)
        return (len(self._origins) - 1) << _PLACE_BITS

    def in_words(self, place: int) -> str:
        return f"{self._origins[place >> _PLACE_BITS]} {place & ((1 << _PLACE_BITS) - 1)}"

    def find(self, identities: Sequence[str]) -> dict[str, Meeting]:
        return {
            row[0]: Meeting(*row)
            for row in read_among(self._db, "SELECT * FROM met WHERE identity IN ({})", identities)
        }

    def add(self, meetings: Sequence[tuple[str, int, int, bytes | None]]) -> None:
        self._db.write(in_bulk("INSERT OR REPLACE INTO met VALUES (?, ?, ?, ?)", meetings))

    def add_skipped(self, identities: Sequence[str], places: Sequence[int]) -> None:
        self._db.write(
            in_bulk("INSERT INTO met (identity, place) VALUES (?, ?)", list(zip(identities, places, strict=True)))
        )

    def withhold(self, rows: dict[str, Row]) -> None:
        values = [
            (identity, pack(msgspec.structs.replace(row, data={})), to_json(row.data)) for identity, row in rows.items()
        ]
        self._db.write(in_bulk("INSERT OR REPLACE INTO withheld VALUES (?, ?, ?)", values))
        self._has_withheld |= bool(rows)

    def release(self, identities: Sequence[str]) -> dict[str, Row]:
        if not self._has_withheld:
            return {}
        found = read_among(self._db, "SELECT * FROM withheld WHERE identity IN ({})", identities)
        self._db.write([("DELETE FROM withheld WHERE identity = ?", [row[:1] for row in found])])
        return {identity: _row(row, data) for identity, row, data in found}

    def release_all(self) -> Iterator[list[Row]]:
        """In the order in which they were withheld, a page at a time."""
        sql = f"SELECT identity, length(data) FROM withheld ORDER BY rowid LIMIT {PAGE_ROWS}"
        while self._has_withheld and (waiting := self._db.read(sql)):
            identities, size = [], 0
            for identity, length in waiting:
                identities.append(identity)
                size += length
                if size > PAGE_BYTES:
                    break
            rows = self.release(identities)
            yield [rows[identity] for identity in identities]


def _row(packed: bytes, data: bytes) -> Row:
    row = msgspec.msgpack.decode(packed, type=Row)
    row.data = from_json(data)
    return row
