"""PostgreSQL, PgBouncer, Temporal and nginx."""

import os
import signal
import socket
from pathlib import Path

import trustme
from harness import loads

from servers.base import Server, find


class Postgres(Server):
    refuses_root = True
    stop_signal = signal.SIGINT  # the fast shutdown

    def prepare(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self.bin = Path(find("initdb", *debian, *os.get_exec_path())).resolve().parent
        self.execute(self.bin / "initdb", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", "-c", "fsync=off"]

    def ready(self):
        return self._client("pg_isready", check=False).returncode == 0

    def create_database(self, name: str) -> str:
        self._client("createdb", name)
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def _client(self, program, *args, check=True):
        return self.execute(
            self.bin / program, "-h", "127.0.0.1", "-p", self.port, "-U", "postgres", *args, check=check
        )


class PgBouncer(Server):
    """Pools by transaction, with one connection to the server, so every client gets the same session."""

    refuses_root = True

    def __init__(self, postgres: Postgres):
        self._postgres = postgres

    def prepare(self):
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={self._postgres.port} user=postgres",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            "default_pool_size = 1",
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*settings, ""]))
        return [find("pgbouncer", "/usr/sbin", *os.get_exec_path()), "pgbouncer.ini"]

    def ready(self):
        return _listening(self.port)


class Temporal(Server):
    """The development server, at `address`, with the namespace `default`."""

    env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}

    def prepare(self):
        self.program = find("temporal", "conda/bin")
        self.address = f"127.0.0.1:{self.port}"
        where = ["--ip", "127.0.0.1", "--port", self.port, "--db-filename", "temporal.db"]
        return [self.program, "server", "start-dev", "--headless", *where]

    def ready(self):
        return _listening(self.port) and self.cli("workflow", "count", check=False).returncode == 0

    def cli(self, *args, check=True):
        return self.execute(self.program, *args, "--address", self.address, check=check)


class Nginx(Server):
    """`server` and `http` are lines for those blocks. With `tls` it speaks HTTP/2, and `ca_file` vouches for it.

    `return` answers before `limit_req` is checked, so a limited location should end in `try_files /none @ok;`.
    """

    def __init__(self, server: str = "location / { try_files /none @ok; }", http: str = "", tls: bool = False):
        self._server, self._http, self._tls = server, http, tls

    def prepare(self):
        program = find("nginx", "/usr/sbin", *os.get_exec_path())
        listen = f"listen 127.0.0.1:{self.port} backlog=2048"
        if self._tls:
            authority = trustme.CA()
            self.ca_file = self.folder / "ca.pem"
            authority.cert_pem.write_to_path(self.ca_file)
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.folder / "tls.pem")
            listen += " ssl http2; ssl_certificate tls.pem; ssl_certificate_key tls.pem"
            self.url = f"https://127.0.0.1:{self.port}"
        temporary = (f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (self.folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr;
            events {{ worker_connections 2048; }}
            http {{
                {" ".join(temporary)}
                log_format json escape=json '{{"at": $msec, "method": "$request_method", "target": "$request_uri", '
                    '"status": $status, "protocol": "$server_protocol", "connection": $connection}}';
                access_log access.log json;
                default_type application/json;
                limit_req_status 429;
                {self._http}
                server {{
                    {listen};
                    location @ok {{ return 200 '{{}}'; }}
                    {self._server}
                }}
            }}
        """)
        return [program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def ready(self):
        return (self.folder / "nginx.pid").exists()  # written once it listens; a probe would be in the log

    def log(self) -> list[dict]:
        """For each request so far: at, method, target, status, protocol and connection."""
        return [loads(line) for line in (self.folder / "access.log").read_bytes().splitlines()]


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
