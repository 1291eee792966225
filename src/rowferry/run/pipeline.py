"""Intake and delivery on one lane, wired for a job. A command and a worker both move rows with this."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property

from rowferry.api.batch import BatchSender
from rowferry.api.sender import RowSender
from rowferry.core.errors import Halt
from rowferry.core.protocols import Loader, Meter, Stream
from rowferry.core.retry import Breaker
from rowferry.core.rows import UNKNOWN, Result, Row
from rowferry.engine.intake import Intake
from rowferry.engine.load import load
from rowferry.engine.window import Window
from rowferry.http.oauth2 import Vault
from rowferry.job.inputs import StreamPlan
from rowferry.run.faults import reason_to_halt
from rowferry.run.inputs import Inputs
from rowferry.run.loaders import StdoutLoader, TableLoader
from rowferry.run.options import Options
from rowferry.run.output_state import OutputState
from rowferry.run.recall import Recall, repeats_so_far
from rowferry.run.screens import Screens
from rowferry.run.services import make_caller
from rowferry.run.streams import make_stream
from rowferry.state.answers import proven_columns
from rowferry.state.fold import folded
from rowferry.state.partitions import Routes, StoredPartitions
from rowferry.state.reading import Reading
from rowferry.state.runs import Run
from rowferry.state.store import Store


class Pipeline:
    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        run: Run,
        store: Store,
        vault: Vault,
        stack: ExitStack,
        routes: Routes | None = None,
    ) -> None:
        self.inputs, self.options, self.run, self.store, self.stack = inputs, options, run, store, stack
        self.job, self.stop, self.clock = inputs.job, options.stop, options.services.clock
        self.concurrency = options.concurrency or self.job.spec.execution.concurrency
        self.meter, self.reading = Meter(), Reading(store.db, run)
        self.partitions = StoredPartitions(store.db, store.lane, run, self.job.secrets, routes)
        self.partitions.holds_credentials = inputs.has_connector
        self.partitions.discard_held()
        self.caller = None
        if self.job.steps or any(level.request for stream in self.job.streams for level in stream.levels):
            self.caller = make_caller(self.job, vault, self.meter, options.services, stack)
            self.caller.on_trouble, self.caller.say = options.on_trouble, options.on_message
        self.repeats = repeats_so_far(store, run)
        self.outputs: OutputState | None = None
        """None where the rows go to no file or table of the job's."""
        self._is_reading = False

    # Intake

    @cached_property
    def screens(self) -> Screens:
        return self.new_screens()

    def new_screens(self) -> Screens:
        """They know the store as it stands now."""
        retries_unknown = UNKNOWN in self.options.retry
        recall = Recall(self.inputs, self.store, self.run, retries_unknown, self.repeats, self.partitions.add_change)
        return self.stack.enter_context(closing(Screens(self.inputs, recall, self.outputs, self._on_export)))

    def intake(self) -> Intake:
        streams = [self._stream(plan) for plan in self.job.streams]
        for stream in streams:
            stream.carried = self.partitions.carried(stream.name)
        self._meet_again()

        def say(text: str) -> None:
            self.options.on_message(self.job.secrets.mask(text))

        return Intake(
            self.partitions,
            streams,
            concurrency=self.readers(),
            stop=self.stop,
            clock=self.clock,
            say=say,
            after_discarding=self._meet_again,
        )

    def readers(self) -> int:
        return self.concurrency

    def rewind_failed(self) -> None:
        """Delivery may shift the pages that the failed partitions' tokens point at."""
        for name in self.reading.failed_midway():
            self.partitions.rewind(name)
        self.partitions.commit()

    def _stream(self, plan: StreamPlan) -> Stream:
        return make_stream(self.inputs, plan, self.caller, self.screens.of(plan.name))

    def _on_export(self) -> None:
        """Only a command is ever given one."""

    def _meet_again(self) -> None:
        if self.job.steps and self.run.accepted:
            self.screens.meet_again(self._taken_in())

    def _taken_in(self) -> Iterator[Iterable[Row | Result]]:
        for _, entry in self.store.entries(folded(self.store).place):
            yield entry.results
        for _, rows in self.store.pending(self.job.risks):
            yield rows

    # Both

    def limiting(self) -> str | None:
        return self.caller.limiter.limiting() if self.caller else None

    def more_coming(self) -> bool:
        return self._is_reading

    async def side_by_side(self, read: Callable[[], Awaitable[None]] | None, deliver: Awaitable[None]) -> None:
        self._is_reading = read is not None
        reading = asyncio.create_task(self.read_to_end(read)) if read else None
        try:
            await self.halting(deliver)
        finally:
            if reading:
                if not self.stop.requested:  # delivery has reached its limit, or has broken
                    reading.cancel()
                with suppress(asyncio.CancelledError):
                    await reading

    async def read_to_end(self, read: Callable[[], Awaitable[None]]) -> None:
        try:
            await self.halting(read())
        except Exception as error:
            if self._is_reading:
                self.stop.halt(str(error))
            raise
        finally:
            self._is_reading = False
            with suppress(Halt):  # the next owner discards them too
                self.partitions.discard_held()

    async def halting(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (Halt, OSError) as error:
            self.stop.halt(reason_to_halt(error))

    # Delivery

    async def send(self, has_succeeded: bool) -> None:
        assert self.caller is not None
        kind = BatchSender if self.job.spec.batch else RowSender
        sender = kind(self.job, self.caller, Breaker(has_succeeded), self.stop, proven_columns(self.store))
        await Window(
            self.store.lane,
            sender,
            concurrency=self.concurrency,
            stop=self.stop,
            clock=self.clock,
            meter=self.meter,
            more_coming=self.more_coming,
            warn=self.options.on_message,
            limit=self.options.limit,
        ).run()

    async def load(self) -> None:
        await load(self.store.lane, self._loader(), self.stop, self.clock, self.more_coming)

    def _loader(self) -> Loader:
        if self.options.loader:
            return self.options.loader
        if self.job.output_database:
            return self.stack.enter_context(closing(TableLoader(self.job, self.store, self.run.id)))
        return StdoutLoader()
