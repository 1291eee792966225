import asyncio
import datetime
import itertools
import signal
import sqlite3
import subprocess
import sys
import threading
import uuid
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from types import MappingProxyType

import pytest
from harness import HANG, wait_for

import rowferry

ROWS = [{"id": n} for n in range(1, 6)]


@pytest.fixture(autouse=True)
def in_folder(work, monkeypatch):
    monkeypatch.chdir(work.path)


@pytest.fixture
def job(api):
    return {"request": {"url": api.url, "json": "{{ row }}"}}


def bodies(api):
    return [request.json for request in api.requests]


def test_a_job_from_a_file(work, api, job):
    work.write("a.csv", "id\n1\n2\n")
    work.job(job | {"input": {"file": "a.csv"}})
    api.handler = lambda request: (400, "no") if request.number == 2 else 200
    assert rowferry.validate("job.yaml") == 2
    summary = rowferry.run("job.yaml")
    assert isinstance(summary, rowferry.Summary) and summary == rowferry.status()
    assert (summary.ok, summary.succeeded, summary.causes[0].rows) == (False, 1, [2])
    assert rowferry.export("failed.csv") == 1
    assert rowferry.resume(retry="failed").ok


def test_a_dict_is_remembered_by_its_name_or_its_target(api, job):
    rowferry.run(job, rows=ROWS)
    with pytest.raises(rowferry.InputError, match="earlier run"):
        rowferry.run(job, rows=ROWS)
    assert rowferry.run(job, rows=ROWS, name="second").ok
    assert rowferry.run({"request": job["request"] | {"url": f"{api.url}/other"}}, rows=ROWS).ok


def test_a_dict_job_resumes_from_its_spool(api, job):
    rowferry.run(job, rows=iter(ROWS), limit=2)
    with pytest.raises(rowferry.JobError, match="same job"):
        rowferry.resume()
    assert rowferry.resume(job=job).ok
    assert bodies(api) == ROWS


def test_inside_a_running_loop(api, job):
    async def notebook():
        return rowferry.run(job, rows=ROWS)

    assert asyncio.run(notebook()).ok
    assert bodies(api) == ROWS


def test_async_leaves_the_callers_loop_free(api, job):
    answer = threading.Event()
    api.handler = lambda request: 200 if answer.wait(60) else 500

    async def rows():
        for row in ROWS:
            yield row

    async def main():
        task = asyncio.create_task(rowferry.run_async(job, rows=rows(), limit=3))
        while not api.requests:
            await asyncio.sleep(0.01)
        answer.set()
        return await task, await rowferry.resume_async(job=job)

    assert [summary.succeeded for summary in asyncio.run(main())] == [3, 5]
    assert bodies(api) == ROWS


def test_cancelling_twice_abandons_the_request_in_flight(api, job):
    api.handler = lambda request: HANG

    async def main():
        task = asyncio.create_task(rowferry.run_async(job, rows=ROWS))
        while not task.done():
            await asyncio.sleep(0.01)
            if api.requests:
                task.cancel()
        return task.cancelled()

    assert asyncio.run(main())
    summary = rowferry.status()
    assert (summary.state, summary.unknown, summary.unprocessed) == ("forced", 1, 4)


@dataclass
class Item:
    id: int


def reusing():
    row = {}
    for row["id"] in range(1, 6):
        yield row


@pytest.mark.parametrize(
    "rows",
    [
        reusing,
        lambda: map(MappingProxyType, ROWS),
        lambda: map(Item, range(1, 6)),
        lambda: map(namedtuple("Row", "id"), range(1, 6)),
    ],
)
def test_any_iterable_of_records(api, job, rows):
    assert rowferry.run(job, rows=rows()).ok
    assert bodies(api) == ROWS


@pytest.mark.parametrize("factory", [sqlite3.Row, None])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_database_cursor_is_read_in_its_own_thread(work, factory, awaited):
    job = {"output": {"file": "out.jsonl"}}
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = factory
        cursor = db.execute("WITH n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n LIMIT 1200) SELECT id FROM n")
        assert (asyncio.run(rowferry.run_async(job, rows=cursor)) if awaited else rowferry.run(job, rows=cursor)).ok
    assert work.jsonl("out.jsonl") == [{"id": n} for n in range(1, 1201)]


def test_python_values_are_spelled_as_json(api, job):
    class Float(float):  # as NumPy's are
        pass

    class Text(str):
        pass

    values = [0.1, Decimal("1.10"), datetime.date(2024, 3, 10), uuid.UUID(int=0), 2**70, Float(2.5), Text("a"), None]
    rowferry.run(job, rows=[{"v": values}])
    expected = f'{{"v":[0.1,1.10,"2024-03-10","{uuid.UUID(int=0)}",{2**70},2.5,"a",null]}}'
    assert api.requests[0].body.decode() == expected


def test_rows_that_were_read_can_be_sent(work, api, job):
    work.write("a.jsonl", '{"n":1e3,"m":0.0000001}\n')
    assert rowferry.run(job, rows=rowferry.read({"input": {"file": "a.jsonl"}})).ok
    assert api.requests[0].body == b'{"n":1e3,"m":0.0000001}'


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ("text", "must be a mapping"),
        ((1, 2), "must be a mapping"),
        ({"a": object()}, "type object"),
        ({"a": Decimal("NaN")}, "non-finite"),
        ({"a": "\ud800"}, "surrogate"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_sent(api, job, row, why):
    with pytest.raises(rowferry.InputError, match=f"row 6: .*{why}"):
        rowferry.run(job, rows=[*ROWS, row])
    assert not api.requests


def test_an_iterable_that_raises_sends_nothing(api, job):
    with pytest.raises(rowferry.InputError, match="ZeroDivisionError") as raised:
        rowferry.run(job, rows=({"id": 1 // n} for n in range(900, -1, -1)))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert not api.requests


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"rows": "a.csv"}, "input_file"),
        ({"rows": ROWS, "input_file": "a.csv"}, "not both"),
        ({"rows": ROWS, "concurrency": 0}, "1 to 1000"),
        ({"rows": ROWS, "name": "../x"}, "file's name"),
        ({"rows": ROWS, "again": True, "skip_sent": True}, "Choose one"),
        ({}, "where the rows come from"),
    ],
)
def test_wrong_calls(job, options, why):
    with pytest.raises(rowferry.JobError, match=why):
        rowferry.run(job, **options)


