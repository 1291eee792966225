"""The orchestrator: it routes what comes through the inbox to the store, and starts the partitions that wait there."""

import asyncio
import math
from collections.abc import Callable

from rowferry.core.errors import Halt, ReadError, RowError
from rowferry.core.protocols import Clock, Partitions, Stop, Stream
from rowferry.core.reading import Partition, TokenRefused, WindowTooLarge, scope_of
from rowferry.engine.inbox import Failure, Found, GenerationDone, Inbox, Item, Message, PartitionDone, Records
from rowferry.engine.reader import Reader

TICK_SECONDS = 0.05
GRACE_SECONDS = 2.0
"""How long a stop waits for the pages in flight. Reading one again is harmless."""


class Intake:
    def __init__(
        self,
        store: Partitions,
        streams: list[Stream],
        *,
        concurrency: int,
        stop: Stop,
        clock: Clock,
        say: Callable[[str], None],
        after_discarding: Callable[[], None],
    ) -> None:
        self._after_discarding, self._has_discarded = after_discarding, False
        self._store, self._concurrency, self._stop, self._clock, self._say = store, concurrency, stop, clock, say
        self._streams = {stream.name: stream for stream in streams}
        self._inbox = Inbox()
        self._turns = asyncio.Semaphore(concurrency)
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._generators: dict[str, asyncio.Task[None]] = {}
        self._until = 0.0

    def plan(self, until: float) -> None:
        """Stores each stream's first partitions. Windows end at `until`."""
        self._until = until
        for name in self._streams:
            self._add([Partition(stream=name, level=0, scope=scope_of(name, None))])
        self._store.commit()

    async def run(self, until: float, more_coming: Callable[[], bool] = lambda: False) -> None:
        """Reads every waiting partition, and those that they lead to."""
        self._until, cancel_at = until, math.inf
        try:
            self._start_waiting()
            while self._readers or self._generators or (not self._stop.requested and more_coming()):
                items = await self._inbox.take_all(TICK_SECONDS)
                for item in items:
                    self._route(item)
                if any(isinstance(item, Found) for item in items):
                    self._store.commit()  # so that these start before their generator has listed many more
                else:
                    await self._store.commit_aside()
                if self._stop.requested:
                    cancel_at = min(cancel_at, self._clock.monotonic() + GRACE_SECONDS)
                    if self._stop.forced or self._clock.monotonic() >= cancel_at:
                        cancel_at = math.inf
                        self._cancel()
                elif not items or not all(isinstance(item, Records) for item in items):
                    self._start_waiting()
        finally:
            await asyncio.gather(*self._cancel(), return_exceptions=True)

    def _cancel(self) -> list[asyncio.Task[None]]:
        tasks = [*self._readers.values(), *self._generators.values()]
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        return tasks

    def _start_waiting(self) -> None:
        if self._has_discarded and not self._readers:
            # No page is on its way to the store, so the screens can be put back in step with it.
            self._has_discarded = False
            self._after_discarding()
        for leaves, running in ((True, self._readers), (False, self._generators)):
            if len(running) < self._concurrency and not self._stop.requested:
                for partition in self._store.waiting(leaves, self._concurrency):
                    if partition.name not in running and len(running) < self._concurrency:
                        running[partition.name] = self._start(partition, leaves)

    def _start(self, partition: Partition, leaf: bool) -> asyncio.Task[None]:
        stream = self._streams[partition.stream]
        seen = self._store.seen(partition, lambda mark: stream.cursor.overlaps(mark, partition)) if leaf else []
        own = self._store.seen_by(partition) if leaf and stream.drops_twins and partition.token is not None else []
        reader = Reader(stream, partition, seen, own, self._inbox)
        task = asyncio.create_task(reader.run(self._turns, self._stop, self._clock))
        task.add_done_callback(reader.send_sentinel)  # unlike `finally`, this runs for a task that never started
        return task

    def _route(self, item: Item) -> None:
        match item:
            case Records(partition, blocks, held, mark, digests):
                self._store.append(partition, blocks, held)
                if digests:
                    self._store.saw(partition, mark, digests, self._streams[partition.stream].identity)
                if not held:
                    self._store.advance(partition)
            case Found(generator, partitions, held):
                self._add(partitions)
                if not held:
                    self._store.advance(generator)
            case PartitionDone(partition, complete):
                del self._readers[partition.name]
                if complete:
                    self._close(partition)
            case GenerationDone(partition, complete):
                del self._generators[partition.name]
                if complete:
                    self._store.close(partition, None)
            case Failure(partition, error):
                self._fail(partition, error)
            case Message(text):
                self._say(text)

    def _add(self, partitions: list[Partition]) -> None:
        for partition in partitions:
            stream = self._streams[partition.stream]
            leaf = stream.levels[partition.level].children is None
            planned = [partition]
            if leaf and stream.cursor.incremental:
                before = self._store.position(partition.scope)
                partition.from_start = before.value is None or before.kind == "window"
                try:
                    planned, position = stream.cursor.plan(partition, before, self._until)
                except ReadError as error:
                    raise Halt(f"{partition.name}: {error}") from None
                # Even an empty position is saved: it tells a later run that this one was incremental.
                self._store.set_position(partition.scope, position)
            self._store.add(planned, leaf)

    def _close(self, partition: Partition) -> None:
        stream = self._streams[partition.stream]
        cursor = stream.cursor
        if not cursor.incremental:
            self._store.close(partition, None)
            return
        position = cursor.close(partition, self._store.position(partition.scope))
        self._store.set_position(partition.scope, position)
        if partition.has_shifted:
            self._say(f"{partition.name}: rows moved while its pages were read, so the next run reads that part again.")
        if stream.takes_repeats:  # only this pass counts, or a row that changes back would be taken for a repeat
            self._store.forget_seen(partition, lambda mark: cursor.overlaps(mark, partition))
        self._store.close(partition, lambda mark: cursor.remembers(mark, position))

    def _split(self, partition: Partition, halves: list[Partition]) -> None:
        self._store.fail(partition, None)
        if not halves:
            self._store.fail(
                partition, "a rule says `split`, and its window is only a second long. Narrow the request."
            )
            return
        self._store.close(partition, lambda mark: True)  # the halves must not take in its rows again
        self._store.add(halves, True)

    def _fail(self, partition: Partition, error: Exception) -> None:
        self._has_discarded = True
        stream = self._streams[partition.stream]
        if isinstance(error, WindowTooLarge):
            self._split(partition, stream.cursor.halves(partition))
            return
        if isinstance(error, TokenRefused):
            if stream.sieve:
                stream.sieve.forget()
            self._store.fail(partition, None)  # an error can be of both kinds: it fails now, and later starts afresh
        if isinstance(error, ReadError | RowError):
            self._store.fail(partition, str(error))
        elif isinstance(error, TokenRefused):
            why = str(error) or "the server no longer takes the saved page token"
            self._say(f"{partition.name}: {why}, so it is read from its start.")
        elif isinstance(error, Halt):
            self._stop.halt(str(error))
        else:
            raise error
