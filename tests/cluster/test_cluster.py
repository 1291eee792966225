"""Runs on real Temporal and PostgreSQL servers, against a server that counts each row."""

import json
import signal
import threading
import time
from bisect import bisect_left
from collections import Counter

import lz4.block
import pytest
from feeds import sql
from harness import HANG, Work, free_port, wait_for

psycopg = pytest.importorskip("psycopg")
pytest.importorskip("temporalio")

TOKEN = "s3cr3t-for-workers-only"
TAKEOVER_SECONDS = 20


class Cluster:
    def __init__(self, work, workers, env):
        self.work, self.workers, self.env = work, workers, env

    def worker(self, *arguments, count=1):
        """Workers run in an empty folder, and only they have the token."""
        arguments = arguments or ("--allow-env", "TOKEN")
        started = [self.workers.start("worker", *arguments, env=self.env | {"TOKEN": TOKEN}) for _ in range(count)]
        wait_for(lambda: all("ready" in worker.err for worker in started))
        return started if count > 1 else started[0]

    def start(self, *arguments):
        return self.work.start(*(arguments or ("run", "job.yaml", "--cluster")), env=self.env)

    def run(self, *arguments):
        return self.start(*arguments).finish()

    def sql(self, query):
        ((schema,),) = sql(self.work.store(), "SELECT value FROM job WHERE facet = 'moved'")
        with psycopg.connect(self.env["ROWFERRY_DATABASE_URL"]) as db:
            db.execute(f"SET search_path = {json.loads(schema)}")
            return db.execute(query).fetchall()


@pytest.fixture
def cluster(work, tmp_path_factory, postgres_url, temporal):
    folder = tmp_path_factory.mktemp("workers")
    env = {
        "ROWFERRY_DATABASE_URL": postgres_url,
        "TEMPORAL_ADDRESS": temporal.address,
        "ROWFERRY_TASK_QUEUE": folder.name,
    }
    with Work(folder) as workers:
        yield Cluster(work, workers, env)


def send_job(work, api, rows, concurrency=8, request=None, execution=None, **sections):
    work.write("rows.csv", "id\n" + "".join(f"{n}\n" for n in range(1, rows + 1)))
    request = {"url": api.url, "auth": {"bearer": "{{ env.TOKEN }}"}, "json": {"id": {"from": "id"}}, **(request or {})}
    execution = {"concurrency": concurrency, **(execution or {})}
    work.job({"input": {"file": "rows.csv"}, "request": request, "execution": execution, **sections})


class Pace:
    """A handler that is slow until `hurry`, so that a run lasts as long as a test needs."""

    def __init__(self):
        self._hurrying = threading.Event()
        self.hurry = self._hurrying.set

    def __call__(self, request):
        self._hurrying.wait(0.2)


def assert_accounted(work, api, rows, most_unknown=0):
    seen, outcomes = Counter(int(request.json["id"]) for request in api.requests), work.outcomes()
    assert max(seen.values()) == 1
    assert sorted(result["row_number"] for result in work.results()) == list(range(1, rows + 1))
    unknown = {number for number, outcome in outcomes.items() if outcome == "unknown"}
    assert {number for number, outcome in outcomes.items() if outcome == "succeeded"} == seen.keys() - unknown
    assert seen.keys() | unknown == outcomes.keys()
    assert len(unknown) <= most_unknown
    assert work.summary()["total"] == work.summary()["input_total"] == rows


def lanes_taken(worker):
    return worker.err.count(": taken.")


def busy_worker(api, workers):
    wait_for(lambda: sum(map(lanes_taken, workers)) >= 4 and len(api.requests) > 30)
    return max(workers, key=lanes_taken)


