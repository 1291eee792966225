"""What any release has stored opens, whole: crashed runs, memories, positions and tokens."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from feeds import sql
from harness import Work
from stored.make import PULLED, environment

import rowferry
from rowferry.core.protocols import Clock
from rowferry.job.job import Job
from rowferry.run.options import Options
from rowferry.run.services import Services
from rowferry.run.start import start
from rowferry.state import schema

SAVED = sorted(Path(__file__).parents[1].glob("stored/format-*"))
THIRD = {"id": 3, "at": "2024-01-03T00:00:00Z"}
DYING = """
import os, sys
from rowferry.cli.main import main
from rowferry.state.database import Sqlite

steps_left = int(sys.argv.pop(1))

def step(*_):
    global steps_left
    steps_left -= 1
    if not steps_left:
        os._exit(9)

write = Sqlite.write
Sqlite.write = lambda *given, **more: (step(), write(*given, **more))[1]
sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and step())
main()
"""
"""The command, which dies before its Nth commit, rename or deletion."""


def restore(project: Path, work, api):
    shutil.copytree(project, work.path, dirs_exist_ok=True)
    (work.path / "home").rename(work.path / ".rowferry")
    api.handler = lambda request: (201, {"id": f"later-{request.json['id']}"})
    return lambda *arguments, **env: work.run(*arguments, env=environment(api) | env)


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def run(request, work, api):
    return restore(request.param / "sending", work, api)


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def sync(request, work, api):
    return restore(request.param / "syncing", work, api)


def test_the_current_format_has_been_saved():
    assert SAVED[-1].name == f"format-{schema.VERSION}"


def test_a_crashed_run_is_resumed(run, work, api):
    status = json.loads(run("status", "--json").out)
    assert [status[name] for name in ("succeeded", "failed", "unknown", "unprocessed")] == [1, 1, 2, 2]
    assert run("resume", "--retry", "failed").code == 1
    assert sorted(request.json["id"] for request in api.requests) == ["02", "05", "06"]
    assert [row["new"] for row in work.csv("ids.csv")] == ["new-01", "later-02", "later-05", "later-06"]
    assert (run("run", "keyed.yaml").code, len(api.requests)) == (1, 3)


def test_rows_sent_without_a_key_are_still_known(run, api):
    assert run("run", "keyless.yaml").code == 2
    assert run("run", "keyless.yaml", "--skip-sent").code == 1  # 03 is still unknown
    assert [request.json["id"] for request in api.requests] == ["02"]


def test_a_position_and_its_boundary_are_still_known(run, work, api):
    api.handler = lambda request: (200, [PULLED[1], THIRD])
    assert run("run", "pull.yaml").code == 0
    assert [request.query for request in api.requests] == [{"since": "2024-01-02T00:00:00Z"}]
    assert [row["id"] for row in work.jsonl("pulled.jsonl")] == [1, 2, 3]


def test_each_parents_position_is_still_known(sync, work, api):
    repos = [{"owner": {"login": login, "followers": 2}} for login in ("ada", "bob")]
    api.handler = lambda request: (
        200,
        repos if request.path.endswith("repos") else [row | {"of": request.path[-3:]} for row in (PULLED[1], THIRD)],
    )
    assert sync("run", "parents.yaml").code == 0
    assert [request.query for request in api.requests[1:]] == [{"since": PULLED[1]["at"]}] * 2
    assert sql(work.path / "out.sqlite", "SELECT id FROM items ORDER BY id") == [(1,), (1,), (2,), (2,), (3,), (3,)]


def test_a_pull_that_was_killed_goes_on_from_its_page(sync, work, api):
    api.handler = lambda request: (200, {"data": [THIRD]})
    assert sync("resume", "midway.yaml").code == 0
    assert [request.query for request in api.requests] == [{"page": "2"}]
    assert [row["id"] for row in work.jsonl("paged.jsonl")] == [1, 2, 3]


def test_a_request_in_doubt_goes_again_with_its_idempotency_key(sync, work, api):
    saved_at = json.loads(next(work.path.glob(".rowferry/runs/*/run.json")).read_bytes())["created_at"]
    options = Options(services=Services(Clock(time.monotonic, lambda: saved_at + 60)))  # while the key still holds
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HTTP_PROXY", api.url)
        summary = asyncio.run(start(Job.load(work.path / "killed.yaml", environment(api)), options))
    assert (summary.state, summary.succeeded) == ("completed", 6)
    assert [request.json["id"] for request in api.requests] == ["03", "04", "05", "06"]
    assert api.requests[0].headers["Idempotency-Key"] == (work.path / "key.txt").read_text()
    assert [row["new"] for row in work.csv("ids.csv")][1:3] == ["new-02", "later-03"]


def test_a_rotated_token_is_still_used_and_unchanged_rows_are_still_skipped(sync, work, api):
    api.handler = lambda request: (200, {"access_token": "another-access-token"})
    work.write("rows.csv", (work.path / "rows.csv").read_text() + "07\n")
    assert sync("run", "token.yaml").code == 0
    token, put = api.requests
    assert (token.form["refresh_token"], put.path[-7:]) == ("second-refresh-token", "/put/07")


def test_a_kill_at_any_step_of_the_migration_harms_nothing(tmp_path, api, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", api.url)
    for step in range(1, 200):
        with Work(tmp_path / str(step)) as work:
            restore(SAVED[0] / "sending", work, api)
            command = [sys.executable, "-c", DYING, str(step), "state", "keyed.yaml"]
            code = subprocess.run(command, cwd=work.path, env=environment(api), capture_output=True).returncode
            api.requests.clear()
            summary = rowferry.run(work.path / "keyed.yaml", env=environment(api))
            assert (summary.succeeded, summary.failed, summary.unknown) == (3, 1, 2), step
            assert [request.json["id"] for request in api.requests] == ["05", "06"]
            assert [row["new"] for row in work.csv("ids.csv")] == ["new-01", "later-05", "later-06"]
        if code != 9:
            break
    assert code == 0 and step > 15


def test_a_run_in_a_clusters_schema_is_migrated_and_its_schema_dropped(work, api, postgres_url):
    psycopg = pytest.importorskip("psycopg")
    run = restore(SAVED[0] / "sending", work, api)
    (label,) = [path for path in work.path.rglob("run.json") if '"keyed.yaml"' in path.read_text()]
    name = "rowferry_" + label.parent.name.lower().replace("-", "_")
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute(f"CREATE SCHEMA {name}; SET search_path = {name}; CREATE TABLE format AS SELECT 1 AS version")
        move_tables(label.with_name("run.db"), db)
        label.write_text(json.dumps(json.loads(label.read_bytes()) | {"lanes": 1}))
        assert "ROWFERRY_DATABASE_URL" in run("status", "keyed.yaml").err
        status = json.loads(run("status", "keyed.yaml", "--json", ROWFERRY_DATABASE_URL=postgres_url).out)
        assert [status[name] for name in ("succeeded", "failed", "unknown", "unprocessed")] == [1, 1, 2, 2]
        assert not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [name]).fetchall()


def move_tables(path: Path, db) -> None:
    """A run of format 1 had the same tables in either database."""
    for (table,) in sql(path, "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"):
        types = {"BLOB": "BYTEA", "INTEGER": "BIGINT"}
        columns = [f"{row[1]} {types.get(row[2], row[2])}" for row in sql(path, f"PRAGMA table_info({table})")]
        db.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
        for row in sql(path, f"SELECT * FROM {table}"):
            db.execute(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)
    path.unlink()


def test_a_later_format_is_refused(run, work, api):
    for path in work.path.glob(".rowferry/pull*.db"):
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 1000")
    refused = run("run", "pull.yaml")
    assert (refused.code, api.requests) == (2, [])
    assert "newer rowferry" in refused.err
