"""Whether a row is sent. Every row enters the spool through `decide`: from the input, an export, `--retry`, or the
spool itself after an edit.

The theory is short. A request that is idempotent may always go again, so it is skipped only to save work. One that is
not may go only if the store is sure that the row was never applied, or if the user has asked. The first case that
fits decides:

    the row                                            idempotent           not idempotent
    ------------------------------------------------   ------------------   ---------------------------------
    1  this run has its key already, from a file       send, after that     (invalid before it gets here)
    2  ... from a server, with the same request        skip                 skip
    3  ... from a server, with another request         send, after that     skip
    4  is new                                          send                 send
    5  has a kept reply                                judge it, or send    judge it again
    6  is in doubt, and `--retry unknown` was given    send                 go on from that step
    7  is in doubt, and has its idempotency key        send                 go on with that key, if unchanged
    8  is in doubt                                     send                 stays unknown
    9  has a key, succeeded, and is unchanged          skip                 skip
    10 was never applied                               send                 send
    11 applied some steps, and then failed             send                 go on after them, if they are the same
    12 was applied, and has no key                     send                 skip, and `run` asks first
    13 was applied, and has changed                    send                 send only the idempotent steps
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.known import ALREADY_SENT, Known
from rowferry.core.retry import IDEMPOTENT, KEYED
from rowferry.core.rows import FAILED, FRESH, NO_HISTORY, SKIPPED, SUCCEEDED, UNKNOWN, History, Progress, Verdict

SEND = NO_HISTORY
UNCHANGED = Verdict(SKIPPED, ALREADY_SENT, "Already delivered, and unchanged since.")
FILTERED = Verdict(SKIPPED, "filtered", "input.where is false for this row.")
SUPERSEDED = Verdict(SKIPPED, "superseded", "A later row with the same key has been sent.")
REPEATED = Verdict(SKIPPED, "repeated_key", "The source gave this key before, in this run.")
ALREADY_APPLIED = Verdict(
    SKIPPED,
    "already_applied",
    "This row has changed, but it was already applied and the request is not idempotent. To update, use PUT or "
    "PATCH with `idempotent: true`.",
)
STILL_UNKNOWN = Verdict(UNKNOWN, "unknown_before", "An earlier run may have applied this row. It was not sent again.")
STEPS_CHANGED = Verdict(
    FAILED,
    "steps_changed",
    "An earlier run applied some of this row's steps, and steps have been added or removed since, so it is not known "
    "which are left. Put the steps back to finish it, or use --again to send them all.",
)


class Terms(Struct):
    """What is the same for every row of a run."""

    risks: Sequence[str]
    """For each step, the risk of sending it twice."""
    from_file: bool = True
    """The input is read whole before anything is sent, so a repeated key is meant, and no page that came twice."""
    retries_unknown: bool = False

    @property
    def idempotent(self) -> bool:
        return all(risk == IDEMPOTENT for risk in self.risks)


def decide(request: bytes, known: Known | None, in_this_run: bytes | None, terms: Terms) -> History:
    """`request` is the row's digest, and `in_this_run` that of the last row with its key which this run will send."""
    if in_this_run is not None:
        is_next_version = terms.from_file or (terms.idempotent and request != in_this_run)
        return SEND if is_next_version else History(REPEATED)
    if known is None:
        return SEND
    is_unchanged = bool(request) and known.requests.endswith(request)
    if _can_use_kept(known, is_unchanged or (known.is_keyless and not request), terms):
        return History(progress=replace(known.progress, retries=0, doubt_since=None))
    if known.progress.has_kept:
        known = replace(known, progress=replace(known.progress, reply=b"", answer=b""))
    if known.in_doubt and not terms.idempotent:
        return _in_doubt(known.progress, is_unchanged, terms)
    if is_unchanged and known.outcome == SUCCEEDED and not known.is_keyless:
        return History(UNCHANGED)
    if terms.idempotent or not known.created_by:
        return SEND
    progress = known.progress
    if progress.step:
        return _going_on(progress, terms)
    if known.is_keyless:
        return History(UNCHANGED)
    if len(terms.risks) == 1:
        return History(ALREADY_APPLIED)
    # A row that a PUT made has no list of steps. Any list for other steps than these stops at the first unsafe one.
    return History(progress=progress if progress.applied else Progress(step_count=1, applied=(0,)))


def _can_use_kept(known: Known, is_unchanged: bool, terms: Terms) -> bool:
    """The reply speaks of the request as it was. One that has changed goes anew if it can."""
    has_same_steps = known.progress.step_count == len(terms.risks)
    return known.progress.has_kept and has_same_steps and (is_unchanged or not terms.idempotent)


def _in_doubt(progress: Progress, is_unchanged: bool, terms: Terms) -> History:
    has_key = (
        is_unchanged and bool(progress.idempotency_key) and KEYED in terms.risks[progress.step : progress.step + 1]
    )
    if terms.retries_unknown:
        if progress.applied or has_key:
            return _going_on(progress, terms)
        return SEND
    if has_key and progress.doubt_since is not None:
        return History(progress=replace(progress, retries=0))
    return History(STILL_UNKNOWN, progress)


def _going_on(progress: Progress, terms: Terms) -> History:
    if progress.applied and progress.step_count != len(terms.risks):
        return History(STEPS_CHANGED, progress)
    progress = replace(progress, retries=0, doubt_since=None)
    return SEND if progress == FRESH else History(progress=progress)
