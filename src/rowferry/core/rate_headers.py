"""What a server's headers say about when to come back. Junk is read as silence."""

import re
from datetime import UTC

from rowferry.core.wire import Headers

# Each header that can say how much of a quota is left, and those that may say when it is renewed.
_RESETS = {
    "x-ratelimit-remaining": ("x-ratelimit-reset-after", "x-ratelimit-reset"),
    "x-rate-limit-remaining": ("x-rate-limit-reset",),
    "ratelimit-remaining": ("ratelimit-reset",),
    "ratelimit": (),
}
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?")
_PARAMETER = re.compile(r"\b(r|t|remaining|reset)\s*=\s*([0-9.]+)")
_EPOCH_SECONDS = 1e9  # no wait is this long, so a greater number is a moment
_EPOCH_MILLISECONDS = 1e12


def retry_after(headers: Headers, wall_now: float) -> float | None:
    """The seconds that Retry-After asks for, given as a number or a date."""
    text = headers.get("retry-after")
    seconds = _number(text)
    if seconds is not None:
        return seconds if seconds >= 0 else None
    return _until(_date(text), headers, wall_now)


def is_quota_spent(headers: Headers, wall_now: float) -> bool:
    name = quota_header(headers)
    return name is not None and quota_wait(headers, name, wall_now) is not None


def quota_header(headers: Headers) -> str | None:
    """The name of the header in which this server reports its quota."""
    for name in _RESETS:
        if headers.get(name) is not None:
            return name
    return None


def quota_wait(headers: Headers, name: str, wall_now: float) -> float | None:
    """The seconds until the quota in header `name` is renewed, if it is used up."""
    text = headers.get(name)
    if text is None:
        return None
    if name == "ratelimit":
        resets = _spent_policies(text)
    elif _spent(text):
        resets = [next(filter(None, map(headers.get, _RESETS[name])), None)]
    else:
        return None
    waits = (_reset(reset, headers, wall_now) for reset in resets)
    return max((wait for wait in waits if wait is not None), default=None)


def _spent_policies(text: str) -> list[str | None]:
    """The resets of the used-up quotas in `limit=9, remaining=0, reset=5` or `"day";r=7;t=60, "hour";r=0;t=5`."""
    policies = [dict(_PARAMETER.findall(item)) for item in (text.split(",") if ";" in text else [text])]
    return [each.get("t", each.get("reset")) for each in policies if _spent(each.get("r", each.get("remaining")))]


def _spent(remaining: str | None) -> bool:
    left = _number(remaining)
    return left is not None and 0 <= left < 1  # some servers send -1 for "no limit"


def _reset(text: str | None, headers: Headers, wall_now: float) -> float | None:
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
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        moment = parsedate_to_datetime(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return None
