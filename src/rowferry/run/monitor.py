"""Keeps results.jsonl, checkpoint.json, the timeline and the display in step with the journal."""

import asyncio
import errno
from collections import deque
from collections.abc import Callable
from math import ceil

import msgspec

from rowferry.core.errors import Halt
from rowferry.core.protocols import Clock, Meter, Stop
from rowferry.core.times import from_epoch
from rowferry.run.summary import Snapshot, Summary, summarize
from rowferry.state.directory import RunDirectory
from rowferry.state.ledger import Ledger
from rowferry.state.run_store import RunStore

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


def reason_to_halt(error: Halt | OSError) -> str:
    if isinstance(error, Halt):
        return str(error)
    if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full: cannot write {error.filename or 'a file'}. Free some space."
    return f"cannot write {error.filename or 'the output'}: {error.strerror or error}."


class Monitor:
    def __init__(self, directory: RunDirectory, store: RunStore, ledger: Ledger, clock: Clock, meter: Meter) -> None:
        self._directory, self._store, self._ledger, self._clock, self._meter = directory, store, ledger, clock, meter
        self.limiting: Callable[[], str | None] = lambda: None
        self._began = clock.monotonic()
        self._last = (self._began, self._rows_moved(self.summary()), 0, 0, 0.0)
        self._recent: deque[tuple[float, int]] = deque(maxlen=RATE_SAMPLES)

    def summary(self) -> Summary:
        self._ledger.catch_up()
        return summarize(self._directory, self._store, self._ledger.tally)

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
            for name in ("unprocessed", "succeeded", "failed", "unknown", "skipped", "attempts", "retried")
        }
        updated_at = from_epoch(sample.at).isoformat(timespec="seconds")
        self._directory.write_json("checkpoint.json", {"updated_at": updated_at, "processed": summary.total, **counts})

    def _rows_moved(self, summary: Summary) -> int:
        return summary.total if self._directory.record.risks else summary.input_total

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
            reading=self._store.has_waiting(),
            rows_per_second=(rows - before) / (now - since) if now > since else 0,
            limiting=limiting,
        )
