"""`rowferry state`: showing and forgetting what a job remembers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import msgspec
from msgspec import Struct

from rowferry.core.cursor import Position
from rowferry.core.errors import JobError, RowferryError
from rowferry.core.known import keyed_identity
from rowferry.core.times import from_epoch
from rowferry.core.values import from_json, to_text
from rowferry.job.job import Job
from rowferry.run.claims import Claims
from rowferry.run.faults import opening
from rowferry.run.keys import Keys
from rowferry.run.memories import Finder, open_workspace, owner_now, slot_of, workspace_on
from rowferry.run.options import Options
from rowferry.run.recover import close_books
from rowferry.run.status import has_live_workers, still_running
from rowferry.run.workspace import Workspace, forget_last_reported, hold_lock, open_home, open_store
from rowferry.state.database import Statement
from rowferry.state.fold import fold
from rowferry.state.home import Memory, new_store
from rowferry.state.reading import Reading, read_positions
from rowferry.state.rows import Rows
from rowferry.state.runs import Answers
from rowferry.state.store import Store, saving, setting


class Remembered(Struct):
    positions: dict[str, Any] = {}
    """For each partition's scope, its cursor value or token, or the spans of time that have been read."""
    rows: dict[str, int] = {}
    unfinished_run: str | None = None


def shown_position(stored: dict[str, Any]) -> Any:
    """None where nothing has been read yet."""
    position = msgspec.convert(stored, Position)
    if position.finished or position.kind == "window":
        spans = [[from_epoch(bound).strftime("%Y-%m-%dT%H:%M:%SZ") for bound in span] for span in position.finished]
        return spans or None
    return position.value


def current_store(job: Job, options: Options, stack: ExitStack) -> Workspace | None:
    """The memory that `run` would use, with its tables up to date unless a run is going on. It creates none."""
    home = stack.enter_context(closing(open_home(job.state, job.folder, options.services)))
    finder = Finder(job, home, options, has_lock=False)
    memory, relative = finder.own(), finder.relative()
    if relative and finder.adopts(relative):
        home, memory = relative.home, relative.memory
    elif relative:
        options.on_message(f"`run` would ask first. {finder.question(relative)}")
    if memory not in home.memories():
        return None
    if home.is_locked(memory.name):
        return Workspace(home, memory, stack.enter_context(closing(open_store(home, memory))), job.folder, job.path)
    hold_lock(home, memory.name, stack)
    space = workspace_on(home, memory, job, stack)
    fold(space.store)
    return space


def state(job: Job) -> Remembered:
    with opening() as stack:
        space = current_store(job, Options(), stack)
        if space is None:
            return Remembered()
        stored = read_positions(space.store.db)
        shown = {scope: shown_position(from_json(_shown(job, text))) for scope, text in stored.items()}
        positions = {_shown(job, scope): position for scope, position in shown.items() if position is not None}
        run = space.store.latest_run()
        unfinished = str(space.directory_of(run).path) if run and not run.finished else None
        return Remembered(positions, Rows(space.store.db).counts(), unfinished)


def _shown(job: Job, stored: str) -> str:
    """A position is shown as it is, even where it equals a setting. Only a credential in it is masked."""
    revealed = job.secrets.reveal(stored)
    return stored if revealed == stored else job.secrets.mask_credentials(revealed)


def reset(job: Job) -> None:
    options = Options()
    with opening() as stack:
        home = stack.enter_context(closing(open_home(job.state, job.folder, options.services)))
        if home.folder and not home.folder.is_dir():
            return
        hold_lock(home, job.memory_name, stack)
        memory, streams, live = Memory(job.memory_name, slot_of(job)), [plan.name for plan in job.streams], None
        with suppress(RowferryError, msgspec.DecodeError):  # a reset is also the way out of damage
            memory = Finder(job, home, options, has_lock=True).own()
            if memory in home.memories():
                with closing(open_store(home, memory, has_lock=True)) as store:
                    run = store.latest_run()
                    live = run if run and has_live_workers(store, run) else None
                    streams += store.facets("connector ", bool)
        if live:
            raise still_running(live)
        forget_last_reported(home, memory)
        home.remove(memory)
        home.create(memory, new_store())
        space = workspace_on(home, memory, job, stack)
        space.store.write([setting("owner", owner_now(job, space, options.services.clock.wall()))])  # it is not new
        for stream in streams:
            Claims(job, space, Answers()).give_up(stream)


def forget_key(job: Job, key: str) -> None:
    """In every stream that has it."""
    if not (job.steps and job.keyed):
        raise JobError(f"{job.name} remembers no keys: that needs a `request` and `input.key`.")
    with opening() as stack:
        store = _idle_store(job, stack)
        run = store.latest_accepted_run()
        prefixes = list(Keys(job, store).prefixes.values())
        if run and run.prefixes:
            prefixes += map(run.prefix_of, Reading(store.db, run).streams())
        identities = list({keyed_identity(prefix, key) for prefix in prefixes})
        if not Rows(store.db).find(identities):
            raise JobError(f"{job.name} remembers no row with the key '{key}'. Give it as `results.jsonl` has it.")
        store.write(_forgetting(store, [(identity,) for identity in identities]))


def _forgetting(store: Store, identities: list[tuple[str]]) -> Iterator[Statement]:
    for table in ("rows", "aside", "outputs", "answers"):
        yield f"DELETE FROM {table} WHERE identity = ?", list(identities)
    run = store.latest_accepted_run()
    if run and not run.finished:
        run.job_fingerprint = "forgot"  # it has decided its rows already, so a new run must follow it
        yield saving(run)


def forget_failed(job: Job) -> int:
    """They leave `export` and `--retry`. What they had applied stays known. Gives their number."""
    with opening() as stack:
        store = _idle_store(job, stack)
        count: int = store.db.read("SELECT count(*) FROM aside WHERE outcome = 'failed'")[0][0]
        store.write([("DELETE FROM aside WHERE outcome = 'failed'", ())])
        return count


def _idle_store(job: Job, stack: ExitStack) -> Store:
    options = Options()
    space = open_workspace(job, options, stack, creates=False)
    if run := space.store.latest_accepted_run():
        if has_live_workers(space.store, run):
            raise still_running(run)
        close_books(space, run, job, options.services.clock.wall())
    return space.store


def in_words(job_name: str, remembered: Remembered) -> str:
    lines = [f"{scope}: {to_text(position)}" for scope, position in remembered.positions.items()]
    if remembered.rows:
        lines.append("Rows: " + ", ".join(f"{count:,} {outcome}" for outcome, count in remembered.rows.items()))
    if remembered.unfinished_run:
        lines.append(f"Unfinished run: {remembered.unfinished_run}")
    return "\n".join(lines) or f"{job_name} remembers nothing yet."
