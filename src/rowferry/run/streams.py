"""Makes a job's streams as intake reads them: for each, its sources from the outermost parent down."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rowferry.api.source import ApiSource
from rowferry.core.cursor import Cursor, ValueCursor
from rowferry.core.protocols import Level, Screen, Stream
from rowferry.core.reading import USUAL_IDS, Page, Partition, Source, id_field
from rowferry.core.rows import Key
from rowferry.engine.sources import BlockingSource, ListSource
from rowferry.files.read import read_files
from rowferry.http.caller import Caller
from rowferry.job.inputs import LevelPlan, StreamPlan
from rowferry.job.job import Fields, fields_of
from rowferry.run.inputs import Inputs
from rowferry.run.parents import children_of
from rowferry.run.screen import key_of, keys_of
from rowferry.run.versions import VersionSieve


def make_stream(inputs: Inputs, plan: StreamPlan, caller: Caller | None, screen: Screen) -> Stream:
    job, incremental = inputs.job, plan.leaf.spec.incremental
    stream = Stream(plan.name, _levels(inputs, plan, caller), Cursor() if inputs.replaced else plan.cursor, screen)
    if incremental and not inputs.replaced:
        stream.takes_repeats = bool(plan.leaf.key and (job.steps or job.output_database))
        if isinstance(plan.cursor, ValueCursor):
            plan.cursor.keeps_floor = not stream.takes_repeats
        if job.steps and not (job.keyed or job.idempotent) and incremental.cursor:
            fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers])
            stream.identity = None if None in fields else sorted({*filter(None, fields), *USUAL_IDS})
    stream.sieve = sieve_for(inputs, plan)
    stream.drops_twins = bool(plan.leaf.request and not inputs.replaced) and not _merges(inputs, plan)
    return stream


def _merges(inputs: Inputs, plan: StreamPlan) -> bool:
    """Whether the target holds one row for each key."""
    return bool(plan.leaf.key and (inputs.job.steps or inputs.job.output_database))


def sieve_for(inputs: Inputs, plan: StreamPlan) -> VersionSieve | None:
    """Only where a key that comes twice can matter, as it costs time for each row."""
    is_own, merges = not inputs.replaced, _merges(inputs, plan)
    cursor = plan.cursor if is_own and isinstance(plan.cursor, ValueCursor) else None
    has_parents = is_own and plan.leaf.spec.each is not None
    if merges and (cursor or has_parents or not inputs.job.steps):
        return VersionSieve(partial(keys_of, plan), cursor, merges=True)
    if cursor and plan.leaf.spec.paging:
        return VersionSieve(partial(_ids_of, plan), cursor, merges=False)
    return None


def _ids_of(plan: StreamPlan, page: Page, partition: Partition) -> list[Key]:
    field = id_field(page.rows)
    return keys_of(plan, page, partition) if plan.leaf.key else [key_of(row.get(field or "")) for row in page.rows]


def _levels(inputs: Inputs, plan: StreamPlan, caller: Caller | None) -> list[Level]:
    job = inputs.job
    if inputs.stand_in.levels:
        *parents, leaf = inputs.stand_in.levels
        return [*(Level(source, children_of(None, None, {None: True}, job.secrets)) for source in parents), Level(leaf)]
    row_fields = fields_of("row", [*plan.leaf.compilers, *job.request_compilers, *job.output_compilers])
    if len(job.streams) > 1:  # the request may read a column for one stream alone
        row_fields = dict.fromkeys(row_fields, False) | fields_of("row", plan.leaf.compilers)
    output = job.spec.output
    keeps_input = (output.keep_input or not output.columns) if output else not job.steps
    if keeps_input:
        row_fields[None] = True
    if inputs.stand_in.file:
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
        children = children_of(above, level if is_leaf else None, needs, job.secrets)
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
    is_other_kind = inputs.stand_in.file and paths and paths[0].suffix not in ("", Path(level.file or "").suffix)
    finds_records = level.file and options.records and not is_other_kind

    def records(document: Any) -> Any:
        return level.records({"body": document, "now": inputs.job.started_at})

    def read(partition: Partition) -> Iterator[Page]:
        return read_files(
            paths,
            wanted=[name for name, needed in named.items() if needed and name != "parent"],
            optional=[name for name, needed in named.items() if not needed],
            format=None if is_other_kind else options.format,
            encoding=options.encoding,
            delimiter=options.delimiter,
            sheet=options.sheet,
            columns=[str(name) for name in options.columns or ()],
            records=records if finds_records else None,
            uses_whole_row=None in fields,
            may_be_empty_export=bool(inputs.stand_in.file),
        )

    return BlockingSource(read)
