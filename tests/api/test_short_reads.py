"""A read that would leave rows behind fails and says why, and its near twin runs with no question."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from feeds import OUTPUTS, asked, ids, items, landed, page_of, pull, run, source, sql, stamp
from harness import DROP, Api
from sending import counts

ROWS = items(5)
CURSOR = {"cursor": "row.at"}


def one_page(api, **more):
    return {"http": {"url": api.url}, "records": "body.data", **more}


@pytest.mark.parametrize(
    ("more", "headers", "advice"),
    [
        ({}, {"Link": '</?page=2>; rel="next"'}, "next_url: links.next"),
        ({"has_more": True}, {}, "while: body.has_more"),
        ({"meta": {"next_cursor": "abc"}}, {}, "next: body.meta.next_cursor"),
        ({"next": "https://api.example.com/?page=2"}, {}, "next_url: body.next"),
        ({"@odata.nextLink": "https://a.example/2"}, {}, """next_url: "body['@odata.nextLink']"}"""),
        ({"a": {"b": {"c": {"d": {"hasNextPage": True, "endCursor": "x"}}}}}, {}, "next: body.a.b.c.d.endCursor"),
        ({"object": "list", "has_more": True}, {}, 'next: "records[-1].id"'),
        ({"after_cursor": "x", "end_of_stream": False}, {}, "next: body.after_cursor"),
        ({"offset": "itr/rec"}, {}, "next: body.offset"),
        ({"startAt": 0, "maxResults": 5, "total": 9}, {}, "total: body.total"),
        ({"total_items": 9}, {}, "total: body.total_items"),
        ({}, {"X-Total-Count": 9}, "x-total-count"),
    ],
)
def test_a_next_page_that_the_job_would_not_read_fails_it(work, api, more, headers, advice):
    work.write("out.jsonl", '{"id": 99}\n')
    api.handler = lambda request: (200, {"data": ROWS, **more}, headers)
    pull(work, one_page(api))
    assert advice in run(work, code=3).err and landed(work) == [99]
    pull(work, one_page(api, paginate=False))
    run(work)
    assert landed(work) == ids(5)


@pytest.mark.parametrize(
    "more",
    [
        {"has_more": False, "next_cursor": "abc"},
        {"end_of_stream": True, "after_cursor": "abc"},
        {"next": None},
        {"offset": 0, "limit": 50, "total": 5},
        {"currency": "EUR", "total": 1200},
    ],
)
def test_a_reply_with_no_next_page_needs_no_paginate(work, api, more):
    api.handler = lambda request: (200, {"data": [row | {"has_more": True, "next": "x"} for row in ROWS], **more})
    pull(work, one_page(api))
    run(work)


@pytest.mark.parametrize(
    ("paginate", "words"),
    [
        ({"next": "body.nxt"}, "body.next"),
        ({"next": "body.next", "while": "body.more"}, "body.more"),
        ({"next": "(page or 0) + 2", "while": "(page or 0) + 2 < body.totl"}, "totl"),
        ({"next": "records[-1].uid"}, "uid"),
        ({"next": "body.next", "total": "body.totl"}, "paginate.total"),
    ],
)
def test_a_misspelt_paginate_fails(work, api, paginate, words):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api, paginate=paginate))
    assert words in run(work, code=3).err


@pytest.mark.parametrize("count", [1, 5])
def test_a_last_page_may_omit_its_cursor(work, api, count):
    api.handler = lambda request: (200, {k: v for k, v in page_of(ROWS[:count], request)[1].items() if v})
    pull(work, source(api))
    run(work)
    assert landed(work) == ids(count)


def test_fewer_rows_than_the_total_fail_the_partition(work, api):
    for total, code in ((9, 3), (5, 0)):
        api.handler = lambda request, total=total: (200, page_of(ROWS, request)[1] | {"total": total})
        pull(work, source(api, paginate={"next": "body.next", "total": "body.total"}))
        assert ("says 9" in run(work, code=code).err) == bool(code)
    assert landed(work) == ids(5)


def test_an_error_in_a_page_fails_it_until_a_rule_accepts_it(work, api):
    api.handler = lambda request: (200, {"data": ROWS, "errors": [{"message": "partial"}]})
    pull(work, one_page(api))
    assert "partial" in run(work, code=3).err
    pull(work, one_page(api, http={"url": api.url, "rules": [{"if": "body.errors", "then": "succeed"}]}))
    run(work)
    assert landed(work) == ids(5)


def test_a_misspelt_cursor_fails(work, api):
    api.handler = lambda request: page_of(ROWS, request)
    pull(work, source(api, incremental={"cursor": "row.att"}))
    assert "'att'" in run(work, code=3).err


def test_a_row_that_slips_between_pages_arrives_by_the_next_run(work, api):
    rows = items(6)

    def editing(request):
        if request.number == 2:
            rows.append(rows.pop(0) | {"at": stamp(7)})
        return page_of(rows, request)

    api.handler = editing
    pull(work, source(api, key="row.id", incremental=CURSOR), "table")
    assert "rows moved" in run(work).err and 3 not in landed(work, "table")
    assert "rows moved" not in run(work).err and landed(work, "table") == ids(6)


@pytest.mark.parametrize(("prefix", "code"), [("INV-", 0), ("INV", 3)])
def test_a_text_cursor_that_gains_a_digit_drops_no_row_in_silence(work, api, prefix, code):
    rows = [{"id": 1, "at": f"{prefix}999"}]
    api.handler = lambda request: (200, {"data": rows})
    pull(work, source(api, incremental=CURSOR))
    run(work)
    rows.append({"id": 2, "at": f"{prefix}1000"})
    run(work, code=code)
    assert landed(work) == ([1] if code else [1, 2])


def test_a_row_in_the_future_hides_no_later_row_of_a_zone_in_the_west(work, api):
    def local(**later):
        return (datetime.now(UTC) + timedelta(hours=-8) + timedelta(**later)).strftime("%Y-%m-%d %H:%M:%S")

    rows = [{"id": 1, "at": local(days=30)}]
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api, incremental=CURSOR))
    run(work)
    rows.append({"id": 2, "at": local()})
    run(work)
    assert landed(work) == [1, 2]


def test_a_filter_in_the_account_s_zone(work, api):
    rows = [{"id": 1, "at": "2024-06-01T18:00:00Z"}]
    api.handler = lambda request: (200, {"data": rows})
    since = "{{ state | strftime('%Y/%m/%d %H:%M', zone='America/Los_Angeles') }}"
    pull(work, source(api, query={"since": since}, incremental=CURSOR))
    run(work)
    run(work)
    assert asked(api, "since") == [None, "2024/06/01 11:00"]


def test_a_state_that_is_spliced_into_text_needs_a_start(work, api):
    api.handler = lambda request: (200, {"data": ROWS})
    query = {"filter": "Status eq 'Open' and Modified ge {{ state }}"}
    pull(work, source(api, query=query, incremental=CURSOR))
    assert "start" in run(work, code=2).err and not api.requests
    pull(work, source(api, query=query, incremental=CURSOR | {"start": stamp(0)}))
    run(work)
    assert asked(api, "filter") == [f"Status eq 'Open' and Modified ge {stamp(0)}"]


def test_a_link_to_another_origin_fails_a_request_with_credentials_until_it_is_rewritten(work, api):
    with Api() as other:
        first = {"data": ROWS[:2], "next": f"{other.url}/items?page=2"}
        api.handler = lambda request: (200, {"data": ROWS[2:]} if request.query else first)
        read = one_page(api, http={"url": api.url, "auth": {"bearer": "the-secret-key"}})
        pull(work, read | {"paginate": {"next_url": "body.next"}})
        said = run(work, code=3).err
        assert api.url in said and other.url in said and "other_origin" in said
        pull(work, read | {"paginate": {"next_url": "body.next", "other_origin": "rewrite"}})
        run(work)
    assert landed(work) == ids(5) and not other.requests


@pytest.mark.parametrize("lost_request", [None, 2])
def test_a_scroll_keeps_its_token_and_starts_again_when_a_page_is_lost(work, api, lost_request):
    left = []

    def scroll(request):
        if "page" not in request.query:
            left[:] = ROWS
        page, left[:] = left[:2], left[2:]
        return DROP if request.number == lost_request else (200, {"data": page, "next": "same"})

    api.handler = scroll
    pull(work, source(api, http={"idempotent": False}))
    run(work)
    assert landed(work) == ids(5)


def test_a_search_that_caps_its_results_is_read_in_halves(work, api):
    now = int(time.time())
    rows = [{"id": number, "at": now - 1000 * number} for number in ids(20)]

    def search(request):
        found = [row for row in rows if int(request.query["from"]) <= row["at"] < int(request.query["to"])]
        return 200, {"data": found[:4], "count": len(found)}

    api.handler = search
    query = {"from": "{{ window.start }}", "to": "{{ window.end }}"}
    http = {"url": api.url, "query": query, "rules": [{"if": "body.count > 4", "then": "split"}]}
    pull(work, one_page(api, http=http, incremental={"start": now - 86_400, "window": "1d"}))
    for _ in range(2):
        run(work)
        assert landed(work) == ids(20)


def test_rows_under_their_ids_are_read_by_the_recipe_that_the_error_names(work, api):
    api.handler = lambda request: (200, {"data": {"a1": {"name": "x"}, "b2": {"name": "y"}}})
    pull(work, one_page(api))
    assert "body.data | keyed_rows('id')" in run(work, code=3).err
    pull(work, one_page(api, records="body.data | keyed_rows('id')"))
    run(work)
    assert work.jsonl("out.jsonl") == [{"id": "a1", "name": "x"}, {"id": "b2", "name": "y"}]


def test_an_older_version_that_comes_later_does_not_win(work, api):
    rows = [{"id": 1, "at": stamp(9)}, {"id": 2, "at": stamp(1)}, {"id": 1, "at": stamp(3)}]
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api, key="row.id", incremental=CURSOR), "table")
    run(work)
    assert sql(work.path / "out.db", "SELECT at FROM items WHERE id = 1") == [(stamp(9),)]
    assert counts(work) == {"succeeded": 2, "dropped": 1}


def test_the_counts_add_up_for_each_stream(work, api):
    rows = [*items(3), {"id": 1, "at": stamp(3)}]
    api.handler = lambda request: (200, {"data": rows})
    streams = {"all": one_page(api, key="row.id", where="row.id != 2"), "new": source(api, incremental=CURSOR)}
    pull(work, {"streams": streams}, {"database": "sqlite:///out.db", "table": "{{ stream }}"})
    run(work)
    rows.append({"id": 4, "at": stamp(4)})
    run(work)
    names = ("read", "succeeded", "skipped", "dropped", "replaced")
    found = {name: [stream[count] for count in names] for name, stream in work.summary()["streams"].items()}
    assert found == {"all": [5, 3, 1, 0, 1], "new": [5, 1, 0, 4, 0]}
    assert sum(counts(work).values()) == 10


@pytest.mark.parametrize(("name_in_second", "code"), [("other", 1), ("same", 0)])
def test_different_rows_of_two_parents_may_not_share_a_key(work, api, name_in_second, code):
    api.handler = lambda request: (
        200,
        {"data": [{"id": 1, "name": "same" if "1" in request.path else name_in_second}]},
    )
    read = one_page(api, http={"url": api.url + "/{{ parent.id }}"}, each=[{"id": 1}, {"id": 2}], key="row.id")
    pull(work, read, "table")
    assert ("[parent.id, row.id]" in run(work, code=code).err) == bool(code)
    assert sql(work.path / "out.db", "SELECT name FROM items") == [("same",)]


def test_a_column_that_no_row_of_an_api_has_halts_and_its_correction_loses_nothing(work, api):
    api.handler = lambda request: page_of(ROWS, request)
    for name, code in (("uid", 3), ("id", 0)):
        output = {"file": "out.jsonl", "columns": {"id": f"{{{{ row.{name} }}}}"}}
        pull(work, source(api, incremental=CURSOR), output)
        assert ("output.columns.id" in run(work, code=code).err) == bool(code)
    assert landed(work) == ids(5)


@pytest.mark.parametrize(("records", "advice"), [(None, "records: body.results"), ("body.data or []", "body.results")])
def test_rows_that_records_overlooks_fail_the_partition(work, api, records, advice):
    api.handler = lambda request: (200, {"count": 5, "results": ROWS})
    pull(work, {"http": {"url": api.url}} | ({"records": records} if records else {}))
    assert advice in run(work, code=3).err


@pytest.mark.parametrize("of_parents", [False, True])
def test_a_misspelt_where_does_not_empty_the_output(work, api, of_parents):
    api.handler = lambda request: (200, {"data": [{"id": 1, "active": True}]})
    for where, code, expected in (("row.active", 0, [1]), ("row.actve", 3, [1]), ("row.archived", 0, [])):
        read = one_page(api, where=where)
        pull(work, one_page(api, http={"url": api.url + "/{{ parent.id }}"}, each=read) if of_parents else read)
        assert ("Did you mean 'active'?" in run(work, code=code).err) == bool(code)
        assert landed(work) == expected


def test_a_deletion_during_a_plain_pull_by_offset_replaces_nothing(work, api):
    rows = items(6)

    def deleting(request):
        if request.number == 2:
            del rows[0]
        return 200, page_of(rows, request)[1] | {"total": len(rows)}

    api.handler = deleting
    pull(work, source(api, paginate={"next": "body.next", "total": "body.total"}))
    assert "was deleted" in run(work, code=3).err and not (work.path / "out.jsonl").exists()
    run(work)
    assert set(landed(work)) >= {2, 3, 4, 5, 6}


def test_a_row_that_an_incremental_load_refused_is_named_until_it_is_read_again(work, api):
    api.handler = lambda request: page_of([row | {"n": "2.5" if row["id"] == 2 else "1"} for row in ROWS], request)

    def load(conversion):
        columns = {"id": "{{ row.id }}", "n": f"{{{{ row.n | {conversion} }}}}"}
        pull(work, source(api, key="row.id", incremental=CURSOR), OUTPUTS["table"] | {"columns": columns})

    load("int")
    assert "rowferry run job.yaml --reread" in run(work, code=1).err
    assert "left 1 failed row: rowferry run job.yaml --reread" in run(work).err
    load("number")
    sql(work.path / "out.db", "ALTER TABLE items DROP COLUMN n")
    run(work, "run", "job.yaml", "--reread")
    assert landed(work, "table") == ids(5) and "failed" not in run(work).err
