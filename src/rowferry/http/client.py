"""One attempt, and whether it may have been applied."""

import asyncio
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import wreq
from msgspec import Struct

from rowferry.core import wire
from rowferry.core.wire import METHODS, NoReply, Reply, Request
from rowferry.http.proxy import proxy_options
from rowferry.http.tls import tls_options
from rowferry.http.watchdog import Attempt, Site, Watchdog

MEGABYTE = 1 << 20
MAX_REPLY_BYTES = 64 * MEGABYTE
ONE_PART_BYTES = 64 << 10
"""A body that is known to be no longer is read in one call."""
IDLE_SECONDS = 1
"""Servers close idle connections after as little as 2 seconds. A request that meets such a close is unknown."""
KEPT_SITES = 1000

_METHODS = {name: getattr(wreq.Method, name) for name in METHODS}
_HTTP_2 = wreq.Version.HTTP_2
_TOO_LATE = "No whole reply came in time (see execution.timeout)."
_CONNECT_CAUSES = (
    ("ConnectionRefused", "the connection was refused"),
    ("ProxyAuthRequired", "the proxy asks for a login (407). Put it in the proxy's address"),
    ("TunnelUnsuccessful", "the proxy refused to connect to it"),
    ("dns error", "its name could not be resolved"),
    ("TimedOut", "connecting timed out"),
    ("SSL", "the TLS handshake failed"),
)
# A stream beyond the last that a GOAWAY accepts was never processed either (RFC 9113, section 8.7).
_NOT_TAKEN = re.compile(r'Reset\(StreamId\(\d+\), REFUSED_STREAM, Remote\)|GoAway\(b"", NO_ERROR, Remote\)')


class Settings(Struct, frozen=True):
    connect_seconds: float
    read_seconds: float
    write_seconds: float
    """For each megabyte of a request's body, on top of `read_seconds` and of the deadline."""
    deadline_seconds: float
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


