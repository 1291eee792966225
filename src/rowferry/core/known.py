"""What the store knows of a row, and how a result changes that.

A row's *identity* is text. With a key it is the key behind a short prefix, which stands for the stream and the key's
expression: `1:ada@example.com`. With none it is the lane and the place in the spool that the row first had, `.0.5312`,
and the row is found again by its digests.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from rowferry.core.rows import FRESH, SKIPPED, SUCCEEDED, UNKNOWN, Key, Progress, Result, without_key

KEYLESS = "."
DIGEST_BYTES = 16
LONGEST_KEY = 200
KEPT_REQUESTS = 64
"""How many versions of a repeated key are recognised as sent."""

ALREADY_SENT = "already_sent"
"""The classification of a row that is skipped because it is just as it was delivered."""

_ONLY_STEP_APPLIED = Progress(step_count=1, applied=(0,))


class Known(Struct, gc=False):
    identity: str
    content: bytes = b""
    requests: bytes = b""
    """The digest of its last request. For a key that stands on several rows, of the last few, the latest last."""
    outcome: str = SKIPPED
    run: int = 0
    """The run that last sent it."""
    number: int = 0
    occurrence: int = 0
    last_seen: int = 0
    created_by: int = 0
    """The run whose request made it: one that is not idempotent, or was answered with 201. Zero for none."""
    in_doubt: bool = False
    """A request that must not go twice may have been applied."""
    progress: Progress = FRESH

    @property
    def is_keyless(self) -> bool:
        return self.identity.startswith(KEYLESS)

    @property
    def may_be_applied(self) -> bool:
        return bool(self.created_by) or self.in_doubt


class Sending(Struct):
    """What folding a result needs to know of the run that gave it."""

    run: int
    step_count: int
    idempotent: bool
    again_since: int
    """What was sent before this run counts for nothing, as the user has said `--again`."""


def keyed_identity(prefix: str, key: Key) -> str:
    text = str(key)
    if len(text) > LONGEST_KEY or "\0" in text:  # PostgreSQL can index neither
        return f"{prefix}#{xxh3_128_hexdigest(text.encode())}"
    return prefix + text


def keyed_identities(prefix: str, keys: Sequence[Key]) -> list[str]:
    texts = list(map(str, keys))
    if texts and (max(map(len, texts)) > LONGEST_KEY or "\0" in "".join(texts)):
        return [keyed_identity(prefix, text) for text in texts]
    return [prefix + text for text in texts]


def keyless_identity(lane: int, seq: int) -> str:
    return f"{KEYLESS}{lane}.{seq}"


def after(known: Known | None, identity: str, result: Result, sending: Sending) -> Known | None:
    """What is known of a row once it has this result. None for a row that has never been sent."""
    if not result.was_sent:
        return known and _after_skipping(known, identity, result, sending)
    if known and known.run < sending.again_since:
        known = None
    new = Known(identity, result.content, result.request, SUCCEEDED, sending.run, result.number, 0, sending.run)
    if history := result.history:
        new.occurrence = history.occurrence
        new.progress = history.progress
        _note_outcome(new, result, sending)
    if not result.verdict and sending.step_count == 1:
        if not sending.idempotent:
            new.progress = _ONLY_STEP_APPLIED
        elif result.status == 201:
            new.created_by = sending.run
    if new.progress.applied:
        new.created_by = sending.run
    if known:
        _keep_what_was_applied(new, known, sending)
    return new


def before_correction(known: Known, result: Result) -> Known | None:
    """A keyless row that was corrected halfway may still stand in the input as it was. That must not start afresh."""
    if not (known.is_keyless and known.created_by) or known.content == result.content:
        return None
    identity, applied = f"{known.identity}~{known.content.hex()[:8]}", known.progress.applied
    progress = Progress(step_count=known.progress.step_count, applied=applied)
    return replace(known, identity=identity, outcome=SKIPPED, in_doubt=False, progress=progress)


def _note_outcome(new: Known, result: Result, sending: Sending) -> None:
    new.outcome = result.outcome
    new.in_doubt = new.outcome == UNKNOWN and not sending.idempotent
    progress = new.progress
    if progress.has_kept:
        return
    if new.outcome == SKIPPED or not (new.in_doubt or progress.applied):
        # It will start from its first step, so only what must not be repeated is worth keeping.
        new.progress = Progress(step_count=progress.step_count, applied=progress.applied) if progress.applied else FRESH
    elif not new.in_doubt:
        new.progress = without_key(progress)


def _after_skipping(known: Known, identity: str, result: Result, sending: Sending) -> Known:
    new = replace(known, identity=identity, last_seen=sending.run)
    if result.verdict and result.verdict.classification == ALREADY_SENT:
        # It was recognised, perhaps by the digests of an earlier job. From now on this job's will do.
        new.content = result.content
        new.requests = known.requests[:-DIGEST_BYTES] + result.request
    elif new.is_keyless != known.is_keyless:
        new.content = b""  # a digest of the other kind
    return new


def _keep_what_was_applied(new: Known, known: Known, sending: Sending) -> None:
    """What was applied only grows: a PUT, or a failure, does not undo the POST before it."""
    new.created_by = known.created_by or new.created_by
    if known.progress.applied and not new.progress.applied and not (new.in_doubt or new.progress.has_kept):
        new.progress = replace(known.progress, reply=b"", answer=b"")
    if known.in_doubt and sending.idempotent:
        if new.outcome == SUCCEEDED:  # so it exists now, whichever request made it
            new.created_by = new.created_by or known.run
        else:
            new.in_doubt, new.progress = True, known.progress
    if new.occurrence or known.occurrence:
        new.requests = (known.requests + new.requests)[-KEPT_REQUESTS * DIGEST_BYTES :]
