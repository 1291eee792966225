"""Intake's side of the store: partitions, their positions, the rows that they have seen, and new blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rowferry.core.cursor import Position
from rowferry.core.protocols import Seen
from rowferry.core.ranges import Ranges
from rowferry.core.reading import NEW_PASS, Partition
from rowferry.core.rows import Block, Columns, joined
from rowferry.core.secrets import Secrets
from rowferry.core.values import from_json, to_json
from rowferry.state.bag import Bag
from rowferry.state.database import Conflict, Database, Statement
from rowferry.state.lane import LOCK_COUNTERS, OwnedLane, append_block
from rowferry.state.reading import counting, discarding_held, scope_in_run
from rowferry.state.runs import Run

# `position` may not be null, so this fails if the position is no longer the one that was read.
_SET_POSITION = """INSERT INTO positions VALUES (?, ?) ON CONFLICT (scope) DO UPDATE
                   SET position = CASE WHEN positions.position = ? THEN excluded.position END"""
_SEE = "INSERT INTO seen (scope, owner, held, mark, digests) VALUES (?, ?, ?, ?, ?)"
_FIELDS = "rowferry fields"


_OF_OTHERS = "(owner = '' OR owner <> ?)"


class Routes(Struct):
    """Which lanes deliver blocks, and which reads a partition. A local run has lane 0 alone."""

    blocks: Sequence[int] = (0,)
    partition: Callable[[Partition], int] = lambda partition: 0


class StoredPartitions:
    def __init__(self, db: Database, lane: OwnedLane, run: Run, secrets: Secrets, routes: Routes | None = None) -> None:
        self._db, self._lane, self._run, self._secrets = db, lane, run, secrets
        self.routes = routes or Routes()
        self.holds_credentials = False
        """A connector's state is its own, and may hold one anywhere. Any other position can only in a link."""
        self._changes: list[Statement] = []
        self._positions: dict[str, Position] = {}
        """Those among the changes."""
        self._as_read: dict[str, str] = {}
        self._pages: list[Block] = []
        self._advanced: dict[str, Partition] = {}
        """These two wait for `_gather`: small pages share a block, and only a partition's last advance counts."""

    async def commit_aside(self) -> None:
        self.commit(wait=False)
        await self._db.committed()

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

    def add_change(self, statement: Statement) -> None:
        """It commits no later than the rows that are appended after it."""
        self._changes.append(statement)

    def waiting(self, leaves: bool, limit: int) -> list[Partition]:
        sql = """SELECT state FROM partitions WHERE run = ? AND status = 'waiting' AND lane = ? AND leaf = ?
                 ORDER BY id LIMIT ?"""
        found = self._db.read(sql, (self._run.number, self._lane.number, int(leaves), limit))
        return [Partition(**self._load(state)) for (state,) in found]

    def add(self, partitions: list[Partition], leaves: bool) -> None:
        sql = """INSERT INTO partitions (run, name, stream, lane, leaf, status, midway, state)
                 VALUES (?, ?, ?, ?, ?, 'waiting', 0, ?) ON CONFLICT (run, name) DO NOTHING"""
        values = [
            (self._run.number, each.name, each.stream, self.routes.partition(each), int(leaves), self._dump(each))
            for each in partitions
        ]
        self._changes.append((sql, values))

    def append(self, partition: Partition, blocks: list[Block], held: bool) -> None:
        for block in blocks:
            left_out = block.filtered, block.unchanged, block.dropped
            self._changes.append(counting(self._run.number, block.stream, partition.stream, block.size, *left_out))
        if not held:
            self._pages += blocks
            return
        self._gather()
        for block in blocks:
            holder = (partition.name, self._lane.number, self._run.number)
            self._changes += append_block(self.routes.blocks, block, holder)

    def saw(self, partition: Partition, mark: Any, digests: bytes, fields: list[str] | None = None) -> None:
        stored = self._dump({_FIELDS: fields, "mark": mark} if fields else mark)
        self._changes.append((_SEE, (self._seen_scope(partition), partition.name, 1, stored, digests)))

    def seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> Seen:
        # A partition that goes on from a token does not meet its own earlier pages again.
        own = partition.name if partition.token is not None else ""
        return self._bags(self._seen_scope(partition), _OF_OTHERS, own, overlaps)

    def seen_by(self, partition: Partition) -> Seen:
        return self._bags(self._seen_scope(partition), "owner = ?", partition.name, lambda mark: True)

    def carried(self, stream: str) -> Seen:
        return self._bags(_carried_scope(self._run, stream), _OF_OTHERS, "", lambda mark: True)

    def _bags(self, scope: str, condition: str, owner: str, overlaps: Callable[[Any], bool]) -> Seen:
        ids: dict[tuple[str, ...], list[int]] = {}
        for number, mark, fields in self._marks(scope, condition, owner):
            if overlaps(mark):
                ids.setdefault(tuple(fields), []).append(number)
        return [(list(fields) or None, Bag(self._digests(numbers))) for fields, numbers in ids.items()]

    def forget_seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> None:
        forgotten = [
            (number,) for number, mark, _ in self._marks(self._seen_scope(partition), "owner = ?", "") if overlaps(mark)
        ]
        self._changes.append(("DELETE FROM seen WHERE id = ?", forgotten))

    def advance(self, partition: Partition) -> None:
        self._advanced[partition.name] = partition

    def close(self, partition: Partition, remembers: Callable[[Any], bool] | None) -> None:
        self._gather()
        name = partition.name
        self._changes.append(self._updating(name, "status = 'done', state = ''"))
        self._changes.append(("DELETE FROM holds WHERE owner = ?", (name,)))
        if remembers is None:
            self._changes.append(("DELETE FROM seen WHERE scope = ?", (scope_in_run(self._run, partition.scope),)))
            return
        self._changes.append(("UPDATE seen SET owner = '', held = 0 WHERE owner = ?", (name,)))
        self.commit()
        self.forget_seen(partition, lambda mark: not remembers(mark))

    def fail(self, partition: Partition, error: str | None) -> None:
        self.commit()
        self._changes += discarding_held(self._db, "owner = ?", partition.name)
        if error is None:
            self.rewind(partition.name)
        else:
            shown = self._secrets.mask(error)[:1000].replace("\0", "")
            self._changes.append(self._updating(partition.name, "status = 'failed', error = ?", shown))

    def rewind(self, name: str) -> None:
        """The partition will be read from its start, dropping the rows that it has seen."""
        sql = "SELECT state FROM partitions WHERE run = ? AND name = ? AND status <> 'done'"
        found = self._db.read(sql, (self._run.number, name))
        state = self._load(found[0][0]) if found else {}  # if a new owner has finished it, the fence refuses this
        self._changes.append(self._updating(name, "state = ?, midway = 0", self._dump(state | NEW_PASS)))
        self._changes.append(("UPDATE seen SET owner = '' WHERE owner = ? AND held = 0", (name,)))

    def discard_held(self) -> None:
        """No reader of this lane is running, so the rows that they held will be read again."""
        self._changes, self._positions, self._pages, self._advanced = [], {}, [], {}
        self._changes += discarding_held(self._db, "reader = ?", self._lane.number)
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
                self._updating(name, "state = ?, midway = 1", self._dump(partition)),
                ("DELETE FROM holds WHERE owner = ?", (name,)),
                ("UPDATE seen SET held = 0 WHERE owner = ? AND held = 1", (name,)),
            ]
        self._pages, self._advanced = [], {}

    def _updating(self, name: str, changes: str, *values: object) -> Statement:
        return f"UPDATE partitions SET {changes} WHERE run = ? AND name = ?", (*values, self._run.number, name)

    def _seen_scope(self, partition: Partition) -> str:
        """What a stream with positions has seen matters to later runs. What any other has matters to this one alone."""
        if partition.stream in self._run.incremental:
            return partition.scope
        return scope_in_run(self._run, partition.scope)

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
        conceal = self._secrets.conceal if self.holds_credentials else self._secrets.conceal_links
        return conceal(to_json(value).decode())

    def _load(self, text: str) -> Any:
        return from_json(self._secrets.reveal(text))


def carrying(run: Run, stream: str, columns: Columns, digests: list[bytes]) -> Statement:
    """Notes rows that entered the run from the store, so that reading them from their source does not double them."""
    mark = to_json({_FIELDS: columns, "mark": None} if columns else None).decode()
    return _SEE, (_carried_scope(run, stream), "", 0, mark, b"".join(digests))


def _carried_scope(run: Run, stream: str) -> str:
    return scope_in_run(run, f"{stream} carried")
