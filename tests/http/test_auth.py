"""Bearer, basic and OAuth2."""

import base64
import signal
import threading
from contextlib import suppress

import pytest
from harness import wait_for
from sending import Hold, counts, expect, prepare, row_of, start


class Issuer:
    """Tokens at /token. Only the latest access token works, and each refresh token works once."""

    def __init__(self, api, **extra):
        self.api, self.extra = api, extra
        self.asked, self.accepted = [], []
        self.access, self.refresh = None, "refresh-token-0"
        self.before = lambda request: None
        api.handler = self

    def __call__(self, request):
        if early := self.before(request):
            return early
        if request.path == "/token":
            return self._issue(request)
        if request.headers["Authorization"] != f"Bearer {self.access}":
            return 401, f"bad token {request.headers['Authorization']}"
        self.accepted.append(row_of(request))
        return 200

    def _issue(self, request):
        self.asked.append(request)
        if request.form.get("refresh_token", self.refresh) != self.refresh:
            return 400, {"error": "invalid_grant", "got": request.form}
        self.access, self.refresh = f"access-token-{len(self.asked)}", f"refresh-token-{len(self.asked)}"
        return 200, {"access_token": self.access, "refresh_token": self.refresh, **self.extra}

    def auth(self, **more):
        grant = {"token_url": f"{self.api.url}/token", "client_id": "ferry", "client_secret": "client-secret"}
        return {"auth": {"oauth2": grant | more}}


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    ("auth", "header"),
    [
        ({"bearer": "{{ env.FROM_FILE }}"}, "Bearer file$value"),
        ({"bearer": "{{ env.BOTH }}"}, "Bearer process"),
        ({"basic": {"username": "zoë", "password": "p:w"}}, basic("zoë:p:w")),
    ],
)
def test_fixed_credentials(work, api, auth, header):
    work.write(".env", "FROM_FILE='file$value'\nBOTH=file\n")
    prepare(work, api.url, 1, {"auth": auth})
    expect(work.run("run", "job.yaml", env={"BOTH": "process"}), 0)
    assert api.requests[0].headers["Authorization"] == header


def test_a_missing_variable_sends_nothing(work, api):
    prepare(work, api.url, 1, {"auth": {"bearer": "{{ env.NOT_SET_ANYWHERE }}"}})
    expect(work.run("run", "job.yaml"), 2, "NOT_SET_ANYWHERE")
    assert not api.requests


@pytest.mark.parametrize("place", ["header", "body"])
def test_one_token_serves_all_tasks(work, api, place):
    issuer = Issuer(api, expires_in=3600, instance_url=api.url)
    request = issuer.auth(client_auth=place, scope="read write") | {"url": "{{ token.instance_url }}/rows"}
    prepare(work, api.url, 20, request, concurrency=8)
    expect(work.run("run", "job.yaml", "--dry-run"), 0)
    assert not api.requests
    expect(work.run("run", "job.yaml"), 0)
    (asked,) = issuer.asked
    client = {"client_id": "ferry", "client_secret": "client-secret"} if place == "body" else {}
    assert asked.form == {"grant_type": "client_credentials", "scope": "read write", **client}
    assert asked.headers["Authorization"] == (None if client else basic("ferry:client-secret"))
    assert not any(b"-token-" in path.read_bytes() for path in work.path.rglob("*") if path.is_file())


def test_eight_401s_cause_one_refresh_and_the_new_token_is_kept(work, api):
    issuer = Issuer(api)
    together = threading.Barrier(8, timeout=60)

    def expire_the_first(request):
        if request.headers["Authorization"] == "Bearer access-token-1":
            together.wait()
            return 401
        return None

    issuer.before = expire_the_first
    prepare(work, api.url, 20, issuer.auth(refresh_token="refresh-token-0"), concurrency=8, retry={"max_attempts": 1})
    expect(work.run("run", "job.yaml", "--limit", 16), 0)
    assert len(issuer.asked) == 2
    expect(work.run("run", "job.yaml"), 0)
    assert [request.form["refresh_token"] for request in issuer.asked] == [f"refresh-token-{n}" for n in range(3)]
    assert sorted(issuer.accepted) == list(range(1, 21))
    (kept,) = (path for path in work.path.rglob("*") if path.is_file() and b"-token-3" in path.read_bytes())
    assert kept.stat().st_mode & 0o077 == 0 and b"access-token" not in kept.read_bytes()


def test_a_token_that_expires_during_a_429_wait_is_renewed_first(work, api):
    issuer = Issuer(api, expires_in=1)

    def throttle(request):
        if request.path == "/rows" and "expires_in" in issuer.extra:
            issuer.extra, issuer.access = {}, None
            return 429, "", {"Retry-After": 1}
        return None

    issuer.before = throttle
    prepare(work, api.url, 2, issuer.auth(refresh_token="refresh-token-0"))
    expect(work.run("run", "job.yaml"), 0)
    assert [request.path for request in api.requests][-4:] == ["/rows", "/token", "/rows", "/rows"]
    assert sum(request.path == "/rows" for request in api.requests) == 3


@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_401_after_a_refresh_halts(work, api, concurrency):
    issuer = Issuer(api)
    issuer.before = lambda r: (401, r.headers["Authorization"]) if r.path == "/rows" else None
    prepare(work, api.url, 30, issuer.auth(), concurrency=concurrency)
    finished = work.run("run", "job.yaml")
    expect(finished, 3, "401")
    assert counts(work) == {"unprocessed": 30} and "access-token-" not in finished.err
    assert 2 <= len(issuer.asked) <= 1 + concurrency


@pytest.mark.parametrize(
    "reply", [(400, "client-secret is wrong"), 401, 500, (200, "<html>"), (200, {"access_token": "two\nlines"})]
)
def test_no_token_means_a_halt_with_no_row_spent(work, api, reply):
    issuer = Issuer(api)
    issuer.before = lambda request: reply
    prepare(work, api.url, 3, issuer.auth(), concurrency=3)
    finished = work.run("run", "job.yaml")
    expect(finished, 3)
    assert counts(work) == {"unprocessed": 3} and "client-secret" not in finished.err
    assert {request.path for request in api.requests} == {"/token"} and len(api.requests) <= 5


def test_a_stop_during_a_refresh_keeps_the_rotated_token(work, api):
    issuer = Issuer(api)
    issuer.before = hold = Hold(None)
    prepare(work, api.url, 2, issuer.auth(refresh_token="refresh-token-0"))
    process = start(work, api, 1)
    process.signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in process.err)
    hold.set()
    expect(process.finish(), 130)
    expect(work.run("resume"), 0)
    assert issuer.accepted == [1, 2]


def test_steps_with_different_scopes_share_a_refresh_token_that_works_once(work, api):
    issuer = Issuer(api)
    together = threading.Barrier(2)

    def take_any_token(request):
        if request.path != "/token":
            return 200
        with suppress(threading.BrokenBarrierError):  # gives a second request the chance to overlap this one
            together.wait(0.3)
        return None

    issuer.before = take_any_token
    steps = [
        {"url": api.url, "when": f"row.id == '{row}'", **issuer.auth(refresh_token="refresh-token-0", scope=scope)}
        for row, scope in [(1, "read"), (2, "write")]
    ]
    prepare(work, api.url, 2, steps=steps, concurrency=2)
    expect(work.run("run", "job.yaml"), 0)
    assert [request.form["refresh_token"] for request in issuer.asked] == ["refresh-token-0", "refresh-token-1"]
