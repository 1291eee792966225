"""What a job's earlier runs mean for a new one, above all when the job has been edited since."""

import os
import shlex
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path

from rowferry.core.errors import JobError
from rowferry.job.fingerprint import route_fingerprint, settings_fingerprint, target_fingerprints
from rowferry.job.job import Job
from rowferry.runner.inputs import Inputs
from rowferry.store.disk import locked
from rowferry.store.home import Home
from rowferry.store.memory import KnownRun, Memory, move_memory

SHOWN_RUNS = 3


def describe(inputs: Inputs, run_id: str) -> KnownRun:
    job = inputs.job
    return KnownRun(
        id=run_id,
        directory="",
        idempotent=job.idempotent,
        keyed=job.keyed,
        has_output=job.spec.output is not None,
        partial=bool(inputs.given.file),
        key=", ".join(sorted({(stream.leaf.spec.key or "").strip() for stream in job.streams})),
        streams={stream.name: stream.cursor.incremental for stream in job.streams},
        targets=target_fingerprints(job),
        settings=settings_fingerprint(job),
        route=route_fingerprint(job),
    )


def check_other_memories(home: Home, job: Job, path: Path, adopt: bool) -> None:
    """A job whose hosts have changed starts a new memory at `path`. That must not forget what a target has applied."""
    targets = set(target_fingerprints(job))
    for name, other in home.memories_like(job.name) if targets and not path.exists() else ():
        memory = Memory(other)
        with closing(memory.db):
            latest = memory.run()
            if not (latest and targets.intersection(latest.targets) and memory.may_have_applied()):
                continue
        if not adopt:
            raise JobError(
                "Earlier runs sent rows to an address that this job still sends to, and the request is not idempotent. "
                "The job's other addresses have changed since, so it is not certain that these are the same rows.\n"
                "Use `run --skip-sent` to go on from those runs, or `run --again` to start afresh and send every row."
            )
        with nullcontext() if name == job.name else locked(home.lock_of(name), name):
            move_memory(other, path)
        return


def follow_edits(memory: Memory, run: KnownRun, again: bool) -> None:
    """Refuses an edit after which applied rows would not be recognised, and has changed requests go again."""
    latest = memory.run()
    if latest is None or not latest.keyed:
        return
    is_guarded = not (again or run.idempotent)
    if latest.key != run.key:
        if is_guarded and memory.keys.has_applied():
            raise JobError(
                f"Earlier runs remembered their rows by input.key `{latest.key}`, so they would all be sent again. "
                "Put that key back, or use --again to send them."
            )
        if again:
            memory.keys.forget()
    if is_guarded and (new := run.streams.keys() - latest.streams.keys()):
        for gone in sorted(latest.streams.keys() - run.streams.keys()):
            if memory.keys.has_applied(gone):
                raise JobError(
                    f"Earlier runs remembered their rows under the stream '{gone}'. If '{min(new)}' is its new name, "
                    "they would all be sent again: put the old name back, or use --again to send them. "
                    "If it is another stream, add it in one run and remove the old one in the next."
                )
    if latest.settings not in ("", run.settings):
        memory.keys.forget_requests()


def newly_incremental(memory: Memory, run: KnownRun) -> list[str]:
    """The streams whose files hold a plain pull, which their first incremental run reads again."""
    latest = memory.run()
    before = latest.streams if latest else {}
    return [name for name, incremental in run.streams.items() if incremental and before.get(name) is False]


def remarks(memory: Memory, run: KnownRun) -> Iterator[str]:
    """What the user of an incremental job should know, as its positions have moved past these rows."""
    earlier = [each for each in memory.runs() if each.id != run.id]
    if earlier and earlier[0].ordinal < run.ordinal and earlier[0].route not in ("", run.route) and memory.positions():
        yield (
            "The job's source or output has changed, and this run goes on from the positions of the old one. "
            "To read everything, use --again."
        )
    troubled = [each for each in earlier if each.failed and memory.directory_of(each).exists()]
    for each in troubled[:SHOWN_RUNS]:
        directory = shlex.quote(_shortest(memory.directory_of(each)))
        rows = "1 failed row" if each.failed == 1 else f"{each.failed:,} failed rows"
        yield f"An earlier run holds {rows}: rowferry resume {directory} --retry failed"
    if more := troubled[SHOWN_RUNS:]:
        yield f"So do {len(more):,} more. To give up a run's failed rows, delete its directory."


def _shortest(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
