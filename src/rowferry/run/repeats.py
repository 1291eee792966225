"""Keeps rows that were sent before from going again: by key where the job has one, else by digest."""

from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.api.steps import ALREADY_APPLIED
from rowferry.core.rows import FAILED, NO_PAST, SKIPPED, SUCCEEDED, UNKNOWN, Key, Past, Progress, Result, Row, Verdict
from rowferry.core.values import Record, to_sorted_json, to_text
from rowferry.job.job import Job
from rowferry.state.bag import DIGEST_BYTES, Bag
from rowferry.state.database import Sqlite, among, in_bulk
from rowferry.state.sent import Columns, DigestMemory, KeyMemory, KnownKey

UNCHANGED = Past(Verdict(SKIPPED, "already_sent", "Already delivered, and unchanged since."))
SENT_BEFORE = Past(Verdict(SKIPPED, "already_sent", "Another run sent this row, or may have."))
SUPERSEDED = Past(Verdict(SKIPPED, "superseded", "A later row with the same key has been sent."))
REPEATED = Past(Verdict(SKIPPED, "repeated_key", "The source gave this key before, in this run."))
STILL_UNKNOWN = Verdict(UNKNOWN, "unknown_before", "An earlier run may have applied this row. It was not sent again.")
STEPS_CHANGED = Verdict(
    FAILED,
    "steps_changed",
    "An earlier run applied some of this row's steps, and steps have been added or removed since, so it is not known "
    "which are left. Put the steps back to finish it, or use --again to send them all.",
)

_Met = tuple[str, bytes | None]
"""Where a key last stood in this run, and the digest of the last request that the run will send for it, if any."""
_MEET = "INSERT OR REPLACE INTO met VALUES (?, ?, ?, ?)"


class Candidates(Struct):
    """A page's rows, with what the screen has worked out for each. One that has a verdict is left alone."""

    stream: str
    rows: list[Record]
    numbers: list[int] | None
    keys: list[Key]
    digests: list[bytes]
    pasts: dict[int, Past]
    locate: Callable[[int], str]
    withheld: set[int] = set()

    def undecided(self) -> list[int]:
        return [index for index in range(len(self.rows)) if index not in self.pasts]


def halfway_past(progress: Progress, step_count: int) -> Past:
    """For a row that applied some of its steps and then failed: it goes on after them."""
    return Past(
        None if progress.step_count == step_count else STEPS_CHANGED, replace(progress, retries=0, doubt_since=None)
    )


def digests_of(rows: list[Record], columns: Columns) -> list[bytes]:
    """Over the columns that the job uses, so that editing the job, or another column, leaves a row the same row."""
    if not columns:
        return list(map(xxh3_128_digest, map(to_sorted_json, rows)))
    try:
        picked = map(itemgetter(*columns), rows)
        return list(map(xxh3_128_digest, map(str.encode, map("\x1f".join, picked) if len(columns) > 1 else picked)))
    except (KeyError, TypeError):
        return [xxh3_128_digest("\x1f".join(to_text(row.get(name)) for name in columns).encode()) for row in rows]


class DigestGuard:
    def __init__(self, memory: DigestMemory | None, run_id: str, exempt: Collection[str] = ()) -> None:
        """The `exempt` streams are incremental: their positions keep rows from coming twice."""
        self._exempt = exempt
        self._column_sets = memory.column_sets(run_id) if memory else []
        self._sent = Bag(memory.digests(run_id)) if memory and self._column_sets else None
        self.has_history = self._sent is not None
        self._count = 0
        self._first = ""

    def check(self, page: Candidates, own: Columns) -> None:
        if not self._sent or page.stream in self._exempt:
            return
        for columns in [own, *(columns for columns in self._column_sets if columns != own)]:
            indexes = page.undecided()
            digests = digests_of([page.rows[index] for index in indexes], columns)
            for at in sorted(self._sent.take(digests)):
                page.pasts[indexes[at]], page.digests[indexes[at]] = SENT_BEFORE, digests[at]
                self._count += 1
                self._first = self._first or page.locate(indexes[at])

    def refusal(self) -> str | None:
        if not self._count:
            return None
        return (
            f"{self._count:,} of these rows were sent by an earlier run, or may have been "
            f"(the first: {self._first}), and the request is not idempotent."
        )


