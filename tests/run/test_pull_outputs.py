"""Pulling into files, standard output and tables: exact values, and nothing doubled or lost by a crash."""

import gzip
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from decimal import Decimal

import psycopg
import pyarrow.parquet
import pytest
from feeds import OUTPUTS, ids, interrupt, items, landed, page_of, pull, run, source, sql
from harness import loads, wait_for
from python_calamine import CalamineWorkbook

LONG = Decimal("12345678901234567.89")
ROWS = [{"a": "00420", "b": 1}, {"a": "é\n😀", "b": 2}, {"b": 3, "c": {"n": [LONG]}}]
NESTED = '{"n":[12345678901234567.89]}'
GRID = [["a", "b", "c"], ["00420", 1, None], ["é\n😀", 2, None], [None, 3, NESTED]]


def read_back(work, name):
    path = work.path / name
    if name.endswith(".parquet"):
        table = pyarrow.parquet.read_table(path)
        return [table.column_names, *(list(row.values()) for row in table.to_pylist())]
    if name.endswith(".xlsx"):
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        return [[cell or None for cell in row] for row in sheet.to_python()]
    rows = work.csv(name)
    return [list(rows[0]), *([row["a"] or None, int(row["b"]), row["c"] or None] for row in rows)]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_a_field_that_appears_on_a_late_page_gets_its_column(work, api, name):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api), {"file": name})
    run(work)
    assert read_back(work, name) == GRID


def test_standard_output_holds_the_rows_and_nothing_else(work, api):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api), {"file": "-"})
    assert [loads(line) for line in run(work).out.splitlines()] == ROWS


def test_a_reader_that_leaves_ends_an_endless_pull(work, api):
    api.handler = lambda request: (200, {"data": items(50, first=request.number * 50), "next": request.number})
    pull(work, source(api), {"file": "-"})
    command = [sys.executable, "-m", "rowferry", "run", "job.yaml"]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with subprocess.Popen(command, cwd=work.path, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert loads(process.stdout.readline())["id"] == 50
            process.stdout.close()
            assert process.wait(120) == 3
        finally:
            process.kill()
        assert b"BrokenPipeError" not in process.stderr.read()


def test_incremental_runs_add_to_gzip_and_widen_csv(work, api):
    rows = items(2)
    api.handler = lambda request: page_of(rows, request)
    streams = {name: source(api, incremental={"cursor": "row.at"}) for name in ("jsonl.gz", "csv")}
    pull(work, {"streams": streams}, {"file": "out.{{ stream }}"})
    run(work)
    rows.append(items(1, first=3)[0] | {"late": LONG})
    run(work)
    assert [loads(line) for line in gzip.decompress((work.path / "out.jsonl.gz").read_bytes()).splitlines()] == rows
    assert [(row["id"], row["late"]) for row in work.csv("out.csv")] == [("1", ""), ("2", ""), ("3", str(LONG))]


def test_an_incremental_job_refuses_a_file_that_cannot_be_added_to(work, api):
    pull(work, source(api, incremental={"cursor": "row.at"}), {"file": "out.xlsx"})
    assert "or a table" in run(work, code=2).err
    assert not api.requests


def test_a_source_that_fails_leaves_the_old_file(work, api):
    old = work.write("out.jsonl", '{"id": "old"}\n')
    pull(work, source(api))
    for handler in (lambda request: 500, lambda request: 500 if request.query else page_of(items(4), request)):
        api.handler = handler
        run(work, code=3)
        assert old.read_text() == '{"id": "old"}\n'
    api.handler = lambda request: page_of(items(4), request)
    run(work, "resume")
    run(work, "resume")
    assert landed(work) == ids(4)
    assert sorted(path.name for path in work.path.iterdir()) == [".rowferry", "job.yaml", "out.jsonl"]


def test_a_kill_while_the_file_is_written_doubles_and_loses_nothing(work, api):
    rows = items(2)
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api, incremental={"cursor": "row.at"}))
    run(work)
    rows += items(3, first=3)
    staged = work.path / ".out.jsonl.job.yaml.part"
    os.mkfifo(staged)  # to open it blocks, with the new rows read and none of them in the output
    process = work.start("run", "job.yaml")
    wait_for(lambda: len(api.requests) == 3 and sql(work.store(), "SELECT 1 FROM partitions WHERE status = 'done'"))
    process.kill()
    assert process.finish().code == -signal.SIGKILL
    staged.unlink()
    staged.write_text('{"id": 1}\n{"id"')
    run(work)
    assert landed(work) == ids(5)
    assert not list(work.path.glob(".out.jsonl*"))


