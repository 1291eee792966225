"""A user's folder: the job as it stands, its input file and its environment."""

import csv
import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from simulation.scenario import SOURCE, TARGET

from rowferry.job.document import Document
from rowferry.job.job import Job

OUTPUTS = {
    "file": {"file": "out.jsonl"},
    "table": {"database": "sqlite:///out.db", "table": "items"},
}
PERSON = {"id": {"from": "id"}, "name": {"from": "name"}}


@dataclass(frozen=True)
class Plan:
    """What an edit of the job can change."""

    name: str
    source: str  # "file", "api" or "incremental"
    tier: str | None
    key: str | None
    method: str | None  # "POST", "PUT", "two steps", or None for a job that only pulls
    output: str | None  # a key of OUTPUTS

    @property
    def has_api(self) -> bool:
        return self.source != "file"

    def selects(self, person: dict) -> bool:
        return self.tier in (None, person["tier"])


def save_job(folder: Path, plan: Plan) -> None:
    for old in folder.glob("job*.json"):
        old.unlink()
    (folder / plan.name).write_text(json.dumps(_job_data(plan)))


@lru_cache(5000)
def load_job(folder: Path, plan: Plan, token: str, tenant: str) -> Job:
    """As `Job.load` gives it, less the parsing of YAML, which would take most of a life's time."""
    document = Document.of(plan.name, _job_data(plan))
    return Job(document, folder, folder / plan.name, {"TOKEN": token, "TENANT": tenant})


def _job_data(plan: Plan) -> dict:
    job = {"version": 1, "input": _input(plan), "execution": {"concurrency": 2}}
    if plan.method:
        job["steps"] = _steps(plan)
    if plan.output:
        job["output"] = OUTPUTS[plan.output] | {"columns": {"id": "{{ row.id }}", "name": "{{ row.name }}"}}
    return job


def write_csv(path: Path, rows: list[dict], columns: list[str]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def _input(plan: Plan) -> dict:
    read = {"key": plan.key} if plan.key else {}
    if not plan.has_api:
        return read | {"file": "people.csv"} | ({"where": f"row.tier == '{plan.tier}'"} if plan.tier else {})
    query = {"page": "{{ page }}"} | ({"tier": plan.tier} if plan.tier else {})
    if plan.source == "incremental":
        read["incremental"] = {"cursor": "row.at"}
        query["since"] = "{{ state }}"
    http = {"url": f"{SOURCE}/people", "query": query}
    if not plan.method:
        http["auth"] = {"bearer": "{{ env.TOKEN }}"}
    return read | {"http": http, "records": "body.data", "paginate": {"next": "body.next"}}


def _steps(plan: Plan) -> list[dict]:
    common = {"json": PERSON, "auth": {"bearer": "{{ env.TOKEN }}"}, "headers": {"X-Tenant": "{{ env.TENANT }}"}}
    if plan.method == "PUT":
        return [{"method": "PUT", "url": f"{TARGET}/people/{{{{ row.id }}}}", **common}]
    kinds = ["people", "notes"] if plan.method == "two steps" else ["people"]
    return [{"url": f"{TARGET}/{kind}", **common} for kind in kinds]
