"""A row is the same row in a later run, whatever has been edited: it is never created twice, and never stranded."""

import pytest
from feeds import items, page_of, run, source
from harness import DROP, HANG, Api, wait_for
from sending import ID, expect, kill, numbered, prepare, recorded, script, sent, start

KEYED = {"file": "rows.csv", "key": "row.id"}
RUN = ("run", "job.yaml")
TABLE = {"database": "sqlite:///out.db", "table": "items", "columns": ID}


@pytest.fixture
def target():
    with Api() as server:
        yield server


def sync(work, target, read):
    work.job({"input": read, "request": {"url": target.url, "json": ID}})


def test_a_keyless_sync_that_is_made_incremental_posts_no_row_again(work, api, target):
    rows = items(3)
    api.handler = lambda request: page_of(rows, request)
    sync(work, target, source(api))
    run(work)
    rows += items(1, first=4)
    sync(work, target, source(api, incremental={"cursor": "row.at"}))
    expect(work.run(*RUN), 2, "--skip-sent")
    run(work, *RUN, "--skip-sent")
    run(work)
    assert sent(target) == [1, 2, 3, 4]


def test_a_question_is_still_asked_after_a_kill_while_the_rows_are_read(work, api, target):
    rows = items(2)
    api.handler = lambda request: page_of(rows, request)
    sync(work, target, source(api))
    run(work)
    rows += items(2, first=3)
    api.handler = lambda request: HANG if request.query.get("page") else page_of(rows, request)
    kill(start(work, api, 3))
    api.handler = lambda request: page_of(rows, request)
    expect(work.run(*RUN), 2, "--skip-sent")
    assert sent(target) == [1, 2]


@pytest.mark.parametrize("selects", [{"where": "row.id > 2"}, {"query": {"least": 3}}, {"path": "/recent"}])
def test_reread_brings_what_a_wider_source_selects_and_posts_no_row_again(work, api, target, selects):
    is_narrow = lambda request: request.path == "/recent" or "least" in request.query  # noqa: E731
    api.handler = lambda request: page_of(items(4)[2 * is_narrow(request) :], request)
    sync(work, target, source(api, incremental={"cursor": "row.at"}, **selects))
    run(work)
    sync(work, target, source(api, incremental={"cursor": "row.at"}))
    expect(work.run(*RUN), 2, "--reread", "--keep-state")
    run(work, *RUN, "--reread")
    assert sent(target) == [3, 4, 1, 2]


@pytest.mark.parametrize("output", [{}, {"output": TABLE}], ids=["", "and a table for the while"])
def test_post_then_put_then_post_creates_nothing_twice(work, api, output):
    prepare(work, api.url, 2, input=KEYED)
    run(work)
    prepare(work, api.url, 2, {"method": "PUT"}, input=KEYED, **output)
    run(work)
    prepare(work, api.url, 3, input=KEYED)
    run(work, *RUN, *(["--keep-state"] if output else []))
    assert [request.json["id"] for request in api.requests if request.method == "POST"] == ["1", "2", "3"]


def test_keyless_rows_that_a_spreadsheet_has_respelt_are_the_same_if_their_requests_are(work, api):
    prepare(work, api.url, None, {"json": {"cents": "{{ row.price | number * 100 }}"}})
    work.write("rows.csv", "price\n12.50\n")
    run(work)
    work.write("rows.csv", "price\n12.5\n3\n")
    expect(work.run(*RUN), 2, "1 of these rows")
    run(work, *RUN, "--skip-sent")
    assert len(api.requests) == 2


def test_skip_sent_leaves_an_unknown_row_within_reach(work, api):
    script(api, {2: [DROP, 200]})
    prepare(work, api.url, 3)
    run(work, code=1)
    run(work, *RUN, "--skip-sent", code=1)
    run(work, "export", "job.yaml", "--only", "unknown", "-o", "unknown.csv")
    assert [row["id"] for row in work.csv("unknown.csv")] == ["2"]
    run(work, "resume", "job.yaml", "--retry", "unknown")
    assert sent(api) == [1, 2, 3, 2]


