"""What a run has come to, as summary.json holds it and the library returns it."""

from msgspec import Struct

from rowferry.core.rows import FAILED, SKIPPED, SUCCEEDED, UNKNOWN
from rowferry.core.tally import Cause, Tally
from rowferry.state.directory import RunDirectory
from rowferry.state.run_store import RunStore, StreamSummary


class Summary(Struct, kw_only=True, omit_defaults=True):
    """The accounting of a whole run, resumes included. `total + unprocessed == input_total`."""

    state: str
    total: int
    succeeded: int
    failed: int
    unknown: int
    skipped: int
    unprocessed: int
    input_total: int
    attempts: int
    retried: int
    stopped_early: bool
    forced: bool
    resumed: bool
    run_directory: str
    causes: list[Cause]
    """The rows that did not succeed, grouped, the largest group first."""
    streams: dict[str, StreamSummary] = {}
    halt_reason: str | None = None

    @property
    def ok(self) -> bool:
        """Whether every row succeeded or was skipped."""
        return self.state == "completed"


class Snapshot(Struct, kw_only=True):
    """A run as it goes."""

    summary: Summary
    seconds: float
    reading: bool
    """The input is still being read, so `input_total` will grow."""
    rows_per_second: float
    limiting: str | None


def summarize(directory: RunDirectory, store: RunStore, tally: Tally) -> Summary:
    record, counts = directory.record, tally.counts
    input_total, left_out = store.totals()
    total = sum(counts.values()) + left_out
    return Summary(
        state=record.state,
        total=total,
        succeeded=counts.get(SUCCEEDED, 0),
        failed=counts.get(FAILED, 0),
        unknown=counts.get(UNKNOWN, 0),
        skipped=counts.get(SKIPPED, 0) + left_out,
        unprocessed=input_total - total,
        input_total=input_total,
        attempts=tally.attempts,
        retried=tally.retried,
        stopped_early=record.state in ("stopped", "forced", "halted"),
        forced=record.state == "forced",
        resumed=record.resumed,
        run_directory=str(directory.path),
        causes=sorted((cause for cause in tally.causes.values() if cause.count > 0), key=lambda cause: -cause.count),
        streams=store.streams(running=record.state == "running") if record.reads else {},
        halt_reason=record.halt_reason,
    )


def trouble_of(summary: Summary) -> str:
    """Why a run that only reads did not give every row."""
    errors = [error for stream in summary.streams.values() for error in stream.errors]
    errors += [cause.error for cause in summary.causes if cause.outcome == FAILED]
    return " ".join(errors) or summary.halt_reason or "it was stopped."
