"""What the commands show and advise is true, and following it does what was meant."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from rowferry.core.errors import nearest


@pytest.fixture
def query(work):
    with closing(sqlite3.connect(work.path / "in.db")) as db:
        db.executescript("CREATE TABLE people (id, age); INSERT INTO people VALUES (1, '36'), (2, 'old')")
    return lambda sql, **more: {"database": "sqlite:///in.db", "query": sql, **more}


def test_a_local_query_is_rehearsed(work, api, query):
    request = {"url": api.url, "json": {"age": "{{ row.age | int }}"}}
    work.job({"input": query("SELECT * FROM people WHERE id = 1"), "request": request})
    assert "is valid: 1 row" in work.run("validate", "job.yaml").err
    assert work.run("run", "job.yaml", "--dry-run").code == 0
    work.job({"input": query("SELECT * FROM people"), "request": request})
    checked, shown = work.run("validate", "job.yaml"), work.run("run", "job.yaml", "--dry-run")
    assert '{"age":36}' in shown.out
    for done in (checked, shown):
        assert done.code == 2
        assert '"id":2' in done.err
    assert not api.requests


def test_an_incremental_query_is_rehearsed_from_its_start(work, query):
    source = query("SELECT id FROM people WHERE id >= :state", incremental={"cursor": "row.id", "start": 2})
    work.job({"input": source, "output": {"file": "out.jsonl"}})
    assert work.run("run", "job.yaml", "--dry-run").out == '{"id":2}\n'


def test_after_a_syntax_error_the_advice_loads_the_corrected_query(work, query):
    work.job({"input": query("SELEC id FROM people"), "output": {"file": "out.jsonl"}})
    assert "syntax error" in work.run("validate", "job.yaml").err
    said = work.run("run", "job.yaml").err
    assert "rowferry run job.yaml" in said
    assert "rowferry resume" not in said
    assert "runs again from its first row" in work.run("run", "job.yaml").err
    work.job({"input": query("SELECT id FROM people"), "output": {"file": "out.jsonl"}})
    assert work.run("run", "job.yaml").code == 0
    assert work.jsonl("out.jsonl") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    ("name", "known", "is_suggested"),
    [
        ("hmac_sha256", "sha256", False),
        ("sha512", "sha256", False),
        ("b64decode", "b64encode", False),
        ("tokens_per_minute", "requests_per_minute", False),
        ("requests_per_day", "requests_per_hour", False),
        ("aws", "basic", False),
        ("request_per_minute", "requests_per_minute", True),
        ("rateLimit", "rate_limit", True),
        ("baerer", "bearer", True),
    ],
)
def test_only_a_misspelling_gets_a_suggestion(name, known, is_suggested):
    assert bool(nearest(name, [known])) == is_suggested


def run_with(work, redirection):
    command = ["sh", "-c", f'"$0" -m rowferry run job.yaml {redirection}', sys.executable]
    return subprocess.run(command, cwd=work.path, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_run_needs_no_standard_stream(work, closed):
    work.write("a.csv", "id\n1\n")
    work.job({"input": {"file": "a.csv"}, "output": {"file": "out.jsonl"}})
    assert run_with(work, closed).returncode == 0
    assert work.jsonl("out.jsonl") == [{"id": "1"}]


def test_rows_for_a_closed_output_wait_for_the_next_run(work):
    work.write("a.csv", "id\n1\n")
    work.job({"input": {"file": "a.csv"}, "output": {"file": "-"}})
    halted = run_with(work, ">&-")
    assert halted.returncode == 3
    assert "Standard output is closed" in halted.stderr
    assert run_with(work, "2>&-").stdout == '{"id":"1"}\n'


def test_a_closed_input_is_not_an_empty_one(work):
    work.job({"input": {"file": "-", "format": "csv"}, "output": {"file": "out.jsonl"}})
    assert run_with(work, "<&-").returncode == 2
