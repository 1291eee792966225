"""A seeded property of reading: rows that change while they are paged all arrive, or a run says why not."""

import json
import os
import random
from datetime import UTC, datetime, timedelta, timezone
from email.utils import formatdate
from importlib import import_module
from urllib.parse import urlencode

import pytest
from feeds import sql

import rowferry

BEGINNING = 1_700_000_000
WEST = timezone(timedelta(hours=-8))


def spelled(zone, pattern):
    return lambda seconds: datetime.fromtimestamp(seconds, zone).strftime(pattern)


SPELLINGS = {
    "utc": spelled(UTC, "%Y-%m-%dT%H:%M:%SZ"),
    "fraction": spelled(UTC, "%Y-%m-%dT%H:%M:%S.000Z"),
    "offset": spelled(WEST, "%Y-%m-%dT%H:%M:%S-08:00"),
    "local": spelled(WEST, "%Y-%m-%d %H:%M:%S"),
    "seconds": int,
    "serial": lambda seconds: seconds - BEGINNING + 10**7,
    "milliseconds": lambda seconds: seconds * 1000,
}
ORDERS = {
    "id": lambda row: (row["id"], 0),
    "-id": lambda row: (-row["id"], 0),
    "at": lambda row: (row["at"], row["id"]),
    "-at": lambda row: (-row["at"], -row["id"]),
}
PAGINGS = {
    "offset": {"next": "(page or 0) + (records | length)", "while": "records"},
    "number": {"next": "(page or 1) + 1", "while": "body.has_more"},
    "link": {"next_url": "links.next"},
    "token": {"next": "body.next"},
}


class MovingApi:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.paging, self.order, self.spelling = (choose.choice(list(each)) for each in (PAGINGS, ORDERS, SPELLINGS))
        self.has_total = choose.random() < 0.5
        self.size = choose.randint(1, 4)
        self.now, self.rows, self.last_id, self.changes_left = BEGINNING, {}, 0, 0
        for _ in range(choose.randint(0, 14)):
            self._insert()

    def job(self, url, folder):
        paginate = PAGINGS[self.paging] | ({"total": "body.total"} if self.has_total else {})
        query = {"since": "{{ state }}"} | ({} if self.paging == "link" else {"page": "{{ page }}"})
        read = {"http": {"url": url, "query": query}, "records": "body.data", "paginate": paginate}
        return {
            "input": read | {"key": "row.id", "incremental": {"cursor": "row.at"}},
            "output": {"database": f"sqlite:///{folder}/out.db", "table": "items"},
        }

    def change(self):
        """A deletion comes alone, since an insertion beside it would keep the total from showing it."""
        if self.rows and (self.has_total or self.paging == "token") and self.random.random() < 0.3:
            del self.rows[self.random.choice(list(self.rows))]
            return
        for _ in range(self.random.randint(1, 2)):
            self._edit() if self.rows and self.random.random() < 0.7 else self._insert()

    def __call__(self, request):
        if self.changes_left and self.random.random() < 0.4:
            self.changes_left -= 1
            self.change()
        self._tick()
        spell, order = SPELLINGS[self.spelling], ORDERS[self.order]
        since, page = request.query.get("since", ""), request.query.get("page")
        rows = sorted((row for row in self.rows.values() if str(spell(row["at"])) >= since), key=order)
        rest = self._from(rows, page)
        shown, has_more = rest[: self.size], len(rest) > self.size
        body = {"data": [row | {"at": spell(row["at"])} for row in shown], "total": len(rows)}
        headers = {"Date": formatdate(self.now, usegmt=True)}
        if self.paging == "number":
            body["has_more"] = has_more
        elif has_more and self.paging == "token":
            body["next"] = "{}:{}".format(*order(shown[-1]))
        elif has_more and self.paging == "link":
            headers["Link"] = f'<?{urlencode(request.query | {"page": int(page or 1) + 1})}>; rel="next"'
        return 200, body, headers

    def _from(self, rows, page):
        if page is None:
            return rows
        if self.paging == "token":
            return [row for row in rows if ORDERS[self.order](row) > tuple(map(int, page.split(":")))]
        return rows[int(page) if self.paging == "offset" else (int(page) - 1) * self.size :]

    def _tick(self):
        self.now += self.random.choice([0, 0, 1, 3, 20_000]) + (self.spelling == "serial")

    def _insert(self):
        self._tick()
        self.last_id += 1
        self.rows[self.last_id] = {"id": self.last_id, "version": 1, "at": self.now}

    def _edit(self):
        self._tick()
        row = self.rows[self.random.choice(list(self.rows))]
        row.update(version=row["version"] + 1, at=self.now)


def play(seed, api, folder):
    """What the table lacks after a last quiet run, and the reasons that runs gave for halting."""
    folder.mkdir()
    api.handler = model = MovingApi(seed)
    path = folder / "job.json"
    path.write_text(json.dumps(model.job(api.url, folder)))
    reasons = []
    for changes in (4, 4, 0):
        model.changes_left = changes
        summary = rowferry.run(path)
        if summary.state != "completed":
            reasons.append(summary.streams["input"].errors)
        if changes:
            model.change()
    has_table = (folder / "out.db").exists() and sql(folder / "out.db", "SELECT name FROM sqlite_master")
    landed = dict(sql(folder / "out.db", "SELECT id, version FROM items")) if has_table else {}
    return [row for row in model.rows.values() if landed.get(row["id"]) != row["version"]], reasons


@pytest.mark.parametrize("first", [0, 1_000_000])
def test_every_row_arrives_in_its_latest_version(api, tmp_path, first):
    halted = 0
    for seed in range(first, first + int(os.environ.get("READING_SEEDS", 60))):
        missing, reasons = play(seed, api, tmp_path / str(seed))
        assert all(reasons), seed
        assert reasons or not missing, seed
        halted += bool(reasons)
    assert halted < (seed - first) / 5


def test_the_model_loses_rows_once_shifts_go_unnoticed(api, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("rowferry.run.versions"), "_note_shift", lambda partition, former_value: None)
    assert any(play(seed, api, tmp_path / str(seed))[0] for seed in range(300))
