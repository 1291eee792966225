"""A job that is edited, renamed or corrected between runs neither repeats nor loses a row."""

import pytest
from feeds import items, landed, page_of, pull, run, source, sql, stamp
from harness import HANG, Api, wait_for
from sending import ID, prepare, script, sent, times

import rowferry

FILE, KEYED = {"file": "rows.csv"}, {"file": "rows.csv", "key": "row.id"}
TABLE = {"database": "sqlite:///out.db", "table": "items"}
NEW_ID = {"file": "out.csv", "keep_input": True, "columns": {"new": "{{ body.id }}"}}
CURSOR = {"cursor": "row.at"}


@pytest.fixture
def target():
    with Api() as server:
        server.handler = lambda request: (201, {"id": f"c{len(server.requests)}"})
        yield server


def edit(work, name, old, new):
    text = (work.path / name).read_text("utf-8-sig")
    assert old in text
    work.write(name, text.replace(old, new))


def bodies(api, field, path=None):
    return [request.json[field] for request in api.requests if path in (None, request.path)]


@pytest.mark.parametrize("read", [FILE, KEYED], ids=["keyless", "keyed"])
@pytest.mark.parametrize("added", ["table", "step"])
def test_another_host_in_the_job_does_not_forget_what_the_target_has(work, api, target, read, added):
    prepare(work, api.url, 4, input=read)
    run(work, "run", "job.yaml", "--limit", "2")
    steps = [{"url": f"{api.url}/rows", "json": ID}, {"url": target.url, "json": ID}]
    prepare(work, api.url, 4, input=read, **({"output": TABLE} if added == "table" else {"steps": steps}))
    assert "--skip-sent" in run(work, code=2).err
    run(work, "run", "job.yaml", "--skip-sent")
    assert sent(api) == [1, 2, 3, 4]


def test_another_target_starts_afresh(work, api, target):
    for server in (api, target):
        prepare(work, server.url, 2, input=KEYED)
        run(work)
        assert sent(server) == [1, 2]


def test_a_dict_job_whose_query_is_edited_does_not_send_again(work, api):
    def job(query):
        return {"input": {"key": "row.id"}, "request": {"url": f"{api.url}/rows{query}", "json": ID}}

    options = {"rows": [{"id": "1"}, {"id": "2"}], "folder": work.path}
    rowferry.run(job(""), limit=1, **options)
    with pytest.raises(rowferry.JobError, match="Earlier runs sent rows"):
        rowferry.run(job("?notify=no"), **options)
    assert rowferry.run(job("?notify=no"), skip_sent=True, **options).ok
    assert sent(api) == [1, 2]


def test_a_renamed_stream_is_refused(work, api):
    prepare(work, api.url, 2, input=KEYED)
    run(work)
    prepare(work, api.url, 2, input={"streams": {"people": FILE}, "key": "row.id"})
    assert "the stream 'input'" in run(work, code=2).err
    prepare(work, api.url, 2, input={"streams": {"input": FILE}, "key": "row.id"})
    run(work)
    assert sent(api) == [1, 2]


def test_the_memory_follows_a_job_that_is_resumed_under_a_new_name(work, api):
    prepare(work, api.url, 3, input=KEYED)
    run(work, "run", "job.yaml", "--limit", "1")
    (work.path / "job.yaml").rename(work.path / "crm.yaml")
    run(work, "resume", "--config", "crm.yaml")
    run(work, "run", "crm.yaml")
    assert sent(api) == [1, 2, 3]


def test_a_long_setting_from_env_is_part_of_the_request_and_a_credential_is_not(work, api):
    request = {"method": "PUT", "url": api.url + "/{{ env.INDEX }}", "json": ID | {"t": "{{ env.API_TOKEN }}"}}
    prepare(work, api.url, 2, request, input=KEYED)
    first = {"INDEX": "products_v1", "API_TOKEN": "the-old-token"}
    run(work, "run", "job.yaml", "--limit", "1", env=first)
    run(work, "resume", env=first | {"INDEX": "products_v2"}, code=2)
    run(work, "resume", env=first | {"API_TOKEN": "the-new-token"})
    run(work, env=first)
    run(work, env=first | {"INDEX": "products_v2"})
    assert [request.path for request in api.requests] == ["/products_v1"] * 2 + ["/products_v2"] * 2


