"""What can be asked of a run, live or finished, without changing it."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice, takewhile
from pathlib import Path

from msgspec import Struct

from rowferry.core.errors import JobError, RowferryError
from rowferry.core.reading import EXPORT_COLUMNS, PAGE_ROWS
from rowferry.core.recovery import INTERRUPTED, Recovery
from rowferry.core.rows import NO_PAST, UNKNOWN, Entry, Row, Verdict, result_of
from rowferry.core.values import from_json, to_json, to_json_lines
from rowferry.files.read import find_files
from rowferry.job.document import Document
from rowferry.run.summary import Summary, summarize
from rowferry.state.database import Sqlite, in_bulk
from rowferry.state.directory import RunDirectory
from rowferry.state.disk import sync_file
from rowferry.state.ledger import Ledger
from rowferry.state.run_store import RunStore

UNPROCESSED = "unprocessed"
CRASHED = "interrupted"
"""The state that `status` gives a run whose process died."""


class Found(Struct):
    number: int
    outcome: str
    verdict: Verdict | None
    data: bytes
    exported_number: int | None
    """Its number in the original input, if this run read it from an export."""

    @property
    def error(self) -> str:
        return self.verdict.error if self.verdict else ""


def status(directory: RunDirectory) -> Summary:
    crashed = directory.has_crashed()
    store = directory.open_store()
    with closing(store.db):
        ledger = Ledger(store)
        ledger.catch_up()
        if directory.record.risks and (crashed or directory.record.state != "running"):
            # The next resume will record these as unknown. They are already.
            ledger.tally.add(
                Entry(0, results=[result_of(r, INTERRUPTED, 0, r.past) for r in _in_doubt(directory, store)])
            )
        summary = summarize(directory, store, ledger.tally)
        if crashed:
            summary.state, summary.stopped_early = CRASHED, True
            summary.streams = store.streams(running=False) if summary.streams else {}
    return summary


def _in_doubt(directory: RunDirectory, store: RunStore) -> Iterator[Row]:
    for view in store.views():
        recovery = Recovery(view.open_entries())
        last = max(recovery.touched, default=0)
        for block in takewhile(lambda block: block.start <= last, view.blocks(view.ack_level)):  # noqa: B023
            rows = block.rows()
            applied = {row.seq: row.past.progress.applied for row in rows}
            for row in recovery.unfinished(rows, directory.record.risks):
                progress = row.past.progress
                has_begun = progress.doubt_since is not None or progress.applied != applied[row.seq]
                # A failed row that --retry has begun to send can no longer be said to have failed.
                if row.past.verdict == INTERRUPTED or (row.past.previous and has_begun):
                    yield row


def rows_with(directory: RunDirectory, store: RunStore, outcomes: set[str]) -> Iterator[Found]:
    """The rows that stand at these outcomes now."""
    for outcome in sorted(outcomes - {UNPROCESSED}):
        for result in store.kept_aside(outcome):
            assert result.data is not None
            yield Found(result.number, outcome, result.verdict, result.data, (result.past or NO_PAST).exported_number)
    is_live = directory.record.state == "running" and not directory.has_crashed()
    in_doubt = {row.number for row in _in_doubt(directory, store)} if directory.record.risks else set()
    for view in store.views():
        for rows in view.pending(directory.record.risks, 0 if directory.record.superseded else None):
            for row in rows:
                outcome, verdict = row.past.previous[0] if row.past.previous else UNPROCESSED, None
                if row.number in in_doubt:
                    outcome, verdict = "in flight" if is_live else UNKNOWN, INTERRUPTED
                if outcome in outcomes:
                    yield Found(row.number, outcome, verdict, to_json(row.data), row.past.exported_number)


def export(directory: RunDirectory, outcomes: set[str], target: Path | None) -> int:
    """Writes those rows in input order, to standard output if there is no target. Gives their number."""
    from rowferry.files.write import check_target, stage_file, write_stdout

    store = directory.open_store()
    sorter = Sqlite(
        None, "CREATE TABLE rows (number INTEGER, shown, outcome, error, data, PRIMARY KEY (number, outcome))"
    )
    with closing(store.db), closing(sorter):
        found = (
            (row.number, row.exported_number or row.number, row.outcome, row.error, row.data)
            for row in rows_with(directory, store, outcomes)
        )
        while some := list(islice(found, PAGE_ROWS)):
            sorter.write(in_bulk("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?, ?)", some))

        def lines() -> Iterator[bytes]:
            after = 0
            while page := sorter.read("SELECT * FROM rows WHERE number > ? ORDER BY number LIMIT 1000", (after,)):
                after = page[-1][0]
                yield to_json_lines([_exported(*row[1:]) for row in page])

        count = int(sorter.read("SELECT count(*) FROM rows")[0][0])
        columns = () if count else EXPORT_COLUMNS
        if target is None:
            write_stdout(lines, columns=columns, format="csv", for_people=True)
            return count
        check_target(target, append=False)
        if target.resolve() in _own_input(directory):
            raise JobError(f"{target} is the job's input, which an export would replace. Choose another name.")
        staged = target.with_name(f".{target.name}.part")
        try:
            stage_file(target, staged, lines, columns=columns, for_people=True)
            sync_file(staged)
            staged.replace(target)
        except OSError as error:
            raise JobError(f"Cannot write {target}: {error.strerror}. Choose another place with -o.") from None
        finally:
            staged.unlink(missing_ok=True)
        return count


def _own_input(directory: RunDirectory) -> list[Path]:
    """The files that the job names as its input, as far as its file still says."""
    job_file = directory.resolve(directory.record.job_file or "")
    with suppress(RowferryError):
        if name := Document.read(job_file).to_spec().input.file:
            return [path.resolve() for path in find_files(name, job_file.parent)]
    return []


def _exported(number: int, outcome: str, error: str, data: bytes) -> dict[str, object]:
    row = from_json(data)
    if taken := [name for name in EXPORT_COLUMNS if name in row]:
        raise JobError(f"Row {number} has a column of its own named {taken[0]}, which an export would overwrite.")
    return {**row, **dict(zip(EXPORT_COLUMNS, (number, outcome, error), strict=True))}
