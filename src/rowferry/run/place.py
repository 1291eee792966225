"""A job's home and memory, held under its lock, and the runs that they lead to."""

from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

from rowferry.core.errors import JobError
from rowferry.job.job import Job
from rowferry.run import handover, history
from rowferry.run.inputs import Inputs
from rowferry.run.options import Options
from rowferry.run.session import Session
from rowferry.state.database import Sqlite
from rowferry.state.directory import RunDirectory
from rowferry.state.disk import locked
from rowferry.state.home import Home
from rowferry.state.memory import KnownRun, Memory, move_memory
from rowferry.state.run_store import RunStore


class Place:
    def __init__(self, home: Home, job_name: str, closing: AsyncExitStack) -> None:
        self.home, self.closing, self._job_name = home, closing, job_name
        home.create()
        closing.enter_context(locked(home.lock_of(job_name), job_name))
        self.latest_before = home.latest()

    def open_memory(self, job: Job, hosts: str, options: Options) -> None:
        path = self.home.memory_of(self._job_name, hosts)
        if not options.again and (related := history.related_memory(self.home, job, path, options.skip_sent)):
            self._take_memory(*related, path)
        self.memory = Memory(path)
        self.closing.callback(self.memory.db.close)

    def take_memory_of(self, old_name: str, hosts: str) -> None:
        """The job's file has been renamed."""
        path = self.home.memory_of(self._job_name, hosts)
        if not path.exists():
            self._take_memory(old_name, self.home.memory_of(old_name, hosts), path)

    def _take_memory(self, job_name: str, source: Path, target: Path) -> None:
        with nullcontext() if job_name == self._job_name else locked(self.home.lock_of(job_name), job_name):
            move_memory(source, target)

    def open(self, directory: RunDirectory, create: bool = False) -> RunStore:
        store = directory.create() if create else directory.open_store()
        self.closing.enter_context(locked(directory.lock, f"The run {directory.record.run_id}"))
        self.closing.callback(store.db.close)
        if isinstance(db := store.db, Sqlite):
            self.closing.callback(lambda: db.shrink() if directory.record.state.startswith("completed") else None)
        return store

    def unfinished(self, ignore_lost: bool) -> tuple[KnownRun, RunDirectory] | None:
        run = self.memory.run()
        return None if run is None or run.finished else self._find(run, ignore_lost)

    def settle_others(self, run_id: str | None, ignore_lost: bool, now: float) -> None:
        """An earlier run is open again if a --retry of it was interrupted."""
        for run in self.memory.unsettled():
            if run.id != run_id:
                if found := self._find(run, ignore_lost):
                    handover.settle(*found, self.open(found[1]), self.memory, now)
                self.memory.set_settled(run)

    def _find(self, run: KnownRun, ignore_lost: bool) -> tuple[KnownRun, RunDirectory] | None:
        path = self.memory.directory_of(run)
        if path.exists():
            return run, RunDirectory(path)
        if run.idempotent or ignore_lost:
            return None
        raise JobError(
            f"An earlier run did not finish, and its directory {path} is gone, so what it sent is not known. "
            "Put the directory back, or use --again to send every row whatever was sent before."
        )

    def session(self, inputs: Inputs, options: Options, directory: RunDirectory, store: RunStore) -> Session:
        kind = options.cluster_session if directory.record.lanes else Session
        if kind is None:
            raise JobError("This run is on a cluster. Go on with it from the command: `rowferry resume`.")
        return kind(inputs, options, self.memory, directory, store, self.closing)
