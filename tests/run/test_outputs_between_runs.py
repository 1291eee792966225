"""A file or a table holds each row once, whatever becomes of it, of the job, or of other jobs between two runs."""

import threading
from contextlib import suppress

import pytest
from feeds import OUTPUTS, ids, items, landed, page_of, pull, run, source, sql
from sending import ID, expect, numbered, prepare

CURSOR = {"cursor": "row.at"}
RUN = ("run", "job.yaml")
either_output = pytest.mark.parametrize("output", ["file", "table"])


def serve(api, rows):
    api.handler = lambda request: page_of(rows, request)
    return rows


@either_output
def test_reread_brings_the_rows_that_a_wider_filter_selects(work, api, output):
    serve(api, items(4))
    pull(work, source(api, incremental=CURSOR, where="row.id > 2"), output)
    run(work)
    pull(work, source(api, incremental=CURSOR), output)
    expect(work.run(*RUN), 2, "input.where: removed; it was row.id > 2")
    run(work, *RUN, "--reread")
    run(work)
    assert landed(work, output) == ids(4)
    if output == "file":
        (earlier,) = work.path.glob("out.jsonl.before-*")
        assert landed(work, earlier.name) == [3, 4]


@pytest.mark.parametrize(
    ("output", "harm"),
    [
        ("file", lambda folder: (folder / "out.jsonl").unlink()),
        ("file", lambda folder: (folder / "out.jsonl").write_text("")),
        ("table", lambda folder: (folder / "out.db").unlink()),
        ("table", lambda folder: sql(folder / "out.db", "DROP TABLE items")),
        ("table", lambda folder: sql(folder / "out.db", "DELETE FROM items")),
    ],
)
def test_an_incremental_job_asks_about_an_output_that_has_lost_its_rows(work, api, output, harm):
    serve(api, items(3))
    pull(work, source(api, incremental=CURSOR), output)
    run(work)
    harm(work.path)
    expect(work.run(*RUN), 2, "--reread", "output.mode: append")
    run(work, *RUN, "--reread")
    assert landed(work, output) == ids(3)


def test_with_mode_append_a_file_may_be_taken_away(work, api):
    rows = serve(api, items(2))
    pull(work, source(api, incremental=CURSOR), {"file": "out.jsonl", "mode": "append"})
    run(work)
    (work.path / "out.jsonl").unlink()
    rows += items(1, first=3)
    run(work)
    assert landed(work) == [3]


def test_the_results_of_requests_are_written_again_from_the_store(work, api):
    api.handler = lambda request: (201, {"id": f"new-{request.json['id']}"})
    output = {"file": "ids.csv", "columns": {"new": "{{ body.id }}"}}
    prepare(work, api.url, 2, input={"file": "rows.csv", "key": "row.id"}, output=output)
    run(work)
    (work.path / "ids.csv").unlink()
    run(work)
    assert ([row["new"] for row in work.csv("ids.csv")], len(api.requests)) == (["new-1", "new-2"], 2)


def test_a_parent_is_known_by_just_what_the_request_reads(work, api):
    owner = {"login": "ada", "followers": 1}
    api.handler = lambda request: (200, [{"owner": owner}]) if request.path == "/repos" else page_of(items(2), request)
    each = {"http": {"url": f"{api.url}/repos"}}
    pull(work, source(api, "/{{ parent.owner.login }}", incremental=CURSOR, each=each))
    run(work)
    owner["followers"] = 2
    run(work)
    assert landed(work) == ids(2)


def test_a_parent_that_is_gone_for_good_freezes_no_other_stream(work, api):
    repos = [{"id": 1}, {"id": 2}]
    api.handler = lambda request: {"/repos": (200, repos), "/repos/2": 404}.get(request.path, (200, []))
    listing = {"http": {"url": f"{api.url}/repos"}}
    child = {"each": listing, "http": {"url": api.url + "/repos/{{ parent.id }}"}, "incremental": CURSOR}
    pull(work, {"key": "row.id", "streams": {"items": listing, "issues": child}}, {"database": "sqlite:///out.db"})
    run(work, code=3)
    repos.append({"id": 3})
    run(work, code=3)
    assert landed(work, "table") == ids(3)