def test_a_refused_job_does_not_hide_another_jobs_run(work, api):
    prepare(work, api.url, 2)
    run(work, "run", "job.yaml", "--limit", "1")
    work.job({"input": FILE, "request": {"url": api.url, "json": {"a": {"from": "absent"}}}}, "other.yaml")
    run(work, "run", "other.yaml", code=2)
    run(work, "resume")
    assert sent(api) == [1, 2]


def test_a_settled_run_names_the_stream_of_its_unknown_row(work, api):
    script(api, {1: HANG})
    prepare(work, api.url, 2, input={"streams": {"people": FILE}, "key": "row.id"})
    process = work.start("run", "job.yaml")
    wait_for(lambda: api.requests)
    process.kill()
    process.finish()
    first = work.run_dir()
    work.write("rows.csv", "id\n2\n")
    run(work)
    assert [(line["outcome"], line["stream"]) for line in work.jsonl(first / "results.jsonl")] == [
        ("unknown", "people")
    ]


def two_steps(work, api, read=FILE, more=()):
    def handler(request):
        is_bad = request.path == "/phones" and request.json["phone"].startswith("bad")
        return (422, {}) if is_bad else (201, {"id": f"of {request.json.get('email')}"})

    api.handler = handler
    first = {"name": "made", "url": f"{api.url}/people", "json": {"email": {"from": "email"}}}
    second = {"url": f"{api.url}/phones", "json": {"owner": "{{ made.id }}", "phone": {"from": "phone"}}}
    prepare(work, api.url, None, input=read, steps=[first, second, *more])


def test_corrected_rows_go_on_after_the_steps_that_they_applied(work, api):
    work.write("rows.csv", "email,phone\na,1\nb,bad-b\nc,bad-c\n")
    two_steps(work, api)
    run(work, code=1)
    run(work, "export", "-o", "first.csv")
    edit(work, "first.csv", "bad-b", "2")
    edit(work, "first.csv", "bad-c", "bad-again")
    run(work, "run", "job.yaml", "--input", "first.csv", code=1)
    run(work, "export", "-o", "second.csv")
    assert [row["_row_number"] for row in work.csv("second.csv")] == ["3"]
    edit(work, "second.csv", "bad-again", "3")
    run(work, "run", "job.yaml", "--input", "second.csv")
    assert bodies(api, "email", "/people") == ["a", "b", "c"]
    phones = [request.json for request in api.requests if request.json.get("phone", "").isdigit()]
    assert phones == [{"owner": f"of {email}", "phone": phone} for email, phone in ("a1", "b2", "c3")]


def test_a_row_that_is_halfway_stays_failed_when_steps_are_added(work, api):
    work.write("rows.csv", "id,email,phone\n1,a,bad\n")
    two_steps(work, api, KEYED)
    run(work, code=1)
    two_steps(work, api, KEYED, [{"url": f"{api.url}/more", "json": ID}])
    assert "steps have been added or removed" in run(work, code=1).err
    run(work, "resume", "--retry", "failed", code=1)
    assert [request.path for request in api.requests] == ["/people", "/phones"]


def test_a_rerun_keeps_new_ids_that_share_a_name_with_an_input_column(work, api):
    script(api, {1: (201, {"id": "c1"}), 2: 422})
    columns = {"id": "{{ body.id }}", "old": {"from": "id"}}
    prepare(work, api.url, 2, input=KEYED, output=NEW_ID | {"columns": columns})
    for _ in range(2):
        run(work, code=1)
        assert [(row["id"], row["old"]) for row in work.csv("out.csv")] == [("c1", "1"), ("", "2")]


def test_adding_a_key_keeps_each_row_of_the_output_once(work, target):
    prepare(work, target.url, 3, output=NEW_ID)
    run(work, "run", "job.yaml", "--limit", "2")
    prepare(work, target.url, 3, input=KEYED, output=NEW_ID)
    for _ in range(2):
        run(work)
        assert [(row["id"], row["new"]) for row in work.csv("out.csv")] == [("1", "c1"), ("2", "c2"), ("3", "c3")]


