"""What a job remembers from run to run: the rows that it sent, and the ids that it got for them."""

import json
import stat
from pathlib import Path

import pytest
from harness import DROP, Api

import rowferry

IDS = {"file": "out.csv", "keep_input": True, "columns": {"new_id": "{{ body.id }}"}}


class Project:
    """A job that sends `id,name` rows. The API refuses the name `bad`, and hangs up on `lost`."""

    def __init__(self, work, api):
        self.work, self.api, self._seen = work, api, 0
        self.replies = {"bad": (422, "a bad name"), "lost": DROP}
        api.handler = lambda r: self.replies.get(r.json["name"], (201, {"id": f"{r.json['name']}{r.number}"}))

    def job(self, key=False, output=None, **request):
        request = {"url": self.api.url, "json": {"id": {"from": "id"}, "name": {"from": "name"}}} | request
        source = {"file": "in.csv"} | ({"key": "row.id"} if key else {})
        return self.work.job({"input": source, "request": request} | ({"output": output} if output else {}))

    def rows(self, rows):
        self.work.write("in.csv", "id,name\n" + "".join(f"{row[0]},{row[1:]}\n" for row in rows.split()))

    def run(self, rows=None, **options):
        if rows is not None:
            self.rows(rows)
        return rowferry.run(self.work.path / "job.yaml", **options)

    def sent(self):
        """The rows sent since the last call."""
        new, self._seen = self.api.requests[self._seen :], len(self.api.requests)
        return " ".join(request.json["id"] + request.json["name"] for request in new)

    def output(self):
        return [f"{row['id']}{row['name']}={row['new_id']}" for row in self.work.csv("out.csv")]

    def correct(self, summary, old="bad", new="good"):
        path = self.work.path / "failed.csv"
        rowferry.export(path, summary.run_directory)
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
        return path


@pytest.fixture
def project(work, api):
    return Project(work, api)


def test_memory_is_private_and_ignored_by_git(project, work):
    project.job()
    project.run("1a")
    home = work.path / ".rowferry"
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert (home / ".gitignore").read_text() == "*\n"


def test_a_second_run_is_refused_and_the_message_names_the_ways_on(project, work):
    project.job()
    project.run("1a 2lost 3bad")
    project.sent()
    done = work.run("run", "job.yaml")
    assert (done.code, project.sent()) == (2, "")
    assert "2 of these rows" in done.err and "--skip-sent" in done.err and "--again" in done.err
    assert work.run("run", "job.yaml", "--skip-sent").code == 1
    assert project.sent() == "3bad"
    work.run("run", "job.yaml", "--again")
    assert project.sent() == "1a 2lost 3bad"


def test_without_a_key_equal_rows_are_counted(project):
    project.job()
    project.run("1a 1a 2b")
    assert project.sent() == "1a 1a 2b"
    assert project.run("3c 1a 2b 1a 1a", skip_sent=True).skipped == 3
    assert project.sent() == "3c 1a"


def test_new_rows_and_idempotent_jobs_are_not_refused(project):
    project.job()
    assert project.run("1a").ok and project.run("2b").ok
    project.job(method="PUT")
    assert project.run("1a 2b").ok
    assert project.sent() == "1a 2b 1a 2b"


def test_memory_belongs_to_the_name_and_the_host_not_the_output_folder(project, work):
    job = project.job()
    project.run("1a", output_dir=work.path / "one")
    with pytest.raises(rowferry.InputError, match="earlier run"):
        project.run(output_dir=work.path / "two")
    assert rowferry.run(work.write("other.yaml", job.read_text())).succeeded == 1
    with Api() as other:
        project.job(url=other.url)
        assert project.run().succeeded == len(other.requests) == 1


def test_a_resume_refuses_another_host(project):
    project.job()
    summary = project.run("1a 2b", limit=1)
    with Api() as other:
        project.job(url=other.url)
        with pytest.raises(rowferry.JobError, match="another host"):
            rowferry.resume(summary.run_directory)
        assert not other.requests


def test_run_continues_an_unfinished_run(project):
    project.job()
    first = project.run("1a 2b 3c 4d", limit=1)
    assert (project.run(limit=2).unprocessed, project.sent()) == (1, "1a 2b 3c")
    last = project.run()
    assert (last.run_directory, last.succeeded, project.sent()) == (first.run_directory, 4, "4d")


@pytest.mark.parametrize("key", [False, True])
@pytest.mark.parametrize("edit", ["file", "body", "fewer columns", "more columns"])
def test_a_trial_does_not_go_again_after_an_edit(project, work, key, edit):
    project.job(key)
    work.write("in.csv", "id,name,city\n1,a,X\n2,b,Y\n3,c,Z\n")
    project.run(limit=2)
    project.sent()
    body = {"id": {"from": "id"}, "name": {"from": "name"}}
    if edit == "file":
        work.write("in.csv", "Name;id\nc;3\nb;2\na;1\n")
    else:
        change = {"body": {"x": 1}, "fewer columns": {"id": "3"}, "more columns": {"city": {"from": "city"}}}[edit]
        project.job(key, json=body | change)
    if not key:
        with pytest.raises(rowferry.InputError, match="2 of these rows"):
            project.run()
    assert (project.run(skip_sent=not key).skipped, project.sent()) == (2, "3c")


