"""Credentials are never stored, printed, or sent to another origin."""

import base64
import html
import json
import re
from urllib.parse import quote, quote_plus, unquote

import pytest
from harness import DROP, HANG, Api
from sending import counts, expect, kill, last_results, prepare, script, start

from rowferry.core.secrets import Secrets
from rowferry.job.job import Job
from rowferry.job.rehearsal import Rehearsal

CORE = "Zq7xKw93hT"  # no encoding of text changes it
SECRET = f"a+/=&'<{CORE}>!~*"
ENV = {"KEY": SECRET}


def everything(work, *finished) -> str:
    """All that was printed or written."""
    files = [path for path in work.path.rglob("*") if path.is_file() and path.name not in ("job.yaml", ".env")]
    return "".join([*(f.out + f.err for f in finished), *(path.read_bytes().decode("latin-1") for path in files)])


@pytest.mark.parametrize(
    "options",
    [
        {"query": {"k": "{{ env.KEY }}"}},
        {"query": {"api_key": SECRET}},
        {"headers": {"X-Api-Key": SECRET}},
        {"headers": {"Cookie": f"theme=dark; session={CORE}"}},
        {"auth": {"bearer": SECRET}},
        {"auth": {"basic": {"username": "ann", "password": "{{ env.KEY }}"}}},
        {"json": {"id": {"from": "id"}, "k": "{{ env.KEY }}"}},
        {"json": {"id": {"from": "id"}, "login": [{"api_key": SECRET}]}},
    ],
    ids=["env in query", "literal in query", "header", "cookie", "bearer", "basic", "body", "literal in body"],
)
def test_an_echoed_credential_is_in_no_output_or_file(work, api, options):
    def echo(request):
        pieces = [request.target, request.query, request.json, *re.split("[;\n]", str(request.headers))]
        return 400, {"you sent": pieces}

    script(api, {1: echo, 2: DROP, 3: lambda r: (301, "", {"Location": r.target}), 4: lambda r: (401, echo(r)[1])})
    prepare(work, api.url, 4, options)
    commands = [
        ("run", "job.yaml", "--dry-run"),
        ("run", "job.yaml", "--verbose", "--json"),
        ("export", "--only", "failed", "-o", "failed.csv"),
        ("report",),
    ]
    text = everything(work, *(work.run(*command, env=ENV) for command in commands))
    assert counts(work) == {"failed": 2, "unknown": 1, "unprocessed": 1} and "you sent" in text
    assert CORE not in text and base64.b64encode(f"ann:{SECRET}".encode()).decode() not in text
    assert (work.path / ".rowferry").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "spell",
    [
        str,
        quote,
        quote_plus,
        html.escape,
        pytest.param(lambda text: quote(text, safe="!'()*~"), id="JavaScript's URLs"),
        pytest.param(lambda text: quote_plus(text, safe="*").replace("~", "%7E"), id="Java's URLs"),
        pytest.param(lambda text: re.sub("[+&'<>]", lambda m: f"\\u{ord(m[0]):04X}", text), id=".NET's JSON"),
        pytest.param(lambda text: html.escape(text).replace("&#x27;", "&#39;").replace("+", "&#43;"), id="Go's HTML"),
        pytest.param(lambda text: json.dumps(json.dumps(text).replace("/", "\\/")), id="JSON in JSON"),
        pytest.param(lambda text: text.replace("+", " "), id="read as a form"),
    ],
)
def test_a_credential_is_masked_however_it_is_escaped(spell):
    secrets = Secrets()
    secrets.add("env.KEY", SECRET)
    masked = secrets.mask(f"bad key {spell(SECRET)} here")
    assert CORE not in masked and "[env.KEY]" in masked and masked.startswith("bad key") and masked.endswith("here")


def test_cutting_an_error_short_leaves_no_half_of_a_credential(work, api):
    api.handler = lambda request: (400, "x" * 982 + SECRET)
    prepare(work, api.url, 1, {"auth": {"bearer": "{{ env.KEY }}"}})
    assert CORE[:5] not in everything(work, work.run("run", "job.yaml", env=ENV))


def test_row_data_that_equals_a_credential_is_not_rewritten(work, api):
    api.handler = lambda request: 400
    work.write("rows.csv", "id\nproduction\n")
    prepare(work, api.url, None, {"headers": {"X-Stage": "{{ env.STAGE }}"}})
    work.run("run", "job.yaml", env={"STAGE": "production"})
    work.run("export", "--only", "failed", "-o", "failed.csv")
    assert api.requests[0].json["id"] == work.csv("failed.csv")[0]["id"] == "production"


def test_a_stored_link_holds_a_placeholder_for_the_credential(work, api):
    def handler(request):
        if request.method == "POST":
            return 202, {"link": f"/task?k={quote(request.query['k'], safe='')}"}
        return HANG if request.number == 2 else 200

    api.handler = handler
    steps = [
        {"name": "made", "url": api.url, "query": {"k": "{{ env.KEY }}"}},
        {"method": "GET", "url": "{{ made.link }}"},
    ]
    prepare(work, api.url, 1, steps=steps)
    kill(start(work, api, 2, env=ENV))
    assert CORE not in everything(work)
    expect(work.run("resume", env={"KEY": "the/new+key"}), 0)
    assert api.requests[2].query == {"k": "the/new+key"}