def test_one_export_that_is_corrected_twice_keeps_each_row_of_the_output_once(work, api):
    api.handler = lambda request: (422, {}) if "bad" in request.json["id"] else (201, {"id": "c" + request.json["id"]})
    work.write("rows.csv", "id\n1\nbad-2\n3\nbad-4\n")
    prepare(work, api.url, None, output=NEW_ID)
    run(work, code=1)
    run(work, "export", "-o", "failed.csv")
    for number, code in (("2", 1), ("4", 0)):
        edit(work, "failed.csv", f"bad-{number}", number)
        run(work, "run", "job.yaml", "--input", "failed.csv", "--skip-sent", code=code)
    assert [row["new"] for row in work.csv("out.csv")] == ["c1", "c2", "c3", "c4"]


def test_a_rule_does_not_fail_a_row_on_json_that_is_cut_off(work, api):
    script(api, {1: (200, b'{"ok": true, "id": 1', {"content-type": "application/json"}), 2: (200, {"ok": False})})
    prepare(work, api.url, 2, {"rules": [{"if": "not body.ok", "then": "fail"}]})
    run(work, code=1)
    assert (work.outcomes(), times(api)) == ({1: "unknown", 2: "failed"}, {1: 1, 2: 1})


@pytest.mark.parametrize("ending", ["csv", "jsonl", "xlsx"])
def test_corrected_rows_do_not_replace_the_rest_of_a_file(work, ending):
    work.write("rows.csv", "id\n1\ntwo\n3\n")
    work.job({"input": FILE, "output": {"file": f"out.{ending}", "columns": {"id": "{{ row.id | int }}"}}})
    run(work, "run", "job.yaml", "--skip-invalid", code=1)
    run(work, "export", "-o", "failed.csv")
    edit(work, "failed.csv", "two,2", "2,2")
    run(work, "run", "job.yaml", "--input", "failed.csv", code=2 if ending == "xlsx" else 0)
    held = [int(row["id"]) for row in rowferry.read({"input": {"file": str(work.path / f"out.{ending}")}})]
    assert held == ([1, 3] if ending == "xlsx" else [1, 3, 2])


def test_other_rows_are_added_to_an_incremental_file(work, api):
    api.handler = lambda request: page_of(items(2), request)
    pull(work, source(api, incremental=CURSOR))
    run(work)
    work.write("more.jsonl", '{"id": 9}\n')
    run(work, "run", "job.yaml", "--input", "more.jsonl")
    assert landed(work) == [1, 2, 9]


def test_a_file_cannot_stand_in_for_rows_that_need_their_parent(work, api):
    pull(work, source(api, each=["eu"], key="parent ~ row.id"), "table")
    work.write("more.jsonl", '{"id": 9}\n')
    assert "`parent`" in run(work, "run", "job.yaml", "--input", "more.jsonl", code=2).err


def test_a_pull_that_becomes_incremental_does_not_double_its_file(work, api):
    rows = items(3)
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api))
    run(work)
    pull(work, source(api, incremental=CURSOR))
    run(work)
    rows += items(1, 4)
    run(work)
    assert landed(work) == [1, 2, 3, 4]


def post_each(work, api, target, rows, incremental=CURSOR, field="id"):
    api.handler = lambda request: page_of(rows, request)
    request = {"url": target.url, "json": {"sent": {"from": field}}}
    work.job({"input": source(api, incremental=incremental), "request": request})


def test_a_row_in_the_overlap_is_not_posted_again_for_a_field_that_is_not_sent(work, api, target):
    rows = items(3)
    post_each(work, api, target, rows)
    for views in range(3):
        for row in rows:
            row["views"] = views
        run(work)
    post_each(work, api, target, rows, field="views")
    run(work)
    assert bodies(target, "sent") == [1, 2, 3]


def test_a_new_row_that_sends_what_one_in_the_overlap_did_still_goes(work, api, target):
    rows = [{"id": 1, "at": stamp(1), "kind": "click"}]
    post_each(work, api, target, rows, field="kind")
    run(work)
    rows.insert(0, rows[0] | {"id": 2})
    run(work)
    run(work)
    assert bodies(target, "sent") == ["click", "click"]


