"""Rates and pauses that hold across workers, kept in PostgreSQL and timed by its clock alone."""

import hashlib
from collections import deque
from collections.abc import Callable

from rowferry.core.rate import SLOW_RATE, Pace
from rowferry.http.limiter import Limiter
from rowferry.state.database import Database

LEASE_SECONDS = 0.025
VOID_SECONDS = 0.025
"""A permit that is this late is dropped, or the late ones would bunch up with the next worker's."""

_NOW = "extract(epoch FROM clock_timestamp())::float8"
_LEASE = f"""INSERT INTO paces VALUES (?, {_NOW} + ?) ON CONFLICT (name) DO UPDATE
             SET next = greatest(paces.next, {_NOW}) + ? RETURNING next - {_NOW}"""
_PAUSE = f"""INSERT INTO paces VALUES (?, {_NOW} + ?) ON CONFLICT (name) DO UPDATE
             SET next = greatest(paces.next, excluded.next) RETURNING 1"""


class LeasedPace(Pace):
    def __init__(self, db: Database, name: str, rate: float, monotonic: Callable[[], float]) -> None:
        self._db, self._name, self.rate, self._monotonic = db, name, rate, monotonic
        self._interval = (1.05 if rate < SLOW_RATE else 1.01) / rate  # room for a permit that is used late
        self._permits: deque[float] = deque()

    @property
    def due(self) -> float:  # type: ignore[override]
        while self._permits and self._permits[0] < self._monotonic() - VOID_SECONDS:
            self._permits.popleft()
        if not self._permits:
            count = max(1, int(self.rate * LEASE_SECONDS))
            span = count * self._interval
            ends_in = self._db.read(_LEASE, (self._name, span, span))[0][0]
            first = self._monotonic() + ends_in - span
            self._permits.extend(first + index * self._interval for index in range(count))
        return self._permits[0]

    def take(self, now: float) -> None:
        if self._permits:
            self._permits.popleft()


def share_pauses(db: Database, limiter: Limiter) -> None:
    """Tells the other lanes of this one's throttle pauses, and takes on theirs."""
    theirs = dict(db.read(f"SELECT name, next - {_NOW} FROM paces WHERE next > {_NOW}"))
    for origin, seconds in limiter.pauses().items():
        name = f"pause {hashlib.sha256(origin.encode()).hexdigest()}"  # an origin may come from `env`
        shared = theirs.get(name, 0.0)
        if seconds > shared + LEASE_SECONDS:
            db.read(_PAUSE, (name, seconds))
        elif shared > seconds + LEASE_SECONDS:
            limiter.pause(origin, shared)
