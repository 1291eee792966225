"""What a job's earlier runs mean for a new one, above all when the job has been edited since."""

from collections.abc import Iterator
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from rowferry.core.errors import JobError
from rowferry.job.fingerprint import hosts_fingerprint, route_fingerprint, settings_fingerprint, target_fingerprints
from rowferry.job.job import Job
from rowferry.run.inputs import Inputs
from rowferry.run.outputs import TableLoader
from rowferry.run.wording import for_shell, short
from rowferry.state.home import UNNAMED, Home
from rowferry.state.memory import KnownRun, Memory

SHOWN_RUNS = 3


def describe(inputs: Inputs, run_id: str, again: bool) -> KnownRun:
    job, output = inputs.job, inputs.job.spec.output
    return KnownRun(
        id=run_id,
        directory="",
        idempotent=job.idempotent,
        keyed=job.keyed,
        has_output=output is not None,
        keeps_input=output is not None and output.keep_input,
        partial=bool(inputs.given.file),
        again=again,
        key=", ".join(sorted({(stream.leaf.spec.key or "").strip() for stream in job.streams})),
        streams={stream.name: stream.cursor.incremental for stream in job.streams},
        targets=_targets(job),
        settings=settings_fingerprint(job),
        route=route_fingerprint(job),
    )


def memory_path(job: Job) -> Path:
    return Home.beside(job.folder).memory_of(job.name, hosts_fingerprint(job))


def _targets(job: Job) -> list[str]:
    return target_fingerprints(job, by_path=bool(UNNAMED.fullmatch(job.name)))


def related_memory(home: Home, job: Job, path: Path, may_adopt: bool) -> tuple[str, Path] | None:
    """A job whose hosts have changed starts a new memory at `path`. That must not forget what a target has applied.

    Gives the memory that knows it, with its job's name, or refuses unless the user has asked to go on from that.
    """
    targets = set(_targets(job))
    for name, other in home.memories_like(job.name) if targets and not path.exists() else ():
        memory = Memory(other)
        with closing(memory.db):
            latest = memory.run()
            if not (latest and targets.intersection(latest.targets) and memory.may_have_applied()):
                continue
        if may_adopt:
            return name, other
        raise JobError(
            "Earlier runs sent rows to a server that this job still sends to, and the request is not idempotent. "
            "The job's other addresses have changed since, so it is not certain that these are the same rows.\n"
            "Use `run --skip-sent` to go on from those runs, or `run --again` to start afresh and send every row."
        )
    return None


def check_edits(memory: Memory, run: KnownRun) -> None:
    """Refuses an edit after which rows that were applied would not be recognised."""
    latest = memory.run()
    if latest is None or run.again or run.idempotent:
        return
    if latest.keyed and latest.key != run.key and memory.keys.has_applied():
        raise JobError(
            f"Earlier runs remembered their rows by input.key `{latest.key}`, so they would all be sent again. "
            "Put that key back, or use --again to send them."
        )
    new = run.streams.keys() - latest.streams.keys()
    for gone in sorted(latest.streams.keys() - run.streams.keys()) if new else ():
        if memory.keys.has_applied(gone) or (latest.streams[gone] and memory.sent.count()):
            raise JobError(
                f"Earlier runs remembered their rows under the stream '{gone}'. If '{min(new)}' is its new name, "
                "they would all be sent again: put the old name back, or use --again to send them. "
                "If it is another stream, add it in one run and remove the old one in the next."
            )


def check_loaded(inputs: Inputs, unfinished: KnownRun) -> None:
    """A table with no key cannot tell the rows that an unfinished run has loaded from the same rows read again."""
    job = inputs.job
    if job.steps or not job.output_database or inputs.has_connector:
        return
    keyless = {plan.name for plan in job.streams if job.key_column(plan) is None} - inputs.incremental_streams
    with closing(TableLoader(job, unfinished.id)) as loader:
        if any(map(loader.position, keyless)):
            raise JobError(
                f"The unfinished run {unfinished.id} has loaded some rows into the table, and this run, whose "
                "job or input is not the same, would add them again. Delete them, and use --again."
            )


def still_running(run: KnownRun) -> JobError:
    return JobError(
        f"Workers are still at the run {run.id}. Wait for it, or attach with `rowferry resume` and press Ctrl+C."
    )


def digest_salt(memory: Memory, run: KnownRun) -> str:
    """Makes every row's request another one, for as long as the job's settings differ from those it first had."""
    first = next((each.settings for each in memory.runs(latest_first=False) if each.settings), run.settings)
    return "" if first == run.settings else run.settings


def newly_incremental(job: Job, memory: Memory, run: KnownRun) -> list[str]:
    """The streams whose files hold a plain pull, all of which their first incremental run reads again."""
    latest = memory.run()
    if latest is None or latest.route != run.route or memory.positions():
        return []
    whole = [plan.name for plan in job.streams if (given := plan.leaf.spec.incremental) and given.start is None]
    return [name for name in whole if latest.streams.get(name) is False]


def remarks(memory: Memory, run: KnownRun) -> Iterator[str]:
    """What the user of an incremental job should know, as its positions have moved past these rows."""
    earlier = [each for each in memory.runs() if each.id != run.id]
    if earlier and earlier[0].ordinal < run.ordinal and earlier[0].route not in ("", run.route) and memory.positions():
        yield (
            "The job's source or output has changed, and this run goes on from the positions of the old one. "
            "To read everything, use --again."
        )
    uncorrected = takewhile(lambda each: not each.partial, earlier)  # --input may have brought the others' corrections
    troubled = [each for each in uncorrected if each.failed and memory.directory_of(each).exists()]
    for each in troubled[:SHOWN_RUNS]:
        directory = for_shell(short(memory.directory_of(each)))
        rows = "1 failed row" if each.failed == 1 else f"{each.failed:,} failed rows"
        yield f"An earlier run holds {rows}: rowferry resume {directory} --retry failed"
    if more := troubled[SHOWN_RUNS:]:
        yield f"So do {len(more):,} more. To give up a run's failed rows, delete its directory."
