"""Files as people save them are read exactly, or refused with the place, the cause and the fix."""

import csv
import datetime
import gzip
import json
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from rowferry.core.errors import InputError, JobError
from rowferry.core.json_limits import MAX_DEPTH
from rowferry.core.values import to_json
from rowferry.files.input_file import MAX_ROW_CHARS
from rowferry.files.read import find_files, read_files

SPECTRUM = Path(__file__).parents[3] / "shared" / "data" / "csv-spectrum"
CLEAN = "id,email,city\n1,a@x.org,Köln\n2,b@x.org,Oslo\n"
PEOPLE = [{"id": "1", "email": "a@x.org", "city": "Köln"}, {"id": "2", "email": "b@x.org", "city": "Oslo"}]


@pytest.fixture
def save(tmp_path):
    def write(content, name="in.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def pages(path, *wanted, **options):
    return list(read_files([path], wanted=wanted, **options))


def rows(path, *wanted, **options):
    read = pages(path, *wanted, **options)
    assert not any(page.faults for page in read)
    return [row for page in read for row in page.rows]


def faults(path, *wanted):
    return {page.lines[index]: why for page in pages(path, *wanted) for index, why in page.faults.items()}


def workbook(path, top=0, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, grid in sheets.items():
            sheet = book.add_worksheet(name)
            for index, cells in enumerate(grid):
                sheet.write_row(top + index, top, cells)
    return path


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "only commas": CLEAN.replace("\n", "\n,,\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=^\r\n" + CLEAN.replace(",", "^"),
    "spaces": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "title": "People\n" + CLEAN,
    "title set apart": "People, 2024\n\n" + CLEAN.replace(",", ";"),
    "padded title": "Email,,\n,,\n" + CLEAN,
    "details": "Exported,today\nBy,me\n\n" + CLEAN,
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "separator after data only": CLEAN.replace("\n", ",\n").replace("city,", "city"),
}


@pytest.mark.parametrize("wanted", [(), ("email",), ("id", "email", "city")])
@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_rows(save, way, wanted):
    (page,) = pages(save(SAVED[way], "in.CSV"), *wanted)
    assert (page.rows, page.faults, list(page.numbers), page.columns) == (PEOPLE, {}, [1, 2], ["id", "email", "city"])


@pytest.mark.skipif(not SPECTRUM.is_dir(), reason="csv-spectrum is not beside the checkout")
def test_csv_spectrum():
    found = {path.stem: rows(path) for path in SPECTRUM.glob("csvs/*.csv")}
    assert found and found == {path.stem: json.loads(path.read_bytes()) for path in SPECTRUM.glob("json/*.json")}


@settings(deadline=None)
@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, values, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "v"), *enumerate(values)])
    assert [row["v"] for row in rows(path, "id", "v")] == values


def test_cells_stay_text(save):
    cells = ["00420", "NA", "null", "9007199254740993", " x ", "'a", "x" * 5_000_000]
    assert [row["v"] for row in rows(save("v\n" + "\n".join(cells)))] == cells


def test_lines_and_numbers_run_on_across_pages_and_files(save):
    many = save("id,v\n\n" + "".join(f'{n},"a\r\nb"\r\n' for n in range(20_000)), "a.csv")
    read = list(read_files([many, save('\n{"id":1}\n', "b.jsonl"), save("id\n1\n", "c.tsv")], wanted=["id"]))
    assert [number for page in read for number in page.numbers] == [*range(1, 20_001), 20_002, 20_003]
    assert [line for page in read for line in page.lines] == [*range(3, 40_003, 2), 2, 2]
    assert [page.origin for page in read[-3:]] == ["a.csv", "b.jsonl", "c.tsv"]


@pytest.mark.parametrize(("name", "start", "row"), [("a.csv", "v\n", "%s\n"), ("a.jsonl", "", '{"v":"%s"}\n')])
def test_large_rows_make_short_pages(save, name, start, row):
    sizes = [len(page.rows) for page in pages(save(start + row % ("x" * 300_000) * 40, name))]
    assert sum(sizes) == 40 and max(sizes) <= 10


def test_names_take_the_jobs_spelling(save):
    found = rows(save("Email ,First  Name,Age\na,b,3\n"), "email", optional=["first name", "phone"])
    assert found == [{"email": "a", "first name": "b", "Age": "3"}]


def test_a_skipped_title_is_mentioned(save):
    assert "line 2 is the header" in pages(save(SAVED["title"]))[0].message


