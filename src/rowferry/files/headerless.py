"""Tells a first row of data from a header, by whether its cells look like those below them.

Only numbers, dates and the like can show it: `101` above `102` is a value, but `Ada` above `Bob` could be a name.
"""

import re
from collections import Counter
from itertools import pairwise
from typing import Any

from rowferry.core.values import to_text

_SHAPES = re.compile(
    r"""(?P<date> \d{4}-\d\d-\d\d([T\ ]\d\d:.*)? | \d{1,4}[/.]\d\d?[/.]\d{2,4}(\ \d\d?:.*)? )
    | (?P<number> [-+]?[$€£]?(\d[\d,]*(\.\d+)?|\.\d+)(e[-+]?\d+)?%? )
    | (?P<email> [^@\s]+@[^@\s]+\.\w+ )
    | (?P<link> https?://\S+ )
    | (?P<uuid> [0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12} )
    | (?P<blank> n/?a | nan | null | none | \\N | - | )""",
    re.VERBOSE | re.IGNORECASE,
)
_YEAR = re.compile(r"(1[89]|20|21)\d\d")


def is_data(first: list[Any], below: list[list[Any]]) -> bool:
    names = [_text(cell) for cell in first]
    is_numbered = _counts_up(names)
    has_value = False
    for place, name in enumerate(names):
        shape = _shape(name)
        values = [_text(row[place]) for row in below if place < len(row)]
        values = [value for value in values if _shape(value) != "blank"]
        shapes = Counter(map(_shape, values))
        if shape == "blank":
            continue
        if shapes and shape not in shapes and "text" not in shapes:  # `id` or a date, above nothing but numbers
            return False
        if shape == "text" or (shape == "number" and is_numbered) or _is_year_label(name, values):
            continue
        if not below or 2 * shapes[shape] > len(values):
            has_value = True
    return has_value


def _text(cell: Any) -> str:
    return to_text(cell).strip()[:200]


def _shape(text: str) -> str:
    found = _SHAPES.fullmatch(text)
    return str(found.lastgroup) if found else "text"


def _counts_up(names: list[str]) -> bool:
    """Whether its numbers stand side by side and go up by one, as in `0,1,2` or `name,1,2,3`."""
    numbers = [(place, name) for place, name in enumerate(names) if _shape(name) == "number"]
    if len(numbers) < 2 or not all(name.isdecimal() for _, name in numbers):
        return False
    return all(right == left + 1 and int(b) == int(a) + 1 for (left, a), (right, b) in pairwise(numbers))


def _is_year_label(name: str, values: list[str]) -> bool:
    """A year above other years is a value."""
    if not _YEAR.fullmatch(name):
        return False
    return not values or not all(map(_YEAR.fullmatch, values))