class KeyGuard:
    def __init__(self, job: Job, memory: KeyMemory | None, whole_input: bool) -> None:
        self._job, self._memory, self._whole_input = job, memory, whole_input
        schema = (
            "CREATE TABLE met (stream TEXT, key TEXT, place TEXT, digest BLOB, PRIMARY KEY (stream, key)) WITHOUT ROWID"
        )
        self._met = Sqlite(None, schema)
        self._withheld: dict[tuple[str, str], Row] = {}
        self._released: list[Row] = []

    def close(self) -> None:
        self._met.close()

    def add_met(self, rows: Iterable[Row | Result]) -> None:
        """Rows that this run took in before it was resumed."""
        values = [(row.stream, str(row.key), f"row {row.number}", row.digest) for row in rows]
        self._met.write(in_bulk(_MEET, values))

    def check(self, page: Candidates, invalid: Callable[[int, str], None]) -> None:
        undecided = page.undecided()
        for at in range(0, len(undecided), 1000):
            self._check_some(page, undecided[at : at + 1000], invalid)

    def _check_some(self, page: Candidates, indexes: list[int], invalid: Callable[[int, str], None]) -> None:
        keys, stream = [str(page.keys[index]) for index in indexes], page.stream
        marks, padded = among(keys)
        sql = f"SELECT key, place, digest FROM met WHERE stream = ? AND key IN ({marks})"
        met: dict[str, _Met] = {key: (place, digest) for key, place, digest in self._met.read(sql, (stream, *padded))}
        known = self._memory.find(stream, keys) if self._memory else {}
        for index, key in zip(indexes, keys, strict=True):
            if (earlier := met.get(key)) is None and key not in known:
                met[key] = (page.locate(index), page.digests[index])
            elif earlier and self._whole_input and not self._job.idempotent:
                why = f"the key '{key[:80]}' is also at {earlier[0]}. Make it unique, or remove one of the rows."
                invalid(index, why)
            else:
                met[key] = (page.locate(index), self._decide(page, index, earlier, known.get(key)))
        self._met.write(in_bulk(_MEET, [(stream, key, *found) for key, found in met.items()]))

    def _decide(self, page: Candidates, index: int, earlier: _Met | None, known: KnownKey | None) -> bytes | None:
        """For a key that this run or another has met. Gives the digest of the last request that this run has for it."""
        digest, to_send = page.digests[index], earlier[1] if earlier else None
        if earlier and (older := self._withheld.pop((page.stream, str(page.keys[index])), None)):
            self._released.append(replace(older, past=SUPERSEDED))
        if to_send:
            goes_again = self._whole_input or (self._job.idempotent and to_send != digest)
            past = NO_PAST if goes_again else REPEATED
        else:
            past = self._from_memory(known, digest) if known else NO_PAST
            if past is NO_PAST and known and self._withhold(page, index, known):
                return None
        if earlier and not past.verdict:
            past = replace(past, repeat=True)
        if past is not NO_PAST:
            page.pasts[index] = past
        return to_send if past.verdict else digest

    def _from_memory(self, known: KnownKey, digest: bytes) -> Past:
        if known.outcome == SUCCEEDED and known.digests.endswith(digest):
            return UNCHANGED
        progress = known.progress
        if known.outcome == UNKNOWN and not self._job.idempotent:
            return Past(STILL_UNKNOWN, progress)
        if not progress.applied or self._job.idempotent:
            return NO_PAST
        if len(self._job.steps) == 1:
            return Past(ALREADY_APPLIED)
        if known.outcome == FAILED:
            return halfway_past(progress, len(self._job.steps))
        return Past(progress=Progress(step_count=progress.step_count, applied=progress.applied))

    def _withhold(self, page: Candidates, index: int, known: KnownKey) -> bool:
        """An old version of a key's row waits: if a later row has the key too, this one must not undo it."""
        found_at = known.digests.find(page.digests[index], 0, len(known.digests) - DIGEST_BYTES)
        if not (known.repeats and self._whole_input and found_at >= 0):
            return False
        number = page.numbers[index] if page.numbers else 0
        row = Row(0, number, page.rows[index], page.keys[index], page.digests[index], page.stream)
        self._withheld[page.stream, str(row.key)] = row
        page.withheld.add(index)
        return True

    def finish(self) -> None:
        """The input has ended, so the rows that still wait are the latest of their keys after all."""
        self._released += self._withheld.values()
        self._withheld = {}

    def take_released(self) -> list[Row]:
        """The withheld rows whose fate has been decided since the last call."""
        released, self._released = self._released, []
        return released


def key_of(value: Any) -> Key:
    """A key as it is stored: text, or an integer of ordinary size. None if it is empty."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    text = value if type(value) is str else to_text(value) if value or value == 0 else ""
    return text if text and not text.isspace() else None
