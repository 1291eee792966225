"""Loads into databases that others use too, with their keys, policies, views, sequences and poolers."""

import sqlite3
from contextlib import closing
from decimal import Decimal

import psycopg
import pytest

from rowferry.core.errors import Halt, JobError
from rowferry.sql.table import Table, read_query


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/a.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


def execute(url, *statements):
    is_sqlite = url.startswith("sqlite")
    with closing(sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url)) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
    return rows


@pytest.fixture
def load(tmp_path, unique):
    positions = iter(range(1, 100))

    def load(url, rows, key=None):
        with closing(Table(url, tmp_path, "t", key)) as table:
            table.load(rows, unique, next(positions))

    return load


@pytest.mark.parametrize(("first", "code"), [("007", 3), ("7", 0)])
def test_two_keys_that_become_one_halt_however_far_apart(work, url, first, code):
    filler = "".join(f"{number},x\n" for number in range(100, 30_000))
    work.write("a.csv", f"id,name\n{first},first\n{filler}7,second\n")
    columns = {"id": "{{ row.id | int }}", "name": {"from": "name"}}
    work.job(
        {"input": {"file": "a.csv", "key": "row.id"}, "output": {"database": url, "table": "t", "columns": columns}}
    )
    for command in ("run", "resume"):
        done = work.run(command, "job.yaml")
        assert done.code == code
        assert ("'007' and '7' would be one row" in done.err) == bool(code)
    assert execute(url, "SELECT name FROM t WHERE id = 7") == [("first" if code else "second",)]


def test_partial_updates_of_one_key_both_apply(url, load):
    execute(url, "CREATE TABLE t (id int PRIMARY KEY, name text, stock int, note text)")
    load(url, [{"id": 1, "name": "a", "note": "x"}, {"id": 1, "stock": 3, "note": None}], "id")
    assert execute(url, "SELECT * FROM t") == [(1, "a", 3, None)]


def test_an_orphan_halts_but_a_row_may_come_before_its_parent(url, load):
    execute(url, "CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t)")
    load(url, [{"id": 1, "boss": 2}, {"id": 2, "boss": None}])
    with pytest.raises(Halt, match="(?i)foreign key"):
        load(url, [{"id": 3, "boss": 9}])
    assert execute(url, "SELECT count(*) FROM t") == [(2,)]


@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_replace_never_reaches_another_table(url, load, tmp_path, action):
    execute(url, "CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t ON DELETE CASCADE)")
    load(url, [{"id": 1}])
    with closing(Table(url, tmp_path, "t", None)) as table:
        table.replace([[{"id": 2}]], "first")
        execute(url, f"CREATE TABLE child (id int REFERENCES T ON DELETE {action})", "INSERT INTO child VALUES (2)")
        with pytest.raises(JobError, match="change rows of 'child'"):
            table.replace([[{"id": 2}]], "second")
    assert execute(url, "SELECT * FROM child") == [(2,)]


def test_floats_keep_their_digits_whatever_the_server_prefers(postgres_url, unique, tmp_path):
    execute(postgres_url, f"ALTER DATABASE {unique} SET extra_float_digits = 0")
    (page,) = read_query(postgres_url, tmp_path, "SELECT 0.1::float8 + 0.2::float8 AS sum", None)
    assert page.rows == [{"sum": Decimal("0.30000000000000004")}]


def test_real_halts_rather_than_round(postgres_url, load):
    execute(postgres_url, "CREATE TABLE t (v real)")
    load(postgres_url, [{"v": value} for value in (Decimal("0.1"), "19.990", 16_777_216, "1.2345678", 0, None)])
    for value in (16_777_217, Decimal("1234567.89"), "0.123456789", "1e-60", "1e+60"):
        with pytest.raises(Halt, match="is real, which would not keep"):
            load(postgres_url, [{"v": value}])


def test_a_published_table_takes_updates(postgres_url, load):
    execute(postgres_url, "CREATE PUBLICATION feed FOR ALL TABLES")
    load(postgres_url, [{"id": 1, "v": "old"}], "id")
    load(postgres_url, [{"id": 1, "v": "new"}], "id")
    assert execute(postgres_url, "SELECT * FROM t") == [(1, "new")]


def test_row_security_decides_which_rows_load(postgres_url, unique, load):
    execute(
        postgres_url,
        "CREATE TABLE t (id int)",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY small ON t USING (id < 10)",
        f"CREATE USER {unique}",
        f"GRANT CREATE ON SCHEMA public TO {unique}",
        f"GRANT SELECT, INSERT ON t TO {unique}",
    )
    as_user = postgres_url.replace("postgres@", f"{unique}@")
    load(as_user, [{"id": 1}])
    with pytest.raises(Halt, match="row-level security"):
        load(as_user, [{"id": 10}])
    assert execute(postgres_url, "SELECT * FROM t") == [(1,)]


def test_no_setting_is_left_to_a_poolers_next_client(pooled_url, load, tmp_path):
    changed = "SELECT name, setting FROM pg_settings WHERE name ~ 'timeout|digits|Style' ORDER BY 1"
    before = execute(pooled_url, changed)
    load(pooled_url, [{"id": 1}], "id")
    assert execute(pooled_url, changed) == before
    assert [page.rows for page in read_query(pooled_url, tmp_path, "SELECT * FROM t", None)] == [[{"id": 1}]]


def test_a_column_is_made_when_it_first_has_a_value(postgres_url, load):
    load(postgres_url, [{"id": 1, "score": None}])
    execute(postgres_url, "CREATE VIEW everything AS SELECT * FROM t")
    load(postgres_url, [{"id": 2, "score": 5}])
    assert execute(postgres_url, "SELECT * FROM t ORDER BY id") == [(1, None), (2, 5)]


@pytest.mark.parametrize("kind", ["serial", "int GENERATED ALWAYS AS IDENTITY"])
def test_the_ending_gives_the_setval_for_loaded_ids(work, postgres_url, kind):
    execute(postgres_url, f'CREATE TABLE "My T" ("Id" {kind} PRIMARY KEY, name text)')
    work.job({"input": {"file": "a.csv"}, "output": {"database": postgres_url, "table": "My T", "mode": "append"}})
    work.write("a.csv", "name\nAda\n")
    assert "setval" not in work.run("run", "job.yaml").err
    work.write("a.csv", "Id,name\n40,Bob\n")
    execute(postgres_url, work.run("run", "job.yaml").err.splitlines()[-1])
    assert execute(postgres_url, 'INSERT INTO "My T" DEFAULT VALUES RETURNING "Id"') == [(41,)]
