"""Turns the values of spreadsheets, Parquet and databases into those that JSON has."""

import base64
import datetime
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS
from rowferry.core.values import Record, exact_number, to_json, to_text

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def plain(value: Any) -> Any:
    """The value as text, a whole number, a decimal, a boolean, None, a list or a dict."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, float):
        return exact_number(repr(value)) if math.isfinite(value) else str(Decimal(value))
    if isinstance(value, Decimal):
        return exact_number(f"{value:f}") if value.is_finite() else str(value)
    if isinstance(value, dict):
        return {to_text(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.timedelta):
        return _duration(value)
    return to_text(value)


def _duration(span: datetime.timedelta) -> str:
    """Hours, minutes and seconds, as a spreadsheet shows them."""
    hours, rest = divmod(abs(span), datetime.timedelta(hours=1))
    return f"{'-' if span.days < 0 else ''}{hours:02}{str(rest).removeprefix('0')}"


def plain_column(values: Sequence[Any]) -> Sequence[Any]:
    return values if _AS_THEY_ARE.issuperset(map(type, values)) else list(map(plain, values))


def row_maker(places: dict[str, int]) -> Callable[[Iterable[Sequence[Any]]], list[Record]]:
    """A function that makes rows of lists of cells, given the place of each field among them.

    A dict display takes two thirds of the time of dict(zip()). The source holds positions, never a name from the file.
    """
    fields = ", ".join(f"name{place}: cells[{place}]" for place in places.values())
    scope = {f"name{place}": name for name, place in places.items()}
    return eval(f"lambda batch: [{{{fields}}} for cells in batch]", scope)  # type: ignore[no-any-return]


def rows_per_page(rows: list[Record]) -> int:
    """How many rows like these make a page."""
    return max(1, min(PAGE_ROWS, PAGE_BYTES * len(rows) // len(to_json(rows))))
