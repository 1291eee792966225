"""Incremental reading: where each partition starts, what it has seen, and the position that it leaves."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.errors import ReadError, nearest
from rowferry.core.ranges import Ranges
from rowferry.core.reading import NEW_PASS, Page, Partition, id_field
from rowferry.core.times import from_epoch, has_zone, parse_time, spell_like
from rowferry.core.values import OMIT, Missing, Record, to_text

MAX_WINDOWS = 1_000_000

_TOO_GREAT = 10**40
_NUMBER = re.compile(r"-?\d{1,40}(\.\d+)?")
_SORTS_AS_TEXT = re.compile(r"(?!\d\d?[/.-]\w{1,3}[/.-]\d)\S+|\d{4}.*")
_SERIAL_NUMBER = re.compile(r"(?<=[-_/#.:])\d{1,11}$")
"""As in INV-999, which INV-1000 follows."""
_WESTMOST_SECONDS = 12 * 3600
_YEAR_2001 = 10**9
_UNPADDED_DATE = re.compile(r"\d{4}[/.-](\d[/.-]\d|\d\d[/.-]\d(?!\d))")


class Position(Struct, omit_defaults=True):
    """How far a scope has been read."""

    value: Any = None
    """The greatest cursor value, or an opaque token. For windows, the time before which lookback is done."""
    finished: list[tuple[int, int]] = []
    """The windows that have been read, merged, in epoch seconds."""
    kind: str = ""
    """The key of `incremental` that it was kept for."""
    floor: Any = None
    """The rows below this cursor value are no longer remembered, so they must not be read again."""
    reached: Any = None
    """The greatest cursor value that was read, where `value` is held back from it."""


def _claimed(position: Position, kind: str) -> Position:
    if position.kind not in ("", kind) and (position.value is not None or position.finished):
        raise ReadError(
            f"its position was kept for `incremental.{position.kind}`, and the job now has `{kind}`. "
            "Undo the change, or use `run --reread` to read everything again."
        )
    return replace(position, kind=kind)


def rank(value: Any) -> Any:
    """A cursor value as something that compares rightly: an instant, a number, or text."""
    if isinstance(value, str):
        if moment := parse_time(value):
            return moment
        if _NUMBER.fullmatch(value):
            return Decimal(value)
        if _SORTS_AS_TEXT.fullmatch(value) and not _UNPADDED_DATE.match(value):
            return _SERIAL_NUMBER.sub(lambda digits: digits[0].zfill(12), value)
    elif isinstance(value, int | Decimal) and not isinstance(value, bool) and -_TOO_GREAT < value < _TOO_GREAT:
        return value
    raise ReadError(f"the cursor value '{to_text(value)[:80]}' has no certain order. Convert it, as with date(FORMAT).")


def _extremes(values: list[Any]) -> list[Any]:
    """Values among which are the least and the greatest. UTC times of one length sort as text, unparsed."""
    if set(map(type, values)) == {str} and len(set(map(len, values))) == 1 and len(values[0]) > 10:
        shapes = set(map(itemgetter(10, -1), values))
        return [min(values), max(values)] if shapes == {("T", "Z")} else values
    return values


def _ticks_per_second(number: Decimal | int) -> int:
    return 10**9 if number > 10**17 else 10**6 if number > 10**14 else 1000 if number > 10**11 else 1


def _spelled(ranked: Any, example: Any) -> Any:
    if isinstance(ranked, datetime):
        return spell_like(ranked, example)
    return str(ranked) if isinstance(example, str) else ranked


def _no_later_than(value: Any, began: int) -> Any:
    """Rows change while we page, so a time later than the partition's beginning proves nothing."""
    ranked = rank(value)
    if isinstance(ranked, datetime):
        # A time with no zone may be a local one, and so lie up to twelve hours behind ours.
        latest = from_epoch(began if has_zone(value) else began - _WESTMOST_SECONDS)
        return _spelled(latest, value) if ranked > latest else value
    if isinstance(ranked, int | Decimal) and began < ranked / _ticks_per_second(ranked) < began + 86400:
        return _spelled(began * _ticks_per_second(ranked), value)
    return value


