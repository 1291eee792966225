"""What a seed decides beforehand: the job, the servers' habits, and the commands with their mishaps."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from rowferry.job.job import Job
from simulation.world import EPOCH

BATCH_SIZE = 4
PARTS = ["a", "b", "c"]
SOURCE, TARGET = "http://source.invalid", "http://target.invalid"
INCREMENTAL = {
    "cursor": {"cursor": "row.at"},
    "lookback": {"cursor": "row.at", "lookback": 3},
    "window": {"start": EPOCH - 8, "window": 8},
    "token": {"token": "body.position"},
}
OUTPUTS = {
    "file": {"file": "out.jsonl"},
    "table": {"database": "sqlite:///out.db", "table": "items"},
    "replaced table": {"database": "sqlite:///out.db", "table": "items", "mode": "replace"},
}


class Shape(NamedTuple):
    source: str  # "file", "plain", or a key of INCREMENTAL
    parents: str  # "none", "listed" or "fetched"
    risk: str  # "unsafe", "idempotency key" or "idempotent"
    batch: str  # "none", "whole" or "itemized"
    polls: bool
    keyed: bool
    paced: bool
    sends: bool
    output: str  # "none", or a key of OUTPUTS

    @property
    def effects(self) -> list[int]:
        """The steps that change something at the server."""
        return [0, 2] if self.polls and self.batch == "none" else [0]


@dataclass
class Command:
    verb: str = "run"
    retry: tuple[str, ...] = ()
    limit: int | None = None
    mishap: str | None = None  # "crash", "stop", "force", "full disk" or "takeover"
    at: int = 0
    broken_part: str | None = None


@dataclass
class Scenario:
    shape: Shape
    rows: int
    repeats: bool
    block_rows: int
    concurrency: int
    latency_seconds: float
    sync_seconds: float
    trouble_share: float
    rounds: list[list[Command]]
    """After each round, commands with no mishap finish the run."""


def loads_only_once(shape: Shape) -> bool:
    return not shape.sends and shape.output == "table" and not shape.keyed and shape.source not in INCREMENTAL


def draw(random: Random) -> Scenario:
    pick = random.choice
    sends = random.random() < 0.75
    source = "file" if random.random() < (0.65 if sends else 0.2) else pick(["plain", *INCREMENTAL])
    outputs = ["file", "table"] if sends or source in INCREMENTAL else list(OUTPUTS)
    shape = Shape(
        source,
        parents="none" if source == "file" else pick(["none", "listed", "fetched"]),
        risk=pick(["unsafe", "unsafe", "idempotency key", "idempotent"]),
        batch=pick(["none", "none", "none", "whole", "itemized", "itemized"]),
        polls=random.random() < 0.3,
        keyed=random.random() < 0.5,
        paced=source == "file" and random.random() < 0.15,
        sends=sends,
        output=pick(outputs) if not sends or random.random() < 0.3 else "none",
    )
    # The job's lock keeps a second owner from the file, and the simulation has no locks.
    mishaps = ["crash"] * 5 + ["stop", "force", "full disk", None] + ["takeover"] * (shape.output != "file")
    latency = pick([0.0003, 0.003, 0.03, 0.03])
    rows = random.randint(30, 120) if latency < 0.001 and source == "file" else random.randint(1, 16)

    def command(is_first: bool) -> Command:
        verb = "run" if is_first else pick(["run", "resume", "resume"])
        return Command(
            verb,
            retry=pick([(), (), ("failed",), ("unknown",), ("failed", "unknown")])
            if verb == "resume" and sends
            else (),
            limit=random.randint(1, rows) if verb == "run" and sends and random.random() < 0.15 else None,
            mishap=pick(mishaps),
            at=random.randint(1, 20 + 15 * is_first + pick([0, 1, 4]) * rows),
            broken_part=pick([None, None, *PARTS]),
        )

    # To load a table with no key a second time is a question, which the life test answers.
    round_count = 1 if source == "file" or loads_only_once(shape) else 2
    return Scenario(
        shape,
        rows,
        repeats=sends
        and shape.keyed
        and shape.risk == "idempotent"
        and source in ("file", "cursor", "lookback", "token"),
        block_rows=max(pick([1, 3, 5, 1000]), rows // 10),
        concurrency=pick([1, 2, 3, 8]),
        latency_seconds=latency,
        sync_seconds=pick([0.0001, 0.001]),
        trouble_share=pick([0, 0.1, 0.4]) * min(1, 16 / rows),
        rounds=[[command(n == 0) for n in range(random.randint(1, 4))] for _ in range(round_count)],
    )


@cache
def job_for(shape: Shape, folder: Path) -> Job:
    job = {
        "version": 1,
        "input": _input(shape) | ({"key": "row.key"} if shape.keyed else {}),
        "retry": {"max_attempts": 3, "initial_backoff_seconds": 0.01},
    }
    if shape.output != "none":
        job["output"] = OUTPUTS[shape.output] | ({"columns": {"id": "{{ row.id }}"}} if shape.sends else {})
    if not shape.sends:
        return Job.from_data(job, "job", folder, {})
    job["steps"] = _steps(shape)
    if shape.batch != "none":
        job["batch"] = {"size": BATCH_SIZE, "item": {"from": "id"}}
    if shape.batch == "itemized":
        rules = [{"if": "result.state == 'busy'", "then": "retry"}, {"if": "result.state == 'bad'", "then": "fail"}]
        job["batch"] |= {"results": "body.results", "match_index": "result.index", "rules": rules}
    if shape.paced:
        job["execution"] = {"rate_limit": {"requests_per_second": 200}}
    return Job.from_data(job, "job", folder, {})


def _input(shape: Shape) -> dict:
    if shape.source == "file":
        return {"file": "rows.jsonl"}
    paging = {"records": "body.data", "paginate": {"next": "body.next"}}
    query = {"page": "{{ page }}"}
    read = {"http": {"url": f"{SOURCE}/rows", "query": query}, **paging}
    if shape.parents != "none":
        query["part"] = "{{ parent.name }}"
        fetched = {"http": {"url": f"{SOURCE}/parts", "query": {"page": "{{ page }}"}}, **paging}
        read["each"] = fetched if shape.parents == "fetched" else [{"name": name} for name in PARTS]
    if shape.source in INCREMENTAL:
        read["incremental"] = INCREMENTAL[shape.source]
        bounds = {"since": "{{ window.start }}", "before": "{{ window.end }}"}
        query |= {"window": bounds, "token": {"after": "{{ state }}"}}.get(shape.source, {"since": "{{ state }}"})
    return read


def _steps(shape: Shape) -> list[dict]:
    risks = {"idempotent": {"idempotent": True}, "idempotency key": {"idempotency_key": "Idempotency-Key"}}
    write = {"json": [{"from": "id"}] if shape.batch == "none" else "{{ items }}", **risks.get(shape.risk, {})}
    if not shape.polls:
        return [{"url": f"{TARGET}/0", **write}]
    poll = {"method": "GET", "url": f"{TARGET}/1", "query": {"task": "{{ made.task }}"}, "until": "body.done"}
    steps = [{"name": "made", "url": f"{TARGET}/0", **write}, poll, {"url": f"{TARGET}/2", **write}]
    return steps if shape.batch == "none" else steps[:2]
