"""A file sent to an API: the window, the preflight, the run directory, and running a job a second time."""

import csv
import json
import os
import re
import select
import subprocess
import sys
import threading

import pytest
from harness import DROP, HANG, Api, wait_for
from sending import Hold, counts, expect, kill, numbered, prepare, recorded, script, sent, start, times


def test_a_bulkrelay_job_runs_unchanged(work, api):
    work.write("users.csv", 'email,name\na@x.test,Ann\n\nb@x.test,"Bo\nBo"\nc@x.test,Cy\n')
    work.job(f"""
        version: 1
        input:
          file: users.csv
        request:
          method: POST
          url: {api.url}/users
          headers:
            X-Source: migration
          json:
            email: {{from: email}}
            name: {{from_column: name}}
            active: {{value: true}}
        execution:
          concurrency: 1
          rate_limit: {{requests_per_second: 500}}
          timeout: {{connect_seconds: 10, read_seconds: 30, write_seconds: 30, pool_seconds: 5}}
        retry:
          max_attempts: 3
          statuses: [429, 500, 503]
          initial_backoff_seconds: 0.001
          max_backoff_seconds: 0.01
          jitter_ratio: 0.2
          respect_retry_after: true
    """)
    api.handler = lambda request: {1: 201, 2: 500, 3: 201, 4: (422, "no such name")}[request.number]
    expect(work.run("validate", "job.yaml"), 0)
    assert not api.requests

    expect(work.run("run", "job.yaml"), 1, "no such name", "--retry failed")

    assert api.requests[2].json == {"email": "b@x.test", "name": "Bo\nBo", "active": True}
    assert api.requests[0].headers["X-Source"] == "migration"
    assert [tuple(result.values()) for result in work.results()] == [
        (1, "succeeded", True, "success", 201, 1, False, None),
        (2, "succeeded", True, "success", 201, 2, False, None),
        (3, "failed", False, "http_client_error", 422, 1, False, "no such name"),
    ]
    fields = ["row_number", "outcome", "success", "classification", "status_code", "attempts", "retryable", "error"]
    assert list(work.results()[0]) == fields
    shared = {"succeeded": 2, "failed": 1, "attempts": 4, "retried": 1, "unprocessed": 0}
    flags = {"stopped_early": False, "forced": False, "resumed": False, "run_directory": str(work.run_dir())}
    assert work.summary().items() >= {**shared, **flags, "total": 3, "input_total": 3}.items()
    checkpoint = json.loads((work.run_dir() / "checkpoint.json").read_bytes())
    assert checkpoint.items() >= {**shared, "processed": 3}.items() and checkpoint["updated_at"]
    assert json.loads((work.run_dir() / "run.json").read_bytes())["state"] == "completed_with_failures"
    assert re.fullmatch(r"\d{8}T\d{6}Z-[0-9a-f]{8}", work.run_dir().name)


def test_jsonl_rows_are_numbered_by_line(work, api):
    work.write("rows.jsonl", '{"id": 1}\n\n{"id": 3}\n')
    prepare(work, api.url, None, input={"file": "rows.jsonl"})
    finished = work.run("run", "job.yaml", "--json")
    assert work.outcomes() == {1: "succeeded", 3: "succeeded"}
    assert json.loads(finished.out) == work.summary()
    assert "\x1b" not in finished.err and "\r" not in finished.err


@pytest.mark.parametrize(("options", "width"), [((), 4), (("--concurrency", 6), 6)])
def test_the_window_is_full_and_no_fuller(work, api, options, width):
    together = threading.Barrier(width, timeout=60)
    api.handler = lambda request: (200, {"place": together.wait()})
    prepare(work, api.url, 24, concurrency=4)
    expect(work.run("run", "job.yaml", *options), 0)
    assert api.most_in_flight == width
    assert sorted(sent(api)) == list(range(1, 25))


