"""Turns a grid of cells, from a CSV file or a sheet, into the rows below its header."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from operator import itemgetter

from rowferry.core.reading import EXPORT_COLUMNS, Page
from rowferry.core.values import Record
from rowferry.files.export_cells import is_export
from rowferry.files.headerless import is_data
from rowferry.files.input_file import MAX_COLUMNS, InputFile
from rowferry.files.plain_values import row_maker
from rowferry.files.read_header import SAMPLE_ROWS, Cells, count_named, filled, find_header, spell_columns, spells_out

Batch = tuple[list[Cells], Sequence[int]]
"""Rows of cells, and the line on which each starts."""

_UNITS = re.compile(r"(([$€£¥%]|USD|EUR|GBP|[km]?g|[kcm]?m|°[CF]|[(\[][^\d\s()\[\]]{1,10}[)\]])\n)+")
_TOTALS = re.compile(r"((grand )?totals?|sum):?\n([-$€£¥]*\d[\d.,% ]*\n)+", re.IGNORECASE)


class _Header:
    """Makes rows of the cells below it."""

    def __init__(self, cells: Cells, line: int, sample: list[Cells], file: InputFile) -> None:
        if len(cells) > MAX_COLUMNS:
            raise file.error(line, f"there are more than {MAX_COLUMNS:,} columns. Check `input.delimiter`.")
        self.names = spell_columns(cells, file, file.place(line))
        self.least_cells = max((index + 1 for index, name in enumerate(self.names) if name), default=0)
        self._allow_for_unnamed([row for row in sample if filled(row)], bool(file.wanted))
        self.columns = [name for name in self.names if name]
        self.unnamed = [index for index, name in enumerate(self.names) if not name and file.uses("")]
        """Where a value would be lost to a job that takes the whole row."""
        used = [index for index, name in enumerate(self.names) if name and file.uses(name)]
        self._needed_cells = max(used, default=0) + 1
        self._header = "`input.columns`" if cells == file.columns else "the header"
        self.make_rows = row_maker({name: index for index, name in enumerate(self.names) if name})
        self._written = _as_names(cells)
        # Where files were joined, the byte-order mark stands inside the first cell, and before its quotes.
        self._openings = {form.format(cell) for cell in cells for form in ("{}", "\ufeff{}", '\ufeff"{}"')}

    def _allow_for_unnamed(self, sample: list[Cells], is_certain: bool) -> None:
        # An index column, as pandas and R write it, has values but no name.
        for index in range(self.least_cells if is_certain else min(1, self.least_cells)):
            name = f"column_{index + 1}"
            if not self.names[index] and name not in self.names and any(filled(r[index : index + 1]) for r in sample):
                self.names[index] = name
        # Some programs end every row but the header with a separator. In one row alone, it means shifted cells.
        width = len(self.names)
        if len(sample) > 1 and all(len(row) == width + 1 and not row[-1] for row in sample):
            self.names.append("")

    def page(self, batch: list[Cells], lines: Sequence[int]) -> Page:
        batch, lines = _without_blank_rows(batch, lines)
        faults: dict[int, str] = {}
        if not self._all_fit(batch):
            faults = {index: fault for index, cells in enumerate(batch) if (fault := self._fit(cells))}
        if not self._openings.isdisjoint(map(itemgetter(0), batch)):
            for index, cells in enumerate(batch):
                if cells[0] in self._openings and _as_names(cells) == self._written:
                    faults[index] = "this repeats the header. Remove it, or read the files one by one with a glob."
        return Page(rows=self.make_rows(batch), lines=lines, faults=faults, columns=self.columns)

    def _all_fit(self, batch: list[Cells]) -> bool:
        is_even = set(map(len, batch)) == {len(self.names)}
        return is_even and all(set(map(itemgetter(index), batch)) == {""} for index in self.unnamed)

    def _fit(self, cells: Cells) -> str | None:
        """Pads a short row, and says what is wrong with a row that does not match the header."""
        count = len(cells)
        cells.extend([""] * (len(self.names) - count))
        if count > len(self.names):
            fix = "Put quotes around a value that holds the separator."
        elif count < min(self._needed_cells, self.least_cells):
            fix = "Add the missing cells, or put quotes around a value that holds a line break."
        else:
            stray = next((index for index in self.unnamed if str(cells[index]).strip()), None)
            return None if stray is None else f"column {stray + 1} has a value but no name. Name it or empty it."
        cell_count = "1 cell" if count == 1 else f"{count} cells"
        return f"the row has {cell_count}, but {self._header} has {self.least_cells}. {fix}"


def _as_names(cells: Cells) -> list[str]:
    return sorted(name for cell in cells if (name := str(cell).strip('\ufeff" ').casefold()))


def _without_blank_rows(batch: list[Cells], lines: Sequence[int]) -> Batch:
    kept: list[int] = []
    for index, cells in enumerate(batch):
        for cell in cells:
            if cell != "" and not (type(cell) is str and cell.isspace()):
                kept.append(index)
                break
    if len(kept) == len(batch):
        return batch, lines
    return [batch[index] for index in kept], [lines[index] for index in kept]


def grid_pages(batches: Iterator[Batch], file: InputFile) -> Iterator[Page]:
    """The rows below the header."""
    for sample, lines in batches:
        first = next((index for index, cells in enumerate(sample) if filled(cells)), None)
        if first is not None:
            sample, lines = sample[first:], lines[first:]
            break
    else:
        file.found_empty()
        return
    if sample == [list(EXPORT_COLUMNS)]:  # an export of no rows, which cannot know the job's columns
        return
    if file.columns:
        start = 0
        if not (is_export(sample[0]) or spells_out(sample[0], file.columns)):
            sample, lines = [list(file.columns), *sample], [lines[0], *lines]
    else:
        start = find_header(sample[:SAMPLE_ROWS], file.named) or 0
        _refuse_data_as_header(sample[start : start + SAMPLE_ROWS], lines[start], file)
    header = _Header(sample[start], lines[start], sample[start + 1 : start + SAMPLE_ROWS], file)
    pages = starmap(header.page, chain([(sample[start + 1 :], lines[start + 1 :])], batches))
    for page in _check_ends(page for page in pages if page.rows):
        if start:
            page.message = f"{file.place(lines[start])} is the header. What stands above it is not read."
            start = 0
        yield page


def _refuse_data_as_header(sample: list[Cells], line: int, file: InputFile) -> None:
    first, *below = sample
    if is_export(first) or count_named(first, file.named) or not is_data(first, list(filter(filled, below))):
        return
    shown = ", ".join(str(cell)[:30] for cell in first[:6])
    raise file.error(
        line,
        f"this looks like data, not a header: {shown}. Name the columns in `input.columns`, as in "
        "`columns: [id, name]`. If it is the header, list its own names there.",
    )


def _check_ends(pages: Iterator[Page]) -> Iterator[Page]:
    """People put a row of units at the top of a table and one of totals at the bottom. Neither may pass for data."""
    if (page := next(pages, None)) is None:
        return
    if len(page.rows) > 1 and _is_remark(page.rows[0], page.rows[1], _UNITS):
        page.faults.setdefault(0, "this looks like a row of units. Remove it or, if it is data, move it down.")
    above = page.rows[0]
    for following in pages:
        above = dict(page.rows[-1])
        yield page
        page = following
    if _is_remark(page.rows[-1], page.rows[-2] if len(page.rows) > 1 else above, _TOTALS):
        problem = "this looks like a row of totals. Remove it or, if it is data, move it up."
        page.faults.setdefault(len(page.rows) - 1, problem)
    yield page


def _is_remark(row: Record, neighbour: Record, pattern: re.Pattern[str]) -> bool:
    """Whether the row has a gap that its neighbour has not, and its other cells fit the pattern."""
    texts = {name: str(value)[:100].strip() for name, value in row.items()}
    has_gap = any(not text and neighbour[name] != "" for name, text in texts.items())
    return has_gap and bool(pattern.fullmatch("".join(f"{text}\n" for text in texts.values() if text)))