def _is_time(value: Any, began: int) -> bool:
    ranked = rank(value)
    if isinstance(ranked, int | Decimal):
        return _YEAR_2001 < ranked / _ticks_per_second(ranked) < began + 86400
    return isinstance(ranked, datetime)


def _is_span(mark: Any) -> bool:
    """A mark that is not was left before the job had windows, and its rows may lie in any."""
    return isinstance(mark, list | tuple) and list(map(type, mark)) == [int, int]


class Cursor:
    """Reads everything, every time. The subclasses remember."""

    incremental = False

    def plan(self, partition: Partition, position: Position, now: float) -> tuple[list[Partition], Position]:
        """The partitions that read what is new in this scope, and its position while they do."""
        return [partition], position

    def observe(self, partition: Partition, page: Page) -> tuple[list[int] | None, Any]:
        """Notes a page. Gives the indexes of the rows to keep (None for all), and a mark for `remembers`."""
        return None, None

    def halves(self, partition: Partition) -> list[Partition]:
        """Two that read what it would, or none if it cannot be split."""
        return []

    def close(self, partition: Partition, position: Position) -> Position:
        return position

    def remembers(self, mark: Any, position: Position) -> bool:
        """Whether a later run may read that page's rows again."""
        return False

    def overlaps(self, mark: Any, partition: Partition) -> bool:
        return True


class TokenCursor(Cursor):
    incremental = True

    def __init__(self, start: Any = None) -> None:
        self._start = start

    def plan(self, partition: Partition, position: Position, now: float) -> tuple[list[Partition], Position]:
        state = self._start if position.value is None else position.value
        return [replace(partition, state=state)], _claimed(position, "token")

    def observe(self, partition: Partition, page: Page) -> tuple[list[int] | None, Any]:
        if page.position is not None:
            partition.highest = page.position
        return None, partition.state if partition.highest is None else partition.highest

    def close(self, partition: Partition, position: Position) -> Position:
        return position if partition.highest is None else replace(position, value=partition.highest)

    def remembers(self, mark: Any, position: Position) -> bool:
        return bool(mark == position.value or position.value is None)


