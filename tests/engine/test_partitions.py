"""Many partitions at once: where they come from, how they share the readers, and how they fail."""

import signal
import sys
import threading

import pytest
from feeds import QUICK, ids, interrupt, items, landed, page_of, pull, run, source, sql
from harness import HANG, Api, loads, wait_for


def children(request, count=4):
    parent = int(request.path.rpartition("/")[2])
    return page_of(items(count, first=(parent - 1) * count + 1), request)


def test_partitions_from_a_list_a_file_and_a_query(work, api):
    work.write("parents.csv", "id,wanted\n1,yes\n2,yes\n3,no\n")
    sql(work.path / "in.db", "CREATE TABLE parents AS SELECT 1 AS id UNION SELECT 2")
    parents = {
        "listed": [{"id": 1}, {"id": 2}, {"id": 1}],
        "filed": {"file": "parents.csv", "where": "row.wanted == 'yes'"},
        "queried": {"database": "sqlite:///in.db", "query": "SELECT id FROM parents"},
    }
    api.handler = children
    streams = {name: source(api, "/of/{{ parent.id }}", each=each) for name, each in parents.items()}
    pull(work, {"streams": streams}, {"file": "{{ stream }}.jsonl"})
    run(work)
    assert [landed(work, f"{name}.jsonl") for name in parents] == [ids(8)] * 3
    assert {name: (s["status"], s["records"]) for name, s in work.summary()["streams"].items()} == dict.fromkeys(
        parents, ("COMPLETE", 8)
    )


