"""Times as APIs spell them: read as instants, and written back in the same spelling."""

import re
from datetime import UTC, datetime, timedelta

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d(:\d\d)?(?:\.(\d+))?(Z|[+-]\d\d(?::?\d\d)?)?)?")
_HTTP_DATE = re.compile(r"\w{3}, \d\d? \w{3} \d{4} \d\d:\d\d:\d\d (GMT|UTC?|Z|[ECMP][SD]T|[+-]\d{4})( \(.*\))?\s*$")
"""With the zones of RFC 2822 only: Python takes any other, such as CET, for UTC."""


def parse_time(text: str) -> datetime | None:
    """The instant that an ISO 8601 or HTTP date names, taking UTC where it gives no zone."""
    try:
        if text[4:5] == "-":
            moment = datetime.fromisoformat(text)
        elif _HTTP_DATE.match(text):
            from email.utils import parsedate_to_datetime

            moment = parsedate_to_datetime(text)
        else:
            return None
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def has_zone(text: str) -> bool:
    """For a text that `parse_time` reads."""
    return text[4:5] != "-" or datetime.fromisoformat(text).tzinfo is not None


def spell_like(moment: datetime, example: str) -> str:
    """`moment` in the zone and to the precision of `example`, rounded down."""
    moment = moment.astimezone((parse_time(example) or moment).tzinfo)
    shape = _ISO.fullmatch(example)
    if shape is None:
        if not _HTTP_DATE.match(example):
            return moment.isoformat()
        from email.utils import format_datetime

        return format_datetime(moment, usegmt=example.endswith("GMT"))
    separator, seconds, fraction, zone = shape.groups()
    text = moment.date().isoformat()
    if separator:
        text += separator + moment.strftime("%H:%M:%S" if seconds else "%H:%M")
    if fraction:
        text += "." + f"{moment.microsecond:06}".ljust(len(fraction), "0")[: len(fraction)]
    return text + (zone or "")


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def from_epoch(seconds: float) -> datetime:
    return EPOCH + timedelta(seconds=seconds)
