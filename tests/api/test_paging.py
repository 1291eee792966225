"""Paging through one partition: every style, bad replies, loops, and going on after a stop."""

import base64
from urllib.parse import quote

import pytest
from feeds import asked, ids, interrupt, items, landed, page_of, pull, run, source
from harness import DROP, Api

ROWS = items(10)


def at_page(token):
    return lambda request: request.query.get("page") == str(token)


def test_every_style_of_paging(work, api):
    def handler(request):
        style, page = request.path[1:], request.query.get("page")
        start = {"number": (int(page or 1) - 1) * 4}.get(style, int(page or 0))
        if style == "post":
            start = request.json.get("after", {"id": 0})["id"]
        rows, following = ROWS[start : start + 4], start + 4 if start + 4 < len(ROWS) else None
        link = {"Link": f'<{api.url}/first>; rel="first", <{api.url}/link?page={following}>; rel="next"'}
        body = {"data": rows, "more": bool(following), "token": following and str(following)}
        body |= {"url": following and f"?page={following}", "after": {"id": following} if following else {}}
        return 200, body, link if following else {}

    styles = {
        "token": {"next": "body.token"},
        "offset": {"next": "(page or 0) + records | length", "while": "records"},
        "number": {"next": "(page or 1) + 1", "while": "body.more"},
        "last_id": {"next": "records[-1].id"},
        "link": {"next_url": "links.next"},
        "url": {"next_url": "body.url"},
    }
    streams = {name: source(api, f"/{name}", paginate=paginate) for name, paginate in styles.items()}
    posting = {"url": f"{api.url}/post", "method": "POST", "json": {"after": "{{ page }}"}}
    streams["post"] = {"http": posting, "records": "body.data", "paginate": {"next": "body.after"}}
    api.handler = handler
    pull(work, {"streams": streams}, {"file": "{{ stream }}.jsonl"}, concurrency=3)
    run(work)
    assert {name: work.jsonl(f"{name}.jsonl") for name in streams} == dict.fromkeys(streams, ROWS)


def test_short_and_empty_pages_are_not_the_end(work, api):
    pages = [ROWS[:3], ROWS[3:5], [], ROWS[5:8]]

    def handler(request):
        at = int(request.query.get("page", 0))
        return 200, {"data": pages[at], "next": at + 1 if at < 3 else ""}

    api.handler = handler
    pull(work, source(api, query={"limit": 3}))
    run(work)
    assert landed(work) == ids(8)
    assert asked(api, "page") == [None, "1", "2", "3"]


def test_a_reply_that_is_no_page_is_retried_and_then_an_error(work, api):
    replies = {
        "html": (200, "<html>Sign in</html>", {"Content-Type": "text/html"}),
        "cut": (200, b'{"data": [{"id": 1}, {"id"'),
        "blank": (200, b""),
        "renamed": (200, {"results": ROWS}),
        "null": (200, {"data": None}),
    }
    api.handler = lambda request: replies[request.path[1:]]
    pull(work, {"streams": {name: source(api, f"/{name}") for name in replies}}, concurrency=5)
    assert "It has: results" in run(work, code=3).err
    assert sorted(request.path[1:] for request in api.requests) == sorted([*replies] * 2)
    assert {stream["status"] for stream in work.summary()["streams"].values()} == {"INCOMPLETE"}
    assert not (work.path / "out.jsonl").exists()


def test_reading_retries_throttles_and_refreshes_as_sending_does(work, api):
    troubles = {None: [DROP], "2": [(429, {}, {"Retry-After": 0})] * 3, "4": [401], "6": [(200, "<html>")], "8": [502]}
    grants = []

    def handler(request):
        if request.path == "/token":
            grants.append(f"granted-token-{len(grants)}")
            return 200, {"access_token": grants[-1], "expires_in": 3600}
        assert request.headers["Authorization"] == f"Bearer {grants[-1]}"
        waiting = troubles[request.query.get("page")]
        return waiting.pop() if waiting else page_of(ROWS, request)

    api.handler = handler
    oauth2 = {"token_url": f"{api.url}/token", "client_id": "me", "client_secret": "client-secret"}
    pull(work, source(api, http={"auth": {"oauth2": oauth2}}))
    run(work)
    assert (landed(work), len(grants), any(troubles.values())) == (ids(10), 2, False)


def test_a_rule_that_says_succeed_still_yields_the_records(work, api):
    api.handler = lambda request: (202, page_of(ROWS, request)[1])
    pull(work, source(api, http={"rules": [{"if": "status == 202", "then": "succeed"}]}))
    run(work)
    assert landed(work) == ids(10)


