"""The API sink, one row to a request: it turns what the steps came to into results."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from rowferry.api.columns import Columns, names_of, placeholder
from rowferry.api.steps import NOT_NEEDED, Steps
from rowferry.core.errors import Halt, RowError
from rowferry.core.protocols import Journal, Stop
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.retry import BREAKER_COUNT, IDEMPOTENT, UNJUDGED, Breaker
from rowferry.core.rows import (
    BAD_COLUMN,
    FAILED,
    FRESH,
    NO_HISTORY,
    NOT_SENT,
    UNKNOWN,
    Progress,
    Result,
    Row,
    Unit,
    Verdict,
    result_of,
)
from rowferry.core.values import to_json
from rowferry.core.wire import Reply
from rowferry.http.caller import Caller
from rowferry.http.judge import Refusal
from rowferry.job.job import Job
from rowferry.template.expression import Names


def bad_column(error: str, status: int | None) -> Verdict:
    advice = "The request was applied, and its reply is kept. Correct the column, and `--retry failed` builds it again."
    return Verdict(FAILED, BAD_COLUMN, f"{error[:800]} {advice}", status)


def with_answer(progress: Progress, answer: bytes, risks: Sequence[str]) -> Progress:
    """For a row whose steps have all succeeded."""
    applied = progress.applied if len(risks) > 1 or risks[0] == IDEMPOTENT else (0,)
    return Progress(step_count=len(risks), applied=applied, answer=answer)


class RowSender:
    batch_size = 1

    def __init__(self, job: Job, caller: Caller, breaker: Breaker, stop: Stop, proven: Collection[str]) -> None:
        """`proven` holds the ids of the output columns that have had a value in this job."""
        self.risks: Sequence[str] = job.risks
        self.keeps_order = job.keyed and job.idempotent
        self.pause_left = caller.limiter.wait_left
        self._job, self._caller, self._breaker, self._stop = job, caller, breaker, stop
        self._steps = Steps(job, caller)
        for _, endpoint in self._steps.steps if not job.idempotent else ():
            endpoint.has_succeeded = lambda: breaker.has_succeeded
        self._output = job.spec.output
        self._columns = Columns(job, proven)
        self._replies_without_values = 0
        self._says_little = not job.keyed and job.spec.output is None and not job.has_streams

    async def deliver(self, unit: Unit, journal: Journal) -> None:
        if unit.progress.answer and self._finish_from_answer(unit, journal):
            return
        row = unit.rows[0]
        names = {"row": row.data, "row_number": row.number, "key": row.key, "stream": row.stream}
        was_kept = unit.progress.reply
        answer = await self._steps.run(unit, names, journal)
        if not isinstance(answer, Refusal):
            result = self._succeeded(row, answer, unit.progress, names)
            journal.finish([result])
            self._count(result)
        elif answer.reply and was_kept and row.history.retried and answer.action != UNJUDGED:
            # It still makes no sense to the job, and the user has asked for the row to go again.
            unit.progress = replace(unit.progress, doubt_since=None)
            await self.deliver(unit, journal)
        else:
            if answer.reply:
                self._keep(unit, answer.reply, answer.verdict.error, halts=answer.action == UNJUDGED)
            retries = NOT_SENT if answer.verdict is NOT_NEEDED else unit.progress.retries
            journal.finish([self._refused(row, answer.verdict, unit.progress, retries)])
            self._count_refusal(answer.verdict)

    def unsent(self, rows: list[Row]) -> list[Result]:
        results = []
        for row in rows:
            verdict, progress = row.history.verdict, row.history.progress
            if verdict:
                results.append(
                    self._refused(row, verdict, progress, progress.retries if verdict == INTERRUPTED else NOT_SENT)
                )
        return results

    def _keep(self, unit: Unit, reply: Reply, why: str, halts: bool) -> None:
        """For a reply that the job cannot judge. Where it has judged others, this is one odd reply, and no halt."""
        unit.progress = replace(unit.progress, reply=self._caller.keep(reply), step_count=len(self.risks))
        if halts or not self._breaker.has_succeeded:
            row = unit.rows[0].number
            raise Halt(
                f"row {row}: {why}\nThe reply is kept. Correct the job and resume: it is judged with no request."
            )

    def _finish_from_answer(self, unit: Unit, journal: Journal) -> bool:
        """False if the rows are to be sent anew: the answer is still of no use, and the user has asked for another."""
        names = self._columns.restore(unit.progress.answer)
        results = [self._succeeded(row, None, unit.progress, names | names_of(row)) for row in unit.rows]
        if self._job.idempotent and all(result.verdict for result in results) and unit.rows[0].history.retried:
            unit.progress = FRESH
            journal.note(unit)
            return False
        journal.finish(results)
        return True

    def _count(self, result: Result) -> None:
        """Counts a request that succeeded, by one of its rows' results."""
        if result.verdict:
            self._count_refusal(result.verdict)
            return
        self._breaker.succeeded()
        if result.answer and self._columns.has_proved_none:
            self._replies_without_values += 1
            if self._replies_without_values >= BREAKER_COUNT:
                self._stop.halt(self._columns.complaint(result.answer))

    def _count_refusal(self, verdict: Verdict) -> None:
        if reason := self._breaker.reason_to_halt(verdict):
            self._stop.halt(reason)
        elif verdict.outcome == UNKNOWN:  # an outage that is short then costs few rows
            self._caller.limiter.slow_down(self._caller.policy.initial_backoff_seconds)

    def _refused(self, row: Row, verdict: Verdict, progress: Progress, retries: int) -> Result:
        result = result_of(row, verdict, retries, replace(row.history, verdict=None, progress=progress))
        if self._output and self._output.keep_input:
            result.output = placeholder(row, self._job)
        return result

    def _succeeded(self, row: Row, reply: Reply | None, progress: Progress, names: Names) -> Result:
        """The result of a row whose steps have all succeeded. It fails if its output cannot be built."""
        status = reply.status if reply else names.get("status") or None
        if self._says_little and progress is FRESH and row.history is NO_HISTORY:
            return Result(row.seq, row.number, status, row.content, row.request)
        history = None
        if progress.applied or row.history is not NO_HISTORY:
            history = replace(row.history, progress=Progress(step_count=progress.step_count, applied=progress.applied))
        retries = progress.retries
        result = Result(
            row.seq, row.number, status, row.content, row.request, row.key, row.stream, retries, None, None, history
        )
        return self._with_output(result, row, reply, progress, names) if self._output else result

    def _with_output(self, result: Result, row: Row, reply: Reply | None, progress: Progress, names: Names) -> Result:
        columns = self._columns
        try:
            result.output = columns.line(names)
        except RowError as error:
            kept = with_answer(progress, columns.keep(names, reply, self._steps.secret_names), self.risks)
            return self._refused(
                row, bad_column(self._caller.error_text(str(error)), result.status), kept, progress.retries
            )
        if columns.unproven:
            result.proves = columns.prove(names)
        if columns.unproven:
            result.answer, result.data = columns.keep(names, reply, self._steps.secret_names), to_json(row.data)
        return result
