"""The real limiter against simulated servers, in virtual time."""

import asyncio
import random
import selectors
from bisect import bisect_left
from collections import Counter
from email.utils import formatdate
from itertools import count, pairwise
from math import ceil

import pytest

from rowferry.core.errors import Halt
from rowferry.core.rate_headers import retry_after
from rowferry.http.limiter import Limiter

EPOCH = 1_800_000_000.0
ORIGIN = "https://api.example.com:443"


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer. Like uvloop's, a `call_later` has whole milliseconds and is a little early or late."""

    def __init__(self, seed=0):
        self.now = 0.0
        self.random = random.Random(seed)
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, timeout):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []

    def time(self):
        return self.now

    def call_later(self, delay, callback, *args, context=None):
        delay = round(delay, 3) + self.random.uniform(-0.0005, 0.001)
        return super().call_later(delay, callback, *args, context=context)

    def exactly(self, delay):
        future = self.create_future()
        self.call_at(self.now + delay, lambda: future.done() or future.set_result(None))
        return future


class Run:
    """Workers that send rows as the engine does. A server is a function from (now, row) to (accepted, headers)."""

    def __init__(self, server=lambda now, row: (True, {}), *, rate=None, latency=0.02, seed=0, **options):
        self.loop = VirtualLoop(seed)
        self.limiter = Limiter(rate, monotonic=self.loop.time, wall=lambda: EPOCH + self.loop.now, **options)
        self.gate = self.limiter.gate(ORIGIN, "request", None)
        self.server, self.latency = server, latency
        self.accepted, self.refused = [], []

    def play(self, main):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            return runner.run(main)

    def send(self, *, rows=None, seconds=None, concurrency=8):
        numbers = iter(range(rows)) if rows else count()
        self.play(self.workers([self.gate] * concurrency, numbers, seconds))
        return self

    async def workers(self, gates, rows, seconds):
        tasks = [asyncio.create_task(self.work(gate, rows)) for gate in gates]
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*done)

    async def work(self, gate, rows):
        for row in rows:
            while not await self.attempt(gate, row):
                pass

    async def attempt(self, gate, row):
        loop = self.loop
        if not gate.free:
            await gate.permit()
        sent_at = loop.now
        await loop.exactly(self.latency * loop.random.uniform(0.45, 0.55))
        accepted, headers = self.server(loop.now, row)
        (self.accepted if accepted else self.refused).append(loop.now)
        await loop.exactly(self.latency * loop.random.uniform(0.2, 0.8))
        if accepted:
            gate.answered(sent_at, headers)
        else:
            gate.throttled(sent_at, headers, None)
        return accepted

    def between(self, start, end):
        """Accepted requests a second, and the share of requests refused."""
        good, bad = (bisect_left(times, end) - bisect_left(times, start) for times in (self.accepted, self.refused))
        return good / (end - start), bad / max(1, good + bad)

    def busiest(self, seconds):
        times = self.accepted
        return max(bisect_left(times, time + seconds) - index for index, time in enumerate(times))


def refusal(seconds):
    return False, {} if seconds is None else {"retry-after": str(ceil(seconds))}


def bucket(rate, size, says_when):
    """A token bucket. nginx's `limit_req burst=N nodelay` is one of size N + 1."""
    tokens, last = size, 0.0

    def server(now, row):
        nonlocal tokens, last
        tokens, last = min(size, tokens + (now - last) * rate), now
        if tokens < 1:
            return refusal((1 - tokens) / rate if says_when else None)
        tokens -= 1
        return True, {}

    return server


def window(limit, seconds, says_when, phase=0.3, quota=lambda left, reset_in, now: {}):
    used = Counter()

    def server(now, row):
        number, part = divmod(now / seconds + phase, 1)
        used[number] += 1
        reset_in = (1 - part) * seconds
        accepted, headers = (True, {}) if used[number] <= limit else refusal(reset_in if says_when else None)
        return accepted, headers | quota(max(0, limit - used[number]), reset_in, now)

    return server