class _Headers(Struct, gc=False):
    response: Any

    def get(self, name: str, /) -> str | None:
        value = self.response.headers.get(name)
        return None if value is None else str(value, "utf-8", "replace")

    def to_dict(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for raw_name, raw_value in self.response.headers:
            name, value = str(raw_name, "ascii").lower(), str(raw_value, "utf-8", "replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return headers


class Client:
    def __init__(self, settings: Settings) -> None:
        self._watchdog = Watchdog(settings.read_seconds, settings.deadline_seconds)
        self._write_seconds_per_byte = settings.write_seconds / MEGABYTE
        self._sites: dict[str, Site] = {}
        self._last_site = Site("none:", may_queue=False)
        self._last_headers: dict[str, str] | None = None
        self._last_header_map = wreq.HeaderMap()
        self._client = wreq.Client(
            runtime=wreq.Runtime(workers=1),
            user_agent="rowferry",
            headers={"accept": "*/*"},
            redirect=wreq.Policy.none(),
            # The watchdog also runs while connecting, and must not hide a failure that proves nothing was sent.
            connect_timeout=timedelta(seconds=min(settings.connect_seconds, settings.read_seconds * 0.9)),
            pool_idle_timeout=timedelta(seconds=IDLE_SECONDS),
            dns_options=wreq.DnsOptions(system_dns=True),
            **tls_options(settings.ca_file, settings.cert_file, settings.key_file),
            **proxy_options(),
        )
        self._request: Any = self._client.request

    def close(self) -> None:
        self._watchdog.close()
        self._client.close()

    async def send(self, request: Request) -> Reply:
        """Raises NoReply, whose kind says whether the request may have left."""
        url, headers, body = request.url, request.headers, request.body or b""
        if not body and request.method in ("POST", "PUT", "PATCH"):
            headers = {**headers, "content-length": "0"}
        site = self._last_site
        if not url.startswith(site.root):
            site = self._last_site = self._site_of(url)
        watchdog = self._watchdog
        attempt = watchdog.watch(site, len(body) * self._write_seconds_per_byte)
        try:
            if headers is not self._last_headers:
                self._last_header_map, self._last_headers = wreq.HeaderMap(headers), headers
            method, header_map = _METHODS[request.method], self._last_header_map
            if site.is_http2:
                # Told the version, the pool replaces a retired connection with one, not one for each waiting row.
                response = await self._request(method, url, headers=header_map, body=body, version=_HTTP_2)
            else:
                response = await self._request(method, url, headers=header_map, body=body)
                if site.may_queue:
                    site.may_queue = site.is_http2 = response.version == _HTTP_2
            watchdog.heard(attempt)
            status = response.status.as_int()
            length = response.content_length  # None for a compressed body, whose true size is not known yet
            if length is None or length > ONE_PART_BYTES:
                content = await self._read_in_parts(response, attempt)
            else:
                content = (await response.bytes()).tobytes()
            if site.may_queue:
                watchdog.heard(attempt)  # its stream is free for the next in the queue
        except asyncio.CancelledError:
            if not attempt.take_timeout():
                raise
            _forget_version(site)
            raise NoReply(wire.TIMED_OUT, _TOO_LATE) from None
        except NoReply:
            raise
        except Exception as error:
            _forget_version(site)
            raise _explain(error, request, has_status=attempt.heard_at is not None) from None
        finally:
            watchdog.release(attempt)
        # The library takes an HTTP/2 reset that names no error for the end of the body.
        if length and len(content) < length and _carries_body(request, status):
            raise NoReply(wire.BROKEN, f"The reply ended after {len(content):,} of its {length:,} bytes.")
        return Reply(status, _Headers(response), content, url)

    def _site_of(self, url: str) -> Site:
        root = "/".join(url.partition("?")[0].split("/", 3)[:3]) + "/"
        if root not in self._sites:
            if len(self._sites) >= KEPT_SITES:
                self._sites.clear()
            self._sites[root] = Site(root, may_queue=_has_tls(root))
        return self._sites[root]

    async def _read_in_parts(self, response: Any, attempt: Attempt) -> bytes:
        chunks, size = [], 0
        async with response.stream() as stream:
            async for chunk in stream:
                if type(chunk) is not memoryview:  # trailers
                    continue
                self._watchdog.heard(attempt)
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_REPLY_BYTES:
                    why = f"The reply is over {MAX_REPLY_BYTES // MEGABYTE} MB. Ask for less at once."
                    raise NoReply(wire.TOO_LARGE, why)
        return b"".join(chunks)


def _has_tls(url: str) -> bool:
    return url.lower().startswith("https:")


def _forget_version(site: Site) -> None:
    """After a failure, another server may be answering there."""
    site.is_http2 = False
    site.may_queue = _has_tls(site.root)


def _carries_body(request: Request, status: int) -> bool:
    """The others give the length of a body that they do not carry."""
    return request.method != "HEAD" and status not in (204, 304)


def _explain(error: Exception, request: Request, has_status: bool) -> NoReply:
    # The library's text quotes the URL, which is the user's and may hold a secret. Only its tail is looked at.
    detail = str(error).partition(" source: ")[2]
    # A status proves that the request was taken, whatever the server says after it.
    if not has_status and (never_taken := _why_not_taken(error, detail, request)):
        return never_taken
    if isinstance(error, wreq.TimeoutError) or "TimedOut" in detail:
        return NoReply(wire.TIMED_OUT, _TOO_LATE)
    return NoReply(wire.BROKEN, "The connection broke before a whole reply came.")


def _why_not_taken(error: Exception, detail: str, request: Request) -> NoReply | None:
    if isinstance(error, wreq.BuilderError):
        return NoReply(wire.UNSENDABLE, "The URL or a header is not valid.")
    host = wire.origin_of(request.url)
    if isinstance(error, wreq.ConnectionError | wreq.ProxyConnectionError):
        if "CERTIFICATE" in detail:
            advice = "If a private authority signed it, name that in execution.tls.ca_file."
            return NoReply(wire.BAD_CERTIFICATE, f"The certificate of {host} is not trusted. {advice}")
        why = next((words for sign, words in _CONNECT_CAUSES if sign in detail), "connecting failed")
        through = " through the proxy" if isinstance(error, wreq.ProxyConnectionError) else ""
        return NoReply(wire.UNREACHABLE, f"Cannot reach {host}{through}: {why}.")
    if re.search(r'reason: "TLSV1_ALERT_(CERTIFICATE_REQUIRED|UNKNOWN_CA)|ALERT_BAD_CERTIFICATE', detail):
        advice = "Check execution.tls.cert_file and key_file."
        return NoReply(wire.BAD_CERTIFICATE, f"{host} did not accept our certificate. {advice}")
    if _NOT_TAKEN.search(detail):
        return NoReply(wire.REFUSED_STREAM, f"{host} refused the HTTP/2 stream.")
    return None
