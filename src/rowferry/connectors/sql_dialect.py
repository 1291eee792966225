"""What loading and querying ask of a database, and the SQL that SQLite and PostgreSQL share."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

LOCK_WAIT_SECONDS = 60
_NUMBER = re.compile(r"\s*[-+]?(?P<zeros>0(?=\d))?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,9})?\s*", re.ASCII)


class Unfit(Exception):
    """The rows cannot go into the table as it is."""


class Column(NamedTuple):
    name: str
    type: str
    is_ours: bool


class Database(Protocol):
    label: str
    """Names the database in messages, with no password."""
    errors: tuple[type[Exception], ...]
    max_name_bytes: int
    reserved_names: frozenset[str]

    def describe(self, error: Exception) -> str: ...

    def open(self) -> None: ...

    def close(self) -> None: ...

    def query(self, sql: str, state: Any) -> Any:
        """Connects for reading only, and returns a cursor that fetches rows as they are asked for."""

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def begin(self, table: str) -> None:
        """Starts a transaction that keeps other loads of the table waiting."""

    def column_types(self, table: str) -> dict[str, str]:
        """Empty if there is no such table."""

    def is_unique(self, table: str, column: str) -> bool: ...

    def type_for(self, kind: str) -> str: ...

    def widen(self, table: str, column: Column, values: list[Any]) -> Column:
        """Changes the column's type if that is what it takes to hold these values too."""

    def insert(self, table: str, values: dict[Column, list[Any]], key: Column | None) -> None:
        """Adds rows, given column by column, or updates those whose key is there."""


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def name_list(columns: Iterable[Column]) -> str:
    return ", ".join(quote(column.name) for column in columns)


def on_conflict(columns: Iterable[Column], key: Column | None) -> str:
    if key is None:
        return ""
    names = [quote(column.name) for column in columns if column.name != key.name]
    updates = ", ".join(f"{name} = excluded.{name}" for name in names)
    action = f"UPDATE SET {updates}" if updates else "NOTHING"
    return f" ON CONFLICT ({quote(key.name)}) DO {action}"


def fits_float(number: Decimal) -> bool:
    text = str(number)
    is_short = len(text) <= 15 and abs(number.adjusted()) < 300  # A float keeps any 15 digits.
    return is_short or Decimal(repr(float(text))) == number


def refuse_losses(column: Column, values: list[Any], fits: Callable[[Decimal], bool]) -> None:
    """A column of numbers that the user made would round a value, or drop its leading zeros, without a word."""
    for value in values:
        if (number := _NUMBER.fullmatch(str(value))) and (number["zeros"] or not fits(Decimal(number[0]))):
            raise Unfit(
                f"column '{column.name}' is {column.type}, which would not keep {number[0][:60]} as it is. "
                "Change the column's type, or convert the value in `output.columns`."
            )
