"""Inputs that are empty, lack a header, are packed or have flaws: each is read rightly, or refused with the fix."""

import bz2
import io
import lzma
import zipfile
from datetime import datetime

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from rowferry.core.errors import InputError
from rowferry.files.read import read_files

ONLY_ID = {"file": "out.jsonl", "columns": {"id": {"from": "id"}}}


def run(work, name, content, output=None, **settings):
    work.write(name, content)
    work.job({"input": {"file": name, **settings}, "output": output or {"file": "out.jsonl"}})
    return work.run("run", "job.yaml")


def read(work, name, content, **options):
    pages = list(read_files([work.write(name, content)], **{"wanted": (), **options}))
    assert not any(page.faults for page in pages)
    return [row for page in pages for row in page.rows]


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def workbook(*rows):
    packed = io.BytesIO()
    with xlsxwriter.Workbook(packed) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", ""), ("a.csv", "\ufeff\r\n"), ("a.jsonl", ""), ("a.json", ""), ("a.xlsx", workbook())],
)
def test_an_empty_file_leaves_the_old_output(work, name, content):
    work.write("out.jsonl", '{"id":1}\n')
    done = run(work, name, content, ONLY_ID)
    assert done.code == 2
    assert f"{name} is empty" in done.err
    assert work.jsonl("out.jsonl") == [{"id": 1}]


def test_empty_standard_input_is_refused(work):
    work.job({"input": {"file": "-", "format": "csv"}, "output": ONLY_ID})
    assert work.run("run", "job.yaml", stdin="").code == 2


@pytest.mark.parametrize(("name", "content"), [("a.csv", "id\n"), ("a.json", "[]")])
def test_a_table_of_no_rows_is_read(work, name, content):
    assert read(work, name, content, wanted=["id"]) == []


@pytest.mark.parametrize("export", ["none.csv", "none.jsonl", "none.json", "none.xlsx"])
def test_an_export_of_no_rows_is_accepted(work, api, export):
    work.write("a.csv", "id\n1\n")
    work.job({"input": {"file": "a.csv"}, "request": {"url": api.url, "json": {"id": {"from": "id"}}}})
    work.run("run", "job.yaml")
    assert work.run("export", "job.yaml", "--only", "failed", "-o", export).code == 0
    assert work.run("run", "job.yaml", "--input", export).code == 0
    assert len(api.requests) == 1


@pytest.mark.parametrize("export", ["none.csv", "none.jsonl"])
def test_an_export_of_no_rows_leaves_the_output(work, export):
    run(work, "a.csv", "id\n1\n", ONLY_ID)
    work.run("export", "job.yaml", "--only", "failed", "-o", export)
    assert work.run("run", "job.yaml", "--input", export).code == 0
    assert work.jsonl("out.jsonl") == [{"id": "1"}]
    assert run(work, "a.csv", "id\n", ONLY_ID).code == 0
    assert work.jsonl("out.jsonl") == []


def test_an_output_with_a_scheme_is_refused(work):
    done = run(work, "a.csv", "id\n1\n", {"file": "bucket://a/b.csv"})
    assert done.code == 2
    assert "cannot write a file to bucket://" in done.err
    assert not (work.path / "bucket:").exists()
    assert run(work, "a.csv", "id\n1\n", {"file": "10:30/b.csv"}).code == 0


@pytest.mark.parametrize(
    "content",
    [
        "101,Ada\n102,Bob\n",
        "101,Ada\n",
        "1,1,Ada\n2,1,Bob\n",
        "2019;Ada\n2020;Bob\n",
        "Ada,a@x.org\nBob,b@x.org\n",
        "Ada,2024-01-01,N/A\nBob,2024-01-02,5\n",
        workbook([101, "Ada"], [102, "Bob"]),
    ],
)
def test_a_first_row_of_data_is_refused(work, content):
    with pytest.raises(InputError, match=r"looks like data.*`input\.columns`"):
        read(work, "a.csv", content)


@pytest.mark.parametrize(
    "header", ["land,2019,2021", "land,1,2", "land,2024-01-01,2024-02-01", "land,low,high", "land,count,50"]
)
def test_a_header_may_hold_numbers(work, header):
    rows = read(work, "a.csv", f"{header}\nPeru,5,6.5\nChad,7,8\n")
    assert [row["land"] for row in rows] == ["Peru", "Chad"]


