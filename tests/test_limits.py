"""Each limit of docs/limits.md, in a process whose memory is capped: inside it works, and far past it is refused."""

import gzip
import json
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress

import pytest
import xlsxwriter
from harness import DROP, Finished
from hypothesis import given, settings
from hypothesis import strategies as st

from rowferry.core.json_limits import is_too_deep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux applies RLIMIT_DATA to all of the heap")

MEMORY_BYTES = 600 << 20
CAP = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES}, {MEMORY_BYTES}))\n"
COMMAND = "from rowferry.cli.main import main; main()"

# Near Python's limit of 1,000 frames, a value can be decoded in one place and be too deep to encode in the next.
TOO_DEEP = [201, 500, *range(900, 1101, 5), 100_000]
TOO_LONG = ["9" * 5000, "1e" + "9" * 30]
NESTING = "nested more than 200"


def capped(work, *args, program=COMMAND):
    command = [sys.executable, "-c", CAP + program, *args]
    done = subprocess.run(command, cwd=work.path, capture_output=True, text=True, timeout=150)
    assert "Traceback" not in done.stderr and "out of memory" not in done.stderr, done.stderr[-2000:]
    return Finished(done.returncode, done.stdout, done.stderr)


def run(work, code, *words, args=()):
    done = capped(work, "run", "job.yaml", *args)
    assert done.code == code and all(word in done.err for word in words), done.err[-2000:]
    return done


def nested(depth):
    """A row of that many levels, itself included."""
    return '{"v":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def gigabyte(start, filler):
    """Gzip members may follow one another, which makes this quick to build."""
    return gzip.compress(start) + gzip.compress(filler * ((1 << 20) // len(filler))) * 1000


def send(work, api, name, content, **request):
    work.write(name, content)
    work.job({"input": {"file": name}, "request": {"url": api.url, "json": "{{ row }}", **request}})


def pull(work, api, **source):
    http = {"url": api.url, "query": {"n": "{{ parent }}"} if source else {}}
    work.job({"input": {"http": http, **source}, "output": {"file": "out.jsonl"}, "retry": {"max_attempts": 1}})


def errors(work):
    return {result["row_number"]: result["error"] for result in work.results() if not result["success"]}


def test_the_cap_holds(work):
    assert capped(work, program="try: bytearray(1 << 30)\nexcept MemoryError: exit(7)").code == 7


def test_the_command_asks_for_enough_open_files(work, api):
    everyone = threading.Barrier(300, timeout=60)
    api.handler = lambda request: (200, [everyone.wait()])
    send(work, api, "a.csv", "v\n" + "1\n" * 300)
    as_on_macos = "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024)); "
    assert capped(work, "run", "job.yaml", "--concurrency", "300", program=as_on_macos + COMMAND).code == 0


# Files


@pytest.mark.parametrize(
    ("name", "shape"), [("a.csv", "v\n%s"), ("a.jsonl.gz", '{"v":"%s"}'), ("a.json", '[{"v":"%s"}]')]
)
def test_a_cell_of_ten_megabytes_arrives(work, api, name, shape):
    content = (shape % ("x" * 10_000_000)).encode()
    send(work, api, name, gzip.compress(content, 1) if name.endswith(".gz") else content)
    run(work, 0)
    assert len(api.requests[0].json["v"]) == 10_000_000


@pytest.mark.parametrize(
    ("name", "start", "filler", "words"),
    [
        ("cell.csv.gz", b"v\n1\n", b"x", ["line 3", "32,000,000", "Check that"]),
        ("quote.csv.gz", b'v\n1\n"', b"x" * 999 + b"\n", ["line 3", "32,000,000"]),
        ("row.csv.gz", b"v\n1\n", b"12,", ["line 3", "32,000,000", "Check that"]),
        ("cell.jsonl.gz", b'{"v":1}\n{"v":"', b"x", ["line 2", "32,000,000", "Check that"]),
        ("cell.json.gz", b'[{"v":1},\n{"v":"', b"x", ["line 2", "32,000,000", "smaller objects"]),
    ],
    ids=["csv cell", "csv quote", "csv row", "jsonl cell", "json cell"],
)
def test_a_gigabyte_in_one_row_is_refused(work, api, name, start, filler, words):
    send(work, api, name, gigabyte(start, filler))
    run(work, 2, name, *words)
    assert not api.requests


def test_a_rerun_of_a_file_whose_keys_repeat_takes_no_more_memory_than_its_first_run(work, api):
    lines = (f"{number},{version},{'x' * 2000}\n" for version in "ab" for number in range(40_000))
    work.write("rows.csv", "id,version,notes\n" + "".join(lines))
    job = {"input": {"file": "rows.csv", "key": "row.id"}, "request": {"method": "PUT", "url": api.url}}
    job["request"]["json"] = "{{ items }}"
    work.job(job | {"batch": {"size": 1000, "item": {"id": {"from": "id"}, "version": {"from": "version"}}}})
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1]))\n"
    first, second = (int(capped(work, "run", "job.yaml", program=peak + COMMAND).out.split()[0]) for _ in range(2))
    assert len(api.requests) == 80 and second < first + 30_000  # in KB; the rows that wait come to 80 MB


