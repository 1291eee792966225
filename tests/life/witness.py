"""The servers of a life: one to read people from, and one that takes them and keeps the truth about what it got."""

import json
from dataclasses import dataclass
from urllib.parse import parse_qsl

from simulation.servers import PAGE_SIZE, SOURCE, Headers
from simulation.world import World

from rowferry.core.wire import Reply, Request

Recipient = tuple[str, str]
"""An account, and a tenant within it."""


@dataclass
class Creation:
    kind: str  # "people" or "notes"
    id: str
    name: str
    by_key: bool
    """The job had a key, so it can know the person under another name."""
    is_certain: bool = True
    """The job has been able to learn of it, and the user has not asked for it again."""


def account_of(token: str) -> str:
    return token.partition("-")[0]


class Witness:
    def __init__(self, world: World) -> None:
        self.people: list[dict] = []
        """What the source has, oldest change first."""
        self.creations: dict[Recipient, list[Creation]] = {}
        self.names: dict[Recipient, dict[str, str]] = {}
        """The name that each person has now."""
        self.job_has_key = False
        self._put: list[Creation] = []
        self._world = world

    def has(self, recipient: Recipient, kind: str, id: str) -> bool:
        return any((each.kind, each.id) == (kind, id) for each in self.creations.get(recipient, ()))

    def excuse(self, recipient: Recipient) -> None:
        for each in self.creations.get(recipient, ()):
            each.is_certain = False

    def command_ended(self, was_killed: bool) -> None:
        """A PUT has no record before it leaves, so a job that is killed may never learn that it created something."""
        for each in self._put if was_killed else ():
            each.is_certain = False
        self._put = []

    async def send(self, request: Request) -> Reply:
        process = self._world.running
        process.step()
        address, _, query = request.url.partition("?")
        if address.startswith(SOURCE):
            status, body = 200, self._page(dict(parse_qsl(query)))
        else:
            status, body = self._write(request), {"ok": True}
        self._world.log(f"  {request.method} {request.url} {request.body or ''} -> {status}")
        answered = process.create_future()
        process.call_later(0.03, lambda: answered.done() or answered.set_result(None))
        await answered
        process.step()
        return Reply(status, Headers(), json.dumps(body).encode(), request.url)

    def _page(self, query: dict) -> dict:
        after = max(int(query.get("since", 0)) - 1, int(query.get("page", 0)))
        rows = [row for row in self.people if row["at"] > after and query.get("tier", row["tier"]) == row["tier"]]
        page = rows[:PAGE_SIZE]
        return {"data": page, "next": page[-1]["at"] if len(rows) > PAGE_SIZE else None}

    def _write(self, request: Request) -> int:
        person, kind = json.loads(request.body), request.url.split("/")[3]
        if person["name"].startswith("bad"):
            return 400
        recipient = account_of(request.headers["authorization"].split()[1]), request.headers["x-tenant"]
        creations, names = self.creations.setdefault(recipient, []), self.names.setdefault(recipient, {})
        new = Creation(kind, person["id"], person["name"], self.job_has_key)
        is_update = request.method == "PUT" and new.id in names
        if kind == "people":
            names[new.id] = new.name
        if is_update:
            return 200
        if request.method == "PUT":
            self._put.append(new)
        for old in creations:
            is_same = old.name == new.name or (old.id == new.id and old.by_key and new.by_key)
            self._world.require(not (old.is_certain and old.kind == kind and is_same), f"created twice: {new}")
        creations.append(new)
        return 201
