"""The API sink, one row to a request: it turns what the steps came to into results."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from rowferry.api.steps import NOT_NEEDED, Steps
from rowferry.core.errors import RowError
from rowferry.core.protocols import Journal, Stop
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.retry import Breaker
from rowferry.core.rows import FRESH, NO_HISTORY, NOT_SENT, Progress, Result, Row, Unit, Verdict, result_of
from rowferry.core.values import OMIT, to_json
from rowferry.http.caller import Caller
from rowferry.http.judge import Refusal
from rowferry.job.job import Job
from rowferry.template.expression import Names


def names_of(row: Row) -> Names:
    return {"row": row.data, "row_number": row.number, "key": row.key, "stream": row.stream}


def placeholder(row: Row, job: Job) -> bytes:
    """With `keep_input`, the output row of a row that has no reply."""
    values, names = dict(row.data), names_of(row)
    for name, evaluate in job.columns.items():
        values[name] = None
        if name in job.row_columns:
            with suppress(RowError):
                values[name] = None if (value := evaluate(names)) is OMIT else value
    return to_json(values)


class RowSender:
    batch_size = 1

    def __init__(self, job: Job, caller: Caller, breaker: Breaker, stop: Stop) -> None:
        self.risks: Sequence[str] = job.risks
        self.keeps_order = job.keyed and job.idempotent
        self.pause_left = caller.limiter.wait_left
        self._job, self._caller, self._breaker, self._stop = job, caller, breaker, stop
        self._steps = Steps(job, caller)
        self._output = job.spec.output
        self._never_filled: set[str] | None = None
        self._says_little = not job.keyed and job.spec.output is None and not job.has_streams

    async def deliver(self, unit: Unit, journal: Journal) -> None:
        row = unit.rows[0]
        names = {"row": row.data, "row_number": row.number, "key": row.key, "stream": row.stream}
        answer = await self._steps.run(unit, names, journal)
        if isinstance(answer, Refusal):
            retries = NOT_SENT if answer.verdict is NOT_NEEDED else unit.progress.retries
            journal.finish([self._refused(row, answer.verdict, unit.progress, retries)])
            self._count_refusal(answer.verdict)
        else:
            journal.finish([self._succeeded(row, answer.status if answer else None, unit.progress, names)])
            self._breaker.succeeded()

    def unsent(self, rows: list[Row]) -> list[Result]:
        results = []
        for row in rows:
            verdict, progress = row.history.verdict, row.history.progress
            if verdict:
                results.append(
                    self._refused(row, verdict, progress, progress.retries if verdict == INTERRUPTED else NOT_SENT)
                )
        return results

    def empty_columns(self) -> list[str]:
        """The output's columns for which no reply had a value, as when a field's name is misspelt."""
        return sorted(self._never_filled or ())

    def _count_refusal(self, verdict: Verdict) -> None:
        if reason := self._breaker.reason_to_halt(verdict):
            self._stop.halt(reason)

    def _refused(self, row: Row, verdict: Verdict, progress: Progress, retries: int) -> Result:
        result = result_of(row, verdict, retries, replace(row.history, verdict=None, progress=progress))
        if self._output and self._output.keep_input:
            result.output = placeholder(row, self._job)
        return result

    def _succeeded(self, row: Row, status: int | None, progress: Progress, names: Names) -> Result:
        if self._says_little and progress is FRESH and row.history is NO_HISTORY:
            return Result(row.seq, row.number, status, row.content, row.request)
        history = None
        if progress.applied or row.history is not NO_HISTORY:
            history = replace(row.history, progress=Progress(step_count=progress.step_count, applied=progress.applied))
        output = self._output_of(row, names) if self._output else None
        retries = progress.retries
        return Result(
            row.seq, row.number, status, row.content, row.request, row.key, row.stream, retries, output, None, history
        )

    def _output_of(self, row: Row, names: Names) -> bytes:
        assert self._output is not None
        values = dict(row.data) if self._output.keep_input or not self._job.columns else {}
        for name, evaluate in self._job.columns.items():
            try:
                value = evaluate(names)
                values[name] = None if value is OMIT else value
            except RowError as error:
                # The row was applied, and must be recorded so. Going on would lose every later row's value too.
                values[name] = None
                self._stop.halt(f"row {row.number} succeeded, but {self._caller.error_text(str(error))}")
        if self._never_filled is None:
            self._never_filled = self._job.columns.keys() - self._job.row_columns
        if self._never_filled:
            self._never_filled = {name for name in self._never_filled if values[name] is None}
        return to_json(values)