def test_a_longer_lookback_posts_no_row_again_and_takes_effect_as_the_position_moves(work, api, target):
    rows = items(6)
    post_each(work, api, target, rows, CURSOR | {"lookback": "1m"})
    run(work)
    post_each(work, api, target, rows, CURSOR | {"lookback": "1h"})
    rows += items(1, 30)
    run(work)
    rows += items(1, 20)
    run(work)
    assert bodies(target, "sent") == [1, 2, 3, 4, 5, 6, 30, 20]


@pytest.mark.parametrize(
    "incremental", [CURSOR | {"lookback": "1h"}, {"window": "5000d", "start": stamp(0), "lookback": "9000d"}]
)
def test_a_keyed_row_that_changes_back_within_the_overlap_arrives(work, api, incremental):
    (row,) = rows = items(1)
    api.handler = lambda request: page_of(rows, request)
    pull(work, source(api, key="row.id", incremental=incremental), "table")
    for row["status"], arrivals in (("open", 1), ("shut", 1), ("open", 1), ("open", 0), ("open", 0)):
        run(work)
        assert (sql(work.path / "out.db", "SELECT status FROM items"), work.summary()["succeeded"]) == (
            [(row["status"],)],
            arrivals,
        )


def test_a_later_run_names_the_run_that_holds_failed_rows(work, api, target):
    target.handler = lambda request: 422 if request.json["sent"] == 1 else 201
    post_each(work, api, target, items(2))
    run(work, code=1)
    (command,) = [line.partition("rowferry ")[2] for line in run(work).err.splitlines() if "1 failed row" in line]
    target.handler = lambda request: 201
    run(work, *command.split())
    assert "failed row" not in run(work).err
    assert bodies(target, "sent") == [1, 2, 1]


def test_a_position_is_not_used_for_another_source_unasked(work, api):
    api.handler = lambda request: page_of(items(2), request)
    for path, code in (("/orders", 0), ("/orders", 0), ("/people", 2)):
        pull(work, source(api, path, incremental=CURSOR))
        said = run(work, code=code).err
    assert f"was {api.url}/orders, now {api.url}/people" in said


def test_a_dry_run_says_that_the_run_would_be_refused(work, api):
    prepare(work, api.url, 2)
    run(work)
    assert "`run` would refuse" in run(work, "run", "job.yaml", "--dry-run").err


def test_comparing_a_cell_with_a_number_names_the_conversion(work, api):
    prepare(work, api.url, 1, input=FILE | {"where": "row.id > 18"})
    assert "`| number`" in run(work, code=2).err


def test_an_exported_row_does_not_take_the_steps_of_another_with_its_number(work, api):
    work.write("rows.csv", "email,phone\na,1\nb,bad\n")
    two_steps(work, api)
    run(work, code=1)
    work.write("rows.csv", "email,phone\nc,3\nd,4\n")
    run(work, "run", "job.yaml", "--limit", "1")
    run(work, "export", "--only", "unprocessed", "-o", "rest.csv")
    run(work, "run", "job.yaml", "--input", "rest.csv")
    assert [request.json for request in api.requests[-2:]] == [{"email": "d"}, {"owner": "of d", "phone": "4"}]


def test_one_plain_run_elsewhere_does_not_wipe_an_incremental_file(work, api):
    api.handler = lambda request: page_of(items(3), request)
    for more, output in (
        ({"incremental": CURSOR}, "file"),
        ({}, {"file": "other.jsonl"}),
        ({"incremental": CURSOR}, "file"),
    ):
        pull(work, source(api, **more), output)
        run(work)
    assert landed(work) == [1, 2, 3]


def test_two_sources_with_one_target_have_a_memory_each(work, api, target):
    with Api() as other:
        for shop in (api, other):
            post_each(work, shop, target, items(2))
            run(work)
    assert bodies(target, "sent") == [1, 2, 1, 2]


def test_two_dict_jobs_on_one_server_have_a_memory_each(work, api):
    for kind in ("notes", "tags"):
        job = {"input": {"key": "row.id"}, "request": {"url": f"{api.url}/users/{{{{ key }}}}/{kind}", "json": ID}}
        assert rowferry.run(job, rows=[{"id": "1"}], folder=work.path).succeeded == 1


