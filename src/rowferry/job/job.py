"""A job: the frozen description of what to move, checked and compiled."""

import os
import re
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import UNSET

from rowferry.core import retry
from rowferry.core.errors import JobError, RowError, nearest
from rowferry.core.secrets import Secrets
from rowferry.core.values import OMIT
from rowferry.job import spec
from rowferry.job.document import Document
from rowferry.job.identity import Identity, address_of
from rowferry.job.inputs import ROW_NAMES, StreamPlan, env_names_in, plan_streams
from rowferry.job.outline import Outline, digest
from rowferry.job.request import REPLY_NAMES, RequestPlan, compile_rules
from rowferry.job.state import plan_state
from rowferry.template.compiler import Compiler
from rowferry.template.environment import Environment
from rowferry.template.expression import Evaluate, Expression, Names
from rowferry.template.place import dotted

Fields = dict[str | None, bool]
"""Fields that a job reads, in order, and whether each must be there. None is the whole value."""

_RESERVED = {*ROW_NAMES, *REPLY_NAMES, "key", "env", "now", "omit", "items", "result", "token", "parent", "page"}
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")  # One letter alone is a drive.


def fields_of(name: str, compilers: Iterable[Compiler]) -> Fields:
    """The fields of `name` that they read."""
    fields: Fields = {}
    for compiler in compilers:
        for leaf in compiler.leaves:
            for (owner, field), needed in leaf.fields.items():
                if owner == name:
                    fields[field] = needed or fields.get(field, False)
    return fields


