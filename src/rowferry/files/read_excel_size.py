"""Refuses a workbook that would take too much memory, before it is loaded.

A sheet is loaded whole, as a rectangle, and each cell gets its own copy of a text that the file stores once. So a
small file with one far-off cell, or one long text in many cells, could take all the memory there is.
"""

import re
import zipfile
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

from rowferry.core.errors import InputError

MAX_UNPACKED_BYTES = 1_000_000_000
MAX_CELLS = 40_000_000
_COLUMN = re.compile(rb""" r=["']([A-Z]{1,3})\d[^<>]{0,200}+(?<!/)>""")
_LAST_ROW = re.compile(rb""".* r=["'][A-Z]{1,3}(\d{1,9})[^<>]{0,200}+(?<!/)>""", re.DOTALL)
_SHARED_TEXT = re.compile(rb"<(?:\w+:)?si\b")
_SHARED_TEXT_USE = re.compile(rb""" t=["']s["'][^<>]{0,200}+>\s*<(?:\w+:)?v>(\d{1,9})<""")


def check_size(stream: IO[bytes], origin: str) -> None:
    if not zipfile.is_zipfile(stream):
        return
    too_large = InputError(f"{origin} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save the sheet as CSV.")
    with zipfile.ZipFile(stream) as archive:
        room = MAX_UNPACKED_BYTES - sum(member.file_size for member in archive.infolist())
        if room < 0:
            raise too_large
        sheets = [name for name in archive.namelist() if "worksheets/" in name and name.endswith(".xml")]
        cells = _count_cells(archive, sheets, origin)
        sizes = _shared_text_sizes(archive)
        if cells * max(sizes, default=0) > room and _copied_bytes(archive, sheets, sizes) > room:
            raise too_large


def _chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """They overlap, so that each tag is whole in one of them."""
    tail = b""
    with archive.open(name) as member:
        while chunk := member.read(1 << 20):
            yield tail + chunk
            tail = chunk[-200:]


def _count_cells(archive: zipfile.ZipFile, sheets: list[str], origin: str) -> int:
    """The cells in each sheet's rectangle, which ends at the last column and the last row that hold something."""
    cells = 0
    for sheet in sheets:
        columns, height = {b"A"}, 0
        for chunk in _chunks(archive, sheet):
            if last_row := _LAST_ROW.match(chunk):
                columns.update(_COLUMN.findall(chunk))
                height = max(height, int(last_row[1]))
        last_column = max(columns, key=_column_number)
        cells += _column_number(last_column) * height
        if cells > MAX_CELLS:
            raise InputError(
                f"{origin}: a sheet reaches to column {last_column.decode()} and row {height}, which takes the "
                f"workbook past {MAX_CELLS:,} cells. Delete stray cells outside the table, or save it as CSV."
            )
    return cells


def _column_number(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = number * 26 + letter - ord("A") + 1
    return number


def _shared_text_sizes(archive: zipfile.ZipFile) -> "array[int]":
    name = next((name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")), None)
    xml = archive.read(name) if name else b""
    starts = array("I", map(re.Match.start, _SHARED_TEXT.finditer(xml)))
    starts.append(len(xml))
    return array("I", (end - start for start, end in pairwise(starts)))


def _copied_bytes(archive: zipfile.ZipFile, sheets: list[str], sizes: "array[int]") -> int:
    uses = (_SHARED_TEXT_USE.findall(chunk) for sheet in sheets for chunk in _chunks(archive, sheet))
    return sum(sizes[index] for found in uses for index in map(int, found) if index < len(sizes))
