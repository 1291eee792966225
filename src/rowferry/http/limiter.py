"""Where requests wait for their turn: under the run's rate, their own, and their origin's throttle.

A start is charged to all three at the moment it is granted, never booked ahead, so a pause or a change of pace
applies to rows already waiting. One timer serves every queue.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import count
from math import ceil, inf

from rowferry.core.rate import LONGEST_WAIT_SECONDS, Pace, Throttle
from rowferry.core.rate_headers import QUOTA_HEADERS, quota_headers, quota_wait, retry_after
from rowferry.core.wire import Headers

_TICK_SECONDS = 0.001  # uvloop rounds a shorter delay to none, and would spin
_LOOKS_PER_SECOND = 200  # replies searched for quota headers while the server has shown none
_WAITING = "throttled by the server: waiting"
_SHOWN_SECONDS = 1.0  # how long a wait stays on the progress display


def local_pace(name: str, rate: float) -> Pace:
    return Pace(rate)


class Limiter:
    """All the rates and throttles of one run."""

    def __init__(
        self,
        per_second: float | None,
        *,
        monotonic: Callable[[], float],
        wall: Callable[[], float],
        respect_retry_after: bool = True,
        make_pace: Callable[[str, float], Pace] = local_pace,
    ) -> None:
        self._make_pace = make_pace
        self._monotonic = monotonic
        self._wall = wall
        self._respect_retry_after = respect_retry_after
        self._run_paces = [make_pace("run", per_second)] if per_second else []
        self._named_paces: dict[str, Pace] = {}
        self._throttles: dict[str, Throttle] = {}
        self._gates: dict[tuple[str, str], Gate] = {}
        self._queued: list[Gate] = []
        self._tickets = count()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._own_pause_ends = -inf
        self._last_wait: tuple[float, Gate] | None = None

    def gate(self, origin: str, name: str, per_second: float | None) -> "Gate":
        """The gate for the job's request `name`, which may state its own rate, to one origin."""
        if (origin, name) not in self._gates:
            own = [self._named_paces.setdefault(name, self._make_pace(name, per_second))] if per_second else []
            throttle = self._throttles.setdefault(origin, Throttle(origin))
            self._gates[origin, name] = Gate(self, throttle, self._run_paces + own)
        return self._gates[origin, name]

    def pause_left(self) -> float:
        """The seconds left of the longest throttle pause."""
        return max(self.pauses().values(), default=0.0)

    def pauses(self) -> dict[str, float]:
        """For each origin, the seconds left of its pause."""
        now = self._monotonic()
        return {origin: max(0.0, throttle.paused_until - now) for origin, throttle in self._throttles.items()}

    def pause(self, origin: str, seconds: float) -> None:
        """Takes on a pause that someone else was asked for."""
        self._throttles[origin].quota_spent(self._monotonic(), seconds)
        self._refresh(self._throttles[origin])

    def slow_down(self, seconds: float) -> None:
        """A pause of our own, for every origin."""
        self._own_pause_ends = self._monotonic() + seconds
        for origin in self._throttles:
            self.pause(origin, seconds)

    def _is_own_pause(self) -> bool:
        return self._monotonic() < self._own_pause_ends

    def wait_left(self) -> float:
        """The seconds until the slowest queue moves, for a pause or for a rate."""
        now = self._monotonic()
        return max([self.pause_left(), *(gate._due() - now for gate in self._queued)])

    def limiting(self) -> str | None:
        """What holds requests back, as a phrase for the progress display."""
        if pause := self.pause_left():
            said = next((f" ({gate.reason[:60]})" for gate in self._gates.values() if gate.reason), "")
            return "pausing after an unknown row" if self._is_own_pause() else f"{_WAITING} {ceil(pause)} s{said}"
        if self._queued:
            return self._queued[0]._reason()
        if self._last_wait and self._monotonic() - self._last_wait[0] < _SHOWN_SECONDS:
            return self._last_wait[1]._reason()
        return None

    def _named_wait(self, headers: Headers, rule_wait: float | None) -> float:
        wall_now = self._wall()
        wait = retry_after(headers, wall_now) if self._respect_retry_after else None
        if wait is None:
            wait = quota_wait(headers, QUOTA_HEADERS, wall_now)
        return max(wait or 0.0, rule_wait or 0.0)

    def _refresh(self, throttle: Throttle) -> None:
        for gate in self._gates.values():
            if gate._throttle is throttle:
                gate.free = not (gate._paces or throttle.watching)

    def _grant(self) -> None:
        """Start every request that is due, the longest waiting first."""
        now = self._monotonic()
        while ready := [gate for gate in self._queued if gate._due() <= now]:
            gate = min(ready, key=lambda gate: gate._queue[0][0])
            _, turn = gate._queue.popleft()
            if not gate._queue:
                self._queued.remove(gate)
            if not turn.done():
                gate._take(now)
                turn.set_result(None)
                self._last_wait = (now, gate)
        self._wake_at(min((gate._due() for gate in self._queued), default=inf), now)

    def _wake_at(self, due: float, now: float) -> None:
        if due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = asyncio.get_running_loop().call_later(max(due - now, _TICK_SECONDS), self._wake)

    def _wake(self) -> None:
        self._timer, self._timer_due = None, inf
        self._grant()


