"""The API source: one partition, page by page."""

import re
from collections import Counter, deque
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import urljoin, urlsplit, urlunsplit

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.api.next_page import is_nothing, lacking, likely_sign, list_of_rows, sure_sign
from rowferry.api.steps import add_token, endpoint_for, unread_error_fields
from rowferry.core import retry
from rowferry.core.credentials import names_credential
from rowferry.core.errors import ReadError, RowError
from rowferry.core.reading import BadPass, Page, Partition, TokenRefused, WindowTooLarge, id_field, names_for
from rowferry.core.rows import UNKNOWN, Unit
from rowferry.core.times import parse_time
from rowferry.core.values import OMIT, Missing, Record, to_json, to_text
from rowferry.core.wire import Reply, Request, origin_of
from rowferry.http.caller import Caller
from rowferry.http.judge import Refusal
from rowferry.http.reply import Unreadable, fill_names
from rowferry.job.inputs import LevelPlan
from rowferry.job.url import BASE
from rowferry.template.conversions import to_int
from rowferry.template.expression import Expression, Names, text_of_path

MAX_EMPTY_PAGES = 1000
REMEMBERED_PAGES = 10_000
_PLACE_IN_URL = re.compile(r"(?i)[?&][^=&]*(page|offset|skip|start|from)[^=&]*=\d+(&|$)")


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
            raise BadPass("the same page came again. Check that the request uses `page` as the API expects.")
        self._last_rows = rows

    def check_token(self, token: Any) -> None:
        if token is not None and not self._is_new(b"\0" + to_json(token)):
            raise BadPass(
                "the next page's token repeats, so paging would never end. Check `paginate`. "
                "For a scroll, which keeps one token while the server moves on, set `http.idempotent: false`."
            )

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
        self._endpoint.check = self._find_records
        self._endpoint.error_fields = unread_error_fields(level.compilers, ["body"])
        self._endpoint.risk = retry.IDEMPOTENT if level.request.spec.idempotent is not False else retry.UNSAFE
        self._scrolls = self._endpoint.risk == retry.UNSAFE and level.spec.paging is not None
        """Each request moves the server on, so a page that is lost cannot be asked for again."""
        self._restarts: Counter[str] = Counter()

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        names, token, guard = names_for(partition), partition.token, _LoopGuard()
        names[BASE] = self._parent_origin
        is_stored, began = token is not None, partition.began
        if is_stored and self._scrolls:
            raise TokenRefused("a scroll cannot go on from where it was stopped")
        guard.check_token(token)
        while True:
            asked_at = self._caller.clock.monotonic()
            answer = await self._fetch(names, token)
            if isinstance(answer, Refusal):
                self._raise_for(answer, partition, token, is_stored)
                return
            page = self._page(names, answer, is_first=token is None)
            guard.check_page(page.rows, answer.body)
            if began is None and (date := parse_time(answer.headers.get("date") or "")):
                page.server_time = began = date.timestamp() - int(self._caller.clock.monotonic() - asked_at)
            following = self._next_token(names, answer, token, page)
            if self._scrolls and following == token and not page.rows:
                following = None
            elif not self._scrolls:
                guard.check_token(following)
            page.token, page.last = following, following is None
            page.is_by_place = self._counts_places(token)
            token, is_stored = following, False
            yield page
            if page.last:
                return

    def _raise_for(self, refusal: Refusal, partition: Partition, token: Any, is_stored: bool) -> None:
        """Returns if a rule says that the partition is complete."""
        verdict = refusal.verdict
        why = f"HTTP {verdict.status}: {verdict.error}" if verdict.status else verdict.error
        if refusal.action == retry.SPLIT and refusal.by_rule:
            raise WindowTooLarge
        # This comes before `skip`, whose 404 may only mean that the token has expired.
        if is_stored and (not verdict.retryable or verdict.classification == "bad_reply"):
            raise TokenRefused
        if self._scrolls and token is not None and verdict.outcome == UNKNOWN:
            self._restarts[partition.name] += 1
            if self._restarts[partition.name] < self._caller.policy.max_attempts:
                raise TokenRefused("a page of its scroll was lost")
            raise BadPass(why)
        if refusal.action != retry.SKIP:
            raise ReadError(why)

    def _page(self, names: Names, reply: Reply, is_first: bool) -> Page:
        if "records" not in names and (fault := self._find_records(names)):  # a rule said `succeed`
            raise ReadError(self._caller.error_text(f"HTTP {reply.status}: {fault}"))
        level, page = self._level, Page(rows=names["records"])
        if level.position and not is_nothing(position := level.position(names)):
            page.position = position
        if level.total and not is_nothing(total := level.total.evaluate(names)):
            page.total = to_int(total)
        elif level.total and is_first and page.rows:
            raise ReadError("`paginate.total` names nothing in the reply. Check its spelling.")
        return page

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
            ours, theirs = origin_of(first.url), origin_of(url)
        except ValueError as error:
            raise ReadError(self._caller.error_text(f"the next page's address '{url}' is unusable: {error}.")) from None
        choice = self._level.spec.paging and self._level.spec.paging.other_origin
        if ours == theirs:
            return replace(first, url=url), True
        if choice == "rewrite":
            return replace(first, url=urlunsplit((*urlsplit(first.url)[:2], *urlsplit(url)[2:]))), True
        if choice is None and self._has_credentials(first):
            raise ReadError(
                f"the next page is at {theirs}, and the credentials are for {ours}. Without them it may show fewer "
                f"rows. Set `paginate.other_origin` to `rewrite`, to ask {ours} for it, or to `follow`, to go without."
            )
        return self._caller.for_stranger(replace(first, url=url)), False

    def _has_credentials(self, request: Request) -> bool:
        if self._plan.spec.auth or any(map(names_credential, request.headers)):
            return True
        return self._caller.holds_credential(request)

    def _next_token(self, names: Names, reply: Reply, asked_with: Any, page: Page) -> Any:
        level = self._level
        following = level.next or level.next_url
        if following is None:
            if level.spec.paginate is None:
                self._check_one_page(names, reply, page)
            return None
        if level.more and not level.more.evaluate(names):
            self._check_end(level.more, names, reply, asked_with, page)
            return None
        token = following.evaluate(names)
        if not is_nothing(token):
            return urljoin(reply.url, to_text(token)) if level.next_url else token
        if level.more:
            raise ReadError("`paginate.while` says that there is more, but the reply names no next page.")
        if isinstance(token, Missing) and token is not OMIT and page.rows and following.names <= {"records", "page"}:
            raise ReadError(
                f"`paginate` names '{token.missing_name}', and the page's rows lack it. Check its spelling."
            )
        self._check_end(following, names, reply, asked_with, page)
        return None

    def _counts_places(self, token: Any) -> bool:
        """Whether the page was asked for by an offset or a number, so that a deletion before it moves its rows."""
        if self._level.next is None or token is None:
            return bool(_PLACE_IN_URL.search(token or ""))
        names = self._level.next.names
        return "page" in names or ("records" not in names and to_text(token).isdigit())

    def _check_one_page(self, names: Names, reply: Reply, page: Page) -> None:
        fill_names(names, reply, ["links", "headers"])
        if sign := sure_sign(names) or likely_sign(names, [], [page.position]):
            uses_page = "" if "next_url" in sign.advice else ', with "{{ page }}" in the request'
            raise ReadError(
                f"the reply shows a next page, by {sign.field}, and the job reads only one. "
                f"Beside `{self._plan.label}`, add `paginate: {sign.advice}`{uses_page}; "
                "or `paginate: false` if one page is meant."
            )

    def _check_end(self, ended_by: Expression, names: Names, reply: Reply, asked_with: Any, page: Page) -> None:
        """A last page may leave out what the job names. Then it shows no next page either."""
        if not (lacked := lacking(ended_by, names)):
            return
        fill_names(names, reply, ["links", "headers"])
        is_first = asked_with is None  # on any later page, the job's spelling has worked before
        if sign := (is_first and likely_sign(names, lacked, [page.position])) or sure_sign(names):
            raise ReadError(
                f"`paginate` names `{text_of_path(lacked[0])}`, which the reply lacks, and yet it shows a next page, "
                f"by {sign.field}. Correct the name."
            )

    def _find_records(self, names: Names) -> str | None:
        """Puts the page's rows in `names`, or says why the reply is no page."""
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
            self._check_is_one_row(records)
            records = [records]
        if records == [] and (other := self._overlooked_rows(names)):
            raise ReadError(f"`records` names what the reply lacks, and yet `{other}` holds rows. Correct it.")
        if not isinstance(records, list):
            has = f" It has: {', '.join(body)}." if isinstance(body, dict) else ""
            return f"`records` names no list in the reply.{has}"
        if set(map(type, records)) - {dict}:
            records = [record if isinstance(record, dict) else {"value": record} for record in records]
        names["records"] = records
        return None

    def _overlooked_rows(self, names: Names) -> str | None:
        """With `or []`, a wrong path would be an empty list."""
        return list_of_rows(names["body"]) if lacking(self._level.records_expression, names) else None

    def _check_is_one_row(self, record: Record) -> None:
        if self._level.spec.records is None and not id_field([record]) and (rows := list_of_rows(record)):
            raise ReadError(f"the reply holds rows in `{rows}`. Add `records: {rows}`; for one row, `records: body`.")
        values = list(record.values())
        if not values or set(map(type, values)) != {dict}:
            return
        are_alike = len(values) > 1 and all(value.keys() == values[0].keys() for value in values)
        if are_alike or all(re.search(r"\d", name) for name in record):
            given = self._level.spec.records or "body"
            raise ReadError(
                f"`records` gives an object that looks like rows under their ids. For a row for each, write "
                f"`records: {given} | keyed_rows('id')`; for one row, `records: \"[{given}]\"`."
            )
