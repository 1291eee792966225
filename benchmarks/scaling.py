"""Every kind of input, output and request at one row, the usual size and ten times that."""

import json
import subprocess
import sys

from cluster import postgres, sql
from pulling import PAGES, PER_PAGE, pull_job
from rig import COLUMNS, LIBRARY, ROWFERRY, Contender, Rig
from sending import PLAIN, send_job

SIZES = (1, 20_000, 200_000)
CONVERT = "import rowferry, sys; sys.exit(not rowferry.run(sys.argv[1], again=True).ok)"


def converted(rig: Rig, rows: int, output: dict) -> None:
    job = rig.job("convert", {"input": {"file": rig.rows_file(rows)}, "output": output})
    subprocess.run([sys.executable, "-c", CONVERT, job], cwd=rig.folder, check=True)


def kinds(rig: Rig, rows: int, database: str):
    plain, url = {"file": rig.rows_file(rows)}, f"{rig.url}/rows"
    to_jsonl, busy = {"output": {"file": "out/rows.jsonl"}}, {"execution": {"concurrency": 32}}
    for ending in ("csv", "csv.gz", "jsonl", "json", "parquet", "xlsx"):
        converted(rig, rows, {"file": f"in-{rows}.{ending}"})
        yield f"{ending} in", {"input": {"file": f"in-{rows}.{ending}"}, **to_jsonl}
        yield f"{ending} out", {"input": plain, "output": {"file": f"out/rows.{ending}"}}
    converted(rig, rows, {"database": f"sqlite:///in-{rows}.db", "table": "t"})
    yield "SQLite in", {"input": {"database": f"sqlite:///in-{rows}.db", "query": "SELECT * FROM t"}, **to_jsonl}
    yield "SQLite out", {"input": plain | {"key": "row.id"}, "output": {"database": "sqlite:///out/t.db", "table": "t"}}
    converted(rig, rows, {"database": database, "table": f"in_{rows}"})
    yield "PostgreSQL in", {"input": {"database": database, "query": f"SELECT * FROM in_{rows}"}, **to_jsonl}
    yield "PostgreSQL out", {"input": plain | {"key": "row.id"}, "output": {"database": database, "table": "made"}}
    yield "standard output", {"input": plain, "output": {"file": "-"}}
    paged = json.loads((rig.folder / pull_job(rig, partitions=rows // (PAGES * PER_PAGE))).read_text())
    yield "API in", paged if rows > 1 else {"input": {"http": {"url": url}}, **to_jsonl}
    connector = [*ROWFERRY, "airbyte", rig.job("connector", {"input": plain})]
    yield "Airbyte connector in", {"input": {"airbyte": {"command": connector}}, **to_jsonl}
    yield "csv in, rows of 4 KB", {"input": {"file": rig.rows_file(rows, 20)}, **to_jsonl}
    one = {"url": url, "json": PLAIN}
    checked = {"rules": [{"if": "not body.ok", "then": "fail"}]}
    for name, sections in {
        "json request": {"request": one},
        "PUT by key": {
            "input": plain | {"key": "row.id"},
            "request": one | {"method": "PUT", "url": url + "/{{ key }}"},
        },
        "form request": {"request": {"url": url, "form": PLAIN}},
        "GET with a query": {
            "request": {"method": "GET", "url": url, "query": {name: PLAIN[name] for name in COLUMNS[:3]}}
        },
        "ndjson batches": {"request": {"url": url, "ndjson": "{{ items }}"}, "batch": {"size": 500}},
        "two steps": {"steps": [one | {"name": "made"}, {"method": "GET", "url": url + "/{{ made.id }}"}]},
        "ids to a file": {"request": one, "output": {"file": "out/ids.csv", "columns": {"id": "{{ body.id }}"}}},
        "json request, rows of 4 KB": {"input": {"file": rig.rows_file(rows, 20)}, "request": one},
        "replies of 100 KB, parsed": {"request": {"method": "GET", "url": f"{rig.url}/large", **checked}},
    }.items():
        yield name, {"input": plain, **busy, **sections}


def scaling(rig: Rig) -> None:
    with postgres() as database:
        _time_kinds(rig, database)


def _time_kinds(rig: Rig, database: str) -> None:
    def prepare():
        rig.forget()
        sql(database, "DROP TABLE IF EXISTS made")

    cells: dict[str, list[str]] = {}
    for rows in SIZES:
        for name, job in kinds(rig, rows, database):

            def check(rows=rows):
                (summary,) = rig.folder.glob(".rowferry/runs/*/summary.json")
                assert json.loads(summary.read_bytes())["succeeded"] == rows

            path = rig.job("scaling", job)
            both = [Contender(name, [*start, path], check, prepare) for start in ([*ROWFERRY, "run"], LIBRARY)]
            rig.race(*both, rounds=1)
            cells.setdefault(name, []).append(
                f"{both[0].median:.2f} / {both[1].median:.2f} s, {both[0].megabytes:.0f} MB"
            )
    print("\n| command / library | " + " | ".join(f"{rows:,} rows" for rows in SIZES) + " |\n|---|---|---|---|")
    print("\n".join(f"| {name} | {' | '.join(row)} |" for name, row in cells.items()), flush=True)


def large_run(rig: Rig) -> None:
    """What is asked of a run of 5,000,000 rows, of which the last 1,000 are still to go."""
    rows, request = 5_000_000, {"url": f"{rig.url}/rows", "json": "{{ items }}"}
    job = send_job(rig, rows, 8, request=request, batch={"size": 500})
    rig.forget()
    print("\n| on a run of 5,000,000 rows | seconds | peak memory |\n|---|---|---|")
    for words in (["run", job, "--limit", "4999000"], ["status"], ["export", "--only", "unprocessed"], ["resume"]):
        rig.race(timed := Contender(words[0], [*ROWFERRY, *words]), rounds=1)
        print(f"| `{words[0]}` | {timed.median:.2f} | {timed.megabytes:.0f} MB |", flush=True)


SUITES = (scaling, large_run)
