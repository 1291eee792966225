"""What is retried, what is unknown and what halts, and the rules that change it."""

import socket
import time
from collections import Counter
from email.utils import formatdate

import pytest
from harness import DROP, HANG, Api, wait_for
from sending import counts, expect, last_results, prepare, script, sent, times

from rowferry.core.retry import Policy

MOVED = {"Location": "/elsewhere"}
SHORT = {"timeout": {"read_seconds": 1}}


def cut_off(request):
    request.write(b"HTTP/1.1 200 OK\r\ncontent-length: 50\r\n\r\n{")
    return DROP


def garbage(request):
    request.write(b"not http\r\n\r\n")
    return DROP


# The first reply, and then the outcome and the requests made: if the request is idempotent, and if it is not.
AGAIN, FAILED, UNKNOWN = ("succeeded", 2), ("failed", 1), ("unknown", 1)
TABLE = [
    (204, ("succeeded", 1), ("succeeded", 1)),
    *((reply, AGAIN, AGAIN) for reply in (429, 425, (503, "", {"Retry-After": 0}), 409, 507)),
    *((reply, AGAIN, UNKNOWN) for reply in (408, 500, 502, 503, 504, (500, "", {"Retry-After": 0}))),
    *((reply, AGAIN, UNKNOWN) for reply in (DROP, cut_off, garbage)),
    *(((status, "", MOVED), FAILED, UNKNOWN) for status in (302, 303)),
    *(((status, "", MOVED), FAILED, FAILED) for status in (301, 307, 308)),
    *((status, FAILED, FAILED) for status in (400, 403, 404, 413, 422)),
]


@pytest.mark.parametrize(
    ("options", "idempotent"),
    [
        ({"method": "POST"}, False),
        ({"method": "PATCH"}, False),
        ({"method": "PUT", "idempotent": False}, False),
        ({"method": "PUT"}, True),
        ({"method": "POST", "idempotent": True}, True),
    ],
)
def test_the_table(work, api, options, idempotent):
    script(api, {row: [line[0], 200] for row, line in enumerate(TABLE, 1)})
    prepare(work, api.url, len(TABLE), options, retry={"statuses": [409, 507]})
    expect(work.run("run", "job.yaml"), 1)
    outcomes, seen = work.outcomes(), times(api)
    found = [(line[0], (outcomes[row], seen[row])) for row, line in enumerate(TABLE, 1)]
    assert found == [(line[0], line[1 if idempotent else 2]) for line in TABLE]
    assert {(request.method, request.path) for request in api.requests} == {(options["method"], "/rows")}


def test_results_say_what_happened_and_what_to_do(work, api):
    script(api, {1: 502, 2: (301, "", MOVED), 3: DROP, 4: (400, "é" * 5000), 5: 425, 6: [429] * 4 + [200], 7: HANG})
    prepare(work, api.url, 7, retry={"max_attempts": 3}, execution=SHORT)
    expect(work.run("run", "job.yaml"), 1)
    results = last_results(work)
    assert [(r["outcome"], r["classification"], r["status_code"], r["attempts"]) for r in results.values()] == [
        ("unknown", "http_server_error", 502, 1),
        ("failed", "http_redirect", 301, 1),
        ("unknown", "network_error", None, 1),
        ("failed", "http_client_error", 400, 1),
        ("failed", "http_client_error", 425, 3),
        ("succeeded", "success", 200, 1),
        ("unknown", "timeout_error", None, 1),
    ]
    assert "retry.statuses" in results[1]["error"] and "idempotent" in results[1]["error"]
    assert "/elsewhere" in results[2]["error"]
    assert results[4]["error"] == "é" * 1000
    assert results[5]["retryable"] and not results[4]["retryable"]
    expect(work.run("resume"), 1)
    assert times(api) == {1: 1, 2: 1, 3: 1, 4: 1, 5: 3, 6: 5, 7: 1}


def test_a_keyed_request_stays_unknown_if_no_later_attempt_settles_it(work, api):
    script(api, {1: [DROP, 409], 2: 500, 3: [500, 200], 4: 400})
    prepare(work, api.url, 4, {"idempotency_key": "Idempotency-Key"}, retry={"max_attempts": 2})
    work.run("run", "job.yaml")
    assert work.outcomes() == {1: "unknown", 2: "unknown", 3: "succeeded", 4: "failed"}


