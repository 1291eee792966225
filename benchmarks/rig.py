"""What the benchmarks stand on: nginx on loopback, made-up rows, and timing whole processes in turn."""

import csv
import json
import os
import pydoc_data.topics
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PEERS = Path(__file__).resolve().parent / "peers"
ROWFERRY = [str(Path(sys.executable).with_name("rowferry"))]
LIBRARY = [sys.executable, "-c", "import rowferry, sys; sys.exit(not rowferry.run(sys.argv[1]).ok)"]
QUIET = {"RUNTIME__DLTHUB_TELEMETRY": "false", "DO_NOT_TRACK": "1", "AWS_EC2_METADATA_DISABLED": "true"}
UNUSUAL = re.compile(r"(?i).*_proxy|PYTHON(UNBUFFERED|DONTWRITEBYTECODE)")
"""Variables that most users do not have, and that would slow one contender or another."""
COLUMNS = ("id", "email", "name", "amount", "active", "note")

NGINX = """daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
http {{
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    access_log off; default_type application/json; client_max_body_size 0; sendfile on;
    server {{
        listen 127.0.0.1:{port} backlog=2048;
        listen 127.0.0.1:{tls_port} ssl http2 backlog=2048;
        listen 127.0.0.1:{http1_port} ssl backlog=2048;
        ssl_certificate tls.pem; ssl_certificate_key tls.pem;
        location /count {{ stub_status; }}
        location /large {{ error_page 405 =200 /large.json; root .; try_files /large.json =404; }}
        location ~ ^/parts/\\d*?(\\d\\d)$ {{ root pages; try_files /$1-$arg_page.json /$1-0.json =404; }}
        location / {{ return 200 '{{"ok":true,"id":"a1"}}'; }}
    }}
}}"""


_PROSE = " ".join(
    random.Random(1).choices(sorted(set(re.findall(r"[a-z]{2,}", pydoc_data.topics.topics["specialnames"]))), k=150_000)
)


def prose(seed: int, length: int) -> str:
    """Words in no order, which compress no better than real text."""
    start = seed * 7919 % (len(_PROSE) - length)
    return _PROSE[start : start + length]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command: list, port: int, **options):
    process = subprocess.Popen(command, **options)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        process.wait(30)


@dataclass
class Contender:
    name: str
    command: list
    check: Callable[[], None] = lambda: None
    prepare: Callable[[], None] = lambda: None
    seconds: list[float] = field(default_factory=list)
    megabytes: float = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


class Rig:
    def __init__(self, folder: Path, rounds: int):
        self.folder, self.rounds = folder, rounds
        self.port, self.tls_port, self.http1_port = free_port(), free_port(), free_port()
        self.url, self.tls_url = f"http://127.0.0.1:{self.port}", f"https://127.0.0.1:{self.tls_port}"

    def nginx(self):
        # In a process of its own: a child's peak memory starts from its parent's, so this one must stay small.
        make = "import trustme; c = trustme.CA(); c.cert_pem.write_to_path('ca.pem'); "
        make += "c.issue_cert('127.0.0.1').private_key_and_cert_chain_pem.write_to_path('tls.pem')"
        subprocess.run([sys.executable, "-c", make], cwd=self.folder, check=True)
        (self.folder / "nginx.conf").write_text(
            NGINX.format(port=self.port, tls_port=self.tls_port, http1_port=self.http1_port)
        )
        (self.folder / "large.json").write_text(json.dumps({"ok": True, "id": "a1", "echo": ["x" * 90] * 1000}))
        program = shutil.which("nginx", path=f"/usr/sbin:{os.environ['PATH']}")
        return serving([program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"], self.port)

    def requests_served(self) -> int:
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("GET", "/count")
        count = int(connection.getresponse().read().splitlines()[2].split()[2])
        connection.close()
        return count

    def rows_file(self, count: int, width: int = 1) -> str:
        """A CSV file whose rows are about 200 bytes as JSON, times `width`."""
        path = self.folder / f"rows-{count}-{width}.csv"
        if not path.exists():
            with path.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(COLUMNS)
                for n in range(count):
                    note = prose(n, 200 * width - 122)
                    writer.writerow(
                        (f"{n:07}", f"User{n:07}@example.com", f"Name {n:07}", f"{n % 900 + 100}.50", "true", note)
                    )
        return path.name

    def job(self, name: str, job: dict) -> str:
        (self.folder / f"{name}.yaml").write_text(json.dumps(job, indent=1))
        return f"{name}.yaml"

    def forget(self) -> None:
        for name in (".rowferry", "out", "dlt"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / "out").mkdir()

    def sending(self, name: str, command: list, requests: int, fresh: bool = True) -> Contender:
        """A contender that must make exactly that many requests."""
        before = 0

        def prepare():
            nonlocal before
            if fresh:
                self.forget()
            before = self.requests_served() + 1

        def check():
            made = self.requests_served() - before
            assert made == requests, f"{name} made {made} requests, not {requests}"

        return Contender(name, command, check, prepare)

    def race(self, *contenders: Contender, rounds: int | None = None) -> None:
        """Runs them in turn, so that a machine whose speed drifts treats them alike."""
        env = {name: value for name, value in os.environ.items() if not UNUSUAL.fullmatch(name)} | QUIET
        for _ in range(rounds or self.rounds):
            for contender in contenders:
                contender.prepare()
                with (self.folder / "stdout").open("wb") as out, (self.folder / "stderr").open("wb") as err:
                    began = time.perf_counter()
                    process = subprocess.Popen(contender.command, cwd=self.folder, env=env, stdout=out, stderr=err)
                    _, status, usage = os.wait4(process.pid, 0)
                    contender.seconds.append(time.perf_counter() - began)
                process.returncode = os.waitstatus_to_exitcode(status)
                assert not process.returncode, f"{contender.name}: {(self.folder / 'stderr').read_text()[-2000:]}"
                contender.megabytes = max(
                    contender.megabytes, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
                )
                contender.check()

    def compare(self, title: str, rows: int, ours: Contender, *peers: Contender, rounds: int | None = None) -> None:
        """A line for each peer. The ratio is the median of the rounds' own ratios; over 1, we are faster."""
        self.race(ours, *peers, rounds=rounds)
        report(title, rows, ours, *peers)


def report(title: str, rows: int, ours: Contender, *peers: Contender) -> None:
    def speed(contender: Contender) -> str:
        return f"{rows / contender.median:,.0f}/s" if rows > 1 else f"{contender.median * 1000:.0f} ms"

    against = []
    for peer in peers:
        ratio = statistics.median(theirs / mine for theirs, mine in zip(peer.seconds, ours.seconds, strict=False))
        against.append(f"**{ratio:.2f}** x {peer.name} ({speed(peer)})")
    print(f"| {title} | {speed(ours)} | {ours.megabytes:.0f} MB | {'; '.join(against)} |", flush=True)


def peer_python(requirement: str) -> str:
    """The interpreter of an environment that holds just this peer, made on first use."""
    folder = ROOT / ".tools" / "peers" / requirement.replace("[", "=").partition("=")[0]
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", requirement], check=True)
    return str(folder / "bin/python")
