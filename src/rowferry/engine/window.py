"""The bounded window: `concurrency` long-lived tasks, each of which keeps its unit until it has a result."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rowferry.core.errors import Halt
from rowferry.core.protocols import Clock, Lane, Meter, Released, Sender, Stop
from rowferry.core.recovery import INTERRUPTED, cannot_repeat, in_doubt, share_of
from rowferry.core.rows import Unit
from rowferry.engine.backlog import Backlog
from rowferry.engine.checkpoint import checkpoint, final_checkpoint
from rowferry.engine.recorder import Recorder

TICK_SECONDS = 0.025
CHECKPOINT_SECONDS = 1.0
LINGER_SECONDS = 1.0
"""How long a batch that is not full waits for a source that is still being read."""
PATIENCE_SECONDS = 60.0
"""How long a stop waits for a row that is throttled, polling or told to wait."""


class Window:
    def __init__(
        self,
        lane: Lane,
        sender: Sender,
        *,
        concurrency: int,
        stop: Stop,
        clock: Clock,
        meter: Meter,
        more_coming: Callable[[], bool],
        warn: Callable[[str], None],
        limit: int | None = None,
    ) -> None:
        self._lane, self._sender, self._stop, self._clock = lane, sender, stop, clock
        self._more_coming, self._warn = more_coming, warn
        self._recorder = Recorder(lane, stop, clock, meter)
        self.backlog = Backlog(lane, sender, limit, self._recorder.finish)
        self._recorder.upcoming = self.backlog.ready
        self._slots: list[tuple[int, Unit] | None] = [None] * concurrency
        self._refilling = asyncio.Lock()
        self._unit_done: asyncio.Event | None = None
        self._lowest_released = math.inf
        self._stopping_since = math.inf

    async def run(self) -> None:
        workers = [asyncio.create_task(self._work(slot)) for slot in range(len(self._slots))]
        everyone = asyncio.gather(*workers, return_exceptions=True)
        try:
            await self._supervise(workers, everyone)
        finally:
            for worker in workers:
                worker.cancel()
            ends = await everyone
            durable = self._recorder.close()
        if self._recorder.stale:
            raise self._recorder.stale
        for end in ends:
            if isinstance(end, Exception):
                raise end
        if durable:
            await final_checkpoint(self._lane, self._ack_level(), self._warn)

    async def _supervise(self, workers: list[asyncio.Task[None]], everyone: asyncio.Future[Any]) -> None:
        due = self._clock.monotonic() + CHECKPOINT_SECONDS
        while not everyone.done():
            await asyncio.wait([everyone], timeout=TICK_SECONDS)
            now = self._clock.monotonic()
            if self._stop.requested:
                self._stopping_since = min(self._stopping_since, now)
                for worker, held in zip(workers, self._slots, strict=True):
                    if held is None or self._must_let_go(held[1], now):
                        worker.cancel()
            elif now >= due and self._recorder.commit():
                due = now + CHECKPOINT_SECONDS
                self.backlog.forget_finished()
                try:
                    checkpoint(self._lane, self._ack_level())
                except Halt as error:
                    self._stop.halt(str(error))

    def _must_let_go(self, unit: Unit, now: float) -> bool:
        if self._stop.forced or unit.in_flight:
            return self._stop.forced
        if self._stop.halt_reason or not unit.active or unit.wake_at - now > PATIENCE_SECONDS:
            return True
        backoff_ends, pause_ends = max(unit.wake_at, now), now + self._sender.pause_left()
        if not unit.patient and pause_ends <= backoff_ends:
            return False  # an ordinary retry, which a stop waits for
        return max(unit.wake_at, pause_ends) - self._stopping_since > PATIENCE_SECONDS

    def _ack_level(self) -> int:
        in_slots = [held[0] for held in self._slots if held]
        return int(min(self.backlog.lowest_seq, self._lowest_released, *in_slots))

    async def _work(self, slot: int) -> None:
        ready, slots, stop = self.backlog.ready, self._slots, self._stop
        deliver, journal = self._sender.deliver, self._recorder
        try:
            while not stop.requested and (ready or await self._refill()):
                unit = ready.popleft()
                slots[slot] = (unit.rows[0].seq, unit)
                if unit.after:
                    await self._wait_for(unit.after)
                await deliver(unit, journal)
                slots[slot] = None
                unit.done, unit.after, unit.rows = True, None, []  # the backlog may hold it for a second more
                if self._unit_done:
                    self._unit_done.set()
        except Released:
            pass
        except Halt as error:
            stop.halt(str(error))
        except Exception as error:
            stop.halt(f"an unexpected error: {error!r}")
            raise
        finally:
            if held := slots[slot]:
                self._let_go(*held)
                slots[slot] = None

    async def _wait_for(self, earlier: list[Unit]) -> None:
        while not all(unit.done for unit in earlier):
            if self._unit_done is None or self._unit_done.is_set():
                self._unit_done = asyncio.Event()
            await self._unit_done.wait()

    async def _refill(self) -> bool:
        """Waits until there is a unit to take. False when there will be none."""
        backlog = self.backlog
        async with self._refilling:
            idle_since = self._clock.monotonic()
            while not backlog.ready and not self._stop.requested:
                last_look = backlog.at_limit or not self._more_coming()
                if backlog.load_block():
                    if not backlog.ready:
                        await asyncio.sleep(0)  # a long stretch of rows that need no request must not hog the loop
                elif last_look:
                    return backlog.flush()
                elif self._clock.monotonic() - idle_since < LINGER_SECONDS or not backlog.flush():
                    await asyncio.sleep(TICK_SECONDS)
            return not self._stop.requested

    def _let_go(self, first_seq: int, unit: Unit) -> None:
        self._lowest_released = min(self._lowest_released, first_seq)
        if unit.in_flight:
            unit.progress = in_doubt(unit.progress, self._clock.wall())
        if not cannot_repeat(unit.progress, self._sender.risks):
            self._recorder.note(unit)
            return
        for index, row in enumerate(unit.rows):
            row.history = replace(row.history, verdict=INTERRUPTED, progress=share_of(unit, index))
        self._recorder.finish(self._sender.unsent(unit.rows))
