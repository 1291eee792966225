"""`run` and `resume`: deciding which run this is, and whether it may go on."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rowferry.core.errors import Halt, InputError, JobError, damaged
from rowferry.job.fingerprint import hosts_fingerprint, job_fingerprint, settings_fingerprint
from rowferry.job.job import Job
from rowferry.run import handover, history, outputs
from rowferry.run.inputs import REPLACES, STDIN, Given, Inputs
from rowferry.run.monitor import reason_to_halt
from rowferry.run.options import Options
from rowferry.run.place import Place
from rowferry.run.session import Session
from rowferry.run.summary import Summary
from rowferry.state.directory import Fingerprints, RunDirectory, RunRecord, relative_to
from rowferry.state.home import Home
from rowferry.state.memory import KnownRun
from rowferry.state.run_store import RunStore, copy_positions


@asynccontextmanager
async def _closing() -> AsyncIterator[AsyncExitStack]:
    try:
        async with AsyncExitStack() as closing:
            yield closing
    except OSError as error:
        raise Halt(reason_to_halt(error)) from None
    except msgspec.DecodeError as error:
        raise damaged("The stored state", error) from None


def _fingerprints(inputs: Inputs) -> Fingerprints:
    job = inputs.job
    try:
        return Fingerprints(
            job_fingerprint(job), inputs.fingerprint(), hosts_fingerprint(job), settings_fingerprint(job)
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _job_file(job: Job, run: Path) -> str | None:
    return f"{relative_to(job.folder, run)}/{job.name}" if job.path else None


async def start(job: Job, options: Options, home: Home | None = None) -> Summary:
    if options.loader is None:
        job.need_target()
    if options.limit is not None and not job.steps:
        raise JobError(f"--limit counts rows to send, and {job.name} has no request. Narrow the input instead.")
    inputs = Inputs(job, options.given)
    outputs.check_output(inputs)
    fingerprints = _fingerprints(inputs)
    async with _closing() as closing:
        place = Place(home or Home.beside(job.folder), job.name, closing)
        place.open_memory(job, fingerprints.hosts, options)
        earlier = None
        unfinished = place.unfinished(options.again)
        place.settle_others(unfinished[0].id if unfinished else None, options.again, options.outside.clock.wall())
        if unfinished:
            run, directory = unfinished
            has_workers = directory.has_live_workers()
            store = place.open(directory)
            is_same = _is_same(directory.record.fingerprints, fingerprints)
            if is_same and not options.again and bool(options.lanes) <= bool(directory.record.lanes):
                stale = " What it has read is not read again; --again starts afresh."
                is_plain_pull = directory.record.reads and not inputs.incremental and not job.steps
                options.on_message(f"Continuing the unfinished run {run.id}.{stale if is_plain_pull else ''}")
                directory.record.skip_invalid |= options.skip_invalid
                directory.record.skip_sent |= options.skip_sent
                session = place.session(inputs, options, directory, store)
                return await _go_on(place, session, run, renew=inputs.renews)
            if has_workers:
                raise history.still_running(run)
            handover.settle(run, directory, store, place.memory, options.outside.clock.wall())
            if not options.again:
                history.check_loaded(inputs, run)
            if directory.record.reads and inputs.replaced and job.streams[0].cursor.incremental and not options.again:
                raise JobError(
                    f"The run {run.id} has pulled rows that it has not delivered. Use `rowferry resume` first."
                )
            earlier = (directory, store)
        return await _start_new(place, inputs, options, fingerprints, earlier)


def _is_same(then: Fingerprints, now: Fingerprints) -> bool:
    """Rows that cannot be compared, such as a Source's, may be any others. Only `resume` says that they are not."""
    return bool(now.input) and now == replace(then, settings=then.settings or now.settings)


async def _start_new(
    place: Place,
    inputs: Inputs,
    options: Options,
    fingerprints: Fingerprints,
    earlier: tuple[RunDirectory, RunStore] | None,
) -> Summary:
    job, now, given = inputs.job, options.outside.clock.wall(), options.given.file
    run_id = RunDirectory.new_id(now)
    path = (options.output_dir or place.home.path / "runs").absolute() / run_id
    record = RunRecord(
        run_id=run_id,
        created_at=now,
        job_name=job.name,
        job_file=_job_file(job, path),
        home=relative_to(place.home.path, path),
        input_file=given and (given if given == STDIN else relative_to(Path(given), path)),
        fingerprints=fingerprints,
        risks=job.risks,
        lanes=options.lanes,
        reads=not inputs.whole,
        skip_invalid=options.skip_invalid,
        skip_sent=options.skip_sent,
        again=options.again,
    )
    directory = RunDirectory(path, record)
    run, latest = history.describe(inputs, run_id, options.again), place.memory.run()
    history.check_edits(place.memory, run)
    if options.again and latest and latest.key != run.key:
        place.memory.keys.forget()
    record.salt = history.digest_salt(place.memory, run)
    store = place.open(directory, create=True)
    async with _discarding_if_refused(place, directory, store, run):
        session = place.session(inputs, options, directory, store)
        session.prepare_intake()
        if inputs.incremental and not options.again:
            session.lane.write(copy_positions(place.memory.db))
        if replaced := history.newly_incremental(job, place.memory, run):
            session.lane.write([store.noting(REPLACES, replaced)])
        if earlier and not options.again:
            handover.carry_over(*earlier, session)
        run = place.memory.register(run, path)  # only now does it take the earlier run's place
        place.home.set_latest(path)
        return await session.execute(run, read=True, renew=False)


