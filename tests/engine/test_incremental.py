"""Reading only what is new: cursors, tokens, windows, queries, and what the job remembers."""

import time
from datetime import UTC, datetime
from email.utils import formatdate

import pytest
from feeds import asked, ids, interrupt, items, landed, page_of, pull, run, source, sql, stamp
from harness import loads

CURSOR = {"cursor": "row.at"}
DAY = 86400


def serve(api, rows):
    api.handler = lambda request: page_of(rows, request)
    return rows


def positions(work):
    return loads(run(work, "state", "job.yaml", "--json").out)["positions"]


def test_rows_at_the_boundary_and_within_lookback_arrive_once(work, api):
    rows = serve(api, [{"id": 1, "at": stamp(10)}, {"id": 2, "at": stamp(57)}, {"id": 3, "at": stamp(60)}])
    pull(work, source(api, incremental=CURSOR | {"lookback": "5m", "start": stamp(0)}))
    run(work)
    rows += [{"id": 4, "at": stamp(60)}, {"id": 5, "at": stamp(56)}]
    run(work)
    run(work)
    assert landed(work) == ids(5)
    assert asked(api, "since") == [stamp(0)] * 2 + [stamp(55)] * 4


def test_an_empty_run_and_rows_with_no_cursor_leave_the_position(work, api):
    serve(api, items(3))
    pull(work, source(api, incremental=CURSOR))
    run(work)
    serve(api, [])
    run(work)
    serve(api, [{"id": 4}, {"id": 5, "at": None}])
    run(work)
    run(work)
    assert landed(work) == ids(5)
    assert asked(api, "since") == [None, None, stamp(3), stamp(3), stamp(3)]


def test_a_changed_row_replaces_the_one_with_its_key(work, api):
    rows = serve(api, items(3))
    pull(work, source(api, incremental=CURSOR, key="row.id", where="row.id != 2"), "table")
    run(work)
    assert (work.summary()["succeeded"], work.summary()["skipped"]) == (2, 1)
    rows[0]["at"] = stamp(9)
    run(work)
    assert sql(work.path / "out.db", "SELECT id, at FROM items ORDER BY id") == [(1, stamp(9)), (3, stamp(3))]
    assert work.summary()["succeeded"] == 1


@pytest.mark.parametrize("start", [{}, {"start": stamp(4)}], ids=["no start", "start at the newest row"])
def test_a_server_that_does_not_filter_doubles_nothing(work, api, start):
    rows = items(4)
    api.handler = lambda request: (request.query.pop("since", None), page_of(rows, request))[1]
    pull(work, source(api, incremental=CURSOR | start))
    run(work)
    rows += items(1, first=5)
    run(work)
    assert landed(work) == ids(5)


def test_the_position_never_passes_the_time_at_which_the_partition_began(work, api):
    began = datetime.fromisoformat(stamp(30)).timestamp()
    rows = [{"id": 1, "at": stamp(10)}, {"id": 2, "at": stamp(40)}]
    api.handler = lambda request: (*page_of(rows, request), {"Date": formatdate(began, usegmt=True)})
    pull(work, source(api, incremental=CURSOR))
    run(work)
    rows.append({"id": 3, "at": stamp(35)})  # it changed on a page that had been read
    run(work)
    assert landed(work) == ids(3)
    assert stamp(29) <= api.requests[1].query["since"] <= stamp(30)


@pytest.mark.parametrize(
    ("values", "lookback", "advice"),
    [(["03/04/2024"], 0, "no certain order"), ([7, stamp(1)], 0, "not all times"), (["abc"], 60, "`lookback` needs")],
)
def test_a_cursor_that_cannot_be_used_fails_its_partition(work, api, values, lookback, advice):
    api.handler = lambda request: (200, {"data": [{"at": value} for value in values]})
    pull(work, source(api, incremental=CURSOR | {"lookback": lookback}))
    assert advice in run(work, code=3).err
    assert work.summary()["streams"]["input"]["status"] == "INCOMPLETE"


