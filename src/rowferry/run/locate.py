"""From what the user has named, a job file or a run's directory, to the job's store."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from rowferry.core.errors import JobError, RowferryError, damaged
from rowferry.core.secrets import Secrets
from rowferry.job.document import Document
from rowferry.job.job import Job
from rowferry.job.state import plan_state
from rowferry.run.memories import Finder
from rowferry.run.options import Options
from rowferry.run.services import Services
from rowferry.run.wording import run_command
from rowferry.run.workspace import Workspace, open_here, open_home, open_store
from rowferry.state.facets import Owner
from rowferry.state.home import HOME, Home, Memory
from rowferry.state.report import Label, RunDirectory, resolved
from rowferry.state.schema import VERSION
from rowferry.template.compiler import Compiler
from rowferry.template.environment import Environment


class Reference(Struct):
    """What a run's directory says of where it belongs."""

    directory: RunDirectory
    run_id: str
    created_at: float
    job_name: str
    job_file: Path | None
    home: Path | None
    memory: Memory | None
    store_id: str

    def need_job_file(self) -> Path:
        if self.job_file is None:
            raise JobError("This run's job was given as Python data. Pass the same job to resume it.")
        if not self.job_file.is_file():
            raise JobError(f"This run's job file, {self.job_file}, is gone. Name it with --config.")
        return self.job_file


class Located(Struct):
    space: Workspace | None
    """None for a run whose store is gone."""
    reference: Reference | None = None


def latest_directory(folder: Path) -> Path:
    """The run last started or resumed by a job in this folder, or up to three folders below it."""
    if (folder / "run.json").is_file():
        return folder
    runs = []
    for pointer in (found for depth in range(4) for found in folder.glob(f"{'*/' * depth}{HOME}/latest")):
        directory = resolved(os.fsdecode(pointer.read_bytes()), pointer.parent)
        if (directory / "run.json").is_file():
            runs.append((pointer.stat().st_mtime_ns, directory))
    if not runs:
        raise JobError(f"There is no run under {folder}. Name the job file, or start a run with `rowferry run JOB`.")
    return max(runs)[1]


def read_reference(path: Path | None) -> Reference:
    if path and not path.exists():
        raise JobError(f"There is no job file or run directory {path}. Check the name and the folder.")
    directory = RunDirectory(path or latest_directory(Path.cwd()))
    content = directory.read_label()
    if content["format_version"] < VERSION:
        from rowferry.state.format1 import label_of

        content = label_of(directory, content)
    try:
        label = msgspec.convert(content, Label)
    except msgspec.ValidationError as error:
        raise damaged(directory.label, error) from None
    job_file, home = (name and resolved(name, directory.path) for name in (label.job_file, label.home))
    memory = Memory.parse(label.memory)
    return Reference(
        directory,
        label.run_id,
        label.created_at,
        label.job_name,
        job_file or None,
        home or None,
        memory,
        label.store_id,
    )


def find_memory(reference: Reference, services: Services) -> tuple[Home, Memory] | None:
    """In the folder that the run's directory names, under any name that the memory has been given since."""
    if reference.home is None:
        return None
    home = services.folder_home(reference.home)
    memories = home.memories()
    if reference.memory in memories:
        with closing(open_here(home, reference.memory, has_lock=False)) as store:
            if reference.store_id in (store.id, ""):
                return home, reference.memory
    for memory in memories:
        with suppress(RowferryError), closing(open_here(home, memory, has_lock=False)) as store:
            if store.id == reference.store_id:
                return home, memory
    return None


def locate(
    named: Path | Job | None, stack: ExitStack, env: Mapping[str, str] | None = None, services: Services | None = None
) -> Located:
    """For reading only. It takes no lock."""
    services = services or Services()
    if isinstance(named, Job) or (named and named.is_file()):
        return Located(_of_job(named, env, services, stack))
    reference = read_reference(named)
    if found := find_memory(reference, services):
        folder = reference.job_file.parent if reference.job_file else Path.cwd()
        return Located(_workspace(*found, folder, reference.job_file, stack), reference)
    if reference.job_file and reference.job_file.is_file():
        home, memories = _memories_of(reference.job_file, env, services, stack)
        for memory in memories:
            space = _workspace(home, memory, reference.job_file.parent, reference.job_file, stack)
            if space.store.id == reference.store_id:
                return Located(space, reference)
    return Located(None, reference)


def _of_job(named: Path | Job, env: Mapping[str, str] | None, services: Services, stack: ExitStack) -> Workspace:
    job = named if isinstance(named, Job) else None
    if isinstance(named, Path):
        with suppress(JobError):  # to look at a run, nobody should need its credentials
            job = Job.load(named, env)
    if job:
        home = stack.enter_context(closing(open_home(job.state, job.folder, services)))
        memory = Finder(job, home, Options(services=services), has_lock=False).own()
        if memory in home.memories():
            return _workspace(home, memory, job.folder, job.path, stack)
        raise JobError(f"{job.name} has had no run with these hosts. Start one with `{run_command(job.path)}`.")
    assert isinstance(named, Path)
    home, memories = _memories_of(named, env, services, stack)
    spaces = [_workspace(home, memory, named.absolute().parent, named.absolute(), stack) for memory in memories]
    if not spaces:
        raise JobError(f"{named.name} has had no run. Start one with `{run_command(named)}`.")
    return max(spaces, key=lambda space: (space.store.facet("owner", Owner) or Owner()).used_at)


def _memories_of(
    job_file: Path, env: Mapping[str, str] | None, services: Services, stack: ExitStack
) -> tuple[Home, list[Memory]]:
    """By the job's `state` alone."""
    document, folder = Document.read(job_file), job_file.absolute().parent
    compiler = Compiler(document, Environment(folder, Secrets(), env), ())
    state = plan_state(document.to_spec().state, folder, compiler)
    home = stack.enter_context(closing(open_home(state, folder, services)))
    return home, [memory for memory in home.memories() if memory.name == (state.name or job_file.name)]


def _workspace(home: Home, memory: Memory, job_folder: Path, job_file: Path | None, stack: ExitStack) -> Workspace:
    return Workspace(home, memory, stack.enter_context(closing(open_store(home, memory))), job_folder, job_file)