def test_a_delete_that_finds_nothing_succeeded_only_after_an_attempt_in_doubt(work, api):
    script(api, {1: [DROP, 404], 2: 404, 3: [425, 404], 4: [HANG, 404]})
    prepare(work, api.url, 4, {"method": "DELETE", "url": api.url + "/{{ row.id }}", "json": None}, execution=SHORT)
    work.run("run", "job.yaml")
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "failed", 4: "succeeded"}


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_redirects_of_a_read_are_followed_but_not_for_ever(work, api, method):
    places = {1: "/9", 2: "/2", 3: "ftp://127.0.0.1/", 4: "http://[broken"}
    script(api, {row: (302, "", {"Location": place}) for row, place in places.items()})
    prepare(work, api.url, 4, {"method": method, "url": api.url + "/{{ row.id }}", "json": None})
    expect(work.run("run", "job.yaml"), 1)
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "failed", 4: "failed"}
    assert times(api)[9] == 1 and times(api)[2] <= 11


def test_a_server_that_starts_late_gets_every_row_once(work):
    late = Api()  # bound, so the port is ours, and not yet listening
    prepare(
        work,
        late.url,
        6,
        concurrency=3,
        retry={"max_attempts": 20, "initial_backoff_seconds": 0.05, "max_backoff_seconds": 5},
    )
    process = work.start("run", "job.yaml", "--verbose")
    wait_for(lambda: "refused" in process.err)
    with late:
        expect(process.finish(), 0)
    assert sorted(sent(late)) == [1, 2, 3, 4, 5, 6]


def test_a_server_that_stays_away_halts_the_run(work):
    late = Api()
    prepare(work, late.url, 4, concurrency=2)
    expect(work.run("run", "job.yaml"), 3, "Cannot reach", "rowferry resume")
    assert counts(work) == {"unprocessed": 4}
    with late:
        expect(work.run("resume"), 0)
    assert sorted(sent(late)) == [1, 2, 3, 4]


def test_a_timeout_while_connecting_proves_that_nothing_left(work):
    with socket.create_server(("127.0.0.1", 0)) as mute:  # it never answers the TLS greeting
        settings = {"execution": {"timeout": {"connect_seconds": 0.1}}, "retry": {"max_attempts": 2}}
        prepare(work, f"https://127.0.0.1:{mute.getsockname()[1]}", 2, **settings)
        expect(work.run("run", "job.yaml"), 3, "timed out")
    assert counts(work) == {"unprocessed": 2}


def test_a_401_halts_and_leaves_the_row_unprocessed(work, api):
    script(api, {2: [401, 200]})
    prepare(work, api.url, 3)
    expect(work.run("run", "job.yaml"), 3, "401")
    assert counts(work) == {"succeeded": 1, "unprocessed": 2}
    expect(work.run("resume"), 0)
    assert sent(api) == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lambda number: 403, {"failed": 20, "unprocessed": 980}),
        (lambda number: 200 if number == 1 else 500, {"succeeded": 1, "unknown": 20, "unprocessed": 979}),
    ],
    ids=["the first fail alike", "unknown in a row"],
)
def test_a_run_that_spoils_every_row_halts_after_twenty(work, api, reply, expected):
    api.handler = lambda request: reply(request.number)
    prepare(work, api.url, 1000)
    expect(work.run("run", "job.yaml"), 3, "20")
    assert counts(work) == expected and len(api.requests) == 1000 - expected["unprocessed"]


def test_failures_after_a_success_do_not_halt(work, api):
    api.handler = lambda request: 200 if request.number == 1 else 422
    prepare(work, api.url, 30)
    expect(work.run("run", "job.yaml"), 1)
    assert counts(work) == {"succeeded": 1, "failed": 29}


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (429, True), (503, False)])
def test_a_wait_of_over_two_hours_halts(work, api, status, as_date):
    script(api, {2: (status, "", {"Retry-After": formatdate(time.time() + 9000, usegmt=True) if as_date else 9000})})
    prepare(work, api.url, 3)
    expect(work.run("run", "job.yaml"), 3)
    assert counts(work) == {"succeeded": 1, "unprocessed": 2}


def test_retry_after_can_be_ignored(work, api):
    script(api, {1: [(503, "", {"Retry-After": 9000}), (429, "", {"Retry-After": 9000}), 200]})
    prepare(work, api.url, 1, retry={"respect_retry_after": False})
    expect(work.run("run", "job.yaml"), 0)


