"""The end of a command's turn: the store's tables and the output are brought up to date, and the run is reported."""

from collections.abc import Iterator
from contextlib import suppress

from rowferry.core.errors import Halt
from rowferry.core.known import ALREADY_SENT
from rowferry.run.faults import reason_to_halt
from rowferry.run.inputs import Inputs
from rowferry.run.loaders import is_published_whole
from rowferry.run.monitor import Monitor
from rowferry.run.options import Options
from rowferry.run.publish import Publisher
from rowferry.run.refill import Refill
from rowferry.run.summary import Summary
from rowferry.run.takeover import remove_report
from rowferry.run.workspace import Workspace
from rowferry.state.aside import Aside, clearing_corrected
from rowferry.state.database import Statement
from rowferry.state.fold import Folder
from rowferry.state.ledger import Ledger, opening_ledger
from rowferry.state.outputs import dropping_unmet
from rowferry.state.reading import Reading, forgetting_reading_before
from rowferry.state.rows import Rows, forgetting_lookups
from rowferry.state.runs import Run, State
from rowferry.state.store import clearing_journal, saving, setting


class Ending:
    def __init__(
        self, inputs: Inputs, options: Options, space: Workspace, run: Run, monitor: Monitor, ledger: Ledger
    ) -> None:
        self._inputs, self._job, self._options, self._stop = inputs, inputs.job, options, options.stop
        self._space, self._store, self._run = space, space.store, run
        self._monitor, self._ledger = monitor, ledger
        self._reading = Reading(space.store.db, run)
        self._publisher = Publisher(inputs, space, run, options.on_message)
        self._is_folded = False

    def end(self) -> Summary:
        run, directory = self._run, self._space.directory_of(self._run)
        try:
            run.finished = self._catch_up(self._monitor.summary()) and not self._stop.halt_reason
        except (Halt, OSError) as error:
            self._stop.halt(reason_to_halt(error))
        run.state = self._state(self._monitor.summary())
        if run.state == "halted":
            run.halt_reason = self._job.secrets.mask(self._stop.halt_reason or "some of the input could not be read.")
        summary = self._monitor.summary()
        with suppress(Halt, OSError):  # the journal has it all, and the next command writes these again
            self._monitor.save(summary)
        with suppress(Halt):
            self._store.write(self._closing())
        with suppress(OSError):
            directory.write(directory.summary, summary)
            self._space.write_label(run)
        if run.finished:
            with suppress(Halt):
                self._tidy()
        return summary

    def _catch_up(self, summary: Summary) -> bool:
        """Whether the run has nothing left to do."""
        finished = self._has_nothing_left(summary)
        if not self._run.cleared or (self._stop.forced and not finished):
            return False
        if self._must_fold(summary):
            Folder(self._store, self._run).fold_journal()
            self._is_folded = True
        has_results = bool(self._job.steps and self._job.spec.output)
        complaint = self._refill(finished) if has_results else None
        if has_results and self._run.keeps_input:
            self._publisher.note_unsent()
        if self._is_folded and self._has_met_every_row():
            self._store.write(self._forgetting_unmet(summary, finished))
        if finished and not self._job.steps and (self._run.answers.reread or self._run.answers.again):
            self._store.write([clearing_corrected(self._run.number)])
        # A target that cannot update a row must not get one whose column is still to be filled in.
        if has_results and (self._run.updates_output or not complaint):
            self._publisher.publish_results(finished)
        return finished

    def _refill(self, finished: bool) -> str | None:
        complaint = Refill(self._job, self._store, self._run).refill(self._options.services.clock.wall())
        if complaint and finished:
            self._stop.halt(complaint)
        elif complaint and not self._stop.halt_reason:  # a later reply may yet have it
            self._options.on_message(f"So far, {complaint}")
        return complaint

    def _has_nothing_left(self, summary: Summary) -> bool:
        if not self._run.cleared or not self._reading.is_done() or summary.unprocessed:
            return False
        if self._job.steps:  # a row that --retry has put back still counts under its earlier outcome
            return not any(self._store.pending(self._job.risks))
        return self._options.loader is not None or not is_published_whole(self._job) or self._publisher.is_published()

    def _must_fold(self, summary: Summary) -> bool:
        """A first run with no key and no output is often the only one, so it is folded only if another asks."""
        job, db = self._job, self._store.db
        if not job.steps or job.keyed or job.spec.output:
            return True
        return not (Rows(db).is_empty() and Aside(db).is_empty())

    def _has_met_every_row(self) -> bool:
        return not self._run.partial and not self._run.incremental and self._reading.is_done()

    def _forgetting_unmet(self, summary: Summary, finished: bool) -> Iterator[Statement]:
        job, number = self._job, self._run.number
        only_looks_up = finished and bool(job.steps) and job.idempotent and not job.keyed
        if only_looks_up:
            yield forgetting_lookups(number)
        if job.steps and job.spec.output:
            yield from dropping_unmet(number, looked_up_too=only_looks_up)
        # An input that shares no row with the earlier ones is another input, and no correction of theirs.
        shares_rows = any(cause.classification == ALREADY_SENT for cause in summary.causes)
        if finished and (job.idempotent or shares_rows):
            yield clearing_corrected(number)

    def _closing(self) -> Iterator[Statement]:
        run = self._run
        if run.finished:
            yield "DELETE FROM spool", ()
            yield from forgetting_reading_before(run.number)
            yield "DELETE FROM partitions WHERE run = ?", (run.number,)
            yield from (setting(f"restart {stream}", None) for stream in run.incremental)
            if self._is_folded and self._ledger.is_written:
                yield opening_ledger(run, self._ledger.balance)
                yield from clearing_journal(self._store.journal_end())
        yield saving(run)

    def _tidy(self) -> None:
        kept = self._job.spec.state.keep_runs
        for old in self._store.runs_before_last(kept) if kept else ():
            if self._space.directory_of(old).path.parent == self._space.runs_folder().resolve():
                remove_report(self._space, old)
            self._store.write([("DELETE FROM runs WHERE number = ?", (old.number,))])
        self._store.db.shrink()

    def _state(self, summary: Summary) -> State:
        if self._stop.forced:
            return "forced"
        if self._run.finished:
            return "completed_with_failures" if summary.failed or summary.unknown else "completed"
        has_failed = self._reading.has_failed() and not self._stop.requested
        return "halted" if self._stop.halt_reason or has_failed else "stopped"
