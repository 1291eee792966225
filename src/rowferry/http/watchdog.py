"""Ends the attempts that take too long, with one timer for all of them.

The HTTP library's own timers also run while a request waits in its queue for an HTTP/2 stream, and would put rows in
doubt that never left. That queue cannot be seen, but its movement can. So an attempt's clock restarts whenever an
attempt ahead of it, at the same site, hears from the server. Only so many are ahead, so every wait has an end.
An attempt that runs out of time restarts nobody's clock: a silent server costs one timeout, and not one for each row.
"""

import asyncio
import time
from math import inf
from typing import Any

from msgspec import Struct

LONGEST_TICK_SECONDS = 0.1
SHORTEST_TICK_SECONDS = 0.002


class Site(Struct, gc=False):
    """A scheme, a host and a port."""

    root: str
    may_queue: bool
    """Whether it speaks HTTP/2, or may turn out to."""
    is_http2: bool = False
    oldest_heard: float = inf
    """Of the attempts that have heard from it since the last tick, when the oldest began."""


class Attempt(Struct, eq=False, gc=False):
    """Its moments are by the watchdog's clock."""

    task: "asyncio.Task[Any]"
    site: Site
    upload_seconds: float
    began_at: float
    clock_started_at: float
    heard_at: float | None = None
    earlier_cancellations: int | None = None
    """Set when the watchdog cancels the task, to the number of times that others had."""

    def take_timeout(self) -> bool:
        """On a cancellation: withdraws the watchdog's own, and says whether that was the only one."""
        if self.earlier_cancellations is None:
            return False
        return self.task.uncancel() <= self.earlier_cancellations


class Watchdog:
    def __init__(self, read_seconds: float, deadline_seconds: float) -> None:
        self._read_seconds = read_seconds
        self._deadline_seconds = deadline_seconds
        self._tick_seconds = max(SHORTEST_TICK_SECONDS, min(read_seconds / 10, LONGEST_TICK_SECONDS))
        self._attempts: set[Attempt] = set()
        self._heard_sites: list[Site] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_set_at = 0.0
        self._now = 0.0
        self.release = self._attempts.discard

    def watch(self, site: Site, upload_seconds: float) -> Attempt:
        """The current task is cancelled if the attempt is not released in time."""
        task = asyncio.current_task()
        assert task is not None
        attempt = Attempt(task, site, upload_seconds, self._now, self._now)
        self._attempts.add(attempt)
        if self._timer is None:
            self._set_timer()
        return attempt

    def heard(self, attempt: Attempt) -> None:
        """Notes that a part of the attempt's reply has come."""
        attempt.heard_at = self._now
        site = attempt.site
        if attempt.began_at < site.oldest_heard:
            if site.oldest_heard == inf:
                self._heard_sites.append(site)
            site.oldest_heard = attempt.began_at

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        self._timer_set_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick)

    def _tick(self) -> None:
        # While our own loop stands still, replies wait for us. That time is not held against the server.
        self._now += min(time.monotonic() - self._timer_set_at, 2 * self._tick_seconds)
        for attempt in list(self._attempts):
            if self._has_moved_up(attempt):
                attempt.clock_started_at = self._now
            elif self._is_overdue(attempt):
                self.release(attempt)
                attempt.earlier_cancellations = attempt.task.cancelling()
                attempt.task.cancel()
        while self._heard_sites:
            self._heard_sites.pop().oldest_heard = inf
        self._timer = None
        if self._attempts:
            self._set_timer()

    def _has_moved_up(self, attempt: Attempt) -> bool:
        if attempt.heard_at is not None or not attempt.site.may_queue:
            return False
        # Attempts that begin together race for a connection, and may join the queue in any order.
        return attempt.site.oldest_heard <= attempt.began_at + 2 * self._tick_seconds

    def _is_overdue(self, attempt: Attempt) -> bool:
        now = self._now - 2 * self._tick_seconds  # a moment is noted as that of the tick before it
        spent = now - attempt.clock_started_at - attempt.upload_seconds
        if attempt.heard_at is None:
            return spent > self._read_seconds
        return spent > self._deadline_seconds or now - attempt.heard_at > self._read_seconds
