"""SQLite, through the standard library."""

import re
import sqlite3
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from rowferry.core.errors import ReadError
from rowferry.core.values import to_text
from rowferry.files.write_grid import INT64, kind_of, texts
from rowferry.sql.dialect import (
    LOCK_WAIT_SECONDS,
    Column,
    Key,
    Unfit,
    fits_float,
    key_list,
    name_list,
    on_conflict,
    quote,
    refuse_losses,
    updated,
)

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Sqlite:
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError, UnicodeError, Unfit)
    broken_constraint: type[Exception] = sqlite3.IntegrityError
    max_name_bytes = 1000
    reserved_names: frozenset[str] = frozenset()
    needs_types = False

    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._path = path.absolute()
        self._connection: Any = None

    def describe(self, error: Exception) -> str:
        if isinstance(error, sqlite3.IntegrityError):
            return f"{error}. Correct the rows, or change the table's constraint."
        is_locked = "database is locked" in str(error)
        return f"{error}. Close the program that is writing to it, then resume." if is_locked else str(error)

    def may_exist(self) -> bool:
        return self._path.exists()

    def open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._connect("rwc")
        self.run("PRAGMA foreign_keys = ON")

    def _connect(self, mode: str) -> None:
        uri = f"{self._path.as_uri()}?mode={mode}"
        self._connection = sqlite3.connect(
            uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def query(self, sql: str, state: Any) -> Any:
        if not self._path.is_file():
            raise ReadError(f"There is no database {self.label}. Check the path in `input.database`.")
        self._connect("ro")
        return self._connection.execute(sql, {"state": _storable(state)})

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return list(self._connection.execute(sql, parameters))

    def begin(self, table: str) -> None:
        self.run("BEGIN IMMEDIATE")
        # A row may come before the one that it refers to, and a table that is replaced is empty for a moment.
        self.run("PRAGMA defer_foreign_keys = ON")

    def begin_reading(self) -> None:
        self.run("BEGIN")

    def create_table(self, table: str, definition: str) -> None:
        self.run(f"CREATE TABLE {quote(table)} ({definition})")

    def changed_by_deletes(self, table: str) -> list[str]:
        sql = (
            "SELECT DISTINCT other.name FROM sqlite_master AS other, pragma_foreign_key_list(other.name) AS link "
            """WHERE other.type = 'table' AND link."table" = ? COLLATE NOCASE AND other.name <> ? COLLATE NOCASE """
            "AND link.on_delete IN ('CASCADE', 'SET NULL', 'SET DEFAULT')"
        )
        return [name for (name,) in self.run(sql, (table, table))]

    def sequence_repairs(self, table: str) -> list[str]:
        return []  # SQLite always goes on from the greatest id.

    def column_types(self, table: str) -> dict[str, str]:
        return dict(self.run("SELECT name, type FROM pragma_table_info(?)", (table,)))

    def spelling(self, table: str) -> str:
        return table

    def is_unique(self, table: str, columns: set[str]) -> bool:
        indexes: dict[str, set[str]] = {}
        for index, name in self.run(
            "SELECT '', name FROM pragma_table_info(?) WHERE pk UNION SELECT i.name, part.name "
            'FROM pragma_index_list(?) AS i, pragma_index_info(i.name) AS part WHERE i."unique" AND NOT i.partial',
            (table, table),
        ):
            indexes.setdefault(index, set()).add(name)
        return columns in indexes.values()

    def type_for(self, kind: str) -> str:
        # A column of no type keeps each value as it is given, so it never needs widening. An INTEGER or REAL column
        # would turn a later "00420" into 420, and SQLite can change a type only by copying the table.
        return "TEXT" if kind in ("text", "json") else ""

    def widen(self, table: str, column: Column, values: list[Any]) -> Column:
        return column

    def insert(self, table: str, values: dict[Column, list[Any]], key: Key, update_first: bool = False) -> None:
        columns = [_prepare(column, items, column in key) for column, items in values.items()]
        # The table's own ON CONFLICT would drop rows. Only then is it overruled, as that overrules its triggers' too.
        own_rule = "SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE AND sql LIKE '%ON%CONFLICT%'"
        into = f"{'OR ABORT' if self.run(own_rule, (table,)) else ''} INTO {quote(table)} ({name_list(values)})"
        update_first |= any(None in values[column] for column in key)  # ON CONFLICT matches no null.
        marks = {column: f":v{place}" if update_first else "?" for place, column in enumerate(values)}
        insert, rows = f"INSERT {into} VALUES ({', '.join(marks.values())})", zip(*columns, strict=True)
        if not update_first:
            self._connection.executemany(insert + on_conflict(values, key), rows)
            return
        changes = ", ".join(f"{quote(column.name)} = {marks[column]}" for column in updated(values, key) or key)
        given = ", ".join(form.format(marks[column]) for column, form in key.items())
        update = f"UPDATE OR ABORT {quote(table)} SET {changes} WHERE ({key_list(key)}) IS ({given})"
        for row in rows:
            named = {f"v{place}": value for place, value in enumerate(row)}
            if not self._connection.execute(update, named).rowcount:
                self._connection.execute(insert, named)


def _prepare(column: Column, values: list[Any], is_key: bool) -> list[Any]:
    """Follows SQLite's rules for what a declared type does to a value."""
    declared = column.type.upper()
    if "INT" not in declared and re.search("CHAR|CLOB|TEXT", declared):
        return texts(values)
    kind = kind_of(values)
    if "INT" not in declared and re.search("REAL|FLOA|DOUB", declared):
        refuse_losses(column, values, fits_float)
    elif declared not in ("", "BLOB", "ANY") and kind != "integer":
        # SQLite makes numbers under any name that it does not know, such as STRING, where 1.10 is not 1.1.
        is_for_numbers = kind != "text" or re.search("INT|NUM|DEC|MONEY", declared)
        fits = fits_float if is_for_numbers else lambda number: repr(float(number)) == str(number)
        refuse_losses(column, values, lambda number: _is_int64(number) or fits(number))
    elif is_key and kind == "text":
        # 7 from JSON and "7" from CSV are the same key.
        values = [int(value) if _WHOLE_NUMBER.fullmatch(str(value)) else value for value in values]
    return values if kind in ("empty", "boolean", "integer") else list(map(_storable, values))


def _is_int64(number: Decimal) -> bool:
    return number.adjusted() < 19 and number.as_tuple().exponent == 0 and int(number) in INT64


def _storable(value: Any) -> Any:
    """A number that SQLite cannot hold exactly is stored as its text."""
    if isinstance(value, Decimal):
        return float(value) if fits_float(value) else str(value)
    if isinstance(value, int):
        return value if value in INT64 else str(value)
    return value if value is None or isinstance(value, float) else to_text(value)
