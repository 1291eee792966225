"""A lane of the spool and the journal: reading it, and writing it as its one owner."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import lz4.block
import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from rowferry.core.errors import damaged
from rowferry.core.recovery import Recovery
from rowferry.core.rows import Block, Entry, Row
from rowferry.state.database import Database, Statement

pack = msgspec.msgpack.Encoder().encode
_block = msgspec.msgpack.Decoder(Block).decode
_entry = msgspec.msgpack.Decoder(Entry).decode


ATTEMPT_BITS = 24
"""An epoch is a generation, and below it the number of a worker's attempt within that generation."""

LOCK_COUNTERS: Statement = ("UPDATE counters SET next = next WHERE lane = -1", ())
"""Writers that feed the spool take this first, so that they cannot deadlock on the rows that they share."""


def _compressed(lines: bytes) -> bytes:
    """Every line repeats the column names, so this costs less than writing them would."""
    packed: bytes = lz4.block.compress(lines, mode="fast", acceleration=8)
    return xxh3_64_digest(packed) + packed


def _decompressed(stored: bytes) -> bytes:
    packed = memoryview(stored)[8:]
    if xxh3_64_digest(packed) != stored[:8]:
        raise damaged("The job's spool", "a block's checksum is wrong")
    lines: bytes = lz4.block.decompress(packed)
    return lines


def _split(block: Block, lanes: Sequence[int]) -> Iterator[tuple[int, Block]]:
    """Rows with one key go to one lane. Those with none are dealt out evenly."""
    if len(lanes) == 1:
        yield lanes[0], block
        return
    if block.keys:
        shares: list[Sequence[int]] = [[] for _ in lanes]
        for index, key in enumerate(block.keys):
            shares[xxh3_64_intdigest(str(key).encode()) % len(lanes)].append(index)  # type: ignore[attr-defined]
    else:
        turn = xxh3_64_intdigest(block.lines[:200])  # or the first lane would get every page of one row
        shares = [range((at + turn) % len(lanes), block.size, len(lanes)) for at in range(len(lanes))]
    lines = block.lines.splitlines(keepends=True)
    for lane, indexes in zip(lanes, shares, strict=True):
        if indexes:
            yield lane, block.select(indexes, b"".join([lines[at] for at in indexes]))


def append_block(lanes: Sequence[int], block: Block, holder: tuple[str, int, int] | None = None) -> Iterator[Statement]:
    """The database hands out the numbers, so that several writers can feed one lane.

    `holder` is the partition, the lane that reads it and its run, if the rows are held.
    """
    if block.numbers is None:
        yield "UPDATE counters SET next = next + ? WHERE lane = -1", (block.size,)
    for lane, part in _split(block, lanes):
        yield "UPDATE counters SET next = next + ? WHERE lane = ?", (part.size, lane)
        if part.size:
            sql = """INSERT INTO spool SELECT own.lane, own.next - ?, own.next, ?, rows.next - ?, ?, ?
                     FROM counters AS own, counters AS rows WHERE own.lane = ? AND rows.lane = -1"""
            yield sql, (part.size, part.stream, block.size, *_packed(part), lane)
        if holder and part.size:
            sql = "INSERT INTO holds SELECT ?, ?, ?, ?, lane, next - ?, ?, 0, 0, 0 FROM counters WHERE lane = ?"
            yield sql, (*holder, block.stream, part.size, part.size, lane)
    if holder and (block.filtered or block.unchanged or block.dropped):
        # These rows are in no lane. They are held only so that discarding the page takes them off the counts.
        yield (
            "INSERT INTO holds VALUES (?, ?, ?, ?, -1, 0, 0, ?, ?, ?)",
            (*holder, block.stream, block.filtered, block.unchanged, block.dropped),
        )


def _packed(block: Block) -> tuple[bytes, bytes]:
    head = replace(block, lines=b"", as_read=block.as_read and _compressed(block.as_read))
    return pack(head), _compressed(block.lines)


def rows_as_read(block: Block) -> bytes:
    """For a block from the spool that has `as_read`. It is unpacked only here, as only an edit needs it."""
    return _decompressed(block.as_read) if block.as_read else block.lines


