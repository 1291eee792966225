"""How far a run has read, and the positions that outlive it."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from rowferry.state.database import Database, Statement
from rowferry.state.runs import Run

SHOWN_ERRORS = 5

_OF_STREAM = "substr(scope || '/', 1, length(?) + 1) = ? || '/'"
_LEFT = "status IN ('waiting', 'failed')"


class StreamSummary(Struct):
    status: Literal["STARTED", "RUNNING", "COMPLETE", "INCOMPLETE"]
    records: int
    """The rows that were taken in: all that were read, less those dropped."""
    partitions_left: int = 0
    errors: list[str] = []
    """Why partitions failed: the first few."""
    read: int = 0
    """The rows that the source gave. The seven counts below add up to it."""
    succeeded: int = 0
    failed: int = 0
    unknown: int = 0
    skipped: int = 0
    dropped: int = 0
    replaced: int = 0
    unprocessed: int = 0


class Totals(NamedTuple):
    records: int
    """All the rows that were taken in, those filtered and unchanged included."""
    filtered: int
    unchanged: int
    dropped: int


class Reading:
    def __init__(self, db: Database, run: Run) -> None:
        self._db, self._run = db, run

    def is_done(self) -> bool:
        return self._run.until is not None and not self._any(_LEFT)

    def has_waiting(self) -> bool:
        return self._any("status = 'waiting'")

    def has_failed(self) -> bool:
        return self._any("status = 'failed'")

    def has_read_any(self) -> bool:
        return self._any("status = 'done' AND leaf = 1")

    def failed_midway(self) -> list[str]:
        sql = "SELECT name FROM partitions WHERE run = ? AND status = 'failed' AND midway = 1"
        return [name for (name,) in self._db.read(sql, (self._run.number,))]

    def totals(self) -> Totals:
        sql = "SELECT sum(records), sum(filtered), sum(unchanged), sum(dropped) FROM streams WHERE run = ?"
        return Totals(*(int(count or 0) for count in self._db.read(sql, (self._run.number,))[0]))

    def streams(self, running: bool = False) -> dict[str, StreamSummary]:
        sql = "SELECT name, read_by, records, filtered + unchanged, dropped FROM streams WHERE run = ?"
        counts = self._db.read(sql, (self._run.number,))
        sql = f"SELECT stream, status, count(*) FROM partitions WHERE run = ? AND {_LEFT} GROUP BY stream, status"
        left = {(stream, status): count for stream, status, count in self._db.read(sql, (self._run.number,))}
        carriers = {reader for name, reader, *_ in counts if name != reader}
        summaries = {}
        for name, reader, records, left_out, dropped in counts:
            if name in carriers and not records:  # it only reads for other streams
                continue
            waiting, failed = left.get((reader, "waiting"), 0), left.get((reader, "failed"), 0)
            summary = StreamSummary("INCOMPLETE" if waiting or failed else "COMPLETE", records, waiting + failed)
            summary.read, summary.skipped, summary.dropped = records + dropped, left_out, dropped
            if waiting and running:
                summary.status = "RUNNING" if records else "STARTED"
            if failed:
                summary.errors = self._errors(reader)
            summaries[name] = summary
        return summaries

    def naming_streams(self, names: list[str]) -> Statement:
        sql = "INSERT INTO streams VALUES (?, ?, ?, 0, 0, 0, 0) ON CONFLICT DO NOTHING"
        return sql, [(self._run.number, name, name) for name in names]

    def retrying_partitions(self) -> Statement:
        sql = "UPDATE partitions SET status = 'waiting', error = NULL WHERE run = ? AND status = 'failed'"
        return sql, (self._run.number,)

    def forgetting_partitions(self, streams: list[str]) -> Statement:
        """Keeps only the readers that stopped between two pages. Listing them anew brings back the others."""
        sql = "DELETE FROM partitions WHERE run = ? AND stream = ? AND (status = 'done' OR leaf = 0 OR midway = 0)"
        return sql, [(self._run.number, stream) for stream in streams]

    def _any(self, condition: str) -> bool:
        return bool(
            self._db.read(f"SELECT 1 FROM partitions WHERE run = ? AND {condition} LIMIT 1", (self._run.number,))
        )

    def _errors(self, stream: str) -> list[str]:
        sql = (
            "SELECT name, error FROM partitions WHERE run = ? AND status = 'failed' AND stream = ? ORDER BY id LIMIT ?"
        )
        return [f"{name}: {error}" for name, error in self._db.read(sql, (self._run.number, stream, SHOWN_ERRORS))]


def counting(
    run: int, stream: str, read_by: str, spooled: int, filtered: int = 0, unchanged: int = 0, dropped: int = 0
) -> Statement:
    sql = """INSERT INTO streams VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (run, name) DO UPDATE SET
             records = streams.records + excluded.records, filtered = streams.filtered + excluded.filtered,
             unchanged = streams.unchanged + excluded.unchanged, dropped = streams.dropped + excluded.dropped"""
    return sql, (run, stream, read_by, spooled + filtered + unchanged, filtered, unchanged, dropped)


def discarding_held(db: Database, condition: str = "1 = 1", *values: object) -> Iterator[Statement]:
    """Held rows will be read again, so they leave the spool and the counts."""
    sql = f"SELECT owner, run, stream, lane, start, size, filtered, unchanged, dropped FROM holds WHERE {condition}"
    holds = db.read(sql, values)
    for _, run, stream, lane, start, size, filtered, unchanged, dropped in holds:
        yield "DELETE FROM spool WHERE lane = ? AND start = ?", (lane, start)
        yield counting(run, stream, stream, -size, -filtered, -unchanged, -dropped)
    for owner in {hold[0] for hold in holds}:
        yield "DELETE FROM holds WHERE owner = ?", (owner,)
        yield "DELETE FROM seen WHERE owner = ? AND held = 1", (owner,)


def scope_in_run(run: Run, scope: str) -> str:
    """For `seen`. No stream's name has a space in it, so this is no position's scope."""
    return f"run {run.number} {scope}"


def forgetting_reading_before(run: int) -> Iterator[Statement]:
    """What earlier runs knew of their own partitions. The streams of the last stay, should this run be undone."""
    yield "DELETE FROM partitions WHERE run < ?", (run,)
    yield "DELETE FROM streams WHERE run < ?", (run - 1,)
    yield "DELETE FROM seen WHERE held = 1 OR substr(scope, 1, 4) = 'run '", ()
    yield "UPDATE seen SET owner = '' WHERE owner <> ''", ()


def read_positions(db: Database) -> dict[str, str]:
    """For each scope, its position as JSON with credentials concealed."""
    return dict(db.read("SELECT scope, position FROM positions ORDER BY scope"))


def has_positions(db: Database, stream: str) -> bool:
    """Even an empty one counts: it says that the stream has been read as an incremental one."""
    return bool(db.read(f"SELECT 1 FROM positions WHERE {_OF_STREAM} LIMIT 1", (stream, stream)))


def has_moved(db: Database, stream: str) -> bool:
    """Whether a run would leave out any of the stream's rows for having read them."""
    sql = f"""SELECT 1 FROM positions WHERE {_OF_STREAM} AND position <> replace(position, '"value":', '') LIMIT 1"""
    seen = f"SELECT 1 FROM seen WHERE {_OF_STREAM} LIMIT 1"
    return bool(db.read(sql, (stream, stream)) or db.read(seen, (stream, stream)))


def forgetting_positions(streams: Iterable[str]) -> list[Statement]:
    names = [(stream, stream) for stream in streams]
    return [(f"DELETE FROM {table} WHERE {_OF_STREAM}", names) for table in ("positions", "seen")]
