"""What one attempt came to."""

from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core import retry, wire
from rowferry.core.errors import RowError
from rowferry.core.protocols import Clock
from rowferry.core.rate_headers import is_quota_spent, retry_after
from rowferry.core.retry import Policy, Rule
from rowferry.core.rows import FAILED, SKIPPED, UNKNOWN, Outcome, Unit, Verdict
from rowferry.core.wire import NoReply, Reply, Request
from rowferry.http.hidden_errors import error_in, in_words, lacked_in_words
from rowferry.http.limiter import Gate
from rowferry.http.oauth2 import OAuth2
from rowferry.http.reply import fill_names, text_of

MAX_ERROR_LENGTH = 1000
REDIRECT = "redirect"

_REPEAT_ADVICE = " It may have been applied. If it is safe to send twice, set `idempotent: true`"


class Endpoint(Struct, kw_only=True):
    """What is the same for every use of one request of a job."""

    name: str
    risk: str
    rules: Sequence[Rule] = ()
    per_second: float | None = None
    gate: Gate | None = None
    """Set when every request goes to one origin."""
    oauth2: OAuth2 | None = None
    reply_names: Collection[str] = ()
    """The parts of a reply that the job uses."""
    check: Callable[[dict[str, Any]], str | None] | None = None
    """Says what is wrong with a reply that claims success, so that it is tried again."""
    credential_headers: Sequence[str] = ()
    error_fields: Collection[str] = ()
    """Those of ERROR_FIELDS that the job leaves unread, and that would so go unnoticed."""
    key_lasts_seconds: float = 0
    has_succeeded: Callable[[], bool] = lambda: True
    """Until then, the job's rules may be misspelt."""


class Refusal(Struct):
    verdict: Verdict
    action: str
    by_rule: bool = False
    reply: Reply | None = None
    """The reply, if it is the job that failed to make sense of it."""


class Trouble(Struct):
    """An attempt that did not succeed."""

    action: str
    classification: str
    error: str
    reply: Reply | None = None
    wait: float | None = None
    by_rule: bool = False
    kind: str = ""


def judge(
    endpoint: Endpoint, request: Request, reply: Reply, names: dict[str, Any], unit: Unit, policy: Policy, clock: Clock
) -> Trouble | None:
    """None for a success."""
    status = reply.status
    if 300 <= status < 400 and request.method in ("GET", "HEAD") and reply.headers.get("location"):
        return Trouble(REDIRECT, retry.classify(status), "The redirects lead nowhere.", reply)
    if endpoint.reply_names:
        fill_names(names, reply, endpoint.reply_names)
        names["now"] = int(clock.wall())
    rule_fault = ""
    try:
        if endpoint.rules and (rule := retry.first_match(endpoint.rules, status, names)):
            if rule.then != retry.SUCCEED and 200 <= status < 300 and _is_cut_off(reply, names):
                return Trouble(retry.DOUBT, "bad_reply", f"The reply is not whole JSON: {_describe(reply)}", reply)
            if 200 <= status < 300 and not endpoint.has_succeeded() and (path := rule.lacks(names)):
                return Trouble(retry.UNJUDGED, "bad_reply", lacked_in_words(path, _describe(reply)), reply)
            return None if rule.then == retry.SUCCEED else _by_rule(rule, reply, names, policy, clock)
    except RowError as error:
        rule_fault = f"A rule could not be applied: {error} "
        if 200 <= status < 300:  # any other status speaks for itself
            return Trouble(retry.MAYBE_APPLIED, "rule_error", rule_fault.strip(), reply)
    if 200 <= status < 300 and status not in policy.statuses:
        if endpoint.error_fields and (field := _hidden_error(endpoint, request, reply, names)):
            why = in_words("body", field, f"{endpoint.name}.rules", _describe(reply), is_page=bool(endpoint.check))
            return Trouble(retry.UNJUDGED, "bad_reply", why, reply)
        fault = endpoint.check and endpoint.check(names)
        return Trouble(retry.DOUBT, "bad_reply", fault, reply) if fault else None
    if status == 404 and request.method == "DELETE" and unit.progress.doubt_since is not None:
        return None
    wait = retry_after(reply.headers, clock.wall())
    action = policy.for_status(status, wait is not None)
    if status == 403 and (wait is not None or is_quota_spent(reply.headers, clock.wall())):
        action = retry.THROTTLE
    elif status == 409 and endpoint.risk == retry.KEYED and unit.progress.doubt_since is not None:
        action = retry.DOUBT  # the attempt that is in doubt may still be at work under this key
    wait = wait if policy.respect_retry_after and action != retry.THROTTLE else None
    return Trouble(action, retry.classify(status), rule_fault + _describe(reply), reply, wait)


