"""A command's turn at a run: moving its rows, keeping its files up to date, and the ending."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import partial

from rowferry.core.errors import Halt, InputError
from rowferry.core.rows import SUCCEEDED
from rowferry.engine.intake import Intake
from rowferry.run import history, outputs
from rowferry.run.corrections import Corrections
from rowferry.run.inputs import Inputs
from rowferry.run.monitor import Monitor, reason_to_halt
from rowferry.run.mover import Mover
from rowferry.run.options import Options
from rowferry.run.summary import Summary
from rowferry.state.directory import RunDirectory, State
from rowferry.state.ledger import Ledger
from rowferry.state.memory import KnownRun, Memory
from rowferry.state.partitions import Routes
from rowferry.state.run_store import RunStore


class Session(Mover):
    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        memory: Memory,
        directory: RunDirectory,
        store: RunStore,
        closing: AsyncExitStack,
        routes: Routes | None = None,
    ) -> None:
        super().__init__(inputs, options, directory.record, store, store.own(), closing, routes)
        self.memory, self.directory = memory, directory

    def prepare_intake(self) -> None:
        corrections = Corrections(self.job, self.memory, self.record.run_id)
        self.closing.callback(corrections.close)
        self.open_streams(self.memory.keys, self.memory.sent, corrections)

    async def execute(self, run: KnownRun, read: bool, renew: bool) -> Summary:
        """`read` is whether there is input left to read; `renew` whether to look for what is new as well."""
        directory, record = self.directory, self.directory.record
        record.state, record.halt_reason = "running", None
        directory.save_record()
        directory.reserve_space()
        self.closing.callback(directory.release_space)
        self.memory.set_finished(run, False)
        self.options.on_start(directory)
        if self.inputs.incremental and not record.again:
            for remark in history.remarks(self.memory, run):
                self.options.on_message(remark)
        ledger = Ledger(self.store, directory.results, name_streams=self.job.has_streams)
        self.closing.callback(ledger.close)
        monitor = Monitor(directory, self.store, ledger, self.clock, self.meter)
        monitor.limiting = self.limiting
        following = asyncio.create_task(monitor.follow(self.stop, self.options.on_progress))
        try:
            await self._move_rows(read, renew, bool(ledger.tally.counts.get(SUCCEEDED)))
        finally:
            following.cancel()
            if self.caller:
                await self.caller.close(0 if self.stop.forced else 30)
        directory.release_space()
        return self._end(run, monitor)

    async def _move_rows(self, read: bool, renew: bool, has_succeeded: bool) -> None:
        if read and (self.inputs.whole or self.screens.may_refuse or self.inputs.shares_origin_with_target()):
            await self._read_first(renew)
            self.rewind_failed()
            read = False
        await self.side_by_side(self._read(renew) if read else None, self._deliver(has_succeeded))

    async def _read_first(self, renew: bool) -> None:
        await self.read_to_end(self._read(renew))
        if self.screens.may_refuse and not self.record.skip_sent and (refusal := self.screens.sent.refusal()):
            advice = "Use --skip-sent to send only the others, or --again to send them all once more."
            raise InputError(f"{refusal} Nothing was sent now.\n{advice}")

    async def _read(self, renew: bool) -> None:
        intake, store = self.intake(), self.store
        self.lane.write([store.retrying_partitions(), store.naming_streams([stream.name for stream in self.streams])])
        if renew:
            # A stream that is read whole every time only goes on: listing it anew would double its rows.
            renewed = [stream.name for stream in self.streams if stream.cursor.incremental]
            earlier_until = store.until() or self.clock.wall()
            self.lane.write([store.noting("until", None), store.forgetting_partitions(renewed)])
            await self._read_waiting(intake, earlier_until)
            if self.stop.requested:
                return
            self.lane.write([store.forgetting_partitions(renewed)])
        if (until := store.until()) is None:
            until = self.clock.wall()
            intake.plan(until)
            self.lane.write([store.noting("until", until)])
        await self._read_waiting(intake, until)

    async def _read_waiting(self, intake: Intake, until: float) -> None:
        await intake.run(until)

    async def _deliver(self, has_succeeded: bool) -> None:
        if self.job.steps:
            await self.send(has_succeeded)
        elif not await self.load():
            while self.more_coming():
                await asyncio.sleep(0.005)
            self._publish_file()

    def _publish_file(self) -> None:
        store = self.store
        appends = partial(self.inputs.appends, store=store)
        append = all(map(appends, store.streams(running=False)))
        is_ready = not store.unread() or (append and store.has_read_any())
        # With the spool empty, publishing a second time would replace the file with nothing.
        if is_ready and not self.stop.requested and (append or not store.note("published", bool)):
            outputs.publish_spool(self.job, store, self.lane, appends, self.clock.wall())

    def _end(self, run: KnownRun, monitor: Monitor) -> Summary:
        directory, record, stop = self.directory, self.directory.record, self.stop
        try:
            finished = self._remember(run, monitor.summary())
        except (Halt, OSError) as error:
            finished = False
            stop.halt(reason_to_halt(error))
        record.state = self._state(finished, monitor.summary())
        if record.state == "halted":
            record.halt_reason = self.job.secrets.mask(stop.halt_reason or "some of the input could not be read.")
        summary = monitor.summary()
        with suppress(Halt, OSError):  # the journal has it all, and the next resume writes these again
            monitor.save(summary)
        with suppress(OSError):
            directory.write_json("summary.json", summary)
            directory.save_record()
        return summary

    def _remember(self, run: KnownRun, summary: Summary) -> bool:
        """Brings the job's memory and output up to date. Whether the run has nothing left to do."""
        job, store, record = self.job, self.store, self.directory.record
        awaits_file = (
            not (job.steps or self.options.loader) and outputs.is_file(job) and not store.note("published", bool)
        )
        finished = store.is_read() and not summary.unprocessed and not awaits_file
        if finished and job.steps:  # a row that --retry has put back still counts under its earlier outcome
            finished = not any(store.pending(job.risks))
        if self.stop.forced and not finished:
            return False
        self.memory.fold(run, store, job.risks)
        if job.steps and job.spec.output:
            outputs.publish_results(job, store, self.memory, run, finished, self.inputs.incremental)
        if self.inputs.incremental and not summary.unprocessed and not record.superseded:
            self.memory.keep_positions(store)
        run.failed = summary.failed if job.steps else 0
        self.memory.set_finished(run, finished)
        return finished

    def _state(self, finished: bool, summary: Summary) -> State:
        if self.stop.forced:
            return "forced"
        if finished or (self.directory.record.superseded and not self.stop.requested):
            return "completed_with_failures" if summary.failed or summary.unknown else "completed"
        has_failed = any(stream.errors for stream in summary.streams.values())
        return "halted" if self.stop.halt_reason or (has_failed and not self.stop.requested) else "stopped"
