"""A reply that the job cannot judge, or cannot build its output from, is kept: no row is sent again for it."""

import pytest
from harness import DROP
from sending import counts, expect, last_results, prepare, row_of, rows_of, script, sent

RUN = ("run", "job.yaml")
BY_OK = {"size": 2, "results": "body.results", "rules": [{"if": "not result.ok", "then": "fail"}]}


def with_ids(request):
    return 201, {"data": {"id": f"new{row_of(request)}"}, "status": "made"}


def output(**columns):
    return {"file": "ids.csv", "columns": {"old": "{{ row.id }}", **columns}}


def new_ids(work):
    return [row["new"] for row in work.csv("ids.csv")]


@pytest.mark.parametrize("command", [RUN, ("resume",)])
@pytest.mark.parametrize(("rows", "sent_first"), [(3, 3), (50, 20)])
def test_a_wrong_path_halts_and_its_correction_fills_in_every_value(work, api, command, rows, sent_first):
    api.handler = with_ids
    prepare(work, api.url, rows, output=output(new="{{ body.id }}"))
    expect(work.run(*RUN), 3, "output.columns.new", '"data"')
    assert len(api.requests) == sent_first
    prepare(work, api.url, rows, output=output(new="{{ body.data.id }}"))
    expect(work.run(*command), 0)
    assert sent(api) == list(range(1, rows + 1))
    assert new_ids(work) == [f"new{row}" for row in range(1, rows + 1)]


def test_one_wrong_column_beside_a_right_one_halts_at_the_end(work, api):
    api.handler = with_ids
    prepare(work, api.url, 30, output=output(status="{{ body.status }}", new="{{ body.id }}"))
    for _ in range(2):
        expect(work.run(*RUN), 3, "output.columns.new")
    prepare(work, api.url, 30, output=output(status="{{ body.status }}", new="{{ body.data.id }}"))
    expect(work.run("resume"), 0)
    assert len(api.requests) == 30 and new_ids(work) == [f"new{row}" for row in range(1, 31)]


def test_a_wrong_path_into_a_batch_s_results_is_corrected_too(work, api):
    api.handler = lambda request: (200, {"results": [{"id": f"new{row}"} for row in rows_of(request)]})
    batch = {"size": 2, "results": "body.results"}
    prepare(work, api.url, 4, batch=batch, output=output(new="{{ result.uid }}"))
    expect(work.run(*RUN), 3, "output.columns.new")
    prepare(work, api.url, 4, batch=batch, output=output(new="{{ result.id }}"))
    expect(work.run("resume"), 0)
    assert len(api.requests) == 2 and new_ids(work) == ["new1", "new2", "new3", "new4"]


def test_a_field_that_only_some_replies_have_raises_no_question(work, api):
    api.handler = lambda request: (200, {"id": request.number} | ({"note": "late"} if request.number == 29 else {}))
    prepare(work, api.url, 30, output=output(new="{{ body.id }}", note="{{ body.note }}"))
    expect(work.run(*RUN), 0)
    assert [row["note"] for row in work.csv("ids.csv")] == [""] * 28 + ["late", ""]
    work.write("rows.csv", "id\n31\n")
    expect(work.run(*RUN), 0)  # the job has once seen it


def test_a_column_that_comes_after_its_replies_are_gone_is_pointed_out(work, api):
    api.handler = with_ids
    for rows, columns, is_new in ((2, {}, False), (3, {"new": "{{ body.data.id }}"}, True), (4, None, False)):
        wanted = output(**({"new": "{{ body.data.id }}"} if columns is None else columns))
        prepare(work, api.url, rows, output=wanted, input={"file": "rows.csv", "key": "row.id"})
        assert ("will not get it" in work.run(*RUN).err) == is_new
    assert new_ids(work) == ["", "", "new3", "new4"]


def test_a_field_with_a_default_may_never_come(work, api):
    prepare(work, api.url, 25, output=output(new="{{ body.id | default(none) }}"))
    expect(work.run(*RUN), 0)


def test_a_failed_conversion_fails_its_row_which_is_not_sent_again(work, api):
    api.handler = lambda request: (200, {"id": "junk" if request.number == 1 else "7"})
    prepare(work, api.url, 3, output=output(new="{{ body.id | int }}"))
    expect(work.run(*RUN), 1, "was applied")
    assert counts(work) == {"failed": 1, "succeeded": 2}
    assert last_results(work)[1]["classification"] == "bad_column"
    expect(work.run("resume", "--retry", "failed"), 1)
    expect(work.run("export", "job.yaml", "--only", "failed", "-o", "failed.csv"), 0)
    expect(work.run(*RUN, "--input", "failed.csv"), 1)
    prepare(work, api.url, 3, output=output(new="{{ body.id }}"))
    expect(work.run("resume", "job.yaml", "--retry", "failed"), 0)
    assert sent(api) == [1, 2, 3] and sorted(new_ids(work)) == ["7", "7", "junk"]


