"""The network, an API to read and an API to write. The last keeps the truth about what was applied."""

import json
from collections import Counter
from urllib.parse import parse_qsl

from rowferry.core import wire
from rowferry.core.wire import NoReply, Reply, Request
from simulation.scenario import PARTS, SOURCE, Scenario
from simulation.world import Loop, World

PAGE_SIZE = 2
TIMEOUT_SECONDS = 0.1
# What the client meets, and whether the server has handled the request.
TROUBLES = [
    *((kind, False) for kind in (wire.UNREACHABLE, wire.REFUSED_STREAM, 400, 400, 408, 429, 503)),
    *((kind, handled) for kind in (wire.TIMED_OUT, wire.BROKEN, 500) for handled in (False, True)),
]


class Headers(dict):
    to_dict = dict.copy


class Source:
    """A log of rows that only grows. Page tokens can expire, and a partition can break."""

    def __init__(self, world: World, scenario: Scenario) -> None:
        self.rows: list[dict] = []
        self.broken_part: str | None = None
        self.token_age = 0
        self._world, self._scenario = world, scenario

    def grow(self, count: int, seconds_ago: int = 0) -> None:
        random = self._world.random
        for age in sorted((random.randint(0, seconds_ago) for _ in range(count)), reverse=True):
            number, part = len(self.rows) + 1, random.choice(PARTS)
            key = f"{part}{random.randint(1, 2) if self._scenario.repeats else number}"
            self.rows.append({"id": number, "key": key, "part": part, "at": int(self._world.wall()) - age})

    def handle(self, path: str, query: dict) -> tuple[int, dict]:
        age, _, start = query.get("page", f"{self.token_age}-0").partition("-")
        if int(age) != self.token_age:
            return 410, {}
        if int(start) and query.get("part", PARTS[0]) == self.broken_part:
            return 500, {}
        listed = [{"name": name} for name in PARTS] if path == "parts" else self._matching(query)
        stop = int(start) + PAGE_SIZE
        page, following = listed[int(start) : stop], f"{age}-{stop}" if stop < len(listed) else None
        return 200, {"data": page, "next": following, "position": page[-1].get("id") if page else None}

    def _matching(self, query: dict) -> list[dict]:
        since, before = float(query.get("since", 0)), float(query.get("before", "inf"))
        rows = [row for row in self.rows[int(query.get("after", 0)) :] if since <= row["at"] < before]
        return [row for row in rows if query.get("part", row["part"]) == row["part"]]


class Target:
    """Takes lists of row ids at /0 and /2, and is polled at /1."""

    def __init__(self, world: World, scenario: Scenario, rows: list[dict]) -> None:
        self.applied: set[tuple[int, int]] = set()
        """(row id, step)"""
        self.unexcused: set[tuple[int, int]] = set()
        """Those of `applied` that the user has not asked to send again."""
        self._world, self._scenario, self._rows = world, scenario, rows
        self._last_step: dict[int, int] = {}
        self._delivered: Counter[str] = Counter()
        self._tasks: list[tuple[list[int], list[dict]]] = []
        self._by_key: dict[str, tuple[list[int], dict]] = {}
        self._largest_batch = world.random.choice([1, 2, 4, 4])

    def excuse(self, row: int) -> None:
        self.unexcused.discard((row, self._last_step.get(row)))

    def ids_of(self, request: Request, query: dict) -> list[int]:
        return json.loads(request.body) if request.body else self._tasks[int(query["task"])][0]

    def sent(self, step: int, ids: list[int], by_stale_owner: bool) -> None:
        # No fence can stop a request whose intent was durable before its owner froze.
        if step != 1 or not by_stale_owner:
            self._last_step.update(dict.fromkeys(ids, step))
        for row in ids if self._scenario.repeats and not by_stale_owner else ():
            later = self._delivered[self._rows[row - 1]["key"]]
            self._world.require(row >= later, f"out of order: row {row} was sent after row {later}, of the same key")

    def handle(
        self, step: int, ids: list[int], request: Request, query: dict, trouble_share: float
    ) -> tuple[int, dict]:
        random = self._world.random
        if step == 1:
            return 200, {"done": random.random() < 0.7, "results": self._tasks[int(query["task"])][1]}
        if len(ids) > self._largest_batch:
            return 413, {}
        if (key := request.headers.get("idempotency-key")) in self._by_key:
            self._world.require(self._by_key[key][0] == ids, f"an idempotency key came again with other rows: {ids}")
            return 200, self._by_key[key][1]
        results = []
        for index, row in enumerate(ids):
            is_odd = self._scenario.shape.batch == "itemized" and random.random() < trouble_share
            state = random.choice(["busy", "busy", "bad", "unmentioned"]) if is_odd else "ok"
            if state in ("ok", "unmentioned"):
                self._apply(row, step)
            if state != "unmentioned":
                results.append({"index": index, "state": state})
        body = {"task": len(self._tasks), "results": results}
        self._tasks.append((ids, results))
        if key:
            self._by_key[key] = (ids, body)
        return 200, body

    def _apply(self, row: int, step: int) -> None:
        may_repeat = self._scenario.shape.risk == "idempotent"
        self._world.require(may_repeat or (row, step) not in self.unexcused, f"applied twice: row {row}, step {step}")
        self.applied.add((row, step))
        self.unexcused.add((row, step))
        if step == self._scenario.shape.effects[-1]:
            key = self._rows[row - 1]["key"]
            self._delivered[key] = max(self._delivered[key], row)


class Network:
    """The transport of every process."""

    def __init__(self, world: World, scenario: Scenario) -> None:
        self.source = Source(world, scenario)
        self.target = Target(world, scenario, self.source.rows)
        self.trouble_share = 0.0
        self.answered_at: list[float] = []
        self.loop = Loop(world)
        self._world, self._latency = world, scenario.latency_seconds

    async def send(self, request: Request) -> Reply:
        process, random = self._world.running, self._world.random
        process.step()
        address, _, query = request.url.partition("?")
        origin, _, path = address.rpartition("/")
        query, ids = dict(parse_qsl(query)), None
        if origin != SOURCE:
            ids = self.target.ids_of(request, query)
            self.target.sent(int(path), ids, process.stale)
        trouble, handled = random.choice(TROUBLES) if random.random() < self.trouble_share else (None, True)
        seconds = TIMEOUT_SECONDS if trouble == wire.TIMED_OUT else self._latency * random.uniform(0.7, 1.3)
        answer = process.create_future()

        def arrive() -> None:
            status, body = trouble, {}
            if handled and not (process.dead and random.random() < 0.5):
                if ids is None:
                    status, body = self.source.handle(path, query)
                else:
                    status, body = self.target.handle(int(path), ids, request, query, self.trouble_share)
            self._world.log(
                f"{request.url} {ids or ''} -> {status} {body or ''}{f', seen as {trouble}' * bool(trouble)}"
            )
            process.call_at(sent_at + seconds, lambda: answer.done() or answer.set_result((trouble or status, body)))

        sent_at = self._world.now
        self.loop.call_later(seconds * random.random(), arrive)
        status, body = await answer
        process.step()
        self.answered_at.append(self._world.now)
        if isinstance(status, str):
            raise NoReply(status, status)
        headers = Headers({"retry-after": "0"} if status in (429, 503) else {})
        return Reply(status, headers, json.dumps(body).encode(), request.url)
