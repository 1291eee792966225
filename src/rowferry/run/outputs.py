"""Getting rows into the job's files and tables, whole and once."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from rowferry.api.sender import placeholder
from rowferry.core.errors import JobError
from rowferry.core.protocols import Loader
from rowferry.core.rows import SKIPPED, Block, Entry, Result, Verdict
from rowferry.core.values import from_json, from_json_lines
from rowferry.engine.load import entry_for
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.run.inputs import Inputs
from rowferry.state.disk import sync_file, sync_folder
from rowferry.state.lane import OwnedLane
from rowferry.state.memory import KnownRun, Memory
from rowferry.state.run_store import RunStore

if TYPE_CHECKING:
    from rowferry.sql.table import Table

STDOUT = "-"
_NOT_YET_SENT = Verdict(SKIPPED, "unprocessed", "")


class _Publishing(Struct):
    """Files that are complete beside their targets. Once this is noted, their rows count as delivered."""

    renames: dict[str, str]


def is_file(job: Job) -> bool:
    return job.spec.output is not None and job.spec.output.file not in (None, STDOUT)


def check_output(inputs: Inputs) -> None:
    job = inputs.job
    tables: dict[str, str] = {}
    for stream in job.streams:
        check_table(job, stream.name, tables)
    if not is_file(job):
        return
    from rowferry.files.write import check_target

    levels = [level for stream in job.streams for level in stream.levels if level.file or inputs.given.file]
    sources = {path.resolve() for level in levels for path in inputs.paths(level) or ()}
    appends: dict[Path, bool] = {}
    for stream in job.streams:
        target, append = target_of(job, stream.name), inputs.appends(stream.name, None) and not job.steps
        check_target(target, append=append)
        if appends.setdefault(target, append) != append:
            why = "an incremental stream adds to its file, and any other replaces it. Put {{ stream }} in the name."
            raise job.document.error(("output", "file"), why)
        if target in sources or target == (job.path and job.path.resolve()):
            raise job.document.error(
                ("output", "file"), f"{target.name} is also read by this job. Write to another file."
            )


def check_table(job: Job, stream: str, tables: dict[str, str]) -> None:
    """A key tells rows apart within one stream only. `tables` has the first stream of each table so far."""
    if not job.output_database or (other := tables.setdefault(job.output_target(stream).lower(), stream)) == stream:
        return
    leaves = [_plan_of(job, name).leaf for name in (other, stream)]
    if any(leaf.key for leaf in leaves) and not all(
        leaf.key and "stream" in leaf.row_compilers[0].names for leaf in leaves
    ):
        raise job.document.error(
            ("output",),
            f"the streams '{other}' and '{stream}' would share the table '{job.output_target(other)}', and replace "
            "each other's rows. Put {{ stream }} in `table`, for names that differ in more than case, "
            'or `stream` in every key, as in key: "[stream, row.id]".',
        )


def check_corrections(job: Job) -> None:
    from rowferry.files.write import check_target

    if (target := target_of(job, job.streams[0].name)).exists():
        try:
            check_target(target, append=True)
        except JobError:
            raise JobError(
                f"These exported rows would replace the others in {target.name}, which cannot be added to. "
                "Correct them in the job's own input, and run the job again."
            ) from None


def target_of(job: Job, stream: str) -> Path:
    if "stream" in job.output_names and (Path(stream).name != stream or stream == ".."):
        raise JobError(f"The stream '{stream}' cannot be part of a file's name. Write to a table instead.")
    return (job.folder / os.path.expanduser(job.output_target(stream))).resolve()


def _plan_of(job: Job, stream: str) -> StreamPlan:
    return next((plan for plan in job.streams if plan.name == stream), job.streams[0])


def open_table(job: Job, stream: str) -> "Table":
    from rowferry.sql.key import key_parts
    from rowferry.sql.table import Table

    plan, output = _plan_of(job, stream), job.spec.output
    assert output is not None
    parts = key_parts(str(plan.leaf.spec.key), output.columns or {}, output.keep_input or not output.columns)
    return Table(job.output_database, job.folder, job.output_target(stream), job.key_column(plan), parts)


class TableLoader:
    def __init__(self, job: Job, load_id: str) -> None:
        self._job, self._load_id = job, load_id
        self._tables: dict[str, tuple[Table, int]] = {}

    def position(self, stream: str) -> int:
        """How far the stream has been loaded. It is 0 before its first block."""
        if stream not in self._tables:
            table = open_table(self._job, stream)
            self._tables[stream] = table, table.position(f"{self._load_id}/{stream}")
        return self._tables[stream][1]

    def holds(self, block: Block) -> bool:
        return block.stop <= self.position(block.stream)

    async def load(self, blocks: list[Block]) -> None:
        await asyncio.to_thread(self._load, blocks)

    def _load(self, blocks: list[Block]) -> None:
        new = sorted((block for block in blocks if not self.holds(block)), key=lambda block: block.stream)
        for stream, group in groupby(new, lambda block: block.stream):
            same = list(group)
            rows = from_json_lines(b"".join(block.lines for block in same))
            table, after = self._tables[stream]
            table.load(rows, f"{self._load_id}/{stream}", same[-1].stop, after)
            self._tables[stream] = table, same[-1].stop

    def close(self) -> None:
        for table, _ in self._tables.values():
            table.close()


class _StdoutLoader:
    async def load(self, blocks: list[Block]) -> None:
        from rowferry.files.write import write_stdout

        await asyncio.to_thread(write_stdout, lambda: [block.lines for block in blocks])


def loader_for(job: Job, load_id: str, on_close: Callable[[Callable[[], None]], object]) -> Loader | None:
    """None for a file, which is published whole at the end."""
    assert job.spec.output is not None
    if job.spec.output.database:
        loader = TableLoader(job, load_id)
        on_close(loader.close)
        return loader
    return _StdoutLoader() if job.spec.output.file == STDOUT else None


def _stage(
    job: Job, streams: Iterable[str], lines: Callable[[list[str]], Iterable[bytes]], appends: Callable[[str], bool]
) -> dict[str, str]:
    from rowferry.files.write import stage_file

    by_target: dict[Path, list[str]] = {}
    for stream in streams:
        by_target.setdefault(target_of(job, stream), []).append(stream)
    columns = [] if job.spec.output and job.spec.output.keep_input else list(job.columns)
    renames: dict[str, str] = {}
    try:
        for target, names in by_target.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            staged = target.with_name(f".{target.name}.{job.name}.part")
            renames[str(staged)] = str(target)
            append = any(map(appends, names))
            stage_file(target, staged, lambda names=names: lines(names), columns=columns, append=append)  # type: ignore[misc]
            sync_file(staged)
            sync_folder(target.parent)
    except BaseException:
        for name in renames:
            Path(name).unlink(missing_ok=True)
        raise
    return renames


def _rename(renames: dict[str, str]) -> None:
    for staged, target in renames.items():
        if os.path.exists(staged):
            os.replace(staged, target)
            sync_folder(Path(target).parent)


def finish_publishing(store: RunStore) -> None:
    if publishing := store.note("publishing", _Publishing):
        _rename(publishing.renames)
        store.db.write([store.noting("publishing", None)])


def publish_spool(job: Job, store: RunStore, lane: OwnedLane, appends: Callable[[str], bool], now: float) -> None:
    """Writes the spooled rows to the job's files. They are acked in the commit that promises the renames."""
    entry, level, counted = Entry(now), lane.ack_level, set[int]()

    def lines(streams: list[str]) -> Iterator[bytes]:
        nonlocal level
        for block in lane.blocks(lane.ack_level):
            if block.start not in counted:
                counted.add(block.start)
                part, level = entry_for([block], now), block.stop
                entry.loaded += part.loaded
                entry.results += part.results
            if block.stream in streams and not block.pasts:
                yield block.lines

    streams = list(store.streams(running=False))
    if next(lane.blocks(lane.ack_level), None) is None:
        streams = [stream for stream in streams if not (appends(stream) and target_of(job, stream).exists())]
    renames = _stage(job, streams, lines, appends)
    lane.complete(level, entry, store.noting("publishing", _Publishing(renames)), store.noting("published", True))
    finish_publishing(store)


