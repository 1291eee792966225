"""Writes CSV and TSV, below the rows of the old file if it is added to."""

import csv
import io
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any, cast

from rowferry.core.values import Spelled
from rowferry.files.input_file import InputFile
from rowferry.files.read_csv import parse
from rowferry.files.write_grid import ExportGrid, Grid, texts

_PRINT_AS_THEY_ARE = frozenset({str, int, Decimal, Spelled, type(None)})


def write_csv(out: IO[bytes], grid: Grid, format: str, old: InputFile | None) -> None:
    separator = "\t" if format == "tsv" else ","
    if isinstance(grid, ExportGrid):
        out.write(b"\xef\xbb\xbf")  # Without the mark, Excel takes UTF-8 for the local code page.
    text = io.TextIOWrapper(cast(Any, out), encoding="utf-8", newline="")
    try:
        writer = csv.writer(text, delimiter=separator)
        old_rows = _old_rows(old, separator, grid) if old else iter(())
        old_header = next(old_rows, [])
        names = old_header + [name for name in grid.names if name not in old_header]
        if names:
            writer.writerow(grid.header(names))
            writer.writerows(cells + [""] * (len(names) - len(cells)) for cells in old_rows)
            for columns in grid.columns(names):
                writer.writerows(zip(*map(_cells, columns), strict=True))
    finally:
        text.detach()


def _cells(values: list[Any]) -> list[Any]:
    """Values that the csv module prints as `to_text` would."""
    return values if _PRINT_AS_THEY_ARE.issuperset(map(type, values)) else texts(values)


def _old_rows(old: InputFile, separator: str, grid: Grid) -> Iterator[list[str]]:
    """The header and rows already in the file, checked so that new cells land under the right names."""
    width = 0
    for batch, lines in parse(old.whole_lines(), old, separator):
        for cells, line in zip(batch, lines, strict=True):
            if not width and len(cells) == 1 and cells[0] not in grid.names and set(cells[0]) & set(",;\t"):
                raise old.error(line, f"the columns are not separated by {separator!r}.")
            width = width or len(cells)
            if len(cells) > width:
                raise old.error(line, f"the row has {len(cells)} cells, but the header has {width}.")
            if cells:
                yield cells
