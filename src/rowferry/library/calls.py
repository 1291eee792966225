"""The library. It mirrors the command, and neither prints nor handles signals."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from queue import Empty, Queue
from typing import Any, Literal, TypedDict, Unpack

from rowferry.core.errors import Halt, JobError
from rowferry.core.protocols import Stop
from rowferry.core.rows import Block
from rowferry.core.values import Record, from_json_lines, to_json
from rowferry.job.job import Job
from rowferry.library.threads import Awaiting, Blocking, Rows
from rowferry.run import export as exporting
from rowferry.run import resume as resuming
from rowferry.run import status as standing
from rowferry.run.faults import opening
from rowferry.run.locate import Located, locate, read_reference
from rowferry.run.loop import in_background
from rowferry.run.options import Options, take_answers
from rowferry.run.start import start
from rowferry.run.summary import Snapshot, Summary, trouble_of
from rowferry.state.home import FolderHome

PathLike = str | os.PathLike[str]
JobLike = PathLike | Mapping[str, Any]
Retry = Literal["failed", "unknown"]


class JobOptions(TypedDict, total=False):
    env: Mapping[str, str]
    name: str
    folder: PathLike


class ResumeOptions(JobOptions, total=False):
    rows: Rows
    concurrency: int
    stop: Stop
    on_progress: Callable[[Snapshot], None]
    on_message: Callable[[str], None]


class RunOptions(ResumeOptions, total=False):
    input_file: PathLike
    limit: int
    skip_invalid: bool
    skip_sent: bool
    keep_state: bool
    reread: bool
    again: bool
    allow_deletes: bool
    output_dir: PathLike


class ValidateOptions(JobOptions, total=False):
    rows: Rows
    input_file: PathLike


def _take_job(job: JobLike, settings: dict[str, Any]) -> Job:
    env, name, folder = settings.pop("env", None), settings.pop("name", None), settings.pop("folder", None)
    if not isinstance(job, Mapping):
        if name or folder:
            raise JobError("`name` and `folder` are for a job given as a dict. A job file has its own.")
        return Job.load(Path(job), env)
    if name is not None and (not name or Path(name).name != name):
        raise JobError(f"`name` must be usable as a file's name, and '{name}' is not.")
    loaded = Job.from_data(job, name or "job", Path(folder or "."), env)
    if name is None:
        loaded.name = _name_from_addresses(loaded)
    return loaded


def _name_from_addresses(job: Job) -> str:
    """Two jobs must not share a memory merely because neither has a name."""
    inputs, output = [level.spec for stream in job.streams for level in stream.levels], job.spec.output
    places = [
        [source.http.url if source.http else source.query for source in inputs],
        [(step.method, step.spec.url) for step in job.steps],
        output and (output.file, output.table),
    ]
    return f"job-{hashlib.sha256(to_json(places)).hexdigest()[:8]}"


def _options(settings: dict[str, Any], allowed: Any, host: Blocking | Awaiting) -> Options:
    if unknown := settings.keys() - allowed.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    settings = {name: value for name, value in settings.items() if value is not None}
    if not 1 <= settings.get("concurrency", 1) <= 1000 or settings.get("limit", 0) < 0:
        raise JobError("`concurrency` must be from 1 to 1000, and `limit` 0 or more.")
    if "rows" in settings and "input_file" in settings:
        raise JobError("Give `rows` or `input_file`, not both.")
    answers = take_answers(settings)
    stand_in = host.stand_in(settings.pop("rows", None))
    if "input_file" in settings:
        stand_in.file = os.path.abspath(settings.pop("input_file"))
    if "output_dir" in settings:
        settings["output_dir"] = Path(settings["output_dir"])
    return Options(stand_in=stand_in, answers=answers, **settings)


async def _heeding(work: Coroutine[Any, Any, Summary], options: Options) -> Summary:
    """What a callback raises stops the run in good order, and is then raised."""
    errors: list[Exception] = []

    def guarded(callback: Callable[[Any], None]) -> Callable[[Any], None]:
        def call(news: Any) -> None:
            try:
                callback(news)
            except Exception as error:
                if not errors:
                    errors.append(error)
                options.stop.request()

        return call

    options.on_message = guarded(options.on_message)
    options.on_progress = options.on_progress and guarded(options.on_progress)
    summary = await work
    if errors:
        raise errors[0]
    return summary


def _starting(
    job: JobLike, settings: dict[str, Any], host: Blocking | Awaiting
) -> tuple[Coroutine[Any, Any, Summary], Stop]:
    loaded = _take_job(job, settings)
    options = _options(settings, RunOptions, host)
    return _heeding(start(loaded, options), options), options.stop


def _locate(named: JobLike | None, settings: dict[str, Any], stack: ExitStack) -> Located:
    if isinstance(named, Mapping):
        return locate(_take_job(named, settings), stack)
    return locate(Path(named) if named else None, stack, settings.get("env"))


def _resuming(
    run_dir: JobLike | None,
    job: JobLike | None,
    retry: Retry | Iterable[Retry],
    settings: dict[str, Any],
    host: Blocking | Awaiting,
) -> tuple[Coroutine[Any, Any, Summary], Stop]:
    outcomes = [retry] if isinstance(retry, str) else list(retry)
    if set(outcomes) - {"failed", "unknown"}:
        raise JobError("`retry` must be 'failed', 'unknown', or both in a list.")
    if isinstance(run_dir, Mapping) or (run_dir and Path(run_dir).is_file()):
        run_dir, job = None, job or run_dir
    # A job leads to its own memory. But a dict that has neither a name nor a `state` may have been run under any.
    names_itself = job is not None and (not isinstance(job, Mapping) or "state" in job or "name" in settings)
    reference = None if names_itself and not run_dir else read_reference(Path(run_dir) if run_dir else None)
    if reference and reference.home and isinstance(job, Mapping) and "state" not in job:
        settings.setdefault("folder", reference.home.parent)
    if job is None:
        assert reference is not None
        job = reference.need_job_file()
    loaded = _take_job(job, settings)
    options = _options(settings, ResumeOptions, host)
    options.retry = outcomes
    return _heeding(resuming.resume(loaded, options, reference), options), options.stop


def run(job: JobLike, **options: Unpack[RunOptions]) -> Summary:
    """Runs a job, given as a file or a dict, or continues its unfinished run.

    Raises JobError or InputError if nothing could be sent. Rows that fail, and a halt, are in the summary.
    """
    host = Blocking()
    return host.wait(*_starting(job, dict(options), host))


async def run_async(job: JobLike, **options: Unpack[RunOptions]) -> Summary:
    """`run`, without blocking the caller's event loop."""
    host = Awaiting()
    return await host.wait(*_starting(job, dict(options), host))


