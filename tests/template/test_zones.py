"""`date` and `strftime` with a zone."""

import json
from pathlib import Path

import pytest

from rowferry.core.errors import JobError, RowError
from rowferry.job.job import Job


def compiled(filters):
    expression = "{{ row.x | " + filters.replace("PARIS", "zone='Europe/Paris'") + " }}"
    return Job.from_data({"request": {"url": "https://api.example.test", "json": expression}}, "job", Path(), None)


def value(filters, cell, **row):
    return json.loads(compiled(filters).steps[0].build({"row": {"x": cell, **row}}).body)


@pytest.mark.parametrize(
    ("filters", "cell", "expected"),
    [
        ("date", "2024-01-10 09:00:00", "2024-01-10T09:00:00"),
        ("date(PARIS)", "2024-01-10 09:00:00", "2024-01-10T09:00:00+01:00"),
        ("date(PARIS)", "2024-07-10T09:00:00Z", "2024-07-10T11:00:00+02:00"),
        ("date(PARIS)", "Wed, 10 Jul 2024 09:00:00 GMT", "2024-07-10T11:00:00+02:00"),
        ("date(PARIS)", "2024-07-10", "2024-07-10"),
        ("date('%d/%m/%Y %H:%M', PARIS)", "10/07/2024 09:00", "2024-07-10T09:00:00+02:00"),
        ("date('%d/%m/%Y %H:%M %Z', PARIS)", "10/07/2024 09:00 UTC", "2024-07-10T11:00:00+02:00"),
        ("date(PARIS)", "2024-10-27T02:30", "2024-10-27T02:30:00+02:00"),
        ("date(PARIS)", "2024-10-27T01:30Z", "2024-10-27T02:30:00+01:00"),
        ("date(PARIS)", "2024-03-31T03:00", "2024-03-31T03:00:00+02:00"),
        ("date(PARIS) | epoch", "1970-01-01T01:00", 0),
        ("strftime('%d %H:%M')", "2024-07-10T23:00:00Z", "10 23:00"),
        ("strftime('%d %H:%M', PARIS)", "2024-07-10T23:00:00Z", "11 01:00"),
        ("strftime('%H:%M %z', PARIS)", "2024-07-10T23:00:00", "23:00 +0200"),
        ("strftime('%H:%M', PARIS)", 1_700_000_000, "23:13"),
        ("strftime('%s', PARIS)", "1970-01-02", "82800"),
        ("strftime('%d %H:%M', zone='America/Santiago')", "2024-09-08", "08 01:00"),
    ],
)
def test_a_time_is_read_in_the_zone_or_converted_to_it(filters, cell, expected):
    assert value(filters, cell) == expected


@pytest.mark.parametrize("filters", ["date(PARIS)", "strftime('%H', PARIS)"])
def test_a_time_that_the_clocks_skip_is_refused(filters):
    with pytest.raises(RowError, match="does not exist in Europe/Paris"):
        value(filters, "2024-03-31T02:30")


def test_a_time_beyond_the_calendar_is_the_rows_error():
    with pytest.raises(RowError):
        value("date(PARIS)", "9999-12-31T23:59:59Z")


@pytest.mark.parametrize("filters", ["date(zone='Europe/Pariss')", "strftime('%H', 'Europe/Pariss')"])
def test_a_misspelt_zone_is_the_jobs_error(filters):
    with pytest.raises(JobError, match="no time zone 'Europe/Pariss'.*Did you mean"):
        compiled(filters)


@pytest.mark.parametrize("name", ["Mars/Olympus", "Europe", "", "../UTC"])
def test_a_zone_may_come_from_the_row(name):
    assert value("date(zone=row.zone)", "2024-01-10T09:00", zone="Asia/Tokyo") == "2024-01-10T09:00:00+09:00"
    with pytest.raises(RowError, match="no time zone"):
        value("date(zone=row.zone)", "2024-01-10T09:00", zone=name)
