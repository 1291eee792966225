"""`input.airbyte` against a scripted connector, which dies, hangs and floods on cue."""

import json
import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness import wait_for

CONNECTOR = """
import json, os, subprocess, sys, time
action, files = sys.argv[1], dict(zip(sys.argv[2::2], sys.argv[3::2]))
script = json.load(open("script.json"))
call = {name[2:]: json.load(open(path)) for name, path in files.items()}
call |= {"action": action, "pid": os.getpid(), "modes": [os.stat(path).st_mode & 0o777 for path in files.values()]}
print(json.dumps(call), file=open("calls.jsonl", "a"), flush=True)
for step in script[action]:
    exec(step) if isinstance(step, str) else print(json.dumps(step), flush=True)
"""
HANG = "open('hanging', 'w'); time.sleep(300)"
CHILD = "open('child', 'w').write(str(subprocess.Popen(['sleep', '300']).pid))"
USERS = {"name": "users", "supported_sync_modes": ["full_refresh", "incremental"], "default_cursor_field": ["id"]}
PLANS = {"name": "plans", "supported_sync_modes": ["full_refresh"]}


def records(stream, *ids):
    return [{"type": "RECORD", "record": {"stream": stream, "data": {"id": n}, "emitted_at": 1}} for n in ids]


def inner_state(stream, at):
    return {"type": "STREAM", "stream": {"stream_descriptor": {"name": stream}, "stream_state": {"at": at}}}


def state(stream, at):
    return {"type": "STATE", "state": inner_state(stream, at)}


def status(stream, word):
    body = {"stream_descriptor": {"name": stream}, "status": word}
    return {"type": "TRACE", "trace": {"type": "STREAM_STATUS", "stream_status": body}}


class Scripted:
    def __init__(self, work):
        self.work, self.private = work, work.path / "tmp"
        self.private.mkdir()
        work.write("connector.py", CONNECTOR)
        self.job()

    def job(self, sections=None, **keys):
        source = {"airbyte": {"command": [sys.executable, "-S", "connector.py"], **keys}}
        self.work.job({"input": source, **(sections or {"output": {"file": "{{ stream }}.jsonl"}})})

    def start(self, *read, streams=(USERS,), schema=None, discover=(), args=("run", "job.yaml")):
        spec = {"type": "SPEC", "spec": {"connectionSpecification": schema or {}}}
        catalog = {"type": "CATALOG", "catalog": {"streams": streams}}
        self.work.write("script.json", json.dumps({"spec": [spec], "discover": [*discover, catalog], "read": read}))
        return self.work.start(*args, env={"TMPDIR": str(self.private)})

    def run(self, *read, code=0, **options):
        done = self.start(*read, **options).finish()
        assert done.code == code, done.err
        return done

    @property
    def last(self):
        return self.work.jsonl("calls.jsonl")[-1]

    def ids(self, stream):
        return [row["id"] for row in self.work.jsonl(f"{stream}.jsonl")]


@pytest.fixture
def connector(work):
    return Scripted(work)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_an_incremental_stream_adds_and_a_whole_one_replaces(connector, work):
    both = {"streams": [USERS, PLANS]}
    connector.run(*records("users", 1, 2), state("users", 2), *records("plans", 1, 2, 2), state("plans", 9), **both)
    assert [stream["sync_mode"] for stream in connector.last["catalog"]["streams"]] == ["incremental", "full_refresh"]
    assert "state" not in connector.last
    assert {name: stream["records"] for name, stream in work.summary()["streams"].items()} == {"users": 2, "plans": 3}

    connector.run(*records("plans", 2, 1), *records("users", 2, 3), state("users", 3), **both)
    assert connector.last["state"] == [inner_state("users", 2)]
    assert (connector.ids("users"), connector.ids("plans")) == ([1, 2, 3], [2, 1])

    connector.run(*records("users", 2, 3), state("users", 3), **both)
    assert (connector.ids("users"), connector.ids("plans")) == ([1, 2, 3], [])
    assert not (work.path / "input.jsonl").exists()
    shown = json.loads(work.run("state", "job.yaml", "--json").out)["positions"]["input"]
    assert shown["states"] == {"users": inner_state("users", 3)}


