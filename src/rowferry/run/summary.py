"""What a run has come to, as summary.json holds it and the library returns it."""

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.decide import UNCHANGED
from rowferry.core.rows import FAILED, SKIPPED, SUCCEEDED, UNKNOWN
from rowferry.core.tally import REPLACED, Cause, Tally, cause_of
from rowferry.state.reading import Reading, StreamSummary
from rowferry.state.report import RunDirectory
from rowferry.state.runs import Run
from rowferry.state.store import Store


class Summary(Struct, kw_only=True):
    """The accounting of a whole run, resumes included. `total + unprocessed == input_total`."""

    state: str
    total: int
    succeeded: int
    failed: int
    unknown: int
    skipped: int
    dropped: int = 0
    """Rows that came again, or that lay behind the position."""
    replaced: int = 0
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


def summarize(run: Run, store: Store, tally: Tally, directory: RunDirectory) -> Summary:
    reading, counts = Reading(store.db, run), tally.counts
    totals = reading.totals()
    left_out = totals.filtered + totals.unchanged
    total = sum(counts.values()) + left_out + totals.dropped
    return Summary(
        state=run.state,
        total=total,
        succeeded=counts.get(SUCCEEDED, 0),
        failed=counts.get(FAILED, 0),
        unknown=counts.get(UNKNOWN, 0),
        skipped=counts.get(SKIPPED, 0) + left_out,
        dropped=totals.dropped,
        replaced=counts.get(REPLACED, 0),
        unprocessed=totals.records + totals.dropped - total,
        input_total=totals.records + totals.dropped,
        attempts=tally.attempts,
        retried=tally.retried,
        stopped_early=run.state in ("stopped", "forced", "halted"),
        forced=run.state == "forced",
        resumed=run.resumed,
        run_directory=str(directory.path),
        causes=_causes(tally, totals.unchanged),
        streams=stream_summaries(run, reading, tally, running=run.state == "running"),
        halt_reason=run.halt_reason,
    )


def stream_summaries(run: Run, reading: Reading, tally: Tally, running: bool) -> dict[str, StreamSummary]:
    streams = reading.streams(running) if run.reads or run.names_streams else {}
    for name, stream in streams.items():
        counts = tally.by_stream.get(name, {}) if len(streams) > 1 else tally.counts
        for outcome, count in counts.items():
            setattr(stream, outcome, getattr(stream, outcome) + count)
        done = stream.succeeded + stream.failed + stream.unknown + stream.skipped + stream.replaced
        stream.unprocessed = stream.records - done
    return streams


def _causes(tally: Tally, unchanged: int) -> list[Cause]:
    """Unchanged rows are counted as they are read, and most never reach the journal."""
    causes, name = dict(tally.causes), cause_of(UNCHANGED)
    cause = causes.get(name) or Cause(SKIPPED, UNCHANGED.classification, None, UNCHANGED.error)
    causes[name] = replace(cause, count=cause.count + unchanged, rows=[])
    return sorted((cause for cause in causes.values() if cause.count > 0), key=lambda cause: -cause.count)


def trouble_of(summary: Summary) -> str:
    """Why a run that only reads did not give every row."""
    errors = [error for stream in summary.streams.values() for error in stream.errors]
    errors += [cause.error for cause in summary.causes if cause.outcome == FAILED]
    return " ".join(errors) or summary.halt_reason or "it was stopped."
