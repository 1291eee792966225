"""A file to an API."""

import csv
import itertools
import json
import sys

from rig import COLUMNS, LIBRARY, PEERS, ROWFERRY, Contender, Rig, report

ROWS = 100_000
PLAIN = {name: {"from": name} for name in COLUMNS}


def send_job(rig: Rig, rows: int, concurrency: int, url: str = "", key: bool = False, **sections) -> str:
    job = {
        "input": {"file": rig.rows_file(rows), **({"key": "row.id"} if key else {})},
        "request": {"url": f"{url or rig.url}/rows", "json": PLAIN},
        "execution": {
            "concurrency": concurrency,
            **({"tls": {"ca_file": "ca.pem"}} if url.startswith("https") else {}),
        },
    }
    return rig.job("keyed" if key else "send", job | sections)


def script(rig: Rig, mode: str, rows: int, concurrency: int, url: str = "") -> Contender:
    command = [
        sys.executable,
        PEERS / "send_aiohttp.py",
        mode,
        rig.rows_file(rows),
        f"{url or rig.url}/rows",
        str(concurrency),
    ]
    return rig.sending("aiohttp script", command, rows // 500 if mode == "batch" else rows)


def curl(rig: Rig, url: str, concurrency: int) -> Contender:
    """Its bodies are built beforehand, off the clock. Over TLS it speaks HTTP/1.1, as the script does."""
    with (rig.folder / rig.rows_file(ROWS)).open() as rows, (rig.folder / "curl.txt").open("w") as config:
        for number, row in enumerate(csv.DictReader(rows)):
            config.write("next\n" * bool(number) + f"url={url}/rows\njson={json.dumps(json.dumps(row))}\n")
            config.write("cacert=ca.pem\nhttp1.1\n" * url.startswith("https"))
    return rig.sending("curl", ["curl", "-s", "--parallel", "--parallel-max", str(concurrency), "-K", "curl.txt"], ROWS)


def send(rig: Rig) -> None:
    http1_url = f"https://127.0.0.1:{rig.http1_port}"
    for url, kind in ((rig.url, ""), (http1_url, ", TLS"), (rig.tls_url, ", TLS with HTTP/2")):
        for concurrency in (8, 64):
            ours = rig.sending("rowferry", [*ROWFERRY, "run", send_job(rig, ROWS, concurrency, url)], ROWS)
            title = f"100,000 rows, concurrency {concurrency}{kind}"
            rig.compare(title, ROWS, ours, script(rig, "plain", ROWS, concurrency, url), curl(rig, url, concurrency))


def startup(rig: Rig) -> None:
    ours = rig.sending("rowferry", [*ROWFERRY, "run", send_job(rig, 1, 1)], 1)
    rig.compare("one row", 1, ours, script(rig, "plain", 1, 1), rounds=rig.rounds * 5)


def million(rig: Rig) -> None:
    ours = rig.sending("rowferry", [*ROWFERRY, "run", send_job(rig, 10 * ROWS, 64)], 10 * ROWS)
    rig.compare("1,000,000 rows, concurrency 64", 10 * ROWS, ours, rounds=1)


def computed(rig: Rig) -> None:
    fields = {
        "email": "{{ row.email | lower }}",
        "cents": "{{ row.amount | number * 100 }}",
        "active": "{{ row.active | bool }}",
    }
    request = {
        "url": rig.url + "/rows/{{ row.id }}",
        "json": fields | {"name": {"from": "name"}, "note": {"from": "note"}},
        "rules": [{"if": "not body.ok", "then": "fail"}],
    }
    _with_and_without_key(rig, "templated URL, three computed fields, a rule", "computed", ROWS, 64, request=request)


def batches(rig: Rig) -> None:
    request = {"url": f"{rig.url}/rows", "json": {"items": "{{ items }}"}}
    _with_and_without_key(rig, "batches of 500", "batch", ROWS, 8, request=request, batch={"size": 500})


def _with_and_without_key(rig: Rig, title: str, mode: str, rows: int, concurrency: int, **sections) -> None:
    requests = rows // 500 if mode == "batch" else rows
    plain, keyed = (
        rig.sending("rowferry", [*ROWFERRY, "run", send_job(rig, rows, concurrency, key=key, **sections)], requests)
        for key in (False, True)
    )
    peer = script(rig, mode, rows, concurrency)
    rig.race(plain, keyed, peer)
    report(title, rows, plain, peer)
    report(f"{title}, with a key", rows, keyed, peer)


def library(rig: Rig) -> None:
    job = send_job(rig, ROWS, 64)
    rig.compare(
        "the library, 100,000 rows",
        ROWS,
        rig.sending("library", [*LIBRARY, job], ROWS),
        rig.sending("the command", [*ROWFERRY, "run", job], ROWS),
    )


def validate(rig: Rig) -> None:
    loop = "import csv, sys\nfor row in csv.DictReader(open(sys.argv[1], newline='')): pass"
    ours = Contender("rowferry", [*ROWFERRY, "validate", send_job(rig, 10 * ROWS, 1)])
    rig.compare(
        "validate, 1,000,000 rows",
        10 * ROWS,
        ours,
        Contender("DictReader", [sys.executable, "-c", loop, rig.rows_file(10 * ROWS)]),
    )


def rerun(rig: Rig) -> None:
    command = [*ROWFERRY, "run", send_job(rig, 10 * ROWS, 64, key=True)]
    first, second = rig.sending("its first run", command, 10 * ROWS), rig.sending("rowferry", command, 0, fresh=False)
    rig.race(first, second, rounds=1)
    report("1,000,000 keyed rows, first run", 10 * ROWS, first)
    report("1,000,000 keyed rows, unchanged rerun", 10 * ROWS, second, first)


def hourly(rig: Rig) -> None:
    """A sync that finds ten new rows each time, in a job that has had one run and in one that has had 500."""
    pages = rig.folder / "pages"
    pages.mkdir(exist_ok=True)
    read = {"http": {"url": f"{rig.url}/parts/77"}, "incremental": {"cursor": "row.id"}, "key": "row.id"}
    job = {"input": read, "request": {"method": "PUT", "url": rig.url + "/rows/{{ row.id }}", "json": "{{ row }}"}}
    numbers = itertools.count()

    def hour(title: str, name: str) -> Contender:
        contender = rig.sending(title, [*ROWFERRY, "run", rig.job(name, job)], 11, fresh=False)
        count_requests = contender.prepare

        def prepare():
            (pages / "77-0.json").write_text(json.dumps([{"id": next(numbers)} for _ in range(10)]))
            count_requests()

        contender.prepare = prepare
        return contender

    rig.forget()
    rig.race(hour("warming up", "old"), rounds=500)
    old, firsts = hour("rowferry", "old"), [hour("its first run", f"new-{number}") for number in range(15)]
    for first in firsts:
        rig.race(old, first, rounds=1)
    firsts[0].seconds = [first.seconds[0] for first in firsts]
    report("an hourly sync of ten rows, after 500 runs", 1, old, firsts[0])
    (pages / "77-0.json").unlink()


SUITES = (send, startup, million, computed, batches, library, validate, rerun, hourly)
