"""kill -9, second processes, torn files and full disks, against a server that counts each row."""

import asyncio
import json
import os
import resource
import subprocess
import sys
import time
from bisect import bisect
from collections import Counter

import pytest
from feeds import landed, page_of, pull, source
from harness import DROP, HANG, Work, wait_for
from sending import Hold, counts, expect, kill, prepare, recorded, script, sent, start, times

from rowferry.core.protocols import Clock
from rowferry.job.job import Job
from rowferry.run.options import Options
from rowferry.run.resume import resume
from rowferry.run.services import Services

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def assert_accounted(work, seen: Counter, count: int):
    """No row went twice, each has one result, and only an unknown one may be missing from the server."""
    assert max(seen.values()) == 1
    assert sorted(result["row_number"] for result in work.results()) == list(range(1, count + 1))
    assert {outcome for row, outcome in work.outcomes().items() if row not in seen} <= {"unknown"}
    assert counts(work) == Counter(work.outcomes().values())


def crash_cost(api, concurrency: int) -> int:
    """The window and 20 ms of work at the best speed seen, doubled because the client's bursts are not the server's."""
    arrivals = [request.at for request in api.requests]
    return concurrency + 2 * max(bisect(arrivals, at + 0.020) - index for index, at in enumerate(arrivals))


def kill_at(work, api, numbers):
    def handler(request):
        if request.number in numbers:
            work.process.kill()

    api.handler = handler


def test_a_stalled_row_does_not_bring_back_those_after_it(work, api):
    script(api, {2: HANG})
    prepare(work, api.url, 6, concurrency=2)
    process = work.start("run", "job.yaml")
    wait_for(lambda: recorded(work) == 5)
    kill(process)
    assert json.loads(work.run("status", "--json").out)["state"] != "running"
    expect(work.run("resume"), 1)
    assert sorted(sent(api)) == [1, 2, 3, 4, 5, 6]
    assert counts(work) == {"succeeded": 5, "unknown": 1}


def test_repeated_kills_at_an_ordinary_speed_cost_a_window_each(work, api):
    def handler(request):
        if request.number % 25 == 0:
            work.process.kill()
        api.stopped.wait(0.03)  # the server's latency, above which no intents run ahead

    api.handler = handler
    prepare(work, api.url, 110, concurrency=4)
    codes = [work.run("run", "job.yaml").code]
    while codes[-1] < 0 and len(codes) < 10:
        codes.append(work.run("resume").code)
    assert codes[-1] == 1 and len(codes) >= 4
    assert_accounted(work, times(api), 110)
    assert counts(work)["unknown"] <= 4 * (len(codes) - 1)


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_repeated_kills_at_full_speed(work, api, method):
    kill_at(work, api, {1, 500, 1100, 1700})
    prepare(work, api.url, 3000, {"method": method}, concurrency=8)
    codes = [work.run(*command).code for command in [("run", "job.yaml"), ("resume",)] * 2 + [("resume",)]]
    assert codes == [-9] * 4 + [method == "POST"]
    if method == "POST":
        assert_accounted(work, times(api), 3000)
        assert counts(work)["unknown"] <= 4 * crash_cost(api, 8)
    else:
        assert set(sent(api)) == set(range(1, 3001)) and counts(work) == {"succeeded": 3000}


def test_the_zip_codes_arrive_whole_through_a_kill(work, api, shared):
    source = shared / "data" / "zipcodes.csv"
    rows = work.csv(source)
    kill_at(work, api, {15_000})
    prepare(work, api.url, None, {"json": "{{ row }}"}, concurrency=8, input={"file": str(source)})
    assert work.run("run", "job.yaml").code == -9
    expect(work.run("resume"), 1)
    numbers = {tuple(row.items()): number for number, row in enumerate(rows, 1)}
    assert rows[0]["zip_code"] == "00501" and len(numbers) == len(rows)
    assert_accounted(work, Counter(numbers[tuple(request.json.items())] for request in api.requests), len(rows))
    assert counts(work)["unknown"] <= crash_cost(api, 8)


@pytest.mark.parametrize("reply", [425, (429, "", {"Retry-After": 600})])
def test_a_crash_while_waiting_to_go_again_leaves_no_doubt(work, api, reply):
    script(api, {1: [reply, 200]})
    prepare(work, api.url, 2, retry={"initial_backoff_seconds": 600, "max_backoff_seconds": 600})
    process = work.start("run", "job.yaml")
    wait_for(lambda: "waiting" in process.err)
    kill(process)
    expect(work.run("resume"), 0)
    assert sent(api) == [1, 1, 2]


def test_a_crash_in_a_second_attempt_is_unknown(work, api):
    script(api, {1: [425, HANG]})
    prepare(work, api.url, 2)
    kill(start(work, api, 2))
    expect(work.run("resume"), 1)
    assert sent(api) == [1, 1, 2]


def test_an_idempotency_key_is_the_same_through_retries_and_a_kill(work, api):
    work.write("rows.csv", "id\n1\n1\n")
    api.handler = lambda request: {1: DROP, 2: HANG, 4: 400}.get(request.number, 200)
    prepare(work, api.url, None, {"idempotency_key": "Idempotency-Key"})
    kill(start(work, api, 2))
    expect(work.run("resume"), 1)
    expect(work.run("resume", "--retry", "failed"), 0)
    expect(work.run("run", "job.yaml", "--again"), 0)
    keys = [request.headers["Idempotency-Key"] for request in api.requests]
    assert keys[0] == keys[1] == keys[2]
    assert len(set(keys[2:])) == len(keys[2:]) == 5


