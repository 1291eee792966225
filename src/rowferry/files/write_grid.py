"""Lines rows up in columns, for the formats and tables that need them so."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import reduce
from itertools import repeat
from operator import ior
from typing import Any

from rowferry.core.reading import EXPORT_COLUMNS
from rowferry.core.values import Record, Spelled, from_json_lines, to_text
from rowferry.files.export_cells import TYPES_COLUMN, describe_types, guard

Blocks = Callable[[], Iterable[bytes]]
"""Gives all the rows, as chunks of JSON lines, each time it is called."""

INT64 = range(-(2**63), 2**63)
_KINDS = {bool: "boolean", int: "integer", Decimal: "decimal", Spelled: "decimal", dict: "json", list: "json"}


def field_names(rows: list[Record]) -> list[str]:
    """Every field, in the order in which they first appear."""
    return list(reduce(ior, rows, {}))


def column_of(rows: list[Record], name: str) -> list[Any]:
    return list(map(dict.get, rows, repeat(name)))


def kind_of(values: list[Any]) -> str:
    """The narrowest of empty, boolean, integer, decimal, json and text that holds all the values."""
    kind = "empty"
    for type_ in set(map(type, values)) - {type(None)}:
        kind = wider(kind, _KINDS.get(type_, "text"))
    if kind == "integer":
        numbers = [0, *filter(None, values)]
        if min(numbers) not in INT64 or max(numbers) not in INT64:
            return "decimal"
    return kind


def wider(one: str, other: str) -> str:
    kinds = {one, other} - {"empty"}
    if len(kinds) < 2:
        return kinds.pop() if kinds else "empty"
    return "decimal" if kinds == {"integer", "decimal"} else "text"


def texts(values: list[Any]) -> list[Any]:
    """The values as text, but None as None."""
    if {str, type(None)}.issuperset(map(type, values)):
        return values
    return [None if value is None else to_text(value) for value in values]


class Grid:
    """All the rows of an output. A first pass finds their fields, so that none that appears late is dropped."""

    def __init__(
        self, blocks: Blocks, first: Sequence[str], observe: Callable[[str, list[Any]], None] | None = None
    ) -> None:
        """`observe` is shown the values of each field, a block at a time, during that pass."""
        self._blocks = blocks
        self.row_count = 0
        names = dict.fromkeys(first)
        for rows in self._rows():
            self.row_count += len(rows)
            for name in field_names(rows):
                names.setdefault(name)
                if observe:
                    observe(name, column_of(rows, name))
        self.names = list(names)

    def _rows(self) -> Iterator[list[Record]]:
        return filter(None, map(from_json_lines, self._blocks()))

    def header(self, names: list[str]) -> list[str]:
        return names

    def columns(self, names: list[str]) -> Iterator[list[list[Any]]]:
        """For each block, the values of each of these fields."""
        for rows in self._rows():
            yield [column_of(rows, name) for name in names]


class ExportGrid(Grid):
    """The rows as text for a person to edit, with what it takes to read them back as they were."""

    def __init__(self, blocks: Blocks, first: Sequence[str], *, is_csv: bool = False) -> None:
        super().__init__(blocks, first)
        self._is_csv = is_csv
        self.names.sort(key=lambda name: name in EXPORT_COLUMNS and name not in first)
        types: dict[str, set[type]] = {name: set() for name in self.names if name not in EXPORT_COLUMNS}
        for rows in self._rows():
            for name, seen in types.items():
                seen.update(map(type, column_of(rows, name)))
        self._never_text = {name for name, seen in types.items() if str not in seen and seen - {type(None)}}
        if any(seen - {str} for seen in types.values()):
            self.names.append(TYPES_COLUMN)

    def header(self, names: list[str]) -> list[str]:
        return [guard(name, is_csv=self._is_csv) for name in names]

    def columns(self, names: list[str]) -> Iterator[list[list[Any]]]:
        fields = [name for name in names if name != TYPES_COLUMN]
        for rows in self._rows():
            for row in rows:
                row[TYPES_COLUMN] = describe_types(row, fields, self._never_text)
            yield [[guard(to_text(row.get(name)), is_csv=self._is_csv) for row in rows] for name in names]