class LaneView:
    def __init__(self, db: Database, number: int) -> None:
        self._db, self.number = db, number
        self.ack_level: int = db.read("SELECT ack_level FROM lanes WHERE lane = ?", (number,))[0][0]

    def blocks(self, start: int) -> Iterator[Block]:
        sql = """SELECT start, first_number, head, lines FROM spool WHERE lane = ? AND start >= ?
                 AND NOT EXISTS (SELECT 1 FROM holds WHERE holds.lane = spool.lane AND holds.start <= spool.start)
                 ORDER BY start LIMIT 1"""
        while found := self._db.read(sql, (self.number, start)):
            block = _block(found[0][2])
            block.start, first, _, lines = found[0]
            block.lines = _decompressed(lines)
            block.numbers = block.numbers or [first + offset for offset in block.offsets or range(block.size)]
            yield block
            start = block.stop

    def entries(self, after: int = 0, where: str = "", parameters: Sequence[int] = ()) -> Iterator[tuple[int, Entry]]:
        sql = f"SELECT id, entry FROM journal WHERE lane = ? AND id > ? {where} ORDER BY id LIMIT 4"
        while found := self._db.read(sql, (self.number, after, *parameters)):
            for after, entry in found:
                yield after, _entry(entry)

    def open_entries(self) -> Iterator[Entry]:
        sql = "SELECT min(start) FROM spool WHERE lane = ? AND start >= ?"
        lowest = self._db.read(sql, (self.number, self.ack_level))[0][0]
        if lowest is not None:
            yield from (entry for _, entry in self.entries(0, "AND highest >= ?", (lowest,)))

    def pending(self, risks: Sequence[str]) -> Iterator[list[Row]]:
        """The rows that have no result, a block at a time."""
        recovery = Recovery(self.open_entries())
        for block in self.blocks(self.ack_level):
            if rows := recovery.unfinished(block.rows(), risks):
                yield rows

    def begun(self, risks: Sequence[str]) -> list[Row]:
        """The rows that have no result, though a request of theirs may have left. They are a window's worth at most."""
        recovery = Recovery(self.open_entries())
        rows: list[Row] = []
        for block in self.blocks(self.ack_level) if recovery.touched else ():
            if block.start > max(recovery.touched):
                break
            rows += [row for row in recovery.unfinished(block.rows(), risks) if row.seq in recovery.touched]
        return rows


class OwnedLane(LaneView):
    def __init__(self, db: Database, number: int, epoch: int | None = None) -> None:
        """Takes the lane, if `epoch` is greater than its owner's. The default starts the next generation."""
        current = db.read("SELECT epoch FROM lanes WHERE lane = ?", (number,))[0][0]
        self.epoch: int = epoch or ((current >> ATTEMPT_BITS) + 1) << ATTEMPT_BITS
        # `fence` may not be null, so the statement fails, and takes the whole write with it, for any other owner.
        take = "UPDATE lanes SET fence = CASE WHEN epoch < ? THEN 1 END, epoch = ? WHERE lane = ?"
        db.write([(take, (self.epoch, self.epoch, number))])
        super().__init__(db, number)
        self._fence = ("UPDATE lanes SET fence = CASE WHEN epoch = ? THEN 1 END WHERE lane = ?", (self.epoch, number))
        self._entries: int = db.read("SELECT coalesce(max(id), 0) FROM journal WHERE lane = ?", (number,))[0][0]

    def write(self, statements: Iterable[Statement], wait: bool = True) -> None:
        self._db.write(chain([self._fence], statements), wait)

    def commit(self, entry: Entry, *also: Statement) -> None:
        seqs = [max(seqs) for seqs in (*entry.intents, *(mark.seqs for mark in entry.marks)) if seqs]
        highest = max(seqs + [result.seq for result in entry.results], default=0)
        values = (self.number, self._entries + 1, highest, int(entry.bears_on_trouble), pack(entry))
        self.write([("INSERT INTO journal VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", values), *also])
        self._entries += 1

    def delete_below(self, level: int) -> None:
        self._db.write([self._delete(level)])  # no fence: only acked blocks go, whoever asks

    def save_ack_level(self, level: int) -> None:
        # The saved level is always a block's start, so that the next owner loads a half-finished block whole.
        sql = "SELECT min(start) FROM spool WHERE lane = ? AND start >= ? AND start < ? AND stop > ?"
        level = self._db.read(sql, (self.number, self.ack_level, level, level))[0][0] or level
        if level > self.ack_level:
            self.write([self._save(level)])
            self.ack_level = level

    def complete(self, level: int, entry: Entry, *also: Statement) -> None:
        self.commit(entry, self._delete(level), self._save(level), *also)
        self.ack_level = level

    def _delete(self, level: int) -> Statement:
        sql = "DELETE FROM spool WHERE lane = ? AND start >= ? AND start < ? AND stop <= ?"
        return sql, (self.number, self.ack_level, level, level)

    def _save(self, level: int) -> Statement:
        return "UPDATE lanes SET ack_level = ? WHERE lane = ?", (level, self.number)
