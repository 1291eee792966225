"""Which memory is the job's: the one for its name, hosts and account, or one from under another name or place."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from msgspec.structs import replace

from rowferry.core.errors import JobError, RowferryError, asking, damaged
from rowferry.core.retry import IDEMPOTENT
from rowferry.core.values import from_json, to_json
from rowferry.job.identity import host_of
from rowferry.job.job import Job
from rowferry.job.outline import digest
from rowferry.run import targets
from rowferry.run.accounts import Account
from rowferry.run.options import Options, typed_command
from rowferry.run.wording import run_command
from rowferry.run.workspace import (
    Workspace,
    forget_last_reported,
    hold_lock,
    last_reported,
    move_memory,
    open_here,
    open_home,
    open_store,
)
from rowferry.state.facets import Owner
from rowferry.state.home import HOME, Home, Memory, new_store
from rowferry.state.report import relative_to, resolved
from rowferry.state.store import Store

UNNAMED = re.compile(r"job-[0-9a-f]{8}")
"""What the library calls a job that has no name."""


class Relative(NamedTuple):
    """A memory that may be the job's own."""

    home: Home
    memory: Memory
    why: str
    used_at: float


def open_workspace(job: Job, options: Options, stack: ExitStack, creates: bool = True) -> Workspace:
    """Takes the job's lock, and opens its store for writing. Raises the question if it may have one elsewhere."""
    home = options.home or stack.enter_context(closing(open_home(job.state, job.folder, options.services)))
    if not creates and not home.memories():
        raise _no_run(job)
    hold_lock(home, job.memory_name, stack)
    finder = Finder(job, home, options, has_lock=True)
    if home.read_shared(_moving(job)):
        _finish_moving(job, home, finder.default_home, stack)
    memory, relative = finder.own(), finder.relative()
    if relative and finder.adopts(relative):
        if (relative.home.label, relative.memory.name) != (home.label, memory.name):
            hold_lock(relative.home, relative.memory.name, stack)
        for unused in _copies(home, memory):
            forget_last_reported(home, unused)
            home.remove(unused)
        # Each account's memory moves by itself, so a note lets the next run finish what a kill cuts short.
        home.write_shared(_moving(job), to_json([relative.home.label, *relative.memory[:2], memory.slot]))
        _move_copies(job, relative.home, relative.memory, home, memory)
        memory = finder.own()
        options.on_message(f"{job.name} has taken over the memory of {relative.memory.name} in {relative.home.label}.")
        # The answer is used up: the memory may raise other questions, which the user has not seen.
        options.answers = replace(options.answers, keep_state=False)
    elif relative:
        raise finder.question(relative)
    elif memory not in home.memories():
        finder.check_home()
        if report := last_reported(home, memory):
            raise damaged(f"The state in {home.label}", f"{memory}.db is gone, though {report.path.name} ran with it")
        if not creates:
            raise _no_run(job)
        home.create(memory, new_store())
    space = workspace_on(home, memory, job, stack)
    space.command = typed_command(job.path, options)
    finder.note_home()
    return space


def _moving(job: Job) -> str:
    return f"{job.memory_name}.moving"


def _move_copies(job: Job, source: Home, memory: Memory, target: Home, new: Memory) -> None:
    for each in _copies(source, memory):
        moved = new._replace(copy=each.copy)
        if moved in target.memories():
            source.remove(each)
        else:
            move_memory(source, each, target, moved)
    target.write_shared(_moving(job), b"")


def _finish_moving(job: Job, home: Home, default: Home | None, stack: ExitStack) -> None:
    label, name, slot, new_slot = from_json(home.read_shared(_moving(job)) or b"")
    source = home if label == home.label or default is None else default
    if (source.label, name) != (home.label, job.memory_name):
        hold_lock(source, name, stack)
    _move_copies(job, source, Memory(name, slot), home, Memory(job.memory_name, new_slot))


def _no_run(job: Job) -> JobError:
    return JobError(f"{job.name} has had no run with these hosts. Start one with `{run_command(job.path)}`.")


def workspace_on(home: Home, memory: Memory, job: Job, stack: ExitStack) -> Workspace:
    """The caller holds the lock."""
    space = Workspace(home, memory, open_store(home, memory, has_lock=True), job.folder, job.path)
    stack.callback(lambda: space.store.close())
    space.store.take()
    if space.store.facet("adopts", bool):
        from rowferry.state.format1 import adopt

        adopt(job, space.store, space.folder)
    return space


