"""The journal's tail: what a stop or a crash has left open is put on record before anything else is decided."""

from collections.abc import Sequence
from contextlib import closing

from msgspec.structs import replace

from rowferry.core.errors import JobError
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.retry import IDEMPOTENT
from rowferry.core.rows import FAILED, SKIPPED, UNKNOWN, Entry, Result, Row, Verdict, result_of
from rowferry.engine.load import entry_for, next_blocks
from rowferry.job.job import Job
from rowferry.run.loaders import TableLoader
from rowferry.run.summary import summarize
from rowferry.run.wording import short
from rowferry.run.workspace import Workspace
from rowferry.state.fold import Folder
from rowferry.state.lane import OwnedLane
from rowferry.state.ledger import Ledger
from rowferry.state.reading import discarding_held
from rowferry.state.runs import Run
from rowferry.state.store import Store, saving

_HALFWAY = Verdict(
    FAILED, "interrupted", "The run ended after a step of this row had been applied, and before the last."
)
_NOT_JUDGED = Verdict(UNKNOWN, "bad_reply", "Its reply is kept, and is judged again when a run next has this row.")
_MUST_GO_AGAIN = Verdict(SKIPPED, "interrupted", "It may or may not have been applied, which does no harm.")


def check_report(space: Workspace) -> None:
    """A report is written only from what has been committed. If it is ahead, the store has lost commits."""
    store, directory = space.store, space.last_reported()
    if directory is None:
        return
    run = store.run_named(directory.path.name)
    if run is None or (not run.finished and Ledger(store, run).is_behind(directory.results)):
        raise JobError(
            f"The state of {space.memory.name} is damaged: {short(directory.path)} reports more than "
            f"{space.memory}.db knows, so rows would be sent or read again. A copy that leaves out the -wal file does "
            f"that. Restore all of {short(space.folder)}. To go on from what is left, delete that run's directory."
        )


def record_unknown(store: Store, risks: Sequence[str], now: float) -> None:
    """A request that may have left, and must not go twice, gets its result: unknown."""
    for view in store.views() if risks else ():
        if rows := [row for row in view.begun(risks) if row.history.verdict == INTERRUPTED]:
            _owned(store, view.number).commit(Entry(now, results=[_result(row, INTERRUPTED) for row in rows]))


def close_books(space: Workspace, run: Run, job: Job | None, now: float) -> None:
    """Brings the store's tables up to date with a run that another is about to follow. It can still be resumed."""
    store = space.store
    if not run.finished:
        store.write(discarding_held(store.db))
        record_unknown(store, run.risks, now)
        if job and job.output_database and not run.risks:
            _ack_loaded_blocks(store, run, job, now)
    folder = Folder(store, run)
    folder.fold_journal()
    if run.finished:
        return
    for view in store.views() if run.risks else ():
        # These stay in the spool and can go on. But should the next run drop them, how they stand must not be lost.
        if rows := view.begun(run.risks):
            folder.fold_results(view.number, [_result(row, _standing(row, run.risks)) for row in rows])
    _report(space, run)


def _standing(row: Row, risks: Sequence[str]) -> Verdict:
    progress = row.history.progress
    if progress.has_kept:
        return _NOT_JUDGED
    if progress.doubt_since is not None and risks[progress.step] != IDEMPOTENT:
        return INTERRUPTED
    return _HALFWAY if progress.applied else _MUST_GO_AGAIN


def _result(row: Row, verdict: Verdict) -> Result:
    return result_of(row, verdict, row.history.progress.retries, replace(row.history, verdict=None))


def _owned(store: Store, lane: int) -> OwnedLane:
    return store.lane if lane == 0 else OwnedLane(store.db, lane)


def _ack_loaded_blocks(store: Store, run: Run, job: Job, now: float) -> None:
    """A table commits a block before the journal hears of it."""
    with closing(TableLoader(job, store, run.id)) as loader:
        for view in store.views():
            if held := [block for block in next_blocks(view) if not block.histories and loader.holds(block)]:
                deleting = (
                    "DELETE FROM spool WHERE lane = ? AND start = ?",
                    [(view.number, block.start) for block in held],
                )
                _owned(store, view.number).commit(entry_for(held, now), deleting)


def _report(space: Workspace, run: Run) -> None:
    store, directory = space.store, space.directory_of(run)
    if run.state == "running":
        run.state = "stopped"
    with closing(Ledger(store, run)) as ledger:
        if directory.path.is_dir():
            ledger.write_to(directory.results)
        ledger.catch_up()
        ledger.save()
        if directory.path.is_dir():
            directory.write(directory.summary, summarize(run, store, ledger.tally, directory))
            space.write_label(run)
    store.write([saving(run)])
