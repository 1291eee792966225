"""Joins a connector to a run, which learns its streams only when the connector has been asked."""

from pathlib import Path

from rowferry.airbyte.connector.progress import ConnectorCursor
from rowferry.airbyte.connector.source import ConnectorSource
from rowferry.core.errors import JobError
from rowferry.core.protocols import Level, Screen, Stream
from rowferry.core.reading import Page, Partition
from rowferry.core.rows import Block
from rowferry.files.write import check_target
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.run.outputs import check_table, is_file, target_of
from rowferry.state.home import Home


class _Naming:
    """Counts a stream that has no rows, so that it is in the summary and its old file is replaced."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def admit(self, page: Page, partition: Partition, lines: bytes | None) -> list[Block]:
        if page.stream and not page.rows:
            return [Block(stream=page.stream, size=0, lines=b"")]
        return self._screen.admit(page, partition, lines)

    def finish(self) -> list[Block]:
        return self._screen.finish()


def connector_stream(job: Job, plan: StreamPlan, screen: Screen, incremental: set[str]) -> Stream:
    """The names of the incremental streams are put in `incremental` as they are found."""
    appended: dict[Path, bool] = {}
    tables: dict[str, str] = {}

    def check(stream: str, is_incremental: bool) -> None:
        check_table(job, stream, tables)
        if is_incremental:
            incremental.add(stream)
        if is_file(job) and not job.steps:
            target = target_of(job, stream)
            check_target(target, append=is_incremental)
            if appended.setdefault(target, is_incremental) != is_incremental:
                raise JobError(
                    f"some streams would add to {target.name}, and others replace it. "
                    'Put "{{ stream }}" in output.file, or choose among them with input.airbyte.streams.'
                )

    assert plan.leaf.connector is not None
    source = ConnectorSource(job, plan.leaf.connector, Home.beside(job.folder), check)
    return Stream(plan.name, [Level(source)], ConnectorCursor(), _Naming(screen))