def at_random(share, wait, seed=0):
    chance = random.Random(seed).random
    return lambda now, row: refusal(wait) if chance() < share else (True, {})


def once_for_each_row(wait):
    seen = Counter()

    def server(now, row):
        seen[row] += 1
        return refusal(wait) if seen[row] == 1 else (True, {})

    return server


def changing(before, moment, after):
    return lambda now, row: (before if now < moment else after)(now, row)


def github(left, reset_in, now):
    return {"x-ratelimit-remaining": str(left), "x-ratelimit-reset": str(ceil(EPOCH + now + reset_in))}


QUOTAS = {
    "epoch seconds": github,
    "epoch milliseconds": lambda left, reset_in, now: {
        "x-rate-limit-remaining": str(left),
        "x-rate-limit-reset": str(ceil((EPOCH + now + reset_in) * 1000)),
    },
    "decimals": lambda left, reset_in, now: {
        "x-ratelimit-remaining": f"{left}.0",
        "x-ratelimit-reset-after": f"{reset_in + 0.001:.3f}",
    },
    "a clock that is ahead": lambda left, reset_in, now: (
        github(left, reset_in, now + 500) | {"date": formatdate(EPOCH + now + 500, usegmt=True)}
    ),
    "separate fields": lambda left, reset_in, now: {
        "ratelimit-remaining": str(left),
        "ratelimit-reset": str(ceil(reset_in)),
    },
    "dictionary": lambda left, reset_in, now: {"ratelimit": f"limit=100, remaining={left}, reset={ceil(reset_in)}"},
    "list": lambda left, reset_in, now: {"ratelimit": f'"day";r=900;t=5000, "minute";r={left};t={ceil(reset_in)}'},
}

SERVERS = {
    "small bucket": lambda rate, says_when: bucket(rate, rate / 10 + 1, says_when),
    "large bucket": lambda rate, says_when: bucket(rate, rate, says_when),
    "window": lambda rate, says_when: window(rate, 1, says_when),
}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("7", 7),
        (" 0.5 ", 0.5),
        ("0", 0),
        (formatdate(EPOCH + 90, usegmt=True), 90),
        (formatdate(EPOCH - 90, usegmt=True), 0),
        ("Fri Jan 15 08:00:30 2027", 30),
        *[(junk, None) for junk in ("", "soon", "-1", "nan", "inf", "1e999", "²", "Fri, 99 Jan 2027 08:00:00 GMT")],
    ],
)
def test_retry_after(text, seconds):
    assert retry_after({"retry-after": text}, EPOCH) == seconds


@pytest.mark.parametrize("rate", [2, 10, 39, 40, 100, 1000, 5000])
def test_a_stated_rate_is_reached_and_not_exceeded(rate):
    run = Run(rate=rate, latency=0.002).send(seconds=4, concurrency=64)
    assert run.between(0, 4)[0] >= 0.97 * rate
    assert run.busiest(1.0) <= 1.05 * rate


def test_a_stall_is_not_made_up_for():
    run = Run(rate=1000, latency=0.0002)

    def stall():
        run.loop.now += 0.5

    run.loop.call_at(1.0, stall)
    run.send(seconds=3, concurrency=200)
    assert run.busiest(0.05) <= 55


def test_gates_share_the_run_s_rate_fairly_and_keep_their_own():
    run = Run(rate=100)
    slow = [run.limiter.gate(f"https://{host}:443", "slow", 10) for host in "ab"]
    sent = Counter()

    async def work(name, gate):
        while run.loop.now < 10:
            await gate.permit()
            sent[name] += run.loop.now < 10

    async def main():
        await asyncio.gather(*map(work, ["a", "b", *["fast"] * 4], [*slow, *[run.gate] * 4]))

    run.play(main())
    assert 990 <= sent.total() <= 1001
    assert 90 <= sent["a"] + sent["b"] <= 100
    assert abs(sent["a"] - sent["b"]) <= 2


