"""One run of a connector's command: its private files, its output a chunk at a time, and its certain end."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rowferry.core.errors import JobError, ReadError
from rowferry.core.reading import PAGE_BYTES
from rowferry.core.values import to_json

MAX_LINE_BYTES = 64 << 20
POLL_SECONDS = 0.01
TERM_SECONDS = 1.0

# Its input ends when we close it or die, so the same code cleans up after a stop and after kill -9.
_SWEEPER = """
import os, sys
group = sys.stdin.read()
try:
    group and getattr(os, "killpg", os.kill)(int(group), 9)
except OSError:
    pass
import shutil, time
for pause in (0, 0.1, 1):
    if os.path.exists(sys.argv[1]):
        time.sleep(pause)
        shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
_APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}


class _Pipe:
    """Polled, not watched: a connector that writes a line at a time would wake us for each."""

    def __init__(self, file: IO[bytes] | None) -> None:
        assert file is not None
        self._descriptor, self.rest = file.fileno(), bytearray()
        if sys.platform == "win32" and sys.version_info < (3, 12):
            raise JobError("on Windows, connectors need Python 3.12 or later. Install rowferry with that.")
        else:  # noqa: RET506 (mypy skips a branch for another platform, but not what follows one)
            os.set_blocking(self._descriptor, False)
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETPIPE_SZ, PAGE_BYTES)

    def take(self) -> tuple[bytes, int]:
        """The whole lines that have come, and how many bytes were read."""
        try:
            data = os.read(self._descriptor, PAGE_BYTES)
        except BlockingIOError:
            return b"", 0
        end = data.rfind(b"\n") + 1
        if len(self.rest) + (data.find(b"\n") if end else len(data)) > MAX_LINE_BYTES:
            raise ReadError(f"the connector wrote a line of over {MAX_LINE_BYTES >> 20} MB. Leave that stream out.")
        if not end:
            self.rest += data
            return b"", len(data)
        lines, self.rest = b"".join((self.rest, data[:end])), bytearray(data[end:])
        return lines, len(data)


class Process:
    def __init__(self, command: list[str], folder: Path, files: dict[str, Any], silence_seconds: float) -> None:
        """Each of `files` is written as JSON, and named to the command by an option of that name."""
        self._command, self._folder, self._files, self._silence = command, folder, files, silence_seconds
        self.failure: str | None = None
        """How it ended, if badly."""

    async def output(self) -> AsyncGenerator[tuple[bytes, bytes], None]:
        """Lines of standard output and of standard error. While they are not asked for, the connector has to wait."""
        with self._started() as process:
            out, err, heard_at = _Pipe(process.stdout), _Pipe(process.stderr), time.monotonic()
            while True:
                code = process.poll()  # not the pipes' end: a child that it left may hold them open
                if code is not None:
                    _send(process, getattr(signal, "SIGKILL", signal.SIGTERM))
                (lines, size), (errors, error_size) = out.take(), err.take()
                if size or error_size:
                    yield lines, errors
                    heard_at = time.monotonic()
                elif code is not None:
                    break
                elif time.monotonic() - heard_at > self._silence:
                    raise ReadError(
                        f"the connector wrote nothing for {self._silence:g} s, so it was ended. "
                        "If it needs longer, raise input.airbyte.timeout."
                    )
                await asyncio.sleep(POLL_SECONDS if size + error_size < 1 << 15 else 0)
        if code:
            self.failure = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        yield b"" if code else bytes(out.rest), bytes(err.rest)  # a death may have cut the last line short

    @contextmanager
    def _started(self) -> Iterator["subprocess.Popen[bytes]"]:
        with ExitStack() as stack:
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="rowferry-", ignore_cleanup_errors=True))
            sweep, nowhere = [sys.executable, "-I", "-S", "-c", _SWEEPER, private], subprocess.DEVNULL
            sweeper = subprocess.Popen(sweep, 0, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, **_APART)
            stack.enter_context(sweeper)
            process = stack.enter_context(self._spawn(Path(private)))
            stack.callback(_end, process)
            assert sweeper.stdin is not None
            sweeper.stdin.write(str(process.pid).encode())
            yield process

    def _spawn(self, private: Path) -> "subprocess.Popen[bytes]":
        command = list(self._command)
        for name, content in self._files.items():
            path = private / f"{name}.json"
            path.touch(0o600)
            path.write_bytes(to_json(content))
            command += [f"--{name}", str(path)]
        # Connectors copy their config into temporary files of their own, which must go with ours.
        env = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(private))
        pipe = subprocess.PIPE
        try:
            return subprocess.Popen(
                command, cwd=self._folder, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, **_APART
            )
        except (OSError, ValueError) as error:
            raise JobError(
                f"cannot run '{command[0]}' ({getattr(error, 'strerror', error)}). Install the connector, and give "
                "its program and each argument as an item of input.airbyte.command."
            ) from None


def _send(process: "subprocess.Popen[bytes]", number: int) -> None:
    with suppress(OSError):
        getattr(os, "killpg", os.kill)(process.pid, number)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """SIGTERM comes first, as a command such as `docker run` has to pass it on."""
    if process.poll() is None:
        _send(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(TERM_SECONDS)
        process.kill()
