"""Follows the journal: adds it up, and writes results.jsonl from it."""

import copy
import errno
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct, field

from rowferry.core.decide import FILTERED
from rowferry.core.known import ALREADY_SENT
from rowferry.core.rows import SUCCEEDED, Key, Result
from rowferry.core.tally import Tally
from rowferry.state.database import Statement
from rowferry.state.disk import sync
from rowferry.state.runs import Run
from rowferry.state.store import JournalPlace, Store

_encode_lines = msgspec.json.Encoder().encode_lines


class _Line(Struct, omit_defaults=True, gc=False):
    row_number: int
    outcome: str
    success: bool
    classification: str
    status_code: int | None
    attempts: int
    retryable: bool
    error: str | None
    key: Key = None
    stream: str | None = None
    from_run: str | None = None


class Balance(Struct):
    """The accounts at one place in the journal."""

    tally: Tally = field(default_factory=Tally)
    place: JournalPlace = {}
    size: int = 0
    """Of results.jsonl, when it held just the entries up to `place`."""


class _Saved(Struct):
    opening: Balance
    """Where the journal now begins. The file can be written again from here."""
    latest: Balance | None = None


def opening_ledger(run: Run, balance: Balance) -> Statement:
    return "UPDATE runs SET ledger = ? WHERE number = ?", (msgspec.json.encode(_Saved(balance)), run.number)


class Ledger:
    def __init__(self, store: Store, run: Run) -> None:
        """It only reads, until it is given a file."""
        self._store, self._run = store, run
        stored = store.db.read("SELECT ledger FROM runs WHERE number = ?", (run.number,))[0][0]
        saved = msgspec.json.decode(stored, type=_Saved)
        self._opening = saved.opening
        self.balance = saved.latest or copy.deepcopy(saved.opening)
        self._file: BinaryIO | None = None
        self._unsaved = False
        self._unlisted = {ALREADY_SENT, FILTERED.classification} if run.is_rerun else {ALREADY_SENT}
        """Rows that an earlier run has dealt with get no line, or each hourly run would list its whole input."""

    @property
    def tally(self) -> Tally:
        return self.balance.tally

    def write_to(self, results: Path) -> None:
        self._file = results.open("ab", buffering=0)
        if self._file.tell() < self.balance.size:
            self.balance = copy.deepcopy(self._opening)
        if self._file.tell() < self.balance.size:
            self._opening.size = self.balance.size = 0  # the earlier lines are lost with the file
        self._file.truncate(self.balance.size)  # what follows may be torn, and the journal has it all

    def is_behind(self, results: Path) -> bool:
        """A line is written only after its commit, so a file with more lines shows that commits have been lost."""
        if not results.is_file():
            return False
        lines = 0
        with results.open("rb") as file:
            file.seek(self.balance.size)
            while chunk := file.read(1 << 20):
                lines += chunk.count(b"\n")
        for _, entry in self._store.entries(dict(self.balance.place)) if lines else ():
            lines -= len(self._lines(entry.results))
        return lines > 0

    def catch_up(self) -> None:
        """Raises OSError if the file cannot be written. It is then left for the next owner to repair."""
        for _, entry in self._store.entries(self.balance.place):
            self._unsaved = True
            self.tally.add(entry)
            if self._file and entry.results:
                file, self._file = self._file, None
                lines = _encode_lines(self._lines(entry.results))
                if file.write(lines) != len(lines):
                    raise OSError(errno.ENOSPC, "No space left on device", file.name)
                self.balance.size += len(lines)
                self._file = file

    @property
    def is_written(self) -> bool:
        return self._file is not None

    def save(self) -> None:
        if self._file and self._unsaved:
            sync(self._file.fileno())
            saved = msgspec.json.encode(_Saved(self._opening, self.balance))
            self._store.write([("UPDATE runs SET ledger = ? WHERE number = ?", (saved, self._run.number))])
            self._unsaved = False

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _lines(self, results: list[Result]) -> list[_Line]:
        lines = []
        for result in results:
            line = _Line(
                result.number, SUCCEEDED, True, "success", result.status, result.retries + 1, False, None, result.key
            )
            if verdict := result.verdict:
                if verdict.classification in self._unlisted:
                    continue
                line.outcome, line.success, line.classification = verdict.outcome, False, verdict.classification
                line.retryable, line.error = verdict.retryable, verdict.error
            if result.history:
                line.from_run = result.history.from_run
            if self._run.names_streams:
                line.stream = result.stream
            lines.append(line)
        return lines
