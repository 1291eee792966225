"""200 seeded kills of the real command, each followed by `run` or `resume`, with no row doubled or lost."""

import threading
from collections import Counter
from math import inf
from random import Random

import pytest
from feeds import OUTPUTS, QUICK, landed, page_of
from harness import Api

KILLS = 25  # in each of eight jobs
PARTS = ["a", "b", "c"]
CONCURRENCY = 3
MOST_REQUESTS = 6
RUN, RESUME = ("run", "job.yaml"), ("resume",)
ROWS = [{"id": number, "at": f"2024-01-01T{number // 60:02}:00:00Z"} for number in range(1, 1201)]
IDS = [row["id"] for row in ROWS]


class Killer:
    """Serves ROWS in pages and takes posted ids. It kills the command at one of its first requests, or soon after.

    Later requests wait for that kill, so that the job lasts for all the kills on any machine.
    """

    def __init__(self, work, seed, *apis):
        self.posted = []
        self._work, self._random = work, Random(seed)
        self._lock, self._killed = threading.Lock(), threading.Event()
        self._countdown, self._delay, self._at_the_end = inf, 0, False
        for api in apis:
            api.handler = self._handle

    def _handle(self, request):
        if request.method == "GET":
            reply = page_of(ROWS[PARTS.index(request.query["part"]) :: len(PARTS)], request, size=4)
            ids = [row["id"] for row in reply[1]["data"]]
        else:
            reply, ids = 200, list(map(int, request.json))
            self.posted += ids
        with self._lock:
            self._countdown -= 1
            left, killed, process = self._countdown, self._killed, self._work.process
            is_due = left == 0 or (self._at_the_end and IDS[-1] in ids)

        def kill():
            process.kill()
            killed.set()

        if is_due and self._delay:
            threading.Timer(self._delay, kill).start()
        elif is_due:
            kill()
        elif left < -CONCURRENCY:
            killed.wait(60)
        return reply

    def _run(self, command, countdown, delay, at_the_end=False):
        with self._lock:  # a dead process's last requests may still come in
            self._countdown, self._delay, self._at_the_end = countdown, delay, at_the_end
            self._killed = threading.Event()
            process = self._work.start(*command)
        return process.finish()

    def kill_and_go_on(self):
        """Gives the exit code of the command that is at last left to finish."""
        random, command = self._random, RUN
        for _ in range(KILLS):
            delay = random.choice([0, random.uniform(0, 0.005), random.uniform(0, 0.03)])
            finished = self._run(command, random.randint(1, MOST_REQUESTS), delay)
            assert finished.code == -9, finished.err
            command = random.choice([RUN, RESUME])
        self._run(command, inf, random.uniform(0, 0.03), at_the_end=True)  # one more, as it publishes, if in time
        return self._run(RESUME, inf, 0).code


def paged(api, incremental):
    query = {"page": "{{ page }}", "part": "{{ parent }}"} | ({"since": "{{ state }}"} if incremental else {})
    read = {"http": {"url": f"{api.url}/items", "query": query}, "records": "body.data", "each": PARTS}
    return read | {"paginate": {"next": "body.next"}} | ({"incremental": {"cursor": "row.at"}} if incremental else {})


def write_job(work, **job):
    work.job({**job, "retry": QUICK, "execution": {"concurrency": CONCURRENCY}})


def posting(api, batch_size):
    if batch_size == 1:
        return {"request": {"url": api.url, "json": [{"from": "id"}]}}
    return {"request": {"url": api.url, "json": "{{ items }}"}, "batch": {"size": batch_size, "item": {"from": "id"}}}


def assert_each_is_posted_once_or_unknown(work, killer):
    code, posted = killer.kill_and_go_on(), killer.posted
    assert work.run("export", "--only", "unknown", "-o", "unknown.jsonl").code == 0
    unknown = [int(row["id"]) for row in work.jsonl("unknown.jsonl")]
    assert [row for row, count in Counter(posted).items() if count > 1] == []
    assert sorted({*posted, *unknown}) == IDS
    summary = work.summary()
    assert code == bool(unknown) and summary["input_total"] - summary["dropped"] == len(work.results()) == len(IDS)
    assert (summary["succeeded"], summary["unknown"]) == (len(IDS) - len(unknown), len(unknown))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_sending(work, api, batch_size):
    work.write("rows.csv", "id\n" + "".join(f"{number}\n" for number in IDS))
    write_job(work, input={"file": "rows.csv"}, **posting(api, batch_size))
    assert_each_is_posted_once_or_unknown(work, Killer(work, f"send {batch_size}", api))


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("output", ["file", "table"])
def test_pulling(work, api, output, incremental):
    write_job(work, input=paged(api, incremental), output=OUTPUTS[output])
    assert Killer(work, f"pull {output} {incremental}", api).kill_and_go_on() == 0
    assert landed(work, output) == IDS


@pytest.mark.parametrize("incremental", [False, True])
def test_syncing(work, api, incremental):
    with Api() as target:  # on the source's origin, delivery would wait for the last page
        write_job(work, input=paged(api, incremental), **posting(target, 1))
        assert_each_is_posted_once_or_unknown(work, Killer(work, f"sync {incremental}", api, target))