class Gate:
    """One request of the job, to one origin. While `free` is true there is no need to call `permit`."""

    def __init__(self, limiter: Limiter, throttle: Throttle, paces: list[Pace]) -> None:
        self.free = not (paces or throttle.watching)
        self.reason = ""
        """What the server said when it first throttled this request."""
        self._limiter = limiter
        self._throttle = throttle
        self._search = throttle.search
        self._paces = paces
        self._queue: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._refused_task: object = None
        self._quota_headers: list[str] = []
        self._looks_left = 0
        self._looks_renew_at = -inf

    async def permit(self) -> None:
        """Wait until a request may start. Safe to cancel."""
        limiter = self._limiter
        now = limiter._monotonic()
        if not limiter._queued and self._due() <= now:
            self._take(now)
            return
        await self._join(first=self._refused_task is asyncio.current_task())
        while limiter._monotonic() < self._throttle.paused_until:  # a pause began as this row was being woken
            await self._join(first=True)

    def throttled(self, sent_at: float, headers: Headers, wait: float | None) -> None:
        """Note a 429, or a rule's `throttle` with the rule's wait. Raises Halt when waiting is of no use."""
        limiter = self._limiter
        if self._throttle.refused(limiter._monotonic(), sent_at, limiter._named_wait(headers, wait)):
            # The refused row keeps its place at the head, but not twice running. Otherwise a server that refuses
            # each row once would look shut for a whole turn of the queue.
            task = _current_task()
            self._refused_task = None if task is self._refused_task else task
        limiter._refresh(self._throttle)
        limiter._grant()

    def answered(self, sent_at: float, headers: Headers) -> None:
        """Note any reply that was not throttled."""
        if self._throttle.watching:
            self._accepted(sent_at)
        else:
            self._search.accepted += 1
        if self._looks_left or sent_at >= self._looks_renew_at:
            self._read_quota(sent_at, headers)

    def _accepted(self, sent_at: float) -> None:
        limiter, throttle = self._limiter, self._throttle
        due = throttle.due()
        throttle.accepted(limiter._monotonic(), sent_at)
        if not throttle.watching:
            limiter._refresh(throttle)
        if throttle.due() < due:
            limiter._grant()

    def _read_quota(self, sent_at: float, headers: Headers) -> None:
        if not self._quota_headers:
            if sent_at >= self._looks_renew_at:
                self._looks_left, self._looks_renew_at = _LOOKS_PER_SECOND, sent_at + 1
            self._quota_headers = quota_headers(headers)
            if not self._quota_headers:
                self._looks_left -= 1
                return
        limiter = self._limiter
        wait = quota_wait(headers, self._quota_headers, limiter._wall())
        # This reply must still be recorded, so halting for a very long wait is left to the next refusal.
        if wait and wait <= LONGEST_WAIT_SECONDS:
            self._throttle.quota_spent(limiter._monotonic(), wait)
            limiter._refresh(self._throttle)

    def _join(self, *, first: bool) -> asyncio.Future[None]:
        limiter = self._limiter
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if not self._queue:
            limiter._queued.append(self)
        if first:
            self._queue.appendleft((-1, turn))
        else:
            self._queue.append((next(limiter._tickets), turn))
        limiter._grant()
        return turn

    def _due(self) -> float:
        due = self._throttle.due()
        for pace in self._paces:
            due = max(due, pace.due)
        return due

    def _take(self, now: float) -> None:
        self._throttle.take(now)
        for pace in self._paces:
            pace.take(now)

    def _reason(self) -> str | None:
        stated = min((pace.rate for pace in self._paces), default=inf)
        learned = self._search.pace
        if learned and learned.rate < stated:
            return f"the server's limit, about {_per(learned.rate)}"
        return f"rate limit, {_per(stated)}" if self._paces else None


def _current_task() -> object:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def _per(rate: float) -> str:
    amount, unit = (rate, "s") if rate >= 1 else (rate * 60, "min") if rate * 60 >= 1 else (rate * 3600, "h")
    return f"{amount:,.0f}/{unit}" if amount >= 10 else f"{amount:.2g}/{unit}"
