"""A job's state, open for work: its home, its store, and where its runs are reported."""

import getpass
import os
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from rowferry.core.errors import JobError, RowferryError
from rowferry.job.state import StatePlan
from rowferry.run.services import Services
from rowferry.run.wording import run_command
from rowferry.state.database import OlderFormat
from rowferry.state.disk import Busy, replace_file
from rowferry.state.home import HOME, FolderHome, Home, Memory
from rowferry.state.report import Label, RunDirectory, relative_to, resolved
from rowferry.state.runs import Run
from rowferry.state.store import Store, setting
from rowferry.state.vault import HomeVault

LOCK_SECONDS = 0.2
"""`is_locked` holds a lock for an instant, so taking one must wait a little."""


def open_home(state: StatePlan, job_folder: Path, services: Services) -> Home:
    if state.database:
        from rowferry.state.database_home import DatabaseHome
        from rowferry.state.postgres import Address

        return DatabaseHome(Address(state.database, "state.database"))
    return services.folder_home(state.folder or job_folder / HOME)


def hold_lock(home: Home, name: str, stack: ExitStack) -> None:
    try:
        stack.enter_context(home.lock(name, LOCK_SECONDS))
    except Busy:
        raise JobError(
            f"{name} is already running in another process. Wait for it, or see `rowferry status`."
        ) from None


def open_here(home: Home, memory: Memory, has_lock: bool) -> Store:
    """The store that lies in the home itself, in today's format. It may be only what one that has moved left behind."""
    try:
        return Store(home.open(memory))
    except OlderFormat:
        from rowferry.state.format1 import migrate

        assert isinstance(home, FolderHome)
        with ExitStack() as stack:
            if not has_lock:
                hold_lock(home, memory.name, stack)
            migrate(home, memory)
        return Store(home.open(memory))


def open_store(home: Home, memory: Memory, has_lock: bool = False) -> Store:
    store = open_here(home, memory, has_lock)
    schema = store.facet("moved", str)
    if schema is None:
        return store
    store.close()
    from rowferry.state.postgres import CLUSTER_VARIABLE, Postgres, cluster_address

    if not os.environ.get(CLUSTER_VARIABLE):
        raise JobError(
            f"{memory.name} has run on a cluster, so its memory is in the cluster's database. "
            f"Set {CLUSTER_VARIABLE} to it, for runs on this machine too."
        )
    return Store(Postgres.open_store(cluster_address(), schema))


class Workspace:
    def __init__(self, home: Home, memory: Memory, store: Store, job_folder: Path, job_file: Path | None) -> None:
        self.home, self.memory, self.store = home, memory, store
        self.job_file, self._job_folder = job_file, job_folder
        self.folder = home.folder or job_folder / HOME
        """Where the paths in the store start from."""
        self.command = run_command(job_file)
        """What advice tells the user to type."""
        self.vault = HomeVault(home, [FolderHome(job_folder / HOME)])

    @property
    def job_name(self) -> str:
        return self.job_file.name if self.job_file else self.memory.name

    def is_running(self) -> bool:
        return self.home.is_locked(self.memory.name)

    def move_to_cluster(self) -> None:
        """Workers can reach only PostgreSQL. The store moves there whole and for good, and leaves its new address."""
        from rowferry.state.postgres import Postgres, cluster_address

        if isinstance(self.store.db, Postgres):
            return
        moved = Postgres.create_store(cluster_address())
        moved.write(self.store.copy())
        left = [setting(name, msgspec.Raw(value)) for name, value in self.store.db.read(_WHO_IT_WAS)]
        self.store.close()
        self.store = Store(moved)
        self.home.create(self.memory, [*left, setting("moved", moved.schema)])
        self.store.take()

    # Reports

    def directory_of(self, run: Run) -> RunDirectory:
        return RunDirectory(resolved(run.directory, self.folder))

    def place_directory(self, run: Run, output_dir: Path | None) -> RunDirectory:
        """Its own, or a new one if that is gone, as on another machine."""
        if not run.directory or not self.directory_of(run).path.is_dir():
            run.directory = relative_to((output_dir or self.runs_folder()) / run.id, self.folder)
        directory = self.directory_of(run)
        directory.create()
        return directory

    def runs_folder(self) -> Path:
        if self.home.folder:
            return self.folder / "runs"
        with suppress(RowferryError):
            FolderHome(self.folder).make_folder()
            if _can_write_in(self.folder):
                return self.folder / "runs"
        return _private_temporary_folder()

    def write_label(self, run: Run) -> None:
        directory, job_file, home = self.directory_of(run), self.job_file, self.home.folder
        label = Label(
            run_id=run.id,
            state=run.state,
            created_at=run.created_at,
            job_name=self.job_name,
            job_file=f"{relative_to(job_file.parent, directory.path)}/{job_file.name}" if job_file else None,
            home=relative_to(home, directory.path) if home else None,
            memory=str(self.memory),
            store_id=self.store.id,
            halt_reason=run.halt_reason,
        )
        directory.write(directory.label, label)

    def point_to(self, run: Run) -> None:
        """For commands that name no job or run, and for `last_reported`."""
        if _can_write_in(self.folder):
            replace_file(self.folder / "latest", os.fsencode(run.directory), durable=False)
        if self.home.folder:
            self.home.write_shared(f"{self.memory}.last-run", msgspec.json.encode(run.directory), durable=False)

    def pointed_at(self) -> bytes | None:
        pointer = self.folder / "latest"
        return pointer.read_bytes() if pointer.is_file() else None

    def point_back(self, pointed_at: bytes | None, run: Run | None) -> None:
        """After a run that left no trace: at this memory's last run, and at whichever job's was the latest."""
        if run:
            self.point_to(run)
        if pointed_at:
            replace_file(self.folder / "latest", pointed_at, durable=False)

    def last_reported(self) -> RunDirectory | None:
        """The directory of this memory's last run, by a note that lies outside the store."""
        return last_reported(self.home, self.memory)


def last_reported(home: Home, memory: Memory) -> RunDirectory | None:
    stored = home.read_shared(f"{memory}.last-run") if home.folder else None
    with suppress(msgspec.DecodeError):  # it is not synced, so a power cut may empty it
        if stored and home.folder and (name := msgspec.json.decode(stored, type=str)):
            directory = RunDirectory(resolved(name, home.folder))
            return directory if directory.label.is_file() else None
    return None


def forget_last_reported(home: Home, memory: Memory) -> None:
    if home.folder and home.read_shared(f"{memory}.last-run"):
        home.write_shared(f"{memory}.last-run", b'""')


def move_memory(source: Home, memory: Memory, target: Home, new: Memory) -> None:
    """The caller holds the locks of both."""
    open_here(source, memory, has_lock=True).close()
    forget_last_reported(source, memory)
    if source.label == target.label:
        source.rename(memory, new)
        return
    with closing(open_store(source, memory, has_lock=True)) as store:
        target.create(new, store.copy())
    source.remove(memory)


_WHO_IT_WAS = "SELECT facet, value FROM job WHERE facet IN ('id', 'owner')"


def _can_write_in(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK)


def _private_temporary_folder() -> Path:
    """For a job whose own folder is read-only. Reports quote errors, so no other user may have made it or read it."""
    folder = Path(tempfile.gettempdir(), f"rowferry-runs-{os.getuid() if hasattr(os, 'getuid') else getpass.getuser()}")
    try:
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise JobError(
            f"There is nowhere to write the run's report ({error.strerror}). Name a place with --output-dir."
        ) from None
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        return Path(tempfile.mkdtemp(prefix="rowferry-runs-"))
    return folder