def test_each_stream_gets_a_table_and_values_stay_exact(connector, work):
    connector.job({"output": {"database": "sqlite:///out.db"}}, streams=["plans"])
    line = '{"type":"RECORD","record":{"stream":"plans","data":{"id":"007","n":123456789012345678901.10}}}'
    connector.run(f"print({line!r}, end='')", streams=[USERS, PLANS])
    assert [each["stream"]["name"] for each in connector.last["catalog"]["streams"]] == ["plans"]
    with closing(sqlite3.connect(work.path / "out.db")) as db:
        assert db.execute("SELECT id, n FROM plans").fetchall() == [("007", "123456789012345678901.10")]


def test_streams_of_one_name_are_told_apart_by_namespace(connector):
    one = {"type": "RECORD", "record": {"stream": "plans", "namespace": "us", "data": {"id": 1}}}
    connector.run(one, streams=[PLANS | {"namespace": "us"}, PLANS | {"namespace": "eu"}])
    assert (connector.ids("us.plans"), connector.ids("eu.plans")) == ([1], [])


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("sys.exit('the database is down')", "exited with code 1: the database is down"),
        ("""print('{"type":"RECORD","rec', end='', flush=True); os.kill(os.getpid(), 9)""", "signal 9"),
        (f"{CHILD}; sys.exit(4)", "exited with code 4"),
        (HANG, "input.airbyte.timeout"),
        (status("users", "INCOMPLETE"), "left users INCOMPLETE"),
        (status("users", "RUNNING"), "left users INCOMPLETE"),
        ({"type": "TRACE", "trace": {"type": "ERROR", "error": {"message": "No access"}}}, "error: No access"),
        ("while True: print('x' * 2**20, end='')", "a line of over 64 MB"),
    ],
)
def test_a_failure_halts_and_keeps_only_what_a_state_covers(connector, work, ending, said):
    connector.job(timeout=3 if ending == HANG else 100)
    work.write("users.jsonl", '{"id":0}\n')
    done = connector.run(*records("users", 1, 2), state("users", 2), *records("users", 3), ending, code=3)
    assert said in done.err
    assert (connector.ids("users"), work.summary()["input_total"]) == ([0], 2)
    assert is_gone(connector.last["pid"]) and not any(connector.private.iterdir())

    connector.run(*records("users", 2, 3, 4), state("users", 4), args=["resume"])
    assert connector.last["state"] == [inner_state("users", 2)]
    assert connector.ids("users") == [0, 1, 2, 3, 4]


def test_a_record_that_cannot_be_read_is_never_taken_for_a_log_line(connector):
    done = connector.run("""print('{"type": "RECORD", "record": {"data": {"n": NaN}}}')""", code=3)
    assert "a RECORD that cannot be read" in done.err


def test_a_state_waits_for_the_other_streams_rows_and_a_finished_stream_is_not_read_again(connector):
    streams = {"streams": [USERS, PLANS, PLANS | {"name": "teams"}]}
    first = [*records("plans", 1), status("plans", "COMPLETE"), *records("teams", 1), state("teams", 1)]
    connector.run(*first, *records("users", 1), state("users", 1), "sys.exit(1)", code=3, **streams)
    connector.run(*records("teams", 1, 2), *records("users", 1), **streams)
    assert [each["stream"]["name"] for each in connector.last["catalog"]["streams"]] == ["users", "teams"]
    assert "state" not in connector.last
    assert [connector.ids(name) for name in ("users", "plans", "teams")] == [[1], [1], [1, 2]]


def test_equal_rows_with_no_cursor_value_all_arrive(connector):
    streams = {"streams": [USERS | {"default_cursor_field": [], "source_defined_cursor": True}]}
    connector.run(*records("users", 7), state("users", 1), "sys.exit(1)", code=3, **streams)
    connector.run(*records("users", 7), state("users", 2), **streams)
    connector.run(*records("users", 7), state("users", 3), **streams)
    assert connector.ids("users") == [7, 7, 7]


