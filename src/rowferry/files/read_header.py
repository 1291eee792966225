"""Finds the header in the first rows of a grid, and matches its names to the job's."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from rowferry.core.errors import InputError, nearest
from rowferry.core.reading import EXPORT_COLUMNS
from rowferry.core.values import to_text
from rowferry.files.export_cells import is_export, unguard
from rowferry.files.input_file import InputFile

Cells = list[Any]

SAMPLE_ROWS = 100
"""The header is looked for in this many rows."""


def filled(cells: Cells) -> int:
    return sum(1 for cell in cells if str(cell).strip())


def _fold(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", to_text(name)).casefold().split())


def count_named(cells: Cells, named: Iterable[str]) -> int:
    """How many of the job's columns are among these cells, whatever their case and spacing."""
    return len({_fold(name) for name in named} & {_fold(cell) for cell in cells if len(str(cell)) < 1000})


def spells_out(cells: Cells, names: Sequence[str]) -> bool:
    """Whether the row holds all these names, whatever their case and spacing."""
    return count_named(cells, names) == len(set(map(_fold, names)))


def find_header(sample: list[Cells], named: Sequence[str]) -> int | None:
    """The index of the header among the first rows, or None if they are all blank."""
    sizes = [filled(cells) for cells in sample]
    used = [index for index, size in enumerate(sizes) if size]
    if not used:
        return None
    if is_export(sample[used[0]]):
        return used[0]
    by_names = _best_named(sample, sizes, used, named)
    return _below_title(sample, sizes, used) if by_names is None else by_names


def _best_named(sample: list[Cells], sizes: list[int], used: list[int], named: Sequence[str]) -> int | None:
    """The first row with the most of the job's columns. Of two such, one in the table's shape goes first."""
    width = Counter(len(sample[index]) for index in reversed(used)).most_common(1)[0][0]
    best, best_score, widest_above = None, (0, False), 0
    for index, (cells, size) in enumerate(zip(sample, sizes, strict=True)):
        matches = count_named(cells, named)
        # One match may be a value that happens to spell a column's name, unless only a title stands above it.
        matches_needed = 1 if size > widest_above else 2
        score = (matches, len(cells) == width and size >= min(2, width))
        if matches >= matches_needed and score > best_score:
            best, best_score = index, score
        if len(cells) == width:
            widest_above = max(widest_above, size)
        elif not size:
            widest_above = 0
    return best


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
        if not name or (other := seen.setdefault(name, index)) == index:
            continue
        if file.uses(name):
            raise InputError(
                f"{where}: columns {other + 1} ('{written[other]}') and {index + 1} ('{written[index]}') "
                f"would both be '{name}'. Rename or remove one."
            )
        # It is kept, so that an export of the row is whole.
        taken = {*names, *file.named}
        names[index] = next(f"{name}_{n}" for n in count(2) if f"{name}_{n}" not in taken)
    if absent := [name for name in file.wanted if name not in seen]:
        may_lack_header = file.format != "parquet" and not file.columns and exact.isdisjoint(seen)
        advice = " If the file has no header, name its columns in `input.columns`." if may_lack_header else ""
        raise InputError(f"{where}: {_describe_absent(absent, list(seen))}{advice}")
    return names


def _describe_absent(absent: list[str], names: list[str]) -> str:
    known = [name[:60] for name in names if name not in EXPORT_COLUMNS]
    problem = f"there is no column '{absent[0]}'.{nearest(absent[0], known)}"
    others = f" Also missing: {', '.join(absent[1:])}." if absent[1:] else ""
    listed = ", ".join(known[:30]) + (", ..." if known[30:] else "")
    return f"{problem}{others} The columns are: {listed}. Change the name in the job or in the file."