def test_a_table_is_created_widened_and_upserted(work, api):
    rows = [*ROWS, {"b": 1, "a": "again"}]
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api, key="row.b"), "table")
    run(work)
    run(work)
    found = sql(work.path / "out.db", "SELECT a, b, c FROM items ORDER BY b")
    assert found == [("again", 1, None), ("é\n😀", 2, None), (None, 3, NESTED)]


def test_a_kill_between_a_tables_commit_and_our_own_doubles_nothing(work, api):
    """The table's lock holds the load back until the test has the run's store locked in turn."""
    api.handler = lambda request: page_of(items(4), request)
    pull(work, source(api), "table")
    with closing(sqlite3.connect(work.path / "out.db", isolation_level=None)) as table:
        table.execute("CREATE TABLE items (id INTEGER)")
        table.execute("BEGIN IMMEDIATE")
        process = work.start("run", "job.yaml")
        wait_for(lambda: len(api.requests) == 2)
        store = work.store()
        wait_for(lambda: sql(store, "SELECT 1 FROM partitions WHERE status = 'done'"))
        with closing(sqlite3.connect(store, timeout=60, isolation_level=None)) as ours:
            ours.execute("BEGIN IMMEDIATE")
            table.execute("COMMIT")
            wait_for(lambda: landed(work, "table"))
            process.kill()
            process.finish()
    run(work, "resume")
    assert landed(work, "table") == ids(4)
    assert work.summary()["succeeded"] == 4


def test_rows_that_cannot_be_shaped_fail_and_the_rest_land(work, api):
    api.handler = lambda request: page_of([{"id": "1"}, {"id": "x"}, {"id": "3"}], request)
    pull(work, source(api), OUTPUTS["file"] | {"columns": {"id": "{{ row.id | int }}"}})
    run(work, code=1)
    run(work, "export", "--only", "failed", "-o", "failed.jsonl")
    assert (landed(work), landed(work, "failed.jsonl")) == ([1, 3], ["x"])


def test_postgresql_as_target_across_a_kill_and_then_as_source(work, api, postgres_url):
    rows = items(8)
    rows[-1]["extra"] = {"n": LONG}
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api), {"database": postgres_url, "table": "items"})
    interrupt(work, api, lambda request: request.query.get("page") == "4")
    run(work, "resume")
    query = "SELECT id, extra FROM items WHERE :state IS NULL OR id >= :state"
    pull(work, {"database": postgres_url, "query": query, "incremental": {"cursor": "row.id"}})
    run(work)
    with psycopg.connect(postgres_url) as db:
        db.execute("INSERT INTO items (id) VALUES (9)")
    run(work)
    assert landed(work) == ids(9)
    assert [row["extra"] for row in work.jsonl("out.jsonl") if row["extra"]] == [{"n": LONG}]


@pytest.mark.parametrize(("names", "table"), [(("eu", "us"), "items"), (("Items", "items"), "{{ stream }}")])
def test_keyed_streams_share_a_table_only_with_the_stream_in_the_key(work, api, names, table):
    api.handler = lambda request: page_of(items(1), request)
    streams, output = {name: source(api) for name in names}, OUTPUTS["table"] | {"table": table}
    pull(work, {"streams": streams, "key": "row.id"}, output)
    assert "`stream` in every key" in run(work, code=2).err
    assert not api.requests
    pull(work, {"streams": streams, "key": "[stream, row.id]"}, output)
    run(work)
    run(work)
    assert landed(work, "table") == [1, 1]


def test_a_connectors_keyed_streams_may_not_share_a_table(work):
    streams = [{"name": name, "json_schema": {}, "supported_sync_modes": ["full_refresh"]} for name in "ab"]
    work.write(
        "source.py", f"import json; print(json.dumps({ ({'type': 'CATALOG', 'catalog': {'streams': streams}}) }))"
    )
    pull(work, {"airbyte": {"command": [sys.executable, "source.py"]}, "key": "row.id"}, "table")
    assert "'a' and 'b' would share the table" in run(work, code=2).err