def test_columns(work, api):
    send(work, api, "a.csv", ",".join(f"c{n}" for n in range(1_000_000)) + "\n1")
    run(work, 2, "a.csv, line 1", "20,000")
    work.write("a.csv", "\n".join(",".join(f"{mark}{n}" for n in range(5000)) for mark in "cv"))
    run(work, 0)
    assert [len(request.json) for request in api.requests] == [5000]


def test_a_workbook_that_unpacks_hugely_is_refused(work, api):
    send(work, api, "a.xlsx", b"")
    with zipfile.ZipFile(work.path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * 1000)
        archive.filelist[0].file_size = 4_000_000_000  # packing that much would take the suite ten seconds
    run(work, 2, "a.xlsx unpacks to more than", "Save the sheet as CSV")
    with xlsxwriter.Workbook(work.path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "v")
        sheet.write("CL1000000", 1)
    run(work, 2, "a.xlsx", "column CL and row 1000000", "Delete stray cells")
    assert not api.requests


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_row_of_ten_million_values_is_refused(work, api, name):
    row = '{"v":[' + "{}," * 10_000_000 + "{}]}"
    send(work, api, name, row if name == "a.jsonl" else f"[{row}]")
    run(work, 2, f"{name}, line 1", "over 5,000,000 values")


@pytest.mark.parametrize("value", ["1e999999999", "9" * 4000], ids=["exponent", "digits"])
def test_a_cursor_that_is_too_great_fails_its_partition(work, api, value):
    api.handler = lambda request: (200, f'[{{"v":{value}}}]'.encode())
    pull(work, api, each=[1], incremental={"cursor": "row.v", "lookback": 5})
    run(work, 3, "the cursor value")


def test_nesting_and_numbers_in_a_file(work, api):
    good = [nested(200), '{"v":' + "9" * 4000 + "}", '{"v":0.' + "9" * 9000 + "}", '{"v":1e999999999}']
    bad = [*map(nested, TOO_DEEP), *(f'{{"v":{number}}}' for number in TOO_LONG)]
    send(work, api, "a.jsonl", "\n".join(good + bad))
    run(work, 1, args=["--skip-invalid"])
    assert [request.body.decode() for request in api.requests] == good
    assert [NESTING in error for error in errors(work).values()].count(True) == len(TOO_DEEP)
    assert ["out of range" in error for error in errors(work).values()].count(True) == len(TOO_LONG)


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.parquet"])
def test_values_at_the_limits_can_be_written_and_read_again(work, name):
    values = ["1e999999999", "1e-999999999", "9" * 4000, nested(199)]
    work.write("a.jsonl", "\n".join(f'{{"v":{value}}}' for value in values))
    for source, target in (("a.jsonl", name), (name, "back.csv")):
        work.job({"input": {"file": source}, "output": {"file": target}})
        run(work, 0)
    assert [row["v"] for row in work.csv("back.csv")] == values


# Replies


def endless(request):
    with suppress(OSError):
        request.write(b"HTTP/1.1 200 OK\r\n\r\n[")
        while True:
            request.write(b"1," * 500_000)
    return DROP


def zipped(body):
    return 200, gzip.compress(body, 1), {"Content-Encoding": "gzip"}


def huge(request):
    with suppress(OSError):
        request.write(b"HTTP/1.1 200 OK\r\ncontent-length: 1000000000\r\n\r\n")
        for _ in range(1000):
            request.write(b" " * 1_000_000)
    return DROP


