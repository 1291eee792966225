"""The first Ctrl+C, the second, and SIGTERM."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from harness import HANG, wait_for
from sending import Hold, counts, expect, last_results, prepare, script, sent, start, times


def interrupt(process, number=signal.SIGINT):
    process.signal(number)
    wait_for(lambda: "Stopping" in process.err)


def state(work):
    return json.loads((work.run_dir() / "run.json").read_bytes())["state"]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_stop_lets_active_rows_finish_with_their_retries(work, api, number, code):
    good, flaky = Hold(), Hold(425)
    script(api, {1: good, 2: [flaky, 429, 200], 3: good})
    prepare(work, api.url, 8, concurrency=3)
    interrupt(process := start(work, api, 3), number)
    good.set(), flaky.set()
    expect(process.finish(), code, "rowferry resume")
    assert times(api) == {1: 1, 2: 3, 3: 1}
    assert counts(work) == {"succeeded": 3, "unprocessed": 5}
    assert (state(work), work.summary()["stopped_early"], work.summary()["forced"]) == ("stopped", True, False)
    assert json.loads((work.run_dir() / "checkpoint.json").read_bytes())["processed"] == 3

    expect(work.run("resume"), 0)
    assert sorted(sent(api)[5:]) == [4, 5, 6, 7, 8]
    assert counts(work) == {"succeeded": 8}
    assert (state(work), work.summary()["stopped_early"]) == ("completed", False)


@pytest.mark.parametrize(("method", "outcome", "attempts"), [("POST", "unknown", 1), ("PUT", "succeeded", 2)])
def test_the_second_interrupt_abandons_requests_in_flight(work, api, method, outcome, attempts):
    script(api, {1: [HANG, 200], 2: [HANG, 200]})
    prepare(work, api.url, 4, {"method": method}, concurrency=2)
    interrupt(process := start(work, api, 2))
    process.signal(signal.SIGINT)
    expect(process.finish(), 130)
    assert state(work) == "forced" and work.summary()["forced"]
    assert counts(work) == ({"unknown": 2, "unprocessed": 2} if method == "POST" else {"unprocessed": 4})
    work.run("resume")
    assert times(api) == {1: attempts, 2: attempts, 3: 1, 4: 1}
    assert work.outcomes() == {1: outcome, 2: outcome, 3: "succeeded", 4: "succeeded"}
    assert last_results(work)[1]["classification"] == ("interrupted" if method == "POST" else "success")


def test_a_forced_stop_in_a_backoff_leaves_no_doubt(work, api):
    script(api, {1: [425, 200]})
    prepare(work, api.url, 1, retry={"initial_backoff_seconds": 50, "max_backoff_seconds": 50})
    process = work.start("run", "job.yaml")
    wait_for(lambda: "waiting to retry" in process.err)
    interrupt(process)
    process.signal(signal.SIGINT)
    expect(process.finish(), 130)
    assert counts(work) == {"unprocessed": 1}


def test_a_stop_does_not_wait_for_rows_that_only_queue_for_a_permit(work, api):
    prepare(work, api.url, 9, concurrency=5, execution={"rate_limit": {"requests_per_hour": 1}})
    interrupt(process := start(work, api, 1))
    expect(process.finish(), 130)
    assert counts(work) == {"succeeded": 1, "unprocessed": 8}


def test_a_stop_does_not_wait_an_hour_for_the_permit_of_a_retry(work, api):
    script(api, {1: 425})
    prepare(work, api.url, 2, execution={"rate_limit": {"requests_per_hour": 1}})
    interrupt(process := start(work, api, 1))
    expect(process.finish(20), 130)
    assert counts(work) == {"unprocessed": 2}


@pytest.mark.parametrize("status", [429, 503])
def test_a_stop_releases_a_row_that_was_told_to_wait_long(work, api, status):
    script(api, {2: [(status, "", {"Retry-After": 3600}), 200]})
    prepare(work, api.url, 3)
    interrupt(process := start(work, api, 2))
    expect(process.finish(50), 130)
    assert counts(work) == {"succeeded": 1, "unprocessed": 2}
    expect(work.run("resume"), 0)
    assert sent(api) == [1, 2, 2, 3]


def test_a_stop_at_full_speed_releases_the_intents_that_ran_ahead(work, api):
    hold = Hold()
    api.handler = lambda request: hold(request) if request.number > 1500 else 200
    prepare(work, api.url, 2000, concurrency=8)
    interrupt(process := start(work, api, 1501))
    hold.set()
    expect(process.finish(), 130)
    assert counts(work) == {"succeeded": len(api.requests), "unprocessed": 2000 - len(api.requests)}
    expect(work.run("run", "job.yaml"), 0)
    assert sorted(sent(api)) == list(range(1, 2001))


def test_the_second_interrupt_does_not_wait_for_a_busy_loop(work, api):
    api.handler = lambda request: (200, [0] * 5000)
    endless = "{{ status }}" + "{% for each in body %}" * 3 + "{% endfor %}" * 3
    prepare(work, api.url, 2, {"rules": [{"if": "status == 200", "then": "fail", "message": endless}]})
    interrupt(process := start(work, api, 1))
    process.signal(signal.SIGINT)
    expect(process.finish(30), 130)
    assert state(work) == "forced"


def test_the_live_display_says_that_it_is_stopping(work, api):
    api.handler = lambda request: HANG
    prepare(work, api.url, 3)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rowferry", "run", "job.yaml"]
    shown = bytearray()

    def until(words):
        while words not in shown:
            assert select.select([screen], [], [], 60)[0]
            shown.extend(os.read(screen, 65536))

    with subprocess.Popen(command, cwd=work.path, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "100"}) as process:
        until(b"0 of 3 rows")
        wait_for(lambda: api.requests)
        process.send_signal(signal.SIGINT)
        for _ in range(2):  # it is drawn again with each update, so the display does not wipe it
            shown.clear()
            until(b"Press Ctrl+C again")
        process.send_signal(signal.SIGINT)
        until(b"Forced to stop")
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 130


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_standard_input_is_open_gives_its_exit_code(work, api, number):
    prepare(work, api.url, None, input={"file": "-", "format": "csv"})
    command = [sys.executable, "-m", "rowferry", "run", "job.yaml"]
    with subprocess.Popen(command, cwd=work.path, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_for(lambda: list(work.path.glob(".rowferry/runs/*/checkpoint.json")))
        process.send_signal(number)
        assert (process.wait(60), b"Fatal" in process.stderr.read()) == (128 + number, False)
