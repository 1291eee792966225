"""Where a run's rows come from: the job's own input, or rows that stand in for it."""

from pathlib import Path

import xxhash
from msgspec import Struct

from rowferry.core.errors import InputError, JobError
from rowferry.core.reading import Source
from rowferry.files.read import find_files
from rowferry.job.inputs import LevelPlan
from rowferry.job.job import Job

STDIN = "-"


class StandIn(Struct):
    """Rows that stand in for the job's own input."""

    file: str | None = None
    levels: list[Source] | None = None
    """A source of the caller's, after the source of its parents if it has one."""
    whole: bool = True
    """Whether it is all read and checked before anything is sent."""


class Inputs:
    """Where a job's rows come from in this run."""

    def __init__(self, job: Job, stand_in: StandIn) -> None:
        self.job, self.stand_in = job, stand_in
        self.replaced = bool(stand_in.file or stand_in.levels)
        leaves = [stream.leaf for stream in job.streams]
        if self.replaced:
            self._check_replaceable()
        elif not leaves[0].has_source:
            advice = "say where the rows come from, with one of: file, http, database, airbyte."
            raise job.document.error(("input",), advice)
        self.whole = stand_in.whole if self.replaced else all(leaf.file for leaf in leaves)
        own = [] if self.replaced else job.streams
        self.has_connector = any(plan.leaf.connector for plan in own)
        self.incremental = any(plan.cursor.incremental for plan in own)
        self.incremental_streams = {plan.name for plan in own if plan.leaf.spec.incremental}
        """A connector's are added when it has been asked."""
        self.positioned = [plan.name for plan in own if plan.cursor.incremental]
        """The streams that keep positions. A connector keeps one for all of its own."""
        self.renews = self.incremental and not self.has_connector
        """Whether `run`, continuing an unfinished run, also looks for what is new since it began."""

    def _check_replaceable(self) -> None:
        job = self.job
        if len(job.streams) > 1:
            raise JobError(f"{job.name} has several streams, so other rows cannot stand in for its input.")
        used = {name for each in (*job.streams[0].leaf.row_compilers, *job.output_compilers) for name in each.names}
        if self.stand_in.file and (lost := used & {"parent", "window"}):
            raise JobError(
                f"{job.name} uses `{min(lost)}` for its rows, and rows from a file have none. "
                f"To send its failed rows again, use `rowferry resume {job.name} --retry failed`."
            )

    def fingerprint(self) -> str | None:
        """Of the files' content. None for rows that cannot be read a second time to compare."""
        try:
            return self._fingerprint()
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    def _fingerprint(self) -> str | None:
        digest = xxhash.xxh3_128()
        levels = [level for stream in self.job.streams for level in stream.levels if level.file]
        if self.stand_in.levels:
            return None if self.stand_in.whole else ""
        for level in [self.job.streams[0].leaf] if self.stand_in.file else levels:
            paths = self.paths(level)
            if paths is None or not all(path.is_file() for path in paths):
                return None
            for path in paths:
                with path.open("rb") as file:
                    while chunk := file.read(1 << 20):
                        digest.update(chunk)
                digest.update(b"\0")
        return digest.hexdigest()

    def paths(self, level: LevelPlan) -> list[Path] | None:
        name = self.stand_in.file or level.file or ""
        return None if name == STDIN else find_files(name, self.job.folder)

    def shares_origin_with_target(self) -> bool:
        """Writing to the server that we page would shift its pages. An origin that is not fixed may be any."""
        read = {level.request.url.origin for s in self.job.streams for level in s.levels if level.request}
        written = {step.url.origin for step in self.job.steps if step.method not in ("GET", "HEAD")}
        return not self.replaced and bool(read and written and (read & written or None in read | written))