@pytest.mark.parametrize(
    ("body", "condition"),
    [
        ({"errors": [{"message": "no"}]}, "body.errors"),
        ({"error": "no"}, "body.error"),
        ({"ok": False}, "body.ok == false"),
        ({"success": False}, "body.success == false"),
    ],
)
@pytest.mark.parametrize(("then", "outcome"), [("fail", "failed"), ("succeed", "succeeded"), ("unknown", "unknown")])
def test_an_error_in_a_200_halts_until_a_rule_judges_the_same_reply(work, api, body, condition, then, outcome):
    script(api, {2: (200, body)})
    prepare(work, api.url, 3)
    expect(work.run(*RUN), 3, f"{{if: {condition}, then: {then}}}")
    assert counts(work) == {"succeeded": 1, "unprocessed": 2}
    prepare(work, api.url, 3, {"rules": [{"if": condition, "then": then}]})
    expect(work.run("resume"), int(then != "succeed"))
    assert work.outcomes() == {1: "succeeded", 2: outcome, 3: "succeeded"}
    assert sent(api) == [1, 2, 3]


@pytest.mark.parametrize("command", [RUN, ("resume",)])
def test_an_error_in_a_200_halts_again_with_no_request_while_the_job_is_as_it_was(work, api, command):
    script(api, {1: (200, {"ok": False})})
    prepare(work, api.url, 2)
    expect(work.run(*RUN), 3)
    expect(work.run(*command), 3, "body.ok")
    assert sent(api) == [1]


def test_an_error_in_a_batch_s_200_is_judged_again_too(work, api):
    api.handler = lambda request: (200, {"errors": request.number == 1})
    prepare(work, api.url, 4, batch={"size": 2})
    expect(work.run(*RUN), 3, "body.errors")
    prepare(work, api.url, 4, {"rules": [{"if": "body.errors", "then": "unknown"}]}, batch={"size": 2})
    expect(work.run("resume"), 1)
    assert counts(work) == {"unknown": 2, "succeeded": 2} and len(api.requests) == 2


def test_replies_that_only_look_like_errors_raise_no_question(work, api):
    bodies = [{"errors": []}, {"error": None}, {"error": ""}, {"errors": False}, {"errors": {}}, {"errors": 0}]
    bodies += [{"ok": True}, {"data": {"error": "the row's own"}}, [{"error": "x"}], 'text with "error": 1']
    script(api, {row: (200, body) for row, body in enumerate(bodies, 1)})
    prepare(work, api.url, len(bodies))
    expect(work.run(*RUN), 0)


@pytest.mark.parametrize(
    "job",
    [{"request": {"json": {"id": "{{ row.id }}", "error": "disk"}}}, {"output": output(why="{{ body.error }}")}],
    ids=["sent", "read"],
)
def test_an_error_field_that_the_job_knows_raises_no_question(work, api, job):
    api.handler = lambda request: (200, {"error": "disk"})
    prepare(work, api.url, 2, **job)
    expect(work.run(*RUN), 0)


def test_a_broken_rule_is_corrected_with_no_request(work, api):
    api.handler = lambda request: (200, {"n": "x"})
    prepare(work, api.url, 2, {"rules": [{"if": "body.n | int > 0", "then": "fail"}]})
    expect(work.run(*RUN), 3, "could not be applied")
    prepare(work, api.url, 2, {"rules": [{"if": "body.n != 'x'", "then": "fail"}]})
    expect(work.run("resume"), 0)
    assert sent(api) == [1, 2]


def test_a_wrong_path_to_a_batch_s_results_is_corrected_with_no_request(work, api):
    api.handler = lambda request: (200, {"results": [{"ok": row != 2} for row in rows_of(request)]})
    for items, code in (("body.items", 3), ("body.results", 1)):
        prepare(work, api.url, 4, batch=BY_OK | {"results": items})
        expect(work.run(*RUN), code)
    assert counts(work) == {"succeeded": 3, "failed": 1} and len(api.requests) == 2


@pytest.mark.parametrize(
    ("wrong", "short_reply"), [({"match_key": "result.uid"}, None), ({}, 2)], ids=["matches none", "wrong length"]
)
def test_results_that_cannot_be_matched_are_matched_once_the_job_is_corrected(work, api, wrong, short_reply):
    def bulk(request):
        extra = [{"id": 0}] if request.number == short_reply else []
        return 200, {"results": [{"id": row, "ok": True} for row in rows_of(request)] + extra}

    api.handler = bulk
    for batch, code in ((wrong, 3), ({"match_key": "result.id"}, 0)):
        prepare(work, api.url, 6, batch=BY_OK | batch, input={"file": "rows.csv", "key": "row.id"})
        expect(work.run(*RUN), code)
    assert len(api.requests) == 3


