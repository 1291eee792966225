"""OAuth2 tokens: fetched once for all tasks, renewed before they expire, and kept when they rotate."""

import asyncio
import base64
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from rowferry.core.errors import Halt
from rowferry.core.protocols import Clock
from rowferry.core.wire import Grant, Request

SHORTEST_GRACE_SECONDS = 0.1
LONGEST_GRACE_SECONDS = 60


class Vault(Protocol):
    def load(self, grant: Grant) -> str | None: ...

    def save(self, grant: Grant, refresh_token: str) -> None: ...

    def turn(self, grant: Grant) -> AbstractAsyncContextManager[None]:
        """Keeps other jobs from spending the same refresh token."""


class OAuth2:
    def __init__(
        self,
        grant: Grant,
        ask: Callable[[Request], Awaitable[Any]],
        vault: Vault,
        protect: Callable[[str, str], None],
        clock: Clock,
        turn: asyncio.Lock,
    ) -> None:
        """`ask` sends a request and gives its reply's body. `protect` makes a value secret.

        Grants take their `turn`, because several may share a refresh token that works only once.
        """
        self._turn = turn
        self._grant, self._ask, self._vault, self._protect, self._clock = grant, ask, vault, protect, clock
        self.reply: dict[str, Any] = {}
        self._header = ""
        self._renew_at = -math.inf
        self._grace_seconds = SHORTEST_GRACE_SECONDS
        self._fetching: asyncio.Task[None] | None = None

    async def header(self) -> str:
        if self._clock.monotonic() >= self._renew_at:
            if self._fetching is None or (self._fetching.done() and not self._fetching.exception()):
                self._fetching = asyncio.create_task(self._fetch_in_turn())
            await asyncio.shield(self._fetching)  # a refresh token may work only once, so its reply must be kept
        return self._header

    def is_current(self, header: str) -> bool:
        return header == self._header

    def refused(self, header: str) -> None:
        if header == self._header:
            self._renew_at = -math.inf

    async def close(self, patience_seconds: float) -> None:
        if self._fetching:
            with suppress(Exception):  # whoever needed the token has heard of it
                await asyncio.wait_for(self._fetching, patience_seconds)

    async def _fetch_in_turn(self) -> None:
        among_jobs = self._vault.turn(self._grant) if self._grant.refresh_token else nullcontext()
        async with self._turn, among_jobs:
            await self._fetch()

    async def _fetch(self) -> None:
        asked_at = self._clock.monotonic()
        reply = await self._ask(self._token_request())
        if not isinstance(reply, dict) or not isinstance(reply.get("access_token"), str):
            said = isinstance(reply, dict) and (reply.get("error_description") or reply.get("error"))
            why = f" ({said})" if said else ""
            raise Halt(f"the reply from token_url holds no access_token{why}. Check the address and the credentials.")
        for name in ("access_token", "refresh_token", "id_token"):
            if isinstance(reply.get(name), str):
                self._protect(name, reply[name].strip())
        if self._grant.refresh_token and isinstance(reply.get("refresh_token"), str):
            self._vault.save(self._grant, reply["refresh_token"])
        token = reply["access_token"].strip()
        if not (token and token.isprintable()):  # the client would leave the header out, and send the row without it
            raise Halt("the access_token from token_url is empty, or cannot stand in a header.")
        self.reply, self._header, self._renew_at = reply, f"Bearer {token}", math.inf
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            self._plan_renewal(asked_at, float(reply["expires_in"]))

    def _plan_renewal(self, asked_at: float, lifetime: float) -> None:
        if lifetime > 0:
            self._renew_at = asked_at + lifetime - min(60, lifetime / 3)
            self._grace_seconds = SHORTEST_GRACE_SECONDS
        elif lifetime == 0:
            # Some servers mean that the token is in its last second, and others say 0 of every token.
            self._renew_at = self._clock.monotonic() + self._grace_seconds
            self._grace_seconds = min(2 * self._grace_seconds, LONGEST_GRACE_SECONDS)

    def _token_request(self) -> Request:
        grant = self._grant
        headers = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}
        form = {"grant_type": "client_credentials", "scope": grant.scope}
        if grant.refresh_token:
            form |= {"grant_type": "refresh_token", "refresh_token": self._vault.load(grant) or grant.refresh_token}
            self._protect("refresh_token", form["refresh_token"])
        if grant.client_in_body or not grant.client_secret:
            form |= {"client_id": grant.client_id, "client_secret": grant.client_secret}
        else:
            pair = f"{quote(grant.client_id, safe='')}:{quote(grant.client_secret, safe='')}"  # RFC 6749, 2.3.1
            headers["authorization"] = "Basic " + base64.b64encode(pair.encode()).decode()
            self._protect("client_secret", headers["authorization"].removeprefix("Basic "))
        return Request("POST", grant.token_url, headers, urlencode({k: v for k, v in form.items() if v}).encode())
