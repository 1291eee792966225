"""What a command and its workers say to each other through the run's store, and which lane does what."""

from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from rowferry.core.reading import Partition
from rowferry.job.job import Job
from rowferry.state.directory import RunRecord
from rowferry.state.partitions import Routes

COMMAND_LANE = 0


class Order(Struct):
    """The job as its file has it, with `env` names and no values, and how to run it."""

    job: str
    ca_pem: str | None
    record: RunRecord
    concurrency: int
    until: float
    replaced: bool
    """The command has read other rows in place of the job's input."""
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


def _is_on_this_disk(database: Any) -> bool:
    return str(database).startswith("sqlite")


def command_loads(job: Job) -> bool:
    """Whether the output is one that workers cannot reach."""
    return not job.steps and (not job.output_database or _is_on_this_disk(job.output_database))


def has_one_reader(job: Job) -> bool:
    """Only a single reader can know that a key has come before, in any partition."""
    return bool(job.steps) and job.keyed and not job.idempotent


def routes_for(job: Job, lanes: int, replaced: bool) -> Routes:
    workers = range(1, lanes + 1)
    streams = {stream.name: stream for stream in job.streams}

    def reader(partition: Partition) -> int:
        stream = streams[partition.stream]
        index = partition.level - (stream.listed is not None)
        if replaced or index < 0 or stream.levels[index].file or _is_on_this_disk(stream.levels[index].database):
            return COMMAND_LANE
        return workers[0 if has_one_reader(job) else xxh3_64_intdigest(partition.name.encode()) % lanes]

    return Routes(workers if job.steps else [COMMAND_LANE if command_loads(job) else workers[0]], reader)