@pytest.mark.parametrize("content", ["a,b\n1,2\n\n3,4,5\n6,7,8\n", "a\nx\n\ny, z\nw\n"])
def test_a_row_that_is_too_wide_is_not_taken_for_the_header(save, content):
    assert "but the header has" in faults(save(content))[4]


def test_an_index_column_is_kept(save):
    assert rows(save(",a\n0,x\n1,y\n")) == [{"column_1": "0", "a": "x"}, {"column_1": "1", "a": "y"}]


@pytest.mark.parametrize(
    ("content", "name"), [("", "a.csv"), ("id\n", "a.csv"), (";;\n", "a.csv"), ("\n", "a.jsonl"), (" [ ] ", "a.json")]
)
def test_files_with_no_rows(save, content, name):
    assert pages(save(content, name)) == []


@pytest.mark.parametrize(
    ("content", "name", "wanted", "message"),
    [
        ('a,b\n1,2\n3,"x\n4,5\n', "a.csv", (), "a.csv, line 3: a quote is never closed"),
        ('a,b\n3,"x\n4,"y"\n', "a.csv", (), "line 2: a quote is never closed, or .* line 3"),
        ("id,mail\n1,a\n", "a.csv", ("email",), "no column 'email'. Did you mean 'mail'"),
        ("id;mail\n1;a\n", "a.csv", ("email",), "Did you mean 'mail'"),
        ("mail,by\na,post\nb,email\nc,post\n", "a.csv", ("email",), "Did you mean 'mail'"),
        ("Email ,email\n1,2\n", "a.csv", ("email",), "columns 1 .* and 2 .* would both be 'email'"),
        ("a,b;c\n1,2;3\n", "a.csv", (), "could be ',' or ';'.*input.delimiter"),
        (CLEAN.encode("cp1252"), "a.csv", (), "line 2: byte 0xF6 .*input.encoding"),
        (CLEAN.encode("utf-16-le").replace(b"\xf6", b"o"), "a.csv", (), "input.encoding"),
        (gzip.compress(CLEAN.encode())[:-9], "a.csv.gz", (), "gzip data is damaged"),
        pytest.param("a,b\n" + "," * 3_000_000, "a.csv", (), "line 2: .*limit of 20,000 cells", id="wide"),
        (CLEAN, "a.dat", (), "input.format"),
        (b"PK\x03\x04 and no more", "a.xlsx", (), "damaged"),
        (b"PAR1 and no more", "a.parquet", (), "cannot be read as Parquet"),
        ('[{"a":1},\n{"a":2}', "a.json", (), "line 2: .*ends before its array"),
        ('[{"a":1},\n{"a":}]', "a.json", (), "line 2: this is not valid JSON"),
        ('[{"a":1}] []', "a.json", (), "more after the end"),
        ('{"data": [{"a":1}]}', "a.json", ("a",), "rows are in 'data'"),
    ],
)
def test_a_spoiled_file_is_refused(save, content, name, wanted, message):
    with pytest.raises(InputError, match=message):
        pages(save(content, name), *wanted)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.csv", "a\n", "xy"), ("a.csv", 'a\n"', "x" * 99 + "\n"), ("a.jsonl", "\n", "xy"), ("a.json", '[\n"', "xy")],
)
def test_an_endless_row_is_refused(save, name, start, filler):
    with pytest.raises(InputError, match="line 2: the row is longer than the limit"):
        pages(save(start + filler * (MAX_ROW_CHARS // len(filler) * 11 // 10), name))


def test_settings_settle_what_the_file_does_not_say(save):
    for encoding in ("cp1252", "latin-1", "cp850"):
        assert rows(save(CLEAN.encode(encoding), "a.dat"), format="csv", encoding=encoding) == PEOPLE
    assert rows(save("a,b;c\n1,2;3\n"), delimiter=";") == [{"a,b": "1,2", "c": "3"}]
    for setting in ("format", "encoding", "delimiter"):
        with pytest.raises(JobError, match=f"input.{setting}"):
            rows(save(CLEAN), **{setting: "zlib"})


def test_bad_csv_rows_are_faults_and_the_rest_is_read(save):
    path = save("a,b,\n1,2,\n1,2,3,4\n1\n1,2,3\n5,6\n")
    found = faults(path)
    assert list(found) == [3, 4, 5]
    assert "4 cells" in found[3] and "1 cell," in found[4] and "no name" in found[5]
    assert pages(path)[0].rows[2:] == [{"a": "1", "b": ""}, {"a": "1", "b": "2"}, {"a": "5", "b": "6"}]


def test_rows_of_units_and_totals_are_not_data(save):
    found = faults(save("name,city,sales\n,,$\nA,Oslo,1\nB,Rome,2\nTotal,,3\n"))
    assert list(found) == [2, 5] and "units" in found[2] and "totals" in found[5]
    assert len(rows(save("name,city,sales\nA,Oslo,1\nTotal,Paris,3\n"))) == 2


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ('{"a":1,"a":2}', "'a' appears twice"),
        ('{"t":"1:2","b":[{"a":1,"\\u0061":2}]}', "'a' appears twice"),
        ('{"a":1,"a":"\\u003a"}', "'a' appears twice"),
        ('{"a":"\\ud800"}', "lone surrogate"),
        ('{"a":NaN}', "NaN"),
        ('{"a":1} {"a":2}', "not valid JSON"),
        ('{"a":1e99999999999999999999}', "out of range"),
        ("[1]", "must be a JSON object"),
        pytest.param('{"a":' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="very deep"),
    ],
)
def test_a_bad_json_line_is_a_fault(save, line, why):
    found = faults(save(f'{{"a":"x:y"}}\r\n\r\n{line}\r\n{{"a":{{"a":1}}}}', "a.ndjson"))
    assert list(found) == [3] and why in found[3]


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "%s\n"), ("a.json", "[\n%s\n]"), ("a.json", "%s")])
def test_json_keeps_digits_and_keys(save, name, layout):
    text = '{"Email ":12345678901234567.89,"b":[1.10,1e3,123456789012345678901234567890],"c":"\u2028"}'
    assert to_json(rows(save(layout % text, name), "email")).decode() == f"[{text}]"


