"""What a reply, or the lack of one, means: the table of what is retried, what is unknown and what halts."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from msgspec import Struct

from rowferry.core import wire
from rowferry.core.rows import FAILED, SKIPPED, UNKNOWN, Verdict
from rowferry.core.values import Missing, to_text

# The risk of sending a request twice.
IDEMPOTENT: Final = "idempotent"
KEYED: Final = "keyed"
UNSAFE: Final = "unsafe"

BREAKER_COUNT = 20
BREAKER_WINDOW = 1000
CREDENTIALS_REFUSED = "the server refuses the credentials (401)"
"""A run that halts with this is expected back with new credentials for the same account."""

# What to do next. The first seven are also what a rule can say.
SUCCEED: Final = "succeed"
FAIL: Final = "fail"
SKIP: Final = "skip"
RETRY: Final = "retry"
THROTTLE: Final = "throttle"
SPLIT: Final = "split"
STOP: Final = "stop"
DOUBT: Final = "doubt"
"""It may have been applied: retry if that is safe, else it is unknown."""
MAYBE_APPLIED: Final = "maybe_applied"
"""It may have been applied, and another attempt would not help."""
UNJUDGED: Final = "unjudged"
"""It claims success and looks like an error, and no rule says which it is."""
REFRESH: Final = "refresh"

_WITHOUT_REPLY = {
    wire.UNREACHABLE: RETRY,
    wire.REFUSED_STREAM: RETRY,
    wire.BAD_CERTIFICATE: STOP,
    wire.UNSENDABLE: FAIL,
    wire.TIMED_OUT: DOUBT,
    wire.BROKEN: DOUBT,
    wire.TOO_LARGE: MAYBE_APPLIED,
}
# Servers answer 408 for a slow handler too, which then goes on.
_BY_STATUS = {302: MAYBE_APPLIED, 303: MAYBE_APPLIED, 401: REFRESH, 408: DOUBT, 413: SPLIT, 425: RETRY, 429: THROTTLE}


class Rule(Struct):
    matches: Callable[[dict[str, Any]], Any]
    then: str
    names_status: bool
    wait: Callable[[dict[str, Any]], Any] | None
    message: Callable[[dict[str, Any]], Any] | None
    lacks: Callable[[dict[str, Any]], str | None] = lambda names: None
    """The field that it names, if it refuses a reply only because that has none of what it names."""

    def outcome(self, names: dict[str, Any]) -> tuple[str, float | None]:
        """Its message, and its wait in seconds."""
        message = self.message and self.message(names)
        wait = self.wait and self.wait(names)
        try:
            seconds = None if wait is None or isinstance(wait, Missing) else max(0.0, float(wait))
        except (TypeError, ValueError, OverflowError):
            seconds = None
        return "" if isinstance(message, Missing) else to_text(message), seconds


def first_match(rules: Sequence[Rule], status: int, names: dict[str, Any]) -> Rule | None:
    # These replies often come from a gateway, with a body that a rule about the API's own would misread.
    about_transport = status >= 500 or status in (401, 408, 425, 429)
    for rule in rules:
        if (rule.names_status or not about_transport) and rule.matches(names):
            return rule
    return None


def without_reply(kind: str) -> str:
    return _WITHOUT_REPLY[kind]


def classify(status: int) -> str:
    return {3: "http_redirect", 4: "http_client_error", 5: "http_server_error"}.get(status // 100, "http_error")


class Policy(Struct, frozen=True):
    max_attempts: int
    statuses: frozenset[int]
    initial_backoff_seconds: float
    max_backoff_seconds: float
    jitter_ratio: float
    respect_retry_after: bool

    def for_status(self, status: int, has_retry_after: bool) -> str:
        if status != 429 and (status in self.statuses or (status == 503 and has_retry_after)):
            return RETRY
        if 200 <= status < 300:
            return SUCCEED
        return _BY_STATUS.get(status) or (DOUBT if status >= 500 else FAIL)

    def backoff(self, failures: int, chance: float, at_least: float = 0) -> float:
        """Seconds to wait after that many failed attempts. `chance` is uniform in [0, 1)."""
        doubled = self.initial_backoff_seconds * 2.0 ** min(failures - 1, 60)
        jittered = min(doubled, self.max_backoff_seconds) * (1 + self.jitter_ratio * (2 * chance - 1))
        return max(min(jittered, self.max_backoff_seconds), at_least)


class Breaker:
    """Notices a run that is spoiling its rows, before it has spoilt them all."""

    def __init__(self, has_succeeded: bool) -> None:
        self.has_succeeded = has_succeeded
        self._requests = 0
        self._first_kinds: set[tuple[str, str, int | None]] = set()
        self._forbidden_at: deque[int] = deque(maxlen=BREAKER_COUNT)
        self._unknown_at: deque[int] = deque(maxlen=BREAKER_COUNT)

    def succeeded(self) -> None:
        self.has_succeeded = True
        self._requests += 1

    def reason_to_halt(self, verdict: Verdict) -> str | None:
        if verdict.outcome == SKIPPED and verdict.status is None:
            return None  # no request was made, so it says nothing of the server
        self._requests += 1
        last = f"The last: {verdict.error}"
        if verdict.outcome == UNKNOWN and self._fills(self._unknown_at, within=BREAKER_WINDOW):
            return f"{BREAKER_COUNT} of the last {BREAKER_WINDOW:,} requests left their rows unknown. {last}"
        if self._fails_like_the_first(verdict):
            return f"the first {BREAKER_COUNT} requests all failed alike. {last}"
        if verdict.outcome == FAILED and verdict.status == 403 and self._fills(self._forbidden_at, BREAKER_COUNT):
            return f"{BREAKER_COUNT} requests in a row were forbidden (403). {last}"
        return None

    def _fills(self, places: deque[int], within: int) -> bool:
        """Notes this request. Whether too many of its kind are now among that many."""
        places.append(self._requests)
        return len(places) == BREAKER_COUNT and self._requests - places[0] < within

    def _fails_like_the_first(self, verdict: Verdict) -> bool:
        if self.has_succeeded or len(self._first_kinds) > 1:
            return False
        self._first_kinds.add((verdict.outcome, verdict.classification, verdict.status))
        return len(self._first_kinds) == 1 and verdict.outcome != SKIPPED and self._requests >= BREAKER_COUNT
