"""Makes a job's streams as intake reads them: for each, its sources from the outermost parent down."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rowferry.api.source import ApiSource
from rowferry.core.cursor import Cursor, ValueCursor
from rowferry.core.errors import InputError, ReadError
from rowferry.core.protocols import Level, Stream
from rowferry.core.reading import Page, Partition, Source, scope_of
from rowferry.engine.sources import BlockingSource, ListSource
from rowferry.files.read import read_files
from rowferry.http.caller import Caller
from rowferry.job.inputs import LevelPlan, StreamPlan
from rowferry.job.job import Fields, Job, fields_of
from rowferry.run.inputs import Inputs
from rowferry.run.screen import Screen

USUAL_IDS = ("id", "Id", "ID", "_id", "uuid")
"""They tell rows apart even where the job does not send them."""


def make_streams(inputs: Inputs, caller: Caller | None, screen: Callable[[StreamPlan], Screen]) -> list[Stream]:
    if inputs.has_connector:
        from rowferry.run.connector import connector_stream

        return [
            connector_stream(inputs.job, plan, screen(plan), inputs.incremental_streams) for plan in inputs.job.streams
        ]
    return [_stream(inputs, plan, caller, screen(plan)) for plan in inputs.job.streams]


def _stream(inputs: Inputs, plan: StreamPlan, caller: Caller | None, screen: Screen) -> Stream:
    job, incremental = inputs.job, plan.leaf.spec.incremental
    stream = Stream(plan.name, _levels(inputs, plan, caller), Cursor() if inputs.replaced else plan.cursor, screen)
    if incremental and not inputs.replaced:
        stream.takes_repeats = bool(plan.leaf.key and (job.steps or job.output_database))
        if isinstance(plan.cursor, ValueCursor):
            plan.cursor.keeps_floor = not stream.takes_repeats
        if job.steps and not (job.keyed or job.idempotent) and incremental.cursor:
            fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers])
            stream.identity = None if None in fields else sorted({*filter(None, fields), *USUAL_IDS})
    return stream


def _levels(inputs: Inputs, plan: StreamPlan, caller: Caller | None) -> list[Level]:
    job = inputs.job
    if inputs.given.levels:
        *parents, leaf = inputs.given.levels
        return [*(Level(source, _children(job, None, {None: True})) for source in parents), Level(leaf)]
    row_fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers, *job.output_compilers])
    if len(job.streams) > 1:  # the request may read a column for one stream alone
        row_fields = dict.fromkeys(row_fields, False) | fields_of("row", plan.leaf.compilers)
    if inputs.given.file:
        return [Level(_file_source(inputs, plan.leaf, row_fields))]
    # From the rows upward, as a level must read the fields that the one below takes from its parent.
    levels, children, needs = [], None, Fields()
    for level, above in reversed(list(zip(plan.levels, [None, *plan.levels], strict=False))):
        is_leaf = level is plan.leaf
        fields = row_fields if is_leaf else fields_of("row", level.compilers) | needs
        levels.append(Level(_source(inputs, level, fields, above, caller), children))
        # A child that reads parent.parent needs all of it: which of its fields is not known.
        inherited: Fields = {None: True} if "parent" in needs else {}
        needs = fields_of("parent", level.compilers + (job.output_compilers if is_leaf else [])) | inherited
        children = _children(job, above, needs)
    if plan.listed is not None:
        levels.append(Level(ListSource(plan.listed), children))
    return levels[::-1]


def _source(
    inputs: Inputs, level: LevelPlan, fields: Fields, parent: LevelPlan | None, caller: Caller | None
) -> Source:
    if level.request:
        assert caller is not None
        return ApiSource(level, caller, parent.request.url.origin if parent and parent.request else None)
    if level.database:
        from rowferry.sql.table import read_query

        url, query = level.database, level.spec.query or ""
        return BlockingSource(lambda partition: read_query(url, inputs.job.folder, query, partition.state))
    return _file_source(inputs, level, fields)


def _file_source(inputs: Inputs, level: LevelPlan, fields: Fields) -> Source:
    options, paths = level.spec, inputs.paths(level)
    named = {name: needed for name, needed in fields.items() if name is not None}
    # The job's `format` describes its own file, not one of another kind that stands in for it.
    is_other_kind = inputs.given.file and paths and paths[0].suffix not in ("", Path(level.file or "").suffix)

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


def _children(job: Job, level: LevelPlan | None, needs: Fields) -> Callable[[Page, Partition], list[Partition]]:
    """A child keeps only the fields of its parent that the job reads, so it stays itself while others change."""
    mask = job.secrets.mask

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