REPLIES = [
    (huge, "over 64 MB"),
    (endless, "over 64 MB"),
    (lambda request: zipped(b" " * (80 << 20)), "over 64 MB"),
    (lambda request: zipped(b"[" + b"{}," * 20_000_000 + b"{}]"), "over 5,000,000 values"),
]
NEEDS_OK = [{"if": "not body.ok", "then": "fail"}]


def test_a_reply_too_large_for_a_rule_leaves_its_row_unknown(work, api):
    handlers = [lambda request: (200, {"ok": "x" * 20_000_000}), *(handler for handler, _ in REPLIES)]
    api.handler = lambda request: handlers[request.number - 1](request)
    send(work, api, "a.csv", "v\n1\n2\n3\n4\n5", rules=NEEDS_OK)
    run(work, 1, "Ask for less")
    assert list(work.outcomes().values()) == ["succeeded"] + ["unknown"] * 4
    assert all(words in errors(work)[number] for number, (_, words) in enumerate(REPLIES, 2))


@pytest.mark.parametrize(("handler", "words"), REPLIES, ids=["huge", "endless", "compressed", "many values"])
def test_a_page_too_large_fails_the_pull_and_keeps_the_old_file(work, api, handler, words):
    api.handler = handler
    pull(work, api)
    old = work.write("out.jsonl", "{}\n")
    run(work, 3, words, "Ask for less")
    assert old.read_text() == "{}\n"


def test_nesting_and_numbers_in_a_page(work, api):
    good = [nested(200), '{"v":' + "9" * 4000 + "}", '{"v":"' + "[" * 2000 + '"}']
    pages = [*good, *map(nested, TOO_DEEP), *(f'{{"v":{number}}}' for number in TOO_LONG)]
    api.handler = lambda request: (200, pages[int(request.query["n"])].encode())
    pull(work, api, each=list(range(len(pages))))
    run(work, 3, NESTING)
    assert work.summary()["streams"]["input"]["partitions_left"] == len(pages) - len(good)
    pages[len(good) :] = ["[]"] * (len(pages) - len(good))
    run(work, 0)
    assert (work.path / "out.jsonl").read_text().split() == good


def test_a_reply_that_cannot_be_read_is_not_taken_for_one_that_lacks_a_field(work, api):
    bad = [*map(nested, TOO_DEEP), *(f'{{"v":{number}}}' for number in TOO_LONG)]
    for some in (bad[start : start + 19] for start in range(0, len(bad), 19)):  # 20 unknown rows would halt
        replies = iter([nested(200), *some])
        api.handler = lambda request, replies=replies: (200, next(replies).encode())
        send(work, api, "a.csv", "v\n1" + "\n1" * len(some), rules=[{"if": "not body.v", "then": "fail"}])
        assert work.run("run", "job.yaml", "--again").code == 1
        assert list(work.outcomes().values()) == ["succeeded"] + ["unknown"] * len(some)
        assert all(NESTING in error or "out of range" in error for error in errors(work).values() if error)


def test_a_deep_reply_can_be_carried_between_steps_and_written_as_text(work, api):
    replies = [nested(depth) for depth in (200, *TOO_DEEP)]
    api.handler = lambda request: (200, replies[int(request.query["n"])].encode())
    work.write("a.csv", "\n".join(["n", *map(str, range(len(replies)))]))
    step = {"url": api.url + "?n={{ row.n }}"}
    output = {"file": "out.jsonl", "columns": {"first": "{{ first }}"}}
    work.job({"input": {"file": "a.csv"}, "steps": [{"name": "first", **step}, step], "output": output})
    run(work, 0)
    assert [row["first"] for row in work.jsonl("out.jsonl")] == [json.loads(replies[0]), *replies[1:]]


def test_an_output_column_from_a_deep_reply_fails_its_row_and_says_that_it_was_applied(work, api):
    api.handler = lambda request: (200, nested(1100).encode())
    work.write("a.csv", "n\n1\n2")
    output = {"file": "out.csv", "columns": {"v": "{{ body.v }}"}}
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url}, "output": output})
    run(work, 1, "was applied", NESTING)
    assert work.outcomes() == {1: "failed", 2: "failed"}


TRICKY = st.text('[]{}"\\n', max_size=6)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=12))
def test_depth_is_measured_exactly_whatever_the_strings_hold(value):
    def depth(item):
        children = item.values() if isinstance(item, dict) else item
        return 0 if isinstance(item, str) else 1 + max(map(depth, children), default=0)

    text, levels = json.dumps([value]).encode(), depth([value])
    assert (is_too_deep(text, levels - 1), is_too_deep(text, levels)) == (True, False)


