"""Reads Parquet, a few rows at a time."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from rowferry.connectors.input_file import InputFile
from rowferry.connectors.plain_values import plain_column, row_maker
from rowferry.connectors.read_header import spell_columns
from rowferry.core.errors import InputError, missing_extra
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page


def import_pyarrow() -> Any:
    # Arrow's own allocator keeps 40 MB more, and is no faster here. Only this setting reaches all of Arrow.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Parquet", "parquet") from None
    return pyarrow


def read_parquet(file: InputFile) -> Iterator[Page]:
    arrow = import_pyarrow()
    with file.seekable() as stream:
        try:
            parquet = arrow.parquet.ParquetFile(stream, buffer_size=PAGE_BYTES, pre_buffer=False)
            written = parquet.schema_arrow.names
            names = spell_columns(written, file, file.origin) if written else []
            make_rows = row_maker({name: place for place, name in enumerate(names)})
            first = 1
            for batch in parquet.iter_batches(_rows_per_page(parquet.metadata), use_threads=False):
                columns = [_values(column, arrow) for column in batch.columns]
                if rows := make_rows(zip(*columns, strict=True)):
                    yield Page(rows=rows, columns=names, lines=range(first, first + len(rows)))
                    first += len(rows)
        except (arrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            raise InputError(f"{file.origin} cannot be read as Parquet ({error}). Export it again.") from None


def _rows_per_page(metadata: Any) -> int:
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return int(max(1, min(PAGE_ROWS, PAGE_BYTES * metadata.num_rows // max(size, 1))))


def _values(column: Any, arrow: Any) -> Sequence[Any]:
    kind = column.type
    if arrow.types.is_float32(kind):
        # By way of text, or 0.1 would become 0.10000000149011612.
        column = column.cast(arrow.string()).cast(arrow.float64())
    elif arrow.types.is_timestamp(kind) and kind.unit == "ns":
        try:
            column = column.cast(arrow.timestamp("us", kind.tz))
        except arrow.ArrowInvalid:  # Python's datetime has no room for nanoseconds.
            return [text and text.replace(" ", "T") for text in column.cast(arrow.string()).to_pylist()]
    return plain_column(column.to_pylist(maps_as_pydicts="strict") if "map<" in str(kind) else column.to_pylist())
