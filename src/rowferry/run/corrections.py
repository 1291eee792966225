"""Finds the earlier result that a corrected row came from, so that the steps which it applied are not repeated."""

from contextlib import closing
from itertools import islice

import msgspec

from rowferry.core.rows import FAILED, NO_PAST, UNKNOWN, Past, Progress
from rowferry.core.values import Record, from_json
from rowferry.job.job import Fields, Job, fields_of
from rowferry.run.repeats import halfway_past
from rowferry.state.database import Sqlite, in_bulk
from rowferry.state.directory import RunDirectory
from rowferry.state.lane import pack
from rowferry.state.memory import Memory

SEARCHED_RUNS = 1000


class Corrections:
    """For a job of several steps and no key. An export names each row's number, but not its run."""

    def __init__(self, job: Job, memory: Memory, run_id: str) -> None:
        self._job, self._memory, self._run_id = job, memory, run_id
        self._index: Sqlite | None = None

    def past_of(self, number: int, row: Record) -> Past:
        """It is the same row as one of that number whose applied steps sent the same values."""
        self._index = self._index or self._gather()
        for data, packed in self._index.read(
            "SELECT data, progress FROM rows WHERE number = ? ORDER BY rowid", (number,)
        ):
            earlier, progress = from_json(data), msgspec.msgpack.decode(packed, type=Progress)
            sent = self._columns_sent(progress.applied)
            columns = earlier if None in sent else filter(None, sent)
            if sent and all(row.get(name) == earlier.get(name) for name in columns):
                return halfway_past(progress, len(self._job.steps))
        return NO_PAST

    def _columns_sent(self, steps: tuple[int, ...]) -> Fields:
        job = self._job
        applied = [step.compiler for index, step in enumerate(job.steps) if index in steps]
        return fields_of("row", [job.item_compiler] if job.item else applied)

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
                halfway = (
                    (past.exported_number or result.number, result.data, pack(past.progress))
                    for outcome in (FAILED, UNKNOWN)
                    for result in store.kept_aside(outcome)
                    if (past := result.past) and past.progress.applied
                )
                while some := list(islice(halfway, 1000)):
                    index.write(in_bulk("INSERT INTO rows VALUES (?, ?, ?)", some))
        return index