# The library and connectors

LIBRARY = """
import sys, decimal, rowferry
def nested(depth):
    value = []
    for _ in range(depth - 2):
        value = [value]
    return {"v": value}
job = {"request": {"url": sys.argv[1], "json": "{{ row }}"}}
"""


def test_rows_given_to_the_library(work, api):
    program = f"""
circle = {{}}
circle["v"] = circle
rows = [*map(nested, [200, *{TOO_DEEP}]), circle, {{"v": 10**5000}}, {{"v": "x" * 70_000_000}}]
rowferry.run(job, rows=rows, skip_invalid=True)
"""
    assert capped(work, api.url, program=LIBRARY + program).code == 0
    assert [request.body.decode() for request in api.requests] == [nested(200)]
    *deep, long, large = (error for _, error in sorted(errors(work).items()))
    assert [NESTING in error for error in deep] == [True] * (len(TOO_DEEP) + 1)
    assert "4300 digits" in long and "over 64 MB" in large


def test_large_rows_given_to_the_library_make_short_pages(work, api):
    program = 'print(rowferry.validate(job, rows=({"v": "x" * 1_000_000} for _ in range(400))))'
    assert capped(work, api.url, program=LIBRARY + program).out == "400\n"


def test_a_job_given_as_a_dict_has_the_files_limit_of_depth(work, api):
    program = f"""
for depth in {TOO_DEEP}:
    try:
        rowferry.validate({{"request": {{"url": sys.argv[1], "json": nested(depth)}}}}, rows=[])
    except rowferry.JobError as error:
        print(error)
"""
    lines = capped(work, api.url, program=LIBRARY + program).out.splitlines()
    assert lines == ["job: request.json.v: it is nested more than 50 levels deep. Flatten it."] * len(TOO_DEEP)


CONNECTOR = """
import sys
print('{"type":"CATALOG","catalog":{"streams":[{"name":"s"}]}}' if sys.argv[1] == "discover" else open("says").read())
"""


def connect(work, row):
    work.write("says", '{"type":"RECORD","record":{"stream":"s","data":' + row + "}}")
    work.write("c.py", CONNECTOR)
    work.job({"input": {"airbyte": {"command": [sys.executable, "-S", "c.py"]}}, "output": {"file": "out.jsonl"}})


def test_a_connectors_record_of_200_levels_arrives(work):
    connect(work, nested(200))
    run(work, 0)
    assert (work.path / "out.jsonl").read_text().strip() == nested(200)


@pytest.mark.parametrize("depth", [201, 970, 100_000])
def test_a_deeper_record_halts_the_run(work, depth):
    connect(work, nested(depth))
    run(work, 3, "RECORD", NESTING)


def test_a_record_of_too_many_values_halts_the_run(work):
    connect(work, '{"v":[' + "{}," * 15_000_000 + "{}]}")
    run(work, 3, "over 5,000,000 values", "Leave that stream out")


# The job file

JOB = "input: {file: a.csv}\nrequest:\n  url: http://127.0.0.1:9\n  json: "


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("\n" + "".join(f"{' ' * n}- \n" for n in range(3, 203)), ["line ", "50 levels", "Flatten"]),
        ("[" * 1000 + "]" * 1000, ["50 levels", "Flatten"]),
        ("&a [*a]", ["line 4", "50 levels", "Flatten"]),
        ("[&a " + "x" * 100_000 + ", *a" * 10_000 + "]", ["line 4", "aliases", "input file"]),
        ("[&a {? " + "x" * 100_000 + " : 1}" + ", *a" * 10_000 + "]", ["line 4", "aliases", "input file"]),
        ("[&a [" + "1," * 1000 + "]" + ", *a" * 10_000 + "]", ["200,000 values", "input file"]),
        ("9" * 5000, ["line 4", "Put it in quotes"]),
        ('"{{ ' + "9" * 5000 + ' }}"', ["line 4", "too many digits"]),
        ('"{{ ' + "(" * 1000 + "1" + ")" * 1000 + ' }}"', ["line 4", "Simplify"]),
        ('"{{ items }}"\nbatch: {max_bytes: ' + "9" * 400 + "MB}", ["line 5", "5MB"]),
    ],
    ids=["200 deep", "1000 deep", "circle", "text", "keys", "values", "number", "literal", "brackets", "size"],
)
def test_a_job_file_past_a_limit_is_refused(work, body, words):
    work.write("job.yaml", JOB + body)
    run(work, 2, "job.yaml", *words)


