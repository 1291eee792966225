"""What the journal says of the rows still in the spool, after a stop or a crash."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rowferry.core.ranges import Ranges
from rowferry.core.retry import KEYED, UNSAFE
from rowferry.core.rows import FRESH, UNKNOWN, Entry, Mark, Progress, Row, Unit, Verdict

INTERRUPTED = Verdict(
    UNKNOWN, "interrupted", "The run ended while this request may have been on its way, so it may have been applied."
)


def in_doubt(progress: Progress, since: float) -> Progress:
    return progress if progress.doubt_since is not None else replace(progress, doubt_since=since)


def cannot_repeat(progress: Progress, risks: Sequence[str]) -> bool:
    """A row with a kept reply is not in doubt: a request of its own is on disk only once that has been dropped."""
    return progress.doubt_since is not None and risks[progress.step] == UNSAFE and not progress.has_kept


def is_touched(progress: Progress) -> bool:
    """Whether a request of the row was applied, or may have been."""
    return progress.doubt_since is not None or bool(progress.applied) or progress.step > 0 or progress.has_kept


def _share(progress: Progress, row: Row, first_seq: int, size: int, index: int) -> Progress:
    if progress.batch:
        known = row.history.progress  # a row fresh from the spool has none, and then its mark lists the whole batch
        return replace(progress, batch_index=known.batch_index if known.batch == progress.batch else index)
    if progress.step or progress.round or progress.reply or progress.doubt_since is not None:
        return replace(progress, batch=first_seq, batch_size=size, batch_index=index)
    return progress


def share_of(unit: Unit, index: int) -> Progress:
    """One row's share of its unit's progress. Rows that were sent together must go on together."""
    return _share(unit.progress, unit.rows[index], unit.rows[0].seq, len(unit.rows), index)


class Recovery:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._finished = Ranges()
        self._marks: dict[int, tuple[Mark, int]] = {}
        for entry in entries:
            for mark in (*entry.marks, *(Mark(seqs, FRESH, True) for seqs in entry.intents)):
                if mark.open:
                    mark.progress = in_doubt(mark.progress, entry.at)
                self._marks.update((seq, (mark, index)) for index, seq in enumerate(mark.seqs))
            for result in entry.results:
                self._marks.pop(result.seq, None)
                self._finished.add(result.seq, result.seq + 1)
        self.is_empty = not self._marks and not any(self._finished)
        self.touched = {seq for seq, (mark, _) in self._marks.items() if is_touched(mark.progress)}
        """The rows that have no result, though a request of theirs was applied or may have been."""

    def unfinished(self, rows: list[Row], risks: Sequence[str]) -> list[Row]:
        """The rows that have no result, each with its progress, or with the verdict that it is unknown."""
        if self.is_empty:
            return rows
        rows = [row for row in rows if row.seq not in self._finished]
        for row in rows:
            if found := self._marks.get(row.seq):
                mark, index = found
                progress = _share(mark.progress, row, mark.seqs[0], len(mark.seqs), index)
                if risks[progress.step] == KEYED and not progress.idempotency_key:
                    progress = replace(progress, doubt_since=None)  # it cannot leave before its key is on disk
                verdict = INTERRUPTED if cannot_repeat(progress, risks) else None
                row.history = replace(row.history, progress=progress, verdict=verdict)
        return rows
