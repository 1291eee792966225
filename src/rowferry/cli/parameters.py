"""The arguments and options that commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rowferry.job.job import Job


def _absolute(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    return name if name is None or name == "-" else os.path.abspath(name)


PATH = click.Path(path_type=Path)
job_argument = click.argument("job_file", metavar="JOB", type=PATH)
input_option = click.option(
    "--input",
    "input_file",
    type=click.Path(allow_dash=True),
    callback=_absolute,
    help="Read this file, not the job's input.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on standard output.")


def load(job_file: Path, for_cluster: bool = False) -> "Job":
    if for_cluster:
        from rowferry.cluster.credentials import load_job

        return load_job(job_file)
    from rowferry.job.job import Job

    return Job.load(job_file)
