"""What the tests of sending share: a small job, and ways to script a server and to hold it still."""

import threading
from collections import Counter

from harness import Api, Work, wait_for

QUICK = {"initial_backoff_seconds": 0.001, "max_backoff_seconds": 0.005}
COUNTS = ("succeeded", "failed", "unknown", "skipped", "dropped", "replaced", "unprocessed")
ID = {"id": {"from": "id"}}


def numbered(work: Work, count: int, name: str = "rows.csv") -> None:
    work.write(name, "id\n" + "".join(f"{number}\n" for number in range(1, count + 1)))


def prepare(work: Work, url: str, count: int | None, request: dict | None = None, concurrency: int = 1, **job) -> None:
    """A job that posts {"id": "N"} for rows 1 to `count`. With no count, rows.csv is left as it is."""
    if count is not None:
        numbered(work, count)
    if "steps" not in job:
        body = {"json": "{{ items }}" if "batch" in job else ID}
        job["request"] = {k: v for k, v in {"url": f"{url}/rows", **body, **(request or {})}.items() if v is not None}
    job["execution"] = {"concurrency": concurrency, **job.get("execution", {})}
    job["retry"] = QUICK | job.get("retry", {})
    work.job({"input": {"file": "rows.csv"}, **job})


def row_of(request) -> int:
    return int(request.json["id"] if request.body else request.path.rpartition("/")[2])


def rows_of(request) -> list[int]:
    return [int(item["id"]) for item in request.json]


def sent(api: Api) -> list[int]:
    return [row_of(request) for request in api.requests]


def times(api: Api) -> Counter:
    return Counter(sent(api))


def script(api: Api, replies: dict) -> None:
    """Gives each row its reply. A list is one reply for each attempt, and the last repeats. Others get 200."""
    seen = Counter()

    def handler(request):
        row = row_of(request)
        seen[row] += 1
        planned = replies.get(row, 200)
        reply = planned[min(seen[row], len(planned)) - 1] if isinstance(planned, list) else planned
        return reply(request) if callable(reply) else reply

    api.handler = handler


class Hold(threading.Event):
    """As a reply: waits until it is set."""

    def __init__(self, reply=200):
        super().__init__()
        self.reply = reply

    def __call__(self, request):
        self.wait(120)
        return self.reply


def start(work: Work, api: Api, requests: int, *args, **options):
    """Starts the job, or the command given, and returns once the server has had that many requests in all."""
    process = work.start(*(args or ("run", "job.yaml")), **options)
    wait_for(lambda: len(api.requests) >= requests or process.popen.poll() is not None)
    assert len(api.requests) >= requests, process.err
    return process


def kill(process) -> None:
    process.kill()
    process.finish()


def recorded(work: Work) -> int:
    return sum(path.read_bytes().count(b"\n") for path in work.path.rglob("results.jsonl"))


def last_results(work: Work) -> dict[int, dict]:
    return {result["row_number"]: result for result in work.results()}


def counts(work: Work) -> dict[str, int]:
    """The summary's counts that are not zero, once they are seen to add up."""
    summary = work.summary()
    found = {name: summary[name] for name in COUNTS}
    assert sum(found.values()) == summary["input_total"] == summary["total"] + summary["unprocessed"]
    return {name: count for name, count in found.items() if count}


def expect(finished, code: int, *words: str) -> None:
    assert finished.code == code, finished.err
    for word in words:
        assert word in finished.err + finished.out
