"""Tables take each block once and lose nothing, and queries give exact values, in SQLite and PostgreSQL alike."""

import socket
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import psycopg
import pytest

from rowferry.connectors.sql_table import Table, read_query
from rowferry.core.errors import Halt, JobError, ReadError
from rowferry.core.values import from_json, to_json, to_text


class Place:
    """A database, and a table name that no other test uses."""

    def __init__(self, url, base):
        self.url, self.base, self.name = url, base, f"t_{uuid.uuid4().hex}"
        self.position = 0

    def load(self, *blocks, key=None):
        with closing(Table(self.url, self.base, self.name, key)) as table:
            for rows in blocks:
                self.position += 1
                table.load(rows, "run", self.position)

    def execute(self, sql):
        is_sqlite = self.url.startswith("sqlite")
        with closing(sqlite3.connect(self.base / "a.db") if is_sqlite else psycopg.connect(self.url)) as connection:
            connection.execute(sql.replace("TBL", self.name))
            connection.commit()

    def select(self, sql="SELECT * FROM TBL ORDER BY 1", state=None):
        pages = read_query(self.url, self.base, sql.replace("TBL", self.name), state)
        return [row for page in pages for row in page.rows]


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    return Place("sqlite:///a.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url"), tmp_path)


@pytest.fixture
def pg(postgres_url, tmp_path):
    return Place(postgres_url, tmp_path)


def test_fields_are_added_as_they_appear(db):
    db.load([{"a": 1, "b": "x"}], [{"a": 2, "c": None}], [{"a": 3, "c": 5}])
    assert db.select() == [{"a": 1, "b": "x", "c": None}, {"a": 2, "b": None, "c": None}, {"a": 3, "b": None, "c": 5}]


def test_columns_widen_without_losing_digits(db):
    values = [1, Decimal("19.99"), 2**63, Decimal("12345678901234567.89"), 10**60, "00420", {"a": 1}, "a\t\\N\n", 7]
    db.load(*([{"id": n, "v": value}] for n, value in enumerate(values)))
    assert [to_text(row["v"]) for row in db.select()] == list(map(to_text, values))


def test_nested_values_are_json(db):
    db.load([{"v": from_json('{"a":[12345678901234567.89]}')}])
    assert to_text(db.select()[0]["v"]) == '{"a":[12345678901234567.89]}'


def test_the_last_row_of_a_key_replaces_the_earlier_ones(db):
    db.load([{"id": 1, "a": "x", "b": "y"}, {"id": 2, "a": "1st"}, {"id": 2, "a": "2nd"}], key="id")
    db.load([{"id": "1", "a": "new"}], key="id")
    assert [(row["a"], row["b"]) for row in db.select()] == [("new", None), ("2nd", None)]


def test_a_block_is_loaded_once_by_any_number_of_loaders(db):
    def load_all(_):
        with closing(Table(db.url, db.base, db.name, None)) as table:
            for position in range(1, 11):
                table.load([{"n": position}], "run", position)
            return table.position("run"), table.position("another")

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(load_all, range(3))) == {(10, 0)}
    assert [row["n"] for row in db.select()] == list(range(1, 11))


def test_a_failed_block_leaves_no_rows_columns_or_position(db):
    db.execute("CREATE TABLE TBL (n INTEGER CHECK (n > 0))")
    with closing(Table(db.url, db.base, db.name, None)) as table:
        with pytest.raises(Halt, match=f"Cannot write to table '{db.name}'.*(?i:check)"):
            table.load([{"n": 1, "new": 1}, {"n": -1}], "run", 2)
        assert table.position("run") == 0
        table.load([{"n": 5}], "run", 1)
    assert db.select() == [{"n": 5}]


def test_a_users_table_keeps_its_defaults_and_its_other_columns(db):
    db.execute("CREATE TABLE TBL (id INTEGER, email TEXT, tier TEXT NOT NULL DEFAULT 'free', note TEXT)")
    db.execute("INSERT INTO TBL VALUES (1, 'old', 'paid', 'mine')")
    db.load([{"id": "1", "Email": "a"}, {"id": "2", "Email": "b"}, {"id": "3", "tier": "pro", "x": "y"}], key="id")
    assert [list(row.values()) for row in db.select()] == [
        [1, "a", "paid", "mine", None],
        [2, "b", "free", None, None],
        [3, None, "pro", None, "y"],
    ]


