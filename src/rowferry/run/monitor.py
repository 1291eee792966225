"""Keeps results.jsonl, checkpoint.json, the timeline and the display in step with the journal."""

import asyncio
from collections import deque
from collections.abc import Callable
from math import ceil

import msgspec

from rowferry.core.errors import Halt
from rowferry.core.protocols import Clock, Meter, Stop
from rowferry.core.times import from_epoch
from rowferry.run.faults import reason_to_halt
from rowferry.run.summary import Snapshot, Summary, summarize
from rowferry.state.ledger import Ledger
from rowferry.state.reading import Reading
from rowferry.state.report import RunDirectory
from rowferry.state.runs import Run
from rowferry.state.store import Store

FOLLOW_SECONDS = 0.1
SAVE_SECONDS = 1.0
RATE_SAMPLES = 50


class Sample(msgspec.Struct):
    """A line of timeline.jsonl: what happened in the `seconds` up to `at`."""

    at: float
    seconds: float
    rows: int
    requests: int
    throttled: int
    latency_seconds: float | None


class Monitor:
    def __init__(
        self, run: Run, directory: RunDirectory, store: Store, ledger: Ledger, clock: Clock, meter: Meter
    ) -> None:
        self._run, self._directory, self._store, self._ledger = run, directory, store, ledger
        self._clock, self._meter = clock, meter
        self.limiting: Callable[[], str | None] = lambda: None
        self._began = clock.monotonic()
        self._last = (self._began, self._rows_moved(self.summary()), 0, 0, 0.0)
        self._recent: deque[tuple[float, int]] = deque(maxlen=RATE_SAMPLES)

    def summary(self) -> Summary:
        self._ledger.catch_up()
        return summarize(self._run, self._store, self._ledger.tally, self._directory)

    async def follow(self, stop: Stop, show: Callable[[Snapshot], None] | None) -> None:
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            try:
                summary = self.summary()
                if self._clock.monotonic() - self._last[0] >= SAVE_SECONDS:
                    self.save(summary)
                if show:
                    show(self._snapshot(summary))
            except (OSError, Halt) as error:
                stop.halt(reason_to_halt(error))

    def save(self, summary: Summary) -> None:
        self._ledger.save()
        now, meter, rows = self._clock.monotonic(), self._meter, self._rows_moved(summary)
        before, self._last = self._last, (now, rows, meter.requests, meter.throttled, meter.seconds)
        seconds, moved, requests, throttled, busy = (new - old for new, old in zip(self._last, before, strict=True))
        sample = Sample(
            self._clock.wall(),
            seconds,
            int(moved),
            int(requests),
            int(throttled),
            busy / requests if requests else None,
        )
        with self._directory.timeline.open("ab") as file:
            file.write(msgspec.json.encode(sample) + b"\n")
        counts = {
            name: getattr(summary, name)
            for name in (
                "unprocessed",
                "succeeded",
                "failed",
                "unknown",
                "skipped",
                "dropped",
                "replaced",
                "attempts",
                "retried",
            )
        }
        updated_at = from_epoch(sample.at).isoformat(timespec="seconds")
        self._directory.write(
            self._directory.checkpoint, {"updated_at": updated_at, "processed": summary.total, **counts}
        )

    def _rows_moved(self, summary: Summary) -> int:
        return summary.total if self._run.risks else summary.input_total

    def _snapshot(self, summary: Summary) -> Snapshot:
        now = self._clock.monotonic()
        self._recent.append((now, self._rows_moved(summary)))
        (since, before), (_, rows) = self._recent[0], self._recent[-1]
        limiting = self.limiting()
        if not limiting and (waits := self._meter.waits):
            limiting = f"{len(waits)} waiting to retry or poll, the next in {max(ceil(min(waits.values()) - now), 0)} s"
        return Snapshot(
            summary=summary,
            seconds=now - self._began,
            reading=Reading(self._store.db, self._run).has_waiting(),
            rows_per_second=(rows - before) / (now - since) if now > since else 0,
            limiting=limiting,
        )
