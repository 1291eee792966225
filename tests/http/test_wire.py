"""What the client makes of queues, short bodies, slow uploads, odd proxy addresses and the system's roots."""

import asyncio
import base64
import gzip
import socket
import ssl
import subprocess
import time
from contextlib import closing, suppress

import h2.config
import h2.connection
import h2.errors
import h2.events
import h2.settings
import pytest
import trustme
from harness import HANG, Api
from sending import counts, expect, prepare, sent

from rowferry.core import wire
from rowferry.core.wire import NoReply, Request
from rowferry.http.client import Client, Settings


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)


def serving(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


class Scripted(Api):
    """An HTTP/2 server. `answer(connection, stream)` is a generator of pauses, before each of which frames are sent."""

    def __init__(self, work, answer, streams=100):
        authority = trustme.CA()
        self.ca_file = work.write("ca.pem", authority.cert_pem.bytes())
        context = serving(authority)
        context.set_alpn_protocols(["h2"])
        super().__init__(ssl_context=context)
        self.answer, self.streams, self.taken = answer, streams, 0

    def finish_request(self, plain, client_address):
        with suppress(OSError), self._ssl_context.wrap_socket(plain, server_side=True) as tls:
            connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            limit = {h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: self.streams}
            connection.local_settings = h2.settings.Settings(client=False, initial_values=limit)
            connection.initiate_connection()
            while data := tls.recv(65536):
                for event in connection.receive_data(data):
                    if isinstance(event, h2.events.StreamEnded):
                        self.taken += 1
                        for pause in self.answer(connection, event.stream_id):
                            tls.sendall(connection.data_to_send())
                            time.sleep(pause)
                tls.sendall(connection.data_to_send())


async def attempt(client, request):
    """The body, or the kind of failure."""
    try:
        return (await client.send(request)).body
    except NoReply as error:
        return error.kind


def exchange(server, *waves, method="POST", body=b"{}", read_seconds=5, write_seconds=0):
    """Sends each wave's number of requests at once, and gives what became of the last wave."""

    async def send():
        settings = Settings(5, read_seconds, write_seconds, read_seconds * 2, getattr(server, "ca_file", None))
        request = Request(method, f"{server.url}/rows", {}, body)
        with closing(Client(settings)) as client:
            for size in waves or (1,):
                results = await asyncio.gather(*(attempt(client, request) for _ in range(size)))
        return results

    return asyncio.run(send())


@pytest.mark.parametrize(("has_status", "kind"), [(True, wire.BROKEN), (False, wire.REFUSED_STREAM)])
def test_a_stream_that_is_refused_after_its_status_was_taken(work, has_status, kind):
    def answer(connection, stream):
        if has_status:
            connection.send_headers(stream, [(":status", "200")])
        yield 0.3
        connection.reset_stream(stream, h2.errors.ErrorCodes.REFUSED_STREAM)

    with Scripted(work, answer) as server:
        assert exchange(server) == [kind]
    if has_status:
        assert server.taken == 1


PACKED = gzip.compress(b"row;" * 10)


@pytest.mark.parametrize(
    ("headers", "given", "expected"),
    [
        pytest.param({"content-length": "4"}, b"row;", b"row;", id="whole"),
        pytest.param({"content-length": "5"}, b"row;", wire.BROKEN, id="short"),
        pytest.param({"content-length": "5"}, b"", wire.BROKEN, id="absent"),
        pytest.param({"content-length": "100000"}, b"row;", wire.BROKEN, id="short of a large length"),
        pytest.param({"content-encoding": "gzip"}, PACKED, b"row;" * 10, id="whole gzip"),
        pytest.param({"content-encoding": "gzip"}, PACKED[:-12], wire.BROKEN, id="short gzip"),
    ],
)
def test_a_body_must_be_as_long_as_it_was_said_to_be(work, headers, given, expected):
    def answer(connection, stream):
        connection.send_headers(stream, [(":status", "200"), *headers.items()])
        connection.send_data(stream, given)
        yield 0.2
        connection.reset_stream(stream, h2.errors.ErrorCodes.NO_ERROR)

    with Scripted(work, answer) as server:
        assert exchange(server) == [expected]


@pytest.mark.parametrize(("method", "status"), [("HEAD", "200"), ("GET", "204"), ("GET", "304")])
def test_some_replies_give_a_length_and_no_body(work, method, status):
    def answer(connection, stream):
        connection.send_headers(stream, [(":status", status), ("content-length", "5")], end_stream=True)
        yield 0

    with Scripted(work, answer) as server:
        assert exchange(server, method=method, body=None) == [b""]


def test_requests_do_not_time_out_in_the_queue_for_a_stream(work):
    def answer(connection, stream):
        yield 0.25
        connection.send_headers(stream, [(":status", "200")], end_stream=True)

    with Scripted(work, answer, streams=1) as server:
        # The first two tell the client of HTTP/2 and of the limit.
        assert exchange(server, 1, 1, 10, read_seconds=1) == [b""] * 10


def test_a_silent_http2_server_costs_one_timeout_and_not_one_for_each_request(work):
    with Scripted(work, lambda connection, stream: ()) as server:
        began = time.monotonic()
        assert exchange(server, 20, read_seconds=1) == [wire.TIMED_OUT] * 20
        assert 1 <= time.monotonic() - began < 6


def test_replies_to_later_requests_do_not_keep_a_forgotten_one_waiting(work):
    def answer(connection, stream):
        if server.taken > 1:
            connection.send_headers(stream, [(":status", "200")], end_stream=True)
        yield 0.02

    async def send(server):
        request = Request("GET", f"{server.url}/rows", {})
        with closing(Client(Settings(5, 1, 0, 60, server.ca_file))) as client:
            forgotten = asyncio.create_task(attempt(client, request))
            while not server.taken:
                await asyncio.sleep(0.01)
            async with asyncio.timeout(10):
                while not forgotten.done():
                    assert await attempt(client, request) == b""
            return forgotten.result()

    with Scripted(work, answer) as server:
        assert asyncio.run(send(server)) == wire.TIMED_OUT


def test_a_stop_is_not_taken_for_a_timeout(api):
    api.handler = lambda request: HANG

    async def send():
        with closing(Client(Settings(5, 30, 0, 60))) as client:
            await asyncio.wait_for(client.send(Request("GET", api.url, {})), 0.3)

    with pytest.raises(TimeoutError):
        asyncio.run(send())


def test_a_body_that_stalls_ends_before_the_deadline(work, api):
    def stall(request):
        request.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{")
        return HANG

    api.handler = stall
    prepare(work, api.url, 1, execution={"timeout": {"read_seconds": 0.5, "pool_seconds": 600}})
    expect(work.start("run", "job.yaml").finish(30), 1)
    assert counts(work) == {"unknown": 1}


@pytest.mark.parametrize(("size", "expected"), [(4 << 20, b"{}"), (10, wire.TIMED_OUT)])
def test_a_large_body_is_given_time_for_each_megabyte(api, size, expected):
    api.handler = lambda request: time.sleep(1.5)
    assert exchange(api, body=bytes(size), read_seconds=0.4, write_seconds=1) == [expected]


@pytest.mark.parametrize(
    ("address", "login"),
    [
        ("http://CORP\\ann:word@{}", "CORP\\ann:word"),
        ("http://ann:a#b/c?d@e f@{}/", "ann:a#b/c?d@e f"),
        ("http://ann:a%40b@{}", "ann:a@b"),
        ("http://zoë:100%@{}", "zoë:100%"),
        ("ann:word@{}", "ann:word"),
        (" HTTP://ann:word@{}\n", "ann:word"),
    ],
)
def test_a_proxy_is_used_whatever_its_login_holds(api, monkeypatch, address, login):
    with Api() as proxy:
        monkeypatch.setenv("HTTP_PROXY", "")
        monkeypatch.setenv("http_proxy", address.format(f"127.0.0.1:{proxy.port}"))
        assert exchange(api) == [b"{}"]
    assert not api.requests
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic " + base64.b64encode(login.encode()).decode()


def test_a_socks_proxy_is_not_bypassed(api, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", f"socks5://ann:word@127.0.0.1:{not_listening.getsockname()[1]}")
        assert exchange(api) == [wire.UNREACHABLE]
        monkeypatch.setenv("no_proxy", "*")
        assert exchange(api) == [b"{}"]


@pytest.mark.parametrize(
    "address",
    ["ftp://ann:hush-hush@127.0.0.1", "http://ann:hush-hush", "http://ann:hush-hush@127.0.0.1:99999", "http://[1]"],
)
def test_an_unusable_proxy_is_refused(work, api, address):
    prepare(work, api.url, 1)
    finished = work.run("run", "job.yaml", env={"HTTP_PROXY": address})
    expect(finished, 2, "HTTP_PROXY")
    assert not api.requests and "hush" not in finished.err + finished.out


def test_a_root_in_the_systems_folder_is_trusted(work):
    authority = trustme.CA()
    folder = work.write("roots/ours.pem", authority.cert_pem.bytes()).parent
    subprocess.run(["openssl", "rehash", folder], check=True)
    with Api(ssl_context=serving(authority)) as api:
        prepare(work, api.url, 1)
        expect(work.run("run", "job.yaml"), 3, "not trusted")
        expect(work.run("resume", env={"SSL_CERT_DIR": str(folder)}), 0)
    assert sent(api) == [1]


def test_a_ca_file_adds_to_the_systems_roots(work, monkeypatch):
    public, private, stranger = trustme.CA(), trustme.CA(), trustme.CA()
    monkeypatch.setenv("SSL_CERT_FILE", str(work.write("system.pem", public.cert_pem.bytes())))
    for authority, expected in ((public, b"{}"), (private, b"{}"), (stranger, wire.BAD_CERTIFICATE)):
        with Api(ssl_context=serving(authority)) as api:
            api.ca_file = work.write("ca.pem", private.cert_pem.bytes())
            assert exchange(api) == [expected]


def test_a_damaged_ca_file_is_the_jobs_error(work, api):
    work.write("ca.pem", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    prepare(work, api.url, 1, execution={"tls": {"ca_file": "ca.pem"}})
    expect(work.run("run", "job.yaml"), 2, "ca.pem is damaged")
