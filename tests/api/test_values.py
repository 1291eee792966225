"""Values arrive as they were written, from each kind of file to the wire and to each kind of output."""

import datetime
import gzip
import json
import sqlite3
import zipfile
from contextlib import closing

import pytest
import xlsxwriter

import rowferry

CLEAN = [{"name": "Zoë", "email": "z@x.org"}, {"name": "李", "email": "l@x.org"}]
NAMED = {"name": {"from": "name"}, "email": {"from": "email"}}
LONG = "12345678901234567.89"


@pytest.fixture
def send(work, api):
    def send(content, name="in.csv", body="{{ row }}", **settings):
        work.write(name, content)
        job = work.job({"input": {"file": name, **settings}, "request": {"url": api.url, "json": body}})
        assert rowferry.run(job).ok
        return [request.json for request in api.requests]

    return send


def test_cells_are_text(send):
    cells = ["00420", "NA", "null", "9007199254740993", "1e3", "TRUE", " padded ", ""]
    assert send("n,v\n" + "".join(f"1,{cell}\n" for cell in cells), body={"from": "v"}) == cells


def test_quotes_lines_and_large_cells(send):
    large = "x" * 3_000_000
    got = send(f'a,b\n"say ""hi""","two\r\nlines"\nback\\slash,{large}\n')
    assert got == [{"a": 'say "hi"', "b": "two\r\nlines"}, {"a": "back\\slash", "b": large}]


@pytest.mark.parametrize("source", ["file", "page"])
@pytest.mark.parametrize("target", ["wire", "out.csv", "out.jsonl", "out.json", "out.tsv"])
def test_a_long_decimal_keeps_its_digits(work, api, source, target):
    record = f'{{"n": {LONG}, "deep": [{LONG}]}}'
    work.write("in.jsonl", record)
    api.handler = lambda request: (200, f"[{record}]".encode())
    job = {"input": {"file": "in.jsonl"} if source == "file" else {"http": {"url": api.url}}}
    request = {"url": api.url + "/{{ row.n }}", "json": "{{ row }}"}
    assert rowferry.run(work.job(job | ({"request": request} if target == "wire" else {"output": {"file": target}}))).ok
    if target == "wire":
        assert (api.requests[-1].path, api.requests[-1].body.decode()) == (f"/{LONG}", record.replace(" ", ""))
    else:
        assert (work.path / target).read_text().count(LONG) == 2


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "America/Los_Angeles"])
def test_an_xlsx_date_is_a_date_in_any_zone(work, api, zone):
    with xlsxwriter.Workbook(work.path / "in.xlsx", {"default_date_format": "dd/mm/yyyy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["day", "number"])
        sheet.write_row(1, 0, [datetime.date(2024, 3, 10), 45361])
    body = ["{{ row.day }}", "{{ row.number }}", "{{ row.day | epoch }}"]
    work.job({"input": {"file": "in.xlsx"}, "request": {"url": api.url, "json": body}})
    assert work.run("run", "job.yaml", env={"TZ": zone}).code == 0
    assert api.requests[0].body == b'["2024-03-10",45361,1710028800]'


TEXT = "name,email\nZoë,z@x.org\n李,l@x.org\n"
SAVED = {
    "bom": "\ufeff" + TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": TEXT.replace("\n", "\n\n"),
    "only commas": TEXT.replace("org\n", "org\n,\n"),
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "sep line": "sep=|\n" + TEXT.replace(",", "|"),
    "title": "Customers, March\n\n" + TEXT,
    "spelling": TEXT.replace("email", "Email "),
    "utf-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved(work, send, way):
    assert send(SAVED[way], "IN.CSV", NAMED) == CLEAN
    assert list(work.outcomes()) == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "name,email,Email\na,b,c\n", "line 1: columns 2"),
        ("in.csv", 'name,email\na,b\n"c,d\ne,f\n', "line 3: a quote is never closed"),
        ("in.csv", "name,email\na,b\nc,d,e\n", "line 3: the row has 3 cells"),
        ("in.csv", "name,mail\na,b\n", "no column 'email'. Did you mean 'mail'?"),
        ("in.csv", "name,email\na,b\nZoë,c\n".encode("cp1252"), "line 3: byte 0xEB"),
        ("in.jsonl", '{"name":"a","email":"b"}\n{"name":"\\ud800","email":"b"}\n', "line 2"),
        ("in.jsonl", '{"name":"a","email":"b"}\n\n{"name":"a","email":"b","name":"c"}\n', "line 3"),
    ],
)
def test_a_bad_file_is_exit_2_and_nothing_is_sent(work, api, name, content, message):
    work.write(name, content)
    done = work.run("run", work.job({"input": {"file": name}, "request": {"url": api.url, "json": NAMED}}))
    assert (done.code, api.requests) == (2, [])
    assert f"{name}, line" in done.err and message in done.err


