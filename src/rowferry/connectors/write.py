"""Writes rows, which arrive as JSON lines, to a file or to standard output."""

import csv
import gzip
import io
import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from rowferry.connectors.input_file import FORMATS, InputFile, format_of
from rowferry.connectors.read_csv import parse
from rowferry.connectors.read_parquet import import_pyarrow
from rowferry.connectors.write_excel import write_excel
from rowferry.connectors.write_grid import Blocks, Grid, text_cells
from rowferry.connectors.write_parquet import write_parquet
from rowferry.core.errors import Halt, InputError, JobError

_SEPARATORS = {"csv": ",", "tsv": "\t"}


def check_target(target: Path, *, append: bool) -> None:
    """Refuses, before any work is done, a file that could not be written at the end."""
    format = _format(target)
    if append and format not in ("csv", "tsv", "jsonl"):
        raise JobError(
            f"{target.name}: an incremental job adds to its output, which a {format} file does not allow. "
            "Write .csv or .jsonl, or a table."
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
    """Writes the whole new content of `target` into `temporary`, durably. The caller renames it."""
    check_target(target, append=append)
    is_gzip = target.name.lower().endswith(".gz")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    with temporary.open("wb") as file:
        with ExitStack() as stack:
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
        file.flush()
        os.fsync(file.fileno())


def write_stdout(
    blocks: Blocks, *, columns: Sequence[str] = (), format: str = "jsonl", for_people: bool = False
) -> None:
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
    elif format == "xlsx":
        write_excel(out, Grid(blocks, columns, for_people=for_people))
    elif format == "parquet":
        write_parquet(out, Grid(blocks, columns, for_people=for_people))
    else:
        # Without the mark, Excel takes UTF-8 for the local code page.
        out.write(b"\xef\xbb\xbf" if for_people else b"")
        _write_csv(out, Grid(blocks, columns, for_people=for_people, is_csv=True), _SEPARATORS[format], old)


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


def _write_csv(out: IO[bytes], grid: Grid, separator: str, old: InputFile | None) -> None:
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
                writer.writerows(zip(*map(text_cells, columns), strict=True))
    finally:
        text.detach()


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