def test_a_connector_that_gives_nothing_after_a_state_from_the_middle_is_read_from_the_start(connector):
    connector.run(*records("users", 1), state("users", 1), "sys.exit(1)", code=3)
    rows = f"'state' in call or [print(json.dumps(each)) for each in {records('users', 1, 2)}]"
    connector.run(rows, state("users", 2), status("users", "COMPLETE"))
    assert connector.ids("users") == [1, 2]


SHARED = {"type": "GLOBAL", "global": {"stream_states": [], "shared_state": {"lsn": 5}}}


@pytest.mark.parametrize(("given", "back"), [(SHARED, [SHARED]), ({"data": {"at": 5}}, {"at": 5})])
def test_global_and_legacy_states_go_back_in_their_own_form(connector, given, back):
    covered = [*records("users", 1), {"type": "STATE", "state": given}, status("users", "COMPLETE")]
    connector.run(*covered, "sys.exit(1)", code=3)
    connector.run(*records("users", 2))
    assert (connector.last["state"], connector.ids("users")) == (back, [1, 2])


@pytest.mark.parametrize("edit", [{"since": "b"}, {"since": "a", "size": 2}])
def test_a_changed_config_reads_from_the_start_and_doubles_nothing(connector, edit):
    connector.job(config={"since": "a"})
    both = {"streams": [USERS, PLANS]}
    first = [*records("plans", 1), status("plans", "COMPLETE"), *records("users", 2), state("users", 2)]
    connector.run(*first, "sys.exit(1)", code=3, **both)
    connector.job(config=edit)
    assert "--reread" in connector.run(code=2, **both).err
    connector.run(*records("plans", 1, 2), *records("users", 1, 2, 3), args=["run", "job.yaml", "--reread"], **both)
    assert "state" not in connector.last
    assert (connector.ids("users"), connector.ids("plans")) == ([1, 2, 3], [1, 2])


def test_another_host_has_another_memory(connector):
    for host, has_state in (("a.test", False), ("a.test", True), ("b.test", False)):
        connector.job(config={"api_url": f"https://{host}/v1"})
        connector.run(state("users", 1))
        assert ("state" in connector.last) == has_state


@pytest.mark.parametrize(
    ("signals", "code"),
    [([signal.SIGINT], 130), ([signal.SIGTERM], 143), ([signal.SIGINT] * 2, 130), ([signal.SIGKILL], -9)],
)
def test_a_stop_leaves_no_process_and_no_file(connector, work, signals, code):
    deaf = "import signal; signal.signal(15, signal.SIG_IGN); signal.signal(2, lambda *_: open('heard', 'w'))"
    process = connector.start(deaf, CHILD, "import tempfile; tempfile.mkstemp()", HANG)
    wait_for((work.path / "hanging").exists)
    for number in signals:
        process.signal(number)
        wait_for(lambda: "Stopping" in process.err or code < 0)
    assert process.finish().code == code
    pids = connector.last["pid"], (work.path / "child").read_text()
    wait_for(lambda: all(map(is_gone, pids)) and not any(connector.private.iterdir()))
    assert not (work.path / "heard").exists()


def test_a_flood_is_held_back(connector, work):
    line = json.dumps({"type": "RECORD", "record": {"stream": "users", "data": {"id": 1, "text": "x" * 10_000}}})
    process = connector.start(f"for n in range(30_000): print({line!r})", HANG)
    wait_for((work.path / "hanging").exists)
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) < 150_000  # kB, after 300 MB of records