def test_naming_an_incremental_stream_is_refused(work, api, target):
    post_each(work, api, target, items(2))
    run(work)
    read = {"streams": {"people": source(api, incremental=CURSOR)}}
    work.job({"input": read, "request": {"url": target.url, "json": ID}})
    assert "the stream 'input'" in run(work, code=2).err


def test_new_rows_that_send_the_same_each_keep_their_id(work, api, target):
    rows = []
    api.handler = lambda request: page_of(rows, request)
    request = {"url": target.url, "json": {"kind": {"from": "kind"}}}
    work.job({"input": source(api, incremental=CURSOR), "request": request, "output": NEW_ID})
    for number in (1, 2):
        rows[:] = [{"id": number, "at": stamp(1), "kind": "tea"}]
        run(work)
    assert [(row["id"], row["new"]) for row in work.csv("out.csv")] == [("1", "c1"), ("2", "c2")]


def test_a_refused_run_with_another_setting_leaves_failed_rows_to_retry(work, api):
    script(api, {2: [422, 200]})
    request = {"method": "PUT", "url": api.url + "/?index={{ env.DESIGN_INDEX }}"}
    prepare(work, api.url, 2, request, input=KEYED)
    one, other = {"DESIGN_INDEX": "products_v1"}, {"DESIGN_INDEX": "products_v2"}
    run(work, env=one, code=1)
    assert "2 rows would go" in run(work, "run", "job.yaml", "--dry-run", env=other).err
    work.write("bad.csv", "id,more\n,x\n")
    run(work, "run", "job.yaml", "--input", "bad.csv", env=other, code=2)
    run(work, "resume", "--retry", "failed", env=one)
    assert sent(api) == [1, 2, 2]


def test_a_dry_run_and_a_reset_agree_with_the_run_after_a_host_is_added(work, api):
    prepare(work, api.url, 2, input=KEYED)
    run(work, "run", "job.yaml", "--limit", "1")
    prepare(work, api.url, 2, input=KEYED, output=TABLE)
    assert "`run` would ask first" in run(work, "run", "job.yaml", "--dry-run").err
    assert "1 row would go" in run(work, "run", "job.yaml", "--dry-run", "--skip-sent").err
    run(work, "state", "job.yaml", "--reset")
    run(work)
    assert sent(api) == [1, 1, 2]


def test_keep_input_holds_a_row_that_an_edit_after_a_crash_left_unknown(work, api, target):
    api.handler = lambda request: page_of(items(2), request, 5)
    target.handler = lambda request: HANG if len(target.requests) == 1 else (201, {"id": "c"})
    job = {"input": source(api, incremental=CURSOR), "request": {"url": target.url, "json": ID}, "output": NEW_ID}
    work.job(job)
    process = work.start("run", "job.yaml")
    wait_for(lambda: target.requests)
    process.kill()
    process.finish()
    work.job(job | {"request": {"url": f"{target.url}/v2", "json": ID}})
    run(work)
    assert [(row["id"], row["new"]) for row in work.csv("out.csv")] == [("1", ""), ("2", "c")]


def test_a_corrected_file_is_not_added_to_the_half_that_a_table_already_has(work):
    sql(work.path / "out.db", "CREATE TABLE items (id TEXT CHECK (id <> 'bad'))")
    work.write("rows.csv", "id\n" + "".join(f"{number}\n" for number in range(12_000)) + "bad\n")
    work.job({"input": FILE, "output": TABLE})
    run(work, code=3)
    edit(work, "rows.csv", "bad", "good")
    for _ in range(2):
        assert "would add them again" in run(work, code=2).err
    sql(work.path / "out.db", "DELETE FROM items")
    run(work, "run", "job.yaml", "--again")
    assert len(landed(work, "table")) == 12_001


def test_another_source_is_not_taken_for_the_unfinished_one(work, api):
    class Day:
        def __init__(self, *numbers):
            self.numbers = numbers

        def partitions(self):
            return self.numbers

        def read(self, number):
            return [{"id": str(10 // number)}]

    job = {"request": {"url": api.url, "json": ID}}
    assert rowferry.run(job, rows=Day(1, 0), folder=work.path).state == "halted"
    assert rowferry.run(job, rows=Day(2, 5), folder=work.path).ok
    assert sent(api) == [10, 5, 2]
