"""What a server's headers say about when to come back. Junk is read as silence."""

import re
from collections.abc import Iterable
from datetime import UTC

from rowferry.core.times import parse_time
from rowferry.core.wire import Headers

# Each header that can say how much of a quota is left, and those that may say when it is renewed.
_RESETS = {
    "x-ratelimit-remaining": ("x-ratelimit-reset-after", "x-ratelimit-reset"),
    "x-rate-limit-remaining": ("x-rate-limit-reset", "ratelimit-reset"),
    "ratelimit-remaining": ("ratelimit-reset",),
    "x-ratelimit-remaining-requests": ("x-ratelimit-reset-requests",),
    "x-ratelimit-remaining-tokens": ("x-ratelimit-reset-tokens",),
    "anthropic-ratelimit-requests-remaining": ("anthropic-ratelimit-requests-reset",),
    "anthropic-ratelimit-tokens-remaining": ("anthropic-ratelimit-tokens-reset",),
    "anthropic-ratelimit-input-tokens-remaining": ("anthropic-ratelimit-input-tokens-reset",),
    "anthropic-ratelimit-output-tokens-remaining": ("anthropic-ratelimit-output-tokens-reset",),
}
# These say both, as parameters.
_POLICY_HEADERS = ("ratelimit", "zendesk-ratelimit-tickets-index")
QUOTA_HEADERS = (*_RESETS, *_POLICY_HEADERS)

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|s|m|h|d)")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")
_PARAMETER = re.compile(r"\b(r|t|remaining|reset)s?\s*=\s*([0-9.]+)")
_EPOCH_SECONDS = 1e9  # no wait is this long, so a greater number is a moment
_EPOCH_MILLISECONDS = 1e12


def retry_after(headers: Headers, wall_now: float) -> float | None:
    """The seconds that Retry-After asks for."""
    return _seconds_until(headers.get("retry-after"), headers, wall_now)


def quota_headers(headers: Headers) -> list[str]:
    """The names of the headers in which this server reports its quotas."""
    return [name for name in QUOTA_HEADERS if headers.get(name) is not None]


def is_quota_spent(headers: Headers, wall_now: float) -> bool:
    """Whether the reply shows a quota with nothing left, even one that is about to be renewed."""
    return quota_wait(headers, QUOTA_HEADERS, wall_now) is not None


def quota_wait(headers: Headers, names: Iterable[str], wall_now: float) -> float | None:
    """The seconds until the used-up quotas in these headers are all renewed, or 0 if the reply does not say.

    None if no quota is used up.
    """
    resets: list[str | None] = []
    for name in names:
        text = headers.get(name)
        if text is None:
            continue
        if name in _POLICY_HEADERS:
            resets += _spent_policies(text)
        elif _spent(text):
            resets.append(next(filter(None, map(headers.get, _RESETS[name])), None))
    if not resets:
        return None
    return max(_seconds_until(reset, headers, wall_now) or 0.0 for reset in resets)


def _spent_policies(text: str) -> list[str | None]:
    """The resets of the used-up quotas in `limit=9, remaining=0, reset=5` or `"day";r=7;t=60, "hour";r=0;t=5`."""
    policies = [dict(_PARAMETER.findall(item)) for item in (text.split(",") if ";" in text else [text])]
    return [each.get("t", each.get("reset")) for each in policies if _spent(each.get("r", each.get("remaining")))]


def _spent(remaining: str | None) -> bool:
    left = _number(remaining)
    return left is not None and 0 <= left < 1  # some servers send -1 for "no limit"


def _seconds_until(text: str | None, headers: Headers, wall_now: float) -> float | None:
    """`text` is a count of seconds, a duration such as `6m0s`, an epoch or a date."""
    if text and _DURATION.fullmatch(text.strip()):
        return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))
    number = _number(text)
    if number is None:
        return _until(_date(text), headers, wall_now)
    if number < _EPOCH_SECONDS:
        return number if number >= 0 else None
    return _until(number / 1000 if number >= _EPOCH_MILLISECONDS else number, headers, wall_now)


def _until(moment: float | None, headers: Headers, wall_now: float) -> float | None:
    if moment is None:
        return None
    # Date has whole seconds only, so our own clock is the better one unless they plainly disagree.
    server_now = _date(headers.get("date"))
    if server_now is not None and abs(server_now - wall_now) > 2:
        wall_now = server_now
    return max(0.0, moment - wall_now)


def _number(text: str | None) -> float | None:
    return float(text) if text and _NUMBER.fullmatch(text.strip()) else None


def _date(text: str | None) -> float | None:
    if not text:
        return None
    if text[4:5] == "-":
        iso_moment = parse_time(text.strip())
        return iso_moment.timestamp() if iso_moment else None
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        moment = parsedate_to_datetime(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