def test_waiting_rows_keep_their_order_through_a_cancel_and_a_pause():
    run = Run(rate=10)
    starts = {}

    async def wait(row):
        await run.gate.permit()
        starts[row] = run.loop.now

    async def main():
        tasks = [asyncio.create_task(wait(row)) for row in range(6)]
        await run.loop.exactly(0.15)
        assert run.limiter.limiting() == "rate limit, 10/s"
        tasks[2].cancel()
        run.gate.throttled(0.1, {"retry-after": "28"}, None)
        assert run.limiter.pause_left() == pytest.approx(28)
        assert run.limiter.limiting() == "throttled by the server: waiting 28 s"
        await asyncio.wait(tasks)

    run.play(main())
    assert list(starts) == [0, 1, 3, 4, 5]
    assert list(starts.values()) == pytest.approx([0, 0.1, 28.15, 28.25, 28.35], abs=0.01)


def test_a_pause_holds_every_gate_of_its_origin_and_no_other():
    run = Run()
    sibling, stranger = run.limiter.gate(ORIGIN, "other", None), run.limiter.gate("https://b:443", "request", None)
    run.gate.throttled(0.0, {}, 5.0)
    assert (run.gate.free, sibling.free, stranger.free) == (False, False, True)
    run.send(rows=1)
    assert run.accepted[0] >= 5
    assert (run.gate.free, sibling.free, run.limiter.pause_left()) == (True, True, 0)


def test_retry_after_can_be_ignored():
    run = Run(changing(lambda now, row: refusal(9000), 0.1, lambda now, row: (True, {})), respect_retry_after=False)
    assert run.send(rows=5).loop.now < 1


@pytest.mark.parametrize("says_when", [False, True])
@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize(
    ("limit", "concurrency", "latency"), [(10, 1, 0.02), (10, 64, 0.1), (100, 8, 0.0002), (100, 64, 0.1)]
)
def test_an_unstated_limit_is_found(kind, says_when, limit, concurrency, latency):
    run = Run(SERVERS[kind](limit, says_when), latency=latency).send(seconds=90, concurrency=concurrency)
    goodput, bounced = run.between(30, 90)
    assert goodput >= 0.9 * limit
    assert bounced <= 0.03


def test_the_learned_limit_is_shown():
    run = Run(bucket(50, 50, False)).send(seconds=12)
    assert run.limiter.limiting() in {f"the server's limit, about {rate}/s" for rate in range(45, 53)}


@pytest.mark.parametrize("says_when", [False, True])
@pytest.mark.parametrize(("concurrency", "phase"), [(1, 0.3), (64, 0.05), (64, 0.9)])
def test_a_hundred_a_minute(says_when, concurrency, phase):
    run = Run(window(100, 60, says_when, phase)).send(seconds=1200, concurrency=concurrency)
    goodput, bounced = run.between(300, 1200)
    assert goodput * 60 >= 90
    assert bounced <= (0.03 if says_when else 0.1)


@pytest.mark.parametrize("says_when", [False, True])
def test_the_pace_is_dropped_when_the_limit_is_lifted(says_when):
    run = Run(changing(bucket(10, 5, says_when), 30, lambda now, row: (True, {})), latency=0.05).send(seconds=90)
    assert run.between(80, 90)[0] > 150
    assert run.gate.free


@pytest.mark.parametrize("says_when", [False, True])
def test_the_pace_follows_a_limit_down(says_when):
    run = Run(changing(bucket(100, 100, says_when), 20, bucket(10, 10, says_when))).send(seconds=150)
    goodput, bounced = run.between(90, 150)
    assert goodput >= 9
    assert bounced <= 0.03


def test_strays_on_top_of_a_limit_do_not_unsettle_the_pace():
    limit, strays = bucket(50, 20, False), at_random(0.05, None)
    run = Run(lambda now, row: limit(now, row) if strays(now, row)[0] else refusal(None)).send(seconds=90)
    goodput, bounced = run.between(30, 90)
    assert goodput >= 42
    assert bounced <= 0.1


