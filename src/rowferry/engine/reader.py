"""The task that reads one partition: a generator if its rows are parents, else a reader."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import cast

from msgspec.structs import replace

from rowferry.core.digests import page_digests
from rowferry.core.protocols import Clock, Seen, Stop, Stream
from rowferry.core.reading import BadPass, Page, Partition, id_field
from rowferry.core.rows import Block
from rowferry.core.values import to_json_lines
from rowferry.engine.inbox import Failure, Found, GenerationDone, Inbox, Message, PartitionDone, Records

RECENT_ROWS = 5000
"""A row that a shift of the pages brings again is noticed within at least this many."""


def _count(partition: Partition, page: Page, is_incremental: bool) -> None:
    """Holds the pass to the number of rows that the server says it has."""
    partition.count += len(page.rows)
    if page.total is not None:
        if page.is_by_place and page.total < (partition.last_total or 0):
            if not is_incremental:  # so no later run would make up for it
                raise BadPass("a row was deleted while we paged, so another may have slipped by. Run it again.")
            partition.has_shifted, partition.is_ascending = True, False  # the row may have stood anywhere
        partition.first_total = page.total if partition.first_total is None else partition.first_total
        partition.last_total = page.total
    expected = min(partition.first_total or 0, partition.last_total or 0)
    if page.last and partition.count < expected:
        raise BadPass(
            f"paging ended after {partition.count:,} rows, and `paginate.total` says {expected:,}. Check `paginate`. "
            "If the API caps its results, read it in windows, with a rule that says `then: split`."
        )


class Reader:
    def __init__(self, stream: Stream, partition: Partition, seen: Seen, own: Seen, inbox: Inbox) -> None:
        """`own` has the rows of the partition's earlier pages, if it goes on from a token."""
        self.partition = partition
        self.complete = False
        self._stream, self._inbox = stream, inbox
        self._level = stream.levels[partition.level]
        self._bags, self._own_bags = [*seen, *stream.carried], own
        self._recent: set[bytes] = set()
        self._less_recent: set[bytes] = set()
        partition.was_resumed |= partition.token is not None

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
        _count(partition, page, self._stream.cursor.incremental)
        held = page.token is None
        if not held:
            partition.token = page.token
        if self._level.children is not None:
            found = self._level.children(page, partition)
            await self._inbox.put(Found(replace(partition), found, held), len(found), 0)
            return
        stream, size = self._stream, len(page.rows)
        keep, mark = stream.cursor.observe(partition, page)
        page = page if keep is None else page.select(keep)
        lines, digests, new = None, list[bytes](), cast(Sequence[int], range(len(page.rows)))
        # Rows that cannot come twice need no digests: held rows are discarded if their partition starts again.
        if self._bags or self._own_bags or self._recent or stream.cursor.incremental or not held:
            lines = to_json_lines(page.rows)
            digests, new = self._without_seen(page, lines)
        taken = self._taken(page, new)
        blocks = stream.screen.admit(taken, partition, lines if len(taken.rows) == len(page.rows) else None)
        if dropped := size - len(taken.rows):
            blocks.append(Block(stream=page.stream or partition.stream, size=0, lines=b"", dropped=dropped))
        await self._put_records(Records(replace(partition), blocks, held, mark, b"".join(digests)))

    def _taken(self, page: Page, new: Sequence[int]) -> Page:
        if self._stream.sieve:
            return self._stream.sieve.sift(page, self.partition, new)
        return page if len(new) == len(page.rows) else page.select(new)

    def _without_seen(self, page: Page, lines: bytes) -> tuple[list[bytes], Sequence[int]]:
        """The digests to remember, and the indexes of the new rows."""
        identity = self._stream.identity
        digests = page_digests(page, lines, identity)
        keep: Sequence[int] = range(len(digests))
        # Two rows may be equal by chance, but not if they have an id: then the server has repeated one.
        has_ids = self._stream.drops_twins and id_field(page.rows)
        if has_ids:
            keep = self._without_recent(digests)
        for fields, bag in [*self._bags, *(self._own_bags if has_ids else ())]:
            theirs = digests if fields == identity else page_digests(page, lines, fields)
            if again := bag.take([theirs[index] for index in keep]):
                keep = [index for at, index in enumerate(keep) if at not in again]
        if len(keep) == len(digests) or self._stream.takes_repeats:
            return digests, keep
        return [digests[index] for index in keep], keep

    def _without_recent(self, digests: list[bytes]) -> Sequence[int]:
        keep: Sequence[int] = range(len(digests))
        if not (self._recent.isdisjoint(digests) and self._less_recent.isdisjoint(digests)):
            keep = [at for at in keep if digests[at] not in self._recent and digests[at] not in self._less_recent]
        if len(self._recent) > RECENT_ROWS:
            self._less_recent, self._recent = self._recent, set()
        self._recent.update(digests)
        return keep

    async def _put_records(self, records: Records) -> None:
        blocks: list[Block] = records.blocks
        await self._inbox.put(records, sum(block.size for block in blocks) + 1, sum(len(b.lines) for b in blocks))
