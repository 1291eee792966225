"""Finds the failed row that a corrected one came from. An export names each row's number, but not its run."""

from collections.abc import Sequence

from rowferry.core.rows import FAILED
from rowferry.core.values import Record, from_json, to_text
from rowferry.job.job import Job, fields_of
from rowferry.run.screen import Candidates
from rowferry.state.aside import Aside, AsideRow
from rowferry.state.database import Sqlite


class Corrections:
    def __init__(self, job: Job, aside: Aside) -> None:
        self._job, self._aside = job, aside
        self._has_halfway = len(job.steps) > 1 and aside.has_halfway()
        self._taken: Sqlite | None = None

    def close(self) -> None:
        if self._taken:
            self._taken.close()

    def origins(self, rows: Candidates, indexes: Sequence[int]) -> dict[int, AsideRow]:
        """A row that was corrected in the input itself is looked for only among those that had applied some steps."""
        page = rows.page
        numbers = page.exported_numbers or (page.numbers if self._has_halfway else None)
        if not numbers:
            return {}
        by_number: dict[int, list[AsideRow]] = {}
        for stored in self._aside.numbered([number for index in indexes if (number := numbers[index])]):
            by_number.setdefault(stored.shown_number, []).append(stored)
        origins = {}
        for index in indexes:
            status = page.exported_statuses[index] if page.exported_statuses else None
            fitting = [
                each for each in by_number.get(numbers[index] or 0, ()) if self._fits(each, rows.rows[index], status)
            ]
            fitting.sort(key=lambda each: (_cells_in_common(each, rows.rows[index]), each.run), reverse=True)
            if origin := next(filter(self._take, fitting), None):
                origins[index] = origin
        return origins

    def _fits(self, stored: AsideRow, row: Record, status: str | None) -> bool:
        applied = stored.history.progress.applied
        if stored.result.outcome != (status or FAILED) or (status is None and not applied):
            return False
        if applied:  # it is the same row only if what those steps sent is the same
            earlier = from_json(stored.result.data or b"{}")
            senders = [step.compiler for index, step in enumerate(self._job.steps) if index in applied]
            sent = fields_of("row", [self._job.item_compiler] if self._job.item else senders)
            columns = earlier if None in sent else filter(None, sent)
            return bool(sent) and all(row.get(name) == earlier.get(name) for name in columns)
        return len(row) < 2 or stored.history.malformed or _cells_in_common(stored, row) > 0

    def _take(self, stored: AsideRow) -> bool:
        """False if another row is its correction already."""
        self._taken = self._taken or Sqlite.scratch(
            "CREATE TABLE taken (identity, occurrence, PRIMARY KEY (identity, occurrence))"
        )
        if self._taken.read("SELECT 1 FROM taken WHERE identity = ? AND occurrence = ?", stored.slot):
            return False
        self._taken.write([("INSERT INTO taken VALUES (?, ?)", stored.slot)])
        return True


def _cells_in_common(stored: AsideRow, row: Record) -> int:
    earlier = from_json(stored.result.data or b"{}")
    return sum(name in earlier and to_text(earlier[name]) == to_text(value) for name, value in row.items())
