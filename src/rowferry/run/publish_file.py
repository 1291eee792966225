"""Puts a new output file in place, whole and once.

The file is written beside its target, the store notes that, and one rename makes it the output. Only then do its rows
count as delivered. After a crash the staged file tells which side of the rename we were on: while it is there, nothing
has happened. So another job may add to the same file in between, and a rename that fails loses nothing.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from rowferry.core.rows import Block, Entry
from rowferry.engine.load import entry_for
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.output_state import is_intact
from rowferry.run.workspace import Workspace
from rowferry.state.database import Statement
from rowferry.state.disk import sync_file, sync_folder, tail_of
from rowferry.state.facets import Written
from rowferry.state.loaded import forgetting_loaded
from rowferry.state.report import relative_to, resolved
from rowferry.state.runs import Run
from rowferry.state.store import Store, saving, setting


class Publishing(Struct):
    """The facet `publishing`."""

    target: str
    written: Written
    spooled_streams: list[str]
    """The streams whose blocks the file holds."""
    replaces: bool
    file: str = ""
    staged: str = ""


def publish_file(
    space: Workspace,
    run: Run,
    job: Job,
    stream: str,
    publishing: Publishing,
    lines: Callable[[], Iterable[bytes]],
    moves_aside: bool,
) -> Path | None:
    """Up to the rename; `acknowledge` must follow. Gives the new name of a file that was moved aside."""
    from rowferry.files.write import stage_file

    file = targets.file_of(job, stream)
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_name(f".{file.name}.{space.memory.name}.part")
    columns = [] if job.spec.output and job.spec.output.keep_input else list(job.columns)
    publishing.file, publishing.staged = relative_to(file, space.folder), relative_to(staged, space.folder)
    aside = file.with_name(f"{file.name}.before-{run.id}") if moves_aside and file.exists() else None
    try:
        stage_file(file, staged, lines, columns=columns, append=not publishing.replaces)
        sync_file(staged)
        sync_folder(file.parent)
        publishing.written.size = staged.stat().st_size
        publishing.written.tail = tail_of(staged, publishing.written.size)
    except BaseException:
        staged.unlink(missing_ok=True)
        raise
    space.store.write([setting("publishing", publishing)])
    try:
        if aside:
            os.replace(file, aside)
        os.replace(staged, file)
    except OSError as error:
        _abandon(space.store, staged)
        raise OSError(error.errno, error.strerror, str(file)) from None
    sync_folder(file.parent)
    return aside


def acknowledge(store: Store, run: Run, publishing: Publishing, entry: Entry) -> None:
    statements = [setting("publishing", None), setting(f"file {publishing.target}", publishing.written)]
    if publishing.replaces:
        statements.append(forgetting_loaded(publishing.target, run.number + 1))
    store.lane.commit(entry, *statements, *acking_streams(run, publishing.spooled_streams))


def acking_streams(run: Run, streams: list[str]) -> list[Statement]:
    run.published = sorted({*run.published, *streams})
    return [("DELETE FROM spool WHERE lane = 0 AND stream = ?", [(stream,) for stream in streams]), saving(run)]


def blocks_of(store: Store, streams: list[str]) -> Iterator[Block]:
    return (block for block in store.lane.blocks(store.lane.ack_level) if block.stream in streams)


def finish_publishing(space: Workspace, run: Run, now: float) -> None:
    """After a crash."""
    publishing = space.store.facet("publishing", Publishing)
    if publishing is None:
        return
    staged, file = resolved(publishing.staged, space.folder), resolved(publishing.file, space.folder)
    # Should the staged file have been cleared away, or the disk with it, the rows are still in the spool.
    is_in_place = not staged.exists() and (is_intact(file, publishing.written) or _was_added_to(file, publishing))
    if is_in_place:
        acknowledge(space.store, run, publishing, entry_for(blocks_of(space.store, publishing.spooled_streams), now))
    else:
        _abandon(space.store, staged)


def _was_added_to(file: Path, publishing: Publishing) -> bool:
    """By another job, which may have written all of it again to widen its header."""
    return not publishing.replaces and file.is_file() and file.stat().st_size > publishing.written.size


def _abandon(store: Store, staged: Path) -> None:
    store.write([setting("publishing", None)])  # first, or a crash here would look like a rename
    staged.unlink(missing_ok=True)
