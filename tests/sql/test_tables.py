"""Tables take each block once and lose nothing, and queries give exact values, in SQLite and PostgreSQL alike."""

import socket
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import psycopg
import pytest
from feeds import run

from rowferry.core.errors import Halt, JobError, ReadError
from rowferry.core.values import from_json, to_json, to_text
from rowferry.sql.table import Table, read_query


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


def load_job(work, db, rows, key, code=0, **output):
    work.write("in.jsonl", "".join(to_text(row) + "\n" for row in rows))
    work.job({"input": {"file": "in.jsonl", "key": key}, "output": {"database": db.url, "table": db.name, **output}})
    return run(work, code=code)


@pytest.mark.parametrize("constraint", ["", ", PRIMARY KEY (b, a)"])
def test_a_key_of_two_converted_parts_updates_the_users_row(work, db, constraint):
    db.execute(f"CREATE TABLE TBL (a INTEGER, b TEXT, v TEXT{constraint})")
    db.execute("INSERT INTO TBL VALUES (1, 'x', 'old')")
    rows = [{"a": "1", "b": "x", "v": "new"}, {"a": "2", "b": "x", "v": "other"}]
    load_job(work, db, rows, "row.a ~ '-' ~ row.b", columns={"a": "{{ row.a | int }}"}, keep_input=True)
    assert db.select() == [{"a": 1, "b": "x", "v": "new"}, {"a": 2, "b": "x", "v": "other"}]


def test_a_key_in_lower_case_finds_the_users_row_in_any_case(work, db):
    db.execute("CREATE TABLE TBL (email TEXT PRIMARY KEY, v TEXT, name TEXT NOT NULL)")
    db.execute("INSERT INTO TBL VALUES ('Ann@x', 'old', 'Ann'), ('bo@x', 'old', 'Bo')")
    load_job(work, db, [{"email": "ann@X", "v": "1"}, {"email": "bo@x", "v": "2"}], "row.email | lower")
    assert [list(row.values()) for row in db.select()] == [["ann@X", "1", "Ann"], ["bo@x", "2", "Bo"]]


def test_a_table_that_has_a_key_column_goes_on_using_it(work, db):
    db.load([{"a": 1, "b": 2, "v": "old", "_key": "[1,2]"}], key="_key")
    load_job(work, db, [{"a": 1, "b": 2, "v": "new"}], "[row.a, row.b]")
    assert db.select() == [{"a": 1, "b": 2, "v": "new", "_key": "[1,2]"}]


@pytest.mark.parametrize("key", ["row.user.id", "'eu' ~ row.id", "row.id or row.user"])
def test_rows_that_no_column_can_match_halt_the_load(work, db, key):
    db.load([{"id": 1}])
    assert "{{ key }}" in load_job(work, db, [{"id": 1, "user": {"id": 1}}], key, code=3).err
    assert db.select() == [{"id": 1}]


def test_a_column_that_holds_the_key_matches_any_key(work, db):
    db.load([{"id": "eu1", "v": "old"}])
    load_job(work, db, [{"n": 1}], "'eu' ~ row.n", columns={"id": "{{ key }}", "v": "new"})
    assert db.select() == [{"id": "eu1", "v": "new"}]


def test_a_column_that_holds_part_of_a_key_is_not_the_key(work, db):
    columns = {"host": "{{ row.email | split('@') | last }}"}
    load_job(work, db, [{"email": "a@x"}, {"email": "b@x"}], "row.email", columns=columns)
    assert [row["host"] for row in db.select()] == ["x", "x"]


def test_two_keys_may_not_become_one_row(work, db):
    rows = [{"id": "1"}, {"id": "01"}]
    assert "'1' and '01'" in load_job(work, db, rows, "row.id", code=3, columns={"id": "{{ row.id | int }}"}).err


def test_an_update_needs_only_the_columns_that_change(db):
    db.execute("CREATE TABLE TBL (id INTEGER PRIMARY KEY, name TEXT NOT NULL, score INTEGER)")
    db.execute("INSERT INTO TBL VALUES (1, 'a', 1)")
    db.load([{"id": "1", "score": 5}, {"id": 2, "name": "b"}], [{"id": 1}], key="id")
    with pytest.raises(Halt, match=r"name.*Correct the rows"):
        db.load([{"id": 1, "score": 6}, {"id": 3, "score": 6}], key="id")
    assert [list(row.values()) for row in db.select()] == [[1, "a", 5], [2, "b", None]]


def test_a_table_is_found_in_any_case(db):
    db.execute("CREATE TABLE TBL (id INTEGER)")
    for _ in range(2):
        with closing(Table(db.url, db.base, db.name.upper(), None)) as table:
            table.load([{"id": 1}], "run", 1)
    assert db.select() == [{"id": 1}]


