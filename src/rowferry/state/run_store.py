"""A run's database: its schema, and what is asked of the run as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from rowferry.core.rows import Entry, Result, Row
from rowferry.state.database import Database, Statement
from rowferry.state.lane import ATTEMPT_BITS, LaneView, OwnedLane

VERSION = 1

POSITIONS_SCHEMA = """
CREATE TABLE positions (scope TEXT PRIMARY KEY, position TEXT NOT NULL);
CREATE TABLE seen (id {serial}, scope TEXT NOT NULL, owner TEXT NOT NULL, held INTEGER, mark TEXT, digests {blob});
CREATE INDEX seen_by_scope ON seen (scope);
CREATE INDEX seen_by_owner ON seen (owner, held);
"""
SCHEMA = (
    POSITIONS_SCHEMA
    + """
CREATE TABLE notes (name TEXT PRIMARY KEY, value {blob} NOT NULL);
CREATE TABLE lanes (lane INTEGER PRIMARY KEY, epoch BIGINT, fence INTEGER NOT NULL, ack_level BIGINT);
CREATE TABLE counters (lane INTEGER PRIMARY KEY, next BIGINT);
CREATE TABLE spool (
    lane INTEGER, start BIGINT, stop BIGINT, first_number BIGINT, head {blob}, lines {blob}, PRIMARY KEY (lane, start)
);
CREATE TABLE journal (lane INTEGER, id BIGINT, highest BIGINT, troubled INTEGER, entry {blob}, PRIMARY KEY (lane, id));
CREATE TABLE holds (
    owner TEXT, reader INTEGER, stream TEXT, lane INTEGER, start BIGINT, size INTEGER, left_out INTEGER
);
CREATE TABLE streams (name TEXT PRIMARY KEY, read_by TEXT, records BIGINT, left_out BIGINT);
CREATE TABLE partitions (
    id {serial}, name TEXT UNIQUE, stream TEXT, lane INTEGER, leaf INTEGER, status TEXT, midway INTEGER,
    error TEXT, state TEXT
);
CREATE INDEX partitions_by_status ON partitions (status, lane, leaf, id);
INSERT INTO lanes VALUES (0, 0, 1, 1);
INSERT INTO counters VALUES (-1, 1), (0, 1)
"""
)
SQLITE_TYPES = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "blob": "BLOB"}

_OF_STREAM = "substr(scope || '/', 1, length(?) + 1) = ? || '/'"

Note = TypeVar("Note")
JournalPlace = dict[int, int]
"""For each lane, the last entry that has been dealt with."""


class StreamSummary(Struct):
    status: Literal["STARTED", "RUNNING", "COMPLETE", "INCOMPLETE"]
    records: int
    partitions_left: int = 0
    errors: list[str] = []
    """Why partitions failed: the first few."""


def read_positions(db: Database) -> dict[str, str]:
    """For each scope, its position as JSON with credentials concealed."""
    return dict(db.read("SELECT scope, position FROM positions ORDER BY scope"))


def copy_positions(source: Database) -> Iterator[Statement]:
    """Replaces the positions, and the rows seen at their boundaries, with those of `source`."""
    yield "DELETE FROM positions", ()
    yield "DELETE FROM seen", ()
    yield "INSERT INTO positions VALUES (?, ?)", list(read_positions(source).items())
    after = 0
    while found := source.read(
        "SELECT id, scope, mark, digests FROM seen WHERE id > ? ORDER BY id LIMIT 100", (after,)
    ):
        after = found[-1][0]
        yield "INSERT INTO seen (scope, owner, held, mark, digests) VALUES (?, '', 0, ?, ?)", [row[1:] for row in found]


class RunStore:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.lane_count: int = db.read("SELECT count(*) FROM lanes")[0][0]

    def generation(self) -> int:
        """Rises whenever a command takes the lanes, or starts workers on them."""
        return int(self.db.read("SELECT max(epoch) FROM lanes WHERE lane > 0")[0][0] or 0) >> ATTEMPT_BITS

    def views(self) -> list[LaneView]:
        return [LaneView(self.db, number) for number in range(self.lane_count)]

    def own(self, lane: int = 0, epoch: int | None = None) -> OwnedLane:
        return OwnedLane(self.db, lane, epoch)

    def note(self, name: str, kind: type[Note]) -> Note | None:
        found = self.db.read("SELECT value FROM notes WHERE name = ?", (name,))
        return msgspec.json.decode(found[0][0], type=kind) if found else None

    def notes(self, prefix: str, kind: type[Note]) -> dict[str, Note]:
        found = self.db.read("SELECT name, value FROM notes WHERE name LIKE ?", (f"{prefix}%",))
        return {name: msgspec.json.decode(value, type=kind) for name, value in found}

    def noting(self, name: str, value: Any) -> Statement:
        if value is None:
            return "DELETE FROM notes WHERE name = ?", (name,)
        sql = "INSERT INTO notes VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        return sql, (name, msgspec.json.encode(value))

    def entries(self, place: JournalPlace, only_troubled: bool = False) -> Iterator[Entry]:
        """The entries after `place`, which moves along with them."""
        for view in self.views():
            for number, entry in view.entries(place.get(view.number, 0), "AND troubled = 1" * only_troubled):
                place[view.number] = number
                yield entry

    def kept_aside(self, outcome: str, place: JournalPlace | None = None) -> Iterator[Result]:
        """The rows with this outcome that `--retry` has not taken back. `place` ends up after them."""
        place = {} if place is None else place
        place.update(self.note(f"retried {outcome}", JournalPlace) or {})
        for entry in self.entries(place, only_troubled=True):
            yield from (result for result in entry.results if result.outcome == outcome)

    def pending(self, risks: Sequence[str]) -> Iterator[list[Row]]:
        """The rows of every lane that have no result, a block at a time."""
        for view in self.views():
            yield from view.pending(risks)

    def has_entries(self) -> bool:
        return bool(self.db.read("SELECT 1 FROM journal LIMIT 1"))

    def unread(self) -> int:
        """How many partitions are waiting or have failed."""
        return int(self.db.read("SELECT count(*) FROM partitions WHERE status IN ('waiting', 'failed')")[0][0])

    def until(self) -> float | None:
        """The time at which the run's windows end. None while its first partitions have not been planned."""
        return self.note("until", float)

    def is_read(self) -> bool:
        return self.until() is not None and not self.unread()

    def has_positions(self, stream: str) -> bool:
        return bool(self.db.read(f"SELECT 1 FROM positions WHERE {_OF_STREAM} LIMIT 1", (stream, stream)))

    def forgetting_seen(self, streams: Iterable[str]) -> Statement:
        return f"DELETE FROM seen WHERE {_OF_STREAM}", [(stream, stream) for stream in streams]

    def has_waiting(self) -> bool:
        return bool(self.db.read("SELECT 1 FROM partitions WHERE status = 'waiting' LIMIT 1"))

    def has_read_any(self) -> bool:
        return bool(self.db.read("SELECT 1 FROM partitions WHERE status = 'done' AND leaf = 1 LIMIT 1"))

    def failed_midway(self) -> list[str]:
        return [name for (name,) in self.db.read("SELECT name FROM partitions WHERE status = 'failed' AND midway = 1")]

    def retrying_partitions(self) -> Statement:
        return "UPDATE partitions SET status = 'waiting', error = NULL WHERE status = 'failed'", ()

    def forgetting_partitions(self, streams: list[str]) -> Statement:
        """Keeps only the readers that stopped between two pages. Listing them anew brings back the others."""
        sql = "DELETE FROM partitions WHERE stream = ? AND (status = 'done' OR leaf = 0 OR midway = 0)"
        return sql, [(stream,) for stream in streams]

    def pass_over_spool(self) -> None:
        """The blocks stay, for `export`, but are never delivered."""
        self.db.write(
            [("UPDATE lanes SET ack_level = (SELECT next FROM counters WHERE counters.lane = lanes.lane)", ())]
        )

    def totals(self) -> tuple[int, int]:
        """The rows taken in, and how many of them intake skipped."""
        records, left_out = self.db.read("SELECT sum(records), sum(left_out) FROM streams")[0]
        return int(records or 0), int(left_out or 0)

    def streams(self, running: bool) -> dict[str, StreamSummary]:
        counts = {
            name: (reader, records)
            for name, reader, records in self.db.read("SELECT name, read_by, records FROM streams")
        }
        sql = """SELECT stream, status, count(*) FROM partitions
                 WHERE status IN ('waiting', 'failed') GROUP BY stream, status"""
        left = {(stream, status): count for stream, status, count in self.db.read(sql)}
        summaries = {}
        carriers = {reader for name, (reader, _) in counts.items() if name != reader}
        for name, (reader, records) in counts.items():
            if name in carriers and not records:  # it only reads for other streams
                continue
            waiting, failed = left.get((reader, "waiting"), 0), left.get((reader, "failed"), 0)
            summary = StreamSummary("INCOMPLETE" if waiting or failed else "COMPLETE", records, waiting + failed)
            if waiting and running:
                summary.status = "RUNNING" if records else "STARTED"
            if failed:
                sql = "SELECT name, error FROM partitions WHERE status = 'failed' AND stream = ? ORDER BY id LIMIT 5"
                summary.errors = [f"{partition}: {error}" for partition, error in self.db.read(sql, (reader,))]
            summaries[name] = summary
        return summaries

    def naming_streams(self, names: list[str]) -> Statement:
        return "INSERT INTO streams VALUES (?, ?, 0, 0) ON CONFLICT DO NOTHING", [(name, name) for name in names]