def publish_results(
    job: Job, store: RunStore, memory: Memory, run: KnownRun, finished: bool, incremental: bool
) -> None:
    """Writes the output of a job that sends, from everything that its runs have left in its memory."""
    output, outputs = job.spec.output, memory.outputs
    assert output is not None
    is_latest = (latest := memory.run()) is not None and latest.id == run.id
    if output.keep_input and is_latest:
        for rows in store.pending(job.risks):
            unsent = [
                Result(0, r.number, None, r.digest, r.key, -1, placeholder(r, job), _NOT_YET_SENT, r.past, r.stream)
                for r in rows
            ]
            memory.db.write(outputs.take(unsent, run.ordinal, run.partial))
    if is_latest and not run.partial and not incremental and not store.unread():
        # A job that only looks things up starts its output afresh. Any other may hold ids that exist nowhere else.
        outputs.drop_earlier(run.ordinal, succeeded_too=finished and job.idempotent and not job.keyed)
    streams = list(dict.fromkeys([*(store.streams(running=False) if finished else ()), *outputs.streams()]))
    if output.database:
        for stream in streams:
            _load_changes(job, memory, stream)
    elif output.file == STDOUT:
        from rowferry.files.write import write_stdout

        write_stdout(lambda: outputs.lines(streams))
    else:
        _rename(_stage(job, streams, outputs.lines, lambda stream: False))


def _load_changes(job: Job, memory: Memory, stream: str) -> None:
    load_id, adds_key = f"{memory.identity}/{stream}", job.key_column(_plan_of(job, stream)) == "_key"
    with closing(open_table(job, stream)) as table:
        version = table.position(load_id)
        while changed := memory.outputs.changed_since(version, stream):
            version = changed[-1][0]
            rows = [
                from_json(line) | ({"_key": identity} if adds_key else {})
                for _, identity, succeeded, line in changed
                if succeeded or isinstance(identity, str)  # with no key, a later success could not replace the row
            ]
            table.load(rows, load_id, version)
