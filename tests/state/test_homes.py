"""State that outlives the machine: in `state.folder`, and in `state.database` on a real PostgreSQL."""

import shutil
from collections import Counter
from contextlib import contextmanager
from random import Random

import pytest
from feeds import ids, items, page_of, run, source
from harness import DROP, HANG, Work, wait_for
from sending import Hold, expect, kill, numbered, prepare, script, sent, start

KILLS = 20
KEYED = {"file": "rows.csv", "key": "row.id"}
RUN = ("run", "job.yaml")


@pytest.fixture(params=["folder", pytest.param("database", marks=pytest.mark.xdist_group("postgres"))])
def state(request, tmp_path_factory):
    if request.param == "folder":
        return {"name": "people", "folder": str(tmp_path_factory.mktemp("state"))}
    return {"name": "people", "database": request.getfixturevalue("postgres_url")}


@contextmanager
def another_machine(work, tmp_path_factory):
    """It has the job and its input, and nothing else."""
    folder = tmp_path_factory.mktemp("machine")
    for name in ("job.yaml", "rows.csv"):
        shutil.copy(work.path / name, folder)
    with Work(folder) as other:
        yield other


def wipe(work):
    shutil.rmtree(work.path / ".rowferry", ignore_errors=True)


def test_a_second_machine_is_refused_while_the_first_lives_and_takes_over_when_it_dies(
    work, api, state, tmp_path_factory
):
    script(api, {2: 422, 3: HANG})
    prepare(work, api.url, 4, {"method": "PUT"}, input=KEYED, state=state)
    first = start(work, api, 3)
    with another_machine(work, tmp_path_factory) as other:
        expect(other.run(*RUN), 2, "people is already running")
        wait_for(lambda: '"failed": 1' in other.run("status", "job.yaml", "--json").out)
        kill(first)
        script(api, {})
        run(other, code=1)
        run(other, "export", "job.yaml", "--only", "failed", "-o", "failed.csv")
        assert [row["id"] for row in other.csv("failed.csv")] == ["2"]
        run(other, "resume", "job.yaml", "--retry", "failed")
    assert sent(api) == [1, 2, 3, 3, 4, 2]


def test_nothing_need_be_written_beside_the_job(work, api, state):
    (work.path / ".rowferry").write_text("")  # as good as a read-only folder, which root would write to anyway
    prepare(work, api.url, 2, input=KEYED, state=state)
    for count in (2, 3):
        numbered(work, count)
        run(work, env={"TMPDIR": str(work.path)})
    assert sent(api) == [1, 2, 3]


def test_a_job_that_is_given_a_state_asks_before_it_leaves_its_memory_behind(work, api, state):
    script(api, {2: DROP})
    prepare(work, api.url, 2, input=KEYED)
    run(work, code=1)
    prepare(work, api.url, 3, input=KEYED, state=state)
    expect(work.run(*RUN), 2, "`state` is new", "--keep-state")
    run(work, *RUN, "--keep-state", code=1)
    wipe(work)
    run(work, code=1)
    assert sent(api) == [1, 2, 3]


def test_a_job_whose_state_is_taken_out_again_asks(work, api, state):
    for given, options in (({}, ()), ({"state": state}, ("--keep-state",))):
        prepare(work, api.url, 1, input=KEYED, **given)
        run(work, *RUN, *options)
    prepare(work, api.url, 1, input=KEYED)
    expect(work.run(*RUN), 2, "last run kept its memory in")
    assert sent(api) == [1]


def test_jobs_with_other_names_share_a_place_and_run_at_once(work, api, state):
    script(api, {1: [hold := Hold(), 200]})
    prepare(work, api.url, 1, state=state | {"name": "orders"})
    (work.path / "job.yaml").rename(work.path / "orders.yaml")
    prepare(work, api.url, 1, state=state)
    waiting = start(work, api, 1)
    run(work, "run", "orders.yaml")
    hold.set()
    expect(waiting.finish(), 0)
    assert sent(api) == [1, 1]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"folder": "/data"}, "name"),
        ({"name": "a", "folder": "x", "database": "postgresql://h/d"}, "database"),
        ({"name": "a", "database": "sqlite:///state.db"}, "name a `folder` instead"),
        ({"name": "../a"}, "part of a file's name"),
        ({"varies": ["TODAY"]}, "does not use env.TODAY"),
        ({"name": "a", "folder": "rows.csv/state"}, "Cannot make"),
        ({"name": "a", "database": "postgresql://ferry:the-password@127.0.0.1:9/state"}, "state.database"),
    ],
)
def test_a_state_that_cannot_be_used_is_refused_before_any_request(work, api, given, words):
    prepare(work, api.url, 1, state=given)
    refused = work.run(*RUN)
    assert refused.code in (2, 3) and words in refused.err and "the-password" not in refused.err
    assert not api.requests


class Wiper:
    """Kills the command at one of its first requests, before or after the server has dealt with it."""

    def __init__(self, work, api, serve):
        self._work, self._serve, self._random = work, serve, Random(20)
        self._countdown = 0
        api.handler = self._handle

    def _handle(self, request):
        self._countdown -= 1
        if self._countdown:
            return self._serve(request)
        if self._random.random() < 0.5:
            self._serve(request)
        self._work.process.kill()
        return DROP

    def kill_and_go_on(self):
        for _ in range(KILLS):
            self._countdown = self._random.randint(1, 5)
            run(self._work, code=-9)
            wipe(self._work)
        self._countdown = 0
        return self._work.run(*RUN)


def test_a_send_to_gitea_is_exact_though_each_kill_wipes_the_disk(work, api, gitea, unique, postgres_url):
    issues = gitea.create_repository(unique)
    wiper = Wiper(work, api, lambda request: gitea.send(request.method, request.target, request.json))
    request = {"url": api.url + issues, "json": {"title": {"from": "id"}}}
    output = {"file": "numbers.csv", "columns": {"id": {"from": "id"}, "number": "{{ body.number }}"}}
    prepare(work, api.url, 120, request, output=output, state={"name": "issues", "database": postgres_url})
    expect(wiper.kill_and_go_on(), 1)

    run(work, "export", "job.yaml", "--only", "unknown", "-o", "unknown.csv")
    unknown = {row["id"] for row in work.csv("unknown.csv")}
    made = {issue["title"]: str(issue["number"]) for issue in gitea.issues(issues)}
    assert {row["id"]: row["number"] for row in work.csv("numbers.csv")} == {
        title: number for title, number in made.items() if title not in unknown
    }
    work.write("missing.csv", "id\n" + "".join(f"{title}\n" for title in unknown - made.keys()))
    run(work, *RUN, "--input", "missing.csv", "--again")
    assert Counter(int(issue["title"]) for issue in gitea.issues(issues)) == Counter(ids(120))


@pytest.mark.parametrize("more", [{}, {"incremental": {"cursor": "row.at"}}], ids=["plain", "incremental"])
def test_a_pull_into_a_table_is_exact_though_each_kill_wipes_the_disk(work, api, postgres_url, more):
    psycopg = pytest.importorskip("psycopg")
    rows = items(300)
    wiper = Wiper(work, api, lambda request: page_of(rows, request))
    output, state = {"database": postgres_url, "table": "items"}, {"name": "items", "database": postgres_url}
    work.job({"input": source(api, **more), "output": output, "state": state})
    expect(wiper.kill_and_go_on(), 0)
    with psycopg.connect(postgres_url) as db:
        assert [number for (number,) in db.execute("SELECT id FROM items ORDER BY id")] == ids(300)
