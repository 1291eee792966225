"""The `answers` table: what each success gave, for as long as some output column has never had a value."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from rowferry.core.rows import Result
from rowferry.state.aside import Slot
from rowferry.state.database import Database, Statement
from rowferry.state.lane import pack
from rowferry.state.store import Store, setting

PAGE_ROWS = 100
CLEARING: Statement = ("DELETE FROM answers", ())


class Kept(NamedTuple):
    slot: Slot
    run: int
    result: Result


def proven_columns(store: Store) -> set[str]:
    """The ids of the output columns that have had a value."""
    return set(store.facets("proven ", bool))


def proving(column_ids: Iterable[str]) -> list[Statement]:
    return [setting(f"proven {each}", True) for each in column_ids]


def has_answers(db: Database) -> bool:
    return bool(db.read("SELECT 1 FROM answers LIMIT 1"))


def pages_of_answers(db: Database) -> Iterator[list[Kept]]:
    sql = f"SELECT * FROM answers WHERE (identity, occurrence) > (?, ?) ORDER BY 1, 2 LIMIT {PAGE_ROWS}"
    after = ("", -1)
    while found := db.read(sql, after):
        after = found[-1][:2]
        yield [Kept(row[:2], row[2], msgspec.msgpack.decode(row[3], type=Result)) for row in found]


def replacing_answers(gone: Iterable[Slot], kept: Iterable[Kept]) -> list[Statement]:
    return [
        ("DELETE FROM answers WHERE identity = ? AND occurrence = ?", list(gone)),
        ("INSERT INTO answers VALUES (?, ?, ?, ?)", [(*each.slot, each.run, pack(each.result)) for each in kept]),
    ]
