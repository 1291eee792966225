"""The `loaded` table: digests of the rows that were added to a target which has no key to tell them by."""

from collections.abc import Iterator

from rowferry.core.rows import Columns, Receipt
from rowferry.core.values import from_json, to_json
from rowferry.state.bag import Bag
from rowferry.state.database import Database, Statement


class Loaded:
    def __init__(self, db: Database, target: str) -> None:
        self._db, self._target = db, target

    def has_any(self, before_run: int) -> bool:
        return bool(
            self._db.read("SELECT 1 FROM loaded WHERE target = ? AND run < ? LIMIT 1", (self._target, before_run))
        )

    def is_complete(self) -> bool:
        """False if rows were loaded whose digests are not here. A record with none stands for them."""
        sql = "SELECT 1 FROM loaded WHERE target = ? AND length(digests) = 0 LIMIT 1"
        return not self._db.read(sql, (self._target,))

    def bags(self, before_run: int) -> list[tuple[Columns, Bag]]:
        sql = "SELECT DISTINCT columns FROM loaded WHERE target = ? AND run < ?"
        found = self._db.read(sql, (self._target, before_run))
        return [(from_json(columns), Bag(self._digests(columns, before_run))) for (columns,) in found]

    def _digests(self, columns: str, before_run: int) -> Iterator[bytes]:
        sql = """
            SELECT id, digests FROM loaded WHERE target = ? AND id > ? AND columns = ? AND run < ?
            ORDER BY id LIMIT 100
        """
        after = 0
        while found := self._db.read(sql, (self._target, after, columns, before_run)):
            after = found[-1][0]
            yield from (digests for _, digests in found)


def noting_loaded(receipt: Receipt, run: int) -> Statement:
    sql = "INSERT INTO loaded (target, run, columns, digests) VALUES (?, ?, ?, ?)"
    return sql, (receipt.target, run, to_json(receipt.columns).decode(), receipt.digests)


def forgetting_loaded(target: str, before_run: int) -> Statement:
    return "DELETE FROM loaded WHERE target = ? AND run < ?", (target, before_run)