def test_workers_send_a_file_and_no_secret_is_stored(cluster, work, api, temporal):
    api.handler = lambda request: (
        (422, f"bad, and your token is {TOKEN}")
        if request.json["id"] == "7"
        else (201, {"id": f"new-{request.json['id']}"})
    )
    send_job(work, api, 300, output={"file": "ids.csv", "columns": {"old": {"from": "id"}, "new": "{{ body.id }}"}})
    command = cluster.start()
    wait_for(lambda: "Waiting for a worker" in command.err)
    assert not api.requests
    workers = cluster.worker(count=2)
    assert command.finish().code == 1
    assert sorted(int(request.json["id"]) for request in api.requests) == list(range(1, 301))
    assert {request.headers["authorization"] for request in api.requests} == {f"Bearer {TOKEN}"}
    assert api.most_in_flight <= 8
    assert work.csv("ids.csv") == [{"old": str(n), "new": f"new-{n}"} for n in range(1, 301) if n != 7]
    assert json.loads(cluster.run("status", "--json").out)["failed"] == 1
    assert cluster.run("export", "--only", "failed", "-o", "failed.csv").code == 0
    assert [row["id"] for row in work.csv("failed.csv")] == ["7"]

    tables = [name for (name,) in cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema")]
    stored = repr([cluster.sql(f"SELECT * FROM {table}") for table in tables])
    history = temporal.cli("workflow", "show", "-w", f"rowferry-{work.run_dir().name}-1", "--detailed").stdout
    assert "your token is" in stored and "rowferry.lane" in history
    assert TOKEN not in stored + history + "".join(worker.err for worker in workers)
    assert api.url not in history

    api.handler = lambda request: (201, {"id": "at-last"})
    assert cluster.run("resume", "--retry", "failed").code == 0
    assert [request.json["id"] for request in api.requests[300:]] == ["7"]
    assert cluster.run().code == 2  # the job remembers what its workers sent


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_workers_lanes_are_taken_over(cluster, work, api, blow):
    api.handler = pace = Pace()
    send_job(work, api, 2000)
    workers, command = cluster.worker(count=2), cluster.start()
    victim = busy_worker(api, workers)
    (survivor,) = set(workers) - {victim}
    victim.signal(blow)
    wait_for(lambda: lanes_taken(survivor) == 4, TAKEOVER_SECONDS)
    before = len(api.requests)
    wait_for(lambda: len(api.requests) > before + 16)
    if blow == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
        wait_for(lambda: victim.err.count("lost") == lanes_taken(victim))
    pace.hurry()
    assert command.finish().code in (0, 1)
    assert_accounted(work, api, 2000, most_unknown=8)


def test_a_rolling_restart_leaves_nothing_unknown_and_no_acked_block(cluster, work, api):
    api.handler = lambda request: time.sleep(0.002)
    send_job(work, api, 12_000, execution={"rate_limit": {"requests_per_second": 1000}})
    worker, command = cluster.worker(), cluster.start()
    for sent in (2500, 5000):
        wait_for(lambda sent=sent: len(api.requests) > sent)
        worker.signal(signal.SIGTERM)
        assert worker.finish().code == 0
        assert worker.err.count("handed over") == 4
        done = {int(request.json["id"]) for request in api.requests}
        blocks = [
            {json.loads(line)["id"] for line in lz4.block.decompress(lines[8:]).splitlines()}
            for (lines,) in cluster.sql("SELECT lines FROM spool")
        ]
        assert 0 < len(blocks) < 48
        assert not any(done.issuperset(map(int, block)) for block in blocks)
        worker = cluster.worker()
    assert command.finish().code == 0
    assert_accounted(work, api, 12_000)


@pytest.mark.parametrize("server", ["postgres", "temporal"])
def test_a_run_outlasts_a_servers_restart(cluster, work, api, server, request):
    api.handler = pace = Pace()
    send_job(work, api, 2000)
    workers, command = cluster.worker(count=2), cluster.start()
    busy_worker(api, workers)
    request.getfixturevalue(server).restart()
    before = len(api.requests)
    wait_for(lambda: len(api.requests) > before + 16, TAKEOVER_SECONDS)
    pace.hurry()
    assert command.finish().code in (0, 1)
    assert_accounted(work, api, 2000, most_unknown=0 if server == "postgres" else 8)


def test_the_rate_holds_across_three_workers(cluster, work, nginx):
    server = nginx()
    work.write("rows.csv", "id\n" + "".join(f"{n}\n" for n in range(1200)))
    execution = {"concurrency": 12, "rate_limit": {"requests_per_second": 200}}
    work.job(
        {"input": {"file": "rows.csv"}, "request": {"url": server.url, "json": "{{ row }}"}, "execution": execution}
    )
    workers = cluster.worker("--max-lanes", "1", count=3)
    assert cluster.run("run", "job.yaml", "--cluster", "--lanes", "3").code == 0
    assert [lanes_taken(worker) for worker in workers] == [1, 1, 1]
    times = sorted(line["at"] for line in server.log())
    assert len(times) == 1200
    assert max(bisect_left(times, at + 1) - index for index, at in enumerate(times)) <= 210


def test_one_workers_429_pauses_them_all(cluster, work, api):
    api.handler = lambda request: (429, "", {"Retry-After": "3"}) if request.number == 60 else time.sleep(0.1)
    send_job(work, api, 120, concurrency=4)
    cluster.worker(count=2)
    assert cluster.run().code == 0
    refused_at = api.requests[59].at
    assert not [request for request in api.requests if refused_at + 1.5 < request.at < refused_at + 2.9]


def test_the_run_goes_on_without_its_command_and_resume_attaches(cluster, work, api):
    api.handler = pace = Pace()
    send_job(work, api, 600)
    worker, command = cluster.worker(), cluster.start()
    busy_worker(api, [worker])
    command.kill()
    before = len(api.requests)
    wait_for(lambda: len(api.requests) > before + 20)
    live = json.loads(cluster.run("status", "--json").out)
    assert (live["state"], live["unknown"]) == ("running", 0)
    for words in (["state", "job.yaml", "--reset"], ["run", "job.yaml", "--again"]):
        assert "Workers are still at the run" in work.run(*words, env=cluster.env | {"TOKEN": TOKEN}).err
    command = cluster.start("resume")
    wait_for(lambda: "Attached" in command.err)
    pace.hurry()
    assert command.finish().code == 0
    assert_accounted(work, api, 600)


def test_ctrl_c_stops_in_two_stages(cluster, work, api):
    api.handler = Pace()
    send_job(work, api, 400)
    worker, command = cluster.worker(), cluster.start()
    busy_worker(api, [worker])
    command.signal(signal.SIGINT)
    assert command.finish().code == 130
    stopped = work.summary()
    assert (stopped["state"], stopped["succeeded"], stopped["unknown"]) == ("stopped", len(api.requests), 0)

    api.handler = lambda request: HANG
    command = cluster.start("resume")
    wait_for(lambda: len(api.requests) == stopped["succeeded"] + 8)
    command.signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in command.err)
    command.signal(signal.SIGINT)
    assert command.finish().code == 130
    assert json.loads(cluster.run("status", "--json").out)["unknown"] == 8

    api.handler = lambda request: 200
    assert cluster.run("resume").code == 1
    assert_accounted(work, api, 400, most_unknown=8)


