"""Runs a job on a loop and thread of its own, for a caller that blocks or one that awaits."""

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rowferry.core.errors import JobError
from rowferry.core.protocols import Stop
from rowferry.library.rows import Frozen, PulledRows, Source, from_source, frozen_rows, take_page, take_page_async
from rowferry.run.inputs import StandIn
from rowferry.run.loop import in_background, settle

T = TypeVar("T")
Rows = Iterable[Any] | AsyncIterable[Any] | Source


def _check(rows: Rows | None) -> None:
    if isinstance(rows, str | bytes | dict) or not isinstance(rows, Iterable | AsyncIterable | Source | None):
        raise JobError("`rows` must be an iterable of mappings, or a Source. For a file, use input_file=.")


class Blocking:
    def __init__(self) -> None:
        self._chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def stand_in(self, rows: Rows | None) -> StandIn:
        _check(rows)
        if rows is None or isinstance(rows, Source):
            return StandIn() if rows is None else from_source(rows)
        if not isinstance(rows, Iterable):
            raise JobError("These rows are asynchronous. Use `await rowferry.run_async(...)`.")
        items = frozen_rows(rows)

        def next_rows() -> "Future[list[Frozen]]":
            future: Future[list[Frozen]] = Future()
            self._chores.put(lambda: settle(future, lambda: take_page(items)))
            return future

        return StandIn(levels=[PulledRows(next_rows)])

    def wait(self, work: Coroutine[Any, Any, T], stop: Stop) -> T:
        """KeyboardInterrupt stops the run in the command's two stages, and is then raised."""
        future, interrupt = in_background(work), None
        future.add_done_callback(lambda _: self._chores.put(None))
        while not future.done():
            try:
                if chore := self._chores.get(timeout=0.1):  # on Windows, Ctrl+C cannot end the wait itself
                    chore()
            except Empty:
                continue
            except KeyboardInterrupt as error:
                (stop.force if interrupt else stop.request)()
                interrupt = error
        if interrupt:
            raise interrupt
        return future.result()


class Awaiting:
    def stand_in(self, rows: Rows | None) -> StandIn:
        _check(rows)
        if rows is None or isinstance(rows, Source):
            return StandIn() if rows is None else from_source(rows)
        loop = asyncio.get_running_loop()
        items = aiter(rows) if isinstance(rows, AsyncIterable) else frozen_rows(rows)

        async def take() -> list[Frozen]:
            return await take_page_async(items) if isinstance(items, AsyncIterable) else take_page(items)

        return StandIn(levels=[PulledRows(lambda: asyncio.run_coroutine_threadsafe(take(), loop))])

    async def wait(self, work: Coroutine[Any, Any, T], stop: Stop) -> T:
        """Cancelling stops the run in the command's two stages, and is then raised."""
        future = asyncio.wrap_future(in_background(work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            stop.request()
            while not future.done():
                try:
                    await asyncio.wait([future])
                except asyncio.CancelledError:
                    stop.force()
            with suppress(Exception):
                future.result()
            raise
