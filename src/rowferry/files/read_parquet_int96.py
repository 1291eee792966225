"""Parquet's old INT96 times, which span more years than fit in 64 bits of nanoseconds.

Arrow reads them either in microseconds, which drops three digits, or in nanoseconds, which wraps around outside
1677 to 2262. So they are read both ways: the first gives the time, and the second only its last three digits.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FRACTION_END = len("2000-01-01T00:00:00.000000")


def int96_places(parquet: Any) -> list[int]:
    """The places of the columns that hold such times, at any depth."""
    paths = [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]
    names = parquet.schema_arrow.names
    return [place for place, name in enumerate(names) if any(f"{path}.".startswith(f"{name}.") for path in paths)]


def with_nanoseconds(value: Any, wrapped: Any) -> Any:
    """`wrapped` is the same value, with a count of nanoseconds in place of each time."""
    if isinstance(value, dict):
        return {key: with_nanoseconds(item, wrapped[key]) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_nanoseconds, value, wrapped))
    if not isinstance(value, datetime) or type(wrapped) is not int:
        return value
    microseconds = (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    nanoseconds = (wrapped - microseconds * 1000) % 2**64
    if not 0 < nanoseconds < 1000:
        return value
    text = value.isoformat(timespec="microseconds")
    return f"{text[:_FRACTION_END]}{nanoseconds:03}{text[_FRACTION_END:]}"
