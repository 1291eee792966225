"""Finds the earlier result that a corrected row came from, so that the steps which it applied are not repeated."""

from contextlib import closing
from itertools import islice

import msgspec

from rowferry.core.rows import FAILED, NO_PAST, UNKNOWN, Past, Progress
from rowferry.core.values import Record, from_json
from rowferry.runner.repeats import halfway_past
from rowferry.store.database import Sqlite, in_bulk
from rowferry.store.directory import RunDirectory
from rowferry.store.lane import pack
from rowferry.store.memory import Memory

SEARCHED_RUNS = 1000


class Corrections:
    """For a job of several steps and no key. An export names each row's number, but not its run."""

    def __init__(self, memory: Memory, run_id: str, step_count: int) -> None:
        self._memory, self._run_id, self._step_count = memory, run_id, step_count
        self._index: Sqlite | None = None

    def past_of(self, number: int, row: Record) -> Past:
        """Of the rows with this number, it takes the one with the most cells in common, and of those the latest."""
        self._index = self._index or self._gather()
        found = self._index.read("SELECT data, progress FROM rows WHERE number = ? ORDER BY rowid", (number,))
        if not found:
            return NO_PAST
        _, packed = max(found, key=lambda each: sum(row.get(name) == cell for name, cell in from_json(each[0]).items()))
        progress = msgspec.msgpack.decode(packed, type=Progress)
        return halfway_past(progress, self._step_count) if progress.applied else NO_PAST

    def close(self) -> None:
        if self._index:
            self._index.close()

    def _gather(self) -> Sqlite:
        index = Sqlite(None, "CREATE TABLE rows (number, data, progress); CREATE INDEX by_number ON rows (number)")
        for run in islice(self._memory.runs(), SEARCHED_RUNS):
            if run.id == self._run_id or not (path := self._memory.directory_of(run)).exists():
                continue
            store = RunDirectory(path).open_store()
            with closing(store.db):
                results = (result for outcome in (FAILED, UNKNOWN) for result in store.kept_aside(outcome))
                while some := list(islice(results, 1000)):
                    pasts = [result.past or NO_PAST for result in some]
                    rows = [
                        (past.exported_number or result.number, result.data, pack(past.progress))
                        for result, past in zip(some, pasts, strict=True)
                    ]
                    index.write(in_bulk("INSERT INTO rows VALUES (?, ?, ?)", rows))
        return index
