"""Output files hold every field and every digit, and an export comes back as it left."""

import csv
import gzip
import json
import os
import stat
from decimal import Decimal
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from rowferry.core.errors import Halt, JobError
from rowferry.core.reading import EXPORT_COLUMNS
from rowferry.core.values import from_json, to_json, to_json_lines, to_sorted_json
from rowferry.files import write_excel
from rowferry.files.read import read_files
from rowferry.files.write import check_target, stage_file, write_stdout

AWKWARD = ["=1+1", "+49 30", "-5", "@a", "'q", "\t=1", "00420", "9007199254740993", "1e5", "", " ", "a\r\nb\rc"]
AWKWARD += ['say "hi"', "é漢😀", "<r>x</r>", "\x01", "_x0041_", "TRUE", "null", "https://example.com"]
FORMATS = ["csv", "tsv", "jsonl", "json", "xlsx", "parquet", "csv.gz", "xlsx.gz", "parquet.gz"]


def write(target, *blocks, **options):
    temporary = target.with_name("temporary")
    stage_file(target, temporary, lambda: map(to_json_lines, blocks), **options)
    os.replace(temporary, target)
    return target


def read(path, **options):
    pages = list(read_files([path], wanted=(), **options))
    assert not any(page.faults for page in pages)
    return [row for page in pages for row in page.rows]


def export(target, rows):
    marked = [row | {"_row_number": 10 + n, "_status": "failed", "_error": "=no"} for n, row in enumerate(rows)]
    return write(target, marked, for_people=True)


def cells_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("extension", FORMATS)
def test_text_comes_back_as_it_was(tmp_path, extension):
    rows = [{"id": str(n), "v": value} for n, value in enumerate(AWKWARD)]
    assert read(write(tmp_path / f"o.{extension}", rows[:3], [], rows[3:])) == rows


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("columns", [(), ("a", "b")])
def test_no_rows_make_a_valid_file(tmp_path, extension, columns):
    assert read(write(tmp_path / f"o.{extension}", columns=columns)) == []


@pytest.mark.parametrize(("extension", "gap"), [("csv", ""), ("xlsx", ""), ("parquet", None)])
def test_late_fields_line_up(tmp_path, extension, gap):
    path = write(tmp_path / f"o.{extension}", [{"a": "1", "b": "2"}], [{"c": "4", "b": "3"}], columns=["b"])
    assert to_json(read(path)) == to_json([{"b": "2", "a": "1", "c": gap}, {"b": "3", "a": gap, "c": "4"}])


def test_csv_spells_values_as_json_does(tmp_path):
    row = from_json('{"a":12345678901234567.89,"b":1e3,"c":true,"d":null,"e":{"x":[1.10]},"f":"=1+1"}')
    assert cells_of(write(tmp_path / "o.csv", [row]))[1] == [
        *("12345678901234567.89", "1e3", "true", "", '{"x":[1.10]}', "=1+1")
    ]


def test_parquet_types_lose_nothing(tmp_path):
    first = {"int": 1, "decimal": 1, "mixed": 1, "huge": 10**50, "bool": True, "nested": [1]}
    second = {"int": None, "decimal": Decimal("12345678901234567.89"), "mixed": "007", "huge": 1, "bool": False}
    assert pyarrow.parquet.read_table(write(tmp_path / "o.parquet", [first], [second])).to_pydict() == {
        "int": [1, None],
        "decimal": [1, Decimal("12345678901234567.89")],
        "mixed": ["1", "007"],
        "huge": [str(10**50), "1"],
        "bool": [True, False],
        "nested": ["[1]", None],
    }


def test_xlsx_holds_numbers_that_it_can_and_text_for_the_rest(tmp_path):
    path = write(tmp_path / "o.xlsx", [{"a": Decimal("19.99"), "b": 9007199254740993, "c": "=1+1", "d": False}])
    sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
    assert sheet.to_python()[1] == [19.99, "9007199254740993", "=1+1", False]


def test_xlsx_limits_halt(tmp_path, monkeypatch):
    with pytest.raises(Halt, match="row 1, column 'a'.*32,767.*csv"):
        write(tmp_path / "o.xlsx", [{"a": "x" * 32_768}])
    monkeypatch.setattr(write_excel, "MAX_ROWS", 1)
    with pytest.raises(Halt, match="2 rows"):
        write(tmp_path / "o.xlsx", [{"a": 1}, {"a": 2}])


