"""Saves projects as this release stores them. Run it once for each new format version: make.py FOLDER

A saved project is never made again: test_stored.py holds every later release to it.
"""

import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import DROP, HANG, Api, Work

SENDING = {
    "keyed.yaml": """
        input: {file: rows.csv, key: row.id}
        request: {url: "{{ env.BASE }}/keyed", json: {id: {from: id}}}
        output: {file: ids.csv, columns: {old: {from: id}, new: "{{ body.id }}"}}
    """,
    "keyless.yaml": """
        input: {file: rows.csv}
        request: {url: "{{ env.BASE }}/keyless", json: {id: {from: id}}}
    """,
    "pull.yaml": """
        input:
          http: {url: "{{ env.BASE }}/pull", query: {since: "{{ state }}"}}
          incremental: {cursor: row.at}
        output: {file: pulled.jsonl}
    """,
}
SYNCING = {
    "parents.yaml": """
        input:
          each: {http: {url: "{{ env.BASE }}/repos"}}
          http: {url: "{{ env.BASE }}/of/{{ parent.owner.login }}", query: {since: "{{ state }}"}}
          incremental: {cursor: row.at}
        output: {database: "sqlite:///out.sqlite", table: items}
    """,
    "midway.yaml": """
        input:
          http: {url: "{{ env.BASE }}/paged", query: {page: "{{ page }}"}}
          records: body.data
          paginate: {next: body.next}
          incremental: {cursor: row.at}
        output: {file: paged.jsonl}
    """,
    "killed.yaml": """
        input: {file: rows.csv}
        request: {url: "{{ env.BASE }}/killed", json: {id: {from: id}}, idempotency_key: Idempotency-Key}
        output: {file: ids.csv, columns: {old: {from: id}, new: "{{ body.id }}"}}
    """,
    "token.yaml": """
        input: {file: rows.csv, key: row.id}
        request:
          method: PUT
          url: "{{ env.BASE }}/put/{{ row.id }}"
          auth: {oauth2: {token_url: "{{ env.BASE }}/token", client_id: ferry, refresh_token: first-refresh-token}}
    """,
}
BASE = "http://127.0.0.1:9"
"""A job's memory belongs to its host, so the server of the day stands in for this address as its proxy."""
PULLED = [{"id": 1, "at": "2024-01-01T00:00:00Z"}, {"id": 2, "at": "2024-01-02T00:00:00Z"}]


def environment(api):
    return {"BASE": BASE, "HTTP_PROXY": api.url}


def sending(work, request):
    if request.method == "GET":
        return 200, PULLED
    if request.path.endswith("keyed") and request.json["id"] == "04":
        return killing(work)
    return {"02": 422, "03": DROP}.get(request.json["id"], (201, {"id": f"new-{request.json['id']}"}))


def syncing(work, request):
    match request.path.removeprefix(BASE).split("/")[1:]:
        case ["repos"]:
            return 200, [{"owner": {"login": login, "followers": 1}} for login in ("ada", "bob")]
        case ["of", login]:
            return 200, [row | {"of": login} for row in PULLED]
        case ["paged"]:
            return killing(work) if request.query.get("page") else (200, {"data": PULLED, "next": "2"})
        case ["killed"] if request.json["id"] == "03":
            work.write("key.txt", request.headers["Idempotency-Key"])
            return killing(work)
        case ["killed"]:
            return 201, {"id": f"new-{request.json['id']}"}
        case ["token"]:
            return 200, {"access_token": "an-access-token", "refresh_token": "second-refresh-token"}
    return 200


def killing(work):
    time.sleep(0.5)  # so that all that came before is on disk
    work.process.kill()
    return HANG


def make(target: Path, jobs: dict[str, str], serve) -> None:
    with tempfile.TemporaryDirectory() as folder, Work(Path(folder)) as work, Api() as api:
        api.handler = lambda request: serve(work, request)
        work.write("rows.csv", "id\n01\n02\n03\n04\n05\n06\n")
        for name in reversed(jobs):
            work.job(jobs[name], name)
            work.run("run", name, env=environment(api))
        for path in work.path.rglob("*.db"):  # free pages hold this machine's paths
            with closing(sqlite3.connect(path)) as db:
                db.execute("VACUUM")
        skipped = shutil.ignore_patterns("*lock", "reserve", "*-shm", "summary.json", ".gitignore", "output-*")
        shutil.copytree(folder, target, ignore=skipped)
        (target / ".rowferry").rename(target / "home")  # git ignores the real name


if __name__ == "__main__":
    for project, jobs, serve in (("sending", SENDING, sending), ("syncing", SYNCING, syncing)):
        if not Path(sys.argv[1], project).exists():
            make(Path(sys.argv[1], project), jobs, serve)
