"""After ids were loaded into a serial column, says how to move its sequence past them.

The sequence is the application's, and a change to it cannot be rolled back, so it is left to the user.
"""

from contextlib import closing, suppress

from rowferry.cli.terminal import say
from rowferry.core.errors import RowferryError
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.summary import Summary


def advise_on_sequences(job: Job, summary: Summary) -> None:
    is_postgres = job.output_database.lower().startswith("postgres")
    if not is_postgres or not summary.succeeded or summary.state == "forced":
        return
    repairs = []
    with suppress(RowferryError):  # The run has ended, and advice must not change how.
        for stream in summary.streams or [plan.name for plan in job.streams]:
            with closing(targets.open_table(job, stream)) as table:
                repairs += table.sequence_repairs()
    if repairs:
        heading = "The table holds ids that its sequence has yet to give. Before anything else adds rows, run:"
        say("\n  ".join([heading, *dict.fromkeys(repairs)]))