def test_logs_reach_the_user_and_secrets_do_not(connector, work):
    secrets = {"door": "open-sesame-123", "pin": "4711", "api_key": "literal-key-456", "user": "from-the-env-789"}
    work.write(".env", f"USER_NAME={secrets['user']}")
    config = {"login": [{"door": secrets["door"]}], "pin": 4711, "api_key": secrets["api_key"], "region": "north"}
    connector.job(config=config | {"user": "{{ env.USER_NAME }}"})
    login = {"items": {"oneOf": [{"properties": {"door": {"airbyte_secret": True}}}]}}
    schema = {"properties": {"login": login, "pin": {"airbyte_secret": True}}}
    log = {"type": "LOG", "log": {"level": "WARN", "message": "slow today"}}
    steps = [log, "print('plain', call['config'])", state("users", secrets["door"]), "sys.exit(str(call['config']))"]
    done = connector.run(*steps, schema=schema, code=3)
    assert connector.last["config"] == config | {"user": secrets["user"]}
    assert connector.last["modes"] == [0o600, 0o600]
    assert "WARN: slow today" in done.err and "plain" in done.err and "north" in done.err
    stored = b"".join(path.read_bytes() for path in (work.path / ".rowferry").rglob("*") if path.is_file())
    assert [secret for secret in secrets.values() if secret in done.err or secret.encode() in stored] == []

    connector.job(config=config | {"user": "{{ env.USER_NAME }}", "login": [{"door": "rotated-door-000"}]})
    done = connector.run(schema=schema, args=["resume"])
    assert connector.last["state"] == [inner_state("users", "rotated-door-000")]


def test_a_failed_discover_says_why_with_the_specs_secrets_masked(connector):
    connector.job(config={"door": "open\nsesame-123"})
    schema = {"properties": {"door": {"airbyte_secret": True}}}
    done = connector.run(discover=["sys.exit('refused ' + call['config']['door'])"], schema=schema, code=3)
    assert "`discover` exited with code 1: refused [config.door]" in done.err and "sesame" not in done.err


def test_a_rotated_token_is_kept_until_the_job_has_a_new_one(connector):
    connector.job(config={"credentials": {"refresh_token": "first-token"}})
    changed = {"config": {"credentials": {"refresh_token": "second-token"}}}
    control = {"type": "CONTROL", "control": {"type": "CONNECTOR_CONFIG", "connectorConfig": changed}}
    assert "second-token" not in connector.run(control, "sys.exit('second-token')", code=3).err
    connector.run()
    assert connector.last["config"] == changed["config"]
    connector.job(config={"credentials": {"refresh_token": "third-token"}})
    assert "The credentials are not those of the last run" in connector.run(code=2).err
    connector.run(args=["run", "job.yaml", "--keep-state"])
    assert connector.last["config"] == {"credentials": {"refresh_token": "third-token"}}


def test_a_whole_stream_is_not_posted_twice_unasked(connector, work, api):
    connector.job({"request": {"url": api.url + "/{{ stream }}", "json": "{{ row }}"}})
    both = {"streams": [USERS, PLANS]}
    connector.run(*records("users", 1), state("users", 1), *records("plans", 1), **both)
    assert {result["stream"] for result in work.results()} == {"users", "plans"}
    again = [*records("users", 1, 2), state("users", 2), *records("plans", 1, 3)]
    assert "--skip-sent" in connector.run(*again, code=2, **both).err
    connector.run(*again, args=["run", "job.yaml", "--skip-sent"], **both)
    sent = sorted((request.path, request.json["id"]) for request in api.requests)
    assert sent == [("/plans", 1), ("/plans", 3), ("/users", 1), ("/users", 2)]


def test_full_refresh_needs_a_reread_and_then_replaces(connector, work):
    connector.run(*records("users", 1, 2), state("users", 2))
    connector.job(full_refresh=True)
    assert "--reread" in connector.run(code=2).err
    connector.run(*records("users", 2), args=["run", "job.yaml", "--reread"])
    assert (connector.ids("users"), "state" in connector.last) == ([2], False)


@pytest.mark.parametrize(
    ("output", "keys", "said"),
    [
        ("{{ stream }}.csv", {"streams": ["user"]}, "Did you mean 'users'?"),
        ("{{ stream }}.csv", {"command": ["echo hello; true"]}, "cannot run 'echo hello; true'"),
        ("{{ stream }}.csv", {"command": "source-faker"}, "input.airbyte.command: expected a list"),
        ("{{ stream }}.csv", {"config": {"a": "{{ env.NOT_SET }}"}}, "env.NOT_SET is not set"),
        ("{{ stream }}.xlsx", {}, "Write .csv or .jsonl"),
        ("all.csv", {}, "Error: job.yaml, line 13: output.file: an incremental stream adds to its file"),
    ],
)
def test_a_bad_job_is_refused_before_anything_is_read(connector, work, output, keys, said):
    connector.job({"output": {"file": output}}, **keys)
    assert said in connector.run("open('read', 'w')", streams=[USERS, PLANS], code=2).err
    assert not (work.path / "read").exists()


