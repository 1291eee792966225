"""A real file through what users do to a job: a trial, an edit, a kill and a rename."""

import csv
from collections import Counter

from harness import DROP
from sending import expect


def test_each_zip_code_arrives_once(work, api, shared):
    path, made, by_key = shared / "data/zipcodes.csv", Counter(), {}

    def handler(request):
        if (key := request.headers["Idempotency-Key"]) not in by_key:
            by_key[key] = True
            made[request.headers["Authorization"], request.json["zip"]] += 1
        if request.number == 20_000:
            work.process.kill()
            return DROP
        return 201

    def job(**body):
        request = {"url": api.url, "auth": {"bearer": "{{ env.TOKEN }}"}, "idempotency_key": "Idempotency-Key"}
        request["json"] = {"zip": {"from": "zip_code"}, "city": {"from": "city"}, **body}
        work.job(
            {"input": {"file": str(path), "key": "row.zip_code"}, "request": request, "execution": {"concurrency": 8}}
        )

    api.handler = handler
    test, live = {"TOKEN": "test"}, {"TOKEN": "live"}
    job()
    work.run("run", "job.yaml", "--limit", 5, env=test)
    expect(work.run("run", "job.yaml", "--limit", 100, env=live), 2, "The credentials are not")
    work.run("run", "job.yaml", "--limit", 100, "--again", env=live)
    job(state={"from": "state"})
    expect(work.run("run", "job.yaml", env=live), -9)
    (work.path / "job.yaml").rename(work.path / "places.yaml")
    expect(work.run("run", "places.yaml", env=live), 2, "no longer there")
    expect(work.run("run", "places.yaml", "--keep-state", env=live), 0)

    with path.open(newline="") as file:
        codes = [row["zip_code"] for row in csv.DictReader(file)]
    assert made == Counter([*(("Bearer test", code) for code in codes[:5]), *(("Bearer live", code) for code in codes)])