def test_a_row_keeps_its_slot_while_it_retries(work, api):
    script(api, {1: [425, 429, 425, 200]})
    prepare(work, api.url, 3)
    expect(work.run("run", "job.yaml"), 0)
    assert sent(api) == [1, 1, 1, 1, 2, 3]


def test_a_slow_row_holds_up_nothing_and_results_come_as_they_finish(work, api):
    script(api, {1: (hold := Hold())})
    prepare(work, api.url, 5, concurrency=2)
    process = work.start("run", "job.yaml")
    wait_for(lambda: recorded(work) == 4)
    live = json.loads(work.run("status", "--json").out)
    assert (live["state"], live["succeeded"], live["unprocessed"]) == ("running", 4, 1)
    hold.set()
    expect(process.finish(), 0)
    assert [result["row_number"] for result in work.results()] == [2, 3, 4, 5, 1]


@pytest.mark.parametrize("owner", ["execution", "request"])
def test_a_retry_waits_for_the_rate_limit_too(work, api, owner):
    api.handler = lambda request: 425
    prepare(work, api.url, 8, concurrency=8, **{owner: {"rate_limit": {"requests_per_hour": 1}}})
    process = start(work, api, 1, "run", "job.yaml", "--verbose")
    wait_for(lambda: "rate limit" in process.err)
    assert len(api.requests) == 1


def test_awkward_values_arrive_as_they_were_written(work, api):
    note = 'say "hi" \\ and\nbye, Zoë 東京'
    with (work.path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "q", "note"), ("a/b#c", "x+y&z", note)])
    request = {"url": api.url + "/{{ row.id }}", "query": {"q": {"from": "q"}}, "json": {"note": "<{{ row.note }}>"}}
    prepare(work, api.url, None, request)
    expect(work.run("run", "job.yaml"), 0)
    assert [(r.target, r.json) for r in api.requests] == [("/a%2Fb%23c?q=x%2By%26z", {"note": f"<{note}>"})]


@pytest.mark.parametrize("last", ['"never closed', "1,too many", "abc"])
def test_a_fault_in_the_last_line_means_that_nothing_is_sent(work, api, last):
    work.write("rows.csv", "id\n" + "7\n" * 2500 + last + "\n")
    prepare(work, api.url, None, {"json": {"id": "{{ row.id | int }}"}})
    expect(work.run("run", "job.yaml"), 2, "2502")
    assert not api.requests
    assert not list(work.path.rglob("run.json"))


def test_what_was_checked_is_what_is_sent(work, api):
    script(api, {1: (hold := Hold())})
    prepare(work, api.url, 1200)
    process = start(work, api, 1)
    work.write("rows.csv", "id\n0\n")
    hold.set()
    expect(process.finish(), 0)
    assert sent(api) == list(range(1, 1201))


def test_skip_invalid_fails_those_rows_and_sends_the_rest(work, api):
    work.write("rows.csv", "id\n1\nx\n3\n")
    prepare(work, api.url, None, {"json": {"id": "{{ row.id | int }}"}})
    expect(work.run("run", "job.yaml", "--skip-invalid"), 1)
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "succeeded"}
    expect(work.run("resume", "--retry", "failed"), 1)
    assert sent(api) == [1, 3]
    assert counts(work) == {"succeeded": 2, "failed": 1}


def test_a_dry_run_shows_the_requests_and_leaves_no_trace(work, api):
    prepare(work, api.url, 2, {"query": {"n": "{{ row.id }} x"}, "headers": {"X-Row": {"from": "id"}}})
    dry = work.run("run", "job.yaml", "--dry-run")
    assert dry.code == 0 and not api.requests and not (work.path / ".rowferry").exists()
    expect(work.run("run", "job.yaml"), 0)
    for request in api.requests:
        expect(dry, 0, f"POST {api.url}{request.target}", request.body.decode())


