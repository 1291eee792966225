"""Reads CSV and TSV: settles the separator, then lets the csv module parse."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct

from rowferry.core.errors import InputError, JobError
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.files.export_cells import is_export
from rowferry.files.input_file import MAX_COLUMNS, MAX_ROW_CHARS, TOO_LONG, InputFile
from rowferry.files.read_grid import Batch, grid_pages
from rowferry.files.read_header import SAMPLE_ROWS, Cells, count_named, filled, find_header

_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n]|$)', re.IGNORECASE)
_SAMPLE_CHARS = 1 << 18


def read_csv(file: InputFile) -> Iterator[Page]:
    pieces = file.whole_lines()
    head, size = [], 0
    while size < _SAMPLE_CHARS and (piece := next(pieces, "")):
        head.append(piece)
        size += len(piece)
    asked = _asked_separator(file.delimiter)
    if head and (declared := _SEP_LINE.match(head[0])):
        head[0], asked = head[0][declared.end() :], asked or declared[1]
    start = "".join(head)[:_SAMPLE_CHARS]
    if start.startswith("```"):
        raise file.error(1, "the file starts with a Markdown code fence. Remove the ``` lines.")
    layout = _choose_layout(start.lstrip("\r\n"), asked, file)
    return grid_pages(parse(chain(head, pieces), file, layout.separator, layout.is_spaced), file)


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))


def _asked_separator(delimiter: str | None) -> str | None:
    separator = "\t" if delimiter in ("\\t", "tab") else delimiter
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise JobError(f'`input.delimiter` cannot be {delimiter!r}. Give one character, such as ";" or "\\t".')
    return separator


class _Fit(NamedTuple):
    """Of two separators, the one with the greater fit is the likelier."""

    columns_found: int = 0
    has_several_columns: bool = False
    quotes_close_at_separators: bool = False
    most_rows_match_header: bool = False


class _Layout(Struct):
    """How the start of the file looks when it is split at one separator."""

    separator: str
    header: Cells
    fit: _Fit

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, in which case it is no part of the values."""
        return len(self.header) > 1 and all(name.startswith(" ") for name in self.header[1:])


def _try_separator(start: str, separator: str, file: InputFile) -> _Layout:
    sample: list[Cells] = []
    with suppress(csv.Error):
        sample.extend(islice(csv.reader(StringIO(start, newline=""), delimiter=separator), SAMPLE_ROWS))
    # Quotes stay on a name that follows a space.
    bare = [[cell.strip(' "') for cell in cells] for cells in sample]
    index = 0 if file.columns and sample else find_header(bare, file.named)
    if index is None:
        return _Layout(separator, [], _Fit())
    header = sample[index]
    alike = [len(cells) == len(header) for cells in sample[index + 1 :] if filled(cells)]
    found = count_named(bare[index], file.named)
    if file.columns and len(header) == len(file.columns):
        found = len(header)
    fit = _Fit(found, len(header) > 1, _is_well_quoted(start, separator, index + 1), 2 * sum(alike) >= len(alike))
    return _Layout(separator, header, fit)


def _is_well_quoted(start: str, separator: str, rows: int) -> bool:
    try:
        list(islice(csv.reader(StringIO(start, newline=""), delimiter=separator, strict=True), rows))
    except csv.Error:
        return False
    return True


def _choose_layout(start: str, asked: str | None, file: InputFile) -> _Layout:
    _allow_long_cells()
    usual = asked or ("\t" if file.format == "tsv" else ",")
    layouts = [_try_separator(start, separator, file) for separator in dict.fromkeys(usual + _SEPARATORS)]
    # The job's delimiter is that of its own input, which an export of that input need not share.
    if exported := [layout for layout in layouts if is_export(layout.header)]:
        return exported[0]
    if not start.strip(_SEPARATORS + " \r\n"):
        return max(layouts, key=lambda layout: start.count(layout.separator))
    if asked:
        return layouts[0]
    best_fit = max(layout.fit for layout in layouts)
    if not best_fit.has_several_columns:
        return layouts[0]
    best = [layout for layout in layouts if layout.fit == best_fit]
    if len(best) > 1 and not (file.format == "tsv" and best[0].separator == "\t"):
        choices = " or ".join(repr(layout.separator) for layout in best)
        raise InputError(f"{file.origin}: the separator could be {choices}. Set `input.delimiter` to the right one.")
    return best[0]


def parse(pieces: Iterable[str], file: InputFile, separator: str, is_spaced: bool = False) -> Iterator[Batch]:
    """The cells of each record, about a page at a time."""
    _allow_long_cells()
    batch: list[Cells] = []
    lines: list[int] = []
    line, page_chars = 1, 0

    def feed() -> Iterator[StringIO]:
        """Stops a row that has no end, or millions of cells, before the csv module has built it."""
        nonlocal page_chars
        row_line, row_chars = 0, 0
        for piece in pieces:
            if row_line != line:
                row_line, row_chars = line, 0
            row_chars += len(piece)
            if row_chars > MAX_ROW_CHARS + PAGE_BYTES:
                raise csv.Error("limit")
            if len(piece) > PAGE_BYTES and '"' not in piece and piece.count(separator) > PAGE_BYTES:
                raise file.error(line, f"the row has far more than the limit of {MAX_COLUMNS:,} cells. Split it.")
            page_chars += len(piece)
            yield StringIO(piece, newline="")

    reader = csv.reader(chain.from_iterable(feed()), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            batch.append(cells)
            lines.append(line)
            line = reader.line_num + 1
            # The header is looked for in the first batch, so a title must not be alone in it.
            if len(batch) == PAGE_ROWS or (page_chars > PAGE_BYTES and line > 10):
                yield batch, lines
                batch, lines, page_chars = [], [], 0
    except csv.Error as error:
        raise file.error(line, _describe(str(error), line, reader.line_num)) from None
    yield batch, lines


def _describe(error: str, first_line: int, last_line: int) -> str:
    fix = 'Put quotes around the whole value, and write a quote inside it as "".'
    if "limit" in error:
        return f"{TOO_LONG}. Look for a quote that is never closed."
    if "end of data" in error:
        return f"a quote is never closed. {fix}"
    if last_line > first_line:
        return f"a quote is never closed, or text follows its closing quote on line {last_line}. {fix}"
    return f"text follows a closing quote. {fix}"