def resume(
    run_dir: JobLike | None = None,
    job: JobLike | None = None,
    *,
    retry: Retry | Iterable[Retry] = (),
    **options: Unpack[ResumeOptions],
) -> Summary:
    """Goes on with the latest run of a job, given by its file or a run's directory: by default the latest here."""
    host = Blocking()
    return host.wait(*_resuming(run_dir, job, retry, dict(options), host))


async def resume_async(
    run_dir: JobLike | None = None,
    job: JobLike | None = None,
    *,
    retry: Retry | Iterable[Retry] = (),
    **options: Unpack[ResumeOptions],
) -> Summary:
    """`resume`, without blocking the caller's event loop."""
    host = Awaiting()
    return await host.wait(*_resuming(run_dir, job, retry, dict(options), host))


def validate(job: JobLike, **options: Unpack[ValidateOptions]) -> int | None:
    """Checks a job and builds every row's request, with no network. Gives the number of rows, if it can know it."""
    from rowferry.run import rehearse

    host, settings = Blocking(), dict(options)
    loaded = _take_job(job, settings)
    checked = _options(settings, ValidateOptions, host)
    return host.wait(rehearse.validate(loaded, checked.stand_in, checked.on_message), checked.stop).rows


def status(run_dir: JobLike | None = None, **options: Unpack[JobOptions]) -> Summary:
    """How a run stands, live or finished. It takes a run's directory, or a job for its latest run."""
    with opening() as stack:
        return standing.status(_locate(run_dir, dict(options), stack))


def export(
    target: PathLike,
    run_dir: JobLike | None = None,
    *,
    only: Retry | Literal["unprocessed"] = "failed",
    **options: Unpack[JobOptions],
) -> int:
    """Writes those rows of a job to a file that `input_file` takes, and gives their number."""
    if only not in ("failed", "unknown", "unprocessed"):
        raise JobError("`only` must be 'failed', 'unknown' or 'unprocessed'.")
    with opening() as stack:
        return exporting.export(_locate(run_dir, dict(options), stack), {only}, Path(target))


class _Handover:
    def __init__(self, stop: Stop) -> None:
        self.lines: Queue[bytes] = Queue(2)
        self._stop = stop

    async def load(self, blocks: list[Block]) -> None:
        while self.lines.full() and not self._stop.requested:
            await asyncio.sleep(0.005)
        if not self._stop.requested:
            self.lines.put(b"".join(block.lines for block in blocks))


def read(job: JobLike, **options: Unpack[JobOptions]) -> Generator[Record, None, None]:
    """Yields the rows that a job's input gives, from the start. Its request, output and memory are left alone.

    Raises Halt, after the rows that could be read, if some could not.
    """
    loaded, stop = _take_job(job, dict(options)), Stop()
    handover = _Handover(stop)
    with tempfile.TemporaryDirectory(prefix="rowferry-") as scratch:
        future = in_background(
            start(loaded.only_reading(), Options(stop=stop, loader=handover, home=FolderHome(Path(scratch))))
        )
        try:
            while not (future.done() and handover.lines.empty()):
                try:
                    lines = handover.lines.get(timeout=0.01)
                except Empty:
                    continue
                yield from from_json_lines(lines)
        finally:
            stop.force()
            future.exception()
    if not (summary := future.result()).ok:
        raise Halt(trouble_of(summary))