def test_backoff_doubles_within_its_bounds():
    policy = Policy(20, frozenset(), 1, 30, 0.2, True)
    assert [policy.backoff(failures, 0.5) for failures in (1, 2, 3, 6, 5000)] == [1, 2, 4, 30, 30]
    assert (policy.backoff(1, 0), policy.backoff(9, 0.99), policy.backoff(1, 0.5, at_least=90)) == (0.8, 30, 90)


def test_rules(work, api):
    rules = [
        {"if": "status == 403 and headers['X-RateLimit-Remaining'] == '0'", "then": "throttle", "wait": 0},
        {"if": "status == 409", "then": "succeed"},
        {"if": "status == 500 and body.rolled_back", "then": "fail"},
        {"if": "body.error.code == 'exists'", "then": "skip"},
        {"if": "body.busy", "then": "retry"},
        {"if": "body.closed", "then": "stop", "message": "closed until {{ body.closed }}"},
        {"if": "not body.ok", "then": "fail", "message": "{{ body.error }}"},
    ]
    ok, page = (200, {"ok": True}), "<html>Bad gateway</html>"
    cases = [
        (ok, "succeeded", 1),
        ([(403, "", {"x-ratelimit-remaining": 0})] * 3 + [ok], "succeeded", 4),
        (409, "succeeded", 1),
        ((500, {"rolled_back": True}), "failed", 1),
        ((200, {"error": {"code": "exists"}}), "skipped", 1),
        ((200, {"busy": True}), "failed", 2),
        ((200, {"error": "no channel"}), "failed", 1),
        ((502, page), "unknown", 1),
        ([(429, page), (425, page), ok], "succeeded", 3),
        ((200, {"closed": "Monday"}), None, 1),
        (ok, None, 0),
    ]
    script(api, {row: case[0] for row, case in enumerate(cases, 1)})
    prepare(work, api.url, len(cases), {"rules": rules}, retry={"max_attempts": 2})
    expect(work.run("run", "job.yaml"), 3, "closed until Monday")
    assert [(work.outcomes().get(row), times(api)[row]) for row in range(1, 12)] == [case[1:] for case in cases]
    assert last_results(work)[7]["error"] == "no channel"


def test_a_rule_that_cannot_be_applied_leaves_unknown_only_what_is_in_doubt(work, api):
    junk, fine = {"n": "x"}, (200, {"n": 0})
    script(api, {1: [(429, junk), fine], 2: (400, junk), 3: (200, junk), 4: [(425, junk), fine]})
    prepare(work, api.url, 4, {"rules": [{"if": "body.n | int > status", "then": "fail"}]})
    expect(work.run("run", "job.yaml"), 1, "rule could not be applied")
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "unknown", 4: "succeeded"}


def test_no_reply_is_odd_enough_to_break_the_run(work, api):
    bodies = [
        b"\xff\xfe\x00\xd8",
        b'{"a": "\\ud800"}',
        b'{"a": 1e9999999999999999999999}',
        b'{"a": ' + b"9" * 5000 + b"}",
        b'{"a": NaN}',
        b"\x1b[2J\x00",
        b"",
        *(b'{"a":' + b"[" * depth + b"]" * depth + b"}" for depth in (400, 950, 1400, 100_000)),
    ]
    kinds = ["application/json", "text/plain; charset=utf-16", "text/plain; charset=nonsense"]
    replies = [(status, body, {"Content-Type": kind}) for body in bodies for kind in kinds for status in (200, 400)]
    replies += [[(503, "", {"Retry-After": wait}), 200] for wait in ("-1", "nan", "soon", "\xe9")]
    script(api, dict(enumerate(replies, 1)))
    rule = {"if": "status == 400", "then": "fail", "message": "{{ body.a }}", "wait": "body.a"}
    columns = {"a": "{{ body.a | default(none) }}"}
    prepare(work, api.url, len(replies), {"rules": [rule]}, output={"file": "o.jsonl", "columns": columns})
    expect(work.run("run", "job.yaml"), 1)
    results = list(last_results(work).values())[:-4]
    assert {result["classification"] for result in results[1::2]} == {"http_client_error"}
    # Where the value for `a` is there but past a limit, that must not pass in silence.
    found = Counter(result["classification"] for result in results[::2])
    assert found == {"success": 5 * len(kinds), "bad_column": 6 * len(kinds)}
