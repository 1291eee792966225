"""Notices a 2xx reply that reports an error in its body, as GraphQL and Slack do."""

import re
from collections.abc import Collection

from rowferry.core.wire import Reply, Request
from rowferry.http.reply import body_of

ERROR_FIELDS = ("errors", "error", "ok", "success")
SHOWN_CHARACTERS = 400
_FLAGS = ("ok", "success")
_MAY_HOLD_ONE = re.compile(rb'"(?:errors?"\s*:(?!null|false|\[\]|"")|(?:ok|success)"\s*:\s*false)').search
"""Far quicker than parsing every reply."""


def error_in(request: Request, reply: Reply, fields: Collection[str]) -> str | None:
    """The top-level field that says so. One that the request itself holds is only an echo."""
    if not _MAY_HOLD_ONE(reply.body):
        return None
    body = body_of(reply)
    for field in fields if isinstance(body, dict) else ():
        is_error = body.get(field) is False if field in _FLAGS else bool(body.get(field))
        if is_error and not re.search(rf'"{field}"\s*:|(^|&){field}='.encode(), request.body or b""):
            return field
    return None


def in_words(field: str, request_name: str, reply_text: str) -> str:
    condition = f"body.{field} == false" if field in _FLAGS else f"body.{field}"
    return (
        f"the reply claims success, but its `{field}` says otherwise: {reply_text[:SHOWN_CHARACTERS]}\n"
        f"Say what it means in `{request_name}.rules`:\n"
        f"  - {{if: {condition}, then: fail}}     # it is an error, and nothing was applied\n"
        f"  - {{if: {condition}, then: succeed}}  # it does no harm\n"
        f"  - {{if: {condition}, then: unknown}}  # it may have been applied in part"
    )
