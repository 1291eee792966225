"""A command's turn at a run: reading, delivering, keeping its report up to date, and the ending."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from rowferry.core.errors import Halt, InputError
from rowferry.core.protocols import Stream
from rowferry.core.rows import SUCCEEDED
from rowferry.engine.intake import Intake
from rowferry.job.inputs import StreamPlan
from rowferry.run import targets
from rowferry.run.claims import Claims
from rowferry.run.edits import Edits
from rowferry.run.ending import Ending
from rowferry.run.inputs import Inputs
from rowferry.run.loaders import is_published_whole
from rowferry.run.monitor import Monitor
from rowferry.run.options import Options
from rowferry.run.output_state import second_load
from rowferry.run.pipeline import Pipeline
from rowferry.run.primary_key import keeping_primary_key
from rowferry.run.proof import stored_complaint, unproven_columns
from rowferry.run.publish import Publisher
from rowferry.run.reenter import Reentry
from rowferry.run.streams import sieve_for
from rowferry.run.summary import Summary
from rowferry.run.takeover import take_over
from rowferry.run.workspace import Workspace
from rowferry.state.database import Sqlite
from rowferry.state.ledger import Ledger
from rowferry.state.partitions import Routes
from rowferry.state.runs import Run
from rowferry.state.store import saving, setting

TOKEN_SECONDS = 30
"""How long the ending waits for a token that is on its way, which may have rotated."""


class Session(Pipeline):
    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        run: Run,
        space: Workspace,
        edits: Edits,
        stack: ExitStack,
        routes: Routes | None = None,
    ) -> None:
        super().__init__(inputs, options, run, space.store, space.vault, stack, routes)
        self.space, self.edits = space, edits
        self.directory = space.place_directory(run, options.output_dir)
        self._claims = Claims(self.job, space, run.answers)
        self._target_checks = targets.TargetChecks(inputs)
        if options.loader is None and targets.is_stored(self.job):
            self.outputs = edits.outputs

    async def execute(self, read: bool, renew: bool = False) -> Summary:
        """`read` is whether there is input left to read; `renew` whether to look for what is new as well."""
        ledger = self._open_report()
        monitor = Monitor(self.run, self.directory, self.store, ledger, self.clock, self.meter)
        monitor.limiting = self.limiting
        self.options.on_start(self)
        following = asyncio.create_task(monitor.follow(self.stop, self.options.on_progress))
        try:
            await self._move_rows(read, renew, bool(ledger.tally.counts.get(SUCCEEDED)))
        finally:
            following.cancel()
            if self.caller:
                await self.caller.close(0 if self.stop.forced else TOKEN_SECONDS)
        self.directory.release_space()
        return Ending(self.inputs, self.options, self.space, self.run, monitor, ledger).end()

    def _open_report(self) -> Ledger:
        run, directory = self.run, self.directory
        run.state, run.halt_reason, run.finished = "running", None, False
        self.store.write([saving(run)])
        self.space.write_label(run)
        self.space.point_to(run)
        directory.reserve_space()
        self.stack.callback(directory.release_space)
        if isinstance(self.store.db, Sqlite):
            self.store.db.make_room = directory.release_space
        ledger = self.stack.enter_context(closing(Ledger(self.store, run)))
        ledger.write_to(directory.results)
        return ledger

    async def _move_rows(self, read: bool, renew: bool, has_succeeded: bool) -> None:
        # A file can be checked while the last run still stands, so that a refused one changes nothing.
        reads_before_taking_over = self.inputs.whole and read and not self.edits.touches_positions()
        if not reads_before_taking_over:
            self._begin()
        if read and self._must_read_first():
            await self._read_first(renew)
            read = False
        if self.stop.requested or not (self.run.accepted or self.reading.is_done()):
            return
        self._clear_for_delivery(self._begin if reads_before_taking_over else None)
        await self._read_and_deliver(read, renew, has_succeeded)

    def _begin(self) -> None:
        """Takes over from the last run, and puts back the rows that `--retry` names."""
        for plan in self.job.streams if self.outputs and not self.inputs.has_connector else ():
            self._claims.take(plan.name)
        if not self.run.accepted:
            take_over(self.inputs, self.space, self.run, self.edits, self._reentry, self.clock.wall())
        if self.options.retry:
            self.store.write(self._reentry().retrying(self.options.retry))
        self.partitions.commit()

    def _reentry(self) -> Reentry:
        return Reentry(self.inputs, self.store, self.run, self.new_screens(), self.partitions.routes)

    def _must_read_first(self) -> bool:
        return self.inputs.whole or self.inputs.shares_origin_with_target() or self._may_ask()

    def _may_ask(self) -> bool:
        """Whether the rows that are still to be read could raise a question."""
        if self.run.cleared or self.job.idempotent:
            return False
        return self.screens.recall.may_find_repeats() or self.edits.question_for_skipping(sent_in_run=0) is not None

    async def _read_first(self, renew: bool) -> None:
        await self.read_to_end(partial(self._read, renew))
        self.rewind_failed()

    def _clear_for_delivery(self, begin: Callable[[], None] | None) -> None:
        if not self.run.cleared:
            self._ask_about_repeats()
        if begin:
            begin()
        if not self.run.cleared:
            self.run.cleared = True
            accepts_request = self.job.steps and not self.run.only_retries
            accepting = list(self.edits.accepting_request(self.run.number)) if accepts_request else []
            self.store.write([saving(self.run), *accepting])

    def _ask_about_repeats(self) -> None:
        repeats, command = self.repeats, self.space.command
        if repeats.applied_in is not None and (question := self.edits.question_for_skipping(repeats.applied_in)):
            raise question
        if not repeats.keyless:
            return
        if not self.job.steps:
            seen = (
                f"An earlier run has added {repeats.keyless:,} of these rows to the output "
                f"(the first: {repeats.first_place})"
            )
            raise second_load(seen, command, can_skip=True, is_table=bool(self.job.output_database))
        raise InputError(
            f"{repeats.in_words()} Nothing was sent now.\n"
            "Use --skip-sent to send only the others, or --again to send them all once more."
        )

    async def _read_and_deliver(self, read: bool, renew: bool, has_succeeded: bool) -> None:
        await self.side_by_side(partial(self._read, renew) if read else None, self._deliver(has_succeeded))

    async def _read(self, renew: bool) -> None:
        intake, run, reading = self.intake(), self.run, self.reading
        self.store.write(
            [reading.retrying_partitions(), reading.naming_streams([plan.name for plan in self.job.streams])]
        )
        if renew:
            # A stream that is read whole every time only goes on: listing it anew would double its rows.
            earlier_until, run.until = run.until or self.clock.wall(), None
            self.store.write([saving(run), reading.forgetting_partitions(run.incremental)])
            await self._read_waiting(intake, earlier_until)
            if self.stop.requested:
                return
            self.store.write([reading.forgetting_partitions(run.incremental)])
        if run.until is None:
            until = self.clock.wall()
            intake.plan(until)
            run.until = until
            self.store.write([saving(run)])
        await self._read_waiting(intake, run.until)

    async def _read_waiting(self, intake: Intake, until: float) -> None:
        await intake.run(until)

    async def _wait_for_proof(self) -> None:
        """Rows wait in the spool until each output column has had a value, so that a corrected job still has them."""
        while unproven_columns(self.job, self.store) and self.more_coming() and not self.stop.requested:
            await asyncio.sleep(0.02)
        if not self.stop.requested and (complaint := stored_complaint(self.job, self.store)):
            raise Halt(complaint)

    async def _deliver(self, has_succeeded: bool) -> None:
        await self._wait_for_proof()
        if self.job.steps:
            await self.send(has_succeeded)
        elif self.options.loader or not is_published_whole(self.job):
            await self.load()
        else:
            while self.more_coming():
                await asyncio.sleep(0.005)
            if not self.stop.requested:
                Publisher(self.inputs, self.space, self.run, self.options.on_message).publish_spool(self.clock.wall())

    def _stream(self, plan: StreamPlan) -> Stream:
        if not self.inputs.has_connector:
            return super()._stream(plan)
        from rowferry.run.connector import connector_stream

        screen, sieve = self.screens.of(plan.name), sieve_for(self.inputs, plan)
        return connector_stream(self.job, screen, sieve, self.space.vault, self._on_connector_stream)

    def _on_connector_stream(self, stream: str, is_incremental: bool, key_fields: list[str]) -> None:
        """The checks that any other job's streams have had before the run began."""
        if is_incremental:
            self.inputs.incremental_streams.add(stream)
        self.store.write([setting(f"connector {stream}", is_incremental), keeping_primary_key(stream, key_fields)])
        if not self.outputs:
            return
        self._target_checks.check_stream(stream, is_incremental)
        self.edits.outputs.check_second_load(stream, is_incremental, self.run.number)
        self._claims.take(stream)
        self.store.write(self.edits.outputs.forgetting_loads(stream, self.run.number))

    def _on_export(self) -> None:
        """Corrected rows are added to the job's file, which holds the others."""
        if self.inputs.stand_in.file and not self.run.corrects:
            if targets.is_file(self.job):
                targets.check_corrections(self.job)
            self.run.corrects = True
