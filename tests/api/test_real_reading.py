"""Pulling from servers that others wrote, into tables and into other servers."""

import json
import re
import sqlite3
import time
from contextlib import closing

import psycopg
import pytest
from harness import wait_for


def sql(url, statement):
    connect = psycopg.connect if url.startswith("postgresql:") else sqlite3.connect
    with closing(connect(url.removeprefix("sqlite:///"))) as connection, connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def open_issues(gitea, issues, numbers):
    for number in numbers:
        gitea.call("POST", issues, {"title": f"Issue {number}"})


def next_second():
    """Gitea keeps whole seconds, so only a later second tells a change from what came before it."""
    now = int(time.time())
    wait_for(lambda: int(time.time()) > now)


def pull_issues_twice(work, gitea, unique, database):
    issues = gitea.create_repository(unique)
    open_issues(gitea, issues, range(1, 110))
    next_second()
    open_issues(gitea, issues, [110])
    work.job(
        {
            "input": {
                "http": {
                    "url": gitea.url + issues,
                    "auth": {"bearer": gitea.token},
                    "query": {"state": "all", "limit": 100, "since": "{{ state }}"},  # it gives 50
                },
                "paginate": {"next_url": "links.next"},
                "incremental": {"cursor": "row.updated_at"},
                "key": "row.id",
            },
            "output": {"database": database, "table": "issues"},
        }
    )

    def pull():
        """Return the table's rows, and the queries that Gitea logged."""
        before = len(gitea.output())
        done = work.run("run", "job.yaml")
        assert done.code == 0, done.err
        gitea.call("GET", "/api/v1/version")  # its log lags behind its replies
        wait_for(lambda: "completed GET /api/v1/version" in gitea.output()[before:])
        queries = re.findall(rf"completed GET {issues}\?(\S+)", gitea.output()[before:])
        return sql(database, "SELECT number, title, state FROM issues ORDER BY number"), queries

    expected = [(number, f"Issue {number}", "open") for number in range(1, 111)]
    rows, queries = pull()
    assert rows == expected
    assert len(queries) == 3
    [(user,)] = sql(database, 'SELECT DISTINCT CAST("user" AS TEXT) FROM issues')
    assert json.loads(user)["login"] == "ferry"

    next_second()
    gitea.call("PATCH", f"{issues}/7", {"title": "Renamed", "state": "closed"})
    open_issues(gitea, issues, [111])
    sql(database, "UPDATE issues SET title = 'Not read again' WHERE number = 1")
    expected[0], expected[6] = (1, "Not read again", "open"), (7, "Renamed", "closed")
    rows, queries = pull()
    assert rows == [*expected, (111, "Issue 111", "open")]
    assert len(queries) == 1
    assert "since=" in queries[0]
    assert work.summary()["succeeded"] == 2


def test_gitea_into_sqlite_reads_only_changes_the_second_time(work, gitea, unique):
    pull_issues_twice(work, gitea, unique, f"sqlite:///{work.path}/issues.db")


def test_gitea_into_postgresql_reads_only_changes_the_second_time(work, gitea, unique, postgres_url):
    pull_issues_twice(work, gitea, unique, postgres_url)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_closing_open_issues_while_listing_them_misses_none(work, gitea, unique, concurrency):
    issues = gitea.create_repository(unique)
    open_issues(gitea, issues, range(1, 60))
    auth = {"bearer": gitea.token}
    work.job(
        {
            "input": {
                "http": {"url": gitea.url + issues, "auth": auth, "query": {"state": "open", "limit": 5}},
                "paginate": {"next_url": "links.next"},
            },
            "request": {
                "method": "PATCH",
                "url": gitea.url + issues + "/{{ row.number }}",
                "auth": auth,
                "json": {"state": "closed"},
            },
            "execution": {"concurrency": concurrency},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 0, done.err
    assert [issue["state"] for issue in gitea.issues(issues)] == ["closed"] * 59
    assert work.summary()["succeeded"] == 59


def test_kinto_syncs_into_meilisearch(work, kinto, meilisearch, unique):
    records = kinto.create_collection(unique)
    for number in range(130):
        kinto.call("PUT", f"/v1{records}/r{number}", {"data": {"code": f"{number:05}", "tags": ["a", {"b": number}]}})
    auth = {"bearer": meilisearch.key}
    submit = {"url": f"{meilisearch.url}/indexes/{unique}/documents", "json": "{{ items }}", "idempotent": True}
    poll = {
        "method": "GET",
        "url": meilisearch.url + "/tasks/{{ submit.taskUid }}",
        "until": "body.status not in ['enqueued', 'processing']",
        "rules": [{"if": "body.status == 'failed'", "then": "fail"}],
    }
    work.job(
        {
            "input": {
                "http": {
                    "url": f"{kinto.url}/v1{records}",
                    "auth": {"basic": kinto.basic},
                    "query": {"_limit": 40, "_since": "{{ state }}"},
                },
                "records": "body.data",
                "paginate": {"next_url": "headers['next-page']"},
                "incremental": {"cursor": "row.last_modified"},
                "key": "row.id",
            },
            "steps": [{"name": "submit", "auth": auth, **submit}, {"auth": auth, **poll}],
            "batch": {"size": 50},
            "retry": {"initial_backoff_seconds": 0.05},
        }
    )

    def sync():
        """Return how many documents Meilisearch has received in all."""
        done = work.run("run", "job.yaml")
        assert done.code == 0, done.err
        held = {document["id"]: document for document in meilisearch.documents(unique)}
        assert held == {record["id"]: record for record in kinto.records(records)}
        tasks = meilisearch.call("GET", f"/tasks?indexUids={unique}&limit=1000")["results"]
        return sum(task["details"]["receivedDocuments"] for task in tasks)

    assert sync() == 130
    kinto.call("PATCH", f"/v1{records}/r5", {"data": {"code": "changed"}})
    kinto.call("PUT", f"/v1{records}/new", {"data": {"code": "added"}})
    assert sync() == 132
    assert sync() == 132


def test_gitea_is_never_done_with_pages_left(work, gitea, unique):
    issues = gitea.create_repository(unique)
    open_issues(gitea, issues, range(1, 8))

    def pull(host="127.0.0.1", **paging):
        url = (gitea.url + issues).replace("127.0.0.1", host)
        http = {"url": url, "auth": {"bearer": gitea.token}, "query": {"limit": 3}}
        work.job({"input": {"http": http, **paging}, "output": {"file": f"{host}.jsonl"}})
        return work.run("run", "job.yaml")

    # Its links name the address in its own settings, whatever address it was asked at.
    for finished, advice in [
        (pull(), "paginate: {next_url: links.next}"),
        (pull(paginate={"next_url": "links.nxt"}), "links.nxt"),
        (pull("localhost", paginate={"next_url": "links.next"}), "other_origin"),
    ]:
        assert finished.code == 3 and advice in finished.err and "Done" not in finished.err
    assert pull("localhost", paginate={"next_url": "links.next", "other_origin": "rewrite"}).code == 0
    assert sorted(issue["number"] for issue in work.jsonl("localhost.jsonl")) == list(range(1, 8))