def test_rows_with_one_key_keep_their_order(cluster, work, api):
    work.write("rows.csv", "id,version\n" + "".join(f"{n % 23},{n}\n" for n in range(1500)))
    request = {"method": "PUT", "url": api.url + "/{{ row.id }}", "json": "{{ row.version | int }}"}
    work.job({"input": {"file": "rows.csv", "key": "row.id"}, "request": request, "execution": {"concurrency": 16}})
    cluster.worker(count=2)
    assert cluster.run().code == 0
    for key in range(23):
        assert [request.json for request in api.requests if request.path == f"/{key}"] == list(range(key, 1500, 23))


def paged(request):
    part, page = request.path.rpartition("/")[2], int(request.query.get("page", 0))
    rows = [{"id": f"{part}-{page}-{n}", "at": f"2024-01-0{page + 1}T00:00:0{n}Z"} for n in range(5)]
    return 200, {
        "data": [row for row in rows if row["at"] >= request.query.get("since", "")],
        "next": page + 1 if page < 2 else None,
    }


def pull_input(work, api):
    work.write("parts.csv", "name\n" + "".join(f"p{n}\n" for n in range(24)))
    return {
        "each": {"file": "parts.csv"},
        "http": {"url": api.url + "/parts/{{ parent.name }}", "query": {"page": "{{ page }}", "since": "{{ state }}"}},
        "records": "body.data",
        "paginate": {"next": "body.next"},
        "incremental": {"cursor": "row.at"},
        "key": "row.id",
    }


PULLED = sorted(f"p{part}-{page}-{n}" for part in range(24) for page in range(3) for n in range(5))


@pytest.mark.parametrize("target", ["file", "table"])
def test_workers_share_a_pull_and_the_next_run_adds_nothing(cluster, work, api, target):
    database = cluster.env["ROWFERRY_DATABASE_URL"]
    output = {"file": "out.jsonl"} if target == "file" else {"database": database, "table": "pulled"}
    work.job({"input": pull_input(work, api), "output": output, "execution": {"concurrency": 4}})
    lanes = set()

    def handler(request):
        lanes.update(cluster.sql("SELECT lane FROM partitions WHERE leaf = 1") if len(lanes) < 4 else ())
        return paged(request)

    api.handler = handler
    cluster.worker(count=2)
    for records in (360, 0):
        assert cluster.run().code == 0
        assert work.summary()["streams"]["input"]["records"] == records
        ids = (
            [row["id"] for row in work.jsonl("out.jsonl")]
            if target == "file"
            else [id for (id,) in cluster.sql("SELECT id FROM public.pulled")]
        )
        assert (sorted(ids), len(lanes)) == (PULLED, 4)


def test_windows_read_by_several_workers_merge_into_one_span(cluster, work, api):
    api.handler = lambda request: (200, [{"from": request.query["from"]}])
    source = {
        "http": {"url": api.url, "query": {"from": "{{ window.start }}"}},
        "incremental": {"start": "2020-01-01T00:00:00Z", "window": "30d"},
    }
    work.job({"input": source, "output": {"file": "out.jsonl"}, "execution": {"concurrency": 8}})
    cluster.worker(count=2)
    assert cluster.run().code == 0
    assert sorted(row["from"] for row in work.jsonl("out.jsonl")) == sorted(
        {request.query["from"] for request in api.requests}
    )
    assert len(json.loads(cluster.run("state", "job.yaml", "--json").out)["positions"]["input"]) == 1


