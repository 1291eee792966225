"""`resume`: go on with the job's latest run, if nothing that it reads or sends has changed; and `--retry`."""

from contextlib import ExitStack, closing

from msgspec.structs import replace

from rowferry.core.errors import InputError, JobError
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.faults import opening
from rowferry.run.inputs import STDIN, Inputs, StandIn
from rowferry.run.locate import Reference, find_memory
from rowferry.run.memories import open_workspace, slot_of, workspace_on
from rowferry.run.options import Options
from rowferry.run.start import Starter
from rowferry.run.summary import Summary
from rowferry.run.workspace import Workspace, hold_lock, move_memory, open_home
from rowferry.state.home import Memory
from rowferry.state.reading import Reading
from rowferry.state.report import resolved
from rowferry.state.runs import Run


async def resume(job: Job, options: Options, reference: Reference | None = None) -> Summary:
    """`reference` is the run directory that was named, if one was."""
    if options.retry and not job.steps:
        raise JobError(
            f"{job.name} sends no requests, so there is nothing to retry. Correct it, and use `rowferry run --reread`."
        )
    with opening() as stack:
        space = _workspace(job, options, reference, stack)
        run = space.store.latest_run()
        if run is None:
            raise JobError(f"{job.name} has no run to resume. Start one with `{space.command}`.")
        if reference and reference.run_id != run.id:
            _check_earlier(run, bool(options.retry), space)
        if run.finished and options.retry:
            return await _retry(job, options, space, run)
        inputs = _inputs_of(run, job, options, space)
        fingerprint = None if run.input_fingerprint is None else inputs.fingerprint()
        if run.input_fingerprint is None and not Reading(space.store.db, run).is_done():
            raise InputError("This run ended before its input was read to the end, and nothing was sent. Run it again.")
        starter = Starter(inputs, options, space, fingerprint)
        is_same = starter.is_same_job(run) and fingerprint == run.input_fingerprint
        if not is_same and not (options.retry and fingerprint):
            raise _refusal(run, job, space, starter.is_same_job(run))
        if is_same and run.accepted:
            return await starter.go_on(starter.latest or run, is_resume=True)
        # A run that was still reading its file has done nothing. One that was edited is followed by a new one.
        options.answers = (
            replace(run.answers, again=False, reread=False, skip_sent=True) if run.accepted else run.answers
        )
        options.lanes = run.lanes
        return await starter.begin()


async def _retry(job: Job, options: Options, space: Workspace, run: Run) -> Summary:
    """The rows are in the store, so the input no longer matters."""
    stand_in = StandIn() if job.streams[0].leaf.has_source else StandIn(STDIN)
    inputs = Inputs(job, stand_in)
    starter = Starter(inputs, options, space, None)
    if starter.is_same_job(run):
        return await starter.go_on(run, is_resume=True)
    return await starter.begin(only_retries=True)


def _inputs_of(run: Run, job: Job, options: Options, space: Workspace) -> Inputs:
    if run.input_fingerprint == "" and not options.stand_in.levels:
        raise JobError("This run read a Source. Pass it again, as rows=.")
    if run.input_file:
        options.stand_in = StandIn(STDIN if run.input_file == STDIN else str(resolved(run.input_file, space.folder)))
    elif run.partial and not options.stand_in.levels and not (run.only_retries and job.streams[0].leaf.has_source):
        options.stand_in = StandIn(STDIN)  # rows from Python: they are in the spool, or they are gone
    inputs = Inputs(job, options.stand_in)
    targets.TargetChecks(inputs).check_job()
    return inputs


def _refusal(run: Run, job: Job, space: Workspace, is_same_job: bool) -> Exception:
    if not run.job_fingerprint and run.halt_reason:
        return JobError(f"The last run was refused, so there is none to resume. Use `{space.command}`.")
    advice = f"Undo the change, or use `{space.command}`."
    if job.steps and not job.idempotent:
        advice = f"Undo the change, or use `{space.command}`, which knows what was sent and does not repeat it."
    if is_same_job:
        return InputError(f"The input has changed since this run began. {advice}")
    return JobError(f"What {job.name} reads or sends has changed since this run began. {advice}")


def _check_earlier(latest: Run, is_retry: bool, space: Workspace) -> None:
    """The failed and unknown rows are the job's, so any of its runs leads to them."""
    if not is_retry:
        raise JobError(
            f"A later run of this job, {latest.id}, has taken over from this one. Resume that, or use --retry."
        )
    if not latest.finished:
        raise JobError(f"A later run of this job, {latest.id}, is unfinished. Finish it first, with `{space.command}`.")


def _workspace(job: Job, options: Options, reference: Reference | None, stack: ExitStack) -> Workspace:
    found = reference and find_memory(reference, options.services)
    if not (reference and found):
        space = open_workspace(job, options, stack, creates=False)
        if reference and space.store.id != reference.store_id:
            raise JobError(
                f"{job.name} now names another host or account than this run used, or was reset. Undo that to resume."
            )
        return space
    home, memory = found
    if memory.slot != slot_of(job):
        raise JobError(
            f"{job.name} now names another host or database than this run used. Undo the change to resume it."
        )
    hold_lock(home, memory.name, stack)
    is_renamed = job.path and reference.job_file and not reference.job_file.exists()
    if is_renamed:
        own_home = stack.enter_context(closing(open_home(job.state, job.folder, options.services)))
        own = Memory(job.memory_name, memory.slot, memory.copy)
        if own not in own_home.memories():
            hold_lock(own_home, own.name, stack)
            move_memory(home, memory, own_home, own)
            home, memory = own_home, own
    return workspace_on(home, memory, job, stack)