@pytest.mark.parametrize("read", [{"file": "rows.csv"}, KEYED], ids=["keyless", "keyed"])
def test_a_request_in_doubt_keeps_its_idempotency_key_when_the_input_gains_a_row(work, api, read):
    script(api, {1: [HANG, 200]})
    prepare(work, api.url, 1, {"idempotency_key": "Idempotency-Key"}, input=read)
    kill(start(work, api, 1))
    work.write("rows.csv", "id\n2\n1\n")
    run(work, *RUN, "--skip-sent")
    keys = [(request.json["id"], request.headers["Idempotency-Key"]) for request in api.requests]
    assert len(keys) == 3 and len(set(keys)) == len(dict(keys)) == len({key for _, key in keys}) == 2


def test_after_an_edit_retry_sends_just_the_failed_row(work, api):
    api.handler = lambda request: 422 if request.json == {"id": "7"} else 200
    prepare(work, api.url, 40)
    run(work, code=1)
    prepare(work, api.url, 40, {"json": ID | {"kind": "person"}})
    run(work, "resume", "--retry", "failed")
    assert [request.json for request in api.requests[40:]] == [{"id": "7", "kind": "person"}]


def test_a_keyless_row_that_was_corrected_halfway_does_not_start_afresh_from_the_old_file(work, api):
    api.handler = lambda request: 422 if request.json.get("note") == "bad" else 200
    steps = [{"url": f"{api.url}/first", "json": ID}, {"url": f"{api.url}/second", "json": "{{ row }}"}]
    prepare(work, api.url, None, steps=steps)
    work.write("rows.csv", "id,note\n1,bad\n")
    run(work, code=1)
    run(work, "export", "-o", "failed.csv")
    work.write("failed.csv", (work.path / "failed.csv").read_text().replace("bad", "good"))
    run(work, *RUN, "--input", "failed.csv")
    run(work, *RUN, "--skip-sent")
    assert [request.path for request in api.requests] == ["/first", "/second", "/second"]


def test_a_row_that_is_forgotten_is_sent_again_and_the_failed_can_be_given_up(work, api):
    script(api, {3: 422})
    prepare(work, api.url, 3, input=KEYED)
    run(work, code=1)
    run(work, "state", "job.yaml", "--forget", "1")
    run(work, "state", "job.yaml", "--forget-failed")
    run(work, "export", "job.yaml", "--only", "failed", "-o", "failed.csv")
    numbered(work, 2)
    run(work)
    assert (sent(api), work.csv("failed.csv")) == ([1, 2, 3, 1], [])


def test_a_store_that_has_lost_its_log_is_damaged_and_no_fresh_start(work, api):
    script(api, {40: HANG})
    prepare(work, api.url, 50)
    process = start(work, api, 40)
    wait_for(lambda: recorded(work))
    kill(process)
    work.store().with_suffix(".db-wal").unlink()
    expect(work.run(*RUN), 2, "damaged")
    assert len(api.requests) == 40


def test_a_run_with_nothing_new_leaves_little_behind(work, api):
    def size():
        return sum(path.stat().st_size for path in (work.path / ".rowferry").rglob("*") if path.is_file())

    prepare(work, api.url, 20_000, {"method": "PUT"}, input=KEYED, batch={"size": 1000, "item": ID})
    run(work)
    before = size()
    for _ in range(3):
        run(work)
    assert size() - before < 3 * 20_000
    assert (len(api.requests), work.summary()["skipped"], work.results()) == (20, 20_000, [])


def test_keep_runs_deletes_the_older_reports_and_no_row(work, api):
    script(api, {1: [422, 200]})
    prepare(work, api.url, 1, input=KEYED, state={"keep_runs": 2})
    run(work, code=1)
    for number in (2, 3, 4):
        work.write("rows.csv", f"id\n{number}\n")
        run(work)
    assert len(list(work.path.glob(".rowferry/runs/*"))) == 2
    run(work, "resume", "job.yaml", "--retry", "failed")
    assert sent(api) == [1, 2, 3, 4, 1]