@pytest.mark.parametrize("following", [{0: 2, 2: 2}, {0: 2, 2: 4, 4: 6, 6: 2}], ids=["at once", "in a circle"])
def test_a_token_that_repeats_is_an_error_and_doubles_nothing(work, api, following):
    api.handler = lambda request: (
        200,
        page_of(ROWS, request)[1] | {"next": following[int(request.query.get("page", 0))], "call": request.number},
    )
    pull(work, source(api), "table")
    assert "repeats" in run(work, code=3).err
    assert len(api.requests) <= len(following) + 1
    run(work, "resume", code=3)
    api.handler = lambda request: page_of(ROWS, request)
    run(work, "resume")
    assert landed(work, "table") == ids(10)


def test_a_server_that_ignores_the_page_is_an_error_and_doubles_nothing(work, api):
    api.handler = lambda request: (200, {"data": ROWS[:2], "next": request.number})
    pull(work, source(api), "table")
    assert "same page" in run(work, code=3).err
    run(work, "resume", code=3)
    assert (landed(work, "table"), len(api.requests)) == (ids(2), 4)


def test_endless_empty_pages_are_an_error(work, api):
    api.handler = lambda request: (200, {"data": [], "next": request.number})
    pull(work, source(api))
    assert "1,000 pages in a row were empty" in run(work, code=3).err
    assert len(api.requests) == 1000


def test_more_with_no_next_page_is_an_error(work, api):
    api.handler = lambda request: (200, {"data": ROWS, "more": True})
    pull(work, source(api, paginate={"next": "body.next", "while": "body.more"}))
    assert "names no next page" in run(work, code=3).err


@pytest.mark.parametrize(("how", "output"), [("kill", "file"), ("kill", "table"), ("ctrl-c", "file")])
def test_a_resume_goes_on_from_the_page_in_flight(work, api, how, output):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api), output)
    interrupt(work, api, at_page(6), how)
    assert not (work.path / "out.jsonl").exists()
    run(work, "resume")
    assert landed(work, output) == ids(10)
    assert asked(api, "page") == [None, "2", "4", "6", "6", "8"]
    summary = work.summary()
    assert (summary["succeeded"], summary["input_total"], summary["resumed"]) == (10, 10, True)


def test_equal_rows_on_both_sides_of_a_kill_all_arrive(work, api):
    rows = [{"amount": number} for number in (1, 2, 1, 3, 1, 4)]
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api))
    interrupt(work, api, at_page(4))
    run(work, "resume")
    assert work.jsonl("out.jsonl") == rows


def refusing_once(api, token, refusal):
    refusals = [refusal]
    api.handler = lambda request: refusals.pop() if refusals and at_page(token)(request) else page_of(ROWS, request)


@pytest.mark.parametrize("refusal", [(400, "expired"), (404, "no such scroll"), (200, {"error": "invalid_cursor"})])
def test_a_refused_token_restarts_the_partition_and_doubles_nothing(work, api, refusal):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api, http={"rules": [{"if": "status == 404", "then": "skip"}]}), "table")
    interrupt(work, api, at_page(6))
    refusing_once(api, 6, refusal)
    assert "read from its start" in run(work, "resume").err
    assert landed(work, "table") == ids(10)


def test_a_restart_that_is_itself_killed_doubles_nothing(work, api):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api))
    interrupt(work, api, at_page(8))
    refusing_once(api, 8, (410, "expired"))
    interrupt(work, api, at_page(2), args=["resume"])
    run(work, "resume")
    assert landed(work) == ids(10)


def test_a_credential_in_a_next_link_is_never_stored(work, api):
    def handler(request):
        _, body = page_of(ROWS, request)
        link = f"/items?key={quote(request.query['key'], safe='')}&page={body['next']}"
        return 200, body | {"next": body["next"] and link}

    old, new = "first/secret+value", "second/secret+value"
    api.handler = handler
    pull(work, source(api, query={"key": "{{ env.KEY }}"}, paginate={"next_url": "body.next"}))
    interrupt(work, api, at_page(6), env={"KEY": old})
    files = b"".join(path.read_bytes() for path in work.path.rglob("*") if path.is_file())
    assert b"page=6" in files
    for spelling in (old.encode(), quote(old, safe="").encode(), base64.b64encode(old.encode())):
        assert spelling not in files
    run(work, "resume", env={"KEY": new})
    assert (landed(work), asked(api, "key", 4), asked(api, "page", 4)) == (ids(10), [new, new], ["6", "8"])


def test_a_next_link_to_another_origin_gets_no_credential(work, api):
    with Api() as other:
        api.handler = lambda request: (200, {"data": ROWS[:2], "next": f"{other.url}/more?key=the-secret-key&page=2"})
        other.handler = lambda request: (200, {"data": ROWS[2:]})
        http = {"auth": {"bearer": "{{ env.KEY }}"}, "headers": {"X-Api-Key": "{{ env.KEY }}"}}
        pull(work, source(api, http=http, paginate={"next_url": "body.next", "other_origin": "follow"}))
        run(work, env={"KEY": "the-secret-key"})
    assert landed(work) == ids(10)
    assert "the-secret-key" not in f"{other.requests[0].target} {other.requests[0].headers}"