def test_validate_and_a_dry_run_start_no_connector(connector, work):
    connector.run(args=["validate", "job.yaml"])
    connector.run(args=["run", "job.yaml", "--dry-run"])
    assert "calls.jsonl" not in os.listdir(work.path)


def test_a_changed_config_is_asked_about_before_the_old_state_is_used(connector):
    for account, code in ((1, 0), (1, 0), (2, 2)):
        connector.job(config={"account_id": account})
        done = connector.run(*records("users", 1), state("users", 1), code=code)
    assert "input.airbyte.config.account_id" in done.err
    connector.run(args=["run", "job.yaml", "--again"])
    assert "state" not in connector.last


def asked(stream, *messages):
    """A step that writes these only if the catalog has the stream."""
    names = "[each['stream']['name'] for each in call['catalog']['streams']]"
    return f"{stream!r} in {names} and [print(json.dumps(each), flush=True) for each in {messages}]"


@pytest.mark.parametrize("count", [1, 20_000])
def test_a_failing_stream_spares_the_others(connector, work, count):
    connector.job({"output": {"database": "sqlite:///out.db"}})
    streams = {"streams": [USERS | {"name": "bad"}, USERS, PLANS]}
    bad = asked("bad", *records("bad", *range(count)), status("bad", "INCOMPLETE"))
    others = [
        asked("users", *records("users", 1), state("users", 1), status("users", "COMPLETE")),
        asked("plans", *records("plans", 1), status("plans", "COMPLETE")),
    ]

    def stored(*tables):
        with closing(sqlite3.connect(work.path / "out.db")) as db:
            return [db.execute(f"SELECT id FROM {table}").fetchall() for table in tables]

    for args in (["run", "job.yaml"], ["resume"]):
        assert "left bad INCOMPLETE" in connector.run(bad, *others, code=3, args=args, **streams).err
        assert (stored("users", "plans"), work.summary()["input_total"]) == ([[(1,)]] * 2, 2)
    connector.run(*records("bad", 0), state("bad", 0), *others, args=["resume"], **streams)
    assert stored("bad", "users", "plans") == [[(0,)], [(1,)], [(1,)]]


def test_a_shared_state_never_moves_on_without_a_failed_stream(connector):
    streams = {"streams": [USERS | {"name": "bad"}, USERS]}
    shared = {"type": "STATE", "state": SHARED}
    connector.run(shared, *records("bad", 1), status("bad", "INCOMPLETE"), *records("users", 1), code=3, **streams)
    assert len(connector.last["catalog"]["streams"]) == 2


@pytest.mark.parametrize(
    ("cursor", "mode"),
    [
        ({}, "full_refresh"),
        ({"source_defined_cursor": True}, "incremental"),
        ({"default_cursor_field": ["id"]}, "incremental"),
    ],
)
def test_a_stream_with_no_cursor_is_read_whole(connector, cursor, mode):
    stream = {"name": "users", "supported_sync_modes": ["full_refresh", "incremental"], **cursor}
    connector.run(*records("users", 1), streams=[stream])
    assert connector.last["catalog"]["streams"][0]["sync_mode"] == mode


def stock(*rows, stream="stock"):
    fields = ("shop", "sku", "qty")
    return [
        {"type": "RECORD", "record": {"stream": stream, "data": dict(zip(fields, row, strict=True))}} for row in rows
    ]


def keyed_by(*paths, name="stock", **more):
    return {"name": name, "supported_sync_modes": ["full_refresh"], "source_defined_primary_key": paths, **more}


