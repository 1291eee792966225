"""What passes from one run to the next, and from a run's results back into its spool."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.core.errors import JobError
from rowferry.core.reading import PAGE_ROWS, Page
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.retry import IDEMPOTENT
from rowferry.core.rows import FAILED, FRESH, NO_PAST, SUCCEEDED, UNKNOWN, Entry, Past, Result, Row, Verdict, result_of
from rowferry.core.secrets import Secrets
from rowferry.core.tally import cause_of
from rowferry.core.values import from_json, to_json
from rowferry.job.inputs import DEFAULT_STREAM
from rowferry.run import outputs
from rowferry.run.mover import carried_partition
from rowferry.run.repeats import SENT_BEFORE, SUPERSEDED
from rowferry.run.screen import blocks_of
from rowferry.run.session import Session
from rowferry.run.summary import summarize
from rowferry.state.bag import Bag
from rowferry.state.database import Sqlite, Statement, in_bulk
from rowferry.state.directory import RunDirectory
from rowferry.state.lane import append_block
from rowferry.state.ledger import Ledger
from rowferry.state.memory import KnownRun, Memory
from rowferry.state.partitions import StoredPartitions
from rowferry.state.run_store import JournalPlace, RunStore, copy_positions

_HALFWAY = replace(INTERRUPTED, error="The run ended after a step of this row had been applied, and before the last.")
_NAMES_PARTITION = re.compile(r"(?<![\w.'\"])(parent|window|state)\b")


def settle(run: KnownRun, directory: RunDirectory, store: RunStore, memory: Memory, now: float) -> None:
    """Closes the books of a run that will not be continued as it was: what may have been applied becomes unknown."""
    risks = directory.record.risks
    outputs.finish_publishing(store)
    for number in range(store.lane_count):
        lane = store.own(number)
        StoredPartitions(store.db, lane, Secrets()).discard_held()
        for rows in lane.pending(risks) if risks else ():
            touched = [row for row in rows if row.past.progress.doubt_since is not None or row.past.progress.step]
            results = {row.seq: result for row in touched if (result := _unknown(row, risks))}
            results |= {row.seq: _withdrawn(row) for row in rows if row.past.previous and row.seq not in results}
            if results:
                lane.commit(Entry(now, results=list(results.values())))
            if touched and run.keyed and run.idempotent:
                memory.fold(run, store, risks)
                memory.keys.distrust([(row.stream, str(row.key)) for row in touched])
    memory.fold(run, store, risks)
    if directory.record.state == "running":
        directory.record.state = "stopped"
    name_streams = list(store.streams(running=False)) != [DEFAULT_STREAM]
    with closing(Ledger(store, directory.results, name_streams)) as ledger:
        ledger.catch_up()
        ledger.save()
        directory.write_json("summary.json", summarize(directory, store, ledger.tally))
    directory.save_record()
    memory.set_settled(run)


def _withdrawn(row: Row) -> Result:
    """A row that --retry put back and did not get to is kept aside again, for the next --retry."""
    assert row.past.previous is not None
    verdict = Verdict(row.past.previous[0], "interrupted", "--retry was interrupted before it reached this row.")
    return result_of(row, verdict, -1, replace(row.past, verdict=None))


def _unknown(row: Row, risks: list[str]) -> Result | None:
    progress = row.past.progress
    in_doubt = progress.doubt_since is not None and risks[progress.step] != IDEMPOTENT
    if not (in_doubt or progress.applied) or (row.past.verdict and row.past.verdict != INTERRUPTED):
        return None
    return result_of(row, INTERRUPTED if in_doubt else _HALFWAY, progress.retries, replace(row.past, verdict=None))


def carry_over(old: RunDirectory, old_store: RunStore, session: Session) -> None:
    """Takes on the rows that an unfinished run had pulled and not delivered, and the positions that are past them."""
    job, inputs = session.job, session.inputs
    if not old.record.reads or inputs.replaced or bool(old.record.risks) != bool(job.steps):
        return
    if job.steps and not _can_be_screened(old, old_store, session):
        return
    streams = {stream.name: stream for stream in session.streams}
    # Only a stream that was incremental, and still is, goes on. The others are read again from their start.
    afresh = {name for name in streams if not (streams[name].cursor.incremental and old_store.has_positions(name))}
    if len(afresh) < len(streams):
        session.lane.write(copy_positions(old_store.db))
        session.lane.write([old_store.forgetting_seen(afresh)])
    elif not job.steps:
        return
    if job.steps:
        _carry_rows(old_store.pending(old.record.risks), afresh, session)
    else:
        _carry_blocks(old, old_store, afresh, session)


def _carry_rows(pending: Iterator[list[Row]], afresh: set[str], session: Session) -> None:
    """Rows to send are screened again, as the job may have changed."""
    streams = {stream.name: stream for stream in session.streams}
    for rows in pending:
        stream = streams.get(rows[0].stream, session.streams[0])
        partition = carried_partition(stream.name)
        page = Page(rows=[row.data for row in rows], stream=rows[0].stream)
        session.partitions.append(partition, stream.screen.admit(page, partition, None), held=False)
        if stream.name in afresh:
            session.partitions.saw(partition, None, b"".join(xxh3_128_digest(to_json(row)) for row in page.rows))
        session.partitions.commit()


def _carry_blocks(old: RunDirectory, old_store: RunStore, afresh: set[str], session: Session) -> None:
    with closing(outputs.TableLoader(session.job, old.record.run_id)) as loaded:
        for view in old_store.views():
            for block in view.blocks(view.ack_level):
                if block.stream not in afresh and not (session.job.output_database and loaded.holds(block)):
                    session.partitions.append(carried_partition(block.stream), [replace(block, left_out=0)], held=False)
                    session.partitions.commit()


def _can_be_screened(old: RunDirectory, old_store: RunStore, session: Session) -> bool:
    """A spooled row has lost its partition, so a `key` or `where` that names it cannot be worked out again."""
    job = session.job
    if not any(_NAMES_PARTITION.search(f"{plan.leaf.spec.key} {plan.leaf.spec.where}") for plan in job.streams):
        return True
    if job.keyed or not session.inputs.incremental:
        return False  # they are read again, and the job's memory knows which were sent
    if any(old_store.pending(old.record.risks)):
        raise JobError(
            f"The run {old.record.run_id} has pulled rows that it has not delivered, and `input.where` cannot judge "
            "them without their partition. Undo the change to the job, and use `rowferry resume` first."
        )
    return True


def requeue(outcome: str, run: KnownRun, session: Session) -> None:
    """Puts the rows with this outcome back in the spool, all at once or not at all."""
    store, memory = session.store, session.memory
    place: JournalPlace = {}
    results = store.kept_aside(outcome, place)
    sent_since = None if run.keyed or run.idempotent else Bag(memory.sent.digests(run.id, run.sent_before))

    # A row that goes back joins the end of the spool, behind any later row of its key that still waits there.
    waiting = Sqlite(None, "CREATE TABLE rows (stream, key, number, PRIMARY KEY (stream, key, number)) WITHOUT ROWID")
    for rows in store.pending(session.job.risks) if run.keyed and run.idempotent else ():
        waiting.write(in_bulk("INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", [_place_of(row) for row in rows]))

    def is_followed(row: Row) -> bool:
        return bool(
            waiting.read("SELECT 1 FROM rows WHERE stream = ? AND key = ? AND number > ? LIMIT 1", _place_of(row))
        )

    def statements() -> Iterator[Statement]:
        while rows := [_reopened(result) for result in islice(results, PAGE_ROWS)]:
            for index in sent_since.take([row.digest for row in rows]) if sent_since else ():
                rows[index].past = replace(rows[index].past, verdict=SENT_BEFORE.verdict)
            for row in rows if run.keyed else ():
                if not row.past.verdict and (_is_overtaken(row, run, memory) or is_followed(row)):
                    row.past = replace(row.past, verdict=SUPERSEDED.verdict)
            for block in blocks_of(rows):
                yield from append_block(session.partitions.routes.blocks, block)
        yield store.noting(f"retried {outcome}", place)

    with closing(waiting):
        session.lane.write(statements())


def _place_of(row: Row) -> tuple[str, str, int]:
    return row.stream, str(row.key), row.number


def _is_overtaken(row: Row, run: KnownRun, memory: Memory) -> bool:
    """Whether a later row, or a later run, has had the last word on this key."""
    known = memory.keys.find(row.stream, [str(row.key)]).get(str(row.key))
    if known is None:
        return False
    is_same = known.digests.endswith(row.digest)
    if known.outcome == SUCCEEDED or known.ordinal == run.ordinal:
        return known.outcome == SUCCEEDED or not is_same
    if known.outcome == UNKNOWN:  # unless this is the very doubt that the user has asked to override
        return known.ordinal > run.ordinal or not (row.past.previous and row.past.previous[0] == UNKNOWN)
    return known.progress.applied != row.past.progress.applied or (known.ordinal > run.ordinal and not is_same)


def _reopened(result: Result) -> Row:
    assert result.verdict is not None and result.data is not None
    past = result.past or NO_PAST
    progress = replace(past.progress, retries=0, doubt_since=None)
    if not progress.applied:
        # Nothing lasting was done, so it starts again. A batch in doubt stays whole, and so keeps its idempotency key.
        progress = FRESH if result.outcome == FAILED else replace(progress, step=0, bodies="")
    verdict = (
        result.verdict
        if result.verdict.classification in ("invalid_row", "steps_changed") and result.retries < 0
        else None
    )
    previous = (result.outcome, cause_of(result.verdict))
    again = Past(verdict, progress, previous, past.generation + (result.outcome == FAILED), past.exported_number)
    return Row(0, result.number, from_json(result.data), result.key, result.digest, result.stream, again)
