"""Files sent to servers that others wrote. Each test ends by asking the server what it holds."""

import json
import signal
from collections import Counter
from decimal import Decimal

from harness import DROP

QUICK_RETRY = {"initial_backoff_seconds": 0.02, "max_backoff_seconds": 0.2}


def write_rows(work, rows):
    work.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def rows_that(work, outcome):
    return {number for number, last in work.outcomes().items() if last == outcome}


def errors(work):
    return {result["row_number"]: result["error"] for result in work.results() if result["outcome"] == "failed"}


def test_airports_arrive_in_kinto_once_each(work, kinto, unique, shared):
    records = kinto.create_collection(unique)
    position = ["{{ row.latitude | number }}", "{{ row.longitude | number }}"]
    work.job(
        {
            "input": {"file": str(shared / "data/airports.csv")},
            "request": {
                "url": f"{kinto.url}/v1{records}",
                "auth": {"basic": kinto.basic},
                "json": {"data": {"iata": {"from": "iata"}, "name": {"from": "name"}, "position": position}},
            },
            "execution": {"concurrency": 8},
        }
    )

    first, second = work.run("run", "job.yaml"), work.run("run", "job.yaml")

    assert (first.code, second.code) == (0, 2), first.err + second.err
    airports = work.csv(shared / "data/airports.csv")
    assert sorted((held["iata"], held["name"], *held["position"]) for held in kinto.records(records)) == sorted(
        (row["iata"], row["name"], Decimal(row["latitude"]), Decimal(row["longitude"])) for row in airports
    )


def test_zipcodes_keep_their_zeros_through_a_kill(work, nginx, api, shared):
    codes = [row["zip_code"] for row in work.csv(shared / "data/zipcodes.csv")]
    server = nginx(f"location / {{ return 201; }} location = /zips/{codes[20_000]} {{ proxy_pass {api.url}; }}")
    api.handler = lambda request: work.process.kill()
    work.job(
        {
            "input": {"file": str(shared / "data/zipcodes.csv")},
            "request": {"url": server.url + "/zips/{{ row.zip_code }}", "json": {"city": {"from": "city"}}},
            "execution": {"concurrency": 16},
        }
    )

    assert work.run("run", "job.yaml").code == -signal.SIGKILL
    resumed = work.run("resume")

    assert resumed.code == 1, resumed.err
    unknown = {codes[number - 1] for number in rows_that(work, "unknown")}
    arrived = Counter(line["target"].removeprefix("/zips/") for line in server.log())
    assert set(arrived.values()) == {1}
    assert set(arrived) | unknown == set(codes)
    assert codes[20_000] in unknown
    assert len(rows_that(work, "succeeded")) == len(codes) - len(unknown) > 0.9 * len(codes)


def test_no_row_is_lost_or_doubled_when_nginx_retires_http2_connections(work, nginx):
    server = nginx("keepalive_requests 100; location / { return 201; }", tls=True)
    write_rows(work, ({"id": number} for number in range(3000)))
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "request": {"url": server.url + "/{{ row.id }}", "json": {"id": {"from": "id"}}},
            "execution": {"concurrency": 32, "tls": {"ca_file": str(server.ca_file)}},
            "retry": {"max_attempts": 1},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 0, done.err
    log = server.log()
    assert sorted(int(line["target"][1:]) for line in log) == list(range(3000))
    assert {line["protocol"] for line in log} == {"HTTP/2.0"}
    assert len({line["connection"] for line in log}) >= 30


def test_a_limit_that_the_job_does_not_state_fails_no_row(work, nginx):
    server = nginx(
        "location / { limit_req zone=all burst=10 nodelay; try_files /none @ok; }",
        http="limit_req_zone $server_port zone=all:1m rate=100r/s;",
    )
    write_rows(work, ({"id": number} for number in range(300)))
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "request": {"url": server.url + "/{{ row.id }}", "json": {}},
            "execution": {"concurrency": 32},
            "retry": {"max_attempts": 1},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 0, done.err
    log = server.log()
    assert sorted(int(line["target"][1:]) for line in log if line["status"] == 200) == list(range(300))
    assert {line["status"] for line in log} == {200, 429}