def test_a_json_array_is_read_across_pieces(save):
    items = [{"id": n, "text": '"],é' * (n % 50), "ok": n % 2 == 0} for n in range(5000)]
    path = save(json.dumps(items, indent=1), "a.json")
    assert rows(path) == items
    assert [number for page in pages(path) for number in page.numbers] == list(range(1, 5001))


def test_xlsx_values(tmp_path):
    cells = [datetime.date(2024, 3, 10), 45361, 19.99, "00420", True, datetime.datetime(2024, 3, 10, 2, 30), None]
    (page,) = pages(workbook(tmp_path / "a.xlsx", top=2, Data=[["Report"], list("abcdefg"), cells]))
    expected = '[{"a":"2024-03-10","b":45361,"c":19.99,"d":"00420","e":true,"f":"2024-03-10T02:30:00","g":""}]'
    assert (to_json(page.rows).decode(), list(page.lines)) == (expected, [5])


def test_the_sheet_is_chosen_by_its_columns_or_by_name(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Notes=[["note"], ["hi"]], Empty=[], People=[["ID"], [1]])
    assert rows(path, "id") == rows(path, "id", sheet="people") == rows(path, "id", sheet=3) == [{"id": 1}]
    assert rows(path, sheet="Empty") == []
    with pytest.raises(InputError, match="input.sheet` to one of: Notes, People"):
        rows(path)
    with pytest.raises(InputError, match="Did you mean 'People'"):
        rows(path, sheet="Peple")


def test_a_failed_formula_spoils_the_row_that_uses_it(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write(1, 0, 1)
        sheet.write_formula(1, 1, "=1/0", None, "#DIV/0!")
    assert "#DIV/0!" in faults(path, "b")[2]
    assert faults(path, "a") == {}


def test_a_far_off_cell_is_refused_before_the_sheet_is_loaded(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "id")
        sheet.write("XFD1048576", "x")
    with pytest.raises(InputError, match="column XFD and row 1048576"):
        rows(path)


def test_the_limit_on_cells_covers_all_sheets(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        for sheet in (book.add_worksheet(), book.add_worksheet()):
            sheet.write("A1", "id")
            sheet.write("AD1000000", "x")
    with pytest.raises(InputError, match="past 40,000,000 cells"):
        rows(path)


def test_a_far_off_cell_is_found_whatever_the_order_of_its_attributes(tmp_path):
    with xlsxwriter.Workbook(plain := tmp_path / "a.xlsx") as book:
        book.add_worksheet().write("XFD1048576", "x")
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path := tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'r="XFD1048576" t="s"', b't="s" r="XFD1048576"'))
    with pytest.raises(InputError, match="column XFD and row 1048576"):
        rows(path)


