"""Ranges, cursors and the spelling of times, against simple models."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from email.utils import format_datetime
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rowferry.core.cursor import Position, ValueCursor, WindowCursor, rank
from rowferry.core.errors import ReadError
from rowferry.core.ranges import Ranges
from rowferry.core.reading import Page, Partition
from rowferry.core.times import parse_time, spell_like

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=HealthCheck)

spans = st.tuples(st.integers(0, 40), st.integers(0, 40))
zones = st.sampled_from([timezone(timedelta(minutes=minutes)) for minutes in (0, 330, -480)])
moments = st.datetimes(datetime(1990, 1, 1), datetime(2090, 1, 1), timezones=zones)
SPELLINGS = [  # each with its precision
    ("2024-03-10", timedelta(days=1)),
    ("2024-03-10T10:00", timedelta(minutes=1)),
    ("2024-03-10 10:00:00", timedelta(seconds=1)),
    ("2024-03-10T10:00:00Z", timedelta(seconds=1)),
    ("2024-03-10T10:00:00+05:30", timedelta(seconds=1)),
    ("2024-03-10 10:00:00-08", timedelta(seconds=1)),
    ("2024-03-10T10:00:00.123-0800", timedelta(milliseconds=1)),
    ("2024-03-10T10:00:00.123456000Z", timedelta(microseconds=1)),
    (format_datetime(datetime(2024, 3, 10, tzinfo=UTC), usegmt=True), timedelta(seconds=1)),
]
START = 1_700_000_000


def root():
    return Partition(stream="s", level=0, scope="s")


def numbers_in(ranges):
    return [number for start, stop in ranges for number in range(start, stop)]


def by_value(lookback=0):
    return ValueCursor(lambda rows: [row["at"] for row in rows], None, lookback)


@seeded
@given(st.lists(spans, max_size=12), spans)
def test_ranges_are_a_merged_set(added, within):
    ranges, model = Ranges(added), set(numbers_in(added))
    assert numbers_in(ranges) == sorted(model) == [number for number in range(-1, 42) if number in ranges]
    assert all(before[1] < after[0] for before, after in pairwise(ranges))
    assert numbers_in(ranges.gaps(*within)) == [number for number in range(*within) if number not in model]


@seeded
@given(moments, st.sampled_from(SPELLINGS))
def test_a_time_is_spelled_like_its_example_and_rounded_down(moment, spelling):
    example, precision = spelling
    text = spell_like(moment, example)
    assert timedelta(0) <= moment - parse_time(text) < precision
    assert [c.isdigit() for c in text] == [c.isdigit() for c in example]
    assert spell_like(parse_time(example), example) == example


@seeded
@given(moments, moments)
def test_times_rank_as_instants(one, other):
    assert (rank(one.isoformat()) < rank(other.isoformat())) == (one < other)


@pytest.mark.parametrize("value", ["03/04/2024", "4-Mar-2024", "2024-3-4", "2024/03/4", "March 4", True, [1], {}])
def test_a_value_with_no_certain_order_is_refused(value):
    with pytest.raises(ReadError, match="no certain order"):
        rank(value)


@pytest.mark.parametrize(
    ("value", "state"),
    [
        ("2024-03-10T00:02:00.500+05:30", "2024-03-09T23:57:00.500+05:30"),
        ("2024-03-10", "2024-03-09"),
        (START, START - 300),
        (START * 1000, (START - 300) * 1000),
        (f"{START}.000100", f"{START - 300}.000100"),
        (Decimal(f"{START}.25"), Decimal(f"{START - 300}.25")),
        ("0001-01-01T00:00:00Z", "0001-01-01T00:00:00Z"),
    ],
)
def test_lookback_keeps_the_cursors_spelling(value, state):
    assert by_value(300).state(Position(value)) == state


runs_of_pages = st.lists(
    st.tuples(st.lists(st.lists(st.none() | moments, max_size=3), max_size=3), moments), max_size=4
)


@seeded
@given(runs_of_pages)
def test_a_position_never_moves_back_nor_past_the_beginning_nor_past_every_row(runs):
    cursor, position, expected = by_value(), Position(), None
    for pages, began in runs:
        (partition,), position = cursor.plan(root(), position, 0)
        partition.began = began.replace(microsecond=0).timestamp()
        for page in pages:
            cursor.observe(partition, Page(rows=[{"at": at and at.isoformat()} for at in page]))
        position = cursor.close(partition, position)
        if read := [at for page in pages for at in page if at]:
            expected = max(filter(None, [expected, min(max(read), began.replace(microsecond=0))]))
        assert (position.value and parse_time(position.value)) == expected


@seeded
@given(st.integers(1, 20), st.integers(0, 30), st.lists(st.integers(0, 40), min_size=1, max_size=5), st.randoms())
def test_windows_cover_every_gap_and_nothing_settled(window, lookback, waits, chance):
    cursor, position, now, read = WindowCursor(START, window, lookback), Position(), START, set()
    for wait in waits:
        now += wait
        partitions, position = cursor.plan(root(), position, now)
        planned = numbers_in(partition.window for partition in partitions)
        assert len(planned) == len(set(planned))
        assert set(planned) | read == set(range(START, now))
        assert lookback or not read & set(planned)
        assert all((p.window[0] - START) // window == (p.window[1] - 1 - START) // window for p in partitions)
        for partition in chance.sample(partitions, chance.randint(0, len(partitions))):
            partition.began = now
            position = cursor.close(partition, position)
            read |= set(range(*partition.window))


@seeded
@given(st.integers(1, 20), st.integers(0, 30), st.lists(st.integers(0, 40), min_size=2, max_size=5), st.randoms())
def test_rows_are_remembered_for_as_long_as_their_window_may_be_read_again(window, lookback, waits, chance):
    cursor, position, now, marks, forgotten = WindowCursor(START, window, lookback), Position(), START, [], set()
    for wait in waits:
        now += wait
        partitions, position = cursor.plan(root(), position, now)
        assert not forgotten & set(numbers_in(partition.window for partition in partitions))
        for partition in chance.sample(partitions, chance.randint(0, len(partitions))):
            partition.began = now - chance.randint(0, 3)  # the server's clock may be behind
            marks.append(cursor.observe(partition, Page(rows=[]))[1])
            position = cursor.close(partition, position)
            forgotten |= set(numbers_in(mark for mark in marks if not cursor.remembers(mark, position)))