def test_limit_sends_that_many_more_rows(work, api):
    prepare(work, api.url, 12, concurrency=4)
    for options, upto in [(("--limit", 5), 5), (("--limit", 3), 8), ((), 12)]:
        expect(work.run("run", "job.yaml", *options), 0)
        assert sorted(sent(api)) == list(range(1, upto + 1))
    assert counts(work) == {"succeeded": 12}


def test_a_job_typed_twice_sends_nothing_twice_unless_asked(work, api):
    script(api, {2: [DROP, 200], 3: [400, 200]})
    prepare(work, api.url, 3)
    expect(work.run("run", "job.yaml"), 1)
    expect(work.run("run", "job.yaml"), 2, "2 ", "--skip-sent", "--again")
    assert sent(api) == [1, 2, 3]
    work.run("run", "job.yaml", "--skip-sent")
    assert sent(api)[3:] == [3]
    expect(work.run("run", "job.yaml", "--again"), 0)
    assert sent(api)[4:] == [1, 2, 3]


@pytest.mark.parametrize("edited", ["job", "file"])
def test_rows_sent_under_a_limit_do_not_go_again_after_an_edit(work, api, edited):
    prepare(work, api.url, 7)
    expect(work.run("run", "job.yaml", "--limit", 5), 0)
    if edited == "job":
        prepare(work, api.url, 7, {"json": {"id": {"from": "id"}, "more": 1}})
    else:
        work.write("rows.csv", "id\n7\n6\n5\n4\n3\n2\n1\n")
    expect(work.run("run", "job.yaml"), 2, "5 ", "--skip-sent")
    expect(work.run("run", "job.yaml", "--skip-sent"), 0)
    assert sorted(sent(api)) == list(range(1, 8))


def test_a_row_in_flight_at_a_crash_does_not_go_again_after_an_edit(work, api):
    script(api, {2: HANG})
    prepare(work, api.url, 3)
    kill(start(work, api, 2))
    numbered(work, 4)
    expect(work.run("run", "job.yaml"), 2, "--skip-sent")
    work.run("run", "job.yaml", "--skip-sent")
    assert sent(api) == [1, 2, 3, 4]


def test_resume_verifies_what_is_sent_and_not_how(work, api):
    prepare(work, api.url, 4, {"auth": {"bearer": "the-first-token"}})
    expect(work.run("run", "job.yaml", "--limit", 1), 0)
    with Api() as other:
        for url, count, request, word in [
            (api.url, 5, {}, "input has changed"),
            (api.url, 4, {"json": {"other": {"from": "id"}}}, "has changed"),
            (api.url, 4, {"method": "PATCH"}, "has changed"),
            (other.url, 4, {}, "another host"),
        ]:
            prepare(work, url, count, request)
            expect(work.run("resume"), 2, word)
        assert len(api.requests) == 1 and not other.requests
    settings = {"execution": {"rate_limit": {"requests_per_second": 900}}, "retry": {"max_attempts": 2}}
    prepare(work, api.url, 4, {"auth": {"bearer": "the-second-token"}}, concurrency=3, **settings)
    (work.path / "job.yaml").rename(work.path / "moved.yaml")
    expect(work.run("resume", work.run_dir(), "--config", "moved.yaml"), 0)
    assert sorted(sent(api)) == [1, 2, 3, 4]
    assert api.requests[-1].headers["Authorization"] == "Bearer the-second-token"
    assert work.summary()["resumed"]


def test_stdin_can_be_resumed_once_read(work, api):
    prepare(work, api.url, None, input={"file": "-", "format": "csv"})
    expect(work.run("run", "job.yaml", "--limit", 1, stdin="id\n1\n2\n3\n"), 0)
    expect(work.run("resume"), 0)
    assert sent(api) == [1, 2, 3]


