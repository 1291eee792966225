import html
import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import DROP, HANG, wait_for

import rowferry
from rowferry.cli.report import report
from rowferry.run.locate import locate

TOKEN = "a-long-secret-token"
# Measures the page once it is laid out, from outside, for the page itself allows no script.
MEASURE = """<iframe src="/report" width="%d" height="900"></iframe><pre></pre><script>onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    plots: all("path").map(path => path.getBoundingClientRect().width),
    active: all("script, img, iframe, a").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
}</script>"""


def report_of(directory: Path) -> str:
    with ExitStack() as stack:
        return report(locate(directory, stack)).read_text()


def page_of(summary) -> str:
    return report_of(Path(summary.run_directory))


def send(work, api, rows, **options):
    request = {"url": f"{api.url}/users", "json": "{{ row }}", "auth": {"bearer": TOKEN}}
    return rowferry.run({"request": request}, rows=rows, folder=work.path, **options)


def sample(at, **changes):
    fields = {"at": at, "seconds": 1, "rows": 10, "requests": 10, "throttled": 0, "latency_seconds": 0.05}
    return json.dumps(fields | changes) + "\n"


@pytest.fixture
def chromium(tmp_path):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --no-proxy-server" + " --no-sandbox" * (os.geteuid() == 0)
    return [program, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]


def test_in_a_browser_it_shows_markup_as_text_and_asks_for_nothing(work, api, chromium):
    markup = f"</td></pre><img src='{api.url}/image'><script>document.body.remove()</script>"
    api.handler = lambda request: {1: 201, 2: (400, f"{markup} {TOKEN}"), 3: DROP}[request.json["id"]]
    page = page_of(send(work, api, [{"id": n, markup: markup + "w" * 5000} for n in (1, 2, 3)]))
    assert TOKEN not in page
    api.requests.clear()
    api.handler = lambda request: (
        200,
        page if request.path == "/report" else MEASURE % 400,
        {"Content-Type": "text/html"},
    )
    shown = subprocess.run([*chromium, api.url], capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown)[1]))
    for text in ("3 rows", "1 succeeded", "1 failed HTTP 400", "1 unknown", markup):
        assert text in seen["text"]
    assert len(seen["plots"]) == 3 and min(seen["plots"]) > 200
    assert (seen["active"], seen["overflow"]) == (0, 0)
    assert {request.path for request in api.requests} <= {"/", "/report", "/favicon.ico"}


def test_each_cause_shows_its_own_first_rows(work, api):
    api.handler = lambda request: [200, (422, f"no row {request.json['id']}"), (404, "")][request.json["id"] % 3]
    summary = send(work, api, [{"id": n, "name": f"name{n}"} for n in range(1, 91)], concurrency=4)
    groups = {re.search(r"HTTP (\d+)", part)[1]: part for part in page_of(summary).split("<details")[1:]}
    for status, first in (("422", 1), ("404", 2)):
        assert re.findall(r"<td>name(\d+)", groups[status]) == [str(n) for n in range(first, 76, 3)]
        assert "And 5 more" in groups[status]
    api.handler = lambda request: 200 if request.json["id"] % 3 == 1 else (404, "")
    request = {"url": f"{api.url}/users", "json": "{{ row }}", "auth": {"bearer": TOKEN}}
    page = page_of(rowferry.resume(summary.run_directory, {"request": request}, retry="failed"))
    assert 'id="failed">30<' in page and "HTTP 422" not in page


@pytest.mark.parametrize(
    ("timeline", "plots", "resumes", "text"),
    [
        ("", 0, 0, "Nothing has been measured"),
        (sample(1), 3, 0, "50.0 on average"),
        (sample(1, seconds=0), 0, 0, "Nothing has been measured"),
        (sample(1, rows=0, requests=0, latency_seconds=None), 1, 0, "0.0 on average"),
        (sample(1) + sample(2)[:20] + sample(90) + sample(91, throttled=4) + "\0\xff{", 3, 1, "4 of 20 requests"),
        ("".join(map(sample, range(36_000))), 3, 0, "10 h 0 min"),
    ],
    ids=["empty", "one sample", "no time", "idle", "torn and resumed", "long"],
)
def test_any_timeline_plots(work, api, timeline, plots, resumes, text):
    summary = send(work, api, [{"id": 1}])
    Path(summary.run_directory, "timeline.jsonl").write_bytes(timeline.encode("latin-1"))
    page = page_of(summary)
    assert (page.count("<path"), page.count('class="resume"')) == (plots, plots * resumes)
    assert text in page
    assert len(page) < 40_000


def test_streams_and_their_errors(work, api):
    api.handler = lambda request: (200, [{"id": 1}]) if request.path == "/a" else (404, "<gone>")
    streams = {name: {"http": {"url": f"{api.url}/{name}"}} for name in "ab"}
    page = page_of(rowferry.run({"input": {"streams": streams}, "output": {"file": "out.jsonl"}}, folder=work.path))
    assert "<td>a<td>COMPLETE<td>1" in page and "<td>b<td>INCOMPLETE<td>0" in page
    assert "&lt;gone&gt;" in page


def test_the_command_reports_a_live_run_and_a_killed_one(work, api):
    api.handler = lambda request: HANG
    work.write("a.csv", "name\nAda\nBob\n")
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url, "json": "{{ row }}"}})
    process = work.start("run", "job.yaml")
    wait_for(lambda: api.requests)
    assert "job.yaml: running" in report_of(work.run_dir())
    process.close()
    done = work.run("report")
    assert (done.code, work.path / done.out.strip()) == (0, work.run_dir() / "report.html")
    page = (work.run_dir() / "report.html").read_text()
    assert "job.yaml: interrupted" in page and 'id="unknown">1<' in page and "<td>Ada" in page
