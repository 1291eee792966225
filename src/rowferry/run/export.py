"""The job's rows that are still failed, unknown or unprocessed, from whichever run. Nothing here changes the store."""

from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from rowferry.core.errors import JobError, RowferryError
from rowferry.core.reading import EXPORT_COLUMNS, PAGE_ROWS
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.rows import FAILED, NO_HISTORY, UNKNOWN, Result, Row, Verdict, result_of, troubled
from rowferry.core.values import from_json, to_json, to_json_lines
from rowferry.files.read import find_files
from rowferry.job.document import Document
from rowferry.run.locate import Located
from rowferry.run.status import in_doubt, is_live
from rowferry.run.workspace import Workspace
from rowferry.state.aside import Aside, Slot
from rowferry.state.database import Sqlite, Statement, in_bulk
from rowferry.state.disk import sync_file
from rowferry.state.fold import folded, identity_of, replaces_aside, slots_of
from rowferry.state.lane import pack
from rowferry.state.runs import Run

UNPROCESSED = "unprocessed"

_PUT = "INSERT OR REPLACE INTO standing VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


class Standing(NamedTuple):
    run: int
    number: int
    shown_number: int
    """Its number in the original input, if its run read it from an export."""
    outcome: str
    verdict: Verdict | None
    data: bytes

    @property
    def error(self) -> str:
        return self.verdict.error if self.verdict else ""


class Standings:
    """`aside` as it will be once the journal's tail is folded, in scratch space."""

    def __init__(self, space: Workspace, outcomes: Collection[str]) -> None:
        self._store, self._outcomes = space.store, outcomes
        self._db = Sqlite.scratch(
            """CREATE TABLE standing (identity, occurrence, run, number, shown, outcome, verdict, data,
               PRIMARY KEY (identity, occurrence))""",
            "CREATE INDEX in_order ON standing (run, number)",
        )
        run = space.store.latest_accepted_run()
        if run is None:
            return
        place = folded(space.store).place  # before `aside`, should a running command fold in between
        self._put_all(
            _values(row.slot, row.run, row.result) for row in Aside(space.store.db).in_order((FAILED, UNKNOWN))
        )
        for lane, entry in space.store.entries(place, only_troubled=True):
            self._db.write([(_DELETE, [(identity, 0) for receipt in entry.receipts for identity in receipt.mended])])
            self._db.write(statement for result in entry.results for statement in self._following(result, lane, run))
        if UNPROCESSED in outcomes:
            self._add_unprocessed(run)
        for lane, row in in_doubt(space.store, run):
            slot = (identity_of(row, lane, run), row.history.occurrence)
            values = _values(slot, run.number, result_of(row, INTERRUPTED, 0, row.history))
            self._db.write([(_DELETE, slot) if is_live(space, run) else (_PUT, values)])

    def close(self) -> None:
        self._db.close()

    def __iter__(self) -> Iterator[Standing]:
        """By run, and in input order."""
        sql = """SELECT run, number, rowid, shown, outcome, verdict, data FROM standing
                 WHERE (run, number, rowid) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT 100"""
        after = (-1, 0, 0)
        while found := self._db.read(sql, after):
            after = found[-1][:3]
            for run, number, _, shown, outcome, verdict, data in found:
                if outcome in self._outcomes:
                    yield Standing(
                        run, number, shown, outcome, verdict and msgspec.msgpack.decode(verdict, type=Verdict), data
                    )

    def _following(self, result: Result, lane: int, run: Run) -> Iterator[Statement]:
        if result.history is None:
            return
        slot, former = slots_of(result, identity_of(result, lane, run))
        sql = "SELECT 1 FROM standing WHERE identity = ? AND occurrence = ? AND outcome = 'unknown'"
        if replaces_aside(result, not run.idempotent and bool(self._db.read(sql, slot))):
            yield _DELETE, [slot, former]
            if troubled(result.verdict):
                yield _PUT, _values(slot, run.number, result)

    def _add_unprocessed(self, run: Run) -> None:
        for lane, rows in self._store.pending(run.risks):
            # A row that --retry has put back still stands as it did.
            waiting = [row for row in rows if not row.history.retried]
            self._put_all(_unprocessed(row, identity_of(row, lane, run), run) for row in waiting)

    def _put_all(self, values: Iterator[tuple[object, ...]]) -> None:
        while some := list(islice(values, 100)):
            self._db.write(in_bulk(_PUT, some))


_DELETE = "DELETE FROM standing WHERE identity = ? AND occurrence = ?"


def _values(slot: Slot, run: int, result: Result) -> tuple[object, ...]:
    shown = (result.history or NO_HISTORY).exported_number or result.number
    return *slot, run, result.number, shown, result.outcome, pack(result.verdict), result.data


def _unprocessed(row: Row, identity: str, run: Run) -> tuple[object, ...]:
    shown = row.history.exported_number or row.number
    return identity, row.history.occurrence, run.number, row.number, shown, UNPROCESSED, None, to_json(row.data)


def export(located: Located, outcomes: Collection[str], target: Path | None) -> int:
    """Writes those rows, to standard output if there is no target. Gives their number."""
    from rowferry.files.write import check_target, stage_file, write_stdout

    if located.space is None:
        raise JobError("This run's memory is gone, as after `state --reset`, and its rows with it.")
    with closing(Standings(located.space, outcomes)) as standings:

        def lines() -> Iterator[bytes]:
            rows = iter(standings)
            while page := list(islice(rows, PAGE_ROWS // 10)):
                yield to_json_lines(list(map(_exported, page)))

        count = sum(1 for _ in standings)
        columns = () if count else EXPORT_COLUMNS
        if target is None:
            write_stdout(lines, columns=columns, format="csv", for_people=True)
            return count
        check_target(target, append=False)
        if target.resolve() in _own_input(located.space.job_file):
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


def _own_input(job_file: Path | None) -> list[Path]:
    """The files that the job names as its input, as far as its file still says."""
    with suppress(RowferryError):
        if job_file and (name := Document.read(job_file).to_spec().input.file):
            return [path.resolve() for path in find_files(name, job_file.parent)]
    return []


def _exported(standing: Standing) -> dict[str, object]:
    row, number = from_json(standing.data), standing.shown_number
    if taken := [name for name in EXPORT_COLUMNS if name in row]:
        raise JobError(f"Row {number} has a column of its own named {taken[0]}, which an export would overwrite.")
    return {**row, **dict(zip(EXPORT_COLUMNS, (number, standing.outcome, standing.error), strict=True))}