@asynccontextmanager
async def _discarding_if_refused(
    place: Place, directory: RunDirectory, store: RunStore, run: KnownRun
) -> AsyncIterator[None]:
    """A run whose input is refused leaves no trace, and the run before it can still be resumed."""
    try:
        yield
    except (InputError, JobError) as error:
        record = directory.record
        holds_rows = record.resumed and store.totals()[0] and (record.reads or isinstance(error, JobError))
        if store.has_entries() or holds_rows:
            directory.record.state, directory.record.halt_reason = "halted", str(error)
            directory.save_record()
            raise Halt(str(error)) from None
        place.memory.unregister(run)
        before, latest = place.latest_before, place.memory.run()
        if before and before != directory.path.resolve():
            place.home.set_latest(before)
        elif latest:
            place.home.set_latest(place.memory.directory_of(latest))
        await place.closing.aclose()
        directory.remove()
        raise


async def _go_on(
    place: Place, session: Session, run: KnownRun, renew: bool = False, retry: Sequence[str] = ()
) -> Summary:
    directory, store, job = session.directory, session.store, session.job
    outputs.finish_publishing(store)
    place.memory.fold(run, store, directory.record.risks)
    directory.record.resumed, directory.record.risks = True, job.risks
    for outcome in retry:
        handover.requeue(outcome, run, session)
    place.home.set_latest(directory.path)
    read = not directory.record.superseded and (renew or not store.is_read())
    async with _discarding_if_refused(place, directory, store, run):
        if read:
            session.prepare_intake()
        return await session.execute(run, read, renew)


def job_file_of(directory: RunDirectory) -> Path:
    name = directory.record.job_file
    if name is None:
        raise JobError("This run's job was given as Python data. Pass the same job to resume it.")
    if not (path := directory.resolve(name)).is_file():
        raise JobError(f"This run's job file, {path}, is gone. Name it with --config.")
    return path


async def resume(directory: RunDirectory, job: Job, options: Options, retry: Sequence[str] = ()) -> Summary:
    record = directory.record
    if retry and not job.steps:
        raise JobError(
            f"{job.name} sends no requests, so there is nothing to retry. Correct it, and use `rowferry run`."
        )
    if record.input_file:
        options.given = Given(STDIN if record.input_file == STDIN else str(directory.resolve(record.input_file)))
    elif record.fingerprints.input is None and not options.given.levels and not job.streams[0].leaf.file:
        options.given = Given(STDIN)  # rows from Python: they are in the spool, or they are gone
    inputs = Inputs(job, options.given)
    _verify(record, inputs, retry)
    outputs.check_output(inputs)
    home = directory.resolve(record.home)
    async with _closing() as closing:
        is_renamed = bool(job.path and record.job_file and not directory.resolve(record.job_file).exists())
        name = job.name if is_renamed else record.job_name
        place = Place(Home(home) if home.is_dir() else Home.beside(job.folder), name, closing)
        if name != record.job_name:
            place.take_memory_of(record.job_name, record.fingerprints.hosts)
        place.open_memory(job, record.fingerprints.hosts, options)
        directory = RunDirectory(directory.path)  # it may have changed before we had the lock
        if is_renamed:
            directory.record.job_name, directory.record.job_file = name, _job_file(job, directory.path)
        store = place.open(directory)
        if record.fingerprints.input is None and not store.is_read():
            raise InputError("This run ended before its input was read to the end, and nothing was sent. Run it again.")
        latest = place.memory.run()
        if latest and latest.id != record.run_id:
            _give_way(place, directory, store, latest, bool(retry))
        place.settle_others(record.run_id, False, options.outside.clock.wall())
        run = place.memory.run(record.run_id) or place.memory.register(
            history.describe(inputs, record.run_id, record.again), directory.path
        )
        return await _go_on(place, place.session(inputs, options, directory, store), run, retry=retry)


def _verify(record: RunRecord, inputs: Inputs, retry: Sequence[str]) -> None:
    job, then = inputs.job, record.fingerprints
    advice = f"Undo the change, or use `rowferry run {job.name}`, which knows what was sent and does not repeat it."
    if not job.steps:
        advice = f"Undo the change, or start afresh with `rowferry run {job.name}`."
    elif retry and record.reads:  # a new run may not read those rows again
        advice = (
            f"Undo the change, or write the rows out with `rowferry export --only {retry[0]} -o rows.csv` "
            f"and send them with `rowferry run {job.name} --input rows.csv`."
        )
    if hosts_fingerprint(job) != then.hosts:
        raise JobError(
            f"{job.name} now names another host or database than this run used. Undo the change to resume it."
        )
    if job_fingerprint(job) != then.job or then.settings not in ("", settings_fingerprint(job)):
        raise JobError(f"What {job.name} reads or sends has changed since this run began. {advice}")
    if then.input is not None and _fingerprints(inputs).input != then.input:
        raise InputError(f"The input has changed since this run began. {advice}")


def _give_way(place: Place, directory: RunDirectory, store: RunStore, latest: KnownRun, retrying: bool) -> None:
    """A later run has taken over this one's unprocessed rows. Only its failed and unknown ones are still its own."""
    known = place.memory.run(directory.record.run_id)
    if known is None or not (retrying or known in place.memory.unsettled()):
        raise JobError(
            f"A later run of this job, {latest.id}, has taken over from this one. Resume that, or use --retry."
        )
    if not latest.finished:  # the same rows may be waiting in its spool
        raise JobError(f"A later run of this job, {latest.id}, is unfinished. Finish it first, with `rowferry run`.")
    if not directory.record.superseded:
        store.pass_over_spool()
        directory.record.superseded = True
        directory.save_record()
