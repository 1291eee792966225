"""The spool's unfinished rows, a block at a time, formed into the units that the window works on."""

from collections import deque
from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from rowferry.core.protocols import Lane, Sender
from rowferry.core.recovery import Recovery
from rowferry.core.rows import FRESH, NO_HISTORY, Key, Progress, Result, Row, Unit


class Backlog:
    def __init__(self, lane: Lane, sender: Sender, limit: int | None, finish: Callable[[list[Result]], None]) -> None:
        self.ready: deque[Unit] = deque()
        self.at_limit = False
        self._lane, self._sender, self._allowed, self._finish = lane, sender, limit, finish
        self._recovery = Recovery(lane.open_entries())
        self._next_seq = lane.ack_level
        self._filling: list[Row] = []
        self._filling_keys: set[Key] = set()
        self._latest: dict[Key, Unit] = {}

    @property
    def lowest_seq(self) -> int:
        """The lowest sequence number that has not been handed to the window."""
        waiting = self.ready[0].rows if self.ready else self._filling
        return waiting[0].seq if waiting else self._next_seq

    def load_block(self) -> bool:
        """Whether there was another block."""
        block = None if self.at_limit else next(self._lane.blocks(self._next_seq), None)
        if block is None:
            return False
        self._next_seq = block.stop
        rows = self._recovery.unfinished(block.rows(), self._sender.risks)
        usual = not block.histories and self._recovery.is_empty
        if not usual:
            self._finish(self._sender.unsent([row for row in rows if row.history.verdict]))
            rows = [row for row in rows if not row.history.verdict]
            usual = all(row.history is NO_HISTORY for row in rows)
        if self._allowed is not None:
            rows = self._within_limit(rows, self._allowed)
        if (
            usual
            and not (self._filling and self._filling[0].history is not NO_HISTORY)
            and not self._must_keep_order(rows)
        ):
            self._form_usual(rows)
        else:
            for row in rows:
                self._place(row)
        return True

    def flush(self) -> bool:
        """Lets a batch go that is not full. Whether there was one."""
        if not self._filling:
            return False
        unit = Unit(self._filling, _shared_progress(self._filling[0]))
        if self._sender.keeps_order:
            unit.after = [self._latest[row.key] for row in unit.rows if row.key in self._latest] or None
            self._latest.update((row.key, unit) for row in unit.rows)
        self.ready.append(unit)
        self._filling, self._filling_keys = [], set()
        return True

    def forget_finished(self) -> None:
        """Call only when every result so far is durable."""
        self._latest = {key: unit for key, unit in self._latest.items() if not unit.done}

    def _within_limit(self, rows: list[Row], allowed: int) -> list[Row]:
        # A batch that may have been applied goes again whole, or its idempotency key would change.
        last = (self._filling + rows[:allowed])[-1:]
        batch = last[0].history.progress.batch if last else 0
        while batch and allowed < len(rows) and rows[allowed].history.progress.batch == batch:
            allowed += 1
        if allowed < len(rows):
            self.at_limit, self._next_seq = True, rows[allowed].seq
        self._allowed = max(allowed - len(rows), 0)
        return rows[:allowed]

    def _must_keep_order(self, rows: list[Row]) -> bool:
        """Whether any of these shares its key with another, or with a row that may not be finished."""
        if not self._sender.keeps_order:
            return False
        keys = {row.key for row in chain(self._filling, rows)}
        return len(keys) < len(self._filling) + len(rows) or not self._latest.keys().isdisjoint(keys)

    def _form_usual(self, rows: list[Row]) -> None:
        size, rows = self._sender.batch_size, self._filling + rows
        full = len(rows) - len(rows) % size
        units = [Unit(rows[at : at + size]) for at in range(0, full, size)]
        self.ready.extend(units)
        self._filling = rows[full:]
        if self._sender.keeps_order:
            self._latest.update({row.key: unit for unit in units for row in unit.rows})
            self._filling_keys = {row.key for row in self._filling}

    def _place(self, row: Row) -> None:
        if self._filling:
            first = self._filling[0]
            if row.key in self._filling_keys or _shared_progress(row) != _shared_progress(first):
                self.flush()
        self._filling.append(row)
        if self._sender.keeps_order:
            self._filling_keys.add(row.key)
        progress = row.history.progress
        if len(self._filling) >= (progress.batch_size if progress.batch else self._sender.batch_size):
            self.flush()


def _shared_progress(row: Row) -> Progress:
    progress = row.history.progress
    return FRESH if progress is FRESH or progress == FRESH else replace(progress, batch_index=0)
