"""PostgreSQL, through psycopg."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

from rowferry.core.errors import JobError, missing_extra
from rowferry.core.values import from_json, to_text
from rowferry.files.write_grid import kind_of, texts, wider
from rowferry.sql.dialect import (
    CONVERT,
    LOCK_WAIT_SECONDS,
    Column,
    Key,
    Unfit,
    key_list,
    name_list,
    not_kept,
    on_conflict,
    quote,
    updated,
)
from rowferry.sql.postgres_values import element_of, in_doubt, meaning, prepare

_TYPES = {"boolean": "boolean", "integer": "bigint", "decimal": "numeric", "json": "jsonb", "text": "text"}
_KINDS = {type_: kind for kind, type_ in _TYPES.items()}
_CONNECTION = {"connect_timeout": 10, "keepalives_idle": 30, "application_name": "rowferry", "client_encoding": "utf8"}
# Every setting is LOCAL: behind a pooler, a session's would pass to whichever client comes next.
_LOCK_TIMEOUT = f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'"
_ADVICE = {  # by the start of the error's SQLSTATE
    "22": CONVERT,
    "23": "Correct the rows, or change the table's constraint.",
    "42501": "Grant this user that right. A load reads, inserts and updates _rowferry_loads and _rowferry_columns too, "
    "and deletes from the latter.",
}
# Finds `:state` by also matching, and so passing over, the quoted text and the comments that could hide one.
_STATE = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.)*' | '[^']*' | "[^"]*" | --[^\n]* | /\*.*?\*/ | (\$\w*\$).*?\1 | :: | :state\b""",
    re.VERBOSE | re.DOTALL,
)