def test_a_kill_makes_no_duplicate_issue_in_gitea(work, gitea, unique, api):
    issues = gitea.create_repository(unique)
    titles = [f'Größe {number}: "a\\b"' for number in range(1, 81)]

    def relay(request):
        """Gitea has made the 30th issue when the process dies, and the reply is lost."""
        reply = gitea.send(request.method, request.target, request.json)
        if request.number != 30:
            return reply
        work.process.kill()
        return DROP

    api.handler = relay
    write_rows(work, ({"title": title} for title in titles))
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "request": {"url": api.url + issues, "json": {"title": {"from": "title"}}},
            "output": {"file": "numbers.csv", "keep_input": True, "columns": {"number": "{{ body.number }}"}},
            "execution": {"concurrency": 4},
        }
    )

    assert work.run("run", "job.yaml").code == -signal.SIGKILL
    resumed = work.run("resume")

    assert resumed.code == 1, resumed.err
    held = gitea.issues(issues)
    numbers = {issue["title"]: str(issue["number"]) for issue in held}
    unknown = {titles[number - 1] for number in rows_that(work, "unknown")}
    assert len(numbers) == len(held)
    assert set(numbers) | unknown == set(titles)
    assert api.requests[29].json["title"] in unknown
    assert len(unknown) <= 12  # four in flight, and a moment's worth of work
    assert work.csv("numbers.csv") == [
        {"title": title, "number": "" if title in unknown else numbers[title]} for title in titles
    ]


def test_gitea_gets_typed_fields_and_its_refusals_stay_with_their_rows(work, gitea, unique):
    issues = gitea.create_repository(unique)
    work.write("rows.csv", "title,done,due\nFirst,false,2030-01-05\n,false,2030-01-06\nThird,true,2030-01-07\n")
    work.job(f"""
        input: {{file: rows.csv}}
        request:
          url: {gitea.url}{issues}
          auth: {{bearer: "{{{{ env.GITEA_TOKEN }}}}"}}
          json:
            title: {{from: title}}
            closed: "{{{{ row.done | bool }}}}"
            due_date: "{{{{ row.due }}}}T12:00:00Z"
    """)

    done = work.run("run", "job.yaml", env={"GITEA_TOKEN": gitea.token})

    assert done.code == 1, done.err
    assert sorted((issue["title"], issue["state"], issue["due_date"][:10]) for issue in gitea.issues(issues)) == [
        ("First", "open", "2030-01-05"),
        ("Third", "closed", "2030-01-07"),
    ]
    assert list(errors(work)) == [2]
    assert "Title" in errors(work)[2]
    assert not [path for path in work.path.rglob("*") if path.is_file() and gitea.token.encode() in path.read_bytes()]


def test_one_bad_id_fails_alone_in_meilisearch(work, meilisearch, unique):
    rows = [{"id": f"{number:04}", "title": f"Title {number}"} for number in range(1, 101)]
    rows[36]["id"] = "no spaces allowed"
    write_rows(work, rows)
    auth = {"bearer": meilisearch.key}
    submit = {"url": f"{meilisearch.url}/indexes/{unique}/documents", "ndjson": "{{ items }}", "idempotent": True}
    poll = {
        "method": "GET",
        "url": meilisearch.url + "/tasks/{{ submit.taskUid }}",
        "until": "body.status not in ['enqueued', 'processing']",
        "rules": [{"if": "body.status == 'failed'", "then": "split", "message": "{{ body.error.code }}"}],
    }
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "steps": [{"name": "submit", "auth": auth, **submit}, {"auth": auth, **poll}],
            "batch": {"size": 16},
            "execution": {"concurrency": 2},
            "retry": QUICK_RETRY,
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 1, done.err
    assert sorted(meilisearch.documents(unique), key=lambda held: held["id"]) == rows[:36] + rows[37:]
    assert rows_that(work, "succeeded") == set(range(1, 101)) - {37}
    assert "invalid_document_id" in errors(work)[37]


def test_kinto_answers_for_each_item_of_a_batch(work, kinto, unique):
    records = kinto.create_collection(unique)
    rows = [{"id": f"r{number}", "count": number} for number in range(1, 121)]
    rows[29]["id"] = rows[99]["id"] = "not an id"
    write_rows(work, rows)
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "request": {
                "url": f"{kinto.url}/v1/batch",
                "auth": {"basic": kinto.basic},
                "json": {"defaults": {"method": "POST", "path": records}, "requests": "{{ items }}"},
            },
            "batch": {
                "size": 25,
                "item": {"body": {"data": "{{ row }}"}},
                "results": "body.responses",
                "rules": [{"if": "result.status >= 400", "then": "fail", "message": "{{ result.body.message }}"}],
            },
            "output": {
                "file": "out.jsonl",
                "columns": {"id": {"from": "id"}, "at": "{{ result.body.data.last_modified }}"},
            },
            "execution": {"concurrency": 3},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 1, done.err
    held = {record["id"]: record for record in kinto.records(records)}
    good = [row for row in rows if row["id"] != "not an id"]
    assert {name: record["count"] for name, record in held.items()} == {row["id"]: row["count"] for row in good}
    assert set(errors(work)) == {30, 100}
    assert work.jsonl("out.jsonl") == [{"id": row["id"], "at": held[row["id"]]["last_modified"]} for row in good]


