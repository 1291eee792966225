"""Whom the rows are for: another account, tenant, job name or `env` value never skips or doubles a row unasked."""

import threading
from contextlib import suppress

import pytest
from feeds import items, landed, page_of, pull, run, source
from harness import HANG
from sending import expect, kill, numbered, prepare, row_of, script, sent, start, times

KEYED = {"file": "rows.csv", "key": "row.id"}
BEARER = {"auth": {"bearer": "{{ env.TOKEN }}"}}
TENANT = {"headers": {"X-Tenant": "{{ env.TENANT }}"}}
RUN = ("run", "job.yaml")


def got(api, header):
    by_value = {}
    for request in api.requests:
        by_value.setdefault(request.headers[header], []).append(row_of(request))
    return by_value


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_a_trial_with_a_test_key_does_not_keep_rows_from_the_live_account(work, api, method):
    prepare(work, api.url, 3, BEARER | {"method": method}, input=KEYED)
    run(work, env={"TOKEN": "test"})
    expect(work.run(*RUN, env={"TOKEN": "live"}), 2, "The credentials are not", "--keep-state", "--again")
    run(work, *RUN, "--again", env={"TOKEN": "live"})
    for token in ("test", "live"):  # each account has its own memory now
        run(work, env={"TOKEN": token})
    assert got(api, "Authorization") == {"Bearer test": [1, 2, 3], "Bearer live": [1, 2, 3]}


def test_a_rotated_token_is_asked_about_once(work, api):
    prepare(work, api.url, 2, BEARER, input=KEYED)
    run(work, env={"TOKEN": "old"})
    run(work, *RUN, "--keep-state", env={"TOKEN": "new"})
    numbered(work, 3)
    run(work, env={"TOKEN": "new"})
    assert sent(api) == [1, 2, 3]


def test_with_a_named_account_tokens_change_freely_and_each_name_has_its_own_memory(work, api):
    prepare(work, api.url, 1, BEARER, input=KEYED, state={"account": "{{ env.SHOP }}"})
    for shop, token in ("a1", "a2", "b3", "a4"):
        run(work, env={"SHOP": shop, "TOKEN": token})
    assert got(api, "Authorization") == {"Bearer 1": [1], "Bearer 3": [1]}


def test_a_token_that_replaces_a_refused_one_raises_no_question(work, api):
    api.handler = lambda request: 401 if (row_of(request), request.headers["Authorization"]) == (2, "Bearer a") else 200
    prepare(work, api.url, 2, BEARER, input=KEYED)
    run(work, env={"TOKEN": "a"}, code=3)
    run(work, env={"TOKEN": "b"})
    assert got(api, "Authorization")["Bearer b"] == [2]


def test_every_row_of_a_put_goes_to_a_new_tenant(work, api):
    prepare(work, api.url, 2, TENANT | {"method": "PUT"}, input=KEYED)
    for tenant in "aab":
        run(work, env={"TENANT": tenant})
    assert got(api, "X-Tenant") == {"a": [1, 2], "b": [1, 2]}


def test_a_new_tenant_is_asked_about_when_a_row_would_first_be_skipped(work, api):
    prepare(work, api.url, 1, TENANT, input=KEYED)
    run(work, env={"TENANT": "a"})
    work.write("rows.csv", "id\n2\n")
    for _ in range(2):
        run(work, env={"TENANT": "b"})
    numbered(work, 2)
    expect(work.run(*RUN, env={"TENANT": "b"}), 2, "request.headers.x-tenant: was a, now b")
    run(work, *RUN, "--keep-state", env={"TENANT": "b"})
    run(work, env={"TENANT": "b"})
    assert got(api, "X-Tenant") == {"a": [1], "b": [2]}


def test_questions_that_one_option_would_answer_are_shown_together(work, api):
    prepare(work, api.url, 1, BEARER | TENANT, input=KEYED)
    run(work, env={"TOKEN": "old", "TENANT": "a"})
    expect(work.run(*RUN, env={"TOKEN": "new", "TENANT": "b"}), 2, "The credentials are not", "was a, now b")


def test_a_renamed_job_is_asked_whether_it_is_the_same(work, api):
    prepare(work, api.url, 2, BEARER, input=KEYED)
    run(work, env={"TOKEN": "a"})
    (work.path / "job.yaml").rename(work.path / "people.yaml")
    expect(work.run("run", "people.yaml", env={"TOKEN": "b"}), 2, "job.yaml, which is no longer there")
    # That answer says nothing of the token.
    expect(work.run("run", "people.yaml", "--keep-state", env={"TOKEN": "b"}), 2, "The credentials are not")
    run(work, "run", "people.yaml", env={"TOKEN": "a"})
    assert sent(api) == [1, 2]


