"""Rows that come from the caller's own Python objects."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from datetime import datetime
from typing import Any, Protocol, runtime_checkable

import msgspec

from rowferry.core.errors import InputError, ReadError
from rowferry.core.json_limits import TOO_DEEP, is_too_deep
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page, Partition
from rowferry.core.values import Spelled, from_json
from rowferry.engine.sources import BlockingSource
from rowferry.run.inputs import StandIn

PAGE_SIZE = PAGE_ROWS // 2
MAX_ROW_BYTES = 64 << 20

Frozen = bytes | str
"""A row as JSON, or why it has none."""


@runtime_checkable
class Source(Protocol):
    """Rows in partitions, which are read side by side in threads and resumed one by one."""

    def partitions(self) -> Iterable[Any]:
        """A JSON-like value for each partition, such as a day or a range of ids."""

    def read(self, partition: Any) -> Iterable[Mapping[str, Any]]: ...


def _is_missing(value: Any) -> bool:
    """pandas' NA, or its NaT, which is a time that is unequal to itself."""
    if isinstance(value, datetime):
        return value != value
    return type(value).__name__ == "NAType"


def _simplify(value: Any) -> Any:
    if _is_missing(value):
        return None
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, Spelled):
        return msgspec.Raw(value.text)
    for kind, plain in ((str, str.__str__), (float, float), (int, int)):  # subclasses, which msgspec refuses
        if isinstance(value, kind):
            return plain(value)
    for method in ("tolist", "isoformat"):  # NumPy's values, and pandas' times
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")


_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_simplify).encode


def page_of(items: list[Frozen]) -> Page:
    """The rows as JSON would carry them, so that they mean the same before and after the spool."""
    page = Page(rows=[])
    for index, item in enumerate(items):
        try:
            row = from_json(item) if isinstance(item, bytes) else None
        except msgspec.DecodeError:
            row, item = None, "a number is out of range, or is not finite. Convert it to text."
        if not isinstance(row, dict):
            page.faults[index] = item if isinstance(item, str) else "a row must be a mapping of column names to values."
        page.rows.append(row if isinstance(row, dict) else {})
    return page


def frozen(row: Any) -> Frozen:
    """It is taken at once: a generator may reuse its dict."""
    try:
        json = _encode(row._asdict() if isinstance(row, tuple) and hasattr(row, "_asdict") else row)
    except RecursionError:
        return f"values are {TOO_DEEP}, or hold themselves. Flatten them."
    except (TypeError, ValueError, OverflowError) as error:
        return f"{error}. Convert it to text or a number."
    if len(json) > MAX_ROW_BYTES:
        return f"the row is over {MAX_ROW_BYTES >> 20} MB as JSON. Leave its largest values out."
    return f"values are {TOO_DEEP}. Flatten them." if is_too_deep(json) else json


def take_page(items: Iterator[Frozen]) -> list[Frozen]:
    some, size = [], 0
    for item in items:
        some.append(item)
        size += len(item)
        if len(some) == PAGE_SIZE or size > PAGE_BYTES:
            break
    return some


async def take_page_async(rows: AsyncIterator[Any]) -> list[Frozen]:
    some, size = [], 0
    async for row in rows:
        some.append(item := frozen(row))
        size += len(item)
        if len(some) == PAGE_SIZE or size > PAGE_BYTES:
            break
    return some


def frozen_rows(rows: Iterable[Any]) -> Iterator[Frozen]:
    """Each row, frozen. A database cursor's tuples take the names of its columns."""
    names = [column[0] for column in getattr(rows, "description", None) or ()] if hasattr(rows, "fetchone") else []
    if len(set(names)) < len(names):
        raise InputError(f"The query's columns are {', '.join(names)}. Give each a name of its own, with AS.")
    if names:
        rows = (dict(zip(names, row, strict=True)) if type(row) is tuple else row for row in rows)
    return map(frozen, rows)


class PulledRows:
    """Asks for each page in the caller's own thread, to which a database cursor, say, may be bound."""

    def __init__(self, next_rows: Callable[[], "Future[list[Frozen]]"]) -> None:
        self._next_rows = next_rows

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        number = 1
        while True:
            try:
                items = await asyncio.wrap_future(self._next_rows())
            except Exception as error:
                raise InputError(f"The rows raised {error!r}, so nothing was sent.") from error
            if not items:
                return
            page = page_of(items)
            page.numbers = range(number, number := number + len(items))
            yield page


def from_source(source: Source) -> StandIn:
    def pages(produce: Callable[[], Iterable[Any]], pack: Callable[[list[Frozen]], Page]) -> Iterator[Page]:
        try:
            items = frozen_rows(produce())
            while some := take_page(items):
                yield pack(some)
        except Exception as error:
            raise ReadError(repr(error)) from error

    def listed(items: list[Frozen]) -> Page:
        if problems := [item for item in items if isinstance(item, str)]:
            raise ValueError(problems[0])
        return Page(rows=[from_json(item) for item in items])

    return StandIn(
        levels=[
            BlockingSource(lambda _: pages(source.partitions, listed)),
            BlockingSource(lambda partition: pages(lambda: source.read(partition.parent), page_of)),
        ],
        whole=False,
    )
