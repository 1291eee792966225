"""From an API or a query into an API."""

from collections import Counter

import pytest
from feeds import QUICK, asked, ids, interrupt, items, page_of, run, source, sql, stamp
from harness import HANG, Api, wait_for

CURSOR = {"cursor": "row.at"}


@pytest.fixture
def target():
    with Api() as server:
        yield server


def sync(work, read, target, path="/in", concurrency=1, **request):
    request = {"url": target.url + path, "json": "{{ row }}", **request}
    work.job({"input": read, "request": request, "retry": QUICK, "execution": {"concurrency": concurrency}})


def sent(target):
    return sorted(request.json["id"] for request in target.requests)


def assert_each_sent_once(work, target, count):
    """After a kill, a row whose intent was on disk is unknown, whether or not it had left."""
    unknown = sum(map(unknown_in, work.path.glob(".rowferry/runs/*")))
    assert max(Counter(sent(target)).values()) == 1
    assert count - unknown <= len(target.requests) <= count


def unknown_in(run_dir):
    return (run_dir / "results.jsonl").read_text().count('"outcome":"unknown"')


def test_delivery_overlaps_reading_and_a_second_run_sends_only_what_is_new(work, api, target):
    rows = items(6)

    def handler(request):
        if request.query.get("page") == "4":
            wait_for(lambda: len(target.requests) == 4)
        return page_of(rows, request)

    api.handler = handler
    sync(work, source(api, incremental=CURSOR), target)
    run(work)
    rows.append({"id": 7, "at": stamp(6)})
    run(work)
    assert sent(target) == ids(7)


def test_writing_to_the_source_waits_until_it_has_been_read(work, api):
    rows = items(9)

    def handler(request):
        if request.method == "GET":
            return page_of(rows, request)
        rows.remove(request.json)
        return 200

    api.handler = handler
    sync(work, source(api), api, concurrency=4)
    run(work)
    assert rows == []


def test_a_listing_that_failed_midway_starts_again_if_we_have_shifted_its_pages(work, api):
    rows, broken = items(9), ["4"] * 2

    def handler(request):
        if request.method == "POST":
            return rows.remove(request.json)
        return (broken.pop(), 500)[1] if request.query.get("page") in broken else page_of(rows, request)

    api.handler = handler
    sync(work, source(api), api)
    run(work, code=3)
    run(work, "resume")
    assert rows == []


@pytest.mark.parametrize(("how", "command"), [("kill", ["resume"]), ("ctrl-c", ["run", "job.yaml"])])
def test_a_stop_while_reading_sends_no_row_twice(work, api, target, how, command):
    api.handler = lambda request: page_of(items(10), request)
    sync(work, source(api, incremental=CURSOR), target, concurrency=2)
    interrupt(work, api, lambda request: request.query.get("page") == "6", how)
    assert work.run(*command).code in ((0, 1) if how == "kill" else (0,))
    assert_each_sent_once(work, target, 10)
    assert work.summary()["total"] - work.summary()["dropped"] == 10


def test_a_kill_while_sending_leaves_that_row_unknown(work, api, target):
    api.handler = lambda request: page_of(items(6), request)
    target.handler = lambda request: (work.process.kill(), HANG)[1] if request.number == 3 else 200
    sync(work, source(api, incremental=CURSOR), target)
    run(work, code=-9)
    run(work, code=1)
    assert work.outcomes()[3] == "unknown"
    run(work)
    assert_each_sent_once(work, target, 6)


def test_refused_rows_are_kept_for_retry_though_the_position_has_moved_on(work, api, target):
    api.handler = lambda request: page_of(items(4), request)
    target.handler = lambda request: 422 if request.json["id"] == 2 else 200
    sync(work, source(api, incremental=CURSOR), target)
    run(work, code=1)
    first = work.run_dir()
    run(work)
    assert (asked(api, "since")[-1], sent(target)) == (stamp(4), ids(4))
    target.handler, before = lambda request: 200, len(api.requests)
    run(work, "resume", first, "--retry", "failed")
    assert (sent(target), len(api.requests)) == ([1, 2, 2, 3, 4], before)
    run(work)
    assert len(target.requests) == 5


def pulled_whole(work, api, target, rows, read):
    """Leaves a run that has pulled every row, has delivered two, and was halted by the third."""

    def handler(request):
        wait_for(lambda: not sql(work.store(), "SELECT 1 FROM partitions WHERE status = 'waiting'"))
        return 401 if request.number == 3 else 200

    api.handler, target.handler = lambda request: page_of(rows, request), handler
    sync(work, read, target)
    run(work, code=3)
    target.handler = lambda request: 200
    del target.requests[2]


@pytest.mark.parametrize(
    "more", [{"incremental": CURSOR}, {"incremental": CURSOR, "key": "row.id"}, {"key": "row.id"}, {}], ids=repr
)
def test_an_edited_job_delivers_the_rows_that_were_pulled(work, api, target, more):
    rows = items(6)
    pulled_whole(work, api, target, rows, source(api, **more))
    del rows[3]  # it now exists only in the spool
    rows += items(1, first=7)
    sync(work, source(api, **more), target, path="/edited")
    if not more:
        assert "--skip-sent" in run(work, code=2).err
    run(work, "run", "job.yaml", *["--skip-sent"] * (not more))
    assert sent(target) == ids(7)
    assert {request.path for request in target.requests[2:]} == {"/edited"}


def test_an_edited_job_whose_key_names_the_parent_loses_no_row(work, api, target):
    read = source(api, "/{{ parent }}", each=["eu", "us"], key="[parent, row.id]", incremental=CURSOR)
    pulled_whole(work, api, target, items(3), read)
    sync(work, read, target, path="/edited")
    run(work)
    assert sent(target) == [1, 1, 2, 2, 3, 3]


def test_an_edited_job_whose_where_names_the_parent_loses_no_row(work, api, target):
    read = source(api, "/{{ parent }}", each=["eu"], where="parent == 'eu'", incremental=CURSOR)
    pulled_whole(work, api, target, items(5), read)
    sync(work, read, target, path="/edited")
    run(work)
    assert sent(target) == ids(5)


def test_a_limit_leaves_the_rest_for_the_next_run(work, api, target):
    api.handler = lambda request: page_of(items(9)[::-1], request)
    sync(work, source(api, incremental=CURSOR), target)
    run(work, "run", "job.yaml", "--limit", 3)
    assert sent(target) == [7, 8, 9]
    run(work)
    assert sent(target) == ids(9)


def test_a_plain_stream_beside_an_incremental_one_is_not_posted_twice(work, api, target):
    api.handler = lambda request: page_of(items(2, first=1 if request.path == "/plain" else 3), request)
    sync(work, {"streams": {"plain": source(api, "/plain"), "news": source(api, incremental=CURSOR)}}, target)
    run(work)
    assert "--skip-sent" in run(work, code=2).err
    assert sent(target) == ids(4)


def test_a_query_syncs_only_the_rows_that_changed(work, target):
    database = work.path / "in.db"
    sql(database, "CREATE TABLE people AS SELECT 1 AS id, 'a' AS name UNION SELECT 2, 'b'")
    read = {"database": "sqlite:///in.db", "query": "SELECT * FROM people ORDER BY id", "key": "row.id"}
    sync(work, read, target, "/people/{{ row.id }}", method="PUT")
    run(work)
    sql(database, "UPDATE people SET name = 'c' WHERE id = 2")
    run(work)
    assert [(r.path, r.json["name"]) for r in target.requests] == [
        ("/people/1", "a"),
        ("/people/2", "b"),
        ("/people/2", "c"),
    ]