class Postgres:
    max_name_bytes = 63
    reserved_names = frozenset({"tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"})
    needs_types = True

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise missing_extra("PostgreSQL", "sql") from None
        self._psycopg = psycopg
        self._settings = _CONNECTION | self._parse(url)
        self._connection: Any = None
        self._is_loading = True
        self._holds_values: set[str] = set()
        self.errors: tuple[type[Exception], ...] = (psycopg.Error, UnicodeError, Unfit)
        self.broken_constraint: type[Exception] = psycopg.IntegrityError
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
        state = getattr(error, "sqlstate", None) or ""
        if self._is_loading and (advice := _ADVICE.get(state) or _ADVICE.get(state[:2])):
            text = f"{re.sub(r' CONTEXT: COPY .*', '', text).rstrip('.')}. {advice}"
        if password := self._settings.get("password"):
            text = text.replace(str(password), "***")
        return text

    def may_exist(self) -> bool:
        return True

    def open(self) -> None:
        settings: Any = self._settings
        self._connection = self._psycopg.connect(autocommit=True, prepare_threshold=None, **settings)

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
        self._is_loading, adapters = False, self._connection.adapters
        for type_ in adapters.types:
            if type_.name == "interval" or type_.name.endswith("range"):
                adapters.register_loader(type_.oid, TextLoader)
            elif type_.name.startswith(("date", "time")):
                adapters.register_loader(type_.oid, _or_text(adapters.get_loader(type_.oid, 0)))
        self.begin_reading()
        self.run("SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'")
        self.run("SET LOCAL IntervalStyle = 'iso_8601'; SET LOCAL extra_float_digits = 3")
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
        self.run(f"{_LOCK_TIMEOUT}; SELECT pg_advisory_xact_lock({zlib.crc32(table.lower().encode())})")

    def begin_reading(self) -> None:
        self.run(f"BEGIN READ ONLY; {_LOCK_TIMEOUT}")

    def create_table(self, table: str, definition: str) -> None:
        self.run(f"CREATE TABLE {quote(table)} ({definition})")
        # It has no primary key, so a publication of all tables would forbid its updates and deletes.
        self.run(f"ALTER TABLE {quote(table)} REPLICA IDENTITY FULL")

    def changed_by_deletes(self, table: str) -> list[str]:
        sql = (
            "WITH own AS (SELECT to_regclass(?) AS id UNION SELECT relid FROM pg_partition_tree(to_regclass(?))) "
            "SELECT DISTINCT conrelid::regclass::text FROM pg_constraint WHERE confdeltype IN ('c', 'n', 'd') "
            "AND confrelid IN (SELECT id FROM own) AND conrelid NOT IN (SELECT id FROM own)"
        )
        return [name for (name,) in self.run(sql, (quote(table), quote(table)))]

    def sequence_repairs(self, table: str) -> list[str]:
        sql = (
            "SELECT quote_ident(attname), quote_literal(seqrelid::regclass), attrelid::regclass::text, "
            "coalesce(CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') "
            "THEN pg_sequence_last_value(seqrelid) END, seqstart - 1) "
            "FROM pg_attribute JOIN pg_sequence ON seqincrement > 0 "
            "AND seqrelid = pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass "
            "WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped"
        )
        return [
            f"SELECT setval({sequence}, max({column})) FROM {name};"
            for column, sequence, name, last_given in self.run(sql, (quote(table),))
            if self.run(f"SELECT 1 FROM {name} WHERE {column} > {last_given} LIMIT 1")
        ]

    def column_types(self, table: str) -> dict[str, str]:
        sql = (
            "SELECT attname, CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) "
            "WHEN 'e' THEN 'enum ' || typname ELSE format_type(atttypid, atttypmod) END "
            "FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid "
            "WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )
        return dict(self.run(sql, (quote(table),)))

    def spelling(self, table: str) -> str:
        sql = (
            "SELECT relname FROM pg_class WHERE lower(relname) = lower(?) AND relkind IN ('r', 'p', 'v', 'f') "
            "AND pg_table_is_visible(oid) ORDER BY relname DESC"
        )
        return next((str(name) for (name,) in self.run(sql, (table,))), table)

    def is_unique(self, table: str, columns: set[str]) -> bool:
        sql = (
            "SELECT array_agg(attname::text) FROM pg_index JOIN pg_attribute ON attrelid = indrelid "
            "AND attnum = ANY (indkey[0:indnkeyatts - 1]) WHERE indrelid = to_regclass(?) "
            "AND indisunique AND indpred IS NULL AND indexprs IS NULL GROUP BY indexrelid"
        )
        return any(set(names) == columns for (names,) in self.run(sql, (quote(table),)))

    def type_for(self, kind: str) -> str:
        return _TYPES.get(kind, "text")

    def insert(self, table: str, values: dict[Column, list[Any]], key: Key, update_first: bool = False) -> None:
        columns = {column: prepare(column, items) for column, items in values.items()}
        names, table = name_list(values), quote(table)
        # COPY is the fast way in, but cannot update, and is refused under row-level security.
        is_staged = bool(key) or self.run("SELECT row_security_active(to_regclass(?))", (table,))[0][0]
        into = "_rowferry_block" if is_staged else table
        if is_staged:
            self.run(f"CREATE TEMPORARY TABLE {into} AS SELECT {names} FROM {table} WITH NO DATA")
        self._copy(into, columns)
        for column, items in columns.items():
            self._refuse_changes(column, items)
        with_nulls = [column for column in key if None in columns[column]]  # ON CONFLICT matches no null.
        if update_first or with_nulls:
            same = " AND ".join(
                ("{} IS NOT DISTINCT FROM {}" if column in with_nulls else "{} = {}").format(
                    key_list({column: form}, "old."), key_list({column: form}, "new.")
                )
                for column, form in key.items()
            )
            if changes := ", ".join(f"{quote(c.name)} = new.{quote(c.name)}" for c in updated(values, key)):
                self.run(f"UPDATE {table} AS old SET {changes} FROM {into} AS new WHERE {same}")
            self.run(f"DELETE FROM {into} AS new USING {table} AS old WHERE {same}")
        if is_staged:
            self.run(
                f"INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {into}"
                f"{on_conflict(values, key)}; DROP TABLE {into}"
            )

    def _copy(self, into: str, columns: dict[Column, list[Any]]) -> None:
        try:
            with self._connection.cursor().copy(f"COPY {into} ({name_list(columns)}) FROM STDIN") as copy:
                for row in zip(*columns.values(), strict=True):
                    copy.write_row(row)
        except self._psycopg.Error as error:
            if not (place := re.search(r"^COPY .*?, line (\d+)(?:, column (.*?): )?", error.diag.context or "", re.M)):
                raise
            column = f"column '{place[2]}': " if place[2] else ""
            raise Unfit(column + self.describe(error), int(place[1]) - 1) from None

    def _refuse_changes(self, column: Column, values: list[Any]) -> None:
        """Asks the server what it makes of the values, as it rounds, cuts and guesses without a word."""
        if given := in_doubt(column, values):
            cast = "money::numeric" if column.type.startswith("money") else element_of(column).type
            sql = f"SELECT v, to_json(v::{cast}) #>> '{{}}' FROM json_array_elements_text(?::json) AS v"
            for text, stored in self.run(sql, (to_text(given),)):
                if text != stored and meaning(column, text) != meaning(column, stored):
                    raise not_kept(column, text, texts(values).index(text) if text in texts(values) else None)

    def widen(self, table: str, column: Column, values: list[Any]) -> Column:
        kind, name = kind_of(values), quote(column.name)
        if kind == "empty" or column.type not in _KINDS or _TYPES[kind] == column.type:
            return column
        needed = _TYPES[wider(_KINDS[column.type], kind)]
        if column.type == "text" and column.name not in self._holds_values:
            # A column that had to be made before it had a value is text for want of anything better.
            if self.run(f"SELECT 1 FROM {quote(table)} WHERE {name} IS NOT NULL LIMIT 1"):
                self._holds_values.add(column.name)
            else:
                needed = _TYPES[kind]
        if needed != column.type:
            self.run(f"ALTER TABLE {quote(table)} ALTER {name} TYPE {needed} USING {name}::{needed}")
        return column._replace(type=needed)


def _or_text(usual: Any) -> type:
    """A loader that gives the server's own text for a time that Python has not, such as infinity or 24:00."""
    from psycopg import DataError
    from psycopg.adapt import Loader

    class OrText(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            self._load = usual(oid, context).load

        def load(self, data: Any) -> Any:
            try:
                return self._load(data)
            except DataError:
                return bytes(data).decode()

    return OrText
