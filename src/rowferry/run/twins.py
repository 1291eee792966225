"""Pairs rows that have no key with the rows that earlier runs sent. Equal rows count: two sent pair with two."""

from collections.abc import Iterable, Iterator

from rowferry.core.known import Known
from rowferry.state.database import Sqlite, in_bulk, read_among
from rowferry.state.rows import Rows

FEW = 4
"""A page whose rows have no more twins than this, on average, gets them all in one query."""


class Twins:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._scratch: Sqlite | None = None

    def close(self) -> None:
        """Also forgets every claim."""
        if self._scratch:
            self._scratch.close()
            self._scratch = None

    def claim(self, identities: Iterable[str]) -> None:
        """These are paired, and no other row may have them."""
        if values := [(identity,) for identity in identities]:
            self._db().write(in_bulk("INSERT OR IGNORE INTO claimed VALUES (?)", values))

    def pair(self, column: str, digests: dict[int, bytes], before_run: int) -> dict[int, Known]:
        """For each row, by its index, a known one with its digest. One that may have been applied is taken first."""
        wanted: dict[bytes, list[int]] = {}
        for index, digest in digests.items():
            wanted.setdefault(digest, []).append(index)
        limit = FEW * len(digests)
        found = self._rows.equal(column, list(wanted), before_run, limit)
        if len(found) >= limit:
            found = [
                known
                for digest, indexes in wanted.items()
                for known in self._next(column, digest, len(indexes), before_run)
            ]
        else:
            found = sorted(
                self._unclaimed(found), key=lambda known: (not known.may_be_applied, known.run, known.number)
            )
        pairs = {}
        for known in found:
            if indexes := wanted[getattr(known, column)]:
                pairs[indexes.pop(0)] = known
        self.claim(known.identity for known in pairs.values())
        return pairs

    def _next(self, column: str, digest: bytes, count: int, before_run: int) -> Iterator[Known]:
        """Of a great many twins. It goes on where it left off, or each page would read them all."""
        db = self._db()
        for applied in (True, False):
            place = (column, digest, +applied)
            stored = db.read("SELECT identity FROM reached WHERE name = ? AND digest = ? AND applied = ?", place)
            after = stored[0][0] if stored else ""
            while count and (found := self._rows.twins(column, digest, before_run, applied, after, count)):
                after = found[-1].identity
                free = self._unclaimed(found)
                count -= len(free)
                yield from free
            db.write([("INSERT OR REPLACE INTO reached VALUES (?, ?, ?, ?)", (*place, after))])

    def _unclaimed(self, found: list[Known]) -> list[Known]:
        if self._scratch is None:
            return found
        sql = "SELECT identity FROM claimed WHERE identity IN ({})"
        claimed = {identity for (identity,) in read_among(self._scratch, sql, [known.identity for known in found])}
        return [known for known in found if known.identity not in claimed]

    def _db(self) -> Sqlite:
        self._scratch = self._scratch or Sqlite.scratch(
            "CREATE TABLE claimed (identity TEXT PRIMARY KEY) WITHOUT ROWID",
            "CREATE TABLE reached (name, digest, applied, identity, PRIMARY KEY (name, digest, applied)) WITHOUT ROWID",
        )
        return self._scratch
