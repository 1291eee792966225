"""What an earlier release stored opens, whole: a crashed run, and three jobs' memories."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from stored.make import PULLED, environment

from rowferry.state import directory, memory, run_store

SAVED = sorted(Path(__file__).parents[1].glob("stored/format-*"))


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def run(request, work, api):
    shutil.copytree(request.param, work.path, dirs_exist_ok=True)
    (work.path / "home").rename(work.path / ".rowferry")
    api.handler = lambda request: (201, {"id": f"later-{request.json['id']}"})
    return lambda *arguments: work.run(*arguments, env=environment(api))


def test_the_current_format_has_been_saved():
    assert SAVED[-1].name == f"format-{max(directory.FORMAT_VERSION, run_store.VERSION, memory.VERSION)}"


def test_a_crashed_run_is_resumed(run, work, api):
    status = json.loads(run("status", "--json").out)
    assert [status[name] for name in ("succeeded", "failed", "unknown", "unprocessed")] == [1, 1, 2, 2]
    assert run("resume", "--retry", "failed").code == 1
    assert sorted(request.json["id"] for request in api.requests) == ["02", "05", "06"]
    assert [row["new"] for row in work.csv("ids.csv")] == ["new-01", "later-02", "later-05", "later-06"]
    assert (run("run", "keyed.yaml").code, len(api.requests)) == (1, 3)


def test_rows_sent_without_a_key_are_still_known(run, api):
    assert run("run", "keyless.yaml").code == 2
    assert run("run", "keyless.yaml", "--skip-sent").code == 0
    assert [request.json["id"] for request in api.requests] == ["02"]


def test_a_position_and_its_boundary_are_still_known(run, work, api):
    api.handler = lambda request: (200, [PULLED[1], {"id": 3, "at": "2024-01-03T00:00:00Z"}])
    assert run("run", "pull.yaml").code == 0
    assert [request.query for request in api.requests] == [{"since": "2024-01-02T00:00:00Z"}]
    assert [row["id"] for row in work.jsonl("pulled.jsonl")] == [1, 2, 3]


def test_a_later_format_is_refused(run, work, api):
    for path in work.path.glob(".rowferry/pull*.db"):
        with closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 1000")
    refused = run("run", "pull.yaml")
    assert (refused.code, api.requests) == (2, [])
    assert "newer rowferry" in refused.err
