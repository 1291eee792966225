"""A new run takes the place of the last, in one commit. Until then it can be undone."""

import shutil
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from rowferry.run import targets
from rowferry.run.edits import Edits
from rowferry.run.inputs import Inputs
from rowferry.run.memories import owner_now
from rowferry.run.reenter import Reentry
from rowferry.run.workspace import Workspace
from rowferry.state.database import Statement
from rowferry.state.facets import Restart
from rowferry.state.lane import OwnedLane
from rowferry.state.ledger import Ledger, opening_ledger
from rowferry.state.reading import Reading, discarding_held, forgetting_positions, forgetting_reading_before
from rowferry.state.runs import Run
from rowferry.state.store import Store, clearing_journal, saving, setting


def take_over(
    inputs: Inputs, space: Workspace, run: Run, edits: Edits, reentry: Callable[[], Reentry], now: float
) -> None:
    store, job = space.store, inputs.job
    previous = store.latest_accepted_run()
    for lane in store.lane_numbers()[1:] if previous and previous.lanes else ():
        OwnedLane(store.db, lane)  # a worker of the last run that wakes can write nothing
    changes = [setting("owner", owner_now(job, space, now)), *forgetting_reading_before(run.number)]
    if run.only_retries:
        changes += edits.keys.accepting(again=False, rereads=False)
    else:
        changes += edits.accepting(run.number)
    for plan in job.streams if targets.is_stored(job) and not inputs.has_connector else ():
        changes += edits.outputs.forgetting_loads(plan.name, run.number)
    if previous:
        changes.append(opening_ledger(previous, Ledger(store, previous).balance))
    restarted = edits.restarted()

    def statements() -> Iterator[Statement]:
        yield from changes
        if previous and not previous.finished:
            yield from reentry().carrying_over(previous, edits.has_same_source, restarted)
        firsts = [(seq, lane) for lane, seq in run.first_seqs.items()]
        yield "DELETE FROM spool WHERE start < ? AND lane = ?", firsts
        yield "UPDATE lanes SET ack_level = ? WHERE lane = ?", firsts
        yield from clearing_journal(store.journal_end())
        yield saving(accepted)

    accepted = replace(run, accepted=True)
    store.write(statements())
    run.accepted = True
    store.lane.ack_level = run.first_seqs[0]
    if run.until is None:  # so that a refusal can tell the rows that it reads from those that it has carried over
        run.first_seqs = {lane: seq for lane, seq in store.next_seqs().items() if lane >= 0}
        store.write([saving(run)])


def undo(space: Workspace, run: Run) -> None:
    """For a run that has delivered nothing. The one before it is the latest again."""
    store = space.store
    remove_report(space, run)  # first: a report of a run that the store lacks would look like damage
    store.write(
        [
            *discarding_held(store.db),
            ("DELETE FROM spool WHERE start >= ? AND lane = ?", [(seq, lane) for lane, seq in run.first_seqs.items()]),
            ("UPDATE counters SET next = ? WHERE lane = -1", (run.numbered_before,)),
            *((f"DELETE FROM {table} WHERE run = ?", (run.number,)) for table in ("partitions", "streams")),
            ("DELETE FROM runs WHERE number = ?", (run.number,)),
        ]
    )


def remove_report(space: Workspace, run: Run) -> None:
    directory = space.directory_of(run)
    if directory.path.name == run.id:
        shutil.rmtree(directory.path, ignore_errors=True)


def unread(store: Store, run: Run) -> None:
    """For a refused run that has taken over. What it read from the start is dropped, so the question comes again."""
    restarted = [name for name, restart in store.facets("restart ", Restart).items() if restart.since_run == run.number]
    is_kept = set(run.incremental) - set(restarted)
    dropped = [stream for stream in Reading(store.db, run).streams() if stream not in is_kept]
    if is_kept and not is_kept.intersection(Reading(store.db, run).streams()):
        dropped = []  # a connector's one position stands for all its streams
    blocks = [(seq, lane, stream) for lane, seq in run.first_seqs.items() for stream in dropped]
    deleting = "DELETE FROM spool WHERE start >= ? AND lane = ? AND stream = ?", blocks
    run.job_fingerprint = ""  # it may hold rows for the next run, and is itself never continued
    store.write([saving(run), *discarding_held(store.db), deleting, *forgetting_positions(restarted)])
