"""Follows the journal: adds it up, and writes results.jsonl from it."""

import errno
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from rowferry.core.rows import SUCCEEDED, Key, Result
from rowferry.core.tally import Tally
from rowferry.state.disk import sync
from rowferry.state.run_store import JournalPlace, RunStore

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


class _Saved(Struct):
    tally: Tally = msgspec.field(default_factory=Tally)
    place: JournalPlace = {}
    size: int = 0
    """Of results.jsonl, when it held just the entries up to `place`."""


class Ledger:
    def __init__(self, store: RunStore, results: Path | None = None, name_streams: bool = False) -> None:
        """With no `results` file it only reads."""
        self._store, self._name_streams = store, name_streams
        self._saved = store.note("ledger", _Saved) or _Saved()
        self._file: BinaryIO | None = None
        if results:
            self._file = results.open("ab", buffering=0)
            if self._file.tell() < self._saved.size:
                self._saved = _Saved()
            self._file.truncate(self._saved.size)  # what follows may be torn, and the journal has it all

    @property
    def tally(self) -> Tally:
        return self._saved.tally

    def catch_up(self) -> None:
        """Raises OSError if the file cannot be written. It is then left for the next owner to repair."""
        for entry in self._store.entries(self._saved.place):
            self.tally.add(entry)
            if self._file and entry.results:
                file, self._file = self._file, None
                lines = _encode_lines(self._lines(entry.results))
                if file.write(lines) != len(lines):
                    raise OSError(errno.ENOSPC, "No space left on device", file.name)
                self._saved.size += len(lines)
                self._file = file

    def save(self) -> None:
        if self._file:
            sync(self._file.fileno())
            self._store.db.write([self._store.noting("ledger", self._saved)])

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _lines(self, results: list[Result]) -> list[_Line]:
        lines = [
            _Line(r.number, SUCCEEDED, True, "success", r.status, r.retries + 1, False, None, r.key)
            if (v := r.verdict) is None
            else _Line(
                r.number, v.outcome, False, v.classification, r.status, r.retries + 1, v.retryable, v.error, r.key
            )
            for r in results
        ]
        if self._name_streams:
            for line, result in zip(lines, results, strict=True):
                line.stream = result.stream
        return lines