def test_an_opaque_token_goes_on_where_the_last_run_ended(work, api):
    rows = items(5)

    def handler(request):
        start = int((request.query.get("page") or request.query.get("since", "t0"))[1:])
        page = rows[start : start + 2]
        return 200, {"data": page, "after": f"t{start + len(page)}" if page else None, "more": start + 2 < len(rows)}

    api.handler = handler
    paginate = {"next": "body.after", "while": "body.more"}
    pull(work, source(api, paginate=paginate, incremental={"token": "body.after"}))
    interrupt(work, api, lambda request: request.query.get("page") == "t4")
    run(work)
    rows += items(1, first=6)
    run(work)
    assert landed(work) == ids(6)
    assert asked(api, "since")[-2:] == ["t5", "t5"]
    assert positions(work) == {"input": "t6"}


def test_one_childs_rows_never_raise_anothers_start(work, api):
    rows = {"1": items(3, first=100), "2": items(3), "3": items(3, first=50)}
    parents = [{"id": 1}, {"id": 2}, {"id": 3}]

    def handler(request):
        if request.path == "/parents":  # a field that the job does not use changes every time
            return page_of([parent | {"views": request.number} for parent in parents], request)
        return page_of(rows[request.path[1:]], request)

    api.handler = handler
    pull(work, source(api, "/{{ parent.id }}", each=source(api, "/parents"), incremental=CURSOR), concurrency=2)
    run(work)
    rows["2"] += items(1, first=4)
    rows["4"], before = items(1, first=10), len(api.requests)
    parents.append({"id": 4})
    run(work)
    assert landed(work) == [1, 2, 3, 4, 10, 50, 51, 52, 100, 101, 102]
    starts = {request.path: request.query.get("since") for request in api.requests[before:]}
    assert starts == {"/parents": None, "/1": stamp(102), "/2": stamp(3), "/3": stamp(52), "/4": None}


@pytest.mark.parametrize(("how", "command"), [("kill", ["resume"]), ("ctrl-c", ["run", "job.yaml"])])
def test_a_stop_among_newest_first_pages_loses_no_older_row(work, api, how, command):
    serve(api, items(8)[::-1])
    pull(work, source(api, incremental=CURSOR), "table")
    interrupt(work, api, lambda request: request.query.get("page") == "4", how)
    assert positions(work) == {}
    run(work, *command)
    assert landed(work, "table") == ids(8)
    looks_for_news = command[0] == "run"
    assert [request.target for request in api.requests[3:]] == [
        "/items?page=4",
        "/items?page=6",
        *[f"/items?since={stamp(8)}".replace(":", "%3A")] * looks_for_news,
    ]


class Windows:
    """Two and a half days of rows, an hour apart, in epoch seconds."""

    def __init__(self, api):
        self.start = int(time.time()) - DAY * 5 // 2
        self.rows = [{"id": n, "time": self.start + (n - 1) * 3600} for n in ids(60)]
        self.broken = lambda request: False
        api.handler = self.reply

    def reply(self, request):
        start, end = int(request.query["from"]), int(request.query["to"])
        rows = [row for row in self.rows if start <= row["time"] < end]
        return 500 if self.broken(request) else page_of(rows, request, size=10)

    def source(self, api, lookback=0, **more):
        query = {"from": "{{ window.start }}", "to": "{{ window.end }}", "since": "{{ omit }}"}
        return source(api, query=query, incremental={"window": "1d", "start": self.start, "lookback": lookback}, **more)


@pytest.mark.parametrize("output", ["file", "table"])
def test_only_the_window_that_failed_is_read_again(work, api, output):
    windows = Windows(api)
    windows.broken = lambda request: int(request.query["from"]) == windows.start + DAY
    pull(work, windows.source(api), output, concurrency=3)
    run(work, code=3)
    assert landed(work, output) == [n for n in ids(60) if not 25 <= n <= 48]
    assert len(positions(work)["input"]) == 2
    windows.broken, before, end = lambda request: False, len(api.requests), max(map(int, asked(api, "to")))
    run(work)
    assert landed(work, output) == ids(60)
    assert {start for start in map(int, asked(api, "from", before)) if start < end} == {windows.start + DAY}
    assert len(positions(work)["input"]) == 1


