"""What loading and querying ask of a database, and the SQL that SQLite and PostgreSQL share."""

import math
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

LOCK_WAIT_SECONDS = 60
CONVERT = "Correct the value, convert it in `output.columns`, or change the column's type."
# 00420, +4915112345 and 12E3 are more likely codes than numbers.
_NUMBER = re.compile(
    r"\s*(?P<code>(?=[-+]?0\d|\+\d+\s*$|\d+[eE]\d))?[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,9})?\s*", re.ASCII
)


class Unfit(Exception):
    """The rows cannot go into the table as it is."""

    def __init__(self, why: str, at: int | None = None) -> None:
        super().__init__(why)
        self.at = at
        """Which of the rows, if it is known."""


class Column(NamedTuple):
    name: str
    type: str
    is_ours: bool


Key = dict[Column, str]
"""The columns that identify a row, each with the SQL by which it is compared, such as lower({})."""


class Database(Protocol):
    label: str
    """Names the database in messages, with no password."""
    errors: tuple[type[Exception], ...]
    broken_constraint: type[Exception]
    max_name_bytes: int
    reserved_names: frozenset[str]
    needs_types: bool
    """Whether a column must have a type, which only a value can show."""

    def describe(self, error: Exception) -> str: ...

    def may_exist(self) -> bool:
        """False if opening it would create it."""

    def open(self) -> None: ...

    def close(self) -> None: ...

    def query(self, sql: str, state: Any) -> Any:
        """Connects for reading only, and returns a cursor that fetches rows as they are asked for."""

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def begin(self, table: str) -> None:
        """Starts a transaction that keeps other loads of the table waiting."""

    def begin_reading(self) -> None: ...

    def create_table(self, table: str, definition: str) -> None: ...

    def changed_by_deletes(self, table: str) -> list[str]:
        """The other tables whose rows a foreign key would delete or change with this one's."""

    def sequence_repairs(self, table: str) -> list[str]:
        """A statement for each sequence that would give a number which the table has already."""

    def column_types(self, table: str) -> dict[str, str]:
        """Empty if there is no such table."""

    def spelling(self, table: str) -> str:
        """The name that reaches the table, which may be there in another case."""

    def is_unique(self, table: str, columns: set[str]) -> bool: ...

    def type_for(self, kind: str) -> str: ...

    def widen(self, table: str, column: Column, values: list[Any]) -> Column:
        """Changes the column's type if that is what it takes to hold these values too."""

    def insert(self, table: str, values: dict[Column, list[Any]], key: Key, update_first: bool = False) -> None:
        """Adds rows, given column by column, or updates those whose key is there. `update_first` is slower."""


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def name_list(columns: Iterable[Column]) -> str:
    return ", ".join(quote(column.name) for column in columns)


def key_list(key: Key, prefix: str = "") -> str:
    return ", ".join(form.format(prefix + quote(column.name)) for column, form in key.items())


def updated(columns: Iterable[Column], key: Key) -> list[Column]:
    return [column for column in columns if key.get(column) != "{}"]


def on_conflict(columns: Iterable[Column], key: Key) -> str:
    updates = ", ".join(f"{quote(column.name)} = excluded.{quote(column.name)}" for column in updated(columns, key))
    action = f"UPDATE SET {updates}" if updates else "NOTHING"
    return f" ON CONFLICT ({key_list(key)}) DO {action}" if key else ""


def fits_float(number: Decimal) -> bool:
    text = str(number)
    is_short = len(text) <= 15 and abs(number.adjusted()) < 300  # A float keeps any 15 digits.
    return is_short or Decimal(repr(float(text))) == number


def fits_real(number: Decimal) -> bool:
    """Whether a 32-bit float is this number, or is printed as it: with the fewest digits that tell it from others."""
    stored = _as_real(float(number))
    if not math.isfinite(stored):
        return False
    spellings = (f"{stored:.{digits}g}" for digits in range(6, 10))
    shortest = next(text for text in spellings if _as_real(float(text)) == stored)
    return number in (Decimal(shortest), Decimal(repr(stored)), Decimal(stored))


def _as_real(number: float) -> float:
    return array("f", [number])[0]


def refuse_losses(column: Column, values: list[Any], fits: Callable[[Decimal], bool]) -> None:
    """A column of numbers that the user made would round a value, or drop its leading zeros, without a word."""
    for value in values:
        number = _NUMBER.fullmatch(str(value))
        if number and ((number["code"] is not None and type(value) is str) or not fits(Decimal(number[0]))):
            raise not_kept(column, value, values.index(value))


def not_kept(column: Column, value: Any, at: int | None) -> Unfit:
    why = f"column '{column.name}' is {column.type}, which would not keep {str(value)[:60]} as it is."
    return Unfit(f"{why} {CONVERT}", at)