def test_a_job_file_of_a_gigabyte_is_not_read(work):
    with (work.path / "job.yaml").open("wb") as file:
        file.truncate(1 << 30)
    run(work, 2, "job.yaml", "1 MB at most", "Name the job")


def test_a_deep_sample_is_refused_by_init(work):
    work.write("a.csv", "v\n1")
    done = capped(work, "init", "a.csv", "--from-curl", f"curl http://127.0.0.1:9 --json '{nested(900)}'")
    assert done.code == 2 and "--from-curl: the body is nested more than" in done.err


# Templates

N = "9999999999"
TEXT = "'x'.zfill(100000)"
GREEDY = [
    *("9 ** 300", f"9 ** {N}", "row.huge | number * 2", "row.huge / 2", "row.long * row.long", "row.huge | round"),
    *(f"'x' | center({N})", f"'x' | center(width={N})", f"'a\\nb' | indent({N})", f"['x'] | map('center', {N})"),
    *(f"[1] | batch({N}, 0)", f"[1] | slice({N})", f"{TEXT} | wordwrap(1, wrapstring={TEXT})"),
    *(f"'%{N}s' % 1", f"'%*s' % ({N}, 1)", "'%.999999999f' | format(1)", "'%d' % row.huge", f"'%(a){N}s' % {{'a': 1}}"),
    *(f"'{{:{N}}}'.format(1)", f"'{{:{{}}}}'.format(1, {N})", "'{:f}'.format(row.huge)"),
    *(f"'x'.{name}({N})" for name in ("center", "ljust", "rjust", "zfill", "encode().zfill")),
    *("'\\t\\t'.expandtabs(999999999)", f"(1).to_bytes({N}, 'big')", "row.huge.as_integer_ratio()"),
    *(f"{TEXT}.replace('0', {TEXT})", f"{TEXT} | replace('', {TEXT})", f"{TEXT}.translate({{48: {TEXT}}})"),
    *(f"{TEXT}.join({TEXT})", f"{TEXT} | join({TEXT})"),
]
DOUBLING = ["{% set a = 'xx' %}" + f"{{% set a = a {sign} a %}}" * 40 + "{{ a }}" for sign in "~+"]
LOOP = f"{{% for a in {TEXT} %}}{{{{ {TEXT} }}}}{{% endfor %}}"
MODEST = "{{ ('x' | center(3), '%03d' % 7, '{:>2}'.format(9999999999), 'a'.zfill(2), 2 ** 64, [1] | batch(2, 0)) }}"


def test_a_template_that_asks_for_a_huge_value_fails_its_row(work):
    templates = [*(f"{{{{ {expression} }}}}" for expression in GREEDY), *DOUBLING, LOOP, MODEST]
    only_row = "{%% for _ in [1] if row.n == %d %%}%s{%% endfor %%}"
    columns = {f"c{n}": only_row % (n, template) for n, template in enumerate(templates)}
    rows = (f'{{"n":{n},"huge":1e999999,"long":{"9" * 4000}}}' for n in range(len(templates)))
    work.write("a.jsonl", "\n".join(rows))
    work.job({"input": {"file": "a.jsonl"}, "output": {"file": "out.jsonl", "columns": columns}})
    run(work, 1, args=["--skip-invalid"])
    found = errors(work)
    assert [template for n, template in enumerate(templates, 1) if "too large" not in found.get(n, "")] == [MODEST]
    assert all(f"line {n}: output.columns.c{n - 1}: " in error for n, error in found.items())
    assert "".join(work.jsonl("out.jsonl")[0].values()) == f'[" x ","007","9999999999","0a",{2**64},[[1,0]]]'


def test_nesting_in_a_cell_that_is_read_as_json(work):
    work.write("a.jsonl", "\n".join(json.dumps({"text": nested(depth)}) for depth in (200, *TOO_DEEP)))
    output = {"file": "out.jsonl", "columns": {"v": "{{ row.text | from_json }}"}}
    work.job({"input": {"file": "a.jsonl"}, "output": output})
    run(work, 1, args=["--skip-invalid"])
    assert work.jsonl("out.jsonl") == [{"v": json.loads(nested(200))}]
    assert [NESTING in error for error in errors(work).values()] == [True] * len(TOO_DEEP)