def test_a_batch_that_datasette_refuses_whole_is_split(work, datasette, unique):
    datasette.call("POST", "/data/-/create", {"table": unique, "pk": "code", "row": {"code": "00142", "count": 0}})
    work.write("rows.csv", "code,count\n" + "".join(f"{number:05},{number}\n" for number in range(1, 351)))
    work.job(
        {
            "input": {"file": "rows.csv"},
            "request": {
                "url": f"{datasette.url}/data/{unique}/-/insert",
                "auth": {"bearer": datasette.token},
                "json": {"rows": "{{ items }}"},
                "rules": [{"if": "status == 400", "then": "split"}],
            },
            "batch": {"size": 100, "item": {"code": {"from": "code"}, "count": "{{ row.count | int }}"}},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 1, done.err
    assert datasette.select(f"SELECT code, count FROM {unique} ORDER BY code") == [
        (f"{number:05}", 0 if number == 142 else number) for number in range(1, 351)
    ]
    assert rows_that(work, "succeeded") == set(range(1, 351)) - {142}
    assert "UNIQUE" in errors(work)[142]


def test_localstripe_understands_nested_forms(work, localstripe):
    work.write(
        "rows.csv",
        "email,city,zip,locales,vat,credit\n"
        "a+b@example.com,Saint-Étienne & more,04200,fr;en,FR12345678901,19.99\n"
        "c@example.com,,00501,de,DE123456789,0.07\n",
    )
    form = {
        "email": {"from": "email"},
        "address": {"city": "{{ row.city or omit }}", "postal_code": {"from": "zip"}},
        "preferred_locales": "{{ row.locales | split(';') }}",
        "tax_id_data": [{"type": "eu_vat", "value": {"from": "vat"}}],
        "metadata": {"cents": "{{ row.credit | number * 100 }}"},
    }
    work.job(
        {
            "input": {"file": "rows.csv"},
            "request": {"url": f"{localstripe.url}/v1/customers", "auth": {"bearer": localstripe.key}, "form": form},
            "output": {"file": "ids.csv", "columns": {"id": "{{ body.id }}"}},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 0, done.err
    first, second = (localstripe.call("GET", f"/v1/customers/{row['id']}") for row in work.csv("ids.csv"))
    assert first["email"] == "a+b@example.com"
    assert first["address"] == {"city": "Saint-Étienne & more", "postal_code": "04200"}
    assert second["address"] == {"postal_code": "00501"}
    assert (first["preferred_locales"], second["preferred_locales"]) == (["fr", "en"], ["de"])
    assert [tax_id["value"] for tax_id in first["tax_ids"]["data"]] == ["FR12345678901"]
    assert (first["metadata"], second["metadata"]) == ({"cents": "1999"}, {"cents": "7"})


def test_tokens_are_renewed_before_they_expire(work, oauth_toolkit):
    """This server answers a stale token with 403, so waiting for a 401 would fail rows."""
    write_rows(work, ({"id": number} for number in range(70)))
    oauth2 = {"token_url": f"{oauth_toolkit.url}/o/token/", "scope": "write", **oauth_toolkit.client}
    work.job(
        {
            "input": {"file": "rows.jsonl"},
            "request": {"url": f"{oauth_toolkit.url}/notes", "auth": {"oauth2": oauth2}, "json": "{{ row }}"},
            "execution": {"concurrency": 8, "rate_limit": {"requests_per_second": 10}},
        }
    )

    done = work.run("run", "job.yaml")

    assert done.code == 0, done.err
    log = oauth_toolkit.call("GET", "/log")
    assert sorted(note["id"] for note in log["notes"]) == list(range(70))
    assert 3 <= len({note["token"] for note in log["notes"]}) <= log["tokens"] < 16  # not one for each task