def test_an_edit_after_a_crash_leaves_the_open_row_unknown(project, work, api):
    project.job(key=True)
    project.rows("1a 2b 3c")
    answer = api.handler
    api.handler = lambda request: (work.process.kill() or DROP) if request.number == 2 else answer(request)
    work.run("run", "job.yaml")
    summary = project.run("4d 3c 2b 1a")
    assert (project.sent(), summary.unknown, summary.skipped) == ("1a 2b 4d 3c", 1, 1)


def test_pulled_rows_carry_over_to_an_edited_job(project, work):
    with Api() as source:
        rows = [{"id": str(n), "name": "a"} for n in (1, 2, 3)]
        source.handler = lambda request: (200, [] if source.requests[1:] else rows)
        pull = {"http": {"url": source.url}, "incremental": {"cursor": "row.id"}}
        request = {"url": project.api.url, "json": "{{ row }}"}
        work.job({"input": pull, "request": request})
        project.run(limit=1)
        work.job({"input": pull, "request": request | {"query": {"v": 2}}})
        assert project.run().ok
    assert project.sent() == "1a 2a 3a"


def test_with_a_key_only_what_is_new_or_changed_goes(project, work):
    project.job(key=True, method="PUT")
    project.run("1a 2b 3c")
    project.sent()
    project.rows("4d 3c 2B 1a")
    done = work.run("run", "job.yaml")
    assert (done.code, project.sent()) == (0, "4d 2B")
    assert "2 skipped" in done.err and "Already delivered" in done.err
    project.run("2b")
    assert project.sent() == "2b"


def test_a_new_credential_or_time_is_no_change(project):
    project.job(
        key=True, method="PUT", query={"at": "{{ now }}", "k": "{{ env.KEY }}"}, auth={"bearer": "{{ env.KEY }}"}
    )
    project.run("1a", env={"KEY": "the-first-key"})
    assert project.run(env={"KEY": "the-second-key"}, keep_state=True).skipped == 1


def test_a_changed_row_is_not_created_twice(project, work):
    project.job(key=True)
    project.run("1a")
    assert (project.run("1A").skipped, project.sent()) == (1, "1a")
    assert "idempotent" in work.results()[0]["error"]


def test_with_a_key_failed_rows_go_again_and_unknown_ones_wait_to_be_asked(project):
    project.job(key=True)
    project.run("1bad 2lost 3c")
    project.sent()
    project.replies.clear()
    summary = project.run()
    assert (project.sent(), summary.unknown) == ("1bad", 1)
    assert rowferry.resume(summary.run_directory, retry="unknown").ok
    assert (project.run().skipped, project.sent()) == (3, "2lost")


@pytest.mark.parametrize(("rows", "why"), [("1a 2b 1c", "line 4: the key '1' is also at in.csv, line 2"), (",", "")])
def test_validate_reports_repeated_and_empty_keys(project, work, rows, why):
    job = project.job(key=True)
    project.rows(rows) if why else work.write("in.csv", "id,name\n,a\n")
    with pytest.raises(rowferry.InputError, match=why or "line 2: its key"):
        rowferry.validate(job)


def test_a_job_with_no_request_copies_every_row_every_time(project, work):
    work.job({"input": {"file": "in.csv", "key": "row.id"}, "output": {"file": "out.jsonl"}})
    assert project.run("1a 1a 2b").succeeded == project.run().succeeded == len(work.jsonl("out.jsonl")) == 3


def test_state_shows_and_forgets(project, work):
    project.job(key=True)
    project.run("1a 2b")
    assert json.loads(work.run("state", "job.yaml", "--json").out)["rows"] == {"succeeded": 2}
    assert work.run("state", "job.yaml", "--reset").code == 0
    assert project.run().succeeded == 2


def test_damaged_memory_is_never_a_fresh_start(project, work):
    project.job()
    project.run("1a")
    next(work.path.glob(".rowferry/*.db")).write_bytes(b"garbage" * 1000)
    with pytest.raises(rowferry.RowferryError, match="damaged"):
        project.run()
    assert project.sent() == "1a"