def test_a_long_text_counts_for_each_cell_that_holds_it(tmp_path):
    long, short = [["x" * 32_000]], [["y"]]
    assert len(rows(workbook(tmp_path / "a.xlsx", Data=[["v"], *long, *short * 40_000]))) == 40_001
    with pytest.raises(InputError, match="unpacks to more than"):
        rows(workbook(tmp_path / "b.xlsx", Data=[["v"], *long * 40_000]))


def parquet(path, names, *columns):
    pyarrow.parquet.write_table(pyarrow.table(list(columns), names=names), path)
    return path


SINGLE = pyarrow.float32()


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ([0.1, None], pyarrow.list_(SINGLE)),
        ([0.1], pyarrow.list_(SINGLE, 1)),
        ({"xs": [0.1], "float": "007"}, pyarrow.struct({"xs": pyarrow.large_list(SINGLE), "float": pyarrow.string()})),
        ({"k": 0.1}, pyarrow.map_(pyarrow.string(), SINGLE)),
    ],
)
def test_a_nested_float32_gains_no_digits(tmp_path, value, kind):
    path = parquet(tmp_path / "a.parquet", ["v"], pyarrow.array([value, None], kind))
    assert to_json(rows(path)) == to_json([{"v": value}, {"v": None}])


@pytest.mark.parametrize(
    ("zone", "time"), [("UTC", "00:00:01.000000001+00:00"), ("+01:00", "01:00:01.000000001+01:00")]
)
def test_nanoseconds_have_their_zone_spelled_as_other_times_do(tmp_path, zone, time):
    path = parquet(tmp_path / "a.parquet", ["at"], pyarrow.array([1_000_000_001], pyarrow.timestamp("ns", zone)))
    assert rows(path) == [{"at": f"1970-01-01T{time}"}]


def test_parquet_columns_with_no_name_do_not_overwrite_each_other(tmp_path):
    with pytest.raises(InputError, match="several columns with no name"):
        rows(parquet(tmp_path / "a.parquet", ["", " "], [1], [2]))


def test_a_long_text_that_parquet_stores_once_makes_short_pages(tmp_path):
    sizes = [len(page.rows) for page in pages(parquet(tmp_path / "a.parquet", ["v"], ["x" * 200_000] * 100))]
    assert sum(sizes) == 100 and max(sizes) <= 10


def test_parquet_values(tmp_path, save):
    columns = {
        "ID": [2**62],
        "single": pyarrow.array([0.1], pyarrow.float32()),
        "money": [Decimal("1.50")],
        "at": pyarrow.array([1_000_000_001], pyarrow.timestamp("ns")),
        "nested": [{"on": datetime.date(2024, 3, 10), "xs": [0.5, None]}],
        "map": pyarrow.array([[("k", b"hi")]], pyarrow.map_(pyarrow.string(), pyarrow.binary())),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert to_json(rows(save(gzip.compress((tmp_path / "a.parquet").read_bytes()), "a.parquet.gz"), "id")) == (
        b'[{"id":4611686018427387904,"single":0.1,"money":1.50,"at":"1970-01-01T00:00:01.000000001",'
        b'"nested":{"on":"2024-03-10","xs":[0.5,null]},"map":{"k":"aGk="}}]'
    )


def test_standard_input_needs_a_format(work):
    for said, code in (({}, 2), ({"format": "csv"}, 0)):
        work.job({"input": {"file": "-", **said}, "output": {"file": "out.jsonl"}})
        finished = work.run("run", "job.yaml", stdin=CLEAN)
        assert (finished.code, "input.format" in finished.err) == (code, bool(code))
    assert work.jsonl("out.jsonl") == PEOPLE


def test_finding_files(tmp_path):
    base = tmp_path / "data [1]"
    base.mkdir()
    for name in ("b.csv", "a.csv", "[a].csv", "~$a.csv"):
        (base / name).touch()
    assert [path.name for path in find_files("*.csv", base)] == ["[a].csv", "a.csv", "b.csv"]
    assert find_files("[a].csv", base) == [base / "[a].csv"]
    with pytest.raises(InputError, match="Did you mean 'b.csv'"):
        find_files("b.cvs", base)
    with pytest.raises(InputError, match="is a folder"):
        find_files(".", base)


@pytest.mark.parametrize(
    "header", ["id,email,city", "\ufeffid,email,city", '\ufeff"id","email","city"', "city,id,Email"]
)
def test_a_repeated_header_is_not_data(save, header):
    found = faults(save(f"{CLEAN}{header}\nid,c@x.org,city\n"))
    assert list(found) == [4] and "repeats the header" in found[4]
