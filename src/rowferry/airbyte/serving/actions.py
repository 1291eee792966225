"""A job's input as an Airbyte source connector. Each stream is a run of its own, in a folder that is thrown away."""

import copy
import tempfile
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Any

from rowferry.airbyte.serving.messages import NO_STATE, Emitter, StreamEmitter, seed
from rowferry.core.errors import Halt, JobError, RowferryError, nearest
from rowferry.core.protocols import Stop
from rowferry.core.rows import Block
from rowferry.core.secrets import Secrets
from rowferry.core.values import Record, from_json_lines
from rowferry.job.document import Document
from rowferry.job.inputs import DEFAULT_STREAM, env_names_in
from rowferry.job.job import Job
from rowferry.run.options import Options
from rowferry.run.start import start
from rowferry.run.summary import trouble_of
from rowferry.state.home import FolderHome
from rowferry.template.environment import Environment
from rowferry.template.expression import Expression

_DRAFT = "http://json-schema.org/draft-07/schema#"
_TYPES = {str: "string", bool: "boolean", int: "integer", dict: "object", list: "array", type(None): "null"}


def _schema(rows: list[Record]) -> dict[str, Any]:
    """Only a sample was seen, so any field may be null, a whole number's may have decimals, and others may come."""
    kinds: dict[str, set[str]] = {}
    for row in rows:
        for name, value in row.items():
            kinds.setdefault(name, set()).add("number" if isinstance(value, Decimal) else _TYPES[type(value)])
    properties = {}
    for name, found in kinds.items():
        found = {"number" if kind == "integer" else kind for kind in found} - {"null"}
        properties[name] = {"type": ["null", *sorted(found or {"string"})]}
    return {"$schema": _DRAFT, "type": "object", "additionalProperties": True, "properties": properties}


def _field_of(expression: Expression | None) -> list[str]:
    """Empty unless it is a field of the row as it stands."""
    path = expression and expression.only_path
    return list(path[1:]) if path and path[0] == "row" else []


class _Sample:
    def __init__(self, stop: Stop) -> None:
        self.rows: list[Record] = []
        self._stop = stop

    async def load(self, blocks: list[Block]) -> None:
        self.rows += from_json_lines(b"".join(block.lines for block in blocks))
        if self.rows:
            self._stop.force()


class Connector:
    def __init__(self, job_file: Path, config: dict[str, str], emit: Emitter, stop: Stop) -> None:
        self._path, self._config, self._emit, self._stop = job_file.absolute(), config, emit, stop
        document = Document.read(self._path)
        source = document.to_spec().input
        if source.airbyte:
            raise document.error(("input", "airbyte"), "this is a connector already. Run its own command.")
        self._document = document.only_reading()
        self._names = list(source.streams or [DEFAULT_STREAM])

    def spec(self) -> dict[str, Any]:
        """It is asked for before any value is known, so the job cannot be compiled."""
        needed = env_names_in(self._document.data)
        env = Environment(self._path.parent, Secrets())
        schema = {
            "$schema": _DRAFT,
            "title": self._path.stem,
            "type": "object",
            "required": sorted(name for name in needed if needed[name] and not env.get(name)),
            "properties": {name: {"type": "string", "title": name, "airbyte_secret": True} for name in sorted(needed)},
            "additionalProperties": True,
        }
        return {"connectionSpecification": schema}

    async def discover(self) -> dict[str, Any]:
        return {"streams": [await self._describe(self._job(name)) for name in self._names]}

    async def read(self, modes: dict[str, str], states: dict[str, Any]) -> bool:
        """Whether every stream was read to its end. One that fails spares the others."""
        complete = True
        jobs = {name: self._job(name) for name in modes if name in self._names}
        for name, mode in modes.items():
            if self._stop.requested:
                return False
            self._emit.status(name, "STARTED")
            try:
                if name not in jobs:
                    raise JobError(f"{self._path.name} has no stream '{name}'.{nearest(name, self._names)}")
                await self._read(jobs[name], states.get(name) if mode == "incremental" else None)
                self._emit.status(name, "COMPLETE")
            except RowferryError as error:
                self._emit.error(error, name)
                self._emit.status(name, "INCOMPLETE")
                complete = False
        return complete

    def _job(self, name: str) -> Job:
        document = copy.copy(self._document)
        if streams := document.data.get("input", {}).get("streams"):
            document.data = document.data | {"input": document.data["input"] | {"streams": {name: streams[name]}}}
        return Job(document, self._path.parent, self._path, self._config)

    async def _describe(self, job: Job) -> dict[str, Any]:
        plan, stop = job.streams[0], Stop()
        sample = _Sample(stop)
        options = Options(stop=stop, loader=sample, on_message=self._emit.log)
        options.on_progress = lambda _: stop.force() if self._stop.requested else None
        with tempfile.TemporaryDirectory(prefix="rowferry-") as scratch:
            options.home = FolderHome(Path(scratch))
            summary = await start(job, options)
        if not (sample.rows or summary.ok):
            raise Halt(trouble_of(summary))
        stream: dict[str, Any] = {"name": plan.name, "supported_sync_modes": ["full_refresh"]}
        stream["json_schema"] = _schema(sample.rows)
        if key := _field_of(plan.leaf.key_expression):
            stream["source_defined_primary_key"] = [key]
        if plan.leaf.spec.incremental:
            stream |= {"supported_sync_modes": ["full_refresh", "incremental"], "source_defined_cursor": True}
            if cursor := _field_of(plan.leaf.cursor_expression):
                stream["default_cursor_field"] = cursor
        return stream

    async def _read(self, job: Job, state: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="rowferry-") as scratch, ExitStack() as closing:
            home = FolderHome(Path(scratch))
            state = seed(job, home, state) if job.streams[0].cursor.incremental else NO_STATE
            reading = StreamEmitter(job, self._emit, state, closing)
            stop = Stop()  # of its own, as a halt is this stream's alone
            options = Options(stop=stop, loader=reading, on_message=self._emit.log, on_start=reading.open, home=home)
            options.on_progress = lambda _: stop.force() if self._stop.requested else reading.look()
            try:
                summary = await start(job, options)
                reading.end(summary)
            finally:
                reading.checkpoint()
        if not summary.ok:
            raise Halt(trouble_of(summary))
