"""The rows of a sending job's output, kept across runs, so that a later run never loses an earlier one's ids."""

from collections.abc import Iterable, Iterator
from typing import Any

from rowferry.core.rows import Result, troubled
from rowferry.core.values import from_json, to_json
from rowferry.store.database import Database, Statement

# `ordinal` and `number` say which row of which run last spoke of it; `place` and `place_number` where it stands.
SCHEMA = """
CREATE TABLE outputs (
    version INTEGER PRIMARY KEY AUTOINCREMENT, stream TEXT, identity, ordinal INTEGER, number INTEGER,
    place INTEGER, place_number INTEGER, succeeded INTEGER, line BLOB
);
CREATE INDEX outputs_by_identity ON outputs (identity);
CREATE INDEX outputs_by_place ON outputs (place, place_number);
CREATE INDEX outputs_unsent ON outputs (number) WHERE NOT succeeded;
"""
_FIELDS = "SELECT version, place, place_number, succeeded, line FROM outputs"


class Outputs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def take(self, results: Iterable[Result], ordinal: int, partial: bool) -> Iterator[Statement]:
        """Each statement must run before the next is asked for."""
        for result in results:
            identity = result.digest if result.key is None else str(result.key)
            succeeded, line = result.verdict is None, result.output
            exported = result.past.exported_number if partial and result.past else None
            number = exported or result.number
            earlier = self._same_row(result, identity, ordinal, number)
            if not earlier and result.key is not None and result.retries < 0:
                earlier = self._same_row(result, result.digest, ordinal, number)  # it was sent before the job had a key
            if not earlier and exported:
                earlier = self._uncorrected(exported, ordinal)
            place = earlier[1:3] if earlier and partial else (ordinal, result.number)
            if earlier and earlier[3] and not succeeded:
                line = _with_earlier_values(line, earlier[4]) if line else earlier[4]
                sql = """UPDATE outputs SET ordinal = ?, number = ?, place = ?, place_number = ?, line = ?
                         WHERE version = ?"""
                yield sql, (ordinal, number, *place, line, earlier[0])
                continue
            if earlier:
                yield "DELETE FROM outputs WHERE version = ?", (earlier[0],)
            if line or troubled(result.verdict):  # with no line, it holds the place for a later success
                values = (result.stream, identity, ordinal, number, *place, succeeded, line)
                yield "INSERT INTO outputs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values

    def _same_row(self, result: Result, identity: bytes | str, ordinal: int, number: int) -> Any:
        """The output row that this result speaks of again."""
        # Of equal rows: the very same one, else one that was sent if this is not, else one that was not.
        sql = f"""{_FIELDS} WHERE identity = ? AND stream = ? AND (ordinal <> ? OR number = ?)
                  ORDER BY ordinal = ? DESC, succeeded = ? DESC, place, place_number LIMIT 1"""
        found = self._db.read(sql, (identity, result.stream, ordinal, number, ordinal, result.retries < 0))
        return found[0] if found else None

    def _uncorrected(self, number: int, ordinal: int) -> Any:
        sql = f"{_FIELDS} WHERE number = ? AND NOT succeeded AND ordinal < ? ORDER BY ordinal DESC LIMIT 1"
        found = self._db.read(sql, (number, ordinal))
        return found[0] if found else None

    def drop_earlier(self, ordinal: int, succeeded_too: bool) -> None:
        self._db.write([("DELETE FROM outputs WHERE ordinal < ? AND (? OR NOT succeeded)", (ordinal, succeeded_too))])

    def streams(self) -> list[str]:
        return [stream for (stream,) in self._db.read("SELECT DISTINCT stream FROM outputs WHERE line IS NOT NULL")]

    def lines(self, streams: list[str]) -> Iterator[bytes]:
        """As JSON lines, in input order."""
        sql = """SELECT place, place_number, version, stream, line FROM outputs
                 WHERE (place, place_number, version) > (?, ?, ?) ORDER BY place, place_number, version LIMIT 1000"""
        after = (0, 0, 0)
        while found := self._db.read(sql, after):
            after = found[-1][:3]
            yield b"".join(row[4] + b"\n" for row in found if row[4] and row[3] in streams)

    def changed_since(self, version: int, stream: str) -> list[tuple[int, Any, bool, bytes]]:
        sql = """SELECT version, identity, succeeded, line FROM outputs
                 WHERE version > ? AND stream = ? AND line IS NOT NULL ORDER BY version LIMIT 1000"""
        return self._db.read(sql, (version, stream))


def _with_earlier_values(line: bytes, earlier: bytes) -> bytes:
    """The row's own columns as they are now, and the new columns as an earlier success left them."""
    return to_json(from_json(earlier) | {name: value for name, value in from_json(line).items() if value is not None})
