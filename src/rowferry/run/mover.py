"""Intake and delivery on one lane, wired for a job. A command and a worker both move rows with this."""

import asyncio
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress

from rowferry.api.batch import BatchSender
from rowferry.api.sender import RowSender
from rowferry.core.errors import Halt
from rowferry.core.protocols import Meter
from rowferry.core.reading import Partition
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.retry import Breaker
from rowferry.engine.intake import Intake
from rowferry.engine.load import load
from rowferry.engine.window import Window
from rowferry.run import outputs
from rowferry.run.corrections import Corrections
from rowferry.run.inputs import ADDS, Inputs
from rowferry.run.monitor import reason_to_halt
from rowferry.run.options import Options
from rowferry.run.outside import make_caller
from rowferry.run.preflight import Known, Screens
from rowferry.run.streams import make_streams
from rowferry.state.directory import RunRecord
from rowferry.state.home import Home
from rowferry.state.lane import OwnedLane
from rowferry.state.partitions import Routes, StoredPartitions
from rowferry.state.run_store import RunStore
from rowferry.state.sent import Columns, DigestMemory, KeyMemory


def carried_partition(stream: str) -> Partition:
    """Stands for the rows that an earlier run handed on."""
    return Partition(stream=stream, level=0, scope=f"{stream} carried")


class Mover:
    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        record: RunRecord,
        store: RunStore,
        lane: OwnedLane,
        closing: AsyncExitStack,
        routes: Routes | None = None,
    ) -> None:
        self.inputs, self.options, self.record, self.store, self.lane = inputs, options, record, store, lane
        self.job, self.stop, self.clock = inputs.job, options.stop, options.outside.clock
        self.concurrency = options.concurrency or self.job.spec.execution.concurrency
        self.meter, self.closing = Meter(), closing
        self.partitions = StoredPartitions(store.db, lane, self.job.secrets, routes)
        self.partitions.discard_held()
        self.caller = None
        if self.job.steps or any(level.request for stream in self.job.streams for level in stream.levels):
            self.caller = make_caller(self.job, Home.beside(self.job.folder), self.meter, options.outside, closing)
            self.caller.on_trouble = options.on_trouble
        self._columns = store.note("digest columns", list[Columns]) or []
        self._reading = False

    def open_streams(
        self, keys: KeyMemory, sent: DigestMemory | None = None, corrections: Corrections | None = None
    ) -> None:
        record, inputs = self.record, self.inputs
        known = Known(record.salt) if record.again else Known(record.salt, record.run_id, keys, sent, corrections)
        strict = inputs.whole and not record.skip_invalid
        self.screens = Screens(inputs, known, strict=strict, on_columns=self._note_columns, on_export=self._note_export)
        self.closing.callback(self.screens.close)
        if guard := self.screens.keys:
            for rows in self.store.pending(self.job.risks):
                guard.add_met(row for row in rows if row.past.verdict in (None, INTERRUPTED))
        self.streams = make_streams(inputs, self.caller, self.screens.make)

    def _note_columns(self, columns: Columns) -> None:
        if columns not in self._columns:
            self._columns = [*(self.store.note("digest columns", list[Columns]) or []), columns]
            self.lane.write([self.store.noting("digest columns", self._columns)])

    def _note_export(self) -> None:
        """Corrected rows are added to the job's file, which holds the others."""
        if outputs.is_file(self.job) and not self.store.note(ADDS, bool):
            outputs.check_corrections(self.job)
            self.lane.write([self.store.noting(ADDS, True)])

    def intake(self) -> Intake:
        for stream in self.streams:
            stream.carried = self.partitions.seen(carried_partition(stream.name), lambda mark: True)

        def say(text: str) -> None:
            self.options.on_message(self.job.secrets.mask(text))

        return Intake(
            self.partitions, self.streams, concurrency=self.readers(), stop=self.stop, clock=self.clock, say=say
        )

    def limiting(self) -> str | None:
        return self.caller.limiter.limiting() if self.caller else None

    def readers(self) -> int:
        return self.concurrency

    def more_coming(self) -> bool:
        return self._reading

    async def side_by_side(self, read: Awaitable[None] | None, deliver: Awaitable[None]) -> None:
        self._reading = read is not None
        reading = asyncio.create_task(self.read_to_end(read)) if read else None
        try:
            await self.halting(deliver)
        finally:
            if reading:
                if not self.stop.requested:  # delivery has reached its limit, or has broken
                    reading.cancel()
                with suppress(asyncio.CancelledError):
                    await reading

    async def read_to_end(self, read: Awaitable[None]) -> None:
        try:
            await self.halting(read)
        except Exception as error:
            if self._reading:
                self.stop.halt(str(error))
            raise
        finally:
            self._reading = False
            with suppress(Halt):  # the next owner discards them too
                self.partitions.discard_held()

    async def halting(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (Halt, OSError) as error:
            self.stop.halt(reason_to_halt(error))

    def rewind_failed(self) -> None:
        """Delivery may shift the pages that the failed partitions' tokens point at."""
        for name in self.store.failed_midway():
            self.partitions.rewind(name)
        self.partitions.commit()

    async def send(self, has_succeeded: bool) -> None:
        assert self.caller is not None
        kind = BatchSender if self.job.spec.batch else RowSender
        sender = kind(self.job, self.caller, self.record.run_id, Breaker(has_succeeded), self.stop)
        await Window(
            self.lane,
            sender,
            concurrency=self.concurrency,
            stop=self.stop,
            clock=self.clock,
            meter=self.meter,
            more_coming=self.more_coming,
            warn=self.options.on_message,
            limit=self.options.limit,
        ).run()
        for name in sender.empty_columns():
            self.options.on_message(
                f"output.columns.{name} was empty for every row that succeeded. Check its spelling."
            )

    async def load(self) -> bool:
        """False for an output that is not loaded as rows come, but published at the end."""
        loader = self.options.loader or outputs.loader_for(self.job, self.record.run_id, self.closing.callback)
        if loader:
            await load(self.lane, loader, self.stop, self.clock, self.more_coming)
        return loader is not None
