"""The other shape of sink: blocks go to a table or a pipe, and are acked as they land."""

import asyncio
from collections.abc import Callable, Iterable

from rowferry.core.protocols import Clock, Lane, Loader, Spool, Stop
from rowferry.core.rows import NOT_SENT, Block, Entry, result_of

LOAD_ROWS = 5000
LOAD_BYTES = 4 << 20
TICK_SECONDS = 0.025


def entry_for(blocks: Iterable[Block], now: float) -> Entry:
    return accounting(blocks, Entry(now))


def accounting(blocks: Iterable[Block], entry: Entry) -> Entry:
    """Adds loaded blocks to the entry. Intake puts the rows that it refused in blocks of their own."""
    for block in blocks:
        if block.histories:
            entry.results += [
                result_of(row, row.history.verdict, NOT_SENT, row.history)
                for row in block.rows()
                if row.history.verdict
            ]
        else:
            rows, replaced = entry.loads.get(block.stream, (0, 0))
            entry.loads[block.stream] = rows + block.size, replaced + block.replaced
            entry.loaded += block.size
            entry.receipts += [block.receipt] if block.receipt else []
    return entry


def next_blocks(lane: Spool) -> list[Block]:
    blocks, rows, size = [], 0, 0
    for block in lane.blocks(lane.ack_level):
        blocks.append(block)
        rows, size = rows + block.size, size + len(block.lines)
        if rows >= LOAD_ROWS or size >= LOAD_BYTES:
            break
    return blocks


async def load(lane: Lane, loader: Loader, stop: Stop, clock: Clock, more_coming: Callable[[], bool]) -> None:
    while not stop.requested:
        last_look = not more_coming()
        if blocks := next_blocks(lane):
            await loader.load([block for block in blocks if not block.histories])
            lane.complete(blocks[-1].stop, entry_for(blocks, clock.wall()))
        elif last_look:
            return
        else:
            await asyncio.sleep(TICK_SECONDS)
