"""Real connectors from PyPI as inputs, and Airbyte's own models and reader on our output."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from harness import wait_for
from servers.base import find
from test_airbyte_source import TOKEN, serve

FAKER = {"count": 100, "seed": 1, "always_updated": False, "parallelism": 1}

# The CDK's entrypoint reads the catalog and the state that we are given, and its reader takes what we print.
READER = """
import json, subprocess, sys
from airbyte_cdk.models import *
from airbyte_cdk.sources.source import Source
from airbyte_cdk.test.entrypoint_wrapper import EntrypointOutput

def call(*args, config="config.json"):
    command = [sys.argv[1], "-m", "rowferry", "airbyte", "job.yaml", *args, "--config", config]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    for line in lines:
        AirbyteMessageSerializer.load(json.loads(line))  # the reader would take a bad one for a log line
    return EntrypointOutput(lines)

def read(states, **options):
    json.dump([AirbyteStateMessageSerializer.dump(state) for state in states], open("state.json", "w"))
    assert len(Source.read_state("state.json")) == len(states)
    output = call("read", "--catalog", "catalog.json", "--state", "state.json", **options)
    statuses = [status.value for status in output.get_stream_statuses("orders")]
    counted = sum(message.state.sourceStats.recordCount for message in output.state_messages)
    print(json.dumps([len(output.records), counted, statuses, len(output.errors)]))
    return list({m.state.stream.stream_descriptor.name: m.state for m in output.state_messages}.values())

assert call("spec").spec_messages[0].spec.connectionSpecification["required"] == ["TOKEN"]
for config, status in (("config.json", Status.SUCCEEDED), ("wrong.json", Status.FAILED)):
    assert call("check", config=config).connection_status_messages[0].connectionStatus.status == status
streams = [
    ConfiguredAirbyteStream(stream, stream.supported_sync_modes[-1], DestinationSyncMode.append)
    for stream in call("discover").catalog.catalog.streams
]
json.dump(ConfiguredAirbyteCatalogSerializer.dump(ConfiguredAirbyteCatalog(streams)), open("catalog.json", "w"))
read(read([]))
read([], config="wrong.json")
"""


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def faker(config, **keys):
    return {"airbyte": {"command": [find("source-faker", "airbyte-source-faker/bin")], "config": config, **keys}}


def query(work, sql):
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(work.path / "out.db")) as db:
        return db.execute(sql).fetchone()


def run(work):
    done = work.run("run", "job.yaml")
    assert done.code == 0, done.err
    return work.summary()["succeeded"]


def test_faker_into_sqlite_and_a_second_run_reads_nothing(work):
    work.job({"input": faker(FAKER), "output": {"database": "sqlite:///out.db"}})
    assert (run(work), run(work)) == (300, 0)
    assert [query(work, f"SELECT count(*) FROM {name}") for name in ("users", "products", "purchases")] == [(100,)] * 3


def test_faker_into_an_api_and_a_second_run_sends_nothing(work, api):
    request = {"url": api.url + "/{{ stream }}", "json": {"id": {"from": "id"}}}
    work.job({"input": faker(FAKER, streams=["users"]), "request": request})
    assert (run(work), run(work)) == (100, 0)
    assert [(request.path, request.json["id"]) for request in api.requests] == [("/users", n + 1) for n in range(100)]


def test_a_kill_on_the_way_loses_none_of_fakers_rows(work):
    source = faker(FAKER | {"count": 8000, "records_per_slice": 100}, streams=["users"]) | {"key": "row.id"}
    work.job({"input": source, "output": {"database": "sqlite:///out.db"}})
    process = work.start("run", "job.yaml")
    wait_for(lambda: (query(work, "SELECT count(*) FROM users") or (0,))[0] >= 300)
    process.kill()
    assert process.finish().code == -9 and query(work, "SELECT count(*) FROM users") < (8000,)
    run(work)
    assert query(work, "SELECT count(*), count(DISTINCT id) FROM users") == (8000, 8000)


def test_a_low_code_manifest(work, api):
    rows = [{"id": n, "at": f"2024-01-0{n}T00:00:00Z"} for n in (1, 2, 3)]
    api.handler = lambda request: (200, [row for row in rows if row["at"] >= request.query["since"]])
    stream = {
        "type": "DeclarativeStream",
        "name": "orders",
        "schema_loader": {"type": "InlineSchemaLoader", "schema": {"type": "object", "properties": {}}},
        "retriever": {
            "type": "SimpleRetriever",
            "requester": {"type": "HttpRequester", "url": "{{ config.url }}/orders"},
            "record_selector": {"type": "RecordSelector", "extractor": {"type": "DpathExtractor", "field_path": []}},
        },
        "incremental_sync": {
            "type": "DatetimeBasedCursor",
            "cursor_field": "at",
            "datetime_format": "%Y-%m-%dT%H:%M:%SZ",
            "start_datetime": "2024-01-01T00:00:00Z",
            "start_time_option": {"type": "RequestOption", "inject_into": "request_parameter", "field_name": "since"},
        },
    }
    check = {"type": "CheckStream", "stream_names": ["orders"]}
    manifest = {"version": "7.0.0", "type": "DeclarativeSource", "check": check, "streams": [stream]}
    work.write("manifest.yaml", json.dumps(manifest | {"spec": {"type": "Spec", "connection_specification": {}}}))
    command = [find("source-declarative-manifest", "airbyte-cdk/bin")]
    source = {"command": command, "manifest": "manifest.yaml", "config": {"url": api.url}}
    work.job({"input": {"airbyte": source}, "output": {"file": "out.jsonl"}})
    assert run(work) == 3
    rows.append({"id": 4, "at": "2024-01-04T00:00:00Z"})
    assert run(work) == 1
    assert (api.requests[-1].query["since"], work.jsonl("out.jsonl")) == (rows[2]["at"], rows)


def test_the_cdk_reads_a_job_from_end_to_end(work, api):
    serve(api, work)
    work.write("wrong.json", json.dumps({"TOKEN": TOKEN[::-1]}))
    command = [find("python", "airbyte-cdk/bin"), "-c", READER, sys.executable]
    done = subprocess.run(command, cwd=work.path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    complete = ["STARTED", "RUNNING", "COMPLETE"]
    expected = [[7, 7, complete, 0], [3, 3, complete, 0], [0, 0, ["STARTED", "INCOMPLETE"], 2]]
    assert [json.loads(line) for line in done.stdout.splitlines()] == expected