class ValueCursor(Cursor):
    incremental = True

    def __init__(
        self, read: Callable[[list[Record]], list[Any]], start: Any, lookback_seconds: float, is_paged: bool = False
    ) -> None:
        """`read` gives what the job's `cursor` comes to for each row. `is_paged` if rows can change between pages."""
        self._read, self._start, self._lookback = read, start, lookback_seconds
        self._is_paged, self._is_id = is_paged, False
        self.keeps_floor = True
        """Whether a lookback that has been made longer grows only as the position moves on."""
        self._is_proven = False

    def state(self, position: Position) -> Any:
        state = self._looking_back(position)
        if self.keeps_floor and position.floor is not None and rank(state) < rank(position.floor):
            return position.floor
        return state

    def _looking_back(self, position: Position) -> Any:
        if position.value is None or not self._lookback:
            return self._start if position.value is None else position.value
        ranked = rank(position.value)
        if isinstance(ranked, str):
            raise ReadError(
                f"`lookback` needs a time or a number, and the cursor is '{position.value[:80]}'. Remove it."
            )
        if isinstance(ranked, datetime):
            with suppress(OverflowError):
                return _spelled(ranked - timedelta(seconds=self._lookback), position.value)
            return position.value  # the year 1, which some servers give for "never"
        return _spelled(ranked - math.ceil(self._lookback * _ticks_per_second(ranked)), position.value)

    def plan(self, partition: Partition, position: Position, now: float) -> tuple[list[Partition], Position]:
        position = _claimed(position, "cursor")
        return [replace(partition, state=self.state(position), highest=position.value)], position

    def observe(self, partition: Partition, page: Page) -> tuple[list[int] | None, Any]:
        values = self.values(page.rows)
        if not (self._is_proven or partition.from_start is False):
            self._prove(page.rows)
        ranks = {value: rank(value) for value in _extremes(values) if value is not None}
        if not ranks:
            return None, None
        keep = None
        if self._is_paged and (name := id_field(page.rows)):
            self._is_id = values[0] == page.rows[0][name] and values[-1] == page.rows[-1].get(name)
        try:
            top = max(ranks, key=ranks.__getitem__)
            if partition.highest is None or ranks[top] > rank(partition.highest):
                self.state(Position(top))  # fails now, while that can still fail just this partition
                partition.highest = top
            least = min(ranks.values())
            self._note_order(partition, least, top)
            # A server that filters coarsely, or not at all, brings rows from before the position again.
            if partition.state not in (None, self._start) and least < rank(partition.state):
                keep = self._not_behind(values, partition.state)
        except TypeError:
            why = "the cursor's values are not all times, all numbers or all text"
            raise ReadError(f"{why}. Convert them, or use `run --reread` if the cursor changed.") from None
        return keep, None if None in values else top

    def values(self, rows: list[Record]) -> list[Any]:
        """Each row's cursor value, or None."""
        return [
            None if not value and (value == "" or isinstance(value, Missing)) else value for value in self._read(rows)
        ]

    def _prove(self, rows: list[Record]) -> None:
        """A misspelt cursor would never move, and every run would read everything."""
        found = self._read(rows)
        self._is_proven = any(value is OMIT or not isinstance(value, Missing) for value in found)
        if rows and not self._is_proven:
            wanted = str(found[0].missing_name)
            raise ReadError(
                f"no row of the page has '{wanted}', which `incremental.cursor` names.{nearest(wanted, rows[0])} "
                f"The fields are: {', '.join(rows[0])[:300]}. If rows may lack it, add `| default(none)`."
            )

    def _note_order(self, partition: Partition, least: Any, top: Any) -> None:
        if partition.top is not None and least < rank(partition.top):
            partition.is_ascending = False
        if partition.top is None:
            partition.first_top = top
        if partition.top is None or rank(top) > rank(partition.top):
            partition.top = top

    def _not_behind(self, values: list[Any], state: Any) -> list[int]:
        floor = rank(state)
        keep = [index for index, value in enumerate(values) if value is None or rank(value) >= floor]
        for value in values if isinstance(floor, str) else ():
            if value is not None and len(value) > len(state) and rank(value) < floor:
                raise ReadError(
                    f"the cursor value '{value[:80]}' is longer than the position, '{state[:80]}', and sorts before it "
                    "as text. Give `incremental.cursor` its number alone, as with `| replace('INV', '') | int`."
                )
        return keep

    def close(self, partition: Partition, position: Position) -> Position:
        if partition.highest is None:
            return position
        value = _no_later_than(partition.highest, math.floor(partition.began or 0))
        # A row that was edited while nobody read cannot be seen to come twice.
        if partition.was_resumed and value is not partition.highest:
            return position
        if self._may_have_passed_a_row(partition):
            # No clock says when the pass began, but these values were there by then.
            earlier = [each for each in (partition.first_top, position.reached) if each is not None]
            position = replace(position, reached=value)
            value = min(value, max(earlier, key=rank), key=rank)
        if partition.has_shifted:
            if not partition.is_ascending:
                return position
            value = min(value, partition.shifted_at, key=rank)  # whatever slipped through stood after that row
        is_further = position.value is None or rank(value) > rank(position.value)
        position = replace(position, value=value) if is_further else position
        state = self.state(position)
        return replace(position, floor=None if state == self._start else state)

    def _may_have_passed_a_row(self, partition: Partition) -> bool:
        """A serial number goes to a row on a page that was read, and then a greater one to a row on a later page."""
        if not self._is_paged or partition.first_top is None or (self._is_id and partition.is_ascending):
            return False
        return not _is_time(partition.highest, math.floor(partition.began or 0))

    def remembers(self, mark: Any, position: Position) -> bool:
        state = self.state(position)
        if mark is None or state == self._start:  # then no row is dropped for being older
            return True
        try:
            return bool(rank(mark) >= rank(state))
        except (TypeError, ReadError):  # left by the job as it was before an edit
            return False


