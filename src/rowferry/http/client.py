"""One attempt, and whether it may have been applied. No other file imports the HTTP library."""

import re
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import wreq
from msgspec import Struct

from rowferry.core import wire
from rowferry.core.errors import JobError
from rowferry.core.wire import METHODS, NoReply, Reply, Request

MAX_REPLY_BYTES = 64 << 20
GLANCE_BYTES = 64 << 10
"""How much is read of a reply whose body the job does not use."""
IDLE_SECONDS = 1
"""Servers close idle connections after as little as 2 seconds. A request that meets such a close is unknown."""

ONE_PACKET_BYTES = 1024

_METHODS = {name: getattr(wreq.Method, name) for name in METHODS}
_HTTP_2 = wreq.Version.HTTP_2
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


class _Sampler:
    """The short bodies of 2xx replies that the job does not use.

    Fetching a body is a second trip to the client's thread, and a quarter of a request's cost. Once a nearby server
    has shown that such bodies come with their heads, only one in a while is fetched, to see that they still do.
    """

    PROMPT_SECONDS = 0.010
    PROMPT_STREAK = 500
    SKIPS = 1000
    KEPT = 200
    """Letting go of a reply takes its HTTP/2 connection's lock, so it is done for many at once."""

    def __init__(self) -> None:
        self.skips_left = 0
        self._streak = 0
        self._skipped: list[Any] = []

    def skip(self, response: Any) -> bytes:
        self.skips_left -= 1
        self._skipped.append(response)
        if len(self._skipped) >= self.KEPT:
            self._skipped.clear()
        return b""

    async def read(self, response: Any, asked_at: float) -> bytes:
        content = bytes(await response.bytes())
        if time.monotonic() - asked_at < self.PROMPT_SECONDS:
            self._streak = min(self._streak + 1, 2 * self.PROMPT_STREAK)
        else:
            self._streak //= 2
        self.skips_left = self.SKIPS if self._streak >= self.PROMPT_STREAK else 0
        return content


class Client:
    def __init__(self, settings: Settings) -> None:
        self._http2_sites: tuple[str, ...] = ()
        self._sampler = _Sampler()
        self._last_headers: dict[str, str] | None = None
        self._last_header_map = wreq.HeaderMap()
        self._client = wreq.Client(
            runtime=wreq.Runtime(workers=1),
            user_agent="rowferry",
            headers={"accept": "*/*"},
            redirect=wreq.Policy.none(),
            # The read timer also runs while connecting, and must not hide a failure that proves nothing was sent.
            connect_timeout=timedelta(seconds=min(settings.connect_seconds, settings.read_seconds * 0.9)),
            read_timeout=timedelta(seconds=settings.read_seconds),
            timeout=timedelta(seconds=settings.deadline_seconds),
            pool_idle_timeout=timedelta(seconds=IDLE_SECONDS),
            dns_options=wreq.DnsOptions(system_dns=True),
            **_tls_options(settings),
        )
        self._request: Any = self._client.request

    def close(self) -> None:
        self._client.close()

    async def send(self, request: Request, whole_body: bool) -> Reply:
        """Raises NoReply, whose kind says whether the request may have left."""
        url, headers, body = request.url, request.headers, request.body
        if not body and request.method in ("POST", "PUT", "PATCH"):
            headers = {**headers, "content-length": "0"}
        try:
            if headers is not self._last_headers:
                self._last_header_map, self._last_headers = wreq.HeaderMap(headers), headers
            sampler = self._sampler
            asked_at = None if sampler.skips_left > 0 else time.monotonic()
            method, header_map = _METHODS[request.method], self._last_header_map
            if url.startswith(self._http2_sites):
                response = await self._request(method, url, headers=header_map, body=body or b"", version=_HTTP_2)
            else:
                response = await self._request(method, url, headers=header_map, body=body or b"")
                if url[4] == "s" and response.version == _HTTP_2:
                    self._note_http2(url)
            status = response.status.as_int()
            length = response.content_length  # None for a compressed body, whose true size is not known yet
            if length is None or length > GLANCE_BYTES:
                content = await _read_bounded(response, whole_body)
            elif whole_body or length > ONE_PACKET_BYTES or not 200 <= status < 300:
                content = bytes(await response.bytes())
            elif asked_at is None:
                content = sampler.skip(response)
            else:
                content = await sampler.read(response, asked_at)
        except NoReply:
            raise
        except Exception as error:
            self._http2_sites = ()  # the server may have changed
            raise self._explain(error, request) from None
        return Reply(status, _Headers(response), content, url)

    def _note_http2(self, url: str) -> None:
        """Told the version, the pool replaces a retired connection with one, and not with one for each waiting row."""
        site = "/".join(url.split("/", 3)[:3]) + "/"
        if site not in self._http2_sites:
            self._http2_sites = (site, *self._http2_sites[:9])

    def _explain(self, error: Exception, request: Request) -> NoReply:
        # The library's text quotes the URL, which is the user's and may hold a secret. Only its tail is looked at.
        detail = str(error).partition(" source: ")[2]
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
        if isinstance(error, wreq.TimeoutError) or "TimedOut" in detail:
            return NoReply(wire.TIMED_OUT, "No whole reply came in time (see execution.timeout).")
        return NoReply(wire.BROKEN, "The connection broke before a whole reply came.")


async def _read_bounded(response: Any, whole: bool) -> bytes:
    chunks, size = [], 0
    async with response.stream() as stream:
        async for chunk in stream:
            if type(chunk) is memoryview:  # not trailers
                chunks.append(chunk)
                size += len(chunk)
                if not whole and size > GLANCE_BYTES:
                    break
                if size > MAX_REPLY_BYTES:
                    raise NoReply(
                        wire.TOO_LARGE, f"The reply is over {MAX_REPLY_BYTES >> 20} MB. Ask for less at once."
                    )
    return b"".join(chunks)


def _tls_options(settings: Settings) -> dict[str, Any]:
    path = settings.ca_file
    try:
        options: dict[str, Any] = {"tls_verify": _roots(path)}
        if path := settings.cert_file:
            key = settings.key_file or path
            options["tls_identity"] = wreq.Identity.from_pkcs8_pem(path.read_bytes(), _private_key(key))
    except OSError as error:
        raise JobError(f"execution.tls: cannot read {error.filename} ({error.strerror}). Check the path.") from None
    except (wreq.TlsError, wreq.BuilderError):
        raise JobError(f"execution.tls: {path} and its key must be PEM files that belong together.") from None
    return options


def _private_key(path: Path) -> bytes:
    key = re.search(rb"-----BEGIN PRIVATE KEY-----.*?-----END PRIVATE KEY-----\s?", path.read_bytes(), re.DOTALL)
    if key is None:
        raise JobError(
            f"execution.tls: {path} holds no PKCS#8 key. Make one: openssl pkey -in {path.name} -out key8.pem"
        )
    return key[0]


def _roots(ca_file: Path | None) -> Any:
    if ca_file:
        if b"BEGIN CERTIFICATE" not in (pem := ca_file.read_bytes()):
            raise JobError(f"execution.tls: {ca_file} holds no certificate in PEM form. Name a file that does.")
        return wreq.CertStore.from_pem_stack(pem)
    import ssl

    system = ssl.get_default_verify_paths().cafile
    # Where the system keeps no file of roots (macOS, Windows), the library's own copy of the public ones serves.
    return wreq.CertStore.from_pem_stack(Path(system).read_bytes()) if system else True
