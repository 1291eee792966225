"""Writes rows, which arrive as JSON lines, to a file or to standard output."""

import gzip
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from rowferry.core.errors import Halt, InputError, JobError
from rowferry.files.input_file import FORMATS, InputFile, format_of
from rowferry.files.read_parquet import import_pyarrow
from rowferry.files.standard_streams import is_closed
from rowferry.files.write_csv import write_csv
from rowferry.files.write_excel import write_excel
from rowferry.files.write_grid import Blocks, ExportGrid, Grid
from rowferry.files.write_parquet import write_parquet


def check_target(target: Path, *, append: bool) -> None:
    """Refuses, before any work is done, a file that could not be written at the end."""
    format = _format(target)
    if append and format not in ("csv", "tsv", "jsonl"):
        raise JobError(
            f"{target.name}: an incremental job, or `mode: append`, adds to its output, "
            f"which a {format} file does not allow. Write .csv or .jsonl, or a table."
        )
    if os.path.isdir(target):
        raise JobError(f"{target} is a folder. Name a file to write.")
    if format == "parquet":
        import_pyarrow()


def _format(target: Path) -> str:
    if format := format_of(target.name):
        return format
    extensions = ", ".join(f".{extension}" for extension in FORMATS)
    raise JobError(f"{target.name}: the name does not say which format to write. End it in one of: {extensions}.")


def stage_file(
    target: Path,
    temporary: Path,
    blocks: Blocks,
    *,
    columns: Sequence[str] = (),
    append: bool = False,
    for_people: bool = False,
) -> None:
    """Writes the whole new content of `target` into `temporary`. The caller syncs and renames it."""
    is_gzip = target.name.lower().endswith(".gz")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    with temporary.open("wb") as file, ExitStack() as stack:
        out: Any = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)) if is_gzip else file
        old = None
        if target.exists():
            shutil.copymode(target, temporary)
            if append:
                stream: Any = stack.enter_context(gzip.GzipFile(target) if is_gzip else target.open("rb"))
                old = InputFile(stream, target.name, _format(target))
        try:
            _write(out, _format(target), blocks, columns, for_people, old)
        except (InputError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise Halt(f"Cannot add to {target}; repair it or move it away, then resume. {error}") from None


def write_stdout(
    blocks: Blocks, *, columns: Sequence[str] = (), format: str = "jsonl", for_people: bool = False
) -> None:
    if is_closed(sys.stdout):
        raise Halt("Standard output is closed, so the rows have nowhere to go. Send it to a file or a pipe.")
    sys.stdout.flush()
    _write(sys.stdout.buffer, _format(Path(f"output.{format}")), blocks, columns, for_people, None)
    sys.stdout.buffer.flush()


def _write(
    out: IO[bytes], format: str, blocks: Blocks, columns: Sequence[str], for_people: bool, old: InputFile | None
) -> None:
    if format == "jsonl":
        out.writelines(_old_lines(old) if old else ())
        out.writelines(blocks())
    elif format == "json":
        _write_array(out, blocks())
    elif format == "parquet":
        write_parquet(out, blocks, columns, for_people=for_people)
    else:
        grid = ExportGrid(blocks, columns, is_csv=format != "xlsx") if for_people else Grid(blocks, columns)
        if format == "xlsx":
            write_excel(out, grid)
        else:
            write_csv(out, grid, format, old)


def _old_lines(old: InputFile) -> Iterator[bytes]:
    last = "\n"
    for _, piece in old.text():
        last = piece[-1:] or last
        yield piece.encode()
    yield b"" if last == "\n" else b"\n"


def _write_array(out: IO[bytes], blocks: Iterable[bytes]) -> None:
    before = b"\n"
    out.write(b"[")
    for block in filter(None, blocks):
        out.write(before + block.rstrip(b"\n").replace(b"\n", b",\n"))
        before = b",\n"
    out.write(b"\n]\n")
