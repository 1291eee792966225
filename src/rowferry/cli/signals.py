"""The first Ctrl+C stops a run, and the second forces it."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rowferry.core.errors import RowferryError
from rowferry.core.protocols import Stop
from rowferry.state.report import RunDirectory

FORCE_SECONDS = 2.0


class Signals:
    def __init__(self, stop: Stop, show: Callable[[str], bool] = lambda text: False) -> None:
        """`show` puts a line in the live display, and says whether there is one."""
        self._show = show
        self.exit_code: int | None = None
        self.directory: RunDirectory | None = None
        self._stop = stop

    @contextmanager
    def handled(self) -> Iterator[None]:
        # Not loop.add_signal_handler, whose handlers wait for a busy loop.
        wanted = [signal.SIGINT, signal.SIGTERM]
        if sys.platform == "win32":
            wanted.append(signal.SIGBREAK)
        elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            wanted.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._on_signal) for number in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        if self.exit_code is None:
            self.exit_code = 128 + number
            self._stop.request()
            text = "Stopping: the active rows will finish. Press Ctrl+C again to abandon them."
            if not self._show(text):
                _say(f"\n{text}")
        elif not self._stop.forced and number != getattr(signal, "SIGHUP", None):
            self._stop.force()
            timer = threading.Timer(FORCE_SECONDS, self._give_up)
            timer.daemon = True
            timer.start()

    def _give_up(self) -> None:
        """Something is keeping the run from ending. Leaving now is as safe as a crash."""
        if self.directory:
            with suppress(OSError, RowferryError):  # only in the report: the store may be what is stuck
                self.directory.write(self.directory.label, self.directory.read_label() | {"state": "forced"})
        _say("Forced to stop. `rowferry status` shows where the run stands.")
        os._exit(self.exit_code or 130)


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"{text}\n".encode())  # a handler may run in the middle of a buffered write
