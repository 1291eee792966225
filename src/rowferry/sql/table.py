"""Loads rows into a table, and reads them from a query, in SQLite or PostgreSQL."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, groupby, product
from pathlib import Path
from typing import Any

from rowferry.core.errors import Halt, JobError, ReadError, StaleOwner
from rowferry.core.reading import Page
from rowferry.core.values import Record, from_json, to_text
from rowferry.files.plain_values import plain_column, row_maker, rows_per_page
from rowferry.files.write_grid import column_of, field_names, kind_of, texts
from rowferry.sql.dialect import Column, Database, Key, Unfit, key_list, quote
from rowferry.sql.key import KeyPart, last_of_each_primary_key
from rowferry.sql.postgres import Postgres
from rowferry.sql.seen_keys import KeyClash, SeenKeys
from rowferry.sql.sqlite import Sqlite

_BOOKKEEPING = {
    "_rowferry_loads": "table_name TEXT, load_id TEXT, position BIGINT NOT NULL, PRIMARY KEY (table_name, load_id)",
    "_rowferry_columns": "table_name TEXT, column_name TEXT, field TEXT, PRIMARY KEY (table_name, column_name)",
}


def _database(url: str, base: Path) -> Database:
    scheme, _, rest = url.partition("://")
    product = scheme.lower().partition("+")[0]
    if product == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        return Sqlite(base / Path(rest[1:]).expanduser())
    if product in ("postgres", "postgresql") and "://" in url:
        return Postgres(f"postgresql://{rest}")
    raise JobError("`database` must look like sqlite:///file.db or postgresql://user:password@host/name.")


def read_query(url: str, base: Path, query: str, state: Any) -> Iterator[Page]:
    """The rows of a query that may use `:state`. It cannot change the database."""
    database = _database(url, base)
    try:
        cursor = database.query(query, state)
        names = [column[0] for column in cursor.description or ()]
        if not names:
            raise ReadError(f"The query on {database.label} returns no columns. It must be a SELECT.")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ReadError(f"The query returns two columns called '{repeated[0]}'. Rename one with AS.")
        make_rows = row_maker({name: place for place, name in enumerate(names)})
        size = 8
        while fetched := cursor.fetchmany(size):
            columns = map(plain_column, zip(*fetched, strict=True))
            rows = make_rows(zip(*columns, strict=True))
            size = min(rows_per_page(rows), size * 16)
            yield Page(rows=rows, columns=names)
    except database.errors as error:
        raise ReadError(f"The query on {database.label} failed: {database.describe(error)}") from None
    finally:
        database.close()


class Table:
    """A table that takes each block of rows exactly once.

    Columns that it adds are noted in `_rowferry_columns`. Only those are ever widened, or emptied by a newer row that
    lacks their field; the user's own columns keep their types and defaults.
    """

    def __init__(
        self,
        url: str,
        base: Path,
        name: str,
        key_column: str | None,
        parts: Sequence[KeyPart] = (),
        primary_key: Sequence[str] = (),
    ) -> None:
        """If `key_column` is `_key`, the table may go by the columns of the key's `parts` instead.

        With no `key_column`, it goes by the fields of the source's `primary_key`.
        """
        self._primary_key = primary_key
        self._db = _database(url, base)
        self._name = self._given_name = self._legal_name(name)
        self._key_column, self._parts = key_column, parts
        self._key: dict[str, list[str]] = {}
        """The fields that identify a row, each with the SQL functions under which it is compared."""
        self._is_open = False
        self._seen_keys: SeenKeys | None = None

    def position(self, load_id: str) -> int:
        """How far this load has got."""
        with self._transaction():
            return self._position(load_id)

    def load(self, rows: list[Record], load_id: str, position: int, after: int | None = None) -> None:
        """Commits the rows together with the position, unless the load has got that far already.

        `after` is the position that the rows follow. Another loader may have moved it into their middle.
        """
        with self._noting_clash(load_id), self._transaction():
            if (stored := self._position(load_id)) >= position:
                return
            if after is not None and stored != after:
                raise StaleOwner(f"another process has loaded rows of this run into {self._name}")
            if rows:
                self._write(rows, load_id)
            self._save_position(load_id, position)

    def replace(self, blocks: Iterable[list[Record]], load_id: str) -> None:
        """Leaves it with just these rows, in one transaction. The table itself stays, with its views and grants."""
        with self._transaction():
            if self._column_types():
                self._refuse_cascade()
                self._db.run(f"DELETE FROM {quote(self._name)}")
            for rows in blocks:
                self._write(rows, load_id)
            self._save_position(load_id, 0)

    def _refuse_cascade(self) -> None:
        if others := self._db.changed_by_deletes(self._name):
            raise JobError(
                f"`output.mode: replace` empties '{self._name}', and a foreign key's ON DELETE would then delete or "
                f"change rows of '{others[0]}'. Remove `mode`, and give `input.key` to update the rows in place."
            )

    def sequence_repairs(self) -> list[str]:
        """What to run so that the table's own ids do not meet those that were loaded."""
        with self._looking() as may_exist:
            if not (may_exist and self._column_types()):
                return []
            return self._db.sequence_repairs(self._name)

    def has_rows(self) -> bool:
        with self._looking() as may_exist:
            if not (may_exist and self._column_types()):
                return False
            return bool(self._db.run(f"SELECT 1 FROM {quote(self._name)} LIMIT 1"))

    def has_had(self, load_prefix: str) -> bool:
        """Whether it has had a load whose id begins so."""
        sql = "SELECT 1 FROM _rowferry_loads WHERE lower(table_name) = lower(?) AND substr(load_id, 1, ?) = ? LIMIT 1"
        with self._looking() as may_exist:
            if not (may_exist and self._db.column_types("_rowferry_loads")):
                return False
            return bool(self._db.run(sql, (self._given_name, len(load_prefix), load_prefix)))

    @contextmanager
    def _looking(self) -> Iterator[bool]:
        """It creates nothing, not even the database. Gives whether there may be one."""
        try:
            may_exist = self._db.may_exist()
            if may_exist and not self._is_open:
                self._db.open()
            if may_exist:
                self._db.begin_reading()
            yield may_exist
        except self._db.errors as error:
            raise Halt(f"Cannot read table '{self._name}' in {self._db.label}: {self._db.describe(error)}") from None
        finally:
            self._disconnect()

    def start_again(self, load_id: str) -> None:
        with self._transaction():
            self._save_position(load_id, 0)

    def close(self) -> None:
        if self._seen_keys:
            self._seen_keys.close()
            self._seen_keys = None
        self._disconnect()

    def _disconnect(self) -> None:
        self._is_open = False
        self._db.close()

    @contextmanager
    def _noting_clash(self, load_id: str) -> Iterator[None]:
        """A resume does not see the rows that are loaded, so the earlier of two clashing keys is stored for it."""
        try:
            yield
        except Halt as halt:
            if isinstance(clash := halt.__context__, KeyClash):
                with self._transaction():
                    self._save_position(_clash_prefix(load_id) + to_text(clash.earlier), 0)
            raise

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            if not self._is_open:
                self._open()
            self._db.begin(self._name)
            yield
            self._db.run("COMMIT")
        except BaseException as error:
            with suppress(*self._db.errors):
                self._disconnect()  # Which rolls back. The next call connects again.
            if isinstance(error, self._db.errors):
                reason = self._db.describe(error)
                raise Halt(f"Cannot write to table '{self._name}' in {self._db.label}: {reason}") from None
            raise

    def _open(self) -> None:
        self._db.open()
        self._db.begin("_rowferry_loads")
        for name, definition in _BOOKKEEPING.items():
            # IF NOT EXISTS would need the right to create tables even when there is nothing to create.
            if not self._db.column_types(name):
                self._db.run(f"CREATE TABLE {name} ({definition})")
        self._db.run("COMMIT")
        self._is_open = True

    def _position(self, load_id: str) -> int:
        sql = "SELECT position FROM _rowferry_loads WHERE table_name = ? AND load_id = ?"
        return next((int(position) for (position,) in self._db.run(sql, (self._given_name, load_id))), 0)

    def _save_position(self, load_id: str, position: int) -> None:
        self._db.run(
            "INSERT INTO _rowferry_loads VALUES (?, ?, ?) "
            "ON CONFLICT (table_name, load_id) DO UPDATE SET position = excluded.position",
            (self._given_name, load_id, position),
        )

    def _column_types(self) -> dict[str, str]:
        """Empty if there is no such table, in any case of its name."""
        if types := self._db.column_types(self._name):
            return types
        self._name = self._db.spelling(self._name)
        return self._db.column_types(self._name)

    def _write(self, rows: list[Record], load_id: str) -> None:
        types = self._column_types()
        row_keys: list[Any] = []
        if self._key_column:
            self._key = self._key or self._choose_key(self._key_column, types)
            row_keys = self._row_keys(rows, self._key_column, load_id)
            if self._key_column not in (*self._key, *types):
                for row in rows:
                    del row["_key"]
        elif self._primary_key:
            self._key = {field: [] for field in self._primary_key}
            rows = last_of_each_primary_key(rows, self._primary_key)
        columns = self._columns_for(rows, types)
        if not columns:
            raise Unfit("the rows have no fields. Check `input.records` and `output.columns`.")
        theirs = {field for field, column in columns.items() if not column.is_ours}
        if row_keys:
            rows = _one_for_each_key(rows, row_keys, theirs)
        values = {field: column_of(rows, field) for field in columns}
        for field, column in columns.items():
            if column.is_ours:
                columns[field] = self._db.widen(self._name, column, values[field])
        key = {columns[field]: _compared(columns[field], folds) for field, folds in self._key.items()}
        if key:
            self._make_unique(key)
        for run, absent in _runs(rows, theirs):
            if present := {column: values[field][run] for field, column in columns.items() if field not in absent}:
                self._insert(rows[run], present, key, len(present) < len(types))
            else:
                for _ in rows[run]:
                    self._db.run(f"INSERT INTO {quote(self._name)} DEFAULT VALUES")

    def _row_keys(self, rows: list[Record], key_column: str, load_id: str) -> list[Any]:
        fields = list(self._key)
        parts = _key_values(rows, fields)
        if fields == [key_column]:
            return parts[0]
        if self._seen_keys is None:
            self._seen_keys = SeenKeys()
            prefix = _clash_prefix(load_id)
            sql = "SELECT load_id FROM _rowferry_loads WHERE table_name = ? AND substr(load_id, 1, ?) = ?"
            for (noted,) in self._db.run(sql, (self._given_name, len(prefix), prefix)):
                self._seen_keys.add([from_json(noted.removeprefix(prefix))], fields)
        keys = column_of(rows, key_column)
        held = map(repr, zip(*parts, strict=True))
        self._seen_keys.add(list(zip(held, keys, strict=True)), fields)
        return keys

    def _insert(self, rows: list[Record], values: dict[Column, list[Any]], key: Key, is_partial: bool) -> None:
        try:
            if not (key and is_partial):
                return self._db.insert(self._name, values, key)
            self._db.run("SAVEPOINT upsert")
            try:
                self._db.insert(self._name, values, key)
            except self._db.broken_constraint:
                # An upsert checks the row as if it were new, though the one that is there may have what it lacks.
                self._db.run("ROLLBACK TO upsert")
                self._db.insert(self._name, values, key, update_first=True)
            self._db.run("RELEASE upsert")
        except Unfit as error:
            raise error if error.at is None else Unfit(f"{error} The row: {to_text(rows[error.at])[:200]}") from None

    def _choose_key(self, field: str, types: dict[str, str]) -> dict[str, list[str]]:
        if field != "_key":
            return {field: []}
        unkeyed = f"SELECT 1 FROM {quote(self._name)} {'WHERE _key IS NULL' if field in types else ''} LIMIT 1"
        can_use_key = not (types and self._db.run(unkeyed))
        # SQLite folds only ASCII, so a table that we make goes by the key as the job worked it out.
        if can_use_key and (field in types or (not types and any(part.folds for part in self._parts))):
            return {field: []}
        names, sure = {name.lower(): name for name in types} | {name: name for name in types}, []
        for fields in product(*(part.fields for part in self._parts)) if self._parts else ():
            key = {name: part.folds for name, part in zip(fields, self._parts, strict=True)}
            if self._db.is_unique(self._name, {names.get(name) or names.get(name.lower(), name) for name in key}):
                return key
            if all(part.fields[name] for name, part in zip(fields, self._parts, strict=True)):
                sure.append(key)
        if not (sure or can_use_key):
            raise Unfit(
                "it has rows, and no column of the output holds `input.key`, so they cannot be matched. "
                'Give the table\'s key column the value "{{ key }}" in `output.columns`, or write to a new table.'
            )
        return sure[0] if sure else {field: []}

    def _make_unique(self, key: Key) -> None:
        if set(key.values()) == {"{}"} and self._db.is_unique(self._name, {column.name for column in key}):
            return
        table, columns = quote(self._name), key_list(key)
        index = f"_rowferry_key_{_digest(table + columns)}"
        self._db.run("SAVEPOINT unique_key")
        try:
            self._db.run(f"CREATE UNIQUE INDEX IF NOT EXISTS {index} ON {table} ({columns})")
        except self._db.broken_constraint:
            self._db.run("ROLLBACK TO unique_key")
            whole = f"({columns}) = ({columns})"  # Nulls may repeat.
            sql = f"SELECT {columns} FROM {table} WHERE {whole} GROUP BY {columns} HAVING count(*) > 1 LIMIT 1"
            names, held = ", ".join(column.name for column in key), ", ".join(map(repr, self._db.run(sql)[0]))
            raise Unfit(f"its key '{names}' holds {held} twice. Remove the duplicates.") from None

    def _columns_for(self, rows: list[Record], types: dict[str, str]) -> dict[str, Column]:
        """The column of each field, after creating what is missing."""
        if not types:
            self._db.run("DELETE FROM _rowferry_columns WHERE table_name = ?", (self._name,))
        noted = self._db.run("SELECT column_name, field FROM _rowferry_columns WHERE table_name = ?", (self._name,))
        columns = {_unescape(field): Column(name, types[name], True) for name, field in noted if name in types}
        fields = [field for field in field_names(rows) if field not in columns]
        for spell in (str, str.lower):
            taken = {column.name for column in columns.values()}
            free = {spell(name): name for name in types if name not in taken}
            for field in fields:
                if field not in columns and (name := free.pop(spell(field), None)) is not None:
                    columns[field] = Column(name, types[name], False)
        kinds = {field: kind_of(column_of(rows, field)) for field in fields if field not in columns}
        if self._db.needs_types:
            # A type that was guessed could not be changed once a view uses the column.
            needed = {field: kind for field, kind in kinds.items() if kind != "empty" or field in self._key}
            if needed or columns:
                kinds = needed
        for field, kind in kinds.items():
            columns[field] = self._add_column(field, kind, types)
        return columns

    def _add_column(self, field: str, kind: str, types: dict[str, str]) -> Column:
        taken = {name.lower() for name in types} | self._db.reserved_names
        names = (self._legal_name(field if n == 1 else f"{field}_{n}") for n in count(1))
        column = Column(next(name for name in names if name.lower() not in taken), self._db.type_for(kind), True)
        definition = f"{quote(column.name)} {column.type}"
        if types:
            self._db.run(f"ALTER TABLE {quote(self._name)} ADD {definition}")
        else:
            self._db.create_table(self._name, definition)
        self._db.run(
            "INSERT INTO _rowferry_columns VALUES (?, ?, ?) "
            "ON CONFLICT (table_name, column_name) DO UPDATE SET field = excluded.field",
            (self._name, column.name, field.encode("unicode_escape").decode()),
        )
        types[column.name] = column.type
        return column

    def _legal_name(self, name: str) -> str:
        name = name.replace("\0", "_") or "_"
        limit = self._db.max_name_bytes
        if len(name.encode()) <= limit:
            return name
        return f"{name.encode()[: limit - 9].decode(errors='ignore')}_{_digest(name)}"


