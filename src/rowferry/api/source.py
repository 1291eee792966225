"""The API source: one partition, page by page."""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from typing import Any
from urllib.parse import urljoin

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.api.steps import add_token, endpoint_for
from rowferry.core import retry
from rowferry.core.errors import ReadError, RowError
from rowferry.core.reading import Page, Partition, TokenRefused, names_for
from rowferry.core.rows import Unit
from rowferry.core.times import parse_time
from rowferry.core.values import OMIT, Missing, Record, to_json, to_text
from rowferry.core.wire import Reply, Request, origin_of
from rowferry.http.caller import Caller
from rowferry.http.judge import Refusal
from rowferry.http.reply import Unreadable
from rowferry.job.inputs import LevelPlan
from rowferry.job.url import BASE
from rowferry.template.expression import Names

MAX_EMPTY_PAGES = 1000
REMEMBERED_PAGES = 10_000


def _nothing(value: Any) -> bool:
    return value is None or value is False or isinstance(value, Missing) or value in ("", [], {})


def _field_names(value: Any) -> Iterator[str]:
    for name, item in value.items() if isinstance(value, dict) else ():
        yield name
        yield from _field_names(item)


def _loosely(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")


class _Circling(ReadError, TokenRefused):
    """Going on from the stored token would bring rows again, so the partition fails and will start afresh."""


class _LoopGuard:
    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._order: deque[bytes] = deque()
        self._empty = 0
        self._last_rows: list[Record] = []

    def check_page(self, rows: list[Record], body: bytes) -> None:
        self._empty = 0 if rows else self._empty + 1
        if self._empty >= MAX_EMPTY_PAGES:
            raise ReadError(f"{MAX_EMPTY_PAGES:,} pages in a row were empty. Add `paginate.while` to say when to stop.")
        if rows and (rows == self._last_rows or not self._is_new(body)):
            raise _Circling("the same page came again. Check that the request uses `page` as the API expects.")
        self._last_rows = rows

    def check_token(self, token: Any) -> None:
        if token is not None and not self._is_new(b"\0" + to_json(token)):
            raise _Circling("the next page's token repeats, so paging would never end. Check `paginate`.")

    def _is_new(self, content: bytes) -> bool:
        digest = xxh3_128_digest(content)
        if digest in self._seen:
            return False
        self._seen.add(digest)
        self._order.append(digest)
        if len(self._order) > REMEMBERED_PAGES:
            self._seen.remove(self._order.popleft())
        return True


class ApiSource:
    def __init__(self, level: LevelPlan, caller: Caller, parent_origin: str | None) -> None:
        assert level.request is not None
        self._level, self._plan, self._caller, self._parent_origin = level, level.request, caller, parent_origin
        used = {name for compiler in level.compilers for name in compiler.names}
        self._endpoint = endpoint_for(level.request, caller, {"body", "now", *used})
        self._has_warned = False
        self._endpoint.check = self._find_records
        self._endpoint.risk = retry.IDEMPOTENT if level.request.spec.idempotent is not False else retry.UNSAFE

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        names, token, guard = names_for(partition), partition.token, _LoopGuard()
        names[BASE] = self._parent_origin
        is_stored, began = token is not None, partition.began
        is_later_page = is_stored
        guard.check_token(token)
        while True:
            asked_at = self._caller.clock.monotonic()
            answer = await self._fetch(names, token)
            if isinstance(answer, Refusal):
                verdict = answer.verdict
                # This comes before `skip`, whose 404 may only mean that the token has expired.
                if is_stored and (not verdict.retryable or verdict.classification == "bad_reply"):
                    raise TokenRefused
                if answer.action == retry.SKIP:
                    return
                raise ReadError(f"HTTP {verdict.status}: {verdict.error}" if verdict.status else verdict.error)
            if "records" not in names and (fault := self._find_records(names)):  # a rule said `succeed`
                raise ReadError(self._caller.error_text(f"HTTP {answer.status}: {fault}"))
            page = Page(rows=names["records"])
            guard.check_page(page.rows, answer.body)
            if began is None and (date := parse_time(answer.headers.get("date") or "")):
                page.server_time = began = date.timestamp() - int(self._caller.clock.monotonic() - asked_at)
            if self._level.position and not _nothing(position := self._level.position(names)):
                page.position = position
            page.token = token = self._next_token(names, answer)
            if token is None and not is_later_page and not self._level.more:
                page.message = self._misspelling(names)
            is_later_page = True
            page.last, is_stored = token is None, False
            guard.check_token(token)
            yield page
            if page.last:
                return

    async def _fetch(self, names: Names, token: Any) -> Reply | Refusal:
        by_url = self._level.next_url is not None and token is not None
        names["page"] = OMIT if token is None or by_url else token
        names.pop("records", None)
        names["now"] = int(self._caller.clock.wall())
        if "token" in self._plan.uses:
            await add_token(names, self._endpoint)
        request, trusted = self._plan.build(names), True
        if by_url:
            request, trusted = self._follow(request, token)
        return await self._caller.call(self._endpoint, request, names, Unit([]), None, trusted)

    def _follow(self, first: Request, url: str) -> tuple[Request, bool]:
        try:
            trusted = origin_of(url) == origin_of(first.url)
        except ValueError as error:
            raise ReadError(self._caller.error_text(f"the next page's address '{url}' is unusable: {error}.")) from None
        request = replace(first, url=url)
        return request if trusted else self._caller.for_stranger(request), trusted

    def _next_token(self, names: Names, reply: Reply) -> Any:
        level = self._level
        following = level.next or level.next_url
        if following is None or (level.more and not level.more(names)):
            return None
        token = following(names)
        if not _nothing(token):
            return urljoin(reply.url, to_text(token)) if level.next_url else token
        if level.more:
            raise ReadError("`paginate.while` says that there is more, but the reply names no next page.")
        return None

    def _misspelling(self, names: Names) -> str | None:
        """A first page that names no other is ordinary, unless it has a field that is spelt nearly like the job's."""
        following = self._level.next or self._level.next_url
        if following is None or self._has_warned or not isinstance(missing := following(names), Missing):
            return None
        wanted = str(missing.missing_name)
        for name in _field_names(names["body"]):
            if name != wanted and _loosely(name) == _loosely(wanted):
                self._has_warned = True
                return f"`paginate` names '{wanted}', and the reply has '{name}', so only its first page was read."
        return None

    def _find_records(self, names: Names) -> str | None:
        """Puts the page's rows in `names`, or says why the reply is no page."""
        assert self._level.records is not None
        body = names["body"]
        if names["status"] == 204:
            names["records"] = []
            return None
        if isinstance(body, Unreadable):
            return body.why
        try:
            records = self._level.records(names)
        except RowError as error:
            return str(error)
        if isinstance(body, str) and not (records and isinstance(records, list)):
            return f"the reply is not whole JSON: {body}"
        if isinstance(records, dict):
            records = [records]
        if not isinstance(records, list):
            has = f" It has: {', '.join(body)}." if isinstance(body, dict) else ""
            return f"`records` names no list in the reply.{has}"
        if set(map(type, records)) - {dict}:
            records = [record if isinstance(record, dict) else {"value": record} for record in records]
        names["records"] = records
        return None