def test_windows_keep_the_spelling_of_their_start(work, api):
    serve(api, [])
    day = datetime.fromtimestamp(time.time() - 2 * DAY, UTC).date()
    query = {"from": "{{ window.start }}", "to": "{{ window.end }}"}
    pull(work, source(api, query=query, incremental={"window": "12h", "start": f"{day}T00:00:00.000+02:00"}))
    run(work)
    assert asked(api, "from")[:2] == [f"{day}T00:00:00.000+02:00", f"{day}T12:00:00.000+02:00"]
    assert asked(api, "from")[1:] == asked(api, "to")[:-1]


def test_a_window_that_keeps_failing_midway_doubles_nothing_under_lookback(work, api):
    windows = Windows(api)
    windows.broken = lambda request: request.query.get("page") and int(request.query["from"]) == windows.start + 2 * DAY
    pull(work, windows.source(api, lookback="20h"), "table")
    run(work, code=3)
    run(work, code=3)
    windows.broken = lambda request: False
    windows.rows.append({"id": 61, "time": windows.start + 2 * DAY + 5})
    run(work, "resume")
    windows.rows.append({"id": 62, "time": windows.start + 2 * DAY - 5})
    run(work)
    assert landed(work, "table") == ids(62)


def test_a_parent_that_is_listed_again_and_again_has_its_windows_read_once(work, api):
    windows = Windows(api)
    parents = [{"id": n, "org": "same"} for n in ids(16)]
    api.handler = lambda request: page_of(parents, request) if request.path == "/parents" else windows.reply(request)
    read = windows.source(api, lookback="2h", path="/{{ parent.org }}", each=source(api, "/parents"))
    pull(work, read)
    run(work)
    assert landed(work) == ids(60)


def edited(api, **more):
    return source(api, query={"edited": 1}, **more)


@pytest.mark.parametrize("output", ["file", "table"])
def test_an_edited_job_carries_over_what_was_pulled(work, api, output):
    rows = serve(api, items(8))
    pull(work, source(api, incremental=CURSOR), output)
    interrupt(work, api, lambda request: request.query.get("page") == "4")
    del rows[0]  # it exists only in the spool, or the table
    pull(work, edited(api, incremental=CURSOR), output)
    assert "has changed" in run(work, "resume", code=2).err
    assert "input.http.query.edited" in run(work, code=2).err
    run(work, "run", "job.yaml", "--keep-state")
    assert landed(work, output) == ids(8)


def test_an_edited_job_that_is_killed_again_doubles_nothing(work, api):
    serve(api, items(10))
    pull(work, source(api, incremental=CURSOR))
    interrupt(work, api, lambda request: request.query.get("page") == "8")
    pull(work, edited(api, incremental=CURSOR))
    interrupt(work, api, lambda request: request.query.get("page") == "2", args=("run", "job.yaml", "--keep-state"))
    run(work, "resume")
    assert landed(work) == ids(10)


@pytest.mark.parametrize("more", [{}, {"incremental": CURSOR}], ids=["still plain", "now incremental"])
def test_an_edited_plain_job_reads_from_its_start(work, api, more):
    api.handler = lambda request: page_of(items(4, first=int(request.path[1:])), request)
    pull(work, source(api, "/{{ parent }}", each=[1, 5]))
    interrupt(work, api, lambda request: request.target == "/5?page=2")
    pull(work, edited(api, path="/{{ parent }}", each=[1, 5], **more))
    run(work)
    assert landed(work) == ids(8)


def test_a_position_of_another_kind_is_refused(work, api):
    serve(api, items(2))
    pull(work, source(api, incremental=CURSOR))
    run(work)
    pull(work, source(api, incremental={"window": "100w", "start": stamp(0)}))
    assert "--reread" in run(work, code=2).err
    assert "--reread" in run(work, "run", "job.yaml", "--keep-state", code=3).err
    assert (landed(work), len(api.requests)) == (ids(2), 1)


def mixed(api):
    return {"streams": {"plain": source(api, "/plain"), "news": source(api, "/news", incremental=CURSOR)}}


