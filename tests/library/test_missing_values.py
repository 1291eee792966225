"""pandas' missing values are null. These stand in for them, as pandas is no dependency."""

from datetime import datetime

import rowferry


class Time(datetime):
    pass


class NotATime(datetime):
    def __ne__(self, other):
        return True


class NAType:
    pass


def test_missing_values_are_null(work):
    job = work.job({"output": {"file": "out.jsonl"}})
    rowferry.run(job, rows=[{"gone": NotATime(1, 1, 1), "list": [NAType()], "at": Time(2024, 5, 1)}])
    assert work.jsonl("out.jsonl") == [{"gone": None, "list": [None], "at": "2024-05-01T00:00:00"}]
