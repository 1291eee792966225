"""How a run stands, live or finished. Nothing here changes the store."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from rowferry.core.errors import JobError
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.rows import Entry, Row, result_of
from rowferry.run.locate import Located
from rowferry.run.summary import Summary, stream_summaries, summarize
from rowferry.run.workspace import Workspace
from rowferry.state.ledger import Ledger
from rowferry.state.reading import Reading
from rowferry.state.report import RunDirectory
from rowferry.state.runs import Run
from rowferry.state.store import Store

CRASHED = "interrupted"
"""The state that `status` gives a run whose process died."""
TAKEOVER_SECONDS = 30


def has_live_workers(store: Store, run: Run) -> bool:
    if run.state != "running" or not run.lanes:
        return False
    reports = store.facets("report ", dict[str, Any]).values()
    return any(not report["done"] and report["at"] >= time.time() - TAKEOVER_SECONDS for report in reports)


def still_running(run: Run) -> JobError:
    return JobError(
        f"Workers are still at the run {run.id}. Wait for it, or attach with `rowferry resume` and press Ctrl+C."
    )


def is_live(space: Workspace, run: Run) -> bool:
    return run.state == "running" and (space.is_running() or has_live_workers(space.store, run))


def latest_run_of(located: Located) -> Run | None:
    """None if an earlier run was named, of which there is only its report."""
    run = located.space.store.latest_run() if located.space else None
    if located.reference:
        return run if run and run.id == located.reference.run_id else None
    if run is None:
        raise JobError("This job has had no run. Start one with `rowferry run JOB`.")
    return run


def status(located: Located) -> Summary:
    space, run = located.space, latest_run_of(located)
    if space is None or run is None:
        assert located.reference is not None
        return _as_reported(located.reference.directory)
    ledger = Ledger(space.store, run)
    ledger.catch_up()
    live = is_live(space, run)
    if not live:
        # The next command will record these as unknown. They are already.
        results = [result_of(row, INTERRUPTED, 0, row.history) for _, row in in_doubt(space.store, run)]
        ledger.tally.add(Entry(0, results=results))
    directory = located.reference.directory if located.reference else space.directory_of(run)
    summary = summarize(run, space.store, ledger.tally, directory)
    if run.state == "running" and not live:
        was_forced = directory.label.is_file() and directory.read_label().get("state") == "forced"
        summary.state, summary.forced, summary.stopped_early = "forced" if was_forced else CRASHED, was_forced, True
        summary.streams = stream_summaries(run, Reading(space.store.db, run), ledger.tally, running=False)
    return summary


def in_doubt(store: Store, run: Run) -> Iterator[tuple[int, Row]]:
    """The rows that have no result and may have been applied, each with its lane."""
    for view in store.views() if run.risks and run.accepted else ():
        for row in view.begun(run.risks):
            # A failed row that --retry has begun to send can no longer be said to have failed.
            if row.history.verdict == INTERRUPTED or row.history.retried:
                yield view.number, row


def _as_reported(directory: RunDirectory) -> Summary:
    try:
        summary = msgspec.json.decode(directory.summary.read_bytes(), type=Summary)
    except (OSError, msgspec.DecodeError):
        raise JobError(
            f"{directory.path} has no summary, and its job has moved on. Name the job file instead."
        ) from None
    summary.run_directory = str(directory.path)
    return summary
