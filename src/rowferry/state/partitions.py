"""Intake's side of a run's store: partitions, their positions, the rows that they have seen, and new blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from rowferry.core.cursor import Position
from rowferry.core.protocols import Seen
from rowferry.core.ranges import Ranges
from rowferry.core.reading import Partition
from rowferry.core.rows import Block, joined
from rowferry.core.values import from_json, to_json
from rowferry.state.bag import Bag
from rowferry.state.database import Conflict, Database, Statement
from rowferry.state.lane import LOCK_COUNTERS, OwnedLane, append_block

_COUNT = """INSERT INTO streams VALUES (?, ?, ?, ?) ON CONFLICT (name) DO UPDATE
            SET records = streams.records + excluded.records, left_out = streams.left_out + excluded.left_out"""

# `position` may not be null, so this fails if the position is no longer the one that was read.
_SET_POSITION = """INSERT INTO positions VALUES (?, ?) ON CONFLICT (scope) DO UPDATE
                   SET position = CASE WHEN positions.position = ? THEN excluded.position END"""


_FIELDS = "rowferry fields"


class Concealer(Protocol):
    def mask(self, text: str) -> str: ...

    def conceal(self, text: str) -> str: ...

    def reveal(self, text: str) -> str: ...


class Routes(Struct):
    """Which lanes deliver blocks, and which reads a partition. A local run has lane 0 alone."""

    blocks: Sequence[int] = (0,)
    partition: Callable[[Partition], int] = lambda partition: 0


class StoredPartitions:
    def __init__(self, db: Database, lane: OwnedLane, secrets: Concealer, routes: Routes | None = None) -> None:
        self._db, self._lane, self._secrets, self.routes = db, lane, secrets, routes or Routes()
        self._changes: list[Statement] = []
        self._positions: dict[str, Position] = {}
        """Those among the changes."""
        self._as_read: dict[str, str] = {}
        self._pages: list[Block] = []
        self._advanced: dict[str, Partition] = {}
        """These two wait for `_gather`: small pages share a block, and only a partition's last advance counts."""

    async def commit_aside(self) -> None:
        self.commit(wait=False)
        await self._db.settled()

    def commit(self, wait: bool = True) -> None:
        self._gather()
        changes, positions, self._changes, self._positions = self._changes, self._positions, [], {}
        while changes or positions:
            values = [(scope, self._dump(each), self._as_read.get(scope, "")) for scope, each in positions.items()]
            try:
                self._lane.write([LOCK_COUNTERS, *changes, (_SET_POSITION, values)], wait)
                break
            except Conflict:  # another lane has finished a window of the same scope since we read its position
                for scope, position in positions.items():
                    position.finished = list(Ranges([*position.finished, *self.position(scope).finished]))
        self._as_read = {}

    def waiting(self, leaves: bool, limit: int) -> list[Partition]:
        sql = "SELECT state FROM partitions WHERE status = 'waiting' AND lane = ? AND leaf = ? ORDER BY id LIMIT ?"
        found = self._db.read(sql, (self._lane.number, int(leaves), limit))
        return [Partition(**self._load(state)) for (state,) in found]

    def add(self, partitions: list[Partition], leaves: bool) -> None:
        sql = """INSERT INTO partitions (name, stream, lane, leaf, status, midway, state)
                 VALUES (?, ?, ?, ?, 'waiting', 0, ?) ON CONFLICT (name) DO NOTHING"""
        values = [
            (each.name, each.stream, self.routes.partition(each), int(leaves), self._dump(each)) for each in partitions
        ]
        self._changes.append((sql, values))

    def append(self, partition: Partition, blocks: list[Block], held: bool) -> None:
        counts = [(block.stream, partition.stream, block.size + block.left_out, block.left_out) for block in blocks]
        self._changes.append((_COUNT, counts))
        if not held:
            self._pages += blocks
            return
        self._gather()
        for block in blocks:
            self._changes += append_block(self.routes.blocks, block, (partition.name, self._lane.number))

    def saw(self, partition: Partition, mark: Any, digests: bytes, fields: list[str] | None = None) -> None:
        sql = "INSERT INTO seen (scope, owner, held, mark, digests) VALUES (?, ?, 1, ?, ?)"
        stored = self._dump({_FIELDS: fields, "mark": mark} if fields else mark)
        self._changes.append((sql, (partition.scope, partition.name, stored, digests)))

    def seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> Seen:
        # A partition that goes on from a token does not meet its own earlier pages again.
        own = partition.name if partition.token is not None else ""
        ids: dict[tuple[str, ...], list[int]] = {}
        for number, mark, fields in self._marks(partition.scope, "(owner = '' OR owner <> ?)", own):
            if overlaps(mark):
                ids.setdefault(tuple(fields), []).append(number)
        return [(list(fields) or None, Bag(self._digests(numbers))) for fields, numbers in ids.items()]

    def forget_seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> None:
        forgotten = [(number,) for number, mark, _ in self._marks(partition.scope, "owner = ?", "") if overlaps(mark)]
        self._changes.append(("DELETE FROM seen WHERE id = ?", forgotten))

    def advance(self, partition: Partition) -> None:
        self._advanced[partition.name] = partition

    def close(self, partition: Partition, remembers: Callable[[Any], bool] | None) -> None:
        self._gather()
        name, scope = partition.name, partition.scope
        self._changes.append(("UPDATE partitions SET status = 'done', state = '' WHERE name = ?", (name,)))
        self._changes.append(("DELETE FROM holds WHERE owner = ?", (name,)))
        if remembers is None:
            self._changes.append(("DELETE FROM seen WHERE scope = ?", (scope,)))
            return
        self._changes.append(("UPDATE seen SET owner = '', held = 0 WHERE owner = ?", (name,)))
        self.commit()
        self.forget_seen(partition, lambda mark: not remembers(mark))

    def fail(self, partition: Partition, error: str | None) -> None:
        self.commit()
        self._discard("owner = ?", partition.name)
        if error is None:
            self.rewind(partition.name)
        else:
            sql = "UPDATE partitions SET status = 'failed', error = ? WHERE name = ?"
            self._changes.append((sql, (self._secrets.mask(error)[:1000].replace("\0", ""), partition.name)))

    def rewind(self, name: str) -> None:
        """The partition will be read from its start, dropping the rows that it has seen."""
        found = self._db.read("SELECT state FROM partitions WHERE name = ? AND status <> 'done'", (name,))
        state = self._load(found[0][0]) if found else {}  # if a new owner has finished it, the fence refuses this
        sql = "UPDATE partitions SET state = ?, midway = 0 WHERE name = ?"
        self._changes.append((sql, (self._dump(state | {"token": None}), name)))
        self._changes.append(("UPDATE seen SET owner = '' WHERE owner = ? AND held = 0", (name,)))

    def discard_held(self) -> None:
        """No reader of this lane is running, so the rows that they held will be read again."""
        self._changes, self._positions, self._pages, self._advanced = [], {}, [], {}
        self._discard("reader = ?", self._lane.number)
        self.commit()

    def position(self, scope: str) -> Position:
        if scope in self._positions:
            return self._positions[scope]
        found = self._db.read("SELECT position FROM positions WHERE scope = ?", (scope,))
        self._as_read[scope] = found[0][0] if found else ""
        return msgspec.convert(self._load(found[0][0]), Position) if found else Position()

    def set_position(self, scope: str, position: Position) -> None:
        self._positions[scope] = position

    def _gather(self) -> None:
        for block in joined(self._pages):
            self._changes += append_block(self.routes.blocks, block)
        for name, partition in self._advanced.items():
            self._changes += [
                ("UPDATE partitions SET state = ?, midway = 1 WHERE name = ?", (self._dump(partition), name)),
                ("DELETE FROM holds WHERE owner = ?", (name,)),
                ("UPDATE seen SET held = 0 WHERE owner = ? AND held = 1", (name,)),
            ]
        self._pages, self._advanced = [], {}

    def _discard(self, condition: str, value: object) -> None:
        holds = self._db.read(
            f"SELECT owner, stream, lane, start, size, left_out FROM holds WHERE {condition}", (value,)
        )
        for _, stream, lane, start, size, left_out in holds:
            self._changes.append(("DELETE FROM spool WHERE lane = ? AND start = ? AND ? > 0", (lane, start, size)))
            self._changes.append((_COUNT, (stream, stream, -size - left_out, -left_out)))
        for owner in {hold[0] for hold in holds}:
            self._changes.append(("DELETE FROM holds WHERE owner = ?", (owner,)))
            self._changes.append(("DELETE FROM seen WHERE owner = ? AND held = 1", (owner,)))

    def _marks(self, scope: str, condition: str, owner: str) -> Iterator[tuple[int, Any, list[str]]]:
        """For each page that was seen, its id, its mark, and the fields of its digests unless that is all of them."""
        for number, text in self._db.read(f"SELECT id, mark FROM seen WHERE scope = ? AND {condition}", (scope, owner)):
            mark = self._load(text)
            yield (
                (number, mark["mark"], mark[_FIELDS])
                if isinstance(mark, dict) and _FIELDS in mark
                else (number, mark, [])
            )

    def _digests(self, ids: list[int]) -> Iterator[bytes]:
        for number in ids:
            yield from (digests for (digests,) in self._db.read("SELECT digests FROM seen WHERE id = ?", (number,)))

    def _dump(self, value: Any) -> str:
        return self._secrets.conceal(to_json(value).decode())

    def _load(self, text: str) -> Any:
        return from_json(self._secrets.reveal(text))