@pytest.mark.parametrize(("type_", "value"), [("NUMERIC", "+4915112345"), ("NUMERIC", "12E3"), ("STRING", "1.10")])
def test_sqlite_may_not_make_a_number_of_a_code(tmp_path, type_, value):
    db = Place("sqlite:///a.db", tmp_path)
    db.execute(f"CREATE TABLE TBL (v {type_})")
    db.load([{"v": "12"}, {"v": "1.5"}])
    with pytest.raises(Halt, match="would not keep"):
        db.load([{"v": value}])


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize("rule", ["IGNORE", "REPLACE"])
def test_a_sqlite_tables_own_conflict_rule_drops_no_row(tmp_path, rule, key):
    db = Place("sqlite:///a.db", tmp_path)
    db.execute(f"CREATE TABLE TBL (id INTEGER PRIMARY KEY, email TEXT UNIQUE ON CONFLICT {rule})")
    with pytest.raises(Halt, match=r"UNIQUE.*email"):
        db.load([{"id": 1, "email": "a"}, {"id": 2, "email": "a"}], key=key)


CHANGED = [
    ("timestamp", "2024-03-10T23:30:00-08:00"),
    ("timestamptz", "2024-03-10T01:02:03.123456189Z"),
    ("timestamp(0)", "2024-03-10T01:02:03.5"),
    ("date", "03/04/2024"),
    ("date", "2024-03-10T23:30:00"),
    ("date[]", ["2024-03-10", "today"]),
    ("money", Decimal("12.345")),
    ("cents", Decimal("12.345")),
    ("numeric(5,-2)", 12345),
    ("numeric(5,2)", "1e-5"),
    ("varchar(5)", "abc      "),
    ("integer", "x"),
    ("integer", Decimal("12.5")),
]
KEPT = [
    ("timestamp", "2024-03-10T23:30:00.50Z", "2024-03-10T23:30:00.500000"),
    ("timestamptz", "2024-03-10T23:30:00-08:00", "2024-03-11T07:30:00+00:00"),
    ("timestamptz", "infinity", "infinity"),
    ("time", "09:30", "09:30:00"),
    ("date", "", None),
    ("integer", "", None),
    ("integer", Decimal("12.0"), 12),
    ("numeric(5,2)", "1.5", Decimal("1.50")),
    ("money", "12.3", "$12.30"),
    ("boolean", "yes", True),
    ("varchar(5)", "", ""),
    ("bytea", "aGVsbG8=", "aGVsbG8="),
    ("jsonb", '{"a":1}', {"a": 1}),
    ("jsonb", "{not json", "{not json"),
    ("text[]", ["a,b", '"', "", None, 1], ["a,b", '"', "", None, "1"]),
    ("integer[]", "[[1],[2]]", [[1], [2]]),
    ("date[]", [], []),
    ("tstzrange", '["2024-03-10 00:00:00+00",)', '["2024-03-10 00:00:00+00",)'),
]


@pytest.mark.parametrize("key", [None, "id"])
def test_a_value_that_postgres_would_change_halts_with_its_row(pg, key):
    pg.execute("CREATE DOMAIN cents AS numeric(9,2)")
    for type_, value in CHANGED:
        pg.execute(f"DROP TABLE IF EXISTS TBL; CREATE TABLE TBL (id integer, v {type_})")
        row = "" if isinstance(value, list) else ' The row: {"id":2,'
        with pytest.raises(Halt, match=f"column 'v'.*output.columns.*{row}"):
            pg.load([{"id": 1, "v": None}, {"id": 2, "v": value}], key=key)
        assert pg.select() == []


def test_ordinary_values_go_into_the_users_postgres_types(pg):
    for type_, value, stored in KEPT:
        pg.execute(f"DROP TABLE IF EXISTS TBL; CREATE TABLE TBL (v {type_})")
        pg.load([{"v": value}])
        assert pg.select() == [{"v": stored}], type_


def test_postgres_says_which_rights_a_load_needs(pg):
    pg.load([{"n": 1}])
    pg.execute("CREATE ROLE TBL LOGIN; GRANT ALL ON TBL TO TBL")
    pg.url = pg.url.replace("postgres@", f"{pg.name}@")
    with pytest.raises(Halt, match=r"permission denied.*Grant"):
        pg.load([{"n": 2}])


@pytest.mark.parametrize("nothing", [None, ""])
def test_a_key_with_an_empty_part_is_still_one_row(work, db, nothing):
    db.execute("CREATE TABLE TBL (a INTEGER, b INTEGER, v TEXT)")
    for value in ("old", "new"):
        load_job(work, db, [{"a": 1, "b": nothing, "v": value}, {"a": 1, "b": 2, "v": value}], "[row.a, row.b]")
    assert [row["v"] for row in db.select()] == ["new", "new"]


def test_new_ids_are_written_back_to_the_table_that_was_read(work, api, db):
    db.execute("CREATE TABLE TBL (id INTEGER PRIMARY KEY, name TEXT NOT NULL, crm TEXT)")
    db.execute("INSERT INTO TBL VALUES (1, 'a', NULL)")
    api.handler = lambda request: (200, {"id": "c1"})
    columns = {"id": "{{ row.id | int }}", "crm": "{{ body.id }}"}
    read = {"database": db.url, "query": f"SELECT * FROM {db.name}", "key": "row.id"}
    output = {"database": db.url, "table": db.name, "columns": columns}
    work.job({"input": read, "request": {"url": api.url, "json": "{{ row }}"}, "output": output})
    run(work)
    assert db.select() == [{"id": 1, "name": "a", "crm": "c1"}]
