"""The job's output files and tables: their names, and what can be told of them before a run."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rowferry.core.errors import JobError
from rowferry.job.job import Job
from rowferry.run.inputs import Inputs

if TYPE_CHECKING:
    from rowferry.sql.table import Table

STDOUT = "-"


def is_file(job: Job) -> bool:
    return job.spec.output is not None and job.spec.output.file not in (None, STDOUT)


def is_stored(job: Job) -> bool:
    """Whether the job has a file or a table to write."""
    return is_file(job) or bool(job.output_database)


def mode_of(job: Job) -> str | None:
    return job.spec.output.mode if job.spec.output else None


def file_of(job: Job, stream: str) -> Path:
    if "stream" in job.output_names and (Path(stream).name != stream or stream == ".."):
        raise JobError(f"The stream '{stream}' cannot be part of a file's name. Write to a table instead.")
    return (job.folder / os.path.expanduser(job.output_target(stream))).resolve()


def shared_target_of(job: Job, stream: str) -> str:
    """What jobs in any folder know it by."""
    if not job.output_database:
        return str(file_of(job, stream))
    if job.output_database.startswith("sqlite"):
        database = (job.folder / os.path.expanduser(job.output_database.partition(":///")[2])).resolve()
        return f"{database} {job.output_target(stream).lower()}"
    return f"{job.target_of(stream)} {job.output_database.partition('search_path')[2]}"


def has_rows(job: Job, stream: str) -> bool:
    if job.output_database:
        with closing(open_table(job, stream)) as table:
            return table.has_rows()
    file = file_of(job, stream)
    return file.is_file() and file.stat().st_size > 0


def open_table(job: Job, stream: str, primary_key: Sequence[str] = ()) -> "Table":
    from rowferry.sql.key import key_parts
    from rowferry.sql.table import Table

    plan, output = job.plan_of(stream), job.spec.output
    assert output is not None
    key = plan.leaf.key_expression
    parts = key_parts(key, job.column_expressions, output.keep_input or not output.columns) if key else []
    return Table(job.output_database, job.folder, job.output_target(stream), job.key_column(plan), parts, primary_key)


class TargetChecks:
    """Refuses, before any work is done, an output that cannot be written or that streams would spoil together."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._job = inputs, inputs.job
        self._first_streams: dict[str, str] = {}
        self._appended: dict[Path, bool] = {}

    def check_job(self) -> None:
        job, inputs = self._job, self._inputs
        if mode_of(job) == "replace" and inputs.stand_in.file:
            raise JobError("`output.mode: replace` would leave only the rows of --input. Correct the job's own input.")
        for plan in job.streams:
            self.check_stream(plan.name, plan.leaf.spec.incremental is not None)

    def check_stream(self, stream: str, is_incremental: bool) -> None:
        job = self._job
        if is_incremental and mode_of(job) == "replace":
            raise JobError(
                f"'{stream}' is incremental, so `output.mode: replace` would drop its older rows. Remove it."
            )
        if job.output_database:
            self._check_table(stream)
        elif is_file(job):
            self._check_file(stream, mode_of(job) == "append" or (is_incremental and not job.steps))

    def _check_table(self, stream: str) -> None:
        job = self._job
        other = self._first_streams.setdefault(job.target_of(stream), stream)
        if other == stream or (self._inputs.has_connector and other == job.streams[0].name):
            self._first_streams[job.target_of(stream)] = stream
            return
        shared = f"the streams '{other}' and '{stream}' would share the table '{job.output_target(other)}'"
        if mode_of(job) == "replace":
            raise job.document.error(("output", "mode"), f"{shared}. Put {{{{ stream }}}} in `table`.")
        # A key tells rows apart within one stream only.
        keys = [job.plan_of(name).leaf.key_expression for name in (other, stream)]
        if any(keys) and not all(key and "stream" in key.names for key in keys):
            raise job.document.error(
                ("output",),
                f"{shared}, and replace each other's rows. Put {{{{ stream }}}} in `table`, for names that differ in "
                'more than case, or `stream` in every key, as in key: "[stream, row.id]".',
            )

    def _check_file(self, stream: str, append: bool) -> None:
        from rowferry.files.write import check_target

        job, inputs, file = self._job, self._inputs, file_of(self._job, stream)
        check_target(file, append=append)
        stands_for_others = inputs.has_connector and stream == job.streams[0].name
        if not stands_for_others and self._appended.setdefault(file, append) != append:
            advice = ", or choose among them with input.airbyte.streams" if inputs.has_connector else ""
            why = "an incremental stream adds to its file, and any other replaces it."
            raise job.document.error(("output", "file"), f"{why} Put {{{{ stream }}}} in the name{advice}.")
        levels = [level for plan in job.streams for level in plan.levels if level.file or inputs.stand_in.file]
        read = {path.resolve() for level in levels for path in inputs.paths(level) or ()}
        if file in read or (job.path and file == job.path.resolve()):
            raise job.document.error(
                ("output", "file"), f"{file.name} is also read by this job. Write to another file."
            )


def check_corrections(job: Job) -> None:
    from rowferry.files.write import check_target

    file = file_of(job, job.streams[0].name)
    try:
        check_target(file, append=file.exists())
    except JobError:
        raise JobError(
            f"These exported rows would replace the others in {file.name}, which cannot be added to. "
            "Correct them in the job's own input, and run the job again."
        ) from None
