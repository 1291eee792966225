"""A row on its way: in a block of the spool, in a slot of the window, and as a result in the journal."""

from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS
from rowferry.core.values import Record, from_json_lines, to_json, to_json_lines

Outcome = Literal["succeeded", "failed", "unknown", "skipped"]
SUCCEEDED: Final = "succeeded"
FAILED: Final = "failed"
UNKNOWN: Final = "unknown"
SKIPPED: Final = "skipped"

NOT_SENT: Final = -1
"""As a result's `retries`."""

BAD_COLUMN: Final = "bad_column"
"""The classification of a row that was applied, and whose output could not be built."""

Key = str | int | None
Columns = list[str] | None
"""What a row's digest is taken over. None is the whole row."""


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
    idempotency_key: str = ""
    key_covers: bytes = b""
    """A digest of the step and the requests of the rows that the idempotency key was made for."""
    reply: bytes = b""
    """This step's reply, which the job could not judge. It is judged again in place of a request."""
    answer: bytes = b""
    """What the last step's success gave, if an output column could not be built from it. Nothing is left to send."""

    @property
    def has_kept(self) -> bool:
        return bool(self.reply or self.answer)


FRESH = Progress()


def without_key(progress: Progress) -> Progress:
    """Once a request has been answered, a server would only repeat that answer to its idempotency key."""
    return replace(progress, idempotency_key="", key_covers=b"")


class Verdict(Struct, frozen=True, omit_defaults=True):
    """An outcome other than success, and its reason."""

    outcome: Outcome
    classification: str
    error: str
    status: int | None = None
    retryable: bool = False


class History(Struct, frozen=True, omit_defaults=True):
    """What is known of a row before it is sent. A new row has none."""

    verdict: Verdict | None = None
    """Its result is already decided, so it is not sent."""
    progress: Progress = FRESH
    identity: str = ""
    """What the store knows it by, if that does not follow from its key."""
    corrects: tuple[str, int] | None = None
    """The identity and occurrence of the failed row that it is a correction of, under another key."""
    malformed: bool = False
    """It is invalid for a fault of the input, which no edit of the job can mend."""
    occurrence: int = 0
    """How many earlier rows of the input have the same key."""
    previous: tuple[Outcome, str] | None = None
    """The outcome and cause of the result, in this same run, that `--retry` replaces."""
    mends: bool = False
    """It stands for a row that failed or is unknown."""
    retried: bool = False
    from_run: str | None = None
    """For a row that `--retry` has brought from an earlier run: that run, in which it got its number."""
    exported_number: int | None = None


NO_HISTORY = History()


class Row(Struct, gc=False):
    seq: int
    """Its place in the lane's spool. Never reused: a row that is retried gets a new one."""
    number: int
    data: Record
    key: Key
    content: bytes
    """A digest of the columns that are sent."""
    request: bytes
    """A digest of its requests. Empty for a row with no key whose requests only copy its columns."""
    stream: str
    context: bytes = b""
    """The parent and the window that it was read for, as JSON, if the job needs them for its rows."""
    history: History = NO_HISTORY


class Receipt(Struct, array_like=True):
    """What the store is to note of a block once it is in a file or a table."""

    target: str
    columns: Columns
    digests: bytes
    """One for each row, where the target has no key by which to tell a row that comes again."""
    mended: list[str] = []
    """The identities of the invalid rows that these are the corrections of."""


class Block(Struct, kw_only=True, omit_defaults=True):
    """Rows of one stream with the half-open range [start, stop) of sequence numbers."""

    stream: str
    size: int
    lines: bytes
    """The rows, as JSON lines. For a job with no request they are as the output will hold them."""
    as_read: bytes | None = None
    """The rows before `output.columns` shaped them, if they cannot be read again. Empty if they are `lines`."""
    context: bytes = b""
    start: int = 0
    numbers: list[int] | None = None
    """None has the store number the rows."""
    offsets: list[int] | None = None
    """Where such rows stood in the block that this one is a part of."""
    keys: list[Key] | None = None
    contents: list[bytes] | None = None
    requests: list[bytes] | None = None
    histories: dict[int, History] = {}
    receipt: Receipt | None = None
    filtered: int = 0
    unchanged: int = 0
    dropped: int = 0
    """These three count rows that intake left out, and that need no result of their own."""
    replaced: int = 0
    """How many of its rows take the place of an earlier one of this run in a table."""

    @property
    def stop(self) -> int:
        return self.start + self.size

    def select(self, indexes: Sequence[int], lines: bytes) -> "Block":
        """A part of a block of rows to send. `lines` are those of the part."""
        part = Block(stream=self.stream, size=len(indexes), lines=lines, context=self.context)
        part.replaced = self.replaced if 0 in indexes else 0
        part.offsets = None if self.numbers else list(indexes)
        for name in _PER_ROW:
            if values := getattr(self, name):
                setattr(part, name, [values[at] for at in indexes])
        if self.histories:
            part.histories = {new: self.histories[old] for new, old in enumerate(indexes) if old in self.histories}
        return part

    def rows(self) -> list[Row]:
        seqs = range(self.start, self.stop)
        rows = list(
            map(
                Row,
                seqs,
                self.numbers or seqs,
                from_json_lines(self.lines),
                self.keys or repeat(None),
                self.contents or repeat(b""),
                self.requests or repeat(b""),
                repeat(self.stream),
                repeat(self.context),
            )
        )
        for index, history in self.histories.items():
            rows[index].history = history
        return rows


