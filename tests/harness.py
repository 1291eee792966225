"""What black-box tests stand on: a scriptable HTTP server, and a folder in which to run the real command."""

import csv
import json
import os
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from email.message import Message
from functools import cached_property
from http import HTTPStatus
from http.client import parse_headers
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import msgspec

DROP = object()  # as a reply: close the connection without a word
HANG = object()  # as a reply: keep the connection open, and silent, until the server stops

_encode = msgspec.json.Encoder(decimal_format="number").encode
_REASONS = {status.value: status.phrase for status in HTTPStatus}


def loads(text: str | bytes) -> Any:
    """Parse JSON with exact decimals."""
    return json.loads(text, parse_float=Decimal)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition: Callable[[], Any], seconds: float = 60) -> Any:
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02)
    return value


@dataclass
class Request:
    method: str
    target: str  # as it came, with the query
    headers: Message  # names match in any case; a missing one is None
    body: bytes
    number: int  # from 1, in order of arrival
    at: float  # time.monotonic()
    connection: socket.socket = field(repr=False)
    written: bool = False

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @cached_property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(), keep_blank_values=True))

    @cached_property
    def json(self) -> Any:
        return loads(self.body)

    def write(self, data: bytes) -> None:
        """Send raw bytes. The handler then returns None to keep the connection, or DROP or HANG."""
        self.written = True
        self.connection.sendall(data)


class Api(socketserver.ThreadingTCPServer):
    """An HTTP/1.1 keep-alive server on loopback, with a thread for each connection. It listens inside `with`.

    `handler(request)` returns a status, (status, body), (status, body, headers), DROP or HANG. None is 200, and the
    default body is `{}`. A body that is not text or bytes goes as JSON. What a handler raises fails the test.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = 2048

    def __init__(self, port: int = 0, ssl_context: ssl.SSLContext | None = None):
        super().__init__(("127.0.0.1", port), None, bind_and_activate=False)
        self.server_bind()
        self.port = self.server_address[1]
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{self.port}"
        self.handler: Callable[[Request], Any] = lambda request: 200
        self.requests: list[Request] = []
        self.most_in_flight = 0
        self.stopped = threading.Event()
        self._ssl_context = ssl_context
        self._lock = threading.Lock()
        self._in_flight = 0
        self._connections: set[socket.socket] = set()
        self._errors: list[BaseException] = []

    def __enter__(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.stopped.set()
        self.shutdown()
        self.server_close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._errors:
            raise self._errors[0]

    def handle_error(self, request, client_address):
        self._errors.append(sys.exception())

    def finish_request(self, connection, client_address):
        with suppress(ConnectionError, ssl.SSLError, EOFError):  # clients are killed, and refuse certificates
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._ssl_context:
                connection = self._ssl_context.wrap_socket(connection, server_side=True)
            self._connections.add(connection)
            try:
                with connection, connection.makefile("rb") as stream:
                    while not self.stopped.is_set() and self._exchange(connection, stream):
                        pass
            finally:
                self._connections.discard(connection)

    def _exchange(self, connection, stream) -> bool:
        """Serve one request, and say whether the connection stays open."""
        if not (line := stream.readline()).endswith(b"\n"):
            return False
        method, target, _ = line.decode("latin-1").split(" ")
        headers = parse_headers(stream)
        body = _read_body(stream, headers)
        with self._lock:
            request = Request(method, target, headers, body, len(self.requests) + 1, time.monotonic(), connection)
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
        try:
            reply = self.handler(request)
            if reply is HANG:
                self.stopped.wait()
        finally:  # before the reply leaves, or the client's next request could be counted beside this one
            with self._lock:
                self._in_flight -= 1
        if reply is DROP or reply is HANG:
            return False
        if reply is not None or not request.written:
            request.write(_render(method, *(reply if isinstance(reply, tuple) else (reply or 200,))))
        return headers["Connection"] != "close"


def _read_body(stream, headers: Message) -> bytes:
    def exactly(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    if headers["Transfer-Encoding"] != "chunked":
        return exactly(int(headers["Content-Length"] or 0))
    body = b""
    while size := int(stream.readline() or b"0", 16):
        body += exactly(size + 2)[:-2]
    exactly(2)
    return body


def _render(method: str, status: int, body: Any = b"{}", headers: dict[str, Any] | None = None) -> bytes:
    kind = "text/plain; charset=utf-8" if isinstance(body, str) else "application/json"
    data = body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else _encode(body)
    if status in (204, 304):
        data = b""
    fields = {"content-type": kind, "content-length": len(data)} | {k.lower(): v for k, v in (headers or {}).items()}
    lines = [f"HTTP/1.1 {status} {_REASONS.get(status, 'Unknown')}", *(f"{k}: {v}" for k, v in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + (b"" if method == "HEAD" else data)


@dataclass
class Finished:
    code: int  # negative after death by a signal
    out: str
    err: str


class Process:
    """A running command in a process group of its own. `out` and `err` hold what it has printed so far."""

    def __init__(self, command: list[str], cwd: Path, env: dict[str, str], stdin: str | bytes | None):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        if stdin is not None:
            threading.Thread(target=self._feed, args=(_bytes(stdin),), daemon=True).start()

    @property
    def out(self) -> str:
        return _text(self._out)

    @property
    def err(self) -> str:
        return _text(self._err)

    def signal(self, number: int) -> None:
        """Signal the whole group, as a terminal does."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    def finish(self, seconds: float = 150) -> Finished:
        try:
            self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.err}") from None
        finished = Finished(self.popen.returncode, self.out, self.err)
        assert "Traceback" not in finished.out + finished.err, finished.out + finished.err
        return finished

    def close(self) -> None:
        self.kill()
        self.popen.wait()
        self._out.close()
        self._err.close()

    def _feed(self, data: bytes) -> None:
        with suppress(BrokenPipeError), self.popen.stdin as pipe:
            pipe.write(data)


