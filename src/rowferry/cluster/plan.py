"""What a command and its workers say to each other through the job's store, and which lane does what."""

from typing import Any

from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from rowferry.core.reading import Partition
from rowferry.job.job import Job
from rowferry.run.loaders import is_published_whole
from rowferry.run.recall import Repeats
from rowferry.state.partitions import Routes
from rowferry.state.runs import Run

COMMAND_LANE = 0


class Order(Struct):
    """The job as its file has it, with `env` names and no values, and how to run it."""

    name: str
    job: str
    ca_pem: str | None
    hosts: str
    checks_account: bool
    """The command has no credentials, so it could not tell whether they are another account's."""
    concurrency: int
    until: float
    delivers: bool
    has_succeeded: bool


class Control(Struct):
    stop: bool = False
    force: bool = False
    halt_reason: str | None = None


class Report(Struct):
    """A lane's sign of life."""

    epoch: int
    at: float
    done: bool
    requests: int
    throttled: int
    seconds: float
    limiting: str | None
    messages: list[str]
    repeats: Repeats = field(default_factory=Repeats)


def _is_on_this_disk(database: Any) -> bool:
    return str(database).startswith("sqlite")


def command_loads(job: Job) -> bool:
    """Whether the output is one that workers cannot reach."""
    if job.steps:
        return False
    return not job.output_database or _is_on_this_disk(job.output_database) or is_published_whole(job)


def has_one_reader(job: Job, run: Run) -> bool:
    """Only a single reader can know that a key has come before in any partition, or that a row's twin is taken."""
    if not job.steps:
        return False
    return not job.idempotent if job.keyed else run.is_rerun


def routes_for(job: Job, run: Run) -> Routes:
    lanes, replaced = run.lanes, run.partial
    workers = range(1, lanes + 1)
    streams = {stream.name: stream for stream in job.streams}

    def reader(partition: Partition) -> int:
        stream = streams[partition.stream]
        index = partition.level - (stream.listed is not None)
        if replaced or index < 0 or stream.levels[index].file or _is_on_this_disk(stream.levels[index].database):
            return COMMAND_LANE
        return workers[0 if has_one_reader(job, run) else xxh3_64_intdigest(partition.name.encode()) % lanes]

    return Routes(workers if job.steps else [COMMAND_LANE if command_loads(job) else workers[0]], reader)
