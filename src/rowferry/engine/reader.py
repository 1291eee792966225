"""The task that reads one partition: a generator if its rows are parents, else a reader."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from msgspec.structs import replace

from rowferry.core.digests import page_digests
from rowferry.core.protocols import Clock, Seen, Stop, Stream
from rowferry.core.reading import Page, Partition
from rowferry.core.rows import Block
from rowferry.core.values import to_json_lines
from rowferry.engine.inbox import Failure, Found, GenerationDone, Inbox, Message, PartitionDone, Records


class Reader:
    def __init__(self, stream: Stream, partition: Partition, seen: Seen, inbox: Inbox) -> None:
        self.partition = partition
        self.complete = False
        self._stream, self._inbox = stream, inbox
        self._level = stream.levels[partition.level]
        self._bags = [*seen, *stream.carried]

    async def run(self, turns: asyncio.Semaphore, stop: Stop, clock: Clock) -> None:
        partition, opened_at = self.partition, clock.wall()
        try:
            async with aclosing(self._level.source.pages(replace(partition))) as pages:
                while True:
                    # Generators and readers take turns page by page, so neither can starve the other.
                    async with turns:
                        if stop.requested:
                            return
                        page = await anext(pages, None)
                    if page is None:
                        break
                    partition.began = partition.began or page.server_time or opened_at
                    await self._put(page)
                    if page.last:
                        break
            if self._level.children is None:
                for block in self._stream.screen.finish():
                    await self._put_records(Records(replace(partition), [block], held=True))
            self.complete = True
        except Exception as error:
            self._inbox.put_last(Failure(partition, error))

    def send_sentinel(self, _: object) -> None:
        kind = PartitionDone if self._level.children is None else GenerationDone
        self._inbox.put_last(kind(self.partition, self.complete))

    async def _put(self, page: Page) -> None:
        partition = self.partition
        if page.message is not None:
            await self._inbox.put(Message(page.message), 1, len(page.message))
            if not page.rows:
                return
        held = page.token is None
        if not held:
            partition.token = page.token
        if self._level.children is not None:
            found = self._level.children(page, partition)
            await self._inbox.put(Found(replace(partition), found, held), len(found), 0)
            return
        cursor = self._stream.cursor
        keep, mark = cursor.observe(partition, page)
        if warning := cursor.warning(partition, page):
            await self._inbox.put(Message(warning), 1, len(warning))
        page = page if keep is None else page.select(keep)
        lines, digests = None, list[bytes]()
        # Rows that cannot come twice need no digests: held rows are discarded if their partition starts again.
        if self._bags or cursor.incremental or not held:
            page, lines, digests = self._without_seen(page)
        blocks = self._stream.screen.admit(page, partition, lines)
        await self._put_records(Records(replace(partition), blocks, held, mark, b"".join(digests)))

    def _without_seen(self, page: Page) -> tuple[Page, bytes | None, list[bytes]]:
        """The new rows, their lines if those are at hand, and the digests to remember."""
        lines, identity = to_json_lines(page.rows), self._stream.identity
        digests = page_digests(page, lines, identity)
        keep: Sequence[int] = range(len(digests))
        for fields, bag in self._bags:
            theirs = digests if fields == identity else page_digests(page, lines, fields)
            if again := bag.take([theirs[index] for index in keep]):
                keep = [index for at, index in enumerate(keep) if at not in again]
        if len(keep) == len(digests):
            return page, lines, digests
        return page.select(keep), None, digests if self._stream.takes_repeats else [digests[index] for index in keep]

    async def _put_records(self, records: Records) -> None:
        blocks: list[Block] = records.blocks
        await self._inbox.put(records, sum(block.size for block in blocks) + 1, sum(len(b.lines) for b in blocks))
