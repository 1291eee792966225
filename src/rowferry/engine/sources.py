"""Sources that are a list, or plain Python code that blocks."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from rowferry.core.reading import Page, Partition


class ListSource:
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        yield Page(rows=self._items)


class BlockingSource:
    """Reads in a thread of its own. It is a daemon, so that a read that never returns cannot keep us from exiting."""

    def __init__(self, read: Callable[[Partition], Iterator[Page]]) -> None:
        self._read = read

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        loop = asyncio.get_running_loop()
        wanted: SimpleQueue[bool] = SimpleQueue()
        arrived: asyncio.Queue[Page | BaseException | None] = asyncio.Queue()

        def hand_over(item: Page | BaseException | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, item)

        def work() -> None:
            try:
                for page in self._read(partition):
                    hand_over(page)
                    if not wanted.get():
                        return
                hand_over(None)
            except BaseException as error:
                hand_over(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            while (item := await arrived.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
                wanted.put(True)
        finally:
            wanted.put(False)
