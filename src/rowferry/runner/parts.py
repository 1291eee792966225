"""Makes a job's sources, screens and sender."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import xxhash
from msgspec import Struct

from rowferry.connectors.api_reader import ApiSource
from rowferry.connectors.read import find_files, read_files
from rowferry.connectors.sources import BlockingSource, ListSource
from rowferry.core.cursor import Cursor, ValueCursor
from rowferry.core.errors import InputError, JobError, ReadError
from rowferry.core.protocols import Clock, Level, Meter, Stream
from rowferry.core.rate import Pace
from rowferry.core.reading import Page, Partition, Source, scope_of
from rowferry.core.values import from_json
from rowferry.http.caller import Caller, Transport
from rowferry.http.limiter import Limiter, local_pace
from rowferry.http.oauth2 import Vault
from rowferry.job import spec
from rowferry.job.inputs import LevelPlan, StreamPlan
from rowferry.job.job import Job, fields_of
from rowferry.job.template import Compiler
from rowferry.runner.screen import Screen
from rowferry.store.run_store import RunStore, read_positions

STDIN = "-"
ADDS = "adds to its file"
REPLACES = "replaces the files of"
"""A run's notes that override whether its streams add to their files."""
REAL_CLOCK = Clock(time.monotonic, time.time)


class Given(Struct):
    """Rows that stand in for the job's own input."""

    file: str | None = None
    levels: list[Source] | None = None
    """A source of the caller's, after the source of its parents if it has one."""
    whole: bool = True
    """Whether it is all read and checked before anything is sent."""


class Outside(Struct):
    """What the parts need of the world. A test may pass in its own."""

    clock: Clock = REAL_CLOCK
    chance: Callable[[], float] = random.random
    transport: Transport | None = None
    make_pace: Callable[[str, float], Pace] = local_pace


def make_caller(job: Job, vault: Vault, meter: Meter, outside: Outside, closing: AsyncExitStack) -> Caller:
    execution, clock, transport = job.spec.execution, outside.clock, outside.transport
    if transport is None:
        from rowferry.http.client import Client, Settings

        timeout, tls = execution.timeout, execution.tls
        waits = [spec.seconds(getattr(timeout, name)) for name in timeout.__struct_fields__]
        files = [
            job.folder / name if name else None
            for name in map(job.fixed_text, (tls.ca_file, tls.cert_file, tls.key_file))
        ]
        transport = Client(Settings(waits[0], waits[1], sum(waits), *files))
        closing.callback(transport.close)
    per_second = execution.rate_limit.per_second if execution.rate_limit else None
    respect = job.spec.retry.respect_retry_after
    limiter = Limiter(
        per_second, monotonic=clock.monotonic, wall=clock.wall, respect_retry_after=respect, make_pace=outside.make_pace
    )
    return Caller(
        transport,
        limiter,
        job.policy,
        secrets=job.secrets,
        vault=vault,
        clock=clock,
        meter=meter,
        chance=outside.chance,
    )


