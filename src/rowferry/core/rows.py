"""A row on its way: in a block, in a slot of the window, and as a result. The array-like types are stored."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Final, Literal

from msgspec import Struct

from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS
from rowferry.core.values import Record, from_json_lines, to_json, to_json_lines

Outcome = Literal["succeeded", "failed", "unknown", "skipped"]
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
UNKNOWN: Final = "unknown"
SKIPPED: Final = "skipped"

Key = str | int | None


class Progress(Struct, frozen=True, omit_defaults=True):
    """How far a row or batch has come."""

    step: int = 0
    step_count: int = 0
    applied: tuple[int, ...] = ()
    """The steps that are not idempotent and have succeeded. They are never sent again."""
    bodies: str = ""
    """The named steps' replies, as JSON with credentials concealed."""
    retries: int = 0
    doubt_since: float | None = None
    """When an attempt at this step that may have been applied was first sent."""
    round: int = 0
    """How often the batch has gone again with just the items that asked for it."""
    batch: int = 0
    """Rows that must stay one batch share a number here. Zero for rows that may join any."""
    batch_size: int = 0
    batch_index: int = 0


FRESH = Progress()


class Verdict(Struct, frozen=True, omit_defaults=True):
    """An outcome other than success, and its reason."""

    outcome: Outcome
    classification: str
    error: str
    status: int | None = None
    retryable: bool = False


class Past(Struct, frozen=True, omit_defaults=True):
    """What is known of a row before it is sent. Most rows have none."""

    verdict: Verdict | None = None
    """Its result is already decided, so it is not sent."""
    progress: Progress = FRESH
    previous: tuple[Outcome, str] | None = None
    """The outcome and cause of the result that `--retry` replaces."""
    generation: int = 0
    """Part of the idempotency key: `--retry failed` raises it."""
    exported_number: int | None = None
    repeat: bool = False
    """An earlier row of the input has the same key."""


NO_PAST = Past()


class Row(Struct, gc=False):
    seq: int
    """Its place in the lane's spool. Never reused: a row that is retried gets a new one."""
    number: int
    data: Record
    key: Key
    digest: bytes
    stream: str
    past: Past = NO_PAST


class Block(Struct, kw_only=True):
    """Rows of one stream with the half-open range [start, stop) of sequence numbers."""

    stream: str
    size: int
    lines: bytes
    """The rows, as JSON lines."""
    start: int = 0
    numbers: list[int] | None = None
    """None has the store number the rows."""
    offsets: list[int] | None = None
    """Where such rows stood in the block that this one is a part of."""
    keys: list[Key] | None = None
    digests: list[bytes] | None = None
    pasts: dict[int, Past] = {}
    left_out: int = 0
    """Rows that intake skipped and that need no result of their own."""

    @property
    def stop(self) -> int:
        return self.start + self.size

    def select(self, indexes: Sequence[int], lines: list[bytes]) -> "Block":
        """A part of it. `lines` are its own, split."""
        per_row = {name: getattr(self, name) for name in ("numbers", "keys", "digests")}
        return Block(
            stream=self.stream,
            size=len(indexes),
            lines=b"".join([lines[at] for at in indexes]),
            offsets=None if self.numbers else list(indexes),
            pasts={new: self.pasts[old] for new, old in enumerate(indexes if self.pasts else ()) if old in self.pasts},
            **{name: [values[at] for at in indexes] for name, values in per_row.items() if values},  # type: ignore[arg-type]
        )

    def rows(self) -> list[Row]:
        seqs = range(self.start, self.stop)
        keys, digests = self.keys or repeat(None), self.digests or repeat(b"")
        rows = list(
            map(Row, seqs, self.numbers or seqs, from_json_lines(self.lines), keys, digests, repeat(self.stream))
        )
        for index, past in self.pasts.items():
            rows[index].past = past
        return rows


def joined(blocks: list[Block]) -> Iterator[Block]:
    """The same rows in the same order, with small neighbours that are alike made into one block."""
    run: list[Block] = []
    rows = size = 0
    for block in blocks:
        rows, size = rows + block.size, size + len(block.lines)
        if run and (rows > PAGE_ROWS or size > PAGE_BYTES or not _alike(run[-1], block)):
            yield _join(run)
            run, rows, size = [], block.size, len(block.lines)
        run.append(block)
    if run:
        yield _join(run)


def _alike(one: Block, other: Block) -> bool:
    if one.pasts or other.pasts or one.numbers or other.numbers:
        return False
    return (one.stream, not one.keys, not one.digests) == (other.stream, not other.keys, not other.digests)


def _join(blocks: list[Block]) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    return Block(
        stream=first.stream,
        size=sum(block.size for block in blocks),
        lines=b"".join([block.lines for block in blocks]),
        keys=[key for block in blocks for key in block.keys or ()] or None,
        digests=[digest for block in blocks for digest in block.digests or ()] or None,
    )


def block_of(rows: list[Row]) -> Block:
    """Rows of one stream, packed again for the spool."""
    return Block(
        stream=rows[0].stream,
        size=len(rows),
        lines=to_json_lines([row.data for row in rows]),
        numbers=[row.number for row in rows],
        keys=[row.key for row in rows],
        digests=[row.digest for row in rows],
        pasts={index: row.past for index, row in enumerate(rows) if row.past is not NO_PAST},
    )


class Unit(Struct, gc=False, eq=False):
    """What one slot of the window works on: a row, or a batch."""

    rows: list[Row]
    progress: Progress = FRESH
    intent: bool = False
    """Its next attempt is on disk, so the request may leave."""
    in_flight: bool = False
    active: bool = False
    """It has had a permit, so a stop lets it finish."""
    wake_at: float = 0.0
    patient: bool = False
    """It waits in a throttle or a poll."""
    done: bool = False
    after: "list[Unit] | None" = None
    """Units with the same keys, which must finish first."""


class Result(Struct, array_like=True, omit_defaults=True, gc=False):
    seq: int
    number: int
    status: int | None
    digest: bytes
    key: Key = None
    retries: int = 0
    """Attempts after the first; -1 for a row that was not sent."""
    output: bytes | None = None
    verdict: Verdict | None = None
    """None for a success."""
    past: Past | None = None
    stream: str = ""
    data: bytes | None = None
    """The row itself, kept aside if it failed or is unknown."""

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome if self.verdict else SUCCEEDED


def troubled(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.outcome != SKIPPED


def result_of(row: Row, verdict: Verdict, retries: int, past: Past) -> Result:
    data = to_json(row.data) if troubled(verdict) else None
    return Result(
        row.seq, row.number, verdict.status, row.digest, row.key, retries, None, verdict, past, row.stream, data
    )


class Mark(Struct, array_like=True):
    """Where a unit stands. It replaces whatever the journal said of these rows before."""

    seqs: list[int]
    progress: Progress
    open: bool
    """A request may have left."""


class Entry(Struct, array_like=True):
    """One commit to the journal. Its parts apply in this order."""

    at: float
    marks: list[Mark] = []
    intents: list[list[int]] = []
    """Short for open marks with fresh progress, which nearly all are."""
    results: list[Result] = []
    loaded: int = 0
    """Rows written to a file or table, which have no results of their own."""
