"""PostgreSQL, through psycopg."""

import re
import zlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rowferry.connectors.sql_dialect import (
    LOCK_WAIT_SECONDS,
    Column,
    Unfit,
    fits_float,
    name_list,
    on_conflict,
    quote,
    refuse_losses,
)
from rowferry.connectors.write_grid import kind_of, texts, wider
from rowferry.core.errors import JobError, missing_extra
from rowferry.core.values import from_json, to_json, to_text

_TYPES = {"boolean": "boolean", "integer": "bigint", "decimal": "numeric", "json": "jsonb", "text": "text"}
_KINDS = {type_: kind for kind, type_ in _TYPES.items()}
_CONNECTION = {"connect_timeout": 10, "keepalives_idle": 30, "application_name": "rowferry", "client_encoding": "utf8"}
# Finds `:state` by also matching, and so passing over, the quoted text and the comments that could hide one.
_STATE = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.)*' | '[^']*' | "[^"]*" | --[^\n]* | /\*.*?\*/ | (\$\w*\$).*?\1 | :: | :state\b""",
    re.VERBOSE | re.DOTALL,
)


class Postgres:
    max_name_bytes = 63
    reserved_names = frozenset({"tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"})

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise missing_extra("PostgreSQL", "sql") from None
        self._psycopg = psycopg
        self._settings = _CONNECTION | self._parse(url)
        self._connection: Any = None
        self._holds_values: set[str] = set()
        self.errors: tuple[type[Exception], ...] = (psycopg.Error, UnicodeError, Unfit)
        self.label = f"PostgreSQL database '{self._settings.get('dbname', '')}'"

    def _parse(self, url: str) -> dict[str, Any]:
        # The driver's own messages would quote the URL, or take part of the password for the host and quote that.
        credentials = re.sub(r"\?\w+=.*", "", url.partition("://")[2]).rpartition("@")[0]
        if "@" not in credentials and "/" not in credentials:
            try:
                return dict(self._psycopg.conninfo.conninfo_to_dict(url))
            except (self._psycopg.Error, UnicodeError):
                pass
        raise JobError(
            "`database` is not a valid PostgreSQL URL. Write postgresql://user:password@host:port/name, "
            "with @ / % and spaces in the password as %40 %2F %25 and %20."
        )

    def describe(self, error: Exception) -> str:
        text = " ".join(str(error).split("\nMultiple connection")[0].split())[:1000]
        if password := self._settings.get("password"):
            text = text.replace(str(password), "***")
        return text

    def open(self) -> None:
        settings: Any = self._settings
        self._connection = self._psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self.run(f"SET lock_timeout = '{LOCK_WAIT_SECONDS}s'")

    def close(self) -> None:
        self._holds_values.clear()
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def query(self, sql: str, state: Any) -> Any:
        from psycopg.types.json import set_json_loads
        from psycopg.types.string import TextLoader

        self.open()
        set_json_loads(from_json, self._connection)
        self._connection.adapters.register_loader("interval", TextLoader)
        self.run("BEGIN READ ONLY; SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'")
        self.run("SET LOCAL IntervalStyle = 'iso_8601'")
        # The driver binds it, as the server cannot tell the type of a parameter in `:state IS NULL`.
        bound = _STATE.sub(lambda found: "(%(state)s)" if found[0] == ":state" else found[0], sql.replace("%", "%%"))
        value = to_text(state) if isinstance(state, dict | list) else state
        statement = self._psycopg.ClientCursor(self._connection).mogrify(bound, {"state": value})
        return self._connection.cursor("rowferry").execute(statement)

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        cursor = self._connection.execute(sql.replace("?", "%s") if parameters else sql, parameters or None)
        return cursor.fetchall() if cursor.description else []

    def begin(self, table: str) -> None:
        # A process that freezes in here must not keep the lock from the one that takes over.
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '15s'")
        self.run(f"SELECT pg_advisory_xact_lock({zlib.crc32(table.encode())})")

    def column_types(self, table: str) -> dict[str, str]:
        sql = (
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            "WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )
        return dict(self.run(sql, (quote(table),)))

    def is_unique(self, table: str, column: str) -> bool:
        sql = (
            "SELECT 1 FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0] "
            "WHERE indrelid = to_regclass(?) AND attname = ? AND indisunique AND indnkeyatts = 1 AND indpred IS NULL"
        )
        return bool(self.run(sql, (quote(table), column)))

    def type_for(self, kind: str) -> str:
        return _TYPES.get(kind, "text")

    def insert(self, table: str, values: dict[Column, list[Any]], key: Column | None) -> None:
        columns = [_prepare(column, items) for column, items in values.items()]
        names = name_list(values)
        # COPY is the fast way in, but cannot update, so keyed rows go by way of a temporary table.
        into = quote(table) if key is None else "_rowferry_block"
        if key:
            self.run(f"CREATE TEMPORARY TABLE {into} AS SELECT {names} FROM {quote(table)} WITH NO DATA")
        with self._connection.cursor().copy(f"COPY {into} ({names}) FROM STDIN") as copy:
            for row in zip(*columns, strict=True):
                copy.write_row(row)
        if key:
            self.run(
                f"INSERT INTO {quote(table)} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {into}"
                f"{on_conflict(values, key)}; DROP TABLE {into}"
            )

    def widen(self, table: str, column: Column, values: list[Any]) -> Column:
        kind, name = kind_of(values), quote(column.name)
        if kind == "empty" or column.type not in _KINDS or _TYPES[kind] == column.type:
            return column
        needed = _TYPES[wider(_KINDS[column.type], kind)]
        if column.type == "text" and column.name not in self._holds_values:
            # A column that has held only nulls is text for want of anything better.
            if self.run(f"SELECT 1 FROM {quote(table)} WHERE {name} IS NOT NULL LIMIT 1"):
                self._holds_values.add(column.name)
            else:
                needed = _TYPES[kind]
        if needed != column.type:
            self.run(f"ALTER TABLE {quote(table)} ALTER {name} TYPE {needed} USING {name}::{needed}")
        return column._replace(type=needed)


def _prepare(column: Column, values: list[Any]) -> list[Any]:
    kind = kind_of(values)
    _check_numbers(column, values, kind)
    if kind in ("empty", "integer"):
        return values
    if column.type in ("json", "jsonb"):
        return [None if value is None else to_json(value).decode() for value in values]
    values = texts(values)
    if "\0" in "".join(filter(None, values)):
        raise Unfit(
            f"a value for column '{column.name}' holds a NUL character, which PostgreSQL cannot store. "
            "Remove it with the `replace` filter in `output.columns`."
        )
    return values


def _check_numbers(column: Column, values: list[Any], kind: str) -> None:
    if fixed := re.fullmatch(r"numeric\(\d+,(\d+)\)", column.type):
        refuse_losses(column, values, lambda number: _fits_scale(number, int(fixed[1])))
    elif column.type in ("real", "double precision"):
        refuse_losses(column, values, fits_float)
    elif column.type in ("smallint", "integer", "bigint", "numeric") and kind == "text":
        refuse_losses(column, values, lambda _: True)


def _fits_scale(number: Decimal, scale: int) -> bool:
    _, digits, exponent = number.as_tuple()
    excess = -int(exponent) - scale
    return excess <= 0 or not any(digits[-excess:])
