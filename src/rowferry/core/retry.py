"""What a reply, or the lack of one, means: the table of what is retried, what is unknown and what halts."""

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

KEY_LIFETIME_SECONDS = 24 * 3600
BREAKER_COUNT = 20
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
_BY_STATUS = {302: MAYBE_APPLIED, 303: MAYBE_APPLIED, 401: REFRESH, 408: RETRY, 413: SPLIT, 425: RETRY, 429: THROTTLE}


class Rule(Struct):
    matches: Callable[[dict[str, Any]], Any]
    then: str
    names_status: bool
    wait: Callable[[dict[str, Any]], Any] | None
    message: Callable[[dict[str, Any]], Any] | None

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
    """Notices a run that is spoiling every row, before it has spoilt them all."""

    def __init__(self, has_succeeded: bool) -> None:
        self._alike: int | None = None if has_succeeded else 0
        self._first: tuple[str, int | None] | None = None
        self._unknown = 0

    def succeeded(self) -> None:
        self._alike, self._unknown = None, 0

    def reason_to_halt(self, verdict: Verdict) -> str | None:
        if verdict.outcome == SKIPPED and verdict.status is None:
            return None  # no request was made, so it says nothing of the server
        self._unknown = self._unknown + 1 if verdict.outcome == UNKNOWN else 0
        kind = (verdict.classification, verdict.status)
        self._first = self._first or kind
        if self._alike is not None:
            self._alike = self._alike + 1 if verdict.outcome in (FAILED, UNKNOWN) and kind == self._first else None
        if self._unknown >= BREAKER_COUNT:
            return f"{BREAKER_COUNT} requests in a row left their rows unknown. The last: {verdict.error}"
        if self._alike is not None and self._alike >= BREAKER_COUNT:
            return f"the first {BREAKER_COUNT} requests all failed alike. The last: {verdict.error}"
        return None