@pytest.mark.parametrize(
    ("type_", "value"),
    [("INTEGER", "00420"), ("DOUBLE PRECISION", 2**53 + 1), ("NUMERIC(30,1)", Decimal("12345678901234567.89"))],
)
def test_a_users_column_may_not_change_a_value(db, type_, value):
    db.execute(f"CREATE TABLE TBL (v {type_})")
    with pytest.raises(Halt, match=f"column 'v'.*would not keep {value}"):
        db.load([{"v": value}])


def test_a_key_that_repeats_in_the_table_is_explained(db):
    db.load([{"id": 1}, {"id": 1}])
    with pytest.raises(Halt, match="'id' holds 1 twice"):
        db.load([{"id": 2}], key="id")


def test_names_are_only_text(db):
    db.name += '"; DROP %s ?.x'
    names = ["a", "A", "a_2", 'q"; --', "%s ?", ":x", "", "nul\0", "nul_", "xmin", "é" * 60 + "1", "é" * 60 + "2"]
    db.load([{name: n for n, name in enumerate(names)}], key="%s ?")
    db.load([{name: n for n, name in reversed(list(enumerate(names)))}], key="%s ?")
    (row,) = db.select('SELECT * FROM "{}"'.format(db.name.replace('"', '""')))
    assert list(row.values()) == list(range(len(names)))


def test_a_query_is_paged_and_takes_the_state(db):
    db.load([{"n": n, "t": "50% :state"} for n in range(3000)])
    sql = f"SELECT n FROM {db.name} WHERE (:state IS NULL OR n > :state) AND t LIKE '%:state' ORDER BY n; -- it's"
    pages = list(read_query(db.url, db.base, sql, None))
    assert [row["n"] for page in pages for row in page.rows] == list(range(3000))
    assert all(page.token is None and len(page.rows) <= 1000 for page in pages)
    assert db.select(sql, 2998) == [{"n": 2999}]
    assert db.select("SELECT :state AS s", "'; DROP --%s") == [{"s": "'; DROP --%s"}]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM TBL RETURNING n",
        "SELECT 1; COMMIT; DELETE FROM TBL",
        "SELECT nope FROM TBL",
        "SELECT n, n FROM TBL",
    ],
)
def test_a_bad_query_is_an_error_and_changes_nothing(db, sql):
    db.load([{"n": 1}])
    with pytest.raises(ReadError, match="query"):
        db.select(sql)
    assert db.select() == [{"n": 1}]


def test_a_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(ReadError, match="There is no database"):
        list(read_query("sqlite:///none.db", tmp_path, "SELECT 1", None))
    assert list(tmp_path.iterdir()) == []


def test_postgres_values(pg):
    sql = """SELECT 1.50 AS a, 0.1::float8 AS b, :state::timestamptz AS c, '{"x": 1.10}'::jsonb AS d,
        ARRAY['2024-03-10'::date] AS e, 'hi'::bytea AS f, '1 month'::interval AS g, 'NaN'::numeric AS h"""
    assert to_json(pg.select(sql, "2024-03-10T03:30:00+01:00")) == (
        b'[{"a":1.50,"b":0.1,"c":"2024-03-10T02:30:00+00:00","d":{"x":1.10},"e":["2024-03-10"],"f":"aGk=",'
        b'"g":"P1M","h":"NaN"}]'
    )


def test_postgres_explains_a_nul(pg):
    with pytest.raises(Halt, match="column 'v' holds a NUL"):
        pg.load([{"v": "a\0"}])


@pytest.mark.parametrize(
    "start", ["postgres://u:hunter2", "postgres://u:x@hunter2", "postgres://u:hunter2%", "x:hunter2"]
)
def test_no_message_holds_the_password(tmp_path, start):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises((Halt, JobError)) as caught:
            Table(f"{start}@127.0.0.1:{not_listening.getsockname()[1]}/d", tmp_path, "t", None).position("run")
    assert "hunter2" not in str(caught.value)
