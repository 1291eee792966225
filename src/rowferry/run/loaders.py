"""The targets that take blocks as they come: a table, or standard output."""

import asyncio
from itertools import groupby
from typing import TYPE_CHECKING

from rowferry.core.rows import Block
from rowferry.core.values import from_json_lines
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.primary_key import primary_key_of
from rowferry.state.store import Store

if TYPE_CHECKING:
    from rowferry.sql.table import Table


class TableLoader:
    def __init__(self, job: Job, store: Store, load_id: str) -> None:
        self._job, self._store, self._load_id = job, store, load_id
        self._primary_keys: dict[str, list[str]] = {}
        self._tables: dict[str, tuple[Table, int]] = {}

    def holds(self, block: Block) -> bool:
        if block.stream not in self._tables:
            table = targets.open_table(self._job, block.stream, self._primary_key(block.stream))
            self._tables[block.stream] = table, table.position(f"{self._load_id}/{block.stream}")
        return block.stop <= self._tables[block.stream][1]

    async def load(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._primary_key(block.stream)  # the store is not to be read from another thread
        await asyncio.to_thread(self._load, blocks)

    def _primary_key(self, stream: str) -> list[str]:
        if stream not in self._primary_keys:
            self._primary_keys[stream] = primary_key_of(self._job, self._store, stream)
        return self._primary_keys[stream]

    def _load(self, blocks: list[Block]) -> None:
        new = sorted((block for block in blocks if not self.holds(block)), key=lambda block: block.stream)
        for stream, group in groupby(new, lambda block: block.stream):
            same = list(group)
            rows = from_json_lines(b"".join(block.lines for block in same))
            table, after = self._tables[stream]
            table.load(rows, f"{self._load_id}/{stream}", same[-1].stop, after)
            self._tables[stream] = table, same[-1].stop

    def close(self) -> None:
        for table, _ in self._tables.values():
            table.close()


class StdoutLoader:
    async def load(self, blocks: list[Block]) -> None:
        from rowferry.files.write import write_stdout

        await asyncio.to_thread(write_stdout, lambda: [block.lines for block in blocks])


def is_published_whole(job: Job) -> bool:
    """For a job with no request: whether its rows wait in the spool until their stream has been read."""
    return targets.is_file(job) or (bool(job.output_database) and targets.mode_of(job) == "replace")
