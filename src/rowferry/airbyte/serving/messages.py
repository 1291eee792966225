"""What we say as a connector: messages, and states that never pass a record that is still to come."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgspec

from rowferry.core.cursor import Position, rank
from rowferry.core.errors import JobError, ReadError
from rowferry.core.rows import Block
from rowferry.core.values import from_json, to_json
from rowferry.job.job import Job
from rowferry.run.memories import slot_of
from rowferry.run.remembered import shown_position
from rowferry.run.session import Session
from rowferry.run.summary import Summary
from rowferry.state import reading
from rowferry.state.home import Home, Memory, new_store
from rowferry.state.store import Store

STATE_SECONDS = 1.0
NO_STATE = {"__ab_no_cursor_state_message": True}
"""What Airbyte's own connectors give for a stream that has no position."""


def _now() -> int:
    return int(time.time() * 1000)


class Emitter:
    """Writes the protocol's messages."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.write = write

    def message(self, kind: str, **body: Any) -> None:
        self.write(to_json({"type": kind, **body}) + b"\n")

    def log(self, text: str) -> None:
        self.message("LOG", log={"level": "INFO", "message": text})

    def error(self, error: Exception, stream: str | None = None) -> None:
        kind = "config_error" if isinstance(error, JobError) else "system_error"
        about = {"stream_descriptor": {"name": stream}} if stream else {}
        self._trace("ERROR", error={"message": str(error), "failure_type": kind, **about})

    def status(self, stream: str, status: str) -> None:
        self._trace("STREAM_STATUS", stream_status={"stream_descriptor": {"name": stream}, "status": status})

    def state(self, stream: str, state: Any, records: int) -> None:
        inner = {"stream_descriptor": {"name": stream}, "stream_state": state}
        self.message("STATE", state={"type": "STREAM", "stream": inner, "sourceStats": {"recordCount": float(records)}})

    def records(self, stream: str, blocks: list[Block]) -> None:
        """The rows are JSON lines already, so each line break becomes the end of one message and the next's start."""
        start = b'{"type":"RECORD","record":{"stream":%b,"emitted_at":%d,"data":' % (to_json(stream), _now())
        for block in blocks:
            self.write(b"".join((start, block.lines[:-1].replace(b"\n", b"}}\n" + start), b"}}\n")))

    def _trace(self, kind: str, **body: Any) -> None:
        self.message("TRACE", trace={"type": kind, "emitted_at": _now(), **body})


class StreamEmitter:
    """One stream's records and states. A position is stored with its rows, so it waits until they are written."""

    def __init__(self, job: Job, emit: Emitter, state: Any, closing: ExitStack) -> None:
        self._job, self._emit, self._state, self._closing = job, emit, state, closing
        self._name = job.streams[0].name
        self._store: Store | None = None
        self._waiting: tuple[int, Any] | None = None
        self._written, self._has_gap, self._is_writing = 0, False, False
        self._running, self._count, self._look_at = False, 0, 0.0

    def open(self, session: Session) -> None:
        """With a connection of its own, as the last state is given after the run has closed."""
        self._store, self._run = Store(session.space.home.open(session.space.memory)), session.run
        self._closing.callback(self._store.close)

    async def load(self, blocks: list[Block]) -> None:
        if blocks and not self._running:
            self._running = True
            self._emit.status(self._name, "RUNNING")
        self._is_writing = True
        await asyncio.to_thread(self._emit.records, self._name, blocks)
        self._is_writing = False
        for block in blocks:
            self._has_gap |= block.start != self._written + 1  # invalid rows, which no state may pass
            self._written, self._count = self._written + block.size, self._count + block.size
        self.look()

    def look(self) -> None:
        """Gives a state on the way, spending at most a twentieth of the time on looking for one."""
        if not self._waiting and (began := time.monotonic()) >= self._look_at:
            if (found := self._positions())[1] != self._state:
                self._waiting = found
            self._look_at = began + max(STATE_SECONDS * bool(self._waiting), 20 * (time.monotonic() - began))
        if self._waiting and self._waiting[0] <= self._written and not (self._has_gap or self._is_writing):
            self._state, self._waiting = self._waiting[1], None
            self.checkpoint()

    def end(self, summary: Summary) -> None:
        if not (summary.unprocessed or summary.failed):
            self._state = self._positions()[1]

    def checkpoint(self) -> None:
        self._emit.state(self._name, self._state, self._count)
        self._count = 0

    def _positions(self) -> tuple[int, Any]:
        """How many rows have been spooled, and the state that they lead to."""
        assert self._store is not None
        if not self._job.streams[0].cursor.incremental:
            return 0, NO_STATE
        shown = {}
        for scope, text in reading.read_positions(self._store.db).items():
            stored = from_json(text)
            if (position := shown_position(stored)) is not None:
                shown[scope] = position
        totals = reading.Reading(self._store.db, self._run).totals()
        return totals.records - totals.filtered, {"positions": shown}


def seed(job: Job, home: Home, state: Any) -> Any:
    """Makes `home` remember the positions of a state that we once gave."""
    incremental = job.streams[0].leaf.spec.incremental
    assert incremental is not None
    try:
        shown = msgspec.convert(state["positions"] if state and state != NO_STATE else {}, dict[str, Any])
        positions = {
            scope: Position(value) if incremental.window is None else Position(finished=_spans(value))
            for scope, value in shown.items()
        }
    except (msgspec.ValidationError, ReadError, LookupError, TypeError, AttributeError):
        raise JobError(f"The state is not one that {job.name} gives. Clear the stream's state.") from None
    stored = [(scope, to_json(position).decode()) for scope, position in positions.items()]
    home.create(Memory(job.memory_name, slot_of(job)), [*new_store(), ("INSERT INTO positions VALUES (?, ?)", stored)])
    return {"positions": shown}


def _spans(shown: Any) -> list[tuple[int, int]]:
    spans = msgspec.convert(shown, list[tuple[str, str]])
    return [(int(rank(start).timestamp()), int(rank(end).timestamp())) for start, end in spans]