def test_an_error_in_one_result_that_no_rule_judges_halts(work, api):
    api.handler = lambda request: (200, {"results": [{"ok": row != 4} for row in rows_of(request)]})
    prepare(work, api.url, 6, batch=BY_OK | {"rules": []})
    expect(work.run(*RUN), 3, "{if: result.ok == false, then: fail}", "batch.rules")
    prepare(work, api.url, 6, batch=BY_OK)
    expect(work.run("resume"), 1)
    assert counts(work) == {"succeeded": 5, "failed": 1} and len(api.requests) == 3


@pytest.mark.parametrize("then", ["fail", "retry"])
@pytest.mark.parametrize(("corrected", "code"), [("not body.made", 0), ("not body.mad | default(false)", 1)])
def test_a_rule_that_holds_only_for_a_missing_field_halts_the_first_request(work, api, then, corrected, code):
    api.handler = lambda request: (200, {"made": True})
    prepare(work, api.url, 2, {"rules": [{"if": "not body.mad", "then": then}]})
    expect(work.run(*RUN), 3, "has no `body.mad`")
    prepare(work, api.url, 2, {"rules": [{"if": corrected, "then": "fail"}]})
    expect(work.run("resume"), code)
    assert sent(api) == [1, 2]


def test_so_does_such_a_rule_for_a_batch_s_results(work, api):
    api.handler = lambda request: (200, {"results": [{"made": True} for _ in request.json]})
    for field, code in (("mad", 3), ("made", 0)):
        prepare(work, api.url, 4, batch=BY_OK | {"rules": [{"if": f"not result.{field}", "then": "fail"}]})
        expect(work.run(*RUN), code)
    assert len(api.requests) == 2


def test_a_reply_that_gives_its_error_in_place_of_the_field_simply_fails(work, api):
    script(api, {1: (200, {"error": "taken"}), 2: (200, {"id": 7}), 3: 200})
    prepare(work, api.url, 3, {"rules": [{"if": "not body.id", "then": "fail"}]})
    expect(work.run(*RUN), 1)
    assert work.outcomes() == {1: "failed", 2: "succeeded", 3: "failed"}


def test_a_rule_for_one_kind_of_error_does_not_pass_the_others(work, api):
    api.handler = lambda request: (200, {"errors": [{"type": "INTERNAL"}]})
    prepare(work, api.url, 1, {"rules": [{"if": "body.errors[0].type == 'RATE_LIMITED'", "then": "throttle"}]})
    expect(work.run(*RUN), 3, "INTERNAL")


def test_a_kept_reply_holds_no_credential(work, api):
    api.handler = lambda request: (200, {"error": request.headers["Authorization"]}, {"Set-Cookie": "s=cookie-value"})
    prepare(work, api.url, 1, {"auth": {"bearer": "{{ env.KEY }}"}})
    finished = work.run(*RUN, env={"KEY": "q7w8e9r0t1y2u3"})
    expect(finished, 3)
    stored = finished.err.encode() + b"".join(path.read_bytes() for path in work.path.rglob("*") if path.is_file())
    assert b"q7w8e9r0t1y2u3" not in stored and b"cookie-value" not in stored


def test_a_partial_outage_leaves_twenty_rows_unknown_and_no_more(work, api):
    api.handler = lambda request: DROP if request.number % 5 == 0 else 200
    prepare(work, api.url, 1000)
    expect(work.run(*RUN), 3, "20 of the last 1,000")
    assert counts(work) == {"succeeded": 80, "unknown": 20, "unprocessed": 900}


def test_batches_that_all_fail_alike_halt(work, api):
    api.handler = lambda request: (200, {"results": [{"ok": False} for _ in request.json]})
    prepare(work, api.url, 200, batch=BY_OK)
    expect(work.run(*RUN), 3)
    assert counts(work) == {"failed": 40, "unprocessed": 160}


def test_twenty_forbidden_in_a_row_halt_even_after_a_success(work, api):
    api.handler = lambda request: 200 if request.number == 1 else 403
    prepare(work, api.url, 30)
    expect(work.run(*RUN), 3, "forbidden")
    assert counts(work) == {"succeeded": 1, "failed": 20, "unprocessed": 9}


@pytest.mark.parametrize("headers", [{"Retry-After": 0}, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 0}])
def test_a_403_that_asks_for_a_wait_is_a_throttle(work, api, headers):
    script(api, {1: [(403, "", headers), 200]})
    prepare(work, api.url, 1)
    expect(work.run(*RUN), 0)


def test_a_409_after_an_attempt_in_doubt_means_that_the_key_is_in_use(work, api):
    script(api, {1: [DROP, 409, 200], 2: 409})
    prepare(work, api.url, 2, {"idempotency_key": "Idempotency-Key"})
    expect(work.run(*RUN), 1)
    assert work.outcomes() == {1: "succeeded", 2: "failed"}


def test_a_long_429_shows_the_server_s_reason(work, api):
    script(api, {1: (429, {"message": "daily quota used up"}, {"Retry-After": 90_000})})
    prepare(work, api.url, 1)
    expect(work.run(*RUN), 3, "daily quota used up")