_PER_ROW = ("numbers", "keys", "contents", "requests")


def joined(blocks: list[Block]) -> Iterator[Block]:
    """The same rows in the same order, with small neighbours that are alike made into one block."""
    group: list[Block] = []
    rows = size = 0
    for block in blocks:
        if not block.size:
            continue
        is_full = rows + block.size > PAGE_ROWS or size + len(block.lines) > PAGE_BYTES
        if group and (is_full or not _alike(group[-1], block)):
            yield _join(group)
            group, rows, size = [], 0, 0
        group.append(block)
        rows += block.size
        size += len(block.lines)
    if group:
        yield _join(group)


def _alike(one: Block, other: Block) -> bool:
    if one.histories or other.histories or one.numbers or other.numbers:
        return False
    return _kind(one) == _kind(other)


def _kind(block: Block) -> tuple[object, ...]:
    receipt = block.receipt and (block.receipt.columns,)
    return block.stream, block.context, not block.keys, not block.contents, not block.requests, receipt


def _join(blocks: list[Block]) -> Block:
    first = blocks[0]
    if len(blocks) == 1:
        return first
    whole = Block(stream=first.stream, size=sum(block.size for block in blocks), lines=b"", context=first.context)
    whole.lines = b"".join([block.lines for block in blocks])
    whole.replaced = sum(block.replaced for block in blocks)
    if first.as_read is not None:
        whole.as_read = b"".join([block.as_read or b"" for block in blocks])
    for name in _PER_ROW:
        if getattr(first, name):
            setattr(whole, name, [value for block in blocks for value in getattr(block, name)])
    if receipts := [block.receipt for block in blocks if block.receipt]:
        digests = b"".join(receipt.digests for receipt in receipts)
        mended = [identity for receipt in receipts for identity in receipt.mended]
        whole.receipt = Receipt(receipts[0].target, receipts[0].columns, digests, mended)
    return whole


def alike_rows(rows: list[Row]) -> Iterator[list[Row]]:
    """The rows in their order, in groups that can each be one block."""
    for _, group in groupby(rows, lambda row: (row.stream, row.context)):
        same = list(group)
        for at in range(0, len(same), PAGE_ROWS):
            yield same[at : at + PAGE_ROWS]


def block_of(rows: list[Row]) -> Block:
    """Rows that are alike, packed for the spool."""
    return Block(
        stream=rows[0].stream,
        size=len(rows),
        lines=to_json_lines([row.data for row in rows]),
        context=rows[0].context,
        numbers=[row.number for row in rows],
        keys=[row.key for row in rows],
        contents=[row.content for row in rows],
        requests=[row.request for row in rows],
        histories={index: row.history for index, row in enumerate(rows) if row.history is not NO_HISTORY},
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
    content: bytes
    request: bytes = b""
    key: Key = None
    stream: str = ""
    retries: int = 0
    """Attempts after the first, or NOT_SENT."""
    output: bytes | None = None
    verdict: Verdict | None = None
    """None for a success."""
    history: History | None = None
    data: bytes | None = None
    """The row itself, if it failed or is unknown, or if its answer is kept."""
    context: bytes = b""
    answer: bytes = b""
    """What its success gave, kept while some output column has never had a value."""
    proves: tuple[str, ...] = ()
    """The output columns to which it is the first to give a value."""

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome if self.verdict else SUCCEEDED

    @property
    def was_sent(self) -> bool:
        return self.retries != NOT_SENT


def troubled(verdict: Verdict | None) -> bool:
    """Whether the row failed or is unknown."""
    return verdict is not None and verdict.outcome != SKIPPED


def result_of(row: Row, verdict: Verdict, retries: int, history: History) -> Result:
    result = Result(row.seq, row.number, verdict.status, row.content, row.request, row.key, row.stream, retries)
    result.verdict, result.history = verdict, history
    if troubled(verdict):
        result.data, result.context = to_json(row.data), row.context
    return result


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
    receipts: list[Receipt] = []
    loads: dict[str, tuple[int, int]] = {}
    """For each stream, its share of `loaded`, and how many of those rows replaced an earlier one."""

    @property
    def bears_on_trouble(self) -> bool:
        """Whether it changes which rows are failed or unknown."""
        if any(receipt.mended for receipt in self.receipts):
            return True
        return any(troubled(each.verdict) or each.history.mends for each in self.results if each.history)
