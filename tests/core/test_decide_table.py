"""The table of `decide`, case by case, and what a result does to what is known of a row."""

import pytest

from rowferry.core import decide as cases
from rowferry.core.decide import SEND, Terms, decide
from rowferry.core.known import Known, Sending, after
from rowferry.core.retry import IDEMPOTENT, KEYED, UNSAFE
from rowferry.core.rows import FAILED, NOT_SENT, SUCCEEDED, UNKNOWN, History, Progress, Result, Verdict

SAME, OTHER = b"s" * 16, b"o" * 16
CREATED = Progress(step_count=1, applied=(0,))
HALFWAY = Progress(step=1, step_count=2, applied=(0,))
BOTH_STEPS = Progress(step_count=2, applied=(0, 1))
IN_FLIGHT = Progress(step_count=1, doubt_since=5.0)
WITH_KEY = Progress(step_count=1, doubt_since=5.0, idempotency_key="k")

PUT, POST, TWO_POSTS = Terms([IDEMPOTENT]), Terms([UNSAFE]), Terms([UNSAFE, UNSAFE])
PULLED_PUT, PULLED_POST = Terms([IDEMPOTENT], from_file=False), Terms([UNSAFE], from_file=False)


def known(outcome, progress=Progress(), identity="1:ada"):  # noqa: B008
    created_by = 1 if progress.applied else 0
    return Known(identity, b"", SAME, outcome, 1, created_by=created_by, in_doubt=outcome == UNKNOWN, progress=progress)


@pytest.mark.parametrize(
    ("case", "request_", "row", "in_this_run", "terms", "decision"),
    [
        (1, SAME, None, SAME, PUT, SEND),
        (2, SAME, None, SAME, PULLED_PUT, History(cases.REPEATED)),
        (2, SAME, None, SAME, PULLED_POST, History(cases.REPEATED)),
        (3, OTHER, None, SAME, PULLED_PUT, SEND),
        (3, OTHER, None, SAME, PULLED_POST, History(cases.REPEATED)),
        (4, SAME, None, None, PUT, SEND),
        (4, SAME, None, None, POST, SEND),
        (5, SAME, known(UNKNOWN, IN_FLIGHT), None, Terms([UNSAFE], retries_unknown=True), SEND),
        (5, SAME, known(UNKNOWN, HALFWAY), None, Terms([UNSAFE] * 2, retries_unknown=True), History(progress=HALFWAY)),
        (6, SAME, known(UNKNOWN, WITH_KEY), None, Terms([KEYED]), History(progress=WITH_KEY)),
        (6, OTHER, known(UNKNOWN, WITH_KEY), None, Terms([KEYED]), History(cases.STILL_UNKNOWN, WITH_KEY)),
        (7, SAME, known(UNKNOWN, IN_FLIGHT), None, PUT, SEND),
        (7, SAME, known(UNKNOWN, IN_FLIGHT), None, POST, History(cases.STILL_UNKNOWN, IN_FLIGHT)),
        (8, SAME, known(SUCCEEDED), None, PUT, History(cases.UNCHANGED)),
        (8, SAME, known(SUCCEEDED, CREATED), None, POST, History(cases.UNCHANGED)),
        (9, SAME, known(FAILED), None, PUT, SEND),
        (9, SAME, known(FAILED), None, POST, SEND),
        (10, SAME, known(FAILED, HALFWAY), None, TWO_POSTS, History(progress=HALFWAY)),
        (10, SAME, known(FAILED, HALFWAY), None, POST, History(cases.STEPS_CHANGED, HALFWAY)),
        (11, SAME, known(SUCCEEDED, CREATED, ".0.1"), None, PUT, SEND),
        (11, SAME, known(SUCCEEDED, CREATED, ".0.1"), None, POST, History(cases.UNCHANGED)),
        (12, OTHER, known(SUCCEEDED, CREATED), None, PUT, SEND),
        (12, OTHER, known(SUCCEEDED, CREATED), None, POST, History(cases.ALREADY_APPLIED)),
        (12, OTHER, known(SUCCEEDED, BOTH_STEPS), None, TWO_POSTS, History(progress=BOTH_STEPS)),
    ],
)
def test_each_case(case, request_, row, in_this_run, terms, decision):
    assert decide(request_, row, in_this_run, terms) == decision


def result(status, outcome=None, retries=0):
    verdict = outcome and Verdict(outcome, "a reason", "")
    return Result(1, 1, status, b"", OTHER, retries=retries, verdict=verdict, history=verdict and History())


@pytest.mark.parametrize(
    ("before", "then", "idempotent", "again_since", "created_by", "in_doubt"),
    [
        (None, result(200), False, 0, 2, False),
        (None, result(200), True, 0, 0, False),
        (None, result(201), True, 0, 2, False),
        (None, result(422, FAILED), False, 0, 0, False),
        (None, result(None, UNKNOWN), False, 0, 0, True),
        (known(SUCCEEDED, CREATED), result(200), True, 0, 1, False),
        (known(SUCCEEDED, CREATED), result(422, FAILED), True, 0, 1, False),
        (known(SUCCEEDED, CREATED), result(None, FAILED, NOT_SENT), False, 0, 1, False),
        (known(SUCCEEDED, CREATED), result(422, FAILED), False, 2, 0, False),
        (known(UNKNOWN, IN_FLIGHT), result(422, FAILED), True, 0, 0, True),
        (known(UNKNOWN, IN_FLIGHT), result(200), True, 0, 1, False),
    ],
)
def test_only_again_takes_back_what_was_applied(before, then, idempotent, again_since, created_by, in_doubt):
    now = after(before, "1:ada", then, Sending(2, 1, idempotent, again_since))
    assert (now.created_by, now.in_doubt) == (created_by, in_doubt)
