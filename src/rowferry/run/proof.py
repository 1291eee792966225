"""Notices an output column that names what no row has. JSON rows have no header that could show it beforehand."""

from collections.abc import Callable, Sequence

from rowferry.core.errors import RowError
from rowferry.core.rows import Key
from rowferry.core.values import Record
from rowferry.job.job import Job
from rowferry.state.answers import proven_columns, proving
from rowferry.state.database import Statement
from rowferry.state.store import Store, setting
from rowferry.template.expression import Names


def unproven_columns(job: Job, store: Store) -> list[str]:
    """Of those that need no reply."""
    proven = proven_columns(store) if job.columns else set()
    return [name for name in job.columns if name not in job.reply_columns and job.column_id(name) not in proven]


def stored_complaint(job: Job, store: Store) -> str | None:
    """About a column that rows have come for, and that none has given a value."""
    complaints = (store.facet(f"unproven {job.column_id(name)}", str) for name in unproven_columns(job, store))
    return next(filter(None, complaints), None)


class Proof:
    def __init__(self, job: Job, store: Store, write: Callable[[Statement], None]) -> None:
        self._job, self._write = job, write
        self._complaints: dict[str, str | None] = dict.fromkeys(unproven_columns(job, store))

    def complaint(self) -> str | None:
        return next(filter(None, self._complaints.values()), None)

    def examine(
        self, names: Names, rows: list[Record], numbers: Sequence[int], keys: list[Key], indexes: Sequence[int]
    ) -> None:
        for name in list(self._complaints):
            for index in indexes:
                names["row"], names["row_number"], names["key"] = rows[index], numbers[index], keys[index]
                if self._has_value(name, names):
                    break

    def _has_value(self, name: str, names: Names) -> bool:
        try:
            self._job.strict_columns[name](names)
        except RowError:
            if self._complaints[name] is None:
                self._complain(name, names["row"])
            return False
        del self._complaints[name]
        self._write(proving([self._job.column_id(name)])[0])
        return True

    def _complain(self, name: str, row: Record) -> None:
        self._complaints[name] = complaint = (
            f"no row gives output.columns.{name} a value. The first has: {', '.join(row)[:300]}. "
            "Correct the column, or add `| default(none)` if it may be missing."
        )
        self._write(setting(f"unproven {self._job.column_id(name)}", complaint))