def _bytes(content: str | bytes) -> bytes:
    return content.encode() if isinstance(content, str) else content


def _text(file) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


class Work:
    """A user's folder. `process` is the command that was started last, by `start` or by `run`."""

    def __init__(self, path: Path):
        self.path = path
        self._processes: list[Process] = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self._processes:
            process.close()

    @property
    def process(self) -> Process:
        return self._processes[-1]

    def write(self, name: str, content: str | bytes) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_bytes(content))
        return path

    def job(self, job: dict | str, name: str = "job.yaml") -> Path:
        """Write a job from YAML text, dedented, or from a dict, to which `version: 1` is added."""
        if isinstance(job, str):
            return self.write(name, textwrap.dedent(job))
        return self.write(name, msgspec.json.format(_encode({"version": 1, **job})))

    def start(self, *args: Any, env: dict[str, str] | None = None, stdin: str | bytes | None = None) -> Process:
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [sys.executable, "-m", "rowferry", *map(str, args)]
        self._processes.append(Process(command, self.path, inherited | (env or {}), stdin))
        return self.process

    def run(self, *args: Any, env: dict[str, str] | None = None, stdin: str | bytes | None = None) -> Finished:
        return self.start(*args, env=env, stdin=stdin).finish()

    def run_dir(self) -> Path:
        """The latest run. Names tell the time only to the second, so the newer run.json settles a tie."""
        runs = self.path.rglob("run.json")
        return max(runs, key=lambda run: (run.parent.name.partition("-")[0], run.stat().st_mtime_ns)).parent

    def store(self) -> Path:
        """The database of the job that ran last."""
        label = json.loads((self.run_dir() / "run.json").read_bytes())
        return (self.run_dir() / label["home"] / f"{label['memory']}.db").resolve()

    def results(self) -> list[dict]:
        return self.jsonl(self.run_dir() / "results.jsonl")

    def outcomes(self) -> dict[int, str]:
        """Each row's last outcome, by row number."""
        return {result["row_number"]: result["outcome"] for result in self.results()}

    def summary(self) -> dict:
        return json.loads((self.run_dir() / "summary.json").read_bytes())

    def jsonl(self, name: str | Path) -> list[Any]:
        return [loads(line) for line in (self.path / name).read_bytes().splitlines()]

    def csv(self, name: str | Path) -> list[dict[str, str]]:
        with (self.path / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