def test_a_plain_stream_beside_an_incremental_one_replaces_its_file(work, api):
    rows = serve(api, items(3))
    pull(work, mixed(api))
    assert "{{ stream }}" in run(work, code=2).err
    pull(work, mixed(api), {"file": "{{ stream }}.jsonl"})
    run(work)
    rows[:] = items(2, first=3)
    api.handler = lambda request: 500 if request.path == "/plain" else page_of(rows, request)
    run(work, code=3)
    assert landed(work, "plain.jsonl") == ids(3)
    serve(api, rows)
    run(work, "resume")
    assert (landed(work, "plain.jsonl"), landed(work, "news.jsonl")) == ([3, 4], ids(4))


def test_a_plain_stream_beside_an_incremental_one_is_read_once_in_a_run(work, api):
    serve(api, items(4))
    pull(work, mixed(api), {"file": "{{ stream }}.jsonl"})
    interrupt(work, api, lambda request: request.target == "/news?page=2")
    run(work)
    assert (landed(work, "plain.jsonl"), landed(work, "news.jsonl")) == (ids(4), ids(4))


def test_a_query_takes_state_as_a_bound_parameter(work):
    database = work.path / "in.db"
    sql(database, "CREATE TABLE orders (id INTEGER, name TEXT)")
    sql(database, "INSERT INTO orders VALUES (1, 'a'), (2, ?)", "o';--")
    query = "SELECT * FROM orders WHERE :state IS NULL OR name >= :state"
    pull(work, {"database": "sqlite:///in.db", "query": query, "incremental": {"cursor": "row.name"}})
    run(work)
    sql(database, "INSERT INTO orders VALUES (3, ?), (4, 'z')", "o';--")
    run(work)
    assert (landed(work), positions(work)) == (ids(4), {"input": "z"})


def test_a_query_that_breaks_midway_delivers_nothing_until_it_is_whole(work):
    database = work.path / "in.db"
    numbers = "WITH n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 3000)"
    sql(database, f"CREATE TABLE orders AS {numbers} SELECT id, iif(id = 2500, '{{', '1') AS doc FROM n")
    pull(work, {"database": "sqlite:///in.db", "query": "SELECT id, json(doc) AS doc FROM orders"}, "table")
    assert "malformed JSON" in run(work, code=3).err
    assert work.summary()["input_total"] == 0
    sql(database, "UPDATE orders SET doc = '1'")
    run(work, "resume")
    assert landed(work, "table") == ids(3000)


def test_state_shows_the_position_and_reset_forgets_it(work, api):
    serve(api, items(2))
    pull(work, source(api, incremental=CURSOR, key="row.id"), "table")
    assert "remembers nothing" in run(work, "state", "job.yaml").out
    run(work)
    assert run(work, "state", "job.yaml").out == f"input: {stamp(2)}\n"
    run(work, "run", "job.yaml", "--again")
    run(work, "state", "job.yaml", "--reset")
    run(work)
    assert (asked(api, "since"), landed(work, "table")) == ([None] * 3, ids(2))


def test_a_finished_run_leaves_its_position_in_the_state_file_itself(work, api):
    serve(api, items(2))
    pull(work, source(api, incremental=CURSOR))
    run(work)
    for log in (work.path / ".rowferry").glob("*.db-*"):  # SQLite passes over a damaged log without a word
        log.write_bytes(b"damaged" * 1000)
    assert positions(work) == {"input": stamp(2)}


def test_damaged_state_is_an_error_and_never_a_fresh_start(work, api):
    serve(api, items(2))
    pull(work, source(api, incremental=CURSOR))
    run(work)
    (memory,) = (work.path / ".rowferry").glob("*.db")
    sound = memory.read_bytes()
    for damage in (b"", b"not a database" * 100, sound[: len(sound) // 2], '{"value": "2024', '{"finished": 7}'):
        memory.write_bytes(damage if isinstance(damage, bytes) else sound)
        if isinstance(damage, str):
            sql(memory, "UPDATE positions SET position = ?", damage)
        for command in ("run", "state"):
            assert "damaged" in run(work, command, "job.yaml", code=2).err
    assert (len(api.requests), landed(work)) == (1, ids(2))
    run(work, "state", "job.yaml", "--reset")
    assert positions(work) == {}