class Inputs:
    """Where a job's rows come from in this run."""

    def __init__(self, job: Job, given: Given) -> None:
        self.job, self.given = job, given
        self.replaced = bool(given.file or given.levels)
        if self.replaced and len(job.streams) > 1:
            raise JobError(f"{job.name} has several streams, so other rows cannot stand in for its input.")
        leaves = [stream.leaf for stream in job.streams]
        if not self.replaced and not leaves[0].has_source:
            raise job.document.error(
                ("input",), "say where the rows come from, with one of: file, http, database, airbyte."
            )
        if given.file and (
            lost := {name for each in self._row_compilers() for name in each.names} & {"parent", "window"}
        ):
            raise JobError(
                f"{job.name} uses `{min(lost)}` for its rows, and rows from a file have none. "
                "To send a run's failed rows again, use `rowferry resume --retry failed`."
            )
        self.whole = given.whole if self.replaced else all(leaf.file for leaf in leaves)
        self.incremental = not self.replaced and any(stream.cursor.incremental for stream in job.streams)
        self._has_connector = not self.replaced and leaves[0].connector is not None
        plans = job.streams if self.incremental and not self._has_connector else []
        self.incremental_streams = {plan.name for plan in plans if plan.cursor.incremental}
        """A connector's are added when it has been asked."""
        self.renews = self.incremental and not self._has_connector
        """Whether `run`, continuing an unfinished run, also looks for what is new since it began."""

    def _row_compilers(self) -> list[Compiler]:
        return [*self.job.streams[0].leaf.row_compilers, *self.job.output_compilers]

    def appends(self, stream: str, store: RunStore | None) -> bool:
        """Whether the stream's rows are added to its file, or replace it. There is no store before a run begins."""
        if store and store.note(ADDS, bool):
            return True
        if self.replaced:
            return self.job.streams[0].leaf.spec.incremental is not None  # the file holds what is not read again
        if store and stream in (store.note(REPLACES, list[str]) or ()):
            return False
        if self._has_connector and store:  # this process may have had nothing left to ask the connector
            stored = read_positions(store.db).get(self.job.streams[0].name, "{}")
            value = from_json(self.job.secrets.reveal(stored)).get("value")
            return isinstance(value, dict) and stream in value.get("incremental", ())
        return stream in self.incremental_streams

    def fingerprint(self) -> str | None:
        """Of the files' content. None for rows that cannot be read a second time to compare."""
        digest = xxhash.xxh3_128()
        levels = [level for stream in self.job.streams for level in stream.levels if level.file]
        if self.given.levels:
            return None if self.given.whole else ""
        for level in [self.job.streams[0].leaf] if self.given.file else levels:
            paths = self.paths(level)
            if paths is None or not all(path.is_file() for path in paths):
                return None
            for path in paths:
                with path.open("rb") as file:
                    while chunk := file.read(1 << 20):
                        digest.update(chunk)
                digest.update(b"\0")
        return digest.hexdigest()

    def paths(self, level: LevelPlan) -> list[Path] | None:
        name = self.given.file or level.file or ""
        return None if name == STDIN else find_files(name, self.job.folder)

    def shares_origin_with_target(self) -> bool:
        """Writing to the server that we page would shift its pages. An origin that is not fixed may be any."""
        read = {level.request.url.origin for s in self.job.streams for level in s.levels if level.request}
        written = {step.url.origin for step in self.job.steps if step.method not in ("GET", "HEAD")}
        return not self.replaced and bool(read and written and (read & written or None in read | written))

    def streams(self, caller: Caller | None, screen: Callable[[StreamPlan], Screen]) -> list[Stream]:
        if self._has_connector:
            from rowferry.runner.airbyte_input import connector_stream

            return [
                connector_stream(self.job, plan, screen(plan), self.incremental_streams) for plan in self.job.streams
            ]
        return [self._stream(plan, caller, screen(plan)) for plan in self.job.streams]

    def _stream(self, plan: StreamPlan, caller: Caller | None, screen: Screen) -> Stream:
        job, incremental = self.job, plan.leaf.spec.incremental
        stream = Stream(plan.name, self._levels(plan, caller), Cursor() if self.replaced else plan.cursor, screen)
        if incremental and not self.replaced:
            stream.takes_repeats = bool(plan.leaf.key and (job.steps or job.output_database))
            if isinstance(plan.cursor, ValueCursor):
                plan.cursor.keeps_floor = not stream.takes_repeats
            if job.steps and not (job.keyed or job.idempotent) and incremental.cursor:
                fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers])
                stream.identity = None if None in fields else sorted(filter(None, fields))
        return stream

    def _levels(self, plan: StreamPlan, caller: Caller | None) -> list[Level]:
        job = self.job
        if self.given.levels:
            *parents, leaf = self.given.levels
            return [*(Level(source, self._children(None, {None: True})) for source in parents), Level(leaf)]
        row_fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers, *job.output_compilers])
        if len(job.streams) > 1:  # the request may read a column for one stream alone
            row_fields = dict.fromkeys(row_fields, False) | fields_of("row", plan.leaf.compilers)
        if self.given.file:
            return [Level(self._file_source(plan.leaf, row_fields))]
        levels, children, needs = [], None, dict[str | None, bool]()
        for index in reversed(range(len(plan.levels))):
            level = plan.levels[index]
            fields = row_fields if level is plan.leaf else fields_of("row", level.compilers) | needs
            levels.append(
                Level(self._source(level, fields, plan.levels[index - 1] if index else None, caller), children)
            )
            # A child that reads parent.parent needs all of it: which of its fields is not known.
            inherited: dict[str | None, bool] = {None: True} if "parent" in needs else {}
            needs = (
                fields_of("parent", [*level.compilers, *(job.output_compilers if level is plan.leaf else [])])
                | inherited
            )
            children = self._children(plan.levels[index - 1] if index else None, needs)
        if plan.listed is not None:
            levels.append(Level(ListSource(plan.listed), children))
        return levels[::-1]

    def _source(
        self, level: LevelPlan, fields: dict[str | None, bool], parent: LevelPlan | None, caller: Caller | None
    ) -> Source:
        if level.request:
            assert caller is not None
            return ApiSource(level, caller, parent.request.url.origin if parent and parent.request else None)
        if level.database:
            from rowferry.connectors.sql_table import read_query

            url, query = level.database, level.spec.query or ""
            return BlockingSource(lambda partition: read_query(url, self.job.folder, query, partition.state))
        return self._file_source(level, fields)

    def _file_source(self, level: LevelPlan, fields: dict[str | None, bool]) -> Source:
        options, paths = level.spec, self.paths(level)
        named = {name: needed for name, needed in fields.items() if name is not None}
        # The job's `format` describes its own file, not one of another kind that stands in for it.
        is_other_kind = self.given.file and paths and paths[0].suffix not in ("", Path(level.file or "").suffix)

        def read(partition: Partition) -> Iterator[Page]:
            return read_files(
                paths,
                wanted=[name for name, needed in named.items() if needed and name != "parent"],
                optional=[name for name, needed in named.items() if not needed],
                format=None if is_other_kind else options.format,
                encoding=options.encoding,
                delimiter=options.delimiter,
                sheet=options.sheet,
            )

        return BlockingSource(read)

    def _children(
        self, level: LevelPlan | None, needs: dict[str | None, bool]
    ) -> Callable[[Page, Partition], list[Partition]]:
        """A child keeps only the fields of its parent that the job reads, so it stays itself while others change."""
        mask = self.job.secrets.mask

        def child(parent: Any, above: Partition) -> Partition:
            identity = None
            if isinstance(parent, dict):
                identity = (
                    level and level.key and level.key({"row": parent, "parent": above.parent, "stream": above.stream})
                )
                if "parent" in needs and "parent" not in parent:
                    parent = {**parent, "parent": above.parent}
                if needs and None not in needs:
                    parent = {name: parent[name] for name in needs if name in parent}
            scope = scope_of(
                above.stream,
                [above.parent, identity] if identity and above.parent else identity or parent,
                above.level + 1,
            )
            return Partition(stream=above.stream, level=above.level + 1, scope=mask(scope), parent=parent)

        def children(page: Page, above: Partition) -> list[Partition]:
            for index, fault in page.faults.items():
                error = InputError if page.lines else ReadError
                raise error(f"{page.origin}, {page.unit} {page.lines[index] if page.lines else index}: {fault}")
            rows = page.rows
            if level and (where := level.where):
                rows = [row for row in rows if where({"row": row, "parent": above.parent, "stream": above.stream})]
            return [child(row, above) for row in rows]

        return children
