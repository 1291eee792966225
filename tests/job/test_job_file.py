"""The job file's errors, YAML and limits, its JSON Schema, and the command's options for people and programs."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import rowferry

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))
START = "input:\n  file: a.csv\nrequest:\n  url: http://127.0.0.1:1/\n"


@pytest.fixture(autouse=True)
def data(work):
    work.write("a.csv", "id\n1\n2\n")


@pytest.mark.parametrize(
    ("rest", "line", "message"),
    [
        ("  heders: {}", 5, "request.heders: unknown key. Did you mean 'headers'?"),
        ("  zzz: 1", 5, "The keys here are: url, method"),
        ("execution:\n  timeout:\n    read_secs: 1", 7, "Did you mean 'read_seconds'?"),
        ("  rules:\n    - {if: 'true', then: fail}\n    - {if: 'true', then: abort}", 7, "not one of: fail, retry"),
        ("  rules:\n    - then: fail", 6, "`if` is missing"),
        ("  url: http://127.0.0.1:2/", 5, "given twice"),
        ("  json:\n    zip: 00420", 6, "starts with a zero"),
        ("  json:\n    n: 0x1F", 6, "in quotes"),
        ("  json:\n    id: {{ row.id }}", 6, "needs quotes"),
        ("  json:\n    id: {{ row.id }}-x", 6, "needs quotes"),
        ("  json:\n    id: {value: '{{ row.id }}'}", 6, "\"{{ {'value': row.id} }}\""),
        ("  json:\n    id: {value: {from: amt}}", 6, "\"{{ {'value': row['amt']} }}\""),
        ("  json:\n    id: {value: [{a: {from_column: amt}}]}", 6, "would not be read as a column"),
        ('  json: \'{"a": "{{ row.id }}"}\'', 5, "one JSON string"),
        ("  json:\n    id: '{{ row.id | int(default=0) }}'", 6, "(row.COLUMN or 0) | int"),
        ("  json:\n    id: '{{ rwo.id }}'", 6, "Did you mean 'row'?"),
        ("  json:\n    id: '{{ id }}'", 6, "write row.id"),
        ("  json:\n    id: '{{ row.id | nubmer }}'", 6, "Did you mean 'number'?"),
        ("  json:\n    id: '{{ row.id | }}'", 6, "not a valid expression"),
        ("  json:\n    id: '{{ row.id }'", 6, "not a valid expression"),
        ("  json:\n    id: '{{ env.NO_SUCH_NAME }}'", 6, "env.NO_SUCH_NAME is not set"),
        ("  json: {}\n  form: {}", 3, "cannot be used together"),
        ("  json: !!python/object:os.system x", 5, "not supported"),
        ("  json: *nothing", 5, "not valid YAML"),
        ("\tjson: {}", 5, "spaces, not tabs"),
        ("  method: FETCH", 5, "one of: GET"),
        ("  idempotent: yes", 5, "expected true or false"),
        ("  headers: [a]", 5, "expected a mapping"),
        ("execution:\n  concurrency: 1001", 6, "1000"),
        ("execution:\n  concurrency: four", 6, "expected a whole number"),
        ("retry:\n  max_attempts: 0", 6, ">= 1"),
        ("retry:\n  max_backoff_seconds: soon", 6, "30s, 5m"),
        ("  json:\n    a:\u00a01\n    b: 2", 7, "no-break spaces"),
        ("version: 2", 5, "not one of: 1"),
        ("---\ninput: {}", 5, "document"),
    ],
)
def test_an_error_names_the_line_and_the_way_out(work, rest, line, message):
    with pytest.raises(rowferry.JobError) as raised:
        rowferry.validate(work.job(START + rest + "\n"))
    assert str(raised.value).startswith(f"job.yaml, line {line}: ")
    assert message in str(raised.value)


def test_errors_inside_named_streams(work):
    job = "input:\n  streams:\n    a: {file: a.csv}\n    b:\n      fiel: a.csv\noutput: {file: o.csv}\n"
    with pytest.raises(rowferry.JobError, match="line 5: input.streams.b.fiel: .*'file'"):
        rowferry.validate(work.job(job))


BOMB = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a job is a mapping"),
        ("id,name\n1,Ada\n", "a job is a mapping"),
        ("input: {file: a.csv}", "go nowhere"),
        (b"input: caf\xe9", "not UTF-8"),
        ("input: \0", "not valid YAML"),
        ("#" * 1_000_001, "1 MB at most"),
        ("a: " + "[" * 60 + "]" * 60, "50 levels"),
        ("a: &a [*a]", "50 levels"),
        ("a0: &a0 x\n" + BOMB, "200,000 values"),
        ("%YAML 1.3\n---\na: 1", "YAML"),
        (START + "  json: !!int x", "quotes"),
        (START + "  json: 1e99999999999999999999", "quotes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_job_is_refused(work, content, message):
    with pytest.raises(rowferry.JobError, match=message):
        rowferry.validate(work.write("job.yaml", content))


def test_a_syntax_error_does_not_quote_a_credential(work):
    done = work.run("run", work.job(START + '  auth: {bearer: "s3cr3t-value}\n'))
    assert done.code == 2 and "line" in done.err and "s3cr3t" not in done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_1_2(work, api, encoding):
    body = """
    a: [no, on, 12:30, 2024-03-10, "007", ~, TRUE, 1.10, 12345678901234567.89, "\\ud83d\\ude00"]
    b: &b {1: é, x: 1}
    c: {<<: *b, x: 2}
    """
    text = START.replace("http://127.0.0.1:1", api.url) + "  json:" + body
    rowferry.run(work.write("job.yaml", text.replace("\n", "\r\n").encode(encoding)))
    assert api.requests[0].json == {
        "a": [
            "no",
            "on",
            "12:30",
            "2024-03-10",
            "007",
            None,
            True,
            Decimal("1.10"),
            Decimal("12345678901234567.89"),
            "😀",
        ],
        "b": {"1": "é", "x": 1},
        "c": {"1": "é", "x": 2},
    }


def test_a_section_may_be_empty(work):
    assert (
        rowferry.validate(work.job(START + "  headers:\n    # A: b\n  rules:\nexecution:\n  timeout:\nretry:\n")) == 2
    )


def test_a_file_that_asks_for_yaml_1_1_gets_its_booleans(work):
    assert "[true,false]" in work.run("run", work.job(f"%YAML 1.1\n---\n{START}  json: [yes, no]"), "--dry-run").out


def test_text_that_standard_output_cannot_encode(work):
    done = work.run("run", work.job(START + "  json: 李"), "--dry-run", env={"PYTHONIOENCODING": "cp1252"})
    assert (done.code, done.out.count("POST")) == (0, 2)


def test_paths_are_relative_to_the_job(work):
    work.job({"input": {"file": "../a.csv"}, "output": {"file": "out.jsonl"}}, "jobs/copy.yaml")
    assert work.run("run", "jobs/copy.yaml").code == 0
    assert work.jsonl("jobs/out.jsonl") == [{"id": "1"}, {"id": "2"}]


def test_the_schema_accepts_the_examples_and_refuses_mistakes(work):
    schema, load = json.loads(work.run("schema").out), YAML(typ="safe", pure=True).load
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert EXAMPLES
    for path in EXAMPLES:
        validator.validate(load(path))
    for mistake in ("  heders: {}", "execution: {concurrency: 0}", "  rules: [{if: a, then: abort}]"):
        assert not validator.is_valid(load(START + mistake))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("re", "plain,report plain,resume"), ("run --sk", "plain,--skip-invalid plain,--skip-sent"), ("run j", "file,j")],
)
def test_shell_completion(work, typed, offered):
    env = {"_ROWFERRY_COMPLETE": "bash_complete", "COMP_WORDS": f"rowferry {typed}"}
    assert work.run(env=env | {"COMP_CWORD": str(len(typed.split()))}).out.split() == offered.split()


def test_json_is_all_that_standard_output_holds(work, api):
    api.handler = lambda request: 400 if request.number == 1 else 200
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url, "json": "{{ row }}"}})
    assert json.loads(work.run("validate", "job.yaml", "--json").out)["rows"] == 2
    done = work.run("run", "job.yaml", "--json")
    assert (done.code, json.loads(done.out)) == (1, work.summary())
    assert json.loads(work.run("status", "--json").out) == work.summary()
    assert json.loads(work.run("resume", "--retry", "failed", "--json").out)["succeeded"] == 2


def test_verbose_shows_the_attempts_that_were_retried(work, api):
    api.handler = lambda request: (503, "warming up") if request.number % 3 == 1 else 200
    request = {"method": "PUT", "url": api.url}
    work.job({"input": {"file": "a.csv"}, "request": request, "retry": {"initial_backoff_seconds": 0}})
    assert "warming up" not in work.run("run", "job.yaml").err
    assert "warming up" in work.run("run", "job.yaml", "--verbose").err


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_says_no(work, api, no_color):
    execution = {"rate_limit": {"requests_per_second": 4}}  # long enough for the live display to be drawn
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url}, "execution": execution})
    screen, terminal = pty.openpty()
    env = {"PATH": os.environ["PATH"], "TERM": "xterm-256color", "NO_COLOR": no_color}
    command, shown = [sys.executable, "-m", "rowferry", "run", "job.yaml"], b""
    with subprocess.Popen(command, cwd=work.path, env=env, stderr=terminal), open(screen, "rb", 0) as file:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that it is closed
            while piece := file.read(4096):
                shown += piece
    assert b"2 succeeded" in shown
    assert bool(re.search(rb"\x1b\[(\d+;)*[39]\d[;m]", shown)) == (not no_color)
