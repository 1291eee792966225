"""Notices a 2xx reply that reports an error in its body, as GraphQL and Slack do."""

import re
from collections.abc import Collection

from rowferry.core.wire import Reply, Request
from rowferry.http.reply import body_of

ERROR_FIELDS = ("errors", "error", "ok", "success")
SHOWN_CHARACTERS = 400
_FLAGS = ("ok", "success")
_READINGS = {
    "fail": "it is an error, and nothing was applied",
    "succeed": "it does no harm",
    "unknown": "it may have been applied in part",
}
_READINGS_OF_A_PAGE = {
    "retry": "it may pass",
    "succeed": "it does no harm, and the page holds its rows",
    "skip": "there is nothing to read here",
}
_MAY_HOLD_ONE = re.compile(rb'"(?:errors?"\s*:(?!null|false|\[\]|"")|(?:ok|success)"\s*:\s*false)').search
"""Far quicker than parsing every reply."""


def error_in(request: Request, reply: Reply, fields: Collection[str]) -> str | None:
    """The top-level field that says so. One that the request itself holds is only an echo."""
    if not _MAY_HOLD_ONE(reply.body):
        return None
    for field in errors_of(body_of(reply), fields):
        if not re.search(rf'"{field}"\s*:|(^|&){field}='.encode(), request.body or b""):
            return field
    return None


def errors_of(value: object, fields: Collection[str]) -> list[str]:
    if not isinstance(value, dict):
        return []
    return [field for field in fields if (value.get(field) is False if field in _FLAGS else value.get(field))]


def in_words(owner: str, field: str, rules: str, text: str, is_page: bool = False) -> str:
    """`owner` is the name under which the job sees what holds the field."""
    condition = f"{owner}.{field} == false" if field in _FLAGS else f"{owner}.{field}"
    readings = _READINGS_OF_A_PAGE if is_page else _READINGS
    return "\n".join(
        [
            f"the reply claims success, but its `{field}` says otherwise: {text[:SHOWN_CHARACTERS]}",
            f"Say what it means in `{rules}`:",
            *(f"  - {{if: {condition}, then: {then}}}  # {meaning}" for then, meaning in readings.items()),
        ]
    )


def lacked_in_words(path: str, text: str) -> str:
    return (
        f"a rule refuses the reply only because it has no `{path}`, so the row may well have been applied: "
        f"{text[:SHOWN_CHARACTERS]}\nCorrect the rule, or write `{path} | default(false)` in it if that is meant."
    )
