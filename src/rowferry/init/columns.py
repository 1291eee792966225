"""What `init` learns of a file's columns, and which field of a sample request each one fills."""

import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from rowferry.core.errors import InputError
from rowferry.core.values import Record, to_text
from rowferry.files.read import find_files, read_files
from rowferry.template.place import Place

SAMPLE_CELLS = 500_000

_SYNONYMS = {
    "email": "e?mail(address)?",
    "firstname": "(first|given|fore)name",
    "lastname": "(last|family|sur)name",
    "phone": "(tele)?phone(number|no)?|tel",
    "zip": "zip(code)?|post(al)?code",
    "quantity": "qty",
}
_CODE = re.compile(r"(?:^|,)\s*(?:[+-]?0\d|\+\d{7})")
_KEY_NAMES = ("id|uuid|guid|key", r".*([\W_](id|key)|(?-i:[a-z]I[dD]))|sku", "e-?mail( ?address)?")


def _loose(name: str) -> str:
    bare = re.sub(r"[\W_]", "", name.casefold()) or name
    return next((word for word, others in _SYNONYMS.items() if re.fullmatch(others, bare)), bare.removesuffix("s"))


def cell(column: str) -> str:
    """The column in an expression."""
    return f"row.{column}" if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", column) else f"row[{column!r}]"


class Columns:
    def __init__(self, data: Path) -> None:
        self._rows: list[Record] = []
        self._files = find_files(str(data), Path())
        self._has_codes: dict[str, bool] = {}
        for page in read_files(self._files, wanted=()):
            self._rows += (row for index, row in enumerate(page.rows) if index not in page.faults)
            if self._rows and len(self._rows) * len(self._rows[0]) > SAMPLE_CELLS:
                break
        self.names = list(dict.fromkeys(name for row in self._rows for name in row))
        if not self.names:
            raise InputError(f"{data} has no valid rows to learn from. Give a file with a header and a row or more.")
        self._by_loose = {_loose(name): name for name in reversed(self.names)}

    def named(self, name: str) -> str | None:
        return name if name in self.names else self._by_loose.get(_loose(name))

    def _values(self, column: str) -> list[Any]:
        return [row.get(column) for row in self._rows]

    def key(self) -> str | None:
        """A column that is named as an identity, and is filled in and different in every row that was read."""
        for name in (name for pattern in _KEY_NAMES for name in self.names if re.fullmatch(pattern, name, re.I)):
            if len({to_text(value).strip() for value in self._values(name)} - {""}) == len(self._rows):
                return name
        return None

    def _fields(self, node: Any, place: Place) -> Iterator[Place]:
        column = self.named(str(place[-1])) if len(place) > 1 else None
        is_nested = isinstance(node, dict) or (isinstance(node, list) and any(isinstance(i, dict) for i in node))
        if not (node and is_nested) or (column and any(type(value) is type(node) for value in self._values(column))):
            yield place
            return
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from self._fields(item, (*place, name))

    def match(self, sample: Any, root: str) -> dict[Place, str]:
        """The column for each field that has one. A column fills one field: the one that names it most fully."""
        places = list(self._fields(sample, (root,)))
        below = Counter(place[:length] for place in places for length in range(len(place)))
        offers = []
        for place in places:
            # A field that is alone in its wrapper, as in {"email": {"value": ...}}, also goes by the wrapper's name.
            for end in (end for end in range(len(place), 1, -1) if below[place[:end]] <= 1):
                words = [word for part in place[1:end] if isinstance(part, str) for word in re.findall(r"[^][]+", part)]
                for start in range(len(words)):
                    if column := self.named("_".join(words[start:])):
                        offers.append(((start - len(words), len(words)), place, column))
        matched: dict[Place, str] = {}
        for _, place, column in sorted(offers, key=lambda offer: offer[0]):
            if place not in matched and column not in matched.values():
                matched[place] = column
        return matched

    def must_stay_text(self, column: str, sample: Any) -> bool:
        """Whether the sample has a number, and a value such as 00420, anywhere in the file, would change as one."""
        is_list = isinstance(sample, list) and bool(sample)
        if isinstance(first := sample[0] if is_list else sample, bool) or not isinstance(first, int | Decimal):
            return False
        if column not in self._has_codes:
            cells = (row.get(column) for page in read_files(self._files, wanted=()) for row in page.rows)
            find = _CODE.search if is_list else _CODE.match
            self._has_codes[column] = any(type(value) is str and find(value) for value in cells)
        return self._has_codes[column]

    def expression(self, column: str, sample: Any) -> str:
        """What gives the column's values the type of the sample."""
        values, source = self._values(column), cell(column)
        filled = [value for value in values if value not in ("", None)]
        conversion = ""
        if isinstance(sample, bool):
            conversion = " | bool"
        elif self.must_stay_text(column, sample):
            conversion = " | split" if isinstance(sample, list) else ""
        elif isinstance(sample, int | Decimal):
            is_whole = isinstance(sample, int) and not any("." in to_text(value) for value in filled)
            conversion = " | int" if is_whole else " | number"
        elif isinstance(sample, list) and not any(isinstance(value, list) for value in filled):
            conversion = " | split | map('int')" if sample and type(sample[0]) is int else " | split"
        elif isinstance(sample, str) and any(isinstance(value, int | Decimal) for value in filled):
            conversion = " | string"
        absent = " | default(omit)" if any(column not in row for row in self._rows) else ""
        blank = f" if {source} != '' else omit" if conversion and "" in values else ""
        return source + conversion + absent + blank
