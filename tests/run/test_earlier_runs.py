"""What earlier runs sent is not sent again: through --retry of one of them, and edits to the key."""

import pytest
from harness import HANG, wait_for
from sending import prepare, row_of, script, sent, times

keyed_or_not = pytest.mark.parametrize(
    "source", [{"file": "rows.csv"}, {"file": "rows.csv", "key": "row.id"}], ids=["keyless", "keyed"]
)


def fail_once(work, api, source):
    script(api, {2: 422, 3: 422})
    prepare(work, api.url, 3, input=source)
    assert work.run("run", "job.yaml").code == 1
    return work.run_dir()


def later_run(work, *more):
    known = set(work.path.rglob("run.json"))
    work.run("run", "job.yaml", "--skip-sent", *more)
    (made,) = set(work.path.rglob("run.json")) - known
    return made.parent


@keyed_or_not
def test_it_waits_for_a_later_run_that_holds_the_same_rows(work, api, source):
    first = fail_once(work, api, source)
    script(api, {})
    later_run(work, "--limit", "1")
    refused = work.run("resume", first, "--retry", "failed")
    assert (refused.code, "unfinished" in refused.err) == (2, True)
    assert work.run("run", "job.yaml").code == work.run("resume", first, "--retry", "failed").code == 0
    assert sent(api) == [1, 2, 3, 2, 3]


@keyed_or_not
def test_a_later_run_knows_what_an_earlier_ones_retry_delivered(work, api, source):
    first = fail_once(work, api, source)
    second = later_run(work)
    script(api, {})
    assert (
        work.run("resume", first, "--retry", "failed").code == work.run("resume", second, "--retry", "failed").code == 0
    )
    assert times(api) == {1: 1, 2: 3, 3: 3}


@keyed_or_not
def test_an_interrupted_retry_leaves_nothing_to_go_again_unchecked(work, api, source):
    first = fail_once(work, api, source)
    later_run(work)
    script(api, {2: HANG})
    process = work.start("resume", first, "--retry", "failed")
    wait_for(lambda: len(api.requests) == 6)
    process.kill()
    process.finish()
    script(api, {})
    work.run("run", "job.yaml", "--skip-sent")
    work.run("resume", first, "--retry", "failed")
    assert sent(api)[5:] == [2, 3]


def test_a_key_in_flight_at_a_crash_is_not_sent_again_when_the_source_repeats_it(work, api):
    resumed = False

    def handler(request):
        if request.method == "POST":
            return 200 if resumed else HANG
        if "page" in request.query and not resumed:
            return HANG
        return 200, {"data": [{"id": 1, "page": request.query.get("page")}], "next": None if request.query else "2"}

    api.handler = handler
    source = {
        "http": {"url": api.url, "query": {"page": "{{ page }}"}},
        "records": "body.data",
        "paginate": {"next": "body.next"},
    }
    prepare(work, api.url.replace("127.0.0.1", "localhost"), None, input=source | {"key": "row.id"})
    process = work.start("run", "job.yaml")
    wait_for(lambda: len(api.requests) == 3)
    process.kill()
    process.finish()
    resumed = True
    assert work.run("resume").code == 1
    assert [row_of(request) for request in api.requests if request.method == "POST"] == [1]


def test_a_limit_does_not_cut_a_batch_in_doubt_at_a_blocks_edge(work, api):
    api.handler = lambda request: HANG if request.number == 2 else 200
    prepare(work, api.url, 1500, {"idempotency_key": "Key"}, batch={"size": 700})
    process = work.start("run", "job.yaml")
    wait_for(lambda: len(api.requests) == 2)
    process.kill()
    process.finish()
    assert work.run("run", "job.yaml", "--limit", "1").code == 0
    in_doubt, again = api.requests[1:]
    assert (again.body, again.headers["key"]) == (in_doubt.body, in_doubt.headers["key"])


def test_rows_sent_before_the_job_had_a_key_do_not_go_again(work, api):
    prepare(work, api.url, 8)
    assert work.run("run", "job.yaml", "--limit", "5").code == 0
    prepare(work, api.url, None, input={"file": "rows.csv", "key": "row.id"})
    assert work.run("run", "job.yaml").code == work.run("run", "job.yaml").code == 0
    assert sent(api) == list(range(1, 9))


@pytest.mark.parametrize("key", [{}, {"key": "'x' ~ row.id"}], ids=["removed", "changed"])
def test_rows_sent_under_another_key_do_not_go_again_unasked(work, api, key):
    prepare(work, api.url, 8, input={"file": "rows.csv", "key": "row.id"})
    assert work.run("run", "job.yaml", "--limit", "5").code == 0
    prepare(work, api.url, None, input={"file": "rows.csv", **key})
    refused = work.run("run", "job.yaml")
    assert (refused.code, "--again" in refused.err, len(api.requests)) == (2, True, 5)
    assert work.run("run", "job.yaml", "--again").code == 0
    work.run("run", "job.yaml")
    assert len(api.requests) == 13


def test_retrying_a_failed_row_does_not_supersede_a_later_unknown_one_of_its_key(work, api):
    healed = False

    def handler(request):
        is_poll = request.method == "GET"
        if not healed and (is_poll or request.json["id"] == "1"):
            return 400
        return 200, {"done": True}

    api.handler = handler
    work.write("rows.csv", "id,key\n1,a\n2,a\n")
    put = {"method": "PUT", "url": api.url, "json": {"id": {"from": "id"}}}
    steps = [put, {"method": "GET", "url": api.url, "until": "body.done"}]
    prepare(work, api.url, None, input={"file": "rows.csv", "key": "row.key"}, steps=steps)
    work.run("run", "job.yaml")
    assert work.outcomes() == {1: "failed", 2: "unknown"}
    healed = True
    assert work.run("resume", "--retry", "failed", "--retry", "unknown").code == 0
    assert work.outcomes() == {1: "skipped", 2: "succeeded"}
