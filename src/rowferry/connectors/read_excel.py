"""Reads one sheet of an Excel workbook."""

import re
import zlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from rowferry.connectors.export_cells import is_export
from rowferry.connectors.input_file import InputFile
from rowferry.connectors.plain_values import plain
from rowferry.connectors.read_grid import SAMPLE_ROWS, Batch, Cells, count_named, find_header, grid_pages
from rowferry.core.errors import InputError, nearest
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_UNPACKED_BYTES = 2_000_000_000
MAX_SHEET_CELLS = 100_000_000
_CELL_WITH_CONTENT = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,9})"[^>/]*>')


class _ErrorCell(str):
    """What a formula that failed shows, such as #N/A."""


def read_excel(file: InputFile) -> Iterator[Page]:
    import zipfile

    import python_calamine as calamine

    try:
        with file.seekable() as stream:
            _check_size(stream, file.origin)
            stream.seek(0)
            with calamine.CalamineWorkbook.from_filelike(stream) as workbook:
                sheet = _choose_sheet(workbook, file)
    except calamine.PasswordError:
        raise InputError(f"{file.origin} is protected by a password. Save a copy without one.") from None
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{file.origin} is damaged, or is not an Excel workbook ({error}). Save it again as .xlsx, "
            "or set `input.format` to what it is."
        ) from None
    if sheet is not None:
        failed_lines: set[int] = set()
        for page in grid_pages(_batches(sheet, failed_lines), file):
            if failed_lines:
                _report_error_cells(page, file)
            yield page


def _check_size(stream: IO[bytes], origin: str) -> None:
    """A sheet is loaded whole, as a rectangle, so one far-off cell could take all the memory there is."""
    import zipfile

    if not zipfile.is_zipfile(stream):
        return
    with zipfile.ZipFile(stream) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{origin} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save the sheet as CSV.")
        for name in archive.namelist():
            if "worksheets/" in name and name.endswith(".xml"):
                with archive.open(name) as member:
                    letters, height = _extent(member)
                width = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
                if width * height > MAX_SHEET_CELLS:
                    raise InputError(
                        f"{origin}: a sheet reaches to column {letters.decode()} and row {height}, which is more than "
                        f"{MAX_SHEET_CELLS:,} cells. Delete stray cells outside the table, or save it as CSV."
                    )


def _extent(xml: IO[bytes]) -> tuple[bytes, int]:
    """The last column and the last row that hold something."""
    columns, height, tail = {b"A"}, 0, b""
    while chunk := xml.read(1 << 20):
        if cells := _CELL_WITH_CONTENT.findall(tail + chunk):
            columns.update(dict(cells))
            height = max(height, int(cells[-1][1]))
        tail = chunk[-200:]
    return max(columns, key=lambda letters: (len(letters), letters)), height


def _choose_sheet(workbook: "CalamineWorkbook", file: InputFile) -> "CalamineSheet | None":
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    def load(name: str) -> "CalamineSheet":
        return workbook.get_sheet_by_name(name, load_merged_cells=False)

    names = workbook.sheet_names
    if file.sheet is not None:
        by_label = {str(place): name for place, name in enumerate(names, 1)}
        by_label |= {name.strip().casefold(): name for name in names}
        if name := by_label.get(str(file.sheet).strip().casefold()):
            return load(name)
        if len(names) == 1 and is_export(_header(only := load(names[0]), file)):
            return only
        raise InputError(
            f"{file.origin} has no sheet '{file.sheet}'.{nearest(str(file.sheet), names)} "
            f"Set `input.sheet` to one of: {', '.join(names)}."
        )
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    visible = (load(about.name) for about in workbook.sheets_metadata if (about.typ, about.visible) == shown)
    sheets = [sheet for sheet in visible if sheet.start is not None]
    needed = count_named(list(file.wanted), file.wanted)
    sheets = [sheet for sheet in sheets if count_named(_header(sheet, file), file.wanted) == needed] or sheets
    if len(sheets) > 1:
        choices = ", ".join(sheet.name for sheet in sheets)
        raise InputError(f"{file.origin} has several sheets with data. Set `input.sheet` to one of: {choices}.")
    return sheets[0] if sheets else None


def _header(sheet: "CalamineSheet", file: InputFile) -> Cells:
    sample: list[Cells] = sheet.to_python(nrows=SAMPLE_ROWS)
    index = find_header(sample, file.named)
    return [] if index is None else sample[index]


def _batches(sheet: "CalamineSheet", failed_lines: set[int]) -> Iterator[Batch]:
    from python_calamine import CellError

    def convert(cell: Any) -> Any:
        if type(cell) is float and cell.is_integer() and abs(cell) < 1e21:
            return int(plain(cell))
        if type(cell) is CellError:
            failed_lines.add(line)
            return _ErrorCell(cell.value)
        return plain(cell)

    batch: list[Cells] = []
    line = size = 0
    if sheet.start is None:
        return
    rows: Iterator[Cells] = sheet.iter_rows(preserve_errors=True)
    for line, cells in enumerate(rows, 1):
        batch.append([cell if type(cell) is str else convert(cell) for cell in cells])
        size += sum([len(cell) for cell in cells if type(cell) is str]) + len(cells)
        if len(batch) == PAGE_ROWS or (size > PAGE_BYTES and line > SAMPLE_ROWS):
            yield batch, range(line + 1 - len(batch), line + 1)
            batch, size = [], 0
    yield batch, range(line + 1 - len(batch), line + 1)


def _report_error_cells(page: Page, file: InputFile) -> None:
    """A failed formula spoils its row, unless the job names its columns and this is not one of them."""
    named = file.named
    for index, row in enumerate(page.rows):
        for name, value in row.items():
            if type(value) is _ErrorCell:
                row[name] = str(value)
                if name in named or not named:
                    page.faults.setdefault(index, f"column '{name}' holds the error {value}. Correct its formula.")