class WindowCursor(Cursor):
    incremental = True

    def __init__(self, start: Any, window_seconds: float, lookback_seconds: float) -> None:
        ranked = rank(start)
        if isinstance(ranked, str):
            raise ReadError(f"'{start}' is not a time. Write one such as 2024-01-01T00:00:00Z.")
        self._example = f"{start}T00:00:00Z" if isinstance(ranked, datetime) and len(start) == 10 else start
        self._ticks = None if isinstance(ranked, datetime) else _ticks_per_second(ranked)
        self._start = self._seconds(start)
        self._window, self._lookback = int(window_seconds), math.ceil(lookback_seconds)

    def _seconds(self, bound: Any) -> int:
        ranked = rank(bound)
        return math.floor(ranked.timestamp() if isinstance(ranked, datetime) else ranked / _ticks_per_second(ranked))

    def _bound(self, seconds: int) -> Any:
        return _spelled(from_epoch(seconds) if self._ticks is None else seconds * self._ticks, self._example)

    def _settled_before(self, position: Position) -> int:
        latest = position.finished[-1][1] - self._lookback if position.finished else self._start
        return max(latest, position.value or self._start)

    def _windows(self, finished: Ranges, end: int) -> Iterator[tuple[Any, Any]]:
        if (end - self._start) // self._window > MAX_WINDOWS:
            raise ReadError(f"that would be more than {MAX_WINDOWS:,} windows. Use a longer `window`.")
        for low, high in finished.gaps(self._start, end):
            # On one grid, a window that is planned again is the same partition, and never overlaps one that waits.
            for start in range(low - (low - self._start) % self._window, high, self._window):
                first, last = self._bound(max(start, low)), self._bound(min(start + self._window, high))
                if first != last:
                    yield first, last

    def plan(self, partition: Partition, position: Position, now: float) -> tuple[list[Partition], Position]:
        position = _claimed(position, "window")
        cut = self._settled_before(position)
        finished = Ranges((low, min(high, cut)) for low, high in position.finished)
        planned = [replace(partition, window=each, state=each[0]) for each in self._windows(finished, math.floor(now))]
        return planned, replace(position, value=cut, finished=list(finished))

    def halves(self, partition: Partition) -> list[Partition]:
        start, end = self._range(partition)
        bounds = [self._bound(each) for each in (start, (start + end) // 2, end)]
        if len(set(bounds)) < 3:
            return []
        fresh = replace(partition, splits=partition.splits + 1, began=None, **NEW_PASS)
        return [replace(fresh, window=window, state=window[0]) for window in pairwise(bounds)]

    def _range(self, partition: Partition) -> tuple[int, int]:
        assert partition.window is not None
        return self._seconds(partition.window[0]), self._seconds(partition.window[1])

    def observe(self, partition: Partition, page: Page) -> tuple[list[int] | None, Any]:
        return None, self._range(partition)

    def close(self, partition: Partition, position: Position) -> Position:
        if partition.has_shifted:
            return position
        start, end = self._range(partition)
        finished = Ranges(position.finished)
        finished.add(start, min(end, math.floor(partition.began or end)))
        return replace(position, finished=list(finished))

    def remembers(self, mark: Any, position: Position) -> bool:
        if not _is_span(mark):
            return True
        return mark[1] > self._settled_before(position) or any(Ranges(position.finished).gaps(*mark))

    def overlaps(self, mark: Any, partition: Partition) -> bool:
        start, end = self._range(partition)
        return not _is_span(mark) or bool(mark[0] < end and start < mark[1])
