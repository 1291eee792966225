"""Many rows to a request, and a result for each."""

import pytest
from harness import DROP, HANG
from sending import counts, expect, kill, last_results, prepare, rows_of, start

BY_STATUS = {
    "size": 3,
    "results": "body.results",
    "rules": [
        {"if": "result.status == 429", "then": "retry"},
        {"if": "result.status == 420", "then": "throttle", "wait": 0},
        {"if": "result.status == 402", "then": "stop"},
        {"if": "result.status == 409", "then": "skip"},
        {"if": "result.status >= 400", "then": "fail", "message": "row {{ row.id }}: {{ result.status }}"},
    ],
}


def batches(api, path="/rows"):
    return [rows_of(request) for request in api.requests if request.path == path]


def statuses(*numbers):
    return 200, {"results": [{"status": number} for number in numbers]}


def in_turn(api, *replies):
    api.handler = lambda request: replies[request.number - 1]


def test_batches_are_full_across_blocks_and_a_limit_counts_rows(work, api):
    prepare(work, api.url, 2500, batch={"size": 700})
    expect(work.run("run", "job.yaml", "--limit", 10), 0)
    expect(work.run("run", "job.yaml"), 0)
    assert [len(rows) for rows in batches(api)] == [10, 700, 700, 700, 390]
    assert [row for rows in batches(api) for row in rows] == list(work.outcomes()) == list(range(1, 2501))


@pytest.mark.parametrize(("status", "attempts"), [(429, 2), (420, 1)])
def test_only_the_item_that_asks_for_it_goes_again(work, api, status, attempts):
    in_turn(api, statuses(201, status, 400), statuses(201), statuses(409))
    prepare(work, api.url, 4, {"idempotency_key": "Key"}, batch=BY_STATUS)
    expect(work.run("run", "job.yaml"), 1, "row 3: 400")
    assert batches(api) == [[1, 2, 3], [2], [4]]
    assert work.outcomes() == {1: "succeeded", 2: "succeeded", 3: "failed", 4: "skipped"}
    assert last_results(work)[2]["attempts"] == attempts
    assert len({request.headers["Key"] for request in api.requests}) == 3


def test_an_item_runs_out_of_attempts(work, api):
    api.handler = lambda request: statuses(*[429] * len(request.json))
    prepare(work, api.url, 2, batch=BY_STATUS, retry={"max_attempts": 3})
    expect(work.run("run", "job.yaml"), 1)
    assert batches(api) == [[1, 2]] * 3 and counts(work) == {"failed": 2}


def test_an_item_that_stops_the_run_stays_unprocessed(work, api):
    in_turn(api, statuses(201, 402, 201), statuses(201), statuses(201))
    prepare(work, api.url, 4, batch=BY_STATUS)
    expect(work.run("run", "job.yaml"), 3)
    assert counts(work) == {"succeeded": 2, "unprocessed": 2}
    expect(work.run("resume"), 0)
    assert batches(api) == [[1, 2, 3], [2], [4]]


def test_a_crash_in_the_second_round_leaves_only_its_items_unknown(work, api):
    in_turn(api, statuses(201, 429, 201), HANG)
    prepare(work, api.url, 3, batch=BY_STATUS)
    kill(start(work, api, 2))
    expect(work.run("resume"), 1)
    assert work.outcomes() == {1: "succeeded", 2: "unknown", 3: "succeeded"} and len(api.requests) == 2


def test_a_row_that_cannot_be_built_does_not_shift_the_results(work, api):
    work.write("rows.csv", "id\n1\nx\n3\n4\n")
    api.handler = lambda r: (200, {"results": [{"status": 400 if n == 3 else 201, "new": n * 10} for n in rows_of(r)]})
    batch = BY_STATUS | {"size": 4, "item": {"id": "{{ row.id | int }}"}}
    output = {"file": "out.csv", "keep_input": True, "columns": {"new": "{{ result.new }}"}}
    prepare(work, api.url, None, batch=batch, output=output)
    expect(work.run("run", "job.yaml", "--skip-invalid"), 1, "row 3: 400")
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "failed", 4: "succeeded"}
    assert [tuple(row.values()) for row in work.csv("out.csv")] == [("1", "10"), ("x", ""), ("3", ""), ("4", "40")]