def slot_of(job: Job) -> str:
    hosts = job.identity.hosts
    return digest([hosts, job.state.account])[:16] if job.state.account else hosts


def owner_now(job: Job, space: Workspace, now: float) -> Owner:
    earlier = space.store.facet("owner", Owner) or Owner()
    job_file = None
    if job.path:
        job_file = relative_to(job.path, space.home.folder) if space.home.folder else str(job.path)
    targets = _merged(earlier.targets or [], _targets(job))
    return Owner(job_file, now, targets, _merged(earlier.routes, _routes(job)), _servers(job))


class Finder:
    def __init__(self, job: Job, home: Home, options: Options, has_lock: bool) -> None:
        self._job, self._home, self._has_lock = job, home, has_lock
        self._answers, self._command = options.answers, typed_command(job.path, options)
        self.default_home = None if options.home else options.services.folder_home(job.folder / HOME)
        self._first = Memory(job.memory_name, slot_of(job))

    def own(self) -> Memory:
        """Of its memories, one for each account, that of the account whose credentials it has now."""
        copies = _copies(self._home, self._first)
        if len(copies) == 1 and not self._answers.again:
            return copies[0]
        used: dict[Memory, tuple[bool, float, bool]] = {}
        for memory in copies:
            with closing(open_store(self._home, memory, self._has_lock)) as store:
                if owner := store.facet("owner", Owner):
                    account = Account(self._job, store)
                    used[memory] = account.is_accepted, owner.used_at, account.is_in_doubt
        if not used:
            return self._first
        best = max(used, key=used.__getitem__)
        is_other_account = used[best][2]
        if is_other_account and self._answers.again:
            return self._first._replace(copy=max(memory.copy for memory in used) + 1)
        return best

    def relative(self) -> Relative | None:
        """Only for a job whose own memory holds nothing, and is not the later one."""
        if self._answers.again:
            return None
        own_used_at = -1.0
        for memory in _copies(self._home, self._first):
            with closing(open_here(self._home, memory, self._has_lock)) as store:
                if _has_done_anything(store):
                    return None
                if owner := store.facet("owner", Owner):
                    own_used_at = max(own_used_at, owner.used_at)
        return next((each for each in self._relatives() if each.used_at > own_used_at), None)

    def adopts(self, relative: Relative) -> bool:
        if relative.why != _OTHER_HOSTS:
            return self._answers.keep_state
        # To skip what was sent is to keep the memory. An idempotent job can only gain by keeping it.
        return self._answers.keep_state or self._answers.skip_sent or self._job.idempotent

    def question(self, relative: Relative) -> JobError:
        command, keeping = self._command, "it is the same job: go on from that memory"
        if self._job.state.account:  # after which no change of credentials is asked about
            keeping = f"that memory is of this job, and of the account '{self._job.state.account}': go on from it"
        if relative.why == _OTHER_HOSTS:
            keeping += "; --skip-sent does that and skips its rows"
        return asking(
            relative.why.format(name=relative.memory.name, home=relative.home.label),
            {f"{command} --keep-state": keeping, f"{command} --again": "it is another job or account: start afresh"},
        )

    def note_home(self) -> None:
        """Beside the job, if it has a folder there anyway. It is how a later edit of `state` is noticed."""
        default = self.default_home
        if default and default.path.is_dir() and self._last_home() != self._home_name():
            with suppress(OSError):
                default.write_shared(f"{self._job.name}.home", to_json(self._home_name()))

    def check_home(self) -> None:
        """For a job that has no memory in its home."""
        if (last := self._last_home()) and last != self._home_name() and not self._answers.again:
            raise asking(
                f"This job's last run kept its memory in {last}, and {self._home.label} has none for it.",
                {"state": "put it back as it was, or move that memory", f"{self._command} --again": "start afresh"},
            )

    def _home_name(self) -> str:
        """Empty for the default."""
        return self._home.label if self._job.state.folder or self._job.state.database else ""

    def _last_home(self) -> str:
        stored = self.default_home and self.default_home.read_shared(f"{self._job.name}.home")
        return str(from_json(stored)) if stored else ""

    def _relatives(self) -> Iterator[Relative]:
        job, home, default = self._job, self._home, self.default_home
        if default is None:
            return
        unplaced = Memory(job.name, job.identity.hosts)
        for memory in dict.fromkeys([unplaced, self._first, self._first._replace(slot=unplaced.slot)]):
            for place in (default, home):
                is_itself = (place.label, memory) == (home.label, self._first)
                is_default = place is default or memory.name == self._first.name
                for copy in _copies(place, memory) if is_default and not is_itself else ():
                    if owner := self._owner_of(place, copy):
                        yield Relative(place, copy, _OTHER_PLACE, owner.used_at)
        for place in (home, default) if home.label != default.label else (home,):
            owners = {memory: self._owner_of(place, memory) for memory in self._candidates(place)}
            found = {memory: owner for memory, owner in owners.items() if owner}
            for memory in sorted(found, key=lambda memory: -found[memory].used_at):
                if why := self._kinship(place, memory, found[memory]):
                    yield Relative(place, memory, why, found[memory].used_at)

    def _candidates(self, home: Home) -> list[Memory]:
        """A memory that is named after a job file which is still there is that job's."""
        own_names, folder = (self._first.name, self._job.name), self._job.folder
        return [each for each in home.memories() if each.name in own_names or not (folder / each.name).is_file()]

    def _kinship(self, home: Home, memory: Memory, owner: Owner) -> str | None:
        job, name = self._job, self._first.name
        are_unnamed = UNNAMED.fullmatch(name) and UNNAMED.fullmatch(memory.name)
        if memory.name == name or are_unnamed:
            has_other_output = memory.name == name and job.steps and owner.servers == _servers(job)
            shares_route = not job.state.account and set(_routes(job)).intersection(owner.routes)
            return _OTHER_HOSTS if has_other_output or shares_route else None
        if owner.job_file is None:
            return None
        file = resolved(owner.job_file, home.folder or job.folder)
        is_gone = home.folder is not None and not file.exists()
        is_same_file = job.path is not None and file == job.path.resolve() and "{{" not in (job.spec.state.name or "")
        if owner.targets is None:
            has_same_target = memory.slot == self._first.slot
        else:
            has_same_target = bool(set(_targets(job)).intersection(owner.targets))
        return _OTHER_NAME if (is_gone or is_same_file) and has_same_target else None

    def _owner_of(self, home: Home, memory: Memory) -> Owner | None:
        """None if it has done nothing that could be repeated, or cannot be read."""
        has_lock = self._has_lock and (home.label, memory.name) == (self._home.label, self._first.name)
        with suppress(RowferryError), closing(open_here(home, memory, has_lock)) as store:
            return store.facet("owner", Owner) if _has_done_anything(store) else None
        return None