@pytest.mark.parametrize(
    "content",
    [
        "101,Ada\n102,Bob\n",
        "101;Ada\n102;Bob\n",
        "ID,Name\n101,Ada\n102,Bob\n",
        workbook(["101", "Ada"], ["102", "Bob"]),
    ],
)
def test_columns_name_the_cells(work, content):
    assert run(work, "a.csv", content, {"file": "out.csv"}, columns=["id", "Name"], key="row.id").code == 0
    assert work.csv("out.csv") == [{"id": "101", "Name": "Ada"}, {"id": "102", "Name": "Bob"}]


def test_records_finds_the_rows_in_a_document(work):
    document = '{"count": 2, "data": [{"id": 1.10}, {"id": 2}]}'
    assert "`input.records: body.data`" in run(work, "a.json", document).err
    wrong = run(work, "a.json", document, records="body.date")
    assert wrong.code == 2
    assert "data" in wrong.err
    assert run(work, "a.json", document, records="body.data").code == 0
    assert (work.path / "out.jsonl").read_text() == '{"id":1.10}\n{"id":2}\n'


@pytest.mark.parametrize("content", ["id,x,x\n7,a,b\n", "id,name,ok\n7,Ada\n", "id,name,\n7,Ada,ring her\n"])
def test_a_flaw_matters_only_to_a_job_that_uses_the_column(work, content):
    assert run(work, "a.csv", content, ONLY_ID | {"keep_input": True}).code == 2
    assert run(work, "a.csv", content, ONLY_ID | {"columns": {"id": "{{ row.id }}", "all": "{{ row }}"}}).code == 2
    assert run(work, "a.csv", content, ONLY_ID).code == 0
    assert work.jsonl("out.jsonl") == [{"id": "7"}]


@pytest.mark.parametrize("content", ["id,id\n1,2\n", "name,id\nAda\n", "id,name\n1,Lovelace, Ada\n"])
def test_a_flaw_that_may_touch_a_used_column_is_refused(work, content):
    assert run(work, "a.csv", content, ONLY_ID).code == 2


def test_short_rows_are_not_blamed_on_the_quotes_of_the_header(work):
    done = run(work, "a.csv", '"id","path","ok"\n' + '"1","x;y;z"\n' * 5)
    assert "line 2: the row has 2 cells, but the header has 3" in done.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zip", zipped({"in/a.csv": "id\n1\n", "__MACOSX/in/._a.csv": "x"})),
        ("a.zip", zipped({"a.xlsx": workbook(["id"], ["1"])})),
        ("a.csv.bz2", bz2.compress(b"id\n1\n")),
        ("a.jsonl.XZ", lzma.compress(b'{"id": "1"}\n')),
        ("a.txt", "id\n1\n"),
    ],
)
def test_packed_files_are_read(work, name, content):
    assert read(work, name, content) == [{"id": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("a.zip", zipped({"a.csv": "", "b.csv": ""}), "holds 2 files"),
        ("a.zip", zipped({"a.csv": "id\n1\n"})[:-30], "zip data is damaged"),
        ("a.csv.bz2", bz2.compress(b"id\n1\n")[:-5], "bzip2 data is damaged"),
        ("a.csv.xz", lzma.compress(b"id\n1\n")[:-5], "xz data is damaged"),
    ],
)
def test_packed_files_that_cannot_be_read(work, name, content, why):
    with pytest.raises(InputError, match=why):
        read(work, name, content)


def test_int96_times_keep_their_years_and_their_nanoseconds(work):
    far = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    fine = pyarrow.array([1_000_000_001, None], pyarrow.timestamp("ns"))
    nested = pyarrow.array([[1_000_000_001], []], pyarrow.list_(pyarrow.timestamp("ns")))
    packed = io.BytesIO()
    table = pyarrow.table({"far": far, "fine": fine, "nested": nested, "both": [{"at": far[0]}, None]})
    pyarrow.parquet.write_table(table, packed, use_deprecated_int96_timestamps=True, row_group_size=1)
    last, exact = "9999-12-31T00:00:00", "1970-01-01T00:00:01.000000001"
    assert read(work, "a.parquet", packed.getvalue()) == [
        {"far": last, "fine": exact, "nested": [exact], "both": {"at": last}},
        {"far": "0001-01-01T00:00:00", "fine": None, "nested": [], "both": None},
    ]


def test_a_redirected_dry_run_is_utf_8_in_any_locale(work):
    work.write("in.csv", "name\nLoë\n")
    work.job({"input": {"file": "in.csv"}, "request": {"url": "http://127.0.0.1:9/", "json": "{{ row }}"}})
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert '{"name":"Loë"}' in work.run("run", "job.yaml", "--dry-run", env=locale).out