def _runs(rows: list[Record], theirs: set[str]) -> Iterator[tuple[slice, set[str]]]:
    """Stretches of rows that lack the same fields of the user's columns, which they must leave as they are."""
    if not theirs:
        yield slice(None), set()
        return
    start = 0
    for absent, run in groupby(rows, theirs.difference):
        stop = start + len(list(run))
        yield slice(start, stop), absent
        start = stop


def _compared(column: Column, folds: list[str]) -> str:
    folds = folds if re.search("text|char|clob|^$", column.type.lower()) else []
    return "".join(f"{fold}(" for fold in folds) + "{}" + ")" * len(folds)


def _key_values(rows: list[Record], fields: list[str]) -> list[list[Any]]:
    """The text of each of the key's fields, in every row."""
    parts = [texts(column_of(rows, field)) for field in fields]
    for field, part in zip(fields, parts, strict=True):
        # One part of several may be null, but must be there.
        if None in part and (keyless := [r for r in rows if field not in r or all(r.get(f) is None for f in fields)]):
            row = to_text(keyless[0])[:200]
            raise Unfit(f"a row has no value for the key column '{field}'. Check `input.key`. The row: {row}")
    return parts


def _one_for_each_key(rows: list[Record], keys: list[Any], theirs: set[str]) -> list[Record]:
    """As if loaded one by one: the last row, with earlier values for those of the user's columns that it lacks."""
    latest = dict(zip(keys, rows, strict=True))
    if theirs and len(latest) < len(rows):
        latest = {}
        for key, row in zip(keys, rows, strict=True):
            kept = {field: value for field, value in latest.get(key, {}).items() if field in theirs}
            latest[key] = kept | row
    return list(latest.values())


def _clash_prefix(load_id: str) -> str:
    return f"clash in {load_id}: "


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _unescape(field: str) -> str:
    """Fields are noted escaped, as PostgreSQL's text cannot hold every character."""
    return field.encode().decode("unicode_escape")