class Days:
    def __init__(self, broken=None):
        self.broken, self.asked = broken, []

    def partitions(self):
        return [{"day": day} for day in (1, 2, 3)]

    def read(self, partition):
        self.asked.append(day := partition["day"])
        for n in range(600):
            if day == self.broken and n == 550:
                raise ConnectionError("the line dropped")
            yield {"day": day, "n": n}


def test_a_source_resumes_only_the_partition_that_failed(api):
    job = {"request": {"url": api.url, "json": "{{ items }}"}, "batch": {"size": 200}}
    first = rowferry.run(job, rows=Days(broken=2), concurrency=2)
    assert (first.state, first.succeeded) == ("halted", 1200)
    assert "the line dropped" in str(first.streams)
    with pytest.raises(rowferry.JobError, match="rows="):
        rowferry.resume(job=job)
    assert rowferry.resume(job=job, rows=(healed := Days())).ok
    assert healed.asked == [2]
    sent = sorted((row["day"], row["n"]) for body in bodies(api) for row in body)
    assert sent == list(itertools.product((1, 2, 3), range(600)))


def test_a_source_may_be_falsy_and_have_plain_partitions(work):
    class Letters(list):
        def partitions(self):
            return ["a", 0, None, ["b", 1]]

        def read(self, partition):
            return [{"of": partition}]

    assert rowferry.run({"output": {"file": "out.jsonl"}}, rows=Letters()).ok
    assert [row["of"] for row in work.jsonl("out.jsonl")] == Letters().partitions()


def pages(api, reply):
    api.handler = lambda request: reply(int(request.query.get("page", 0)))
    source = {"http": {"url": api.url, "query": {"page": "{{ page }}"}}, "records": "body.rows"}
    return {"input": source | {"paginate": {"next": "body.next"}}, "output": {"file": "out.csv"}}


def test_read_yields_rows_and_touches_nothing(work, api):
    job = pages(api, lambda page: (200, {"rows": [{"id": page}], "next": page + 1 if page < 2 else None}))
    assert list(rowferry.read(job)) == [{"id": 0}, {"id": 1}, {"id": 2}]
    assert not list(work.path.iterdir())


def test_read_can_be_left_early(api):
    with closing(rowferry.read(pages(api, lambda page: (200, {"rows": [{"id": page}], "next": page + 1})))) as rows:
        assert list(itertools.islice(rows, 2)) == [{"id": 0}, {"id": 1}]


def test_read_raises_after_the_rows_that_it_got(api):
    rows = rowferry.read(pages(api, lambda page: (404, "gone") if page else (200, {"rows": ROWS, "next": 1})))
    assert list(itertools.islice(rows, 5)) == ROWS
    with pytest.raises(rowferry.Halt, match="gone"):
        next(rows)


def test_stop_from_another_thread(api, job):
    stop = rowferry.Stop()
    api.handler = lambda request: stop.request() if request.number == 2 else 200
    summary = rowferry.run(job, rows=ROWS, stop=stop)
    assert (summary.state, summary.succeeded, summary.unprocessed) == ("stopped", 2, 3)
    assert rowferry.resume(job=job).ok
    assert bodies(api) == ROWS


def test_progress_is_given_and_nothing_is_printed_or_handled(work, api, job, capfd):
    snapshots, messages, handlers = [], [], []
    signals = (signal.SIGINT, signal.SIGTERM)
    api.handler = lambda request: (
        (wait_for(lambda: snapshots) and handlers.extend(map(signal.getsignal, signals))) or 400
    )
    before = list(map(signal.getsignal, signals))
    path = work.write("a.csv", "A title\n\nid,a,b\n1,2,3\n")
    rowferry.run(job, input_file=path, on_progress=snapshots.append, on_message=messages.append)
    assert isinstance(snapshots[0], rowferry.Snapshot) and "is the header" in messages[0]
    assert (handlers, capfd.readouterr()) == (before, ("", ""))


def test_a_progress_callback_that_raises_stops_the_run_and_is_raised(api, job):
    stop = rowferry.Stop()
    api.handler = lambda request: wait_for(lambda: stop.requested, 10) and 200
    with pytest.raises(ZeroDivisionError):
        rowferry.run(job, rows=ROWS, stop=stop, on_progress=lambda snapshot: api.requests and 1 / 0)
    assert (rowferry.status().state, rowferry.status().succeeded) == ("stopped", 1)


def test_keyboard_interrupt_stops_the_run_before_it_is_raised(api, job):
    script = f"import rowferry; rowferry.run({job}, rows=[{{'id': n}} for n in range(100_000)])"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: api.requests)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("KeyboardInterrupt\n")
    summary = rowferry.status()
    assert (summary.state, summary.unknown, summary.succeeded) == ("stopped", 0, len(api.requests))


def test_every_public_name_exists():
    assert [getattr(rowferry, name).__name__ for name in rowferry.__all__] == rowferry.__all__
