"""Each example job, against a mock of its vendor. The only change to a job is that its hosts become loopback."""

import json
import re
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from harness import Api, wait_for
from vendors import TOKEN, sources, targets

EXAMPLES = Path(__file__).parents[2] / "examples"
JOBS = sorted(path.stem for path in EXAMPLES.glob("*.yaml"))
VARIABLES = set(re.findall(r"env\.([A-Z_]+)", "".join(path.read_text() for path in EXAMPLES.glob("*.yaml"))))
START = datetime(2024, 3, 1, tzinfo=UTC)


@pytest.fixture(params=["shipped", "shared"])
def example(request, work, api, monkeypatch):
    """Call it with a job's name to lay out that job and the samples. `hosts` sends a host elsewhere than `api`."""
    folder = EXAMPLES if request.param == "shipped" else request.getfixturevalue("shared") / "examples"
    for variable in VARIABLES:  # a developer's own would win over the .env file, and could name a real server
        monkeypatch.delenv(variable, raising=False)

    def lay_out(name, hosts=()):
        for sample in [*EXAMPLES.glob("*.csv"), *EXAMPLES.glob("*.jsonl")]:
            shutil.copy(sample, work.path)
        job = (folder / f"{name}.yaml").read_text()
        work.job(re.sub(r"https://([\w.-]+)", lambda match: dict(hosts).get(match[1], api.url), job))
        env = {variable: api.url if variable.endswith("_URL") else TOKEN for variable in VARIABLES}
        env |= {"SF_ID": "an-id", "AIRTABLE_BASE": "appXXX", "NOTION_SOURCE": "SOURCE_ID"}
        env |= {"DATABASE_URL": "sqlite:///tickets.db"}
        work.write(".env", "".join(f"{variable}={value}\n" for variable, value in env.items()))

    return lay_out


def run(work, code, *args):
    done = work.run(*args or ("run", "job.yaml"))
    assert done.code == code, done.err
    assert TOKEN not in done.out + done.err


def append(work, name, lines):
    with (work.path / name).open("a") as file:
        file.writelines(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)


def errors(work):
    """Of the rows that neither succeeded nor were skipped, by row number."""
    return {row["row_number"]: row["error"] for row in work.results() if row["outcome"] in ("failed", "unknown")}


def select(work, database, query):
    with closing(sqlite3.connect(work.path / database)) as connection:
        return connection.execute(query).fetchall()


def stamp(minutes, spelling="%Y-%m-%dT%H:%M:%SZ"):
    return (START + timedelta(minutes=minutes)).strftime(spelling)


@pytest.mark.parametrize("name", JOBS)
def test_the_job_is_valid_with_its_sample_input(work, api, example, name):
    example(name)
    run(work, 0, "validate", "job.yaml")
    assert not api.requests
    assert f"({name}.yaml)" in (EXAMPLES / "README.md").read_text()


def test_elasticsearch_gets_only_the_rejected_items_again(work, api, example):
    example("elasticsearch-bulk")
    append(work, "docs.jsonl", [{"id": "bad", "price": "free"}, *({"id": f"n{n}", "price": n} for n in range(2500))])
    api.handler = vendor = targets.Elasticsearch(busy=["0002", "n1700"])

    run(work, 1)

    assert vendor.documents == {row["id"]: row for row in work.jsonl("docs.jsonl") if row["id"] != "bad"}
    assert {name: count for name, count in vendor.arrivals.items() if count > 1} == {"0002": 2, "n1700": 2}
    assert errors(work) == {4: "failed to parse field [price]"}


def test_hubspot_results_find_their_rows_and_a_bad_row_fails_alone(work, api, example):
    example("hubspot-upsert")
    append(work, "contacts.csv", [*(f"journal{n}@example.com,Journal {n}" for n in range(150)), "no-address,None"])
    api.handler = vendor = targets.HubSpot(conflicts={"support@example.com"})

    run(work, 1)

    expected = {row["email"].lower(): {"firstname": row["first"]} for row in work.csv("contacts.csv")}
    del expected["support@example.com"], expected["no-address"]
    assert vendor.contacts == expected
    assert set(errors(work)) == {2, 154}
    assert errors(work)[2] == "In conflict"
    assert "INVALID_EMAIL" in errors(work)[154]