def test_a_fault_in_a_sheet_names_its_row(work, api):
    with xlsxwriter.Workbook(work.path / "in.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["n", 0, "x"])
    job = {"input": {"file": "in.xlsx"}, "request": {"url": api.url, "json": "{{ row.n | int }}"}}
    with pytest.raises(rowferry.InputError, match="in.xlsx, row 3: "):
        rowferry.validate(work.job(job))


def test_validate_lists_the_first_twenty_faults(work, api):
    work.write("in.csv", "n\n1\n" + "x\n" * 30)
    with pytest.raises(rowferry.InputError, match="30 rows are invalid") as raised:
        rowferry.validate(
            work.job({"input": {"file": "in.csv"}, "request": {"url": api.url, "json": "{{ row.n | int }}"}})
        )
    assert [f"line {n}:" in str(raised.value) for n in (2, 3, 22, 23)] == [False, True, True, False]


@pytest.mark.parametrize("target", ["csv", "parquet", "table"])
def test_fields_that_come_late_line_up(work, target):
    work.write("in.jsonl", '{"a":"1","b":"2"}\n' * 1500 + '{"c":"4","b":"3"}\n')
    output = {"database": "sqlite:///out.db", "table": "t"} if target == "table" else {"file": f"out.{target}"}
    assert rowferry.run(work.job({"input": {"file": "in.jsonl"}, "output": output})).ok
    if target == "table":
        with closing(sqlite3.connect(work.path / "out.db")) as db:
            db.row_factory = sqlite3.Row
            rows = [dict(row) for row in db.execute("SELECT * FROM t")]
    elif target == "parquet":
        rows = pytest.importorskip("pyarrow.parquet").read_table(work.path / "out.parquet").to_pylist()
    else:
        rows = work.csv("out.csv")
    gap = "" if target == "csv" else None
    assert list(rows[0].items()) == [("a", "1"), ("b", "2"), ("c", gap)]
    assert (len(rows), rows[-1]) == (1501, {"a": gap, "b": "3", "c": "4"})


@pytest.mark.parametrize("name", ["failed.csv", "failed.xlsx", "failed.jsonl"])
def test_a_formula_is_exported_as_text_and_comes_back_unchanged(work, api, name):
    work.write("in.csv", "a,b,c\n=1+1,00420,'quoted\n")
    job = work.job({"input": {"file": "in.csv"}, "request": {"url": api.url, "json": "{{ row }}"}})
    api.handler = lambda request: (400, "=bad") if request.number == 1 else 200
    rowferry.export(work.path / name, rowferry.run(job).run_directory)
    if name.endswith("csv"):
        assert not [cell for cell in work.csv(name)[0].values() if cell.startswith("=")]
    elif name.endswith("xlsx"):
        sheet = zipfile.ZipFile(work.path / name).read("xl/worksheets/sheet1.xml")
        assert b"<c " in sheet and b"<f>" not in sheet
    assert rowferry.run(job, input_file=work.path / name).ok
    assert [request.json for request in api.requests] == [{"a": "=1+1", "b": "00420", "c": "'quoted"}] * 2


def test_csv_spectrum_on_the_wire(work, api, shared):
    folder = shared / "data" / "csv-spectrum"
    job = work.job(
        {"input": {"file": str(folder / "csvs" / "*.csv")}, "request": {"url": api.url, "json": "{{ row }}"}}
    )
    assert rowferry.run(job).ok
    expected = [row for path in sorted(folder.glob("json/*.json")) for row in json.loads(path.read_bytes())]
    assert len(expected) > 10
    assert [request.json for request in api.requests] == expected


def test_standard_input_to_standard_output(work):
    work.job({"input": {"file": "-", "format": "csv"}, "output": {"file": "-"}})
    assert [json.loads(line) for line in work.run("run", "job.yaml", stdin=TEXT).out.splitlines()] == CLEAN
