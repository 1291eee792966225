"""Finds the header in a grid of cells, from a CSV file or a sheet, and turns what is below it into rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap
from operator import itemgetter
from typing import Any

from rowferry.connectors.export_cells import is_export, unguard
from rowferry.connectors.input_file import MAX_COLUMNS, InputFile
from rowferry.connectors.plain_values import row_maker
from rowferry.core.errors import InputError, nearest
from rowferry.core.reading import EXPORT_COLUMNS, Page
from rowferry.core.values import Record, to_text

Cells = list[Any]
Batch = tuple[list[Cells], Sequence[int]]
"""Rows of cells, and the line on which each starts."""

SAMPLE_ROWS = 100
"""The header is looked for in this many rows."""

_UNITS = re.compile(r"(([$€£¥%]|USD|EUR|GBP|[km]?g|[kcm]?m|°[CF]|[(\[][^\d\s()\[\]]{1,10}[)\]])\n)+")
_TOTALS = re.compile(r"((grand )?totals?|sum):?\n([-$€£¥]*\d[\d.,% ]*\n)+", re.IGNORECASE)


def filled(cells: Cells) -> int:
    return sum(1 for cell in cells if str(cell).strip())


def _fold(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", to_text(name)).casefold().split())


def count_named(cells: Cells, named: Iterable[str]) -> int:
    """How many of the job's columns are among these cells, whatever their case and spacing."""
    return len({_fold(name) for name in named} & {_fold(cell) for cell in cells if len(str(cell)) < 1000})


def find_header(sample: list[Cells], named: Sequence[str]) -> int | None:
    """The index of the header among the first rows, or None if they are all blank."""
    sizes = [filled(cells) for cells in sample]
    used = [index for index, size in enumerate(sizes) if size]
    if not used or is_export(sample[used[0]]):
        return used[0] if used else None
    width = Counter(len(sample[index]) for index in reversed(used)).most_common(1)[0][0]
    best, best_score, widest_above = None, (0, False), 0
    for index, cells in enumerate(sample):
        matches = count_named(cells, named)
        # One match may be a value that happens to spell a column's name, unless only a title stands above it.
        score = (matches, len(cells) == width and sizes[index] > min(1, width - 1))
        if matches > (sizes[index] <= widest_above) and score > best_score:
            best, best_score = index, score
        widest_above = max(widest_above, sizes[index]) if len(cells) == width else widest_above * bool(sizes[index])
    return _below_title(sample, sizes, used) if best is None else best


def _below_title(sample: list[Cells], sizes: list[int], used: list[int]) -> int:
    """Goes by shape alone: a title is narrower than the table, and is either set apart or a single cell."""
    first = used[0]
    full = max(used, key=sizes.__getitem__)
    above = max(sizes[:full], default=0)
    alike = [len(sample[index]) == len(sample[full]) for index in used if index > full]
    starts_with_number = next((str(cell).strip().isdecimal() for cell in sample[full] if str(cell).strip()), False)
    if full == first or starts_with_number or 2 * sum(alike) <= len(alike):
        return first
    set_apart = sizes[full - 1] == 0 and (above == 1 or 2 * above <= sizes[full] + 1)
    return full if set_apart or (above == 1 and sizes[full] > 2) else first


def spell_columns(header: Cells, file: InputFile, where: str) -> list[str]:
    """The header's names, in the job's spelling where it has one. A column with no name gets ''."""
    exported = is_export(header)
    written = [to_text(cell) for cell in header]
    names = [unguard(name) if exported else name.strip() for name in written]
    exact = set(file.named)
    spellings = {_fold(name): name for name in file.named if not (exported and name in names)}
    names = [name if name in exact else spellings.get(_fold(name), name) for name in names]
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        if name and (other := seen.setdefault(name, index)) != index:
            raise InputError(
                f"{where}: columns {other + 1} ('{written[other]}') and {index + 1} ('{written[index]}') "
                f"would both be '{name}'. Rename or remove one."
            )
    if absent := [name for name in file.wanted if name not in seen]:
        raise InputError(f"{where}: {_describe_absent(absent, list(seen))}")
    return names


