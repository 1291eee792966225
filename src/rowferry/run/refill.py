"""Builds the output lines of kept answers again, by the job's columns as they are now."""

from msgspec.structs import replace

from rowferry.api.columns import Columns, names_of
from rowferry.api.sender import bad_column, with_answer
from rowferry.core.errors import RowError
from rowferry.core.rows import NO_HISTORY, SUCCEEDED, Entry, Result, Row, result_of
from rowferry.core.values import from_json
from rowferry.job.job import Job
from rowferry.state.answers import CLEARING, Kept, has_answers, pages_of_answers, proven_columns, proving
from rowferry.state.fold import Folder
from rowferry.state.reading import counting
from rowferry.state.runs import Run
from rowferry.state.store import Store


class Refill:
    def __init__(self, job: Job, store: Store, run: Run) -> None:
        """The journal must be folded."""
        self._job, self._store, self._run = job, store, run

    def refill(self, now: float) -> str | None:
        """Gives what is wrong if some column has still had no value. Else the answers have served, and are deleted."""
        store = self._store
        if not has_answers(store.db):
            return None
        columns, example = Columns(self._job, proven_columns(store)), b""
        for page in pages_of_answers(store.db) if self._job.spec.output else ():
            results = [self._built_again(kept, columns) for kept in page]
            store.write(proving(column for result in results for column in result.proves))
            Folder(store, self._run).fold_outputs(0, [result for result in results if not result.verdict])
            self._record([result for result in results if result.verdict], now)
            example = page[0].result.answer
        if columns.unproven and has_answers(store.db):
            return columns.complaint(example)
        store.write([CLEARING])
        return None

    def _built_again(self, kept: Kept, columns: Columns) -> Result:
        old, (identity, occurrence) = kept.result, kept.slot
        history = replace(NO_HISTORY, identity=identity, occurrence=occurrence, retried=True)
        row = Row(0, old.number, from_json(old.data or b"{}"), old.key, old.content, old.request, old.stream)
        names = columns.restore(old.answer) | names_of(row)
        try:
            return replace(old, output=columns.line(names), proves=columns.prove(names), history=history)
        except RowError as error:
            progress = with_answer((old.history or NO_HISTORY).progress, old.answer, self._job.risks)
            history = replace(history, progress=progress, **self._ties(kept))
            return result_of(row, bad_column(self._job.secrets.mask(str(error)), old.status), 0, history)

    def _ties(self, kept: Kept) -> dict[str, object]:
        """A row of this run has been counted as a success. One of an earlier run joins this one."""
        if kept.run == self._run.number:
            return {"previous": (SUCCEEDED, "")}
        earlier = self._store.run_numbered(kept.run)
        return {"from_run": earlier.id if earlier else f"#{kept.run}"}

    def _record(self, failures: list[Result], now: float) -> None:
        if not failures:
            return
        joining = [result.stream for result in failures if result.history and result.history.from_run]
        counts = [counting(self._run.number, stream, self._job.plan_of(stream).name, 1) for stream in joining]
        self._store.lane.commit(Entry(now, results=failures), *counts)
        Folder(self._store, self._run).fold_journal()
