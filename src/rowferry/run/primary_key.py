"""The primary key that a connector declares, by which a job with no key of its own upserts a stream's table.

It is kept in the store, because a resumed run loads rows before the connector has been asked again.
"""

from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.state.database import Statement
from rowferry.state.store import Store, setting


def keeping_primary_key(stream: str, fields: list[str]) -> Statement:
    return setting(f"primary key {stream}", fields or None)


def primary_key_of(job: Job, store: Store, stream: str) -> list[str]:
    """The output's columns that hold it. Empty if the stream's table does not go by it."""
    leaf = job.plan_of(stream).leaf
    if not leaf.connector or leaf.key_expression:
        return []
    if job.steps or not job.output_database or targets.mode_of(job) == "append":
        return []
    columns = []
    for field in store.facet(f"primary key {stream}", list[str]) or ():
        column = _column_holding(job, field)
        if column is None:
            return []
        columns.append(column)
    return columns


def _column_holding(job: Job, field: str) -> str | None:
    assert job.spec.output is not None
    keeps_input = job.spec.output.keep_input or not job.columns
    if keeps_input and field not in job.columns:
        return field
    for name, column in job.column_expressions.items():
        if column.only_path == ("row", field):
            return name
    return None