def stock_table(work):
    with closing(sqlite3.connect(work.path / "out.db")) as database:
        return sorted(database.execute("SELECT * FROM stock"))


TO_TABLE = {"database": "sqlite:///out.db"}
RENAMING = {"a": "{{ row.shop }}", "b": "{{ row.sku }}", "c": "{{ row.qty }}"}


@pytest.mark.parametrize(
    ("key", "output", "expected"),
    [
        ([["sku"]], {}, [("y", 1, 8)]),
        ([["shop"], ["sku"]], {}, [("x", 1, 6), ("y", 1, 8)]),
        ([["shop"], ["sku"]], {"columns": RENAMING}, [("x", 1, 6), ("y", 1, 8)]),
        ([["shop"], ["sku"]], {"mode": "replace"}, [("y", 1, 8)]),
        ([["shop"], ["sku"]], {"mode": "append"}, [("x", 1, 5), ("x", 1, 6), ("y", 1, 7), ("y", 1, 8)]),
    ],
)
def test_a_table_is_upserted_by_the_connectors_primary_key(connector, work, key, output, expected):
    connector.job({"output": TO_TABLE | output})
    connector.run(*stock(("x", 1, 5), ("x", 1, 6), ("y", 1, 7)), streams=[keyed_by(*key)])
    connector.run(*stock(("y", 1, 8)), streams=[keyed_by(*key)])
    assert stock_table(work) == expected


@pytest.mark.parametrize(
    ("streams", "output"),
    [
        pytest.param([keyed_by()], {}, id="none"),
        pytest.param([keyed_by(["sku", "code"])], {}, id="nested"),
        pytest.param([keyed_by(["sku"])], {"columns": {"qty": "{{ row.qty }}"}}, id="left out"),
        pytest.param([keyed_by(["sku"]), keyed_by(["sku"], name="other")], {"table": "stock"}, id="shared table"),
    ],
)
def test_without_a_usable_primary_key_a_second_load_is_asked_about(connector, work, streams, output):
    connector.job({"output": TO_TABLE | output})
    connector.run(*stock(("x", 1, 5), ("y", 1, 6)), streams=streams)
    assert "input.key" in connector.run(*stock(("x", 1, 5)), streams=streams, code=2).err
    assert len(stock_table(work)) == 2


def test_the_jobs_own_key_comes_before_the_connectors(connector, work):
    source = {"airbyte": {"command": [sys.executable, "-S", "connector.py"]}, "key": "row.shop"}
    work.job({"input": source, "output": TO_TABLE})
    connector.run(*stock(("x", 1, 5), ("y", 1, 6)), streams=[keyed_by(["sku"])])
    assert len(stock_table(work)) == 2


def test_a_row_without_its_primary_key_halts(connector):
    connector.job({"output": TO_TABLE})
    done = connector.run(*stock(("x", None, 5)), streams=[keyed_by(["shop"], ["sku"])], code=3)
    assert "no value for 'sku'" in done.err


def test_the_primary_key_outlives_a_kill(connector, work):
    connector.job({"output": TO_TABLE})
    streams = [keyed_by(["shop"], ["sku"], supported_sync_modes=["incremental"])]
    connector.run(*stock(("x", 1, 5)), state("stock", 1), streams=streams)
    with closing(sqlite3.connect(work.path / "out.db")) as database:
        database.execute("CREATE TRIGGER shut BEFORE INSERT ON stock BEGIN SELECT raise(ABORT, 'shut'); END")
        connector.run(*stock(("x", 1, 6)), state("stock", 2), HANG, streams=streams, code=3)
        database.execute("DROP TRIGGER shut")
    # The row that waits is loaded while the connector has yet to describe its streams.
    process = connector.start(streams=streams, discover=[HANG], args=("resume",))
    wait_for(lambda: stock_table(work) == [("x", 1, 6)], 30)
    process.kill()
    process.finish()
    connector.run(*stock(("x", 1, 7), ("y", 1, 1)), state("stock", 3), streams=streams, args=("resume",))
    assert stock_table(work) == [("x", 1, 7), ("y", 1, 1)]