def _describe_absent(absent: list[str], names: list[str]) -> str:
    known = [name[:60] for name in names if name not in EXPORT_COLUMNS]
    problem = f"there is no column '{absent[0]}'.{nearest(absent[0], known)}"
    others = f" Also missing: {', '.join(absent[1:])}." if absent[1:] else ""
    listed = ", ".join(known[:30]) + (", ..." if known[30:] else "")
    return f"{problem}{others} The columns are: {listed}. Change the name in the job or in the file."


class _Header:
    """Makes rows of the cells below it."""

    def __init__(self, cells: Cells, line: int, sample: list[Cells], file: InputFile) -> None:
        if len(cells) > MAX_COLUMNS:
            raise file.error(line, f"there are more than {MAX_COLUMNS:,} columns. Check `input.delimiter`.")
        self.names = spell_columns(cells, file, file.place(line))
        self.least_cells = max((index + 1 for index, name in enumerate(self.names) if name), default=0)
        self._allow_for_unnamed([row for row in sample if filled(row)], bool(file.wanted))
        self.columns = [name for name in self.names if name]
        self.unnamed = [index for index, name in enumerate(self.names) if not name]
        self.make_rows = row_maker(self.names)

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
        faults: dict[int, str] = {}
        if not self._is_regular(batch):
            kept = [index for index, cells in enumerate(batch) if "".join(map(str, cells)).strip()]
            batch, lines = [batch[index] for index in kept], [lines[index] for index in kept]
            for index, cells in enumerate(batch):
                if (len(cells) != len(self.names) or self.unnamed) and (fault := self._fit(cells)):
                    faults[index] = fault
        return Page(rows=self.make_rows(batch), lines=lines, faults=faults, columns=self.columns)

    def _is_regular(self, batch: list[Cells]) -> bool:
        """Whether every row is whole and none is blank, found without a loop in Python."""
        return (
            set(map(len, batch)) == {len(self.names)}
            and all(map(str.strip, map(str, map(itemgetter(0), batch))))
            and all(set(map(itemgetter(index), batch)) == {""} for index in self.unnamed)
        )

    def _fit(self, cells: Cells) -> str | None:
        """Pads a short row, and says what is wrong with a row that does not match the header."""
        count = len(cells)
        cells.extend([""] * (len(self.names) - count))
        if count > len(self.names):
            fix = "Put quotes around a value that holds the separator."
        elif count < self.least_cells:
            fix = "Add the missing cells, or put quotes around a value that holds a line break."
        else:
            stray = next((index for index in self.unnamed if str(cells[index]).strip()), None)
            return None if stray is None else f"column {stray + 1} has a value but no name. Name it or empty it."
        return f"the row has {count} cell{'s' * (count != 1)}, but the header has {self.least_cells}. {fix}"


def grid_pages(batches: Iterator[Batch], file: InputFile) -> Iterator[Page]:
    """The rows below the header."""
    for sample, lines in batches:
        if used := next((index + 1 for index, cells in enumerate(sample) if filled(cells)), 0):
            sample, lines = sample[used - 1 :], lines[used - 1 :]
            break
    else:
        return
    if sample == [list(EXPORT_COLUMNS)]:  # an export of no rows, which cannot know the job's columns
        return
    start = find_header(sample[:SAMPLE_ROWS], file.named) or 0
    header = _Header(sample[start], lines[start], sample[start + 1 : start + SAMPLE_ROWS], file)
    pages = starmap(header.page, chain([(sample[start + 1 :], lines[start + 1 :])], batches))
    for page in _check_ends(page for page in pages if page.rows):
        if start:
            page.message = f"{file.place(lines[start])} is the header. What stands above it is not read."
            start = 0
        yield page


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