def test_a_token_that_an_earlier_step_fetched_is_masked(work, api):
    api.handler = lambda r: (200, {"token": CORE}) if r.path == "/login" else (400, f"no {r.headers['Authorization']}")
    steps = [
        {"name": "login", "url": f"{api.url}/login", "idempotent": True},
        {"url": f"{api.url}/rows", "auth": {"bearer": "{{ login.token }}"}},
    ]
    prepare(work, api.url, 1, steps=steps)
    finished = work.run("run", "job.yaml", "--verbose")
    expect(finished, 1, "no Bearer")
    assert CORE not in finished.err + last_results(work)[1]["error"]


def test_a_redirect_to_another_origin_carries_no_credential(work, api):
    with Api() as other:
        script(other, {2: 401})
        api.handler = lambda request: (302, "", {"Location": f"{other.url}{request.target}&page=2"})
        request = {"method": "GET", "url": api.url + "/{{ row.id }}", "json": None, "query": {"k": "{{ env.KEY }}"}}
        prepare(work, api.url, 3, request | {"headers": {"X-Own": "{{ env.KEY }}"}, "auth": {"bearer": SECRET}})
        work.run("run", "job.yaml", env=ENV)
    assert work.outcomes() == {1: "succeeded", 2: "failed", 3: "succeeded"}
    assert [request.target for request in other.requests] == ["/1?page=2", "/2?page=2", "/3?page=2"]
    assert not any(CORE in unquote(str(request.headers)) for request in other.requests)


@pytest.mark.parametrize("redirected", [False, True])
def test_a_link_to_another_origin_is_not_followed(work, api, redirected):
    with Api() as other:
        other.handler = lambda request: (200, {"link": f"{other.url}/next"})
        api.handler = (lambda request: (302, "", {"Location": other.url})) if redirected else other.handler
        steps = [
            {"name": "found", "method": "GET", "url": api.url},
            {"url": "{{ found.link }}", "auth": {"bearer": SECRET}},
        ]
        prepare(work, api.url, 1, steps=steps)
        finished = work.run("run", "job.yaml")
    assert [request.path for request in other.requests] == ["/"] * redirected
    expect(finished, 1)


@pytest.mark.parametrize("length", [14, 300])
def test_an_error_in_the_job_does_not_quote_a_credential(work, api, length):
    prepare(work, api.url, 1, {"auth": {"bearer": "{{ (env.CREDS | from_json).token }}"}})
    refused = work.run("validate", "job.yaml", env={"CREDS": '{"token": "' + ("s3cret" * 50)[:length]})
    assert (refused.code, "[env.CREDS]" in refused.err, "s3cret" in refused.err) == (2, True, False)


@pytest.mark.parametrize(
    ("parts", "batch"),
    [
        ({"form": {"client_secret": CORE}}, {}),
        ({"json": {"auth": {"accessToken": {"value": CORE}}}}, {}),
        ({"ndjson": [{"api_key": CORE}]}, {}),
        ({"query": {"login": {"password": CORE}}}, {}),
        ({"body": f"id={{{{ row.id }}}}&api_key={CORE}"}, {}),
        ({"body": f"<a><password>{CORE}</password></a>"}, {}),
        ({"json": "{{ items }}"}, {"batch": {"item": {"id": {"from": "id"}, "token": CORE}}}),
    ],
)
def test_a_literal_in_a_body_is_masked_and_kept_off_a_cluster(work, api, parts, batch):
    work.write("a.csv", "id\n1\n")
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url, **parts}, **batch})
    shown = work.run("run", "job.yaml", "--dry-run")
    refused = work.run("run", "job.yaml", "--cluster", env={"ROWFERRY_DATABASE_URL": ""})
    assert (shown.code, refused.code) == (0, 2) and "would be stored" in refused.err
    assert CORE not in everything(work, shown, refused)


def test_a_literal_credential_in_a_body_is_in_no_digest(tmp_path):
    def digests(key, kind="a"):
        body = {"api_key": key, "kind": kind, "id": {"from": "id"}}
        job = Job.from_data({"request": {"url": "https://h.test/", "json": body}}, "job", tmp_path, ENV)
        return job.identity.fingerprint, Rehearsal(job).request_digest({"row": {"id": 1}})

    assert digests(CORE) == digests(CORE + "2")
    assert not set(digests(CORE)) & set(digests(CORE, kind="b"))


def test_a_literal_in_a_body_cannot_go_to_a_cluster(work, api):
    prepare(work, api.url, 2, {"json": {"id": {"from": "id"}, "api_key": CORE}})
    expect(work.run("run", "job.yaml", "--cluster"), 2, "request.json.api_key: this credential would be stored")


def test_a_field_named_key_is_data_unless_it_looks_random(work, api):
    prepare(work, api.url, 1, {"json": {"project": {"key": "MARKETING"}, "key": "a1b2c3d4e5f6a7b8c9d0"}})
    shown = work.run("run", "job.yaml", "--dry-run").out
    assert ("MARKETING" in shown, "a1b2c3d4" in shown) == (True, False)