def test_notion_pages_are_updated_or_created(work, api, example):
    example("notion-upsert")
    api.handler = vendor = targets.Notion({"0002": 99})

    run(work, 0)
    assert sorted(vendor.pages.values()) == [("0001", 12), ("0002", 0), ("0003", 7)]

    work.write("stock.csv", "sku,qty\n0003,6\n0002,0\n0001,12\n")
    before = len(api.requests)
    run(work, 0)
    assert sorted(vendor.pages.values()) == [("0001", 12), ("0002", 0), ("0003", 6)]
    assert [request.method for request in api.requests[before:]] == ["POST", "PATCH"]


def test_shopify_errors_and_throttling_are_found_inside_a_200(work, api, example):
    example("shopify-graphql")
    tags = {row["gid"]: row["tags"].split(";") for row in work.csv("products.csv")}
    append(work, "products.csv", ["gid://shopify/Product/404,gone", "404,malformed"])
    api.handler = vendor = targets.Shopify(tags)

    run(work, 1)

    assert vendor.tags == tags
    assert set(errors(work)) == {4, 5}
    assert "Product does not exist" in errors(work)[4]
    assert "Invalid global id" in errors(work)[5]


def test_slack_ids_are_written_beside_every_row(work, api, example):
    example("slack-enrich")
    append(work, "staff.csv", ["Locked,locked@example.com"])
    users = {"sales@example.com": "U01", "support+eu@example.com": "U02"}
    api.handler = targets.Slack(users, errors={"locked@example.com": "enterprise_is_restricted"})

    run(work, 1)

    assert work.csv("staff-with-ids.csv") == [
        row | {"slack_id": users.get(row["email"], "")} for row in work.csv("staff.csv")
    ]
    assert work.outcomes() == {1: "succeeded", 2: "succeeded", 3: "skipped", 4: "failed"}
    assert errors(work) == {4: "enterprise_is_restricted"}


def test_a_bad_slack_token_halts_the_run_until_it_is_mended(work, api, example):
    example("slack-enrich")
    api.handler = targets.Slack({row["email"]: f"U{n}" for n, row in enumerate(work.csv("staff.csv"))})

    assert work.run("run", "job.yaml", env={"SLACK_TOKEN": "a-revoked-token"}).code == 3
    assert (len(api.requests), work.summary()["unprocessed"]) == (1, 3)

    run(work, 0, "resume")
    assert [row["slack_id"] for row in work.csv("staff-with-ids.csv")] == ["U0", "U1", "U2"]


def test_stripe_customers_are_created_once_though_a_reply_is_lost(work, api, example):
    example("stripe-create")
    api.handler = vendor = targets.StripeCustomers()

    run(work, 0)
    append(work, "customers.csv", ["0020,new@example.com,"])
    run(work, 0)

    assert len(vendor.customers) == 4
    assert [(row["legacy_id"], vendor.customers[row["id"]]) for row in work.csv("ids.csv")] == [
        ("0017", {"email": "sales@example.com", "address[city]": "Tromsø"}),
        ("0018", {"email": "support+eu@example.com"}),
        ("0019", {"email": "billing@example.org", "address[city]": "St Ives"}),
        ("0020", {"email": "new@example.com"}),
    ]


def test_zendesk_jobs_are_polled_after_a_crash_and_not_submitted_again(work, api, example):
    example("zendesk-create-many")
    bodies = ["" if n == 140 else "Text" for n in range(3, 251)]
    append(work, "tickets.jsonl", ({"external_id": f"n{n}", "comment": {"body": b}} for n, b in enumerate(bodies)))
    api.handler = vendor = targets.ZendeskJobs(held=True)

    process = work.start("run", "job.yaml")
    wait_for(lambda: all(vendor.polls[f"job{n}"] >= 2 for n in range(3)))
    process.kill()
    process.finish()
    vendor.held = False
    run(work, 1, "resume")

    assert sorted(ticket["external_id"] for ticket in vendor.tickets) == sorted(
        row["external_id"] for row in work.jsonl("tickets.jsonl") if row["comment"]["body"]
    )
    assert errors(work) == {140: "Description: cannot be blank"}


def test_a_full_zendesk_queue_is_waited_out(work, api, example):
    example("zendesk-create-many")
    api.handler = vendor = targets.ZendeskJobs(full=1)

    run(work, 0)

    assert vendor.tickets == work.jsonl("tickets.jsonl")