@pytest.mark.parametrize(
    ("match", "names"),
    [
        ({"match_key": "result.of"}, [3, "1", 9]),
        ({"match_key": "result.of"}, [[3], [1], []]),
        ({"match_index": "result.of"}, [2, 0, 7]),
    ],
)
def test_results_are_matched_and_a_row_with_none_is_unknown(work, api, match, names):
    results = [{"of": name, "status": status} for name, status in zip(names, (400, 201, 400), strict=True)]
    in_turn(api, (200, {"results": results}))
    prepare(work, api.url, 3, batch=BY_STATUS | match, input={"file": "rows.csv", "key": "row.id"})
    expect(work.run("run", "job.yaml"), 1)
    assert work.outcomes() == {1: "succeeded", 2: "unknown", 3: "failed"}


def test_a_reply_that_says_nothing_of_its_rows_leaves_them_unknown(work, api):
    in_turn(api, statuses(201, 201, 201), (200, {}), (200, "<html>"), DROP, 500, 400)
    prepare(work, api.url, 18, batch=BY_STATUS)
    expect(work.run("run", "job.yaml"), 1)
    outcomes = work.outcomes()
    assert [outcomes[row] for row in range(1, 19)] == ["succeeded"] * 3 + ["unknown"] * 12 + ["failed"] * 3
    assert len(api.requests) == 6


@pytest.mark.parametrize(
    ("status", "rules"), [(413, []), (400, [{"if": "status == 400", "then": "split"}])], ids=["413", "rule"]
)
def test_a_split_finds_the_one_bad_row_and_spends_no_attempt(work, api, status, rules):
    api.handler = lambda request: status if 3 in rows_of(request) else 200
    prepare(work, api.url, 8, {"rules": rules}, batch={"size": 8}, retry={"max_attempts": 1})
    expect(work.run("run", "job.yaml"), 1)
    assert batches(api) == [[*range(1, 9)], [1, 2, 3, 4], [1, 2], [3, 4], [3], [4], [5, 6, 7, 8]]
    assert counts(work) == {"succeeded": 7, "failed": 1} and work.outcomes()[3] == "failed"


def test_a_crash_in_one_half_spares_the_other(work, api):
    in_turn(api, 413, HANG, 200)
    prepare(work, api.url, 4, batch={"size": 4})
    kill(start(work, api, 2))
    expect(work.run("resume"), 1)
    assert batches(api) == [[1, 2, 3, 4], [1, 2], [3, 4]]
    assert counts(work) == {"unknown": 2, "succeeded": 2}


def test_max_bytes(work, api):
    work.write("rows.csv", "id,pad\n" + "".join(f"{n},{'é' * (500 if n == 4 else 30)}\n" for n in range(1, 10)))
    prepare(work, api.url, None, batch={"size": 9, "max_bytes": 200})
    expect(work.run("run", "job.yaml", "--skip-invalid"), 1, "max_bytes")
    assert max(len(request.body) for request in api.requests) <= 200
    assert [row for rows in batches(api) for row in rows] == [1, 2, 3, 5, 6, 7, 8, 9]


def test_a_batch_in_doubt_goes_again_whole_with_its_key(work, api):
    in_turn(api, HANG, 200, 200)
    prepare(work, api.url, 5, {"idempotency_key": "Key"}, batch={"size": 3})
    kill(start(work, api, 1))
    prepare(work, api.url, 5, {"idempotency_key": "Key"}, batch={"size": 2})
    expect(work.run("run", "job.yaml", "--limit", 1), 0)
    expect(work.run("resume"), 0)
    assert batches(api) == [[1, 2, 3], [1, 2, 3], [4, 5]]
    assert api.requests[0].headers["Key"] == api.requests[1].headers["Key"] != api.requests[2].headers["Key"]