def test_retry_sends_only_the_rows_named(work, api):
    script(api, {2: [400, 400, 200], 3: [DROP, 200]})
    prepare(work, api.url, 4)
    expect(work.run("run", "job.yaml"), 1, "--retry failed", "--retry unknown")
    for options, code, more in [
        ((), 1, []),
        (("--retry", "failed"), 1, [2]),
        (("--retry", "unknown"), 1, [3]),
        (("--retry", "failed"), 0, [2]),
        (("--retry", "failed", "--retry", "unknown"), 0, []),
    ]:
        before = len(api.requests)
        expect(work.run("resume", *options), code)
        assert sent(api)[before:] == more
    assert counts(work) == {"succeeded": 4}
    assert [result["row_number"] for result in work.results()] == [1, 2, 3, 4, 2, 3, 2]


def test_a_crash_during_a_retry_of_failed_rows_leaves_them_unknown(work, api):
    script(api, {1: [400, HANG], 2: [400, 200]})
    prepare(work, api.url, 2)
    work.run("run", "job.yaml")
    kill(start(work, api, 3, "resume", "--retry", "failed"))
    expect(work.run("resume", "--retry", "failed"), 1)
    assert times(api) == {1: 2, 2: 2}
    assert counts(work) == {"succeeded": 1, "unknown": 1}


def test_a_terminal_shows_live_progress(work, api):
    script(api, {3: (429, "", {"Retry-After": 600})})
    prepare(work, api.url, 5)
    ours, theirs = os.openpty()
    shown = bytearray()

    def screen():
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 65536))
        return re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace"))

    command, env = [sys.executable, "-m", "rowferry", "run", "job.yaml"], {"TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen(command, cwd=work.path, env=env, stderr=theirs) as process:
        try:
            wait_for(lambda: "throttled by the server" in screen())
        finally:
            process.kill()
    assert "2 succeeded" in screen() and b"\x1b[" in shown
    os.close(ours), os.close(theirs)


def test_the_ending_groups_errors_by_cause(work, api):
    script(api, {n: (422, f"user{n}@x.test is taken") for n in (1, 2, 4)} | {5: (404, "gone")})
    prepare(work, api.url, 5)
    expect(work.run("run", "job.yaml"), 1, "3 failed, HTTP 422 (rows 1, 2, 4)", "1 failed, HTTP 404 (row 5)")


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_new_ids_are_kept_in_input_order_through_a_crash_and_a_retry(work, api, name):
    def created(request):
        return 201, {"id": f"00{request.json['id']}"}

    script(api, dict.fromkeys(range(1, 6), created) | {1: [HANG, created], 3: [400, created]})
    output = {"file": name, "columns": {"row": {"from": "id"}, "new": "{{ body.id }}"}}
    prepare(work, api.url, 5, concurrency=2, output=output)
    read = work.csv if name.endswith("csv") else work.jsonl
    process = work.start("run", "job.yaml")
    wait_for(lambda: recorded(work) == 4)
    kill(process)
    expect(work.run("resume"), 1)
    assert read(name) == [{"row": f"{n}", "new": f"00{n}"} for n in (2, 4, 5)]
    expect(work.run("resume", "--retry", "failed", "--retry", "unknown"), 0)
    assert read(name) == [{"row": f"{n}", "new": f"00{n}"} for n in range(1, 6)]


def test_keep_input_holds_every_row_once_through_a_limit_and_a_corrected_export(work, api):
    api.handler = lambda request: 400 if request.number == 2 else (200, {"id": request.number})
    prepare(work, api.url, 3, output={"file": "out.csv", "keep_input": True, "columns": {"new": "{{ body.id }}"}})
    work.run("run", "job.yaml", "--limit", 1)
    assert work.csv("out.csv")[0] == {"id": "1", "new": "1"}
    work.run("run", "job.yaml")
    assert work.csv("out.csv") == [{"id": "1", "new": "1"}, {"id": "2", "new": ""}, {"id": "3", "new": "3"}]
    expect(work.run("export", "--only", "failed", "-o", "failed.csv"), 0)
    expect(work.run("run", "job.yaml", "--input", "failed.csv"), 0)
    assert sorted((row["id"], row["new"]) for row in work.csv("out.csv")) == [("1", "1"), ("2", "4"), ("3", "3")]