_OTHER_PLACE = "This job's `state` is new, and {home} holds the memory that the job had before, as {name}."
_OTHER_NAME = "This job has no memory yet. But one of the job {name}, which is no longer there, has the same target."
_OTHER_HOSTS = (
    "Earlier runs sent rows to a server that this job still sends to, and the request is not idempotent. "
    "The job's other addresses have changed since, so it is not certain that these are the same rows."
)


def _has_done_anything(store: Store) -> bool:
    tables = ("rows", "positions", "loaded", "journal", "spool")
    return store.facet("moved", str) is not None or any(
        store.db.read(f"SELECT 1 FROM {name} LIMIT 1") for name in tables
    )


def _copies(home: Home, first: Memory) -> list[Memory]:
    return [memory for memory in home.memories() if memory[:2] == first[:2]]


def _merged(earlier: list[str], now: list[str]) -> list[str]:
    return list(dict.fromkeys([*now, *earlier]))[:100]


def _targets(job: Job) -> list[str]:
    """A request's address is taken up to its first value from the row, so /people and /people/{id} are one."""
    addresses = [step.url.prefix.partition("?")[0].rstrip("/") or step.spec.url for step in job.steps]
    if targets.is_stored(job):
        addresses += [job.target_of(plan.name) for plan in job.streams]
    return [digest(job.secrets.mask_credentials(address)) for address in addresses]


def _servers(job: Job) -> str:
    if not job.steps:
        return ""
    return digest([job.identity.hosts_read, sorted(set(map(host_of, job.steps))), job.state.account])


def _routes(job: Job) -> list[str]:
    """Jobs with no name of their own are told apart by their paths too."""
    by_path = bool(UNNAMED.fullmatch(job.name))
    sources = [plan.leaf.spec for plan in job.streams]
    paths = [(each.query, each.http and each.http.url.partition("?")[0]) for each in sources]
    read = [job.identity.hosts_read, by_path and paths]
    routes = [
        [read, host_of(step), by_path and step.spec.url.partition("?")[0]]
        for step in job.steps
        if step.risk != IDEMPOTENT
    ]
    return [hashlib.sha256(to_json(route)).hexdigest() for route in routes]