@pytest.mark.parametrize("extension", ["csv", "tsv.gz"])
def test_append_widens_the_header_and_keeps_permissions(tmp_path, extension):
    path = write(tmp_path / f"o.{extension}", [{"a": "x\ny", "b": "2"}], append=True)
    path.chmod(0o600)
    write(path, [{"c": "4", "b": "3"}], append=True)
    write(path, append=True)
    assert read(path) == [{"a": "x\ny", "b": "2", "c": ""}, {"a": "", "b": "3", "c": "4"}]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_append_to_jsonl_that_lacks_its_last_newline(tmp_path):
    (path := tmp_path / "o.jsonl.gz").write_bytes(gzip.compress(b'{"a":1}'))
    assert gzip.decompress(write(path, [{"a": 2}], append=True).read_bytes()) == b'{"a":1}\n{"a":2}\n'


@pytest.mark.parametrize("old", [b"a;b\n1;2\n", b"a\n1,2\n", b'a\n"1', b"a\n\xff\n"])
def test_append_to_a_spoiled_file_halts(tmp_path, old):
    (path := tmp_path / "o.csv").write_bytes(old)
    with pytest.raises(Halt, match="Cannot add to .*line"):
        write(path, [{"a": 1, "b": 2}], append=True)
    assert path.read_bytes() == old


def test_targets_are_checked_up_front():
    with pytest.raises(JobError, match=r"\.csv, \.tsv"):
        check_target(Path("o.txt"), append=False)
    with pytest.raises(JobError, match="or a table"):
        check_target(Path("o.xlsx"), append=True)


def test_standard_output(capsysbinary):
    for format in ("jsonl", "csv"):
        write_stdout(lambda: [b'{"a":1.0}\n'], format=format)
    assert capsysbinary.readouterr().out == b'{"a":1.0}\na\r\n1.0\r\n'


@pytest.mark.parametrize("extension", FORMATS)
def test_an_export_comes_back_unchanged(tmp_path, extension):
    rows = [{"v": value, "=name ": "x"} for value in AWKWARD]
    rows += from_json('[{"v":1.10},{"v":-1e3,"n":null},{"v":true,"n":{"a":[12345678901234567.89]}},{}]')
    (page,) = read_files([export(tmp_path / f"o.{extension}", rows)], wanted=["v"], delimiter=";", sheet="People")
    assert (to_sorted_json(page.rows), page.faults) == (to_sorted_json(rows), {})
    assert page.exported_numbers == list(range(10, 10 + len(rows)))


TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
NAMES = TEXT.filter(lambda name: name and "\0" not in name and name not in EXPORT_COLUMNS)
VALUES = st.recursive(st.none() | st.booleans() | st.integers() | TEXT, st.lists, max_leaves=3)


@settings(deadline=None)
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=3), max_size=4))
def test_any_rows_survive_an_export_to_csv(tmp_path_factory, rows):
    assert to_sorted_json(read(export(tmp_path_factory.getbasetemp() / "any.csv", rows))) == to_sorted_json(rows)


def test_an_export_of_text_adds_three_columns_and_guards_what_excel_would_change(tmp_path):
    path = export(tmp_path / "o.csv", [{"a": "=1+1", "b": "00420", "c": "-5", "d": "Ann"}])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    assert cells_of(path) == [
        ["a", "b", "c", "d", "_row_number", "_status", "_error"],
        ["'=1+1", "'00420", "-5", "Ann", "10", "failed", "'=no"],
    ]


def test_an_export_can_be_edited_and_saved_by_a_spreadsheet(tmp_path):
    path = export(tmp_path / "o.csv", [{"zip": "00420", "ok": True, "age": 3}, {"zip": "1", "ok": False}])
    header, first, second = cells_of(path)
    first[:2], second[1:3] = ["'00421", "TRUE"], ["FALSE", "40"]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, second, first, ["new", "", "", "", "", "", ""]])
    (page,) = read_files([path], wanted=["zip"])
    assert json.loads(to_json(page.rows)) == [
        {"zip": "1", "ok": False, "age": 40},
        {"zip": "00421", "ok": True, "age": 3},
        {"zip": "new", "ok": "", "age": ""},
    ]
    assert page.exported_numbers == [11, 10, None]


def test_an_edit_that_breaks_a_json_cell_is_a_fault(tmp_path):
    path = export(tmp_path / "o.csv", [{"tags": [1]}])
    path.write_bytes(path.read_bytes().replace(b"[1]", b"[1"))
    assert "column 'tags'" in next(read_files([path], wanted=())).faults[0]
