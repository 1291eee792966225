"""Reads Parquet, a few rows at a time."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from rowferry.core.errors import InputError, missing_extra
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.core.values import Record
from rowferry.files.input_file import InputFile, seekable
from rowferry.files.plain_values import plain_column, row_maker, rows_per_page
from rowferry.files.read_header import spell_columns
from rowferry.files.read_parquet_int96 import int96_places, with_nanoseconds

_SAMPLE_ROWS = 16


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
    with seekable(file.stream) as stream:
        try:
            open_parquet = partial(arrow.parquet.ParquetFile, stream, buffer_size=PAGE_BYTES, pre_buffer=False)
            yield from _pages(open_parquet, file, arrow)
        except (arrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
            raise InputError(f"{file.origin} cannot be read as Parquet ({error}). Export it again.") from None


def _pages(open_parquet: Callable[..., Any], file: InputFile, arrow: Any) -> Iterator[Page]:
    parquet = open_parquet(coerce_int96_timestamp_unit="us")
    old_times = int96_places(parquet)
    written = parquet.schema_arrow.names
    names = spell_columns(written, file, file.origin) if written else []
    if names.count("") > 1:
        raise InputError(f"{file.origin} has several columns with no name. Name them, and export it again.")
    make_rows = row_maker({name: place for place, name in enumerate(names)})

    def batches(size: int) -> Iterator[list[Record]]:
        counts = {place: _nanosecond_counts(open_parquet(), written[place], size, arrow) for place in old_times}
        for batch in parquet.iter_batches(size, use_threads=False):
            columns = [_values(column, arrow, counts.get(place)) for place, column in enumerate(batch.columns)]
            if rows := make_rows(zip(*columns, strict=True)):
                yield rows

    page_rows = _rows_per_page_as_stored(parquet.metadata)
    # A text that repeats is stored once, so rows can be far larger than the file says.
    if sample := next(batches(min(page_rows, _SAMPLE_ROWS)), None):
        first = 1
        for rows in batches(min(page_rows, rows_per_page(sample))):
            yield Page(rows=rows, columns=names, lines=range(first, first + len(rows)))
            first += len(rows)


def _rows_per_page_as_stored(metadata: Any) -> int:
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return int(max(1, min(PAGE_ROWS, PAGE_BYTES * metadata.num_rows // max(size, 1))))


def _nanosecond_counts(parquet: Any, name: str, size: int, arrow: Any) -> Iterator[Any]:
    for batch in parquet.iter_batches(size, columns=[name], use_threads=False):
        column = batch.column(0)
        kind = _replace_type(column.type, lambda leaf: str(leaf).startswith("timestamp[ns"), arrow.int64(), arrow)
        yield from _as_list(column.cast(kind))


def _values(column: Any, arrow: Any, nanosecond_counts: Iterator[Any] | None) -> Sequence[Any]:
    kind = column.type
    if "float" in str(kind):
        # By way of text, or 0.1 would become 0.10000000149011612.
        for step in (arrow.string(), arrow.float64()):
            column = column.cast(_replace_type(kind, arrow.types.is_float32, step, arrow))
    elif arrow.types.is_timestamp(kind) and kind.unit == "ns":
        try:
            column = column.cast(arrow.timestamp("us", kind.tz))
        except arrow.ArrowInvalid:  # Python's datetime has no room for nanoseconds.
            return [text and _iso_time(text) for text in column.cast(arrow.string()).to_pylist()]
    values = _as_list(column)
    if nanosecond_counts is not None:
        values = list(map(with_nanoseconds, values, nanosecond_counts))
    return plain_column(values)


def _as_list(column: Any) -> Any:
    return column.to_pylist(maps_as_pydicts="strict") if "map<" in str(column.type) else column.to_pylist()


def _replace_type(kind: Any, is_old: Callable[[Any], bool], new: Any, arrow: Any) -> Any:
    types = arrow.types
    if types.is_struct(kind):
        return arrow.struct([field.with_type(_replace_type(field.type, is_old, new, arrow)) for field in kind])
    if types.is_map(kind):
        return arrow.map_(kind.key_type, _replace_type(kind.item_type, is_old, new, arrow))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return arrow.large_list(_replace_type(kind.value_type, is_old, new, arrow))
    return new if is_old(kind) else kind


def _iso_time(text: str) -> str:
    """Arrow's spelling of a time, changed to Python's."""
    return re.sub(r"([-+]\d\d)(\d\d)$", r"\1:\2", text.replace(" ", "T").replace("Z", "+00:00"))
