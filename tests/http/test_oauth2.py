"""When a token is renewed, in virtual time."""

import asyncio

import pytest

from rowferry.core.protocols import Clock
from rowferry.core.wire import Grant
from rowferry.http.oauth2 import OAuth2


def moments_of_asking(lifetimes, seconds):
    """For a hundred rows a second. The last lifetime repeats."""
    now, asked = 0.0, []

    async def ask(request):
        asked.append(now)
        return {"access_token": "a-token", "expires_in": lifetimes[min(len(asked), len(lifetimes)) - 1]}

    async def send_rows():
        nonlocal now
        grant = Grant(**dict.fromkeys(Grant.__struct_fields__, "") | {"token_url": "https://login.example.test"})
        tokens = OAuth2(grant, ask, None, lambda name, value: None, Clock(lambda: now, lambda: now), asyncio.Lock())
        for row in range(seconds * 100):
            now = row / 100
            await tokens.header()

    asyncio.run(send_rows())
    return asked


@pytest.mark.parametrize("zero", [0, "0"])
def test_a_token_with_no_life_left_is_soon_renewed(zero):
    assert moments_of_asking([zero, 3600], 10) == [0, 0.1]


@pytest.mark.parametrize("lifetime", [3600, -1, None])
def test_any_other_token_is_kept(lifetime):
    assert moments_of_asking([lifetime], 10) == [0]


def test_a_server_that_always_says_0_is_asked_less_and_less():
    asked = moments_of_asking([0], 300)
    assert len(asked) < 20
    assert asked[-1] - asked[-2] == pytest.approx(60, abs=0.1)


def test_a_token_with_a_life_ends_the_backing_off():
    asked = moments_of_asking([0, 0, 0, 0, 3, 0, 3600], 10)
    assert asked[-1] - asked[-2] == pytest.approx(0.1, abs=0.02)