class Job:
    def __init__(self, document: Document, folder: Path, path: Path | None, env: Mapping[str, str] | None) -> None:
        self.document, self.folder, self.path = document, folder, path
        self.name, self.started_at = document.name, int(time.time())
        self.spec = document.to_spec()
        self.secrets = Secrets()
        self.env = Environment(folder, self.secrets, env)
        self.lacks_credentials = False
        """Only the workers of a cluster have them, and this process has stand-ins."""
        try:
            self._plan()
        except JobError as error:  # it may quote a value from `env`
            raise JobError(self.secrets.mask(str(error))) from None

    def _plan(self) -> None:
        document = self.document
        self.streams = plan_streams(self.spec.input, document, self._new_compiler, self.secrets)
        self.request_compilers: list[Compiler] = []
        self.output_compilers: list[Compiler] = []
        self.has_streams = bool(self.spec.input.streams or self.spec.input.airbyte)
        self.keyed = all(stream.leaf.key for stream in self.streams)
        if self.spec.requests and not self.keyed and any(stream.leaf.key for stream in self.streams):
            raise document.error(("input", "streams"), "give every stream a `key`, or none.")
        self._row_names = [*ROW_NAMES, "key"] if self.keyed else [*ROW_NAMES]
        self.step_names = [step.name for step in self.spec.requests if step.name]
        self.steps = [self._plan_step(index) for index in range(len(self.spec.requests))]
        self._plan_batch()
        self._plan_output()
        self.idempotent = all(step.risk == retry.IDEMPOTENT for step in self.steps)
        self.state = plan_state(self.spec.state, self.folder, self._new_compiler(()))
        self.identity = Identity(
            self.spec, self.streams, self.steps, self.output_database, self.reply_columns, self._new_outline
        )
        for credential in self.identity.credentials:
            self.secrets.add(dotted(credential.place), credential.value)
        if self.spec.state.varies:
            self._check_varies()

    def _check_varies(self) -> None:
        used = env_names_in(self.document.data)
        for index, name in enumerate(self.spec.state.varies):
            if name not in used:
                advice = nearest(name.removeprefix("env."), used) or " Remove it."
                raise self.document.error(("state", "varies", index), f"the job does not use env.{name}.{advice}")

    @classmethod
    def load(cls, path: Path, env: Mapping[str, str] | None = None) -> "Job":
        path = path.absolute()
        return cls(Document.read(path), path.parent, path, env)

    @classmethod
    def from_data(cls, data: Mapping[str, Any], name: str, folder: Path, env: Mapping[str, str] | None = None) -> "Job":
        return cls(Document.of(name, data), folder.absolute(), None, env)

    @property
    def risks(self) -> list[str]:
        """After a crash, a body that holds `now` would differ, and its idempotency key would no longer protect it."""
        changing = {"now", "items"} if self.item and "now" in self.item_compiler.names else {"now"}
        return [retry.UNSAFE if step.risk == retry.KEYED and changing & step.uses else step.risk for step in self.steps]

    @property
    def policy(self) -> retry.Policy:
        given = self.spec.retry
        backoffs = spec.seconds(given.initial_backoff_seconds), spec.seconds(given.max_backoff_seconds)
        statuses = frozenset(given.statuses)
        return retry.Policy(given.max_attempts, statuses, *backoffs, given.jitter_ratio, given.respect_retry_after)

    def key_column(self, stream: StreamPlan) -> str | None:
        """The field that carries a row's key to a table: the key's own, if the output copies it, else `_key`."""
        output, key = self.spec.output, stream.leaf.key_expression
        if not (output and output.database and key):
            return None
        path = key.only_path
        if path is None or len(path) != 2 or path[0] != "row":
            return "_key"
        for name, column in self.column_expressions.items():
            if column.only_path == path:
                return name
        is_kept = not self.columns or (output.keep_input and path[1] not in self.columns)
        return path[1] if is_kept else "_key"

    @property
    def memory_name(self) -> str:
        return self.state.name or self.name

    def plan_of(self, stream: str) -> StreamPlan:
        """A connector's streams share one."""
        return next((plan for plan in self.streams if plan.name == stream), self.streams[0])

    def row_context(self, plan: StreamPlan) -> set[tuple[str, ...]]:
        """What a row's key, `where` and output columns read of its partition."""
        leaves = [leaf for compiler in (*plan.leaf.row_compilers, *self.output_compilers) for leaf in compiler.leaves]
        return {path[:2] for leaf in leaves for path in leaf.paths if path[0] in ("parent", "window", "state")}

    @property
    def reply_columns(self) -> list[str]:
        """The output's columns that need a reply."""
        return [name for name in self.columns if name not in self.row_columns] if self.steps else []

    def column_id(self, name: str) -> str:
        """It changes with what the column reads, and not with its name."""
        assert self.spec.output and self.spec.output.columns
        return digest(self.spec.output.columns[name])

    def only_reading(self) -> "Job":
        """The same input, with no request and no output."""
        return Job(self.document.only_reading(), self.folder, self.path, self.env.given)

    def fixed_text(self, node: Any) -> str:
        return self._new_compiler(()).fixed_text(node, ("execution",))

    def need_target(self) -> None:
        if not self.steps and not self.spec.output:
            raise JobError(f"{self.name}: the rows go nowhere. Add a `request`, an `output`, or both.")

    def _new_compiler(self, names: Collection[str], lenient: bool = False) -> Compiler:
        return Compiler(self.document, self.env, names, lenient)

    def _new_outline(self) -> Outline:
        return Outline(self.document, self.env, self.spec.state.varies)

    def _request_compiler(self, names: Collection[str], lenient: bool = False) -> Compiler:
        self.request_compilers.append(self._new_compiler(names, lenient))
        return self.request_compilers[-1]

    def _plan_step(self, index: int) -> RequestPlan:
        request = self.spec.requests[index]
        place = ("request",) if self.spec.request else ("steps", index)
        earlier = {step.name for step in self.spec.requests[:index] if step.name}
        if request.name and request.name in earlier | _RESERVED:
            raise self.document.error((*place, "name"), "this name is taken. Choose another.")
        replies = earlier | (REPLY_NAMES if index else set())
        names = {*(["items", "stream"] if self.spec.batch else self._row_names), *replies}
        pulled = {"row"} if all(stream.leaf.request for stream in self.streams) else set()
        plan = RequestPlan(
            request,
            place,
            lambda more, lenient: self._request_compiler({*names, *more}, lenient),
            self.secrets,
            reading=False,
            from_replies=replies | pulled,
        )
        if plan.until and plan.risk != retry.IDEMPOTENT:
            advice = "Poll in a step of its own with `method: GET`, or set `idempotent: true`."
            raise self.document.error(
                (*place, "until"), f"this would repeat a request that is not idempotent. {advice}"
            )
        return plan

    def _plan_batch(self) -> None:
        batch = self.spec.batch
        self.item: Evaluate | None = None
        self.results = self.match_key = self.match_index = None
        self.item_rules: list[retry.Rule] = []
        if batch is None:
            return
        if not any("items" in step.uses for step in self.steps):
            raise self.document.error(("batch",), 'no request holds the rows. Put "{{ items }}" in the body.')
        if batch.match_key and not self.keyed:
            raise self.document.error(("batch", "match_key"), "this needs `input.key`, to match against.")
        self.item_compiler = self._request_compiler(self._row_names)
        evaluate = self.item_compiler.value(
            "{{ row }}" if batch.item is UNSET else batch.item, ("batch", "item")
        ).evaluate

        def item(names: Names) -> Any:
            if (value := evaluate(names)) is OMIT:
                raise RowError("batch.item: it is `omit`. Leave rows out with input.where.")
            return value

        self.item = item
        replies = [*REPLY_NAMES, *self.step_names, "items"]

        def compiled(key: str, *more: str) -> Evaluate | None:
            source = getattr(batch, key)
            return source and self._request_compiler([*replies, *more]).expression(source, ("batch", key))

        self.results, self.match_key = compiled("results"), compiled("match_key", "result")
        self.match_index = compiled("match_index", "result")
        names = [*replies, *self._row_names, "result"]
        self.item_rules = compile_rules(batch.rules, ("batch", "rules"), lambda: self._request_compiler(names, True))
        for index, rule in enumerate(batch.rules):
            if rule.then == retry.SPLIT:
                raise self.document.error(("batch", "rules", index, "then"), "`split` belongs in the request's rules.")

    def _plan_output(self) -> None:
        output = self.spec.output
        self.columns: dict[str, Evaluate] = {}
        self.column_expressions: dict[str, Expression] = {}
        self.row_columns: set[str] = set()
        """The output's columns that need only the row."""
        self.strict_columns: dict[str, Evaluate] = {}
        """The same columns, raising RowError where what they name is missing."""
        self.output_database = ""
        if output is None:
            return
        if output.mode == "replace":
            self._check_replace()
        names = list(self._row_names)
        if self.steps:
            names += [*REPLY_NAMES, *self.step_names]
            if self.results:
                names.append("result")
        else:
            names += [name for name in ("parent", "window") if all(name in s.leaf.names for s in self.streams)]
        self.output_compilers.append(compiler := self._new_compiler(names, lenient=True))
        for name, node in (output.columns or {}).items():
            column = compiler.value(node, ("output", "columns", name))
            self.columns[name], self.column_expressions[name] = column.evaluate, column
            self.strict_columns[name] = self._new_compiler(names).value(node, ("output", "columns", name)).evaluate
            if column.names.issubset(self._row_names):
                self.row_columns.add(name)
        if output.database:
            self.output_database = self._new_compiler(()).fixed_text(output.database, ("output", "database"))
            self.secrets.add_password_of("output.database", self.output_database)
            if output.table is None and not self.has_streams:
                raise self.document.error(("output",), "add `table`, the name of the table to write.")
        place = ("output", "file" if output.file else "table")
        target = self._new_compiler(["stream"]).value(output.file or output.table or "{{ stream }}", place)
        if "now" in target.names:
            raise self.document.error(place, "a resume must find the same name, so `now` cannot be part of it.")
        self.output_names, self._target = target.names, target.evaluate
        name = self.output_target(self.streams[0].name)
        if not name:
            raise self.document.error(place, "this is empty. Give a name.")
        if output.file and (scheme := _URL_SCHEME.match(name)):
            advice = "Write a file on this machine and copy it there, or write to `-` and pipe it."
            raise self.document.error(place, f"rowferry cannot write a file to {scheme[0]}. {advice}")

    def _check_replace(self) -> None:
        place = ("output", "mode")
        if self.steps:
            raise self.document.error(place, "`replace` would drop what earlier requests gave. Remove it.")
        if any(stream.leaf.spec.incremental for stream in self.streams):
            why = "an incremental stream reads only what is new, so `replace` would drop the rest. Remove one of them."
            raise self.document.error(place, why)

    def target_of(self, stream: str) -> str:
        """What the job's store knows the stream's file or table by. It stays the same when the project is moved."""
        name = self.output_target(stream)
        if self.output_database:
            return f"the table '{name.lower()}' in {address_of(self.output_database).lstrip('/')}"
        return os.path.normpath(name)

    def output_target(self, stream: str) -> str:
        """The name of the stream's file or table."""
        return str(self._target({"stream": stream}))
