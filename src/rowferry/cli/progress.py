"""A run as it goes: a live display on a terminal, and a plain line now and then elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rowferry.cli.terminal import COLOURS, duration, printable, say
from rowferry.run.summary import Snapshot, Summary

PLAIN_SECONDS = 5.0
VERBOSE_SECONDS = 1.0


def counts(
    summary: Summary, names: tuple[str, ...] = ("failed", "unknown", "skipped", "dropped", "replaced")
) -> list[tuple[str, str]]:
    shown = ["succeeded", *(name for name in names if getattr(summary, name))]
    return [(name, f"{getattr(summary, name):,} {name}") for name in shown]


def _lines(snapshot: Snapshot, concurrency: int) -> tuple[str, str]:
    """How far the run is, and how it is going."""
    summary, rate = snapshot.summary, snapshot.rows_per_second
    if snapshot.reading and not summary.total:
        far = f"{summary.input_total:,} rows read"
    else:
        far = f"{summary.total:,} of {summary.input_total:,}{'+' if snapshot.reading else ''} rows"
    going = []
    if rate or summary.total:
        going.append(f"{rate:,.0f} rows/s" if rate >= 10 else f"{rate:.1f} rows/s")
    if rate and not snapshot.reading:
        going.append(f"{duration(summary.unprocessed / rate)} left")
    if snapshot.limiting:
        going.append(snapshot.limiting)
    elif summary.attempts:
        going.append(f"limited by concurrency {concurrency}")
    return far, ", ".join(going)


class Display:
    def __init__(self, concurrency: int, verbose: bool) -> None:
        self._concurrency = concurrency
        self._every = VERBOSE_SECONDS if verbose else PLAIN_SECONDS
        self._next_line = self._every
        self._was_waiting = False
        self._live: Any = None
        self._notice = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._live:
                with suppress(OSError):
                    self._live.stop()

    def notice(self, text: str) -> bool:
        """Safe in a signal handler: the next update draws it."""
        self._notice = text
        return self._live is not None

    def message(self, text: str) -> None:
        if self._live:
            self._live.console.print(printable(text), markup=False, highlight=False, emoji=False)
        else:
            say(text)

    def update(self, snapshot: Snapshot) -> None:
        far, going = _lines(snapshot, self._concurrency)
        if sys.stderr.isatty():
            with suppress(OSError):
                self._draw(snapshot, far, going)
            return
        is_waiting = "waiting" in going
        # The start of a wait is shown at once, so that a pause never looks like a hang.
        if snapshot.seconds >= self._next_line or (is_waiting and not self._was_waiting):
            self._next_line, self._was_waiting = snapshot.seconds + self._every, is_waiting
            tally = ", ".join(text for _, text in counts(snapshot.summary))
            say(f"{far}: {tally}; {going}" if going else f"{far}: {tally}")

    def _draw(self, snapshot: Snapshot, far: str, going: str) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        summary = snapshot.summary
        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(None if snapshot.reading else summary.input_total, summary.total, width=30), far)
        tally = Text(", ").join(Text(text, COLOURS[name]) for name, text in counts(summary))
        streams = [
            Text(printable(f"  {name}: {stream.status}, {stream.records:,} records"))
            for name, stream in list(summary.streams.items())[:10]
        ]
        notice = [Text(self._notice, "bold")] if self._notice else []
        self._live.update(Group(top, tally, Text(going, "dim"), *streams, *notice), refresh=True)