def test_a_pulled_row_that_a_table_refuses_is_loaded_once_its_column_is_corrected(work, api):
    sql(work.path / "out.db", "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT NOT NULL)")
    rows = serve(api, [items(1)[0] | {"name": None}])
    read = source(api, incremental=CURSOR, key="row.id")
    pull(work, read, OUTPUTS["table"] | {"columns": ID | {"name": "{{ row.name }}"}})
    run(work, code=3)
    rows.clear()  # it is only in the spool now
    pull(work, read, OUTPUTS["table"] | {"columns": ID | {"name": "{{ row.name or 'none' }}"}})
    run(work)
    assert sql(work.path / "out.db", "SELECT * FROM items") == [(1, "none")]


@either_output
def test_an_export_that_is_given_twice_adds_its_rows_once(work, output):
    work.write("rows.csv", "id\n1\ntwo\n")
    pull(work, {"file": "rows.csv"}, OUTPUTS[output] | {"columns": {"id": "{{ row.id | int }}"}})
    run(work, *RUN, "--skip-invalid", code=1)
    run(work, "export", "job.yaml", "--only", "failed", "-o", "failed.csv")
    work.write("failed.csv", (work.path / "failed.csv").read_text().replace("\ntwo,", "\n2,"))
    for _ in range(2):
        run(work, *RUN, "--input", "failed.csv")
    assert landed(work, output) == [1, 2]


def test_a_table_of_results_follows_an_input_column_that_is_not_sent(work, api):
    output = OUTPUTS["table"] | {"keep_input": True, "columns": {"status": "{{ status }}"}}
    prepare(work, api.url, None, input={"file": "rows.csv", "key": "row.id"}, output=output)
    for note in ("old", "new"):
        work.write("rows.csv", f"id,note\n1,{note}\n")
        run(work)
    assert (sql(work.path / "out.db", "SELECT note, status FROM items"), len(api.requests)) == ([("new", 200)], 1)


def test_a_table_with_no_key_gets_the_same_result_of_the_same_row_once(work, api):
    for count in (2, 3):
        prepare(work, api.url, count, {"method": "PUT"}, output=OUTPUTS["table"] | {"columns": ID})
        run(work)
    assert (len(api.requests), landed(work, "table")) == (5, ["1", "2", "3"])


def test_a_table_that_is_restored_from_a_backup_is_asked_about(work, api):
    rows = serve(api, items(2))
    pull(work, source(api, incremental=CURSOR, key="row.id"), "table")
    run(work)
    backup = (work.path / "out.db").read_bytes()
    rows += items(2, first=3)
    run(work)
    work.write("out.db", backup)
    expect(work.run(*RUN), 2, "an older copy")
    run(work, *RUN, "--reread")
    assert landed(work, "table") == ids(4)


def test_a_table_with_no_key_that_another_memory_has_loaded_is_not_loaded_again(work, api):
    serve(api, items(2))
    pull(work, source(api, incremental=CURSOR), "table")
    run(work)
    (work.path / "out.db").rename(work.path / "shop.db")
    pull(work, source(api, incremental=CURSOR), {"database": "sqlite:///shop.db", "table": "items"})
    expect(work.run(*RUN), 2, "These rows may be in")


def test_a_table_that_was_replaced_does_not_get_its_rows_again_when_the_job_turns_incremental(work, api):
    serve(api, items(2))
    pull(work, source(api), OUTPUTS["table"] | {"mode": "replace"})
    run(work)
    pull(work, source(api, incremental=CURSOR), "table")
    expect(work.run(*RUN), 2, "These rows may be in")


@either_output
def test_two_accounts_do_not_add_to_one_output_unasked(work, api, output):
    serve(api, items(2))
    read = source(api, incremental=CURSOR, key="row.id")
    work.job({"input": read, "output": OUTPUTS[output], "state": {"account": "{{ env.SHOP }}"}})
    run(work, env={"SHOP": "a"})
    expect(work.run(*RUN, env={"SHOP": "b"}), 2, "from another host or account")