@pytest.mark.parametrize("concurrency", [1, 5])
def test_children_of_children_survive_a_kill_while_parents_are_listed(work, api, concurrency):
    api.handler = children
    teams = source(api, "/teams/{{ parent.id }}", each=source(api, "/orgs/1"))
    columns = {"id": "{{ row.id }}", "team": "{{ parent.id }}", "org": "{{ parent.parent.id }}"}
    output = {"file": "out.jsonl", "columns": columns}
    pull(work, source(api, "/users/{{ parent.id }}", each=teams), output, concurrency)
    interrupt(work, api, lambda request: request.target == "/teams/3?page=2")
    run(work, "resume")
    expected = [{"id": n + 1, "team": n // 4 + 1, "org": n // 16 + 1} for n in range(64)]
    assert sorted(work.jsonl("out.jsonl"), key=lambda row: row["id"]) == expected


def test_partitions_are_read_side_by_side_up_to_the_concurrency(work, api):
    together = threading.Barrier(4, timeout=60)

    def handler(request):
        together.wait()
        return children(request, 1)

    api.handler = handler
    pull(work, source(api, "/of/{{ parent }}", each=ids(12)), concurrency=4)
    run(work)
    assert (landed(work), api.most_in_flight) == (ids(12), 4)


def test_children_are_read_while_their_parents_are_still_being_listed(work, api):
    api.handler = lambda request: page_of(items(40), request) if request.path == "/parents" else children(request, 1)
    pull(work, source(api, "/of/{{ parent.id }}", each=source(api, "/parents")))
    run(work)
    paths = [request.path for request in api.requests]
    assert paths.index("/of/1") < 10
    assert (landed(work), api.most_in_flight) == (ids(40), 1)


def many_children(work, api, count):
    parents = [{"id": number} for number in ids(count)]
    api.handler = lambda request: (200, {"data": parents}) if request.path == "/parents" else children(request, 1)
    pull(work, source(api, "/of/{{ parent.id }}", each=source(api, "/parents")))


def test_more_partitions_than_the_inbox_holds_finish_at_concurrency_1(work, api):
    many_children(work, api, 10_100)
    run(work)
    assert landed(work) == ids(10_100)


def test_36000_partitions_wait_on_disk_and_are_not_listed_again(work, api):
    many_children(work, api, 36_000)
    interrupt(work, api, lambda request: request.path == "/of/101")
    interrupt(work, api, lambda request: request.path == "/of/201", args=["resume"])
    assert [request.path for request in api.requests].count("/parents") == 1
    assert loads(run(work, "status", "--json").out)["streams"]["input"]["partitions_left"] == 36_000 - 200


def test_a_failed_partition_spares_the_others_and_is_all_that_resume_reads(work, api):
    api.handler = lambda request: (500, "broken") if request.target == "/of/2?page=2" else children(request)
    streams = {"mixed": source(api, "/of/{{ parent }}", each=[1, 2, 3]), "sound": source(api, "/of/4")}
    pull(work, {"streams": streams}, "table", concurrency=2)
    err = run(work, code=3).err
    assert "mixed: INCOMPLETE" in err and "sound: COMPLETE" in err and "broken" in err
    assert landed(work, "table") == [n for n in ids(16) if n not in (7, 8)]
    api.handler, before = children, len(api.requests)
    run(work, "resume")
    assert [request.target for request in api.requests[before:]] == ["/of/2?page=2"]
    assert landed(work, "table") == ids(16)
    assert work.summary()["streams"]["mixed"]["status"] == "COMPLETE"


def test_a_failed_listing_spares_the_children_that_it_had_found(work, api):
    api.handler = lambda request: 500 if request.target == "/parents/1?page=2" else children(request)
    pull(work, source(api, "/of/{{ parent.id }}", each=source(api, "/parents/1")), "table")
    run(work, code=3)
    assert landed(work, "table") == ids(8)
    api.handler = children
    run(work, "resume")
    assert landed(work, "table") == ids(16)


def test_skip_ends_a_partition_whose_parent_is_gone(work, api):
    api.handler = lambda request: 404 if request.path == "/of/3" else children(request)
    rules = [{"if": "status == 404", "then": "skip"}]
    pull(work, source(api, "/of/{{ parent }}", http={"rules": rules}, each=[1, 3, 2]))
    run(work)
    assert landed(work) == ids(8)


def test_status_shows_each_stream_while_it_is_read(work, api):
    api.handler = lambda request: HANG if request.target in ("/of/1", "/of/2?page=2") else children(request)
    pull(work, {"streams": {name: source(api, f"/of/{n}") for n, name in enumerate("abc", 1)}}, "table", concurrency=3)
    process = work.start("run", "job.yaml")
    wait_for(lambda: len(api.requests) == 5)

    def statuses():
        streams = loads(run(work, "status", "--json").out)["streams"]
        return [streams[name]["status"] for name in "abc"]

    wait_for(lambda: statuses() == ["STARTED", "RUNNING", "COMPLETE"])
    process.signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in process.err)
    process.signal(signal.SIGINT)
    assert process.finish().code == 130
    assert statuses() == ["INCOMPLETE", "INCOMPLETE", "COMPLETE"]
    api.handler = children
    run(work, "resume")
    assert landed(work, "table") == ids(12)


def test_an_output_that_fails_midway_ends_an_endless_pull(work, api):
    def endless(request):
        at = int(request.query.get("page", 0))
        return 200, {"data": [{"id": at * 100 + n} for n in ids(100)], "next": at + 1 if at < last else None}

    last, api.handler = 10**9, endless
    database = work.path / "out.db"
    sql(database, "CREATE TABLE items (id INTEGER)")
    sql(database, "CREATE TRIGGER full BEFORE INSERT ON items WHEN new.id > 250 BEGIN SELECT raise(ABORT, 'full'); END")
    pull(work, source(api), "table")
    assert "full" in run(work, code=3).err
    sql(database, "DROP TRIGGER full")
    last = len(api.requests) + 1
    run(work, "resume")
    assert landed(work, "table") == ids((last + 1) * 100)


def peak_megabytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_flat_with_a_fast_source_and_a_target_that_stalls(work, api):
    rows, peaks = b",".join(b'{"id":"@-%d","text":"%s"}' % (n, b"x" * 500) for n in range(1000)), {}

    def handler(request):
        at = int(request.query.get("page", 0))
        if at in (20, 200):
            peaks[at] = peak_megabytes(work.process)
        return HANG if at == 200 else (200, b'{"next":%d,"data":[%s]}' % (at + 1, rows.replace(b"@", b"%d" % at)))

    api.handler = handler
    with Api() as target:
        target.handler = lambda request: HANG
        request = {"url": target.url, "method": "PUT", "json": "{{ row }}"}
        timeout = {"read_seconds": 170}
        work.job({"input": source(api), "request": request, "retry": QUICK, "execution": {"timeout": timeout}})
        work.start("run", "job.yaml")
        wait_for(lambda: 200 in peaks, 150)
    assert peaks[200] < min(peaks[20] + 20, 150), "90 MB more were read"