def test_a_batch_in_doubt_is_not_split_by_a_smaller_max_bytes(work, api):
    api.handler = lambda request: HANG if request.number == 1 else 200
    prepare(work, api.url, 4, {"idempotency_key": "Key"}, batch={"size": 4})
    kill(start(work, api, 1))
    prepare(work, api.url, 4, {"idempotency_key": "Key"}, batch={"size": 4, "max_bytes": 30})
    work.run("resume")
    assert batches(api) == [[1, 2, 3, 4]] * 2
    assert api.requests[0].headers["Key"] == api.requests[1].headers["Key"]


def submit_and_poll(api):
    return [
        {"name": "task", "url": f"{api.url}/rows", "json": "{{ items }}"},
        {"method": "GET", "url": api.url + "/tasks/{{ task.id }}", "until": "body.results"},
    ]


def test_a_submitted_batch_is_polled_after_a_crash_and_its_results_keep_their_places(work, api):
    in_turn(api, (202, {"id": 7}), HANG, (200, {}), statuses(201, 400, 429), (202, {"id": 8}), statuses(201))
    prepare(work, api.url, 3, steps=submit_and_poll(api), batch=BY_STATUS)
    kill(start(work, api, 2))
    expect(work.run("resume"), 1)
    assert [request.path for request in api.requests] == ["/rows", *["/tasks/7"] * 3, "/rows", "/tasks/8"]
    assert batches(api) == [[1, 2, 3], [3]]
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "succeeded"}


def create_and_tag(api, rules=()):
    return [
        {"url": f"{api.url}/rows", "json": "{{ items }}"},
        {"url": f"{api.url}/tags", "json": "{{ items }}", "rules": rules},
    ]


def test_items_that_go_again_do_not_repeat_an_earlier_step_that_applied_them(work, api):
    replies = iter([statuses(201, 429, 400), statuses(201), statuses(201)])
    api.handler = lambda request: next(replies) if request.path == "/tags" else 200
    prepare(work, api.url, 3, steps=create_and_tag(api), batch=BY_STATUS)
    expect(work.run("run", "job.yaml"), 1)
    expect(work.run("resume", "--retry", "failed"), 0)
    assert (batches(api), batches(api, "/tags")) == ([[1, 2, 3]], [[1, 2, 3], [2], [3]])


@pytest.mark.parametrize("status", [400, 413])
def test_a_split_does_not_repeat_an_earlier_step_that_applied_its_rows(work, api, status):
    api.handler = lambda request: status if request.path == "/tags" and len(request.json) > 1 else 200
    prepare(work, api.url, 2, steps=create_and_tag(api, [{"if": "status == 400", "then": "split"}]), batch={"size": 2})
    expect(work.run("run", "job.yaml"), 0)
    assert (batches(api), batches(api, "/tags")) == ([[1, 2]], [[1, 2], [1], [2]])


def test_retry_unknown_sends_the_last_step_again_for_a_row_that_had_no_result(work, api):
    in_turn(api, 200, (200, {"results": [{"at": 0}, {"at": 2}]}), (200, {"results": [{"at": 0}]}))
    prepare(work, api.url, 3, steps=create_and_tag(api), batch=BY_STATUS | {"match_index": "result.at"})
    expect(work.run("run", "job.yaml"), 1)
    expect(work.run("resume", "--retry", "unknown"), 0)
    assert (batches(api), batches(api, "/tags")) == ([[1, 2, 3]], [[1, 2, 3], [2]])
    assert counts(work) == {"succeeded": 3}


def test_a_split_does_not_forget_what_an_earlier_run_applied(work, api):
    steps = create_and_tag(api)
    steps[0]["method"] = "PUT"
    prepare(work, api.url, 2, steps=steps, batch={"size": 2}, input={"file": "rows.csv", "key": "row.id"})
    expect(work.run("run", "job.yaml"), 0)
    work.write("rows.csv", "id,note\n1,changed\n2,changed\n")
    api.handler = lambda request: 413 if len(request.json) > 1 else 200
    expect(work.run("run", "job.yaml"), 0)
    assert (batches(api), batches(api, "/tags")) == ([[1, 2], [1, 2], [1], [2]], [[1, 2]])
