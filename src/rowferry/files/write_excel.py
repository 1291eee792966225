"""Writes a workbook of one sheet, in which text is always text."""

import shutil
import tempfile
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from rowferry.core.errors import Halt
from rowferry.core.values import to_text
from rowferry.files.write_grid import Grid

MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL_CHARS = 32_767
_INSTEAD = "Write .csv, .jsonl or .parquet instead."


def write_excel(out: IO[bytes], grid: Grid) -> None:
    import xlsxwriter

    if grid.row_count > MAX_ROWS or len(grid.names) > MAX_COLUMNS:
        raise Halt(
            f"{grid.row_count:,} rows of {len(grid.names):,} columns do not fit in an xlsx sheet, "
            f"which holds {MAX_ROWS:,} rows of {MAX_COLUMNS:,}. {_INSTEAD}"
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "book.xlsx")
        try:
            with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}) as book:
                _fill(book, grid)
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        with path.open("rb") as finished:
            shutil.copyfileobj(finished, out)


def _fill(book: Any, grid: Grid) -> None:
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 0)
    # In the text format, a cell stays text when someone edits it.
    text, bold = book.add_format({"num_format": "@"}), book.add_format({"num_format": "@", "bold": True})
    for column, name in enumerate(grid.header(grid.names)):
        sheet.set_column(column, column, min(max(len(name) + 2, 14), 60))
        _write_text(sheet, 0, column, name, bold, name)
    row = 0
    for columns in grid.columns(grid.names):
        for values in zip(*columns, strict=True):
            row += 1
            for column, value in enumerate(values):
                if type(value) is bool:
                    sheet.write_boolean(row, column, value)
                elif isinstance(value, int | Decimal) and _fits_excel(value):
                    sheet.write_number(row, column, float(value))
                elif value is not None:
                    _write_text(sheet, row, column, to_text(value), text, grid.names[column])


def _fits_excel(number: int | Decimal) -> bool:
    """Excel keeps 15 digits."""
    exact = Decimal(number)
    return len(exact.as_tuple().digits) <= 15 and abs(exact.adjusted()) < 300


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any, name: str) -> None:
    if len(text) > MAX_CELL_CHARS:
        raise Halt(
            f"Output row {row}, column '{name[:60]}', has {len(text):,} characters, "
            f"and an xlsx cell holds {MAX_CELL_CHARS:,}. {_INSTEAD}"
        )
    if not text:
        sheet.write_blank(row, column, None, style)
    elif text.startswith("<r>") and text.endswith("</r>"):
        # xlsxwriter would take this for its own markup, and write it unescaped.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:], style)
    else:
        sheet.write_string(row, column, text, style)
