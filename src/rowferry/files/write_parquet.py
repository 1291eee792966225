"""Writes Parquet, giving each column the narrowest type that loses nothing."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import IO, Any

from rowferry.files.read_parquet import import_pyarrow
from rowferry.files.write_grid import Blocks, ExportGrid, Grid, kind_of, texts, wider

_GROUP_BYTES = 8 << 20
_MAX_DIGITS = 38


class _Column:
    """What the values seen so far need."""

    def __init__(self) -> None:
        self.kind = "empty"
        self.whole_digits = 1
        self.scale = 0

    def observe(self, values: list[Any]) -> None:
        kind = kind_of(values)
        self.kind = wider(self.kind, kind)
        if kind == "integer":
            self.whole_digits = max(self.whole_digits, 19)
        elif kind == self.kind == "decimal":
            numbers = [Decimal(value) for value in values if value is not None]
            self.whole_digits = max(self.whole_digits, max(map(Decimal.adjusted, numbers)) + 1)
            self.scale = max(self.scale, -min(int(number.as_tuple().exponent) for number in numbers))

    def arrow_type(self, arrow: Any) -> Any:
        if self.kind == "decimal" and self.whole_digits + self.scale <= _MAX_DIGITS:
            return arrow.decimal128(_MAX_DIGITS, self.scale)
        return {"boolean": arrow.bool_(), "integer": arrow.int64()}.get(self.kind, arrow.string())


def write_parquet(out: IO[bytes], blocks: Blocks, first: Sequence[str], *, for_people: bool) -> None:
    arrow = import_pyarrow()
    needs: defaultdict[str, _Column] = defaultdict(_Column)
    # An export is all text, which is the type of a column that was never observed.
    grid = (
        ExportGrid(blocks, first)
        if for_people
        else Grid(blocks, first, lambda name, values: needs[name].observe(values))
    )
    types = [needs[name].arrow_type(arrow) for name in grid.names]
    schema = arrow.schema(zip(grid.header(grid.names), types, strict=True))
    with arrow.parquet.ParquetWriter(out, schema) as writer:
        group, size = [], 0
        for columns in grid.columns(grid.names):
            arrays = [_array(values, type_, arrow) for values, type_ in zip(columns, types, strict=True)]
            group.append(arrow.record_batch(arrays, schema=schema))
            size += group[-1].nbytes
            if size > _GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(arrow.Table.from_batches(group))


def _array(values: list[Any], type_: Any, arrow: Any) -> Any:
    if type_ == arrow.string():
        values = texts(values)
    elif arrow.types.is_decimal(type_):
        values = [None if value is None else Decimal(value) for value in values]
    return arrow.array(values, type_)
