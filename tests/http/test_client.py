"""TLS, HTTP/2, proxies, and the ways in which HTTP clients send a request twice or wait for ever."""

import gzip
import os
import socket
import ssl
import struct
import threading
from contextlib import suppress

import h2.config
import h2.connection
import h2.errors
import h2.events
import pytest
import trustme
from harness import DROP, Api, loads, wait_for
from sending import counts, expect, last_results, prepare, row_of, script, sent, times

TRUSTING = {"tls": {"ca_file": "ca.pem"}}
READS_BODY = {"rules": [{"if": "body.error", "then": "fail"}]}


@pytest.fixture
def authority(work):
    authority = trustme.CA()
    work.write("ca.pem", authority.cert_pem.bytes())
    return authority


def serving(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def test_a_certificate_is_trusted_only_through_its_authority(work, authority):
    with Api(ssl_context=serving(authority)) as api:
        prepare(work, api.url, 2)
        expect(work.run("run", "job.yaml"), 3, "ca_file")
        assert counts(work) == {"unprocessed": 2} and not api.requests
        expect(work.run("run", "job.yaml", "--limit", 1, env={"SSL_CERT_FILE": str(work.path / "ca.pem")}), 0)
        prepare(work, api.url, 2, execution=TRUSTING)
        expect(work.run("resume"), 0)
    assert sent(api) == [1, 2]


def test_a_certificate_for_another_name_halts(work, authority):
    with Api(ssl_context=serving(authority, "other.test")) as api:
        prepare(work, api.url, 2, execution=TRUSTING)
        expect(work.run("run", "job.yaml"), 3, "certificate")
    assert counts(work) == {"unprocessed": 2} and not api.requests


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def test_a_client_certificate(work, authority, version):
    from cryptography.hazmat.primitives import serialization as pem

    context = serving(authority)
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    authority.configure_trust(context)
    ours = authority.issue_cert("client.test")
    key = pem.load_pem_private_key(ours.private_key_pem.bytes(), None)
    work.write("key.pem", key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    work.write("cert.pem", ours.cert_chain_pems[0].bytes())
    with Api(ssl_context=context) as api:
        prepare(work, api.url, 2, execution=TRUSTING)
        expect(work.run("run", "job.yaml"), 3)
        assert counts(work) == {"unprocessed": 2}
        prepare(work, api.url, 2, execution={"tls": TRUSTING["tls"] | {"cert_file": "cert.pem", "key_file": "key.pem"}})
        expect(work.run("resume"), 0)
    assert sent(api) == [1, 2]


@pytest.mark.parametrize("tls", [{"ca_file": "none.pem"}, {"ca_file": "rows.csv"}, {"cert_file": "rows.csv"}])
def test_unusable_tls_files_are_the_jobs_error(work, api, tls):
    prepare(work, api.url, 1, execution={"tls": tls})
    expect(work.run("run", "job.yaml"), 2, "execution.tls")


def test_http2_through_the_goaways_of_nginx(work, nginx):
    server = nginx(http="keepalive_requests 50;", tls=True)
    settings = {"execution": {"tls": {"ca_file": str(server.ca_file)}}, "retry": {"max_attempts": 1}}
    prepare(work, server.url, 1000, {"url": server.url + "/{{ row.id }}"}, concurrency=16, **settings)
    expect(work.run("run", "job.yaml"), 0)
    log = server.log()
    assert sorted(int(line["target"][1:]) for line in log) == list(range(1, 1001))
    assert {line["protocol"] for line in log} == {"HTTP/2.0"} and len({line["connection"] for line in log}) >= 20


class Http2(Api):
    """Calls `trouble(connection, stream)` in place of the first reply to row 2, and closes if that returns DROP."""

    def __init__(self, authority, trouble, abrupt):
        context = serving(authority)
        context.set_alpn_protocols(["h2"])
        super().__init__(ssl_context=context)
        self.trouble, self.abrupt, self.rows = trouble, abrupt, []

    def finish_request(self, plain, client_address):
        with suppress(OSError), self._ssl_context.wrap_socket(plain, server_side=True) as tls:
            connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            connection.initiate_connection()
            is_open = True
            while is_open and (data := tls.recv(65536)):
                for event in connection.receive_data(data):
                    if isinstance(event, h2.events.DataReceived) and event.data:
                        is_open = self._answer(connection, event.stream_id, int(loads(event.data)["id"])) is not DROP
                tls.sendall(connection.data_to_send())
            with socket.socket(fileno=os.dup(tls.fileno())) as raw:
                if not self.abrupt:
                    with suppress(OSError):
                        tls.unwrap()
                # Closing with the client's frames unread would reset the connection, and could wipe out the GOAWAY.
                raw.shutdown(socket.SHUT_WR)
                raw.settimeout(10)
                while raw.recv(65536):
                    pass

    def _answer(self, connection, stream, row):
        self.rows.append(row)
        if self.rows == [1, 2]:
            return self.trouble(connection, stream)
        return connection.send_headers(stream, [(":status", "200")], end_stream=True)


def reset(code):
    return lambda connection, stream: connection.reset_stream(stream, code)


def go_away(includes_ours, code=0, note=None):
    def trouble(connection, stream):
        connection.close_connection(code, note, last_stream_id=stream if includes_ours else max(stream - 2, 0))
        return DROP

    return trouble


def go_away_midway(connection, stream):
    connection.send_headers(stream, [(":status", "200")])
    return go_away(True)(connection, stream)


@pytest.mark.parametrize("abrupt", [False, True], ids=["TLS closed", "TLS cut"])
@pytest.mark.parametrize(
    ("trouble", "may_be_applied"),
    [
        pytest.param(reset(h2.errors.ErrorCodes.REFUSED_STREAM), False, id="refused"),
        pytest.param(go_away(False), False, id="goaway before ours"),
        pytest.param(go_away(False, note=b"max_age"), False, id="goaway before ours, with a note"),
        pytest.param(go_away(True), True, id="goaway with ours"),
        pytest.param(go_away_midway, True, id="goaway with ours, in the middle of the reply"),
        pytest.param(go_away(True, code=2), True, id="goaway with ours and an error"),
        pytest.param(reset(h2.errors.ErrorCodes.INTERNAL_ERROR), True, id="reset"),
        pytest.param(reset(h2.errors.ErrorCodes.NO_ERROR), True, id="reset with no error"),
        pytest.param(lambda connection, stream: DROP, True, id="closed"),
    ],
)
def test_an_http2_stream_goes_again_only_if_it_was_never_taken(work, authority, trouble, may_be_applied, abrupt):
    with Http2(authority, trouble, abrupt) as server:
        prepare(work, server.url, 3, execution=TRUSTING, retry={"max_attempts": 5 if may_be_applied else 1})
        work.run("run", "job.yaml")
    assert server.rows == ([1, 2, 3] if may_be_applied else [1, 2, 2, 3])
    assert work.outcomes() == {1: "succeeded", 2: "unknown" if may_be_applied else "succeeded", 3: "succeeded"}


def abort(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return DROP


@pytest.mark.parametrize("method", ["POST", "PUT", "GET"])
def test_the_client_never_resends_on_a_reused_connection_that_dies(work, api, method):
    script(api, {2: DROP, 4: abort})
    prepare(work, api.url, 5, {"method": method, "idempotent": False})
    expect(work.run("run", "job.yaml"), 1)
    assert api.requests[0].connection is api.requests[1].connection
    assert sent(api) == [1, 2, 3, 4, 5]
    assert counts(work) == {"succeeded": 3, "unknown": 2}


def test_every_slot_keeps_its_connection(work, api):
    together = threading.Barrier(8, timeout=60)
    api.handler = lambda request: (200, {"place": together.wait()})
    prepare(work, api.url, 80, concurrency=8)
    expect(work.run("run", "job.yaml"), 0)
    assert len({request.connection for request in api.requests}) <= 24


def test_an_idle_connection_is_dropped_before_a_server_would(work, api):
    script(api, {1: [(429, "", {"Retry-After": 2}), 200]})
    prepare(work, api.url, 1)
    expect(work.run("run", "job.yaml"), 0)
    assert api.requests[0].connection is not api.requests[1].connection


def test_a_server_that_closes_after_each_reply_leaves_nothing_unknown(work, api):
    def handler(request):
        request.write(b"HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\n{}")
        return DROP

    api.handler = handler
    prepare(work, api.url, 50, concurrency=4)
    expect(work.run("run", "job.yaml"), 0)
    assert sorted(sent(api)) == list(range(1, 51))


@pytest.mark.parametrize("start", [b"content-length: 9000\r\n\r\n", b"\r\n", b"x-endless: "])
def test_a_reply_that_trickles_meets_a_deadline(work, api, start):
    def trickle(request):
        request.write(b"HTTP/1.1 200 OK\r\n" + start)
        while not api.stopped.wait(0.05):
            request.write(b" ")

    api.handler = trickle
    timeout = {"connect_seconds": 0.4, "read_seconds": 0.5, "write_seconds": 0.05, "pool_seconds": 0.05}
    prepare(work, api.url, 1, READS_BODY, execution={"timeout": timeout})
    expect(work.run("run", "job.yaml"), 1)
    assert [(r["outcome"], r["classification"]) for r in work.results()] == [("unknown", "timeout_error")]


def test_a_huge_reply_meets_a_size_limit(work, api):
    def endless(request):
        request.write(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(1000):
            request.write(bytes(1 << 20))
        raise AssertionError("a gigabyte was read")

    script(api, {1: endless, 2: (200, gzip.compress(bytes(70 << 20), 1), {"Content-Encoding": "gzip"})})
    prepare(work, api.url, 3)
    work.run("run", "job.yaml")
    assert work.outcomes() == {1: "unknown", 2: "unknown", 3: "succeeded"}
    assert "64 MB" in last_results(work)[2]["error"]


def test_a_header_arrives_in_any_script(work, api):
    work.write("rows.csv", "id\nZoë\t東京\n")
    prepare(work, api.url, None, {"headers": {"X-Name": {"from": "id"}}}, input={"file": "rows.csv", "delimiter": ","})
    expect(work.run("run", "job.yaml"), 0)
    assert api.requests[0].headers["X-Name"].encode("latin-1").decode() == "Zoë\t東京"


def test_cookies_do_not_pass_from_row_to_row(work, api):
    api.handler = lambda request: (200, "", {"Set-Cookie": f"row={row_of(request)}"})
    prepare(work, api.url, 2)
    work.run("run", "job.yaml")
    assert [request.headers["Cookie"] for request in api.requests] == [None, None]


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_proxy_and_its_exceptions(work, api, name):
    prepare(work, api.url, 2)
    with Api() as proxy:
        env = {name: proxy.url.replace("//", "//ann:proxy-password@")}
        expect(work.run("run", "job.yaml", "--limit", 1, env=env), 0)
        expect(work.run("resume", env=env | {"NO_PROXY": "127.0.0.1"}), 0)
    assert (sent(proxy), sent(api)) == ([1], [2])
    assert proxy.requests[0].target == f"{api.url}/rows"
    assert proxy.requests[0].headers["Proxy-Authorization"] and not api.requests[0].headers["Proxy-Authorization"]


@pytest.mark.parametrize(("status", "words"), [(407, "asks for a login"), (403, "refused to connect")])
def test_a_proxy_that_will_not_tunnel_says_why(work, api, status, words):
    api.handler = lambda request: status
    prepare(work, "https://127.0.0.1:9", 1)
    expect(work.run("run", "job.yaml", env={"HTTPS_PROXY": api.url}), 3, words)


def test_tls_goes_through_a_proxy_in_a_tunnel(work, authority):
    def tunnel(request):
        if request.number == 1:
            return 502
        request.write(b"HTTP/1.1 200 OK\r\n\r\n")
        api.finish_request(request.connection.dup(), None)
        return DROP

    with Api(ssl_context=serving(authority)) as api, Api() as proxy:
        proxy.handler = tunnel
        prepare(work, api.url, 2, {"auth": {"bearer": "for-the-api-alone"}}, execution=TRUSTING)
        expect(work.run("run", "job.yaml", env={"HTTPS_PROXY": proxy.url}), 0)
    assert times(api) == {1: 1, 2: 1}
    assert {(r.method, r.headers["Authorization"]) for r in proxy.requests} == {("CONNECT", None)}


def test_a_proxy_that_is_down_halts(work, api):
    prepare(work, api.url, 2)
    down = Api()
    finished = work.run("run", "job.yaml", env={"HTTP_PROXY": down.url.replace("//", "//ann:proxy-password@")})
    down.server_close()
    expect(finished, 3, "Cannot reach")
    assert counts(work) == {"unprocessed": 2} and not api.requests and "proxy-password" not in finished.err


def test_rows_that_wait_for_an_http2_server_to_come_back_are_not_unknown(work, nginx):
    server = nginx(tls=True)
    work.write("rows.csv", "id\n" + "".join(f"{n}\n" for n in range(6000)))
    execution = {
        "concurrency": 16,
        "rate_limit": {"requests_per_second": 3000},
        "tls": {"ca_file": str(server.ca_file)},
    }
    retry = {"max_attempts": 20, "initial_backoff_seconds": 0.05, "max_backoff_seconds": 1}
    work.job(
        {
            "input": {"file": "rows.csv"},
            "request": {"url": server.url + "/{{ row.id }}"},
            "execution": execution,
            "retry": retry,
        }
    )
    process = work.start("run", "job.yaml")
    wait_for(lambda: (server.folder / "access.log").stat().st_size > 150_000)
    server.stop()
    wait_for(lambda: "waiting to retry" in process.err)
    server.start()
    process.finish()
    targets = [line["target"] for line in server.log()]
    assert len(targets) == len(set(targets))
    summary = work.summary()
    assert summary["succeeded"] + summary["unknown"] == 6000
    assert summary["unknown"] <= 16  # those in flight when it was killed, and none for the refused connections


def test_a_refusals_body_is_kept_however_fast_the_server_has_been(work, nginx):
    server = nginx("location = /2500 { return 422 'no such plan'; } location / { try_files /none @ok; }")
    work.write("rows.csv", "id\n" + "".join(f"{n}\n" for n in range(3000)))
    work.job(
        {
            "input": {"file": "rows.csv"},
            "request": {"url": server.url + "/{{ row.id }}"},
            "execution": {"concurrency": 4},
        }
    )
    assert work.run("run", "job.yaml").code == 1
    assert [(line["row_number"], line["error"]) for line in work.results() if not line["success"]] == [
        (2501, "no such plan")
    ]
    assert len({line["connection"] for line in server.log()}) < 100
