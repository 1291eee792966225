"""The rows of a sending job's output, kept across runs, so that a later run never loses an earlier one's ids."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rowferry.core.rows import Result, troubled
from rowferry.core.values import from_json, to_json
from rowferry.state.database import Database, Statement, among, in_bulk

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
_INSERT = "INSERT INTO outputs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
_FIELDS = "SELECT version, place, place_number, succeeded, line FROM outputs"


class _Earlier(NamedTuple):
    version: int
    place: tuple[int, int]
    succeeded: bool
    line: bytes


class Outputs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def take(self, results: list[Result], ordinal: int, partial: bool, all_new: bool = False) -> Iterator[Statement]:
        """Each statement must run before the next is asked for. If `all_new`, no success replaces another."""
        for at in range(0, len(results), 1000):
            some = results[at : at + 1000]
            identities = [result.digest if result.key is None else str(result.key) for result in some]
            marks, padded = among(identities)
            sql = f"SELECT identity FROM outputs WHERE identity IN ({marks})"
            met = {identity for (identity,) in self._db.read(sql, padded)}
            new: list[tuple[Any, ...]] = []
            for result, identity in zip(some, identities, strict=True):
                exported = result.past.exported_number if partial and result.past else None
                number, place, earlier = exported or result.number, (ordinal, result.number), None
                if identity in met or exported or result.retries < 0:
                    yield from in_bulk(_INSERT, new)
                    new, earlier = [], self._earlier(result, identity, ordinal, exported)
                met.add(identity)
                if earlier and not (all_new and earlier.succeeded and result.retries >= 0):
                    place = earlier.place if partial else place
                    if earlier.succeeded and result.verdict:
                        yield _keeping_success(earlier, result.output, ordinal, number, place)
                        continue
                    yield "DELETE FROM outputs WHERE version = ?", (earlier.version,)
                if result.output or troubled(result.verdict):  # with no line, it holds the place for a later success
                    new.append(
                        (result.stream, identity, ordinal, number, *place, 0 if result.verdict else 1, result.output)
                    )
            yield from in_bulk(_INSERT, new)

    def _earlier(self, result: Result, identity: bytes | str, ordinal: int, exported: int | None) -> _Earlier | None:
        """The output row that this result speaks of again."""
        number = exported or result.number
        # Of equal rows: the very same one, else one that was sent if this is not, else one that was not.
        same = f"""{_FIELDS} WHERE identity = ? AND stream = ? AND (ordinal <> ? OR number = ?)
                   ORDER BY ordinal = ? DESC, succeeded = ? DESC, place, place_number LIMIT 1"""
        rest = (result.stream, ordinal, number, ordinal, int(result.retries < 0))
        found = self._db.read(same, (identity, *rest))
        if not found and result.key is not None and result.retries < 0:
            found = self._db.read(same, (result.digest, *rest))  # it was sent before the job had a key
        if not found and exported:
            sql = f"{_FIELDS} WHERE number = ? AND NOT succeeded AND ordinal < ? ORDER BY ordinal DESC LIMIT 1"
            found = self._db.read(sql, (exported, ordinal))
        return _Earlier(found[0][0], found[0][1:3], *found[0][3:]) if found else None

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


def _keeping_success(
    earlier: _Earlier, line: bytes | None, ordinal: int, number: int, place: tuple[int, int]
) -> Statement:
    """The row's own columns as they are now, and the new columns as an earlier success left them."""
    filled = {name: value for name, value in from_json(line).items() if value is not None} if line else {}
    line = to_json(from_json(earlier.line) | filled) if filled else earlier.line
    sql = "UPDATE outputs SET ordinal = ?, number = ?, place = ?, place_number = ?, line = ? WHERE version = ?"
    return sql, (ordinal, number, *place, line, earlier.version)
