"""How far a connector has come: which of its rows a state covers, and which rows may come a second time."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rowferry.airbyte.connector.protocol import Described, Descriptor, Message, State
from rowferry.core.cursor import Position, TokenCursor
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page, Partition
from rowferry.core.values import Record

WHOLE = "whole"
"""The mark of a page of a stream that is not incremental. Others have [stream, greatest cursor value], or none."""


class Progress(Struct):
    states: dict[str, State] = {}
    """The last of each stream, or under "" the one that they share."""
    incremental: list[str] = []
    config: str = ""
    """These three are the position that the next run gets. The rest serves a resume."""
    finished: list[str] = []
    midway: list[str] = []
    lowest: dict[str, Any] = {}
    """Each stream's least cursor value in this run: how far back the connector reaches."""


def _is_below(value: Any, other: Any) -> bool:
    try:
        return bool(value < other)
    except TypeError:
        return False


class ConnectorCursor(TokenCursor):
    """Connectors repeat rows around a state, so those that carry a cursor value are remembered and dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._lowest: dict[str, Any] = {}

    def observe(self, partition: Partition, page: Page) -> tuple[list[int] | None, Any]:
        if page.token is not None:
            # Kept as a token, it would promise that this partition's own rows cannot come again.
            partition.highest, partition.token = page.token, None
        return None, page.position

    def close(self, partition: Partition, position: Position) -> Position:
        self._lowest = partition.highest["lowest"]
        return replace(position, value={name: partition.highest[name] for name in ("states", "incremental", "config")})

    def remembers(self, mark: Any, position: Position) -> bool:
        if not isinstance(mark, list):
            return False
        stream, top = mark
        return stream not in self._lowest or not (self._lowest[stream] is None or _is_below(top, self._lowest[stream]))

    def overlaps(self, mark: Any, partition: Partition) -> bool:
        # After a state, a row with no cursor value that equals an earlier one may well be another row.
        return mark is not None or partition.highest is None


class Sorter:
    """Turns one `read`'s messages into pages, with a token wherever every row so far is covered."""

    def __init__(self, streams: dict[str, Described], progress: Progress, first_states: dict[str, State]) -> None:
        self._streams, self._progress, self._first_states = streams, progress, first_states
        self._names = {(each.name, None): name for name, each in streams.items()} | {
            (each.name, each.namespace): name for name, each in streams.items()
        }
        self._incremental = streams.keys() & progress.incremental
        self._rows: dict[str, list[Record]] = {name: [] for name in streams}
        self._bytes = 0
        self._uncovered: set[str] = set()
        self._silent = set(progress.midway)
        self.statuses: dict[str, str] = {}
        self.rewound: list[str] = []
        self._released: list[str] = []

    def state_file(self) -> Any:
        states = self._progress.states
        if "" in states:
            return [states[""]] if states[""].shared else states[""].data
        return [state for name, state in states.items() if name in self._incremental]

    def take(self, messages: list[Message], size: int) -> Iterator[Page]:
        names, rows, uncovered = self._names, self._rows, self._uncovered
        safe: tuple[dict[str, int], Progress] | None = None
        for message in messages:
            if record := message.record:
                if name := names.get((record.stream, record.namespace)) or names.get((record.stream, None)):
                    rows[name].append(record.data)
                    uncovered.add(name)
            elif self._note(message) and not uncovered:
                safe = {name: len(some) for name, some in rows.items()}, self._snapshot()
        self._bytes += size
        if safe:
            yield from self._pages(safe[0])
            yield self._token(safe[1])
        if self._bytes >= PAGE_BYTES:
            self._bytes = 0
            yield from self._pages({})

    def finish(self) -> Iterator[Page]:
        """The connector has ended well, which covers everything."""
        yield from self._pages({})
        self._progress.finished = sorted({*self._progress.finished, *self._streams} - {*self.rewound})
        yield self._token(self._snapshot())

    def spared(self) -> set[str]:
        """After a failure: the streams that can be read without those that ended INCOMPLETE, and still need it."""
        failed = {name for name, status in self.statuses.items() if status == "INCOMPLETE"}
        if failed & self._incremental and not self._progress.states.keys() - {""}:
            failed |= self._incremental  # their state may be a shared one, which would move on without the failed
        return self._streams.keys() - failed - {*self._released} if failed else set()

    def _name(self, stream: Descriptor) -> str:
        return self._names.get((stream.name, stream.namespace)) or self._names.get((stream.name, None), "")

    def _note(self, message: Message) -> bool:
        """Whether it moved the progress."""
        if message.state:
            return self._note_state(message.state)
        status = message.trace and message.trace.stream_status
        if not status or not (name := self._name(status.stream_descriptor)):
            return False
        if self.statuses.get(name) != "INCOMPLETE":
            self.statuses[name] = status.status
        if self.statuses[name] != "COMPLETE":
            return False
        progress, is_shared = self._progress, "" in self._progress.states and name in self._incremental
        if name in progress.midway:
            progress.midway.remove(name)
        if name in self._silent and name not in self._uncovered:
            # Some connectors, such as source-faker, take any state to mean that the stream was read to its end.
            self.rewound.append(name)
            progress.states.pop(name, None)
            if name in self._first_states:
                progress.states[name] = self._first_states[name]
        elif not is_shared:  # a shared state would move on without a stream that a resume left out
            self._uncovered.discard(name)
            progress.finished.append(name)
        return True

    def _note_state(self, state: State) -> bool:
        """A stream that is not incremental is never given its state, so only its end covers its rows."""
        progress = self._progress
        if state.stream:
            name = self._name(state.stream.stream_descriptor)
            if name not in self._incremental or name in self.rewound:
                return False
            progress.states.pop("", None)
            progress.states[name] = State("STREAM", state.stream)
            if name in self._uncovered:
                self._uncovered.remove(name)
                self._silent.discard(name)
                if self._streams[name].default_cursor_field and name not in progress.midway:
                    progress.midway.append(name)
            return True
        if not self._incremental or not (state.shared or state.data):
            return False
        if shared := state.shared:
            whole = self._streams.keys() - self._incremental
            shared.stream_states = [s for s in shared.stream_states if self._name(s.stream_descriptor) not in whole]
        progress.states = {"": State("GLOBAL", shared=shared) if shared else State("LEGACY", data=state.data)}
        self._uncovered -= self._incremental
        return True

    def _snapshot(self) -> Progress:
        now = self._progress
        return replace(now, states=dict(now.states), finished=list(now.finished), midway=list(now.midway))

    def _token(self, progress: Progress) -> Page:
        self._released = progress.finished
        token = msgspec.structs.asdict(progress) | {"lowest": dict(self._progress.lowest)}
        return Page(rows=[], token=token)

    def _pages(self, counts: dict[str, int]) -> Iterator[Page]:
        for name, rows in self._rows.items():
            count = counts.get(name, len(rows))
            for start in range(0, count, PAGE_ROWS):
                some = rows[start : min(start + PAGE_ROWS, count)]
                yield Page(rows=some, stream=name, position=self._mark(name, some))
            del rows[:count]

    def _mark(self, name: str, rows: list[Record]) -> Any:
        if name not in self._incremental:
            return WHOLE
        values: list[Any] = rows
        try:
            for key in self._streams[name].default_cursor_field or ():
                values = [value[key] for value in values]
            low, top = min(values), max(values)
        except (KeyError, TypeError):
            return None
        if top is None or isinstance(top, dict | list):
            return None
        lowest = self._progress.lowest
        if lowest.get(name) is None or _is_below(low, lowest[name]):
            lowest[name] = low
        return [name, top]
