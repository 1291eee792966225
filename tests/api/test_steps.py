"""Several requests for each row: `when`, `until`, and never repeating a step that was applied."""

import signal

import pytest
from harness import DROP, HANG, wait_for
from sending import ID, Hold, counts, expect, kill, last_results, prepare, start


def calls(api):
    return [f"{request.method} {request.path}" for request in api.requests]


def in_turn(api, *replies):
    api.handler = lambda request: replies[min(request.number, len(replies)) - 1]


def create_then(api, **second):
    return [
        {"name": "made", "url": f"{api.url}/rows", "json": ID},
        {"url": api.url + "/rows/{{ made.id }}", **second},
    ]


def polling(api, **more):
    return create_then(api, method="GET", until="body.done", **more)


MADE, BUSY, DONE = (201, {"id": "a/1"}), (200, {"done": False}), (200, {"done": True})
CREATE, POLL, AMEND = "POST /rows", "GET /rows/a%2F1", "POST /rows/a%2F1"


def test_find_then_update_or_create(work, api):
    api.handler = lambda request: (200, {"items": [{"id": 70}] if request.query.get("id") == "1" else []})
    steps = [
        {"name": "find", "method": "GET", "url": f"{api.url}/search", "query": ID},
        {"when": "find.items", "method": "PUT", "url": api.url + "/rows/{{ find.items[0].id }}"},
        {"when": "not find.items", "url": f"{api.url}/rows", "json": ID},
    ]
    prepare(work, api.url, 2, steps=steps)
    expect(work.run("run", "job.yaml"), 0)
    assert calls(api) == ["GET /search", "PUT /rows/70", "GET /search", CREATE]


def test_a_row_for_which_no_step_runs_is_skipped(work, api):
    api.handler = lambda request: 403
    prepare(work, api.url, 30, {"when": "row.id != '1'"})
    expect(work.run("run", "job.yaml"), 3)
    assert counts(work) == {"skipped": 1, "failed": 20, "unprocessed": 9}
    assert last_results(work)[1]["classification"] == "not_needed"


def test_a_crash_in_a_poll_resumes_the_poll(work, api):
    in_turn(api, MADE, BUSY, HANG, 502, DONE)
    output = {"file": "out.jsonl", "columns": {"id": "{{ made.id }}", "done": "{{ body.done }}"}}
    prepare(work, api.url, 1, steps=polling(api), output=output)
    kill(start(work, api, 3))
    expect(work.run("resume"), 0)
    assert calls(api) == [CREATE, *[POLL] * 4]
    assert work.jsonl("out.jsonl") == [{"id": "a/1", "done": True}]


@pytest.mark.parametrize("reply", [BUSY, 404, 500])
def test_a_poll_that_fails_or_runs_out_of_time_is_unknown_and_a_retry_only_polls(work, api, reply):
    in_turn(api, MADE, reply)
    prepare(work, api.url, 1, steps=polling(api, until_timeout=0.1))
    expect(work.run("run", "job.yaml"), 1)
    assert counts(work) == {"unknown": 1}
    in_turn(api, DONE)
    expect(work.run("resume", "--retry", "unknown"), 0)
    assert calls(api).count(CREATE) == 1 and counts(work) == {"succeeded": 1}


def test_a_poll_that_cannot_be_built_is_unknown(work, api):
    in_turn(api, (202, {}))
    prepare(work, api.url, 1, steps=polling(api))
    expect(work.run("run", "job.yaml"), 1)
    assert counts(work) == {"unknown": 1} and calls(api) == [CREATE]


def test_a_rule_can_fail_a_poll(work, api):
    in_turn(api, MADE, (200, {"error": "bad row"}))
    prepare(work, api.url, 1, steps=polling(api, rules=[{"if": "body.error", "then": "fail"}]))
    expect(work.run("run", "job.yaml"), 1, "bad row")
    assert counts(work) == {"failed": 1}


def test_until_may_not_repeat_a_request_that_is_not_idempotent(work, api):
    prepare(work, api.url, 1, {"until": "body.done"})
    expect(work.run("run", "job.yaml"), 2, "idempotent")
    assert not api.requests


@pytest.mark.parametrize(("reply", "outcome"), [(400, "failed"), (DROP, "unknown"), (HANG, "unknown")])
def test_retry_goes_on_after_the_step_that_was_applied(work, api, reply, outcome):
    in_turn(api, MADE, reply, 200)
    prepare(work, api.url, 1, steps=create_then(api))
    process = start(work, api, 2)
    kill(process) if reply is HANG else process.finish()
    expect(work.run("resume"), 1)
    assert counts(work) == {outcome: 1}
    if outcome == "unknown":
        expect(work.run("run", "job.yaml"), 2, "--skip-sent")
    expect(work.run("resume", "--retry", outcome), 0)
    assert calls(api) == [CREATE, AMEND, AMEND]


def test_a_new_run_goes_on_after_the_step_that_was_applied(work, api):
    in_turn(api, MADE, 400, 200)
    prepare(work, api.url, 1, steps=create_then(api))
    expect(work.run("run", "job.yaml"), 1)
    expect(work.run("run", "job.yaml"), 0)
    assert calls(api) == [CREATE, AMEND, AMEND]


def test_a_split_rule_on_a_later_step_does_not_undo_an_earlier_one(work, api):
    in_turn(api, MADE, 400, MADE)
    prepare(work, api.url, 1, steps=create_then(api, json=ID, rules=[{"if": "status == 400", "then": "split"}]))
    expect(work.run("run", "job.yaml"), 1)
    expect(work.run("resume", "--retry", "failed"), 0)
    assert calls(api) == [CREATE, AMEND, AMEND]


def test_a_halt_between_steps_resumes_between_them(work, api):
    in_turn(api, (202, "", {"Location": "/tasks/5"}), 401, 200)
    prepare(work, api.url, 1, steps=[{"url": f"{api.url}/rows"}, {"url": "{{ headers.Location }}"}])
    expect(work.run("run", "job.yaml"), 3)
    expect(work.run("resume"), 0)
    assert calls(api) == [CREATE, "POST /tasks/5", "POST /tasks/5"]


def test_a_stop_lets_a_row_finish_its_steps(work, api):
    hold = Hold(MADE)
    api.handler = lambda request: hold(request) if request.number == 1 else 200
    prepare(work, api.url, 2, steps=create_then(api))
    process = start(work, api, 1)
    process.signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in process.err)
    hold.set()
    expect(process.finish(), 130)
    assert calls(api) == [CREATE, AMEND] and counts(work) == {"succeeded": 1, "unprocessed": 1}


def test_each_step_has_its_own_idempotency_key(work, api):
    in_turn(api, DROP, MADE, HANG, 200)
    prepare(work, api.url, 1, steps=[step | {"idempotency_key": "Key"} for step in create_then(api)])
    kill(start(work, api, 3))
    expect(work.run("resume"), 0)
    first, again, second, resumed = (request.headers["Key"] for request in api.requests)
    assert first == again != second == resumed


def test_a_keyed_row_is_remembered_through_a_run_that_had_no_need_of_it(work, api):
    prepare(work, api.url, None, {"when": "row.go == 'yes'"}, input={"file": "rows.csv", "key": "row.id"})
    for first, second in [("yes", "no"), ("no", "no"), ("yes", "yes")]:
        work.write("rows.csv", f"id,go\n1,{first}\n2,{second}\n")
        expect(work.run("run", "job.yaml"), 0)
    assert [request.json["id"] for request in api.requests] == ["1", "2"]
