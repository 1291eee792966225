"""Finds input files, and reads them as pages of rows."""

import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rowferry.core.errors import InputError, JobError, nearest
from rowferry.core.reading import Page
from rowferry.files.export_cells import restore
from rowferry.files.input_file import FORMATS, InputFile, format_of
from rowferry.files.read_csv import read_csv
from rowferry.files.read_excel import read_excel
from rowferry.files.read_json import read_json, read_json_lines
from rowferry.files.read_parquet import read_parquet
from rowferry.files.unpack import first_bytes, unpacked

_READERS = {
    "csv": read_csv,
    "tsv": read_csv,
    "jsonl": read_json_lines,
    "json": read_json,
    "xlsx": read_excel,
    "parquet": read_parquet,
}
_SIGNATURES = {b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx", b"PAR1\x15": "parquet"}


def find_files(pattern: str, base: Path) -> list[Path]:
    """The file that `pattern` names or, failing that, the files that it matches as a glob."""
    pattern = os.path.expanduser(pattern)
    path = base / pattern
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a file in it, or several with a pattern such as '*.csv'.")
    if os.path.exists(path):
        return [path]
    matches = (base / match for match in glob.glob(pattern, root_dir=base, recursive=True))
    # Excel keeps a lock file, ~$name.xlsx, beside a workbook that is open.
    if found := sorted(match for match in matches if match.is_file() and not match.name.startswith("~$")):
        return found
    problem = "No file matches" if "*" in pattern else "There is no file"
    hint = nearest(path.name, glob.glob("*", root_dir=path.parent))
    raise InputError(f"{problem} {path}.{hint or ' Check the name and the folder.'}")


def read_files(
    paths: list[Path] | None,
    *,
    wanted: Sequence[str],
    optional: Sequence[str] = (),
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    sheet: str | int | None = None,
    columns: Sequence[str] = (),
    records: Callable[[Any], Any] | None = None,
    uses_whole_row: bool = True,
    may_be_empty_export: bool = False,
) -> Iterator[Page]:
    """The rows of the files, or of standard input for None, numbered on from one file to the next.

    The job needs the `wanted` columns and may use the `optional` ones. Their names tell where the header is.
    """
    last_number = 0
    for path, origin in _origins(paths):
        numbers_before = last_number
        try:
            with _open(path) as packed, unpacked(packed, origin) as (stream, name):
                chosen = _choose_format(stream, origin, name, format)
                if records and chosen != "json":
                    raise JobError(f"`input.records` is for a .json file, and {origin} is {chosen}. Remove it.")
                file = InputFile(stream, origin, chosen, wanted, optional, encoding, delimiter, sheet, columns, records)
                file.uses_whole_row = uses_whole_row
                # In any other format, an export of no rows has a header or brackets.
                file.may_be_empty = may_be_empty_export and chosen == "jsonl"
                for page in _READERS[chosen](file):
                    if page.numbers is None:
                        page.numbers = range(last_number + 1, last_number + 1 + len(page.rows))
                    elif numbers_before:
                        page.numbers = [numbers_before + number for number in page.numbers]
                    last_number = page.numbers[-1]
                    page.origin, page.unit = origin, file.unit
                    yield restore(page)
        except OSError as error:
            raise InputError(f"{origin} cannot be read: {error.strerror or error}.") from None


def _origins(paths: list[Path] | None) -> Sequence[tuple[Path | None, str]]:
    """Each file with the shortest name that tells it from the others."""
    if not paths:
        return [(None, "standard input")] if paths is None else []
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    names = (str(path.absolute().relative_to(shared)) for path in paths)
    return [(path, os.fsencode(name).decode(errors="replace")) for path, name in zip(paths, names, strict=True)]


def _open(path: Path | None) -> IO[bytes]:
    # Not sys.stdin itself: a thread that is blocked in reading that makes Python abort when it exits.
    return open(path or 0, "rb", closefd=path is not None)


def _format_by_name(name: str) -> str | None:
    return "csv" if name.lower().endswith(".txt") else format_of(name)


def _choose_format(stream: IO[bytes], origin: str, name: str, asked: str | None) -> str:
    choices = ", ".join(_READERS)
    if asked is not None and asked.lower() not in FORMATS:
        raise JobError(f"`input.format` cannot be '{asked}'. Use one of: {choices}.")
    start = first_bytes(stream)
    certain = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None)
    if chosen := certain or (FORMATS[asked.lower()] if asked else _format_by_name(name)):
        return chosen
    raise InputError(f"The format of {origin} is not known. Set `input.format` to one of: {choices}.")