def test_an_id_stays_in_the_output_when_its_corrected_row_gets_a_key(work, api):
    api.handler = lambda request: 422 if request.json["name"] == "bad" else (201, {"id": request.number})
    output = {"file": "ids.csv", "columns": {"new": "{{ body.id }}"}}
    prepare(work, api.url, None, {"json": "{{ row }}"}, output=output)
    work.write("rows.csv", "id,name\n1,bad\n")
    run(work, code=1)
    run(work, "export", "-o", "failed.csv")
    work.write("failed.csv", (work.path / "failed.csv").read_text().replace("bad", "good"))
    run(work, *RUN, "--input", "failed.csv")
    prepare(work, api.url, None, {"json": "{{ row }}"}, output=output, input={"file": "rows.csv", "key": "row.id"})
    run(work, code=1)
    work.write("rows.csv", "id,name\n1,good\n")
    run(work)
    assert (work.csv("ids.csv"), len(api.requests)) == ([{"new": "2"}], 3)


def test_a_new_memory_moves_aside_the_ids_that_it_cannot_write_again(work, api):
    work.write("ids.csv", "new\nfrom-before\n")
    prepare(work, api.url, 1, output={"file": "ids.csv", "columns": {"new": "{{ status }}"}})
    run(work)
    (earlier,) = work.path.glob("ids.csv.before-*")
    assert (work.csv(earlier.name), work.csv("ids.csv")) == ([{"new": "from-before"}], [{"new": "200"}])


def two_jobs(work, api, output):
    for name in "ab":
        work.job({"input": source(api, f"/{name}", incremental=CURSOR), "output": output}, f"{name}.yaml")


def test_a_second_job_is_asked_before_it_writes_to_anothers_file(work, api):
    serve(api, items(2))
    two_jobs(work, api, {"file": "out.jsonl"})
    run(work, "run", "a.yaml")
    expect(work.run("run", "b.yaml"), 2, "Another job, a.yaml", "output.mode: append")
    run(work, "run", "b.yaml", "--again")
    (earlier,) = work.path.glob("out.jsonl.before-*")
    assert landed(work) == landed(work, earlier.name) == ids(2)


def test_jobs_that_append_to_one_file_at_once_take_turns(work, api):
    both = threading.Barrier(2)

    def handler(request):
        with suppress(threading.BrokenBarrierError):
            both.wait(10)
        return page_of(items(2, first=1 if request.path == "/a" else 3), request)

    api.handler = handler
    work.write("out.jsonl", ('{"id": 0, "text": "' + "x" * 1000 + '"}\n') * 20_000)  # so that adding takes a while
    two_jobs(work, api, {"file": "out.jsonl", "mode": "append"})
    processes = [work.start("run", name) for name in ("a.yaml", "b.yaml")]
    assert [process.finish().code for process in processes] == [0, 0]
    assert landed(work)[20_000:] == ids(4)


@pytest.mark.parametrize("kind", ["pull", "file"])
@pytest.mark.parametrize(("mode", "rows"), [("append", [1, 1, 2, 2]), ("replace", [1, 2])])
def test_a_second_load_of_a_table_with_no_key_needs_a_mode(work, api, kind, mode, rows):
    serve(api, items(2))
    numbered(work, 2)
    read = source(api) if kind == "pull" else {"file": "rows.csv"}
    table = OUTPUTS["table"] | {"columns": {"id": "{{ row.id | int }}"}}
    pull(work, read, table)
    run(work)
    expect(work.run(*RUN), 2, "input.key", "output.mode")
    pull(work, read, table | {"mode": mode})
    run(work)
    assert landed(work, "table") == rows


def test_replace_keeps_a_view_and_empties_a_table_only_when_allowed(work, api):
    rows = serve(api, items(3))
    pull(work, source(api), OUTPUTS["table"] | {"mode": "replace"})
    run(work)
    sql(work.path / "out.db", "CREATE VIEW counted AS SELECT count(*) FROM items")
    rows.pop()
    run(work)
    rows.clear()
    refused = work.run(*RUN)
    assert refused.code and "--allow-deletes" in refused.err
    assert sql(work.path / "out.db", "SELECT * FROM counted") == [(2,)]
    run(work, *RUN, "--allow-deletes")
    assert landed(work, "table") == []
