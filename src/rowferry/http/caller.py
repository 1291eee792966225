"""One request carried to its end, for sending and reading alike: permit, token, intent, attempt, and what next."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol
from urllib.parse import urljoin

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core import retry, wire
from rowferry.core.errors import Halt
from rowferry.core.protocols import Clock, Journal, Meter
from rowferry.core.rate import LONGEST_WAIT_SECONDS
from rowferry.core.recovery import in_doubt
from rowferry.core.retry import Policy
from rowferry.core.rows import UNKNOWN, Unit, Verdict
from rowferry.core.wire import Grant, NoReply, Reply, Request, origin_of
from rowferry.http import kept
from rowferry.http.judge import (
    MAX_ERROR_LENGTH,
    REDIRECT,
    Endpoint,
    Refusal,
    Trouble,
    judge,
    refusal_for,
    without_reply,
)
from rowferry.http.limiter import Gate, Limiter
from rowferry.http.oauth2 import OAuth2, Vault

MAX_REDIRECTS = 10
MAX_FREE_RETRIES = 20
SHORTEST_TOKEN = 8
SHOWN_REASON = 200


class Transport(Protocol):
    def send(self, request: Request) -> Awaitable[Reply]: ...


class Masker(Protocol):
    def mask(self, text: str) -> str: ...

    def mask_credentials(self, text: str) -> str: ...

    def add(self, label: str, value: str) -> None: ...

    def conceal(self, json_text: str) -> str: ...

    def reveal(self, text: str) -> str: ...


class _Course(Struct):
    """What one call has been through."""

    request: Request
    trusted: bool
    failures: int = 0
    redirects: int = 0
    free_retries: int = 0
    refreshed: bool = False


class Caller:
    def __init__(
        self,
        transport: Transport,
        limiter: Limiter,
        policy: Policy,
        *,
        secrets: Masker,
        vault: Vault,
        clock: Clock,
        meter: Meter,
        chance: Callable[[], float],
    ) -> None:
        self.limiter, self.policy, self.clock = limiter, policy, clock
        self._send, self._secrets, self._vault = transport.send, secrets, vault
        self._meter, self._chance = meter, chance
        self.on_trouble: Callable[[str], None] | None = None
        self.say: Callable[[str], None] = lambda text: None
        self._tokens: dict[Grant, OAuth2] = {}
        self._asking_for_token = asyncio.Lock()

    def oauth2(self, grant: Grant) -> OAuth2:
        endpoint = Endpoint(name="token_url", risk=retry.IDEMPOTENT, reply_names={"body"})

        async def ask(request: Request) -> Any:
            names: dict[str, Any] = {}
            if isinstance(answer := await self.call(endpoint, request, names, Unit([]), None), Refusal):
                status = f" (HTTP {answer.verdict.status})" if answer.verdict.status else ""
                raise Halt(f"no OAuth2 token could be had{status}: {answer.verdict.error}")
            return names["body"]

        tokens = OAuth2(grant, ask, self._vault, self._secrets.add, self.clock, self._asking_for_token)
        return self._tokens.setdefault(grant, tokens)

    async def close(self, patience_seconds: float) -> None:
        for tokens in self._tokens.values():
            await tokens.close(patience_seconds)

    def gate(self, endpoint: Endpoint, url: str) -> Gate:
        return self.limiter.gate(origin_of(url), endpoint.name, endpoint.per_second)

    def error_text(self, text: str) -> str:
        # Masking comes before the cut, which could otherwise leave half a credential.
        return self._secrets.mask(text)[:MAX_ERROR_LENGTH]

    async def call(
        self,
        endpoint: Endpoint,
        request: Request,
        names: dict[str, Any],
        unit: Unit,
        journal: Journal | None,
        trusted: bool = True,
    ) -> Reply | Refusal:
        """On success `names` holds the reply. A request that is not `trusted` goes to another origin, with no token."""
        gate = (trusted and endpoint.gate) or self.gate(endpoint, request.url)
        if unit.progress.reply and (judged := await self._judge_again(endpoint, request, names, unit, journal, gate)):
            return judged
        monotonic, meter, course = self.clock.monotonic, self._meter, None
        while True:
            outgoing = request
            if endpoint.oauth2 or not gate.free:
                outgoing = await self._prepare(request, gate, endpoint.oauth2 if trusted else None, unit, journal)
            if unit.progress.doubt_since is not None and (expired := self._key_expired(endpoint, unit)):
                return expired
            if journal and not unit.intent:
                await journal.intend(unit)
            unit.active = unit.in_flight = True
            sent_at = monotonic()
            try:
                reply = await self._send(outgoing)
            except NoReply as error:
                trouble: Trouble | None = without_reply(error)
            else:
                names["status"] = reply.status
                trouble = judge(endpoint, request, reply, names, unit, self.policy, self.clock)
                if trouble is None or trouble.action != retry.THROTTLE:
                    gate.answered(sent_at, reply.headers)
            unit.in_flight = False
            meter.requests += 1
            meter.seconds += monotonic() - sent_at
            if trouble is None:
                return reply
            course = course or _Course(request, trusted)
            if refusal := await self._go_on(trouble, course, endpoint, outgoing, gate, sent_at, unit, journal):
                return refusal
            if course.request is not request:
                request, trusted, gate = course.request, course.trusted, self.gate(endpoint, course.request.url)

    def keep(self, reply: Reply) -> bytes:
        return kept.packed(reply, self._secrets.conceal)

    async def _judge_again(
        self,
        endpoint: Endpoint,
        request: Request,
        names: dict[str, Any],
        unit: Unit,
        journal: Journal | None,
        gate: Gate,
    ) -> Reply | Refusal | None:
        """The unit's kept reply stands in for an attempt. None if the job now says that a real one is to follow."""
        reply = kept.unpacked(unit.progress.reply, request.url, self._secrets.reveal)
        unit.progress = replace(unit.progress, reply=b"", doubt_since=None)
        unit.intent = False
        names["status"] = reply.status
        trouble = judge(endpoint, request, reply, names, unit, self.policy, self.clock)
        if trouble is None:
            return reply
        course = _Course(request, trusted=True)
        return await self._go_on(trouble, course, endpoint, request, gate, self.clock.monotonic(), unit, journal)

    async def back_off(self, unit: Unit, failures: int, at_least: float = 0) -> None:
        if at_least > LONGEST_WAIT_SECONDS:
            raise Halt(f"the server asks for a wait of {at_least / 3600:.1f} hours. Resume the run after that.")
        await self.wait(unit, self.policy.backoff(failures, self._chance(), at_least))

    async def wait(self, unit: Unit, seconds: float) -> None:
        unit.wake_at = self.clock.monotonic() + seconds
        self._meter.waits[id(unit)] = unit.wake_at
        try:
            await asyncio.sleep(seconds)
        finally:
            del self._meter.waits[id(unit)]

    def throttle(self, gate: Gate, sent_at: float, reply: Reply, wait: float | None, unit: Unit) -> None:
        self._meter.throttled += 1
        unit.patient = True
        gate.throttled(sent_at, reply.headers, wait)

    async def _prepare(
        self, request: Request, gate: Gate, oauth2: OAuth2 | None, unit: Unit, journal: Journal | None
    ) -> Request:
        if journal and unit.intent and self.limiter.pause_left():
            journal.note(unit)  # a crash in a long pause should leave no doubt
        if oauth2:
            await oauth2.header()  # before the permit too, or permits would pile up behind a slow refresh
        if not gate.free:
            await gate.permit()
        if oauth2:
            return replace(request, headers={**request.headers, "authorization": await oauth2.header()})
        return request

    def _key_expired(self, endpoint: Endpoint, unit: Unit) -> Refusal | None:
        age = self.clock.wall() - (unit.progress.doubt_since or 0)
        if endpoint.risk != retry.KEYED or age < endpoint.key_lasts_seconds:
            return None
        why = "An earlier attempt may have been applied, and its key is older than `idempotency_key_lasts`."
        return Refusal(Verdict(UNKNOWN, "interrupted", why), retry.MAYBE_APPLIED)

    async def _go_on(
        self,
        trouble: Trouble,
        course: _Course,
        endpoint: Endpoint,
        sent: Request,
        gate: Gate,
        sent_at: float,
        unit: Unit,
        journal: Journal | None,
    ) -> Refusal | None:
        """Makes ready for another attempt, or says why there will be none."""
        if trouble.action == retry.REFRESH and course.redirects and not course.trusted:
            trouble.action = retry.FAIL  # a stranger was shown no credentials, so its 401 says nothing of them
        action, reply = trouble.action, trouble.reply
        trouble.error = self._without_fetched_tokens(trouble.error, endpoint, sent)
        self._report(trouble, sent, unit)
        if action in (retry.DOUBT, retry.MAYBE_APPLIED):
            unit.progress = in_doubt(unit.progress, self.clock.wall() - (self.clock.monotonic() - sent_at))
        if action == REDIRECT and reply and self._redirect(course, reply):
            return None
        is_free = trouble.kind == wire.REFUSED_STREAM and course.free_retries < MAX_FREE_RETRIES
        may_repeat = action == retry.RETRY or (action == retry.DOUBT and endpoint.risk != retry.UNSAFE)
        if may_repeat and not is_free:
            course.failures += 1
            may_repeat = course.failures < self.policy.max_attempts
            unit.progress = replace(unit.progress, retries=unit.progress.retries + may_repeat)
        if action == retry.REFRESH:
            self._refresh(course, endpoint, sent, trouble)
        elif action == retry.STOP or (trouble.kind == wire.UNREACHABLE and not may_repeat):
            raise Halt(("a rule says stop: " if trouble.by_rule else "") + self.error_text(trouble.error))
        elif not may_repeat and action != retry.THROTTLE:
            return refusal_for(trouble, endpoint, unit, self.error_text(trouble.error))
        course.refreshed = action == retry.REFRESH
        course.free_retries += is_free
        if journal:
            journal.note(unit)
        if action == retry.THROTTLE and reply:
            self._pass_on_reason(gate, trouble)
            self.throttle(gate, sent_at, reply, trouble.wait, unit)
        elif may_repeat and not is_free:
            await self.back_off(unit, course.failures, trouble.wait or 0)
        return None

    def _pass_on_reason(self, gate: Gate, trouble: Trouble) -> None:
        """A 429 can mean that the credit is spent, which no wait will mend."""
        words = " ".join(self.error_text(trouble.error).split())[:SHOWN_REASON]
        if not gate.reason and trouble.reply and trouble.reply.body.strip(b"{} \r\n"):
            self.say(f"The server asks us to wait. It says: {words}")
            gate.reason = words

    def _report(self, trouble: Trouble, sent: Request, unit: Unit) -> None:
        if self.on_trouble:
            others = " and others" if len(unit.rows) > 1 else ""
            rows = f"row {unit.rows[0].number}{others}: " if unit.rows else ""
            status = trouble.reply.status if trouble.reply else "no reply"
            self.on_trouble(
                rows + self.error_text(f"{sent.method} {sent.url} -> {status}, {trouble.action}: {trouble.error}")
            )

    def _without_fetched_tokens(self, text: str, endpoint: Endpoint, sent: Request) -> str:
        """A token from an earlier step may be new for each row, so it is not among the job's secrets."""
        for name in endpoint.credential_headers:
            token = sent.headers.get(name, "").rpartition(" ")[2]
            if len(token) >= SHORTEST_TOKEN and self._secrets.mask(token) == token:
                text = text.replace(token, f"[{name}]")
        return text

    def _redirect(self, course: _Course, reply: Reply) -> bool:
        course.redirects += 1
        try:
            url = urljoin(course.request.url, reply.headers.get("location"))
            course.trusted &= origin_of(url) == origin_of(course.request.url)
        except ValueError:
            return False
        course.request = replace(course.request, url=url)
        if not course.trusted:
            course.request = self.for_stranger(course.request)
        return course.redirects <= MAX_REDIRECTS

    def holds_credential(self, request: Request) -> bool:
        text = " ".join([request.url, *request.headers.values(), (request.body or b"").decode(errors="replace")])
        return self._secrets.mask_credentials(text) != text

    def for_stranger(self, request: Request) -> Request:
        """The request as it may go to an origin that the job did not name."""
        address, _, query = request.url.partition("?")
        kept = "&".join(pair for pair in query.split("&") if self._secrets.mask_credentials(pair) == pair)
        root = "/".join(address.split("/")[:3])
        url = root + self._secrets.mask_credentials(address.removeprefix(root)) + (f"?{kept}" if kept else "")
        return Request(
            request.method, url, {name: request.headers[name] for name in {"accept"} & request.headers.keys()}
        )

    def _refresh(self, course: _Course, endpoint: Endpoint, sent: Request, trouble: Trouble) -> None:
        header = sent.headers.get("authorization", "")
        if not (endpoint.oauth2 and course.trusted) or (course.refreshed and endpoint.oauth2.is_current(header)):
            raise Halt(f"{retry.CREDENTIALS_REFUSED}: {self.error_text(trouble.error)}")
        endpoint.oauth2.refused(header)
