"""Refresh tokens that a server has rotated: the only credentials that are stored. All of a home's jobs share them."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from rowferry.core.errors import Halt, JobError
from rowferry.core.wire import Grant
from rowferry.state.disk import Busy
from rowferry.state.home import FolderHome, Home

WAIT_SECONDS = 600
POLL_SECONDS = 0.05


class _Token(Struct):
    format_version: int
    refresh_token: str


class HomeVault:
    def __init__(self, home: Home, earlier: Sequence[Home] = ()) -> None:
        """A job whose state has moved finds its token in an `earlier` home, until it has rotated it again."""
        self._home, self._earlier = home, earlier

    def load(self, grant: Grant) -> str | None:
        for home in (self._home, *self._earlier):
            if stored := home.read_shared(_name(grant)):
                try:
                    return msgspec.json.decode(stored, type=_Token).refresh_token
                except msgspec.DecodeError as error:
                    advice = "Delete it, and give the job a new refresh token."
                    raise JobError(f"{_name(grant)} in {home.label} is damaged ({error}). {advice}") from None
        return None

    def save(self, grant: Grant, refresh_token: str) -> None:
        self._home.write_shared(_name(grant), msgspec.json.encode(_Token(1, refresh_token)))

    @asynccontextmanager
    async def turn(self, grant: Grant) -> AsyncIterator[None]:
        with ExitStack() as held:
            for _ in range(round(WAIT_SECONDS / POLL_SECONDS)):
                try:
                    held.enter_context(self._home.lock(_name(grant), 0))
                    break
                except Busy:
                    await asyncio.sleep(POLL_SECONDS)
            else:
                raise Halt("another job has been renewing the same refresh token for ten minutes. Stop that one.")
            yield


NO_VAULT = HomeVault(FolderHome(Path(os.devnull)))
"""For a process that never uses a refresh token."""


def _name(grant: Grant) -> str:
    # The job's own token is part of the name, so giving the job a new one starts a new chain.
    identity = msgspec.json.encode([grant.token_url, grant.client_id, grant.refresh_token])
    return f"token-{hashlib.sha256(identity).hexdigest()[:16]}"
