"""The seams between the engine, the stores and the connectors, and the small things that they share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from rowferry.core.cursor import Cursor, Position
from rowferry.core.reading import Page, Partition, Source
from rowferry.core.rows import Block, Entry, Result, Row, Unit


class Clock(NamedTuple):
    monotonic: Callable[[], float]
    wall: Callable[[], float]


class Meter(Struct):
    """Running totals of the requests made."""

    requests: int = 0
    throttled: int = 0
    seconds: float = 0.0
    waits: dict[int, float] = {}
    """When each row that is backing off or polling will wake."""


class Stop:
    """A way to stop a run, from any thread or a signal handler."""

    def __init__(self) -> None:
        self.requested = False
        self.forced = False
        self.halt_reason: str | None = None

    def request(self) -> None:
        """Starts no more rows, and lets the active ones finish."""
        self.requested = True

    def force(self) -> None:
        """Abandons the requests in flight. Those that are not idempotent become unknown."""
        self.requested = self.forced = True

    def halt(self, reason: str) -> None:
        """Sends nothing more, retries included, and waits for the replies in flight."""
        self.halt_reason = self.halt_reason or reason
        self.requested = True


class Released(Exception):
    """The run is stopping, so this unit goes back to the spool."""


class Spool(Protocol):
    ack_level: int
    """Every row below this sequence number has a result."""

    def blocks(self, start: int) -> Iterator[Block]:
        """The blocks from `start` on that are ready for delivery."""


class Lane(Spool, Protocol):
    """One owner's share of the spool and the journal. Every write is durable when it returns."""

    def open_entries(self) -> Iterable[Entry]:
        """The entries that speak of rows still in the spool."""

    def commit(self, entry: Entry) -> None: ...

    def delete_below(self, level: int) -> None: ...

    def save_ack_level(self, level: int) -> None: ...

    def complete(self, level: int, entry: Entry) -> None:
        """Commits the entry, deletes and saves the level, all at once."""


class Journal(Protocol):
    """What a sender asks of the window."""

    async def intend(self, unit: Unit) -> None:
        """Returns when the unit's next attempt is on disk."""

    def note(self, unit: Unit) -> None:
        """Records the unit's progress, and that no request of it is on its way."""

    def finish(self, results: list[Result]) -> None: ...


class Sender(Protocol):
    batch_size: int
    risks: Sequence[str]
    """For each step, the risk of sending it again after a crash."""
    keeps_order: bool
    """Whether rows may share a key, and must then go one after the other."""

    async def deliver(self, unit: Unit, journal: Journal) -> None:
        """Gives every row of the unit a result, or raises Halt or Released."""

    def unsent(self, rows: list[Row]) -> list[Result]:
        """The results of rows whose past already holds a verdict."""

    def pause_left(self) -> float: ...


class Loader(Protocol):
    """A sink that commits rows together with their position."""

    async def load(self, blocks: list[Block]) -> None:
        """Writes the blocks that it does not hold yet."""


class Bag(Protocol):
    def take(self, digests: Sequence[bytes]) -> set[int]:
        """The indexes of the digests that it holds, each of which it then holds once less."""


Seen = list[tuple[list[str] | None, Bag]]
"""Rows that were read before: their digests, and the fields over which those were taken."""


class Screen(Protocol):
    """Checks rows, and packs them for the spool."""

    def admit(self, page: Page, partition: Partition, lines: bytes | None) -> list[Block]:
        """`lines` are the page's rows as JSON lines, if the caller has made them."""

    def finish(self) -> Iterable[Block]:
        """At a partition's end."""


class Sieve(Protocol):
    """Compares rows with the earlier ones of this run that have the same key."""

    def sift(self, page: Page, partition: Partition, new: Sequence[int]) -> Page:
        """Of the rows at the indexes `new`, those to take in. It notes on the partition if its pages have shifted."""

    def forget(self) -> None: ...


class Level(Struct):
    source: Source
    children: Callable[[Page, Partition], list[Partition]] | None = None
    """Turns its rows into partitions of the next level. The last level has none."""


class Stream(Struct):
    name: str
    levels: list[Level]
    cursor: Cursor
    screen: Screen
    identity: list[str] | None = None
    """The fields by which a row that is read again is known. None for all of them."""
    takes_repeats: bool = False
    """Whether the target knows each key's last version itself, so that a row which comes twice does no harm."""
    drops_twins: bool = False
    """Whether a row with an id that one pass gives twice would otherwise be delivered twice."""
    sieve: Sieve | None = None
    carried: Seen = []
    """Rows that an earlier run handed on, and that must not be taken in a second time."""


class Partitions(Protocol):
    """Intake's side of the store. Changes are gathered, and `commit` makes them durable together."""

    def waiting(self, leaves: bool, limit: int) -> list[Partition]: ...

    def add(self, partitions: list[Partition], leaves: bool) -> None:
        """Adds those that it does not have."""

    def append(self, partition: Partition, blocks: list[Block], held: bool) -> None: ...

    def saw(self, partition: Partition, mark: Any, digests: bytes, fields: list[str] | None) -> None: ...

    def seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> Seen: ...

    def seen_by(self, partition: Partition) -> Seen:
        """The rows of its own earlier pages."""

    def forget_seen(self, partition: Partition, overlaps: Callable[[Any], bool]) -> None:
        """Forgets what earlier partitions saw of this one's rows."""

    def advance(self, partition: Partition) -> None:
        """Saves how far it has come, and releases its held rows."""

    def close(self, partition: Partition, remembers: Callable[[Any], bool] | None) -> None: ...

    def fail(self, partition: Partition, error: str | None) -> None:
        """Discards its held rows. With no error it waits to be read again, from its start."""

    def position(self, scope: str) -> Position: ...

    def set_position(self, scope: str, position: Position) -> None: ...

    def commit(self) -> None: ...

    async def commit_aside(self) -> None:
        """Commits, and lets other tasks go on while the disk works."""
