"""The accounting: results added up, and errors grouped by cause."""

import re
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from rowferry.core.rows import SUCCEEDED, Entry, Outcome, Result, Verdict

REPLACED = "replaced"
"""Counted like an outcome: the row was loaded, and a later one with its key has taken its place."""
MAX_CAUSES = 200
EXAMPLE_ROWS = 10

_VARYING = re.compile(r"""'[^']*'|\\"[^"]*\\"|[\w.+-]+@[\w.-]+|[\w-]*\d[\w.-]*""")


@lru_cache(256)
def cause_of(verdict: Verdict) -> str:
    """The same for errors that differ only in a row's own values."""
    return f"{verdict.outcome} {verdict.classification} {verdict.status} {_VARYING.sub('#', verdict.error[:200])[:120]}"


class Cause(Struct):
    """Rows that did not succeed, for one reason."""

    outcome: Outcome
    classification: str
    status_code: int | None
    error: str
    count: int = 0
    rows: list[int] = []
    """The first few row numbers."""


class Tally(Struct):
    counts: dict[str, int] = {}
    attempts: int = 0
    retried: int = 0
    causes: dict[str, Cause] = {}
    by_stream: dict[str, dict[str, int]] = {}

    def add(self, entry: Entry) -> None:
        plain: list[str] = []
        for result in entry.results:
            if result.history is None and not result.retries:
                plain.append(result.stream)
            else:
                self._add_unusual(result)
        self.attempts += len(plain)
        for stream, count in Counter(plain).items():
            self._count(stream, SUCCEEDED, count)
        for stream, (rows, replaced) in (entry.loads or {"": (entry.loaded, 0)}).items():
            self._count(stream, SUCCEEDED, rows - replaced)
            self._count(stream, REPLACED, replaced)

    def _count(self, stream: str, outcome: str, more: int) -> None:
        for counts in (self.counts, self.by_stream.setdefault(stream, {})) if more else ():
            counts[outcome] = counts.get(outcome, 0) + more

    def _add_unusual(self, result: Result) -> None:
        self._count(result.stream, result.outcome, 1)
        self.attempts += result.retries + 1
        self.retried += result.retries > 0
        if result.history and result.history.previous:
            outcome, name = result.history.previous
            self._count(result.stream, outcome, -1)
            if cause := self.causes.get(name) or self.causes.get(outcome):
                cause.count -= 1
                cause.rows = [number for number in cause.rows if number != result.number]
        if verdict := result.verdict:
            name = cause_of(verdict)
            if name not in self.causes and len(self.causes) >= MAX_CAUSES:
                name, verdict = verdict.outcome, Verdict(verdict.outcome, "other", "Other causes: see results.jsonl.")
            cause = self.causes.setdefault(name, Cause(verdict.outcome, verdict.classification, verdict.status, ""))
            cause.error = cause.error if cause.count else verdict.error
            cause.count += 1
            if len(cause.rows) < EXAMPLE_ROWS:
                cause.rows.append(result.number)
