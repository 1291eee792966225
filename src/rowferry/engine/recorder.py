"""Intent first: gathers results and the next intents into as few synced commits as it can.

At any moment the journal shows as open only the units in the window's slots, those that finished since the
last commit, and those intended ahead. A crash can leave no others unknown.
"""

import asyncio
from collections import deque
from itertools import islice, takewhile

from rowferry.core.errors import Halt, StaleOwner
from rowferry.core.protocols import Clock, Lane, Meter, Released, Stop
from rowferry.core.rows import FRESH, Entry, Mark, Result, Unit

AHEAD_SECONDS = 0.010
COMMIT_SECONDS = 0.008
AHEAD_SHARE = 20
"""A run intends ahead no more than one in this many of the units it has done, so a small run hardly does."""


class Recorder:
    def __init__(self, lane: Lane, stop: Stop, clock: Clock, meter: Meter) -> None:
        self.upcoming: deque[Unit] = deque()
        self.stale: StaleOwner | None = None
        self._lane, self._stop, self._clock, self._meter = lane, stop, clock, meter
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._results: list[Result] = []
        self._marks: list[Mark] = []
        self._asking: list[tuple[Unit, asyncio.Future[None]]] = []
        self._units_finished = 0
        self._timer: asyncio.TimerHandle | None = None
        self._measured = (clock.monotonic(), meter.requests, meter.seconds)

    async def intend(self, unit: Unit) -> None:
        if self._stop.halt_reason or (self._stop.requested and not unit.active):
            raise Released
        if not self._asking:
            self._loop.call_soon(self.commit)  # every slot that is freed in this turn of the loop shares it
        committed = self._loop.create_future()
        self._asking.append((unit, committed))
        await committed
        if not unit.intent:
            raise Released

    def note(self, unit: Unit) -> None:
        unit.intent = False
        self._marks.append(Mark([row.seq for row in unit.rows], unit.progress, False))
        self._commit_later()

    def finish(self, results: list[Result]) -> None:
        self._results += results
        self._units_finished += 1
        if self._timer is None:
            self._commit_later()

    def commit(self) -> bool:
        """Whether everything so far is durable. If not, the run is halted."""
        ahead = self._plan_ahead()
        asking = [(unit, committed) for unit, committed in self._asking if not committed.cancelled()]
        self._asking = []
        if self._timer:
            self._timer.cancel()
            self._timer = None
        try:
            self._write([*(unit for unit, _ in asking), *(unit for unit in ahead if not unit.intent)])
        except (Halt, StaleOwner) as error:
            self.stale = error if isinstance(error, StaleOwner) else self.stale
            self._stop.halt(str(error))
            return False
        finally:
            for _, committed in asking:
                committed.set_result(None)
        if ahead:
            self._commit_later()  # to release them if the server stalls
        return True

    def close(self) -> bool:
        """Releases the intents that were not used, and commits."""
        self._closed = True
        return self.commit()

    def _write(self, opening: list[Unit]) -> None:
        if not (opening or self._results or self._marks):
            return
        intents = [[row.seq for row in unit.rows] for unit in opening if unit.progress is FRESH]
        marks = [
            Mark([row.seq for row in unit.rows], unit.progress, True) for unit in opening if unit.progress is not FRESH
        ]
        self._lane.commit(Entry(self._clock.wall(), self._marks + marks, intents, self._results))
        self._results, self._marks = [], []
        for unit in opening:
            unit.intent = True

    def _commit_later(self) -> None:
        self._timer = self._timer or self._loop.call_later(COMMIT_SECONDS, self.commit)

    def _plan_ahead(self) -> list[Unit]:
        """The waiting units to hold intents for. Any beyond them lose theirs."""
        upcoming = takewhile(lambda unit: unit.after is None, self.upcoming)
        ahead = list(islice(upcoming, self._units_ahead()))
        for unit in takewhile(lambda unit: unit.intent, islice(self.upcoming, len(ahead), None)):
            self.note(unit)
        return ahead

    def _units_ahead(self) -> int:
        meter, now = self._meter, self._clock.monotonic()
        since, requests_before, seconds_before = self._measured
        self._measured = (now, meter.requests, meter.seconds)
        requests, finished, self._units_finished = meter.requests - requests_before, self._units_finished, 0
        if self._closed or self._stop.requested or meter.seconds - seconds_before >= requests * AHEAD_SECONDS:
            return 0
        units_per_second = min(requests, finished) / max(now - since, AHEAD_SECONDS / 2)
        return min(int(units_per_second * AHEAD_SECONDS), meter.requests // AHEAD_SHARE)
