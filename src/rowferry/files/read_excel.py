"""Reads one sheet of an Excel workbook."""

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rowferry.core.errors import InputError, nearest
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.files.export_cells import is_export
from rowferry.files.input_file import InputFile, seekable
from rowferry.files.plain_values import plain
from rowferry.files.read_grid import Batch, grid_pages
from rowferry.files.read_header import SAMPLE_ROWS, Cells, count_named, find_header

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook


class _ErrorCell(str):
    """What a formula that failed shows, such as #N/A."""


def read_excel(file: InputFile) -> Iterator[Page]:
    import zipfile

    import python_calamine as calamine

    from rowferry.files.read_excel_size import check_size

    try:
        with seekable(file.stream) as stream:
            check_size(stream, file.origin)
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
    if sheet is None or sheet.start is None:
        file.found_empty()
    else:
        yield from _Sheet(sheet).pages(file)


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


class _Sheet:
    """Turns a loaded sheet's cells into plain values."""

    def __init__(self, sheet: "CalamineSheet") -> None:
        from python_calamine import CellError

        self._rows: Iterator[Cells] = sheet.iter_rows(preserve_errors=True)
        self._error_type = CellError
        self._has_errors = False

    def pages(self, file: InputFile) -> Iterator[Page]:
        for page in grid_pages(self._batches(), file):
            if self._has_errors:
                _report_error_cells(page, file)
            yield page

    def _batches(self) -> Iterator[Batch]:
        batch: list[Cells] = []
        line = size = 0
        for line, cells in enumerate(self._rows, 1):
            size += len(cells)
            for column, cell in enumerate(cells):
                if type(cell) is str:
                    size += len(cell)
                else:
                    cells[column] = self._value(cell)
            batch.append(cells)
            if len(batch) == PAGE_ROWS or (size > PAGE_BYTES and line > SAMPLE_ROWS):
                yield batch, range(line + 1 - len(batch), line + 1)
                batch, size = [], 0
        yield batch, range(line + 1 - len(batch), line + 1)

    def _value(self, cell: Any) -> Any:
        if type(cell) is float and cell.is_integer() and abs(cell) < 1e21:
            # Past 2**53, int() would give the float's own digits instead of those that were typed.
            return int(cell if abs(cell) < 2**53 else plain(cell))
        if type(cell) is self._error_type:
            self._has_errors = True
            return _ErrorCell(cell.value)
        return plain(cell)


def _report_error_cells(page: Page, file: InputFile) -> None:
    """A failed formula spoils its row, unless the job names its columns and this is not one of them."""
    named = file.named
    for index, row in enumerate(page.rows):
        for name, value in row.items():
            if type(value) is _ErrorCell:
                row[name] = str(value)
                if name in named or not named:
                    page.faults.setdefault(index, f"column '{name}' holds the error {value}. Correct its formula.")
