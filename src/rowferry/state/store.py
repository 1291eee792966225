"""A job's one database.

What holds of it at every commit:

1. `rows`, with the journal after the folded mark, is all that is known of what was sent.
2. A position and the rows that it has passed are in the same commit. They never move to another store.
3. The spool, the journal and the partitions are the latest run's. A new run first takes over what the last one left.
4. Every write goes through a lane's fence, so a process that has been taken over can change nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from rowferry.core.rows import Entry, Row
from rowferry.state.database import Database, Statement, in_bulk
from rowferry.state.lane import ATTEMPT_BITS, LaneView, OwnedLane, pack
from rowferry.state.runs import Run
from rowferry.state.schema import KEYS

T = TypeVar("T")

JournalPlace = dict[int, int]
"""For each lane, the last entry that has been dealt with."""

COPIED_ROWS = {"spool": 8, "journal": 8, "seen": 100, "loaded": 100}
"""How many rows of each table with large ones are read at a time."""


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db
        self._owned: OwnedLane | None = None

    def close(self) -> None:
        self.db.close()

    @property
    def id(self) -> str:
        return self.facet("id", str) or ""

    # Writing

    def take(self, lane: int = 0, epoch: int | None = None) -> OwnedLane:
        """Makes this process the writer: a command takes lane 0, and a worker its own."""
        self._owned = OwnedLane(self.db, lane, epoch)
        return self._owned

    @property
    def lane(self) -> OwnedLane:
        assert self._owned is not None, "the store is open for reading only"
        return self._owned

    def write(self, statements: Iterable[Statement]) -> None:
        self.lane.write(statements)

    # Facets: small named values about the job as a whole

    def facet(self, name: str, kind: type[T]) -> T | None:
        found = self.db.read("SELECT value FROM job WHERE facet = ?", (name,))
        return msgspec.json.decode(found[0][0], type=kind) if found else None

    def facets(self, prefix: str, kind: type[T]) -> dict[str, T]:
        """By the rest of their names."""
        found = self.db.read("SELECT facet, value FROM job WHERE substr(facet, 1, ?) = ?", (len(prefix), prefix))
        return {name.removeprefix(prefix): msgspec.json.decode(value, type=kind) for name, value in found}

    # Runs

    def latest_run(self) -> Run | None:
        return self._run("ORDER BY number DESC LIMIT 1")

    def latest_accepted_run(self) -> Run | None:
        run = self.latest_run()
        if run is None or run.accepted:
            return run
        return self._run("WHERE number < ? ORDER BY number DESC LIMIT 1", run.number)

    def run_named(self, run_id: str) -> Run | None:
        return self._run("WHERE id = ?", run_id)

    def run_numbered(self, number: int) -> Run | None:
        return self._run("WHERE number = ?", number)

    def runs_before_last(self, count: int) -> list[Run]:
        found = self.db.read("SELECT run FROM runs ORDER BY number DESC LIMIT 1000 OFFSET ?", (count,))
        return [msgspec.json.decode(run, type=Run) for (run,) in found]

    def _run(self, clauses: str, *parameters: object) -> Run | None:
        found = self.db.read(f"SELECT run FROM runs {clauses}", parameters)
        return msgspec.json.decode(found[0][0], type=Run) if found else None

    # The spool and the journal

    def lane_numbers(self) -> list[int]:
        return [lane for (lane,) in self.db.read("SELECT lane FROM lanes ORDER BY lane")]

    def views(self) -> list[LaneView]:
        return [LaneView(self.db, lane) for lane in self.lane_numbers()]

    def generation(self) -> int:
        """Rises whenever a command takes the workers' lanes, or starts workers on them."""
        return int(self.db.read("SELECT max(epoch) FROM lanes WHERE lane > 0")[0][0] or 0) >> ATTEMPT_BITS

    def next_seqs(self) -> dict[int, int]:
        """For each lane, and under -1 for the run's row numbers."""
        return dict(self.db.read("SELECT lane, next FROM counters"))

    def journal_end(self) -> JournalPlace:
        return dict(self.db.read("SELECT lane, max(id) FROM journal GROUP BY lane"))

    def entries(self, place: JournalPlace, only_troubled: bool = False) -> Iterator[tuple[int, Entry]]:
        """The entries after `place`, which moves along with them, each with its lane."""
        for view in self.views():
            for number, entry in view.entries(place.get(view.number, 0), "AND troubled = 1" * only_troubled):
                place[view.number] = number
                yield view.number, entry

    def pending(self, risks: Sequence[str]) -> Iterator[tuple[int, list[Row]]]:
        """The rows that have no result, a block at a time, each with its lane."""
        for view in self.views():
            for rows in view.pending(risks):
                yield view.number, rows

    def spooled_streams(self) -> list[str]:
        """Those that have blocks which are not acked."""
        sql = "SELECT DISTINCT stream FROM spool JOIN lanes ON lanes.lane = spool.lane WHERE start >= ack_level"
        return [stream for (stream,) in self.db.read(sql)]

    def copy(self) -> Iterator[Statement]:
        """Fills another store with all that this one holds."""
        for table, key in KEYS.items():
            yield f"DELETE FROM {table}", ()
            for rows in self._in_order(table, key):
                if key == "id":  # the other database numbers them, in the same order
                    rows = [row[1:] for row in rows]
                columns = f"({_WITHOUT_ID[table]})" if key == "id" else ""
                yield from in_bulk(f"INSERT INTO {table} {columns} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def _in_order(self, table: str, key: str) -> Iterator[list[Any]]:
        width, order = key.count(",") + 1, f"ORDER BY {key} LIMIT {COPIED_ROWS.get(table, 1000)}"
        rows = self.db.read(f"SELECT * FROM {table} {order}")
        while rows:
            yield rows
            after = f"({key}) > ({', '.join('?' * width)})"
            rows = self.db.read(f"SELECT * FROM {table} WHERE {after} {order}", rows[-1][:width])


_WITHOUT_ID = {
    "loaded": "target, run, columns, digests",
    "seen": "scope, owner, held, mark, digests",
    "partitions": "run, name, stream, lane, leaf, status, midway, error, state",
}


def setting(facet: str, value: Any) -> Statement:
    """None removes it."""
    if value is None:
        return "DELETE FROM job WHERE facet = ?", (facet,)
    sql = "INSERT INTO job VALUES (?, ?) ON CONFLICT (facet) DO UPDATE SET value = excluded.value"
    return sql, (facet, msgspec.json.encode(value))


def saving(run: Run) -> Statement:
    sql = "INSERT INTO runs VALUES (?, ?, ?, NULL) ON CONFLICT (number) DO UPDATE SET run = excluded.run"
    return sql, (run.number, run.id, msgspec.json.encode(run))


def adding_lanes(count: int) -> list[Statement]:
    lanes = [(lane,) for lane in range(1, count + 1)]
    return [
        ("INSERT INTO lanes VALUES (?, 0, 1, 1) ON CONFLICT DO NOTHING", lanes),
        ("INSERT INTO counters VALUES (?, 1) ON CONFLICT DO NOTHING", lanes),
    ]


def clearing_journal(end: JournalPlace) -> list[Statement]:
    """Once it is folded and reported. Each lane keeps one empty entry, from which its ids go on."""
    places = list(end.items())
    empty = [(lane, last, pack(Entry(0))) for lane, last in places]
    return [
        ("DELETE FROM journal WHERE lane = ? AND id <= ?", places),
        ("INSERT INTO journal VALUES (?, ?, 0, 0, ?)", empty),
    ]
