"""What the tests of reading share: an API that pages, ways to interrupt it, and ways to look at the output."""

import re
import signal
import sqlite3
from contextlib import closing

from harness import HANG, wait_for

QUICK = {"max_attempts": 2, "initial_backoff_seconds": 0.01, "jitter_ratio": 0}
OUTPUTS = {"file": {"file": "out.jsonl"}, "table": {"database": "sqlite:///out.db", "table": "items"}}
STOPS = {"kill": (signal.SIGKILL, -9), "ctrl-c": (signal.SIGINT, 130)}


def stamp(minute):
    return f"2024-01-01T{minute // 60:02}:{minute % 60:02}:00Z"


def items(count, first=1):
    return [{"id": number, "at": stamp(number)} for number in range(first, first + count)]


def ids(count):
    return list(range(1, count + 1))


def page_of(rows, request, size=2):
    """The rows from `?since=` on, and of those the page at the offset `?page=`."""
    rows = [row for row in rows if row.get("at") is None or row["at"] >= request.query.get("since", "")]
    start = int(request.query.get("page", 0))
    return 200, {"data": rows[start : start + size], "next": start + size if start + size < len(rows) else None}


def source(api, path="/items", query=None, http=None, **more):
    """An input that reads what `page_of` serves."""
    query = {"page": "{{ page }}"} | ({"since": "{{ state }}"} if "incremental" in more else {}) | (query or {})
    request = {"url": api.url + path, "query": query, **(http or {})}
    return {"http": request, "records": "body.data", "paginate": {"next": "body.next"}, **more}


def pull(work, read, output="file", concurrency=1):
    output = OUTPUTS[output] if isinstance(output, str) else output
    work.job({"input": read, "output": output, "retry": QUICK, "execution": {"concurrency": concurrency}})


def run(work, *args, code=0, **options):
    finished = work.run(*(args or ("run", "job.yaml")), **options)
    assert finished.code == code, finished.err
    return finished


def interrupt(work, api, when, how="kill", args=(), **options):
    """Runs until the first request for which `when` holds. That one gets no reply, and the command the signal."""
    handler, (number, code), fired = api.handler, STOPS[how], []

    def interrupting(request):
        if fired or not when(request):
            return handler(request)
        fired.append(request)
        if token := request.query.get("page"):  # so that every machine is stopped at the same point
            wait_for(lambda: _is_saved(work, token))
        work.process.signal(number)
        return HANG

    api.handler = interrupting
    run(work, *args, code=code, **options)
    api.handler = handler


def _is_saved(work, token):
    states = sql(work.store(), "SELECT state FROM partitions WHERE status = 'waiting'")
    return any(re.search(rf'"token":"?(.*page=)?{token}\b', state) for (state,) in states)


def sql(path, statement, *parameters):
    with closing(sqlite3.connect(path, timeout=60)) as db, db:
        return db.execute(statement, parameters).fetchall()


def landed(work, output="file"):
    """The ids in the output, sorted, with any that are there twice."""
    if output == "table":
        return [number for (number,) in sql(work.path / "out.db", "SELECT id FROM items ORDER BY id")]
    return sorted(row["id"] for row in work.jsonl("out.jsonl" if output == "file" else output))


def asked(api, name, since=0):
    return [request.query.get(name) for request in api.requests[since:]]