def test_two_stray_refusals_cost_only_their_pauses():
    strays = {50, 300}
    run = Run(lambda now, row: refusal(strays.remove(row)) if row in strays else (True, {})).send(rows=1000)
    assert len(run.refused) == 2
    assert run.loop.now < Run().send(rows=1000).loop.now + 0.1


@pytest.mark.parametrize("rows", [20, 200, 2000])
@pytest.mark.parametrize("concurrency", [1, 8, 64])
@pytest.mark.parametrize("wait", [None, 0, 1])
@pytest.mark.parametrize("server", [once_for_each_row, lambda wait: at_random(0.1, wait)], ids=["once", "random"])
def test_refusals_that_are_not_about_speed_do_not_slow_a_job(server, wait, concurrency, rows):
    run = Run(server(wait)).send(rows=rows, concurrency=concurrency)
    sending = (rows + len(run.refused)) * run.latency / concurrency
    pauses = 1 + sum(later - earlier > run.latency for earlier, later in pairwise(run.refused))
    assert run.loop.now <= 2 * (sending + pauses * (wait or 0.01)) + 0.5


@pytest.mark.parametrize("quota", QUOTAS)
def test_a_spent_quota_is_waited_for_without_a_refusal(quota):
    run = Run(window(100, 60, False, phase=0.5, quota=QUOTAS[quota])).send(rows=250, concurrency=1)
    assert not run.refused
    assert 90 < run.loop.now < 93


@pytest.mark.parametrize("quota", ["epoch seconds", "dictionary"])
def test_a_small_quota_is_not_flooded_at_each_renewal(quota):
    run = Run(window(10, 1, True, quota=QUOTAS[quota])).send(seconds=90, concurrency=64)
    goodput, bounced = run.between(30, 90)
    assert goodput >= 8.5
    assert bounced <= 0.03


def test_the_second_of_two_quotas_is_waited_for_too():
    def requests_and_tokens(left, *rest):
        tokens = github(left, *rest)
        return {
            "x-ratelimit-remaining-requests": "5000",
            "x-ratelimit-remaining-tokens": tokens["x-ratelimit-remaining"],
            "x-ratelimit-reset-tokens": tokens["x-ratelimit-reset"],
        }

    run = Run(window(100, 60, False, quota=requests_and_tokens)).send(rows=250, concurrency=1)
    assert not run.refused


def test_a_quota_with_plenty_left_slows_nothing():
    run = Run(window(5000, 3600, False, quota=github)).send(rows=500)
    assert run.loop.now == Run().send(rows=500).loop.now


def test_a_quota_that_is_reported_only_when_spent_is_noticed():
    run = Run(window(777, 60, False, quota=lambda left, *rest: {} if left else github(left, *rest)))
    assert not run.send(rows=1000, concurrency=1).refused


@pytest.mark.parametrize("wait", [None, 0, 1, 60])
def test_a_server_that_always_refuses_is_spared_and_halts_the_run(wait):
    run = Run(lambda now, row: refusal(wait))
    with pytest.raises(Halt, match=":443 has throttled every request"):
        run.send(rows=1000, concurrency=64)
    assert 15 * 60 <= run.loop.now <= (45 if wait == 60 else 16) * 60
    assert len(run.refused) <= 2 * 64 + 50


def test_named_waits_do_not_count_towards_giving_up():
    run = Run(changing(lambda now, row: refusal(1200), 3000, lambda now, row: (True, {}))).send(rows=20)
    assert run.loop.now == pytest.approx(3600, abs=1)


def test_a_wait_of_over_two_hours_halts_at_once():
    run = Run(lambda now, row: refusal(3 * 3600))
    with pytest.raises(Halt, match="3.0 hours"):
        run.send(rows=1)
    assert run.loop.now < 1