def _hidden_error(endpoint: Endpoint, request: Request, reply: Reply, names: dict[str, Any]) -> str | None:
    if "body" in endpoint.reply_names:  # it is parsed already, so a large one need not be searched
        body = names["body"]
        if type(body) is not dict or body.keys().isdisjoint(endpoint.error_fields):
            return None
    return error_in(request, reply, endpoint.error_fields)


def _is_cut_off(reply: Reply, names: dict[str, Any]) -> bool:
    """To a rule, every field of such a body is missing, which says nothing of what the server did."""
    is_json = "json" in (reply.headers.get("content-type") or "")
    return is_json and isinstance(names.get("body"), str) and reply.body.lstrip().startswith((b"{", b"["))


def _by_rule(rule: Rule, reply: Reply, names: dict[str, Any], policy: Policy, clock: Clock) -> Trouble:
    classification = "rule" if 200 <= reply.status < 300 else retry.classify(reply.status)
    message, wait = rule.outcome(names)
    if wait is None and rule.then == retry.RETRY and policy.respect_retry_after:
        wait = retry_after(reply.headers, clock.wall())
    return Trouble(rule.then, classification, message or _describe(reply), reply, wait, by_rule=True)


def refusal_for(trouble: Trouble, endpoint: Endpoint, unit: Unit, masked_error: str) -> Refusal:
    action, advice = trouble.action, ""
    outcome: Outcome = SKIPPED if action == retry.SKIP else FAILED
    if outcome == FAILED and unit.progress.doubt_since is not None and endpoint.risk != retry.IDEMPOTENT:
        outcome, action = UNKNOWN, retry.MAYBE_APPLIED
    elif trouble.by_rule and action == retry.MAYBE_APPLIED:
        outcome = UNKNOWN
    status = trouble.reply.status if trouble.reply else None
    if trouble.action == retry.DOUBT and endpoint.risk == retry.UNSAFE:
        advice = _REPEAT_ADVICE + (
            f"; if {status} means that it was not, list it in `retry.statuses`." if status else "."
        )
    error = masked_error[: MAX_ERROR_LENGTH - len(advice)] + advice
    retryable = trouble.action in (retry.RETRY, retry.DOUBT)
    refusal = Refusal(Verdict(outcome, trouble.classification, error, status, retryable), action, trouble.by_rule)
    if trouble.action == retry.UNJUDGED or trouble.classification == "rule_error":
        refusal.action, refusal.reply = trouble.action, trouble.reply
    return refusal


def without_reply(error: NoReply) -> Trouble:
    classification = {wire.TIMED_OUT: "timeout_error", wire.TOO_LARGE: "bad_reply"}.get(error.kind, "network_error")
    return Trouble(retry.without_reply(error.kind), classification, str(error), kind=error.kind)


def _describe(reply: Reply) -> str:
    if 300 <= reply.status < 400:
        return f"HTTP {reply.status}: redirected to {reply.headers.get('location')}. Put the new address in the job."
    phrase = next((status.phrase for status in HTTPStatus if status == reply.status), "")
    return text_of(replace(reply, body=reply.body[:100_000])).strip() or f"HTTP {reply.status} {phrase}".strip()
