"""`rowferry airbyte`: a job as a source connector."""

import json
import signal
import threading

import pytest
from harness import HANG, loads, wait_for

TOKEN = "a-long-token-123"


def day(n):
    return f"2024-01-{n:02}T00:00:00Z"


def serve(api, work):
    """An incremental stream in two partitions, and a plain one. Gives the former's rows."""
    rows = [{"id": n, "part": "ab"[n % 2], "at": day(n), "price": 1.5} for n in range(1, 7)]

    def handler(request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 403, f"{request.headers['Authorization']} is wrong"
        if request.path == "/plans":
            return 200, b'[{"code": "007", "n": 1.10, "text": "a\\nb"}]'
        return 200, [r for r in rows if r["part"] == request.path[1:] and r["at"] >= request.query.get("since", "")]

    api.handler, auth = handler, {"bearer": "{{ env.TOKEN }}"}
    orders = {
        "each": ["a", "b"],
        "http": {"url": api.url + "/{{ parent }}", "query": {"since": "{{ state }}"}, "auth": auth},
        "key": "row.id",
        "incremental": {"cursor": "row.at"},
    }
    plans = {"http": {"url": api.url + "/plans", "query": {"n": "{{ env.PER_PAGE | default(9) }}"}, "auth": auth}}
    work.job({"input": {"streams": {"orders": orders, "plans": plans}}, "output": {"file": "{{ stream }}.jsonl"}})
    work.write("config.json", json.dumps({"TOKEN": TOKEN}))
    return rows


@pytest.fixture
def rows(api, work):
    return serve(api, work)


def start_reading(work, state=None, **modes):
    streams = [{"stream": {"name": name}, "sync_mode": mode} for name, mode in modes.items()]
    work.write("catalog.json", json.dumps({"streams": streams}))
    work.write("state.json", json.dumps(state or []))
    files = ["--config", "config.json", "--catalog", "catalog.json", "--state", "state.json"]
    return work.start("airbyte", "job.yaml", "read", *files, env={"TMPDIR": str(work.path)})


def read(work, state=None, code=0, **modes):
    done = start_reading(work, state, **modes).finish()
    assert done.code == code, done.out + done.err
    return [loads(line) for line in done.out.splitlines()]


def ask(work, action):
    done = work.run("airbyte", "job.yaml", action, "--config", "config.json")
    assert done.code == 0, done.err
    return loads(done.out)


def ids(messages):
    return sorted(message["record"]["data"]["id"] for message in messages if "record" in message)


def last_state(messages):
    return [{"stream": [message["state"] for message in messages if "state" in message][-1]["stream"]}]


def kinds(messages):
    return [m.get("trace", {}).get("stream_status", {}).get("status") or m["type"] for m in messages]


def test_the_spec_is_the_inputs_env_names(work, rows):
    schema = loads(work.run("airbyte", "job.yaml", "spec").out)["spec"]["connectionSpecification"]
    assert (list(schema["properties"]), schema["required"]) == (["PER_PAGE", "TOKEN"], ["TOKEN"])
    assert schema["properties"]["TOKEN"]["airbyte_secret"]


def test_check_says_why_it_failed_and_masks_the_token(work, rows):
    assert ask(work, "check")["connectionStatus"] == {"status": "SUCCEEDED"}
    for config, said in (('{"TOKEN": "a-wrong-token"}', "[env.TOKEN] is wrong"), ("{}", "not set"), ("[", "--config")):
        work.write("config.json", config)
        answer = ask(work, "check")["connectionStatus"]
        assert answer["status"] == "FAILED" and said in answer["message"]


def test_discover_describes_each_stream_from_a_sample(work, rows):
    orders, plans = ask(work, "discover")["catalog"]["streams"]
    assert (orders["source_defined_primary_key"], orders["default_cursor_field"]) == ([["id"]], ["at"])
    assert orders["json_schema"]["properties"]["price"] == {"type": ["null", "number"]}
    assert (orders["supported_sync_modes"][-1], plans["supported_sync_modes"]) == ("incremental", ["full_refresh"])


def test_messages_come_in_order_and_values_as_written(work, rows):
    messages = read(work, plans="full_refresh")
    assert kinds(messages) == ["STARTED", "RUNNING", "RECORD", "STATE", "COMPLETE"]
    assert '"data":{"code":"007","n":1.10,"text":"a\\nb"}' in work.process.out
    assert messages[3]["state"]["sourceStats"] == {"recordCount": 1}
    assert not (work.path / ".rowferry").exists()


def test_the_state_is_what_the_state_command_shows_and_reading_goes_on_from_it(work, rows):
    state = last_state(first := read(work, orders="incremental"))
    assert ids(first) == [1, 2, 3, 4, 5, 6]
    assert work.run("run", "job.yaml", env={"TOKEN": TOKEN}).code == 0
    shown = loads(work.run("state", "job.yaml", "--json", env={"TOKEN": TOKEN}).out)["positions"]
    assert state[0]["stream"]["stream_state"] == {"positions": shown} and len(shown) == 2
    rows.append({"id": 8, "part": "a", "at": day(8)})
    assert ids(read(work, state, orders="incremental")) == [5, 6, 8]
    assert len(ids(read(work, state, orders="full_refresh"))) == 7


def test_windows_go_on_from_their_state(work, api):
    api.handler = lambda request: (200, [{"id": request.query["from"]}])
    http = {"url": api.url, "query": {"from": "{{ window.start }}"}}
    work.job({"input": {"http": http, "incremental": {"start": day(1), "window": "5000d"}}})
    work.write("config.json", "{}")
    state = last_state(read(work, input="incremental"))
    assert state[0]["stream"]["stream_state"]["positions"]["input"][0][0] == day(1)
    state[0]["stream"]["stream_state"]["positions"]["input"][0][1] = day(9)
    assert ids(read(work, state, input="incremental")) == [day(9)]


def test_a_failed_partition_spares_the_rest_and_its_position_stays(work, api, rows):
    healthy = api.handler
    api.handler = lambda request: 400 if request.path == "/b" else healthy(request)
    messages = read(work, code=3, orders="incremental", gone="incremental", plans="full_refresh")
    assert [kind for kind in kinds(messages) if "COMPLETE" in kind] == ["INCOMPLETE", "INCOMPLETE", "COMPLETE"]
    api.handler = healthy
    state = last_state(messages[: kinds(messages).index("INCOMPLETE")])
    assert ids(read(work, state, orders="incremental")) == [1, 3, 5, 6]


def test_no_state_passes_an_invalid_row(work, rows):
    rows[0]["id"] = None
    messages = read(work, code=3, orders="incremental")
    assert 'orders"b"' not in last_state(messages)[0]["stream"]["stream_state"]["positions"]
    assert "is empty" in messages[-2]["trace"]["error"]["message"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_state_on_the_way_covers_only_records_before_it(work, api, rows, number):
    healthy, hanging = api.handler, threading.Event()
    api.handler = lambda request: hanging.set() or HANG if request.path == "/b" else healthy(request)
    process = start_reading(work, orders="incremental")
    wait_for(lambda: hanging.is_set() and '"STATE"' in process.out)
    process.signal(number)
    assert process.finish().code in (-9, 143)
    messages = [loads(line) for line in process.out.splitlines()]
    assert ids(messages[: kinds(messages).index("STATE")]) == [2, 4, 6]
    api.handler = healthy
    assert ids(read(work, last_state(messages), orders="incremental")) == [1, 3, 5, 6]


def test_a_foreign_state_and_a_bad_catalog_are_errors_in_the_protocol(work, rows):
    state = [{"stream": {"stream_descriptor": {"name": "orders"}, "stream_state": {"at": 5}}}]
    assert "Clear the stream's state" in read(work, state, 3, orders="incremental")[1]["trace"]["error"]["message"]
    done = work.run("airbyte", "job.yaml", "read", "--catalog", "config.json")
    assert (done.code, loads(done.out)["trace"]["error"]["failure_type"]) == (2, "config_error")
    assert "needs --catalog" in work.run("airbyte", "job.yaml", "read").err