def test_a_sync_survives_a_killed_worker_and_remembers_its_keys(cluster, work, api):
    def handler(request):
        time.sleep(0.01)
        return paged(request) if request.method == "GET" else 200

    api.handler = handler
    source = pull_input(work, api)
    del source["incremental"], source["http"]["query"]["since"]
    target = api.url.replace("127.0.0.1", "localhost")  # another origin, so that sending overlaps reading
    work.job({"input": source, "request": {"url": target, "json": "{{ row }}"}, "execution": {"concurrency": 4}})
    worker, command = cluster.worker(), cluster.start()
    wait_for(lambda: len(api.requests) > 40)
    worker.kill()
    cluster.worker()
    assert command.finish().code in (0, 1)
    results = work.results()
    assert sorted(result["key"] for result in results) == PULLED
    assert sorted(result["row_number"] for result in results) == sorted({result["row_number"] for result in results})
    cluster.run()
    posted = Counter(request.json["id"] for request in api.requests if request.method == "POST")
    assert max(posted.values()) == 1
    assert posted.keys() | {result["key"] for result in results if result["outcome"] == "unknown"} == set(PULLED)


def test_a_run_moves_between_this_machine_and_the_cluster_with_no_row_twice(cluster, work, api):
    send_job(work, api, 60)
    assert work.run("run", "job.yaml", "--limit", "10", env={"TOKEN": TOKEN}).code == 0
    cluster.worker()
    assert cluster.run().code == 2
    assert cluster.run("run", "job.yaml", "--cluster", "--skip-sent").code == 0
    assert work.run("run", "job.yaml", env={"TOKEN": TOKEN}).code == 2
    assert sorted(int(request.json["id"]) for request in api.requests) == list(range(1, 61))


def test_a_resume_that_cannot_reach_temporal_loses_nothing(cluster, work, api):
    send_job(work, api, 20)
    command = cluster.start()
    wait_for(lambda: "Waiting for a worker" in command.err)
    command.signal(signal.SIGINT)
    assert command.finish().code == 130
    assert work.run("resume", env=cluster.env | {"TEMPORAL_ADDRESS": f"127.0.0.1:{free_port()}"}).code == 3
    cluster.worker()
    assert cluster.run("resume").code == 0
    assert_accounted(work, api, 20)


def test_a_worker_reads_a_query(cluster, work):
    source = {"database": cluster.env["ROWFERRY_DATABASE_URL"], "query": "SELECT generate_series(1, 2500) AS n"}
    work.job({"input": source, "output": {"file": "out.jsonl"}})
    cluster.worker()
    assert cluster.run().code == 0
    assert [row["n"] for row in work.jsonl("out.jsonl")] == list(range(1, 2501))


@pytest.mark.parametrize(
    "source",
    [{"airbyte": {"command": ["true"]}}, {"database": "postgresql://127.0.0.1/d?password=pw", "query": "SELECT 1"}],
)
def test_an_input_that_would_expose_a_credential_is_refused(work, source):
    work.job({"input": source, "output": {"file": "out.jsonl"}})
    refused = work.run("run", "job.yaml", "--cluster")
    assert (refused.code, "--cluster" in refused.err) == (2, True)


def test_a_worker_gives_a_job_only_the_names_that_it_allows(cluster, work, api):
    send_job(work, api, 5)
    cluster.worker("--allow-env", "OTHER")
    halted = cluster.run()
    assert (halted.code, api.requests) == (3, [])
    assert "--allow-env TOKEN" in halted.err


@pytest.mark.parametrize(
    "request_, words",
    [
        ({"auth": {"bearer": "abc"}}, "would be stored"),
        ({"headers": {"X-Api-Key": "spelled-out-key"}}, "would be stored"),
        ({"query": {"api_key": "spelled-out-key"}}, "would be stored"),
        (
            {"auth": {"oauth2": {"token_url": "http://127.0.0.1/t", "client_id": "c", "refresh_token": "{{ env.R }}"}}},
            "refresh token",
        ),
        ({}, "ROWFERRY_DATABASE_URL is not set"),
    ],
)
def test_what_cannot_run_on_a_cluster_is_refused(work, api, request_, words):
    send_job(work, api, 1, request=request_)
    refused = work.run("run", "job.yaml", "--cluster", env={"ROWFERRY_DATABASE_URL": ""})
    assert refused.code == 2
    assert words in refused.err
    assert not list(work.path.rglob("run.json"))