@pytest.mark.parametrize(
    "job", [{"request": {"json": {"at": "{{ now }}"}}}, {"request": {}, "batch": {"item": {"at": "{{ now }}"}}}]
)
def test_an_idempotency_key_does_not_cover_a_body_that_changes(work, api, job):
    api.handler = lambda request: HANG if request.number == 1 else 200
    prepare(work, api.url, 1, **job | {"request": job["request"] | {"idempotency_key": "Idempotency-Key"}})
    kill(start(work, api, 1))
    work.run("resume")
    assert len(api.requests) == 1 and counts(work) == {"unknown": 1}


@pytest.mark.parametrize(
    ("lasts", "minutes", "outcome", "requests"),
    [(None, 4, "succeeded", 2), (None, 6, "unknown", 1), ("24h", 1400, "succeeded", 2), ("24h", 1450, "unknown", 1)],
)
def test_an_idempotency_key_is_trusted_for_as_long_as_it_lasts(work, api, lasts, minutes, outcome, requests):
    script(api, {1: [HANG, 200]})
    prepare(work, api.url, 1, {"idempotency_key": "Idempotency-Key", "idempotency_key_lasts": lasts})
    kill(start(work, api, 1))
    later = Options(services=Services(Clock(time.monotonic, lambda: time.time() + minutes * 60)))
    asyncio.run(resume(Job.load(work.path / "job.yaml"), later))
    assert counts(work) == {outcome: 1} and len(api.requests) == requests


def test_of_two_resumes_at_once_one_is_refused(work, api):
    script(api, {2: (hold := Hold())})
    prepare(work, api.url, 6)
    work.run("run", "job.yaml", "--limit", 1)
    both = [work.start("resume"), work.start("resume")]
    (loser,) = wait_for(lambda: [process for process in both if process.popen.poll() is not None])
    expect(loser.finish(), 2, "already running")
    expect(work.run("run", "job.yaml", "--again", "--output-dir", "elsewhere"), 2, "already running")
    hold.set()
    assert sorted(process.finish().code for process in both) == [0, 2]
    assert sent(api) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-20], lambda text: text + b'{"row_number":4,"outc', lambda text: text + bytes(500), None],
    ids=["cut", "half a line", "zeros", "deleted"],
)
def test_results_are_repaired_from_the_journal(work, api, damage):
    prepare(work, api.url, 5)
    work.run("run", "job.yaml", "--limit", 3)
    path = work.run_dir() / "results.jsonl"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    expect(work.run("resume"), 0)
    assert [result["row_number"] for result in work.results()] == sent(api) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_a_damaged_journal_is_an_error_and_never_a_fresh_start(work, api, content):
    prepare(work, api.url, 3)
    work.run("run", "job.yaml", "--limit", 1)
    work.store().write_bytes(content)
    expect(work.run("resume"), 2, "damaged")
    expect(work.run("run", "job.yaml"), 2, "damaged")
    assert sent(api) == [1]


@linux_only
def test_a_limit_on_file_size_halts_the_run_and_loses_nothing(work, api):
    def handler(request):
        if request.number == 20:
            resource.prlimit(work.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))

    api.handler = handler
    prepare(work, api.url, 200, concurrency=4)
    expect(work.run("run", "job.yaml"), 3, "disk is full")
    assert len(api.requests) < 200
    work.run("resume")
    assert_accounted(work, times(api), 200)
    assert counts(work).get("unknown", 0) <= 4 + 2


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    try:
        with Work(tmp_path) as folder:
            yield folder
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def fill(work, spare=0):
    free = os.statvfs(work.path)
    with (work.path / "ballast").open("wb", buffering=0) as file:
        file.write(bytes(free.f_bavail * free.f_frsize - spare))


@linux_only
def test_a_full_disk_halts_the_run_and_leaves_no_row_unknown(small_disk, api):
    work = small_disk
    api.handler = lambda request: fill(work) if request.number == 20 else 200
    prepare(work, api.url, 300)
    expect(work.run("run", "job.yaml"), 3, "disk is full")
    (work.path / "ballast").unlink()
    expect(work.run("resume"), 0)
    assert_accounted(work, times(api), 300)


@linux_only
@pytest.mark.parametrize("spare", [0, 100_000, 500_000])
def test_a_disk_that_is_full_from_the_start_sends_nothing(small_disk, api, spare):
    work = small_disk
    work.write("rows.csv", "id,pad\n" + "".join(f"{number},{'x' * 9000}\n" for number in range(1, 101)))
    prepare(work, api.url, None)
    fill(work, spare)
    expect(work.run("run", "job.yaml"), 3, "disk is full")
    assert not api.requests
    (work.path / "ballast").unlink()
    expect(work.run("run", "job.yaml"), 0)
    assert sent(api) == list(range(1, 101))


@linux_only
def test_a_disk_that_fills_during_a_pull_loses_and_doubles_no_row(small_disk, api):
    work, rows = small_disk, [{"id": number, "pad": os.urandom(500).hex()} for number in range(1, 121)]

    def handler(request):
        if request.number == 5:
            fill(work)
        return page_of(rows, request, 10)

    api.handler = handler
    pull(work, source(api))
    expect(work.run("run", "job.yaml"), 3, "disk is full")
    (work.path / "ballast").unlink()
    expect(work.run("resume"), 0)
    assert landed(work) == list(range(1, 121))
