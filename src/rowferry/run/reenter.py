"""Rows that enter a run from the store itself: those that the last run left in the spool, and those of `--retry`.

Both go through the job's screen, and so through `decide`, like the rows of an input.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing

from msgspec.structs import replace

from rowferry.core.decide import SUPERSEDED
from rowferry.core.digests import page_digests
from rowferry.core.known import Known
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.core.recovery import Recovery
from rowferry.core.rows import Block, History, Row, alike_rows
from rowferry.core.tally import cause_of
from rowferry.core.values import from_json
from rowferry.run.inputs import Inputs
from rowferry.run.screens import Screens
from rowferry.run.send_screen import KeylessScreen
from rowferry.state.aside import Aside, AsideRow
from rowferry.state.database import Sqlite, Statement, in_bulk
from rowferry.state.fold import identity_of
from rowferry.state.lane import LaneView, append_block, rows_as_read
from rowferry.state.partitions import Routes, carrying
from rowferry.state.reading import counting
from rowferry.state.rows import Rows
from rowferry.state.runs import Run
from rowferry.state.store import Store


class Reentry:
    def __init__(self, inputs: Inputs, store: Store, run: Run, screens: Screens, routes: Routes) -> None:
        self._inputs, self._job, self._store, self._run = inputs, inputs.job, store, run
        self._screens, self._routes = screens, routes
        self._ids: dict[int, str] = {}

    # The spool of the last run

    def carrying_over(
        self, previous: Run, has_same_source: Callable[[str], bool], restarted: Collection[str]
    ) -> Iterator[Statement]:
        """Rows that were pulled may exist nowhere else. Rows of a file are simply read again."""
        job = self._job
        if not previous.reads or previous.partial or self._inputs.replaced or bool(previous.risks) != bool(job.steps):
            return

        def is_kept(stream: str) -> bool:
            name = job.plan_of(stream).name
            if name != stream and not self._inputs.has_connector:
                return False
            if self._inputs.has_connector and self._store.facet(f"connector {stream}", bool) is False:
                return False  # the connector gives it whole again
            if name in self._inputs.positioned:
                return name in previous.incremental and name not in restarted
            # A file or table gets a plain stream whole. A request gets what was pulled, if the job still reads that.
            return bool(job.steps) and has_same_source(name) and not self._run.answers.again

        for view in self._store.views():
            recovery = Recovery(view.open_entries())
            for block in self._left_in(view):
                if not is_kept(block.stream):
                    continue
                if job.steps:
                    rows = recovery.unfinished(block.rows(), previous.risks)
                    yield from self._entering(
                        [_carried(row, view.number, previous) for row in rows], keep_numbers=False
                    )
                else:
                    yield from self._reshaping(block)

    def _left_in(self, view: LaneView) -> Iterator[Block]:
        for block in view.blocks(view.ack_level):
            if block.start >= self._run.first_seqs.get(view.number, 0):
                return
            yield block

    def _reshaping(self, block: Block) -> Iterator[Statement]:
        if block.as_read is None and not block.histories:  # only its shaped rows were kept
            yield from self._appending(
                [replace(block, numbers=None, filtered=0, unchanged=0, replaced=0)], new_rows=block.size
            )
            return
        block.lines = rows_as_read(block)
        was_compared = bool(block.receipt and block.receipt.digests)  # not if the job had a key then
        yield from self._entering(block.rows(), keep_numbers=False, was_compared=was_compared)

    # --retry

    def retrying(self, outcomes: Collection[str]) -> Iterator[Statement]:
        with closing(self._spooled_slots()) as spooled:
            for stored in self._pages_of(Aside(self._store.db).in_order(outcomes)):
                known = Rows(self._store.db).find([each.identity for each in stored])
                rows = []
                for each in stored:
                    sql = "SELECT occurrence FROM spooled WHERE identity = ?"
                    waiting = [occurrence for (occurrence,) in spooled.read(sql, (each.identity,))]
                    if each.slot[1] not in waiting:  # else it is on its way already
                        rows.append(self._retried(each, known.get(each.identity), max(waiting, default=-1)))
                for alike in alike_rows(rows):
                    yield from self._entering(alike, keep_numbers=True)

    def _pages_of(self, stored: Iterator[AsideRow]) -> Iterator[list[AsideRow]]:
        streams = [plan.name for plan in self._job.streams]
        page, size = [], 0
        for each in stored:
            # The request of a job with one stream is meant for all its rows, whatever that stream was called then.
            if len(streams) == 1 and not self._inputs.has_connector:
                each.result.stream = streams[0]
            if each.result.stream in streams or self._inputs.has_connector:
                page.append(each)
                size += len(each.result.data or b"")
            if len(page) >= PAGE_ROWS or size >= PAGE_BYTES:
                yield page
                page, size = [], 0
        if page:
            yield page

    def _spooled_slots(self) -> Sqlite:
        spooled = Sqlite.scratch(
            "CREATE TABLE spooled (identity, occurrence, PRIMARY KEY (identity, occurrence)) WITHOUT ROWID"
        )
        for lane, rows in self._store.pending(self._job.risks):
            slots = [(identity_of(row, lane, self._run), row.history.occurrence) for row in rows]
            slots += [(row.history.identity, row.history.occurrence) for row in rows if row.history.identity]
            spooled.write(in_bulk("INSERT OR IGNORE INTO spooled VALUES (?, ?)", slots))
        return spooled

    def _retried(self, stored: AsideRow, known: Known | None, last_spooled: int) -> Row:
        result, earlier = stored.result, stored.history
        assert result.verdict is not None and result.data is not None
        occurrence = earlier.occurrence
        is_followed = last_spooled > occurrence or bool(
            known and (known.run, known.occurrence) > (stored.run, occurrence)
        )
        history = History(
            SUPERSEDED if is_followed and result.was_sent else result.verdict,
            identity=stored.identity,
            malformed=earlier.malformed,
            occurrence=occurrence,
            previous=(result.outcome, cause_of(result.verdict)) if stored.run == self._run.number else None,
            mends=True,
            retried=True,
            from_run=earlier.from_run or self._id_of_earlier(stored.run),
            exported_number=earlier.exported_number,
        )
        return Row(
            0, result.number, from_json(result.data), result.key, b"", b"", result.stream, result.context, history
        )

    def _id_of_earlier(self, number: int) -> str | None:
        if number == self._run.number:
            return None
        if number not in self._ids:
            run = self._store.run_numbered(number)
            self._ids[number] = run.id if run else f"#{number}"  # `keep_runs` has removed it
        return self._ids[number]

    # Both

    def _entering(self, rows: list[Row], keep_numbers: bool, was_compared: bool = True) -> Iterator[Statement]:
        if not rows:
            return
        stream = rows[0].stream
        screen = self._screens.of(stream)
        if self._may_be_read_again(rows[0]):
            page = Page(rows=[row.data for row in rows])
            columns = screen.columns(page) if isinstance(screen, KeylessScreen) else None
            yield carrying(self._run, stream, columns, page_digests(page, None, columns))
        blocks = screen.readmit(rows, keep_numbers, was_compared)
        yield from self._screens.recall.noting_repeats()
        counted_before = sum(row.history.previous is not None for row in rows)
        yield from self._appending(blocks, sum(block.size for block in blocks) - counted_before)

    def _may_be_read_again(self, row: Row) -> bool:
        """By this run, which must then not take it for a second row. Behind a position, `seen` does that."""
        if not (self._job.steps and self._run.reads) or self._inputs.has_connector:
            return False
        if row.stream not in self._inputs.positioned:
            return True
        return row.history.retried and self._screens.recall.restart_of(row.stream) is not None

    def _appending(self, blocks: list[Block], new_rows: int) -> Iterator[Statement]:
        if not blocks:
            return
        stream = blocks[0].stream
        left_out = sum(block.filtered for block in blocks), sum(block.unchanged for block in blocks)
        yield counting(self._run.number, stream, self._job.plan_of(stream).name, new_rows, *left_out)
        for block in blocks:
            yield from append_block(self._routes.blocks, block)


def _carried(row: Row, lane: int, previous: Run) -> Row:
    """It keeps its identity. All else is decided anew, by what the store knows of that."""
    earlier = row.history
    verdict = earlier.verdict if earlier.malformed else None
    identity = earlier.identity or identity_of(row, lane, previous)
    row.history = History(verdict, identity=identity, malformed=earlier.malformed, mends=True)
    return row