def test_advice_keeps_the_limit_of_a_trial(work, api):
    prepare(work, api.url, 5, BEARER, input=KEYED)
    assert "rowferry run job.yaml  # send the rest" in run(work, *RUN, "--limit", 1, env={"TOKEN": "test"}).err
    expect(work.run(*RUN, "--limit", 1, env={"TOKEN": "live"}), 2, "rowferry run job.yaml --limit 1 --again")


def test_a_copy_of_a_job_is_another_job(work, api):
    prepare(work, api.url, 1, input=KEYED)
    run(work)
    work.write("copy.yaml", (work.path / "job.yaml").read_text())
    run(work, "run", "copy.yaml")
    assert sent(api) == [1, 1]


def test_again_that_is_killed_and_typed_again_goes_on(work, api):
    prepare(work, api.url, 4)
    run(work)
    script(api, {3: HANG})
    kill(start(work, api, 7, *RUN, "--again"))
    script(api, {})
    work.run(*RUN, "--again")
    assert max(times(api).values()) == 2 and times(api)[3] == 2


def test_a_printed_hint_acts_on_its_own_job(work, api):
    script(api, {1: [422, 422, 200]})
    prepare(work, f"{api.url}/b", 1)
    (work.path / "job.yaml").rename(work.path / "b.yaml")
    prepare(work, f"{api.url}/a", 1)
    (hint,) = [line for line in run(work, code=1).err.splitlines() if "--retry failed" in line]
    run(work, "run", "b.yaml", code=1)
    run(work, *hint.partition("#")[0].split()[1:])
    assert [request.path for request in api.requests] == ["/a/rows", "/b/rows", "/a/rows"]


def test_a_position_that_equals_an_env_value_stays_as_it_is(work, api):
    rows = [{"id": 1, "at": "2024-03-01"}]
    api.handler = lambda request: page_of(rows, request)
    read = source(api, query={"until": "{{ env.TODAY }}"}, incremental={"cursor": "row.at"})
    work.job({"input": read, "output": {"file": "out.jsonl"}, "state": {"varies": ["TODAY"]}})
    run(work, env={"TODAY": "2024-03-01"})
    rows.append({"id": 2, "at": "2024-03-02"})
    run(work, env={"TODAY": "2024-03-05"})
    assert (api.requests[-1].query["since"], landed(work)) == ("2024-03-01", [1, 2])


def test_a_redirect_keeps_a_value_that_is_also_in_env(work, api):
    elsewhere = f"http://localhost:{api.port}/export?day=2024-03-01"
    api.handler = lambda request: (200, items(1)) if request.path == "/export" else (302, {}, {"location": elsewhere})
    pull(work, {"http": {"url": api.url, "query": {"day": "{{ env.DAY }}"}}})
    run(work, env={"DAY": "2024-03-01"})
    assert api.requests[-1].target == "/export?day=2024-03-01"


def test_a_short_password_is_in_no_output_or_file(work, api):
    api.handler = lambda request: (400, {"got": request.json, "at": request.target})
    secret = "{{ env.PASSWORD }}"
    prepare(work, api.url, 1, {"query": {"api_key": secret}, "json": {"password": secret, "id": {"from": "id"}}})
    said = [work.run(*RUN, flag, env={"PASSWORD": "kq7wz2x"}) for flag in ("--dry-run", "-v")]
    stored = b"".join(path.read_bytes() for path in (work.path / ".rowferry").rglob("*") if path.is_file())
    assert api.requests[0].json["password"] == "kq7wz2x"
    assert b"kq7wz2x" not in stored + "".join(each.out + each.err for each in said).encode()


def test_two_jobs_that_share_a_refresh_token_spend_each_one_once(work, api):
    both, spent = threading.Barrier(2), []

    def handler(request):
        if request.path != "/token":
            return 200
        with suppress(threading.BrokenBarrierError):
            both.wait(2)
        spent.append(request.form["refresh_token"])
        return 200, {"access_token": "access-token", "refresh_token": f"refresh-{len(spent)}"}

    api.handler = handler
    grant = {"token_url": f"{api.url}/token", "client_id": "c", "refresh_token": "refresh-0"}
    prepare(work, api.url, 1, {"auth": {"oauth2": grant}})
    work.write("other.yaml", (work.path / "job.yaml").read_text())
    processes = [work.start("run", name) for name in ("job.yaml", "other.yaml")]
    assert [process.finish().code for process in processes] == [0, 0]
    assert spent[0] == "refresh-0" and len(set(spent)) == len(spent)