def test_each_github_repository_goes_on_from_its_own_position(work, api, example):
    example("github-issues")
    busy = [{"id": n, "title": f"Busy {n}", "updated_at": stamp(10 * n), "labels": []} for n in range(1, 251)]
    quiet = [{"id": 1000, "title": "Quiet", "updated_at": stamp(60), "labels": [{"name": "bug"}]}]
    api.handler = sources.GitHub({"pallets/click": busy, "pallets/jinja": quiet})

    def pull():
        before = len(api.requests)
        run(work, 0)
        assert select(work, "github.db", "SELECT id, title FROM issues ORDER BY id") == [
            (issue["id"], issue["title"]) for issue in busy + quiet
        ]
        return sorted(request.query.get("since", "") for request in api.requests[before:])

    assert set(pull()) == {""}
    busy[0] |= {"title": "Edited", "updated_at": stamp(3000)}
    quiet.append({"id": 1001, "title": "Shown late", "updated_at": stamp(57), "labels": []})
    assert pull() == [stamp(55), stamp(2495)]


def test_stripe_charges_are_read_by_window_and_then_only_the_newest(work, api, example):
    example("stripe-charges")
    first, week, now = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp()), 7 * 86400, int(time.time())
    times = [first, first + week - 1, first + week, now - 7200, *(first + 9 * week + n // 3 for n in range(250))]
    charges = [{"id": f"ch_{n:03}", "created": at, "amount": 100 + n} for n, at in enumerate(times)]
    api.handler = sources.StripeCharges(charges)

    def pull():
        before = len(api.requests)
        run(work, 0)
        assert select(work, "stripe.db", "SELECT id, created, amount FROM charges ORDER BY id") == [
            tuple(charge.values()) for charge in charges
        ]
        return min(int(request.query["created[gte]"]) for request in api.requests[before:])

    assert pull() == first
    charges.append({"id": "ch_late", "created": now - 600, "amount": 1})
    assert pull() >= now - 3600


def test_the_zendesk_cursor_is_kept_between_runs_and_outlives_an_empty_one(work, api, example):
    example("zendesk-export")
    changes = [{"id": n, "status": "open"} for n in range(1200)]
    api.handler = sources.ZendeskExport(changes)

    run(work, 0)
    run(work, 0)
    changes += [{"id": 5, "status": "solved"}, {"id": 1200, "status": "new"}]
    run(work, 0)

    held = select(work, "tickets.db", "SELECT id, status FROM tickets ORDER BY id")
    assert held == list({ticket["id"]: ticket["status"] for ticket in changes}.items())
    assert [list(request.query) for request in api.requests] == [["start_time"], ["cursor"], ["cursor"], ["cursor"]]
    assert api.requests[2].query == api.requests[3].query


def test_salesforce_accounts_reach_airtable_through_an_expiry_and_a_penalty(work, api, example):
    spelling = "%Y-%m-%dT%H:%M:%S.000+0000"
    accounts = [{"Id": f"001{n:03}", "Name": f"Account {n}", "SystemModstamp": stamp(n, spelling)} for n in range(25)]
    api.handler = salesforce = sources.Salesforce(accounts)
    with Api() as second:
        second.handler = airtable = targets.Airtable(ambiguous="001013")
        example("salesforce-to-airtable", {"api.airtable.com": second.url})

        run(work, 1)
        assert airtable.names == {account["Id"]: account["Name"] for account in accounts if account["Id"] != "001013"}
        assert list(errors(work)) == [14]
        assert salesforce.logins == 2

        airtable.ambiguous = None
        run(work, 0, "resume", "--retry", "failed")
        accounts[3] |= {"Name": "Renamed", "SystemModstamp": stamp(100, spelling)}
        run(work, 0)
        assert airtable.names == {account["Id"]: account["Name"] for account in accounts}
        assert airtable.written[24:] == ["001013", "001003"]


@pytest.mark.parametrize("example", ["shipped"], indirect=True)
@pytest.mark.parametrize(
    ("name", "status", "make_vendor"),
    [
        ("hubspot-upsert", 423, lambda: targets.HubSpot(conflicts=set())),
        ("notion-upsert", 529, lambda: targets.Notion({"0002": 99})),
    ],
)
def test_a_busy_vendor_is_waited_for_at_every_step(work, api, example, name, status, make_vendor):
    example(name)
    vendor, refused = make_vendor(), set()

    def busy_once(request):
        if (request.method, request.path) in refused:
            return vendor(request)
        refused.add((request.method, request.path))
        return status

    api.handler = busy_once
    run(work, 0)