def test_export_each_outcome(project, work):
    project.job()
    project.run("1a 2bad 3lost 4bad 5e", limit=4)
    assert work.run("export", "--only", "failed", "-o", "failed.csv").code == 0
    assert work.csv("failed.csv") == [
        {"id": n, "name": "bad", "_row_number": n, "_status": "failed", "_error": "a bad name"} for n in "24"
    ]
    lines = work.run("export", "--only", "unprocessed", "--only", "unknown").out.splitlines()
    assert [line.split(",")[:4] for line in lines[1:]] == [
        ["3", "lost", "3", "unknown"],
        ["5", "e", "5", "unprocessed"],
    ]


@pytest.mark.parametrize("polls", [False, True])
def test_a_row_that_an_interrupted_retry_has_sent_no_longer_counts_as_failed(project, work, api, polls):
    submit = {"url": api.url, "json": "{{ row }}"}
    steps = [submit, {"url": api.url, "method": "GET"}] if polls else [submit | {"idempotency_key": "Key"}]
    work.job({"input": {"file": "in.csv"}, "steps": steps})
    summary = project.run("1bad 2bad")
    api.handler = lambda request: (work.process.kill() or DROP) if request.number == 3 + polls else 200
    work.run("resume", "--retry", "failed")
    status = rowferry.status(summary.run_directory)
    rowferry.export(work.path / "unknown.csv", summary.run_directory, only="unknown")
    assert work.csv("unknown.csv")[0]["id"] == "1"
    assert rowferry.export(work.path / "failed.csv", summary.run_directory) == status.failed == 2 - status.unknown


def test_an_export_of_nothing_is_valid_input(project):
    project.job()
    assert project.run(input_file=project.correct(project.run("1a"))).input_total == 0


def test_an_export_never_replaces_the_input(project, work):
    project.job()
    summary = project.run("1a 2bad")
    with pytest.raises(rowferry.JobError, match="in.csv"):
        rowferry.export(work.path / "in.csv", summary.run_directory)
    assert len(work.csv("in.csv")) == 2


@pytest.mark.parametrize("key", [False, True])
def test_corrected_rows_join_the_output_in_their_places(project, key):
    project.job(key, IDS, json="{{ row }}")
    summary = project.run("1a 2bad 3c 4bad")
    assert project.output() == ["1a=a1", "2bad=", "3c=c3", "4bad="]
    summary = project.run(input_file=project.correct(summary, "4,bad", "4,d"))
    assert project.output() == ["1a=a1", "2bad=", "3c=c3", "4d=d6"]
    assert project.run(input_file=project.correct(summary)).ok
    assert project.output() == ["1a=a1", "2good=good7", "3c=c3", "4d=d6"]
    assert project.api.requests[-1].json == {"id": "2", "name": "good"}


def test_an_invalid_row_can_be_corrected_too(project):
    project.job(output=IDS, query={"n": "{{ row.id | int }}"})
    summary = project.run("1a xb 3c", skip_invalid=True)
    assert project.run(input_file=project.correct(summary, "x,b", "2,b")).ok
    assert project.output() == ["1a=a1", "2b=b3", "3c=c2"]


@pytest.mark.parametrize("key", [False, True])
def test_the_output_grows_with_a_limit_and_a_retry(project, key):
    project.job(key, IDS)
    project.run("1bad 2b 3c", limit=2)
    assert project.output() == ["1bad=", "2b=b2", "3c="]
    summary = project.run()
    project.replies.clear()
    rowferry.resume(summary.run_directory, retry="failed")
    assert project.output() == ["1bad=bad4", "2b=b2", "3c=c3"]


def test_without_keep_input_the_output_holds_the_rows_that_succeeded(project, work):
    project.job(output={"file": "out.jsonl", "columns": {"id": "{{ body.id }}"}})
    project.run(input_file=project.correct(project.run("1a 2bad 3c")))
    assert work.jsonl("out.jsonl") == [{"id": "a1"}, {"id": "good4"}, {"id": "c3"}]


@pytest.mark.parametrize("key", [False, True])
def test_a_rerun_keeps_the_ids_of_rows_that_it_skips_or_no_longer_has(project, key):
    project.job(key, IDS)
    project.run("1a 2b 3c")
    project.run("4d 3c 1a", skip_sent=not key)
    assert project.output() == ["2b=b2", "4d=d4", "3c=c3", "1a=a1"]


def test_again_gives_each_row_its_latest_id(project):
    project.job(output=IDS)
    project.run("1a")
    project.run(again=True)
    assert project.output() == ["1a=a2"]


def test_a_lookup_starts_its_output_afresh(project):
    project.job(output=IDS, idempotent=True)
    project.run("1a 2b")
    project.run("3c 2b")
    assert project.output() == ["3c=c3", "2b=b4"]


def test_a_moved_project_remembers(project, work, tmp_path_factory):
    project.job()
    name = Path(project.run("1a 2b", limit=1).run_directory).name
    moved = work.path.rename(tmp_path_factory.mktemp("moved") / "project")
    assert rowferry.resume(moved / ".rowferry" / "runs" / name).ok
    assert project.sent() == "1a 2b"
