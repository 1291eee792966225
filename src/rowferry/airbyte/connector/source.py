"""An Airbyte source connector as a source: one partition that carries all its streams."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import msgspec

from rowferry.airbyte.connector.config import Config
from rowferry.airbyte.connector.process import Process
from rowferry.airbyte.connector.progress import Progress, Sorter
from rowferry.airbyte.connector.protocol import Described, Message, decode
from rowferry.core.errors import JobError, ReadError, nearest
from rowferry.core.reading import Page, Partition, TokenRefused
from rowferry.core.values import from_json, to_json
from rowferry.http.oauth2 import Vault
from rowferry.job.inputs import ConnectorPlan
from rowferry.job.job import Job
from rowferry.template.place import dotted

SHOWN_CHARACTERS = 2000
KEPT_LINES = 200

OnStream = Callable[[str, bool, list[str]], None]
"""Takes a stream's name, whether it is incremental, and the fields that tell the rows of its table apart."""


class _Call:
    """One command of the connector, and what it says beside its answer."""

    def __init__(self, action: str, plan: ConnectorPlan, folder: Path, config: Config, **files: Any) -> None:
        command = [*plan.command, action]
        if action != "spec":
            command += ["--manifest-path", plan.manifest] if plan.manifest else []
            files = {"config": config.current, **files}
        self._action, self._config = action, config
        self._process = Process(command, folder, files, plan.silence_seconds)
        self.logs: deque[str] = deque(maxlen=None if action == "read" else KEPT_LINES)
        self.error = self._last_words = ""

    async def messages(self) -> AsyncGenerator[tuple[list[Message], int], None]:
        async with aclosing(self._process.output()) as output:
            async for lines, errors in output:
                if text := errors.decode(errors="replace").strip():
                    self.logs.append(text)
                    self._last_words = text
                messages = decode(lines)
                for message in messages:
                    if not message.record:
                        self._note(message)
                yield messages, len(lines)

    async def answer(self) -> Message | None:
        found = None
        async with aclosing(self.messages()) as chunks:
            async for messages, _ in chunks:
                found = next((message for message in messages if message.spec or message.catalog), found)
        return found

    def check(self, trouble: str | None) -> None:
        if how := self._process.failure or trouble:
            said = self._config.mask(self.error) or self._config.mask(self._last_words).rpartition("\n")[2]
            why = " ".join(said.split())[:600].rstrip(".")
            raise ReadError(f"the connector's `{self._action}` {how}{f': {why}' if why else ''}.")

    def log_pages(self) -> list[Page]:
        text = self._config.mask("\n".join(self.logs))
        self.logs.clear()
        lines = [f"connector: {line[:SHOWN_CHARACTERS]}" for line in text.splitlines() if line.strip()]
        return [Page(rows=[], message="\n".join(lines))] if lines else []

    def _note(self, message: Message) -> None:
        if (log := message.log) and log.level not in ("DEBUG", "TRACE"):
            self.logs.append(log.message if log.level == "INFO" else f"{log.level}: {log.message}")
        elif message.trace and (error := message.trace.error):
            text = " ".join(dict.fromkeys(filter(None, (error.message, error.internal_message))))
            self.logs.append(f"ERROR: {text}")
            self.error = self.error or text
        elif message.control and message.control.changed:
            self._config.replace(message.control.changed.config)


class ConnectorSource:
    def __init__(self, job: Job, vault: Vault, check: OnStream) -> None:
        """`check` hears of each stream before anything is read."""
        plan = job.streams[0].leaf.connector
        assert plan is not None
        self._job, self._plan, self._check = job, plan, check
        self._config = Config(plan.config, job.secrets, vault, job.memory_name)
        self._left_out: set[str] = set()
        self._failures: list[str] = []
        """Why those streams are left out, while the others are read again."""

    async def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        try:
            async with aclosing(self._pages(partition)) as pages:
                async for page in pages:
                    yield page
        except (JobError, ReadError) as error:
            # A run that has read something is halted, not refused, so that it keeps what it has.
            if isinstance(error, ReadError) or partition.highest is not None:
                raise ReadError(self._config.mask(" Then ".join([*self._failures, str(error)]))) from None
            said = str(error) if str(error).startswith(self._job.name) else f"{self._job.name}: {error}"
            raise JobError(self._config.mask(said)) from None

    async def secret_places(self) -> set[str]:
        with suppress(ReadError):  # reading will say what is wrong
            answer = await self._call("spec").answer()
            if answer and answer.spec:
                self._config.learn(answer.spec.schema)
        return {dotted(("input", "airbyte", "config", *place)) for place in self._config.hidden}

    async def _pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        actions = ["spec", "discover"] if self._config.needs_spec else ["discover"]
        calls = [self._call(action) for action in actions]
        answers = await asyncio.gather(*(call.answer() for call in calls), return_exceptions=True)
        if isinstance(answers[0], Message) and answers[0].spec:
            self._config.learn(answers[0].spec.schema)
        for call, answer in zip(calls, answers, strict=True):  # only now can their logs be masked
            for page in call.log_pages():
                yield page
            if isinstance(answer, BaseException):
                raise answer
            call.check(None if answer else "gave no answer")
        assert isinstance(answer, Message)
        streams = self._choose(answer.catalog.streams if answer.catalog else [])
        first = self._stored(partition.state)
        progress = self._stored(partition.state if partition.highest is None else partition.highest)
        if partition.highest is not None and progress.config not in ("", self._config.digest()):
            yield Page(rows=[], message="The connector's config has changed, so this run reads from its start.")
            progress = self._stored(partition.state)
        progress.config = self._config.digest()
        sharing = self._sharing_a_table(streams)
        for name, (described, _) in streams.items():
            # A key tells rows apart within one stream only.
            self._admit(name, described, progress, [] if name in sharing else described.key_fields)
            yield Page(rows=[], stream=name)
        streams = {name: stream for name, stream in streams.items() if name not in self._left_out}
        while left := {name: stream for name, stream in streams.items() if name not in progress.finished}:
            sorter = Sorter({name: described for name, (described, _) in left.items()}, progress, first.states)
            catalog = [self._configured(*stream, name in progress.incremental) for name, stream in left.items()]
            try:
                async with aclosing(self._read(sorter, catalog)) as pages:
                    async for page in pages:
                        yield page
            except ReadError as error:
                if not (spared := sorter.spared()):
                    raise
                # Held rows are released all together, so the failed stream's must be discarded with the others'.
                self._left_out |= left.keys() - spared
                self._failures.append(str(error))
                raise TokenRefused(f"a stream failed, and {', '.join(sorted(spared))} can go on without it") from None
            for name in sorter.rewound:
                why = "the connector gave nothing after a state from the middle of it"
                yield Page(rows=[], message=f"{name}: {why}, so it is read again from where this run began.")
        if self._failures:
            raise ReadError(self._failures.pop())

    async def _read(self, sorter: Sorter, catalog: list[dict[str, Any]]) -> AsyncGenerator[Page, None]:
        state = sorter.state_file()
        call = self._call("read", catalog={"streams": catalog}, **({"state": state} if state else {}))
        async with aclosing(call.messages()) as chunks:
            async for messages, size in chunks:
                for page in (*call.log_pages(), *sorter.take(messages, size)):
                    yield page
        if unfinished := [name for name, status in sorter.statuses.items() if status != "COMPLETE"]:
            call.check(f"left {', '.join(unfinished)} INCOMPLETE")
        call.check("reported an error" if call.error and len(sorter.statuses) < len(catalog) else None)
        for page in sorter.finish():
            yield page

    def _call(self, action: str, **files: Any) -> _Call:
        return _Call(action, self._plan, self._job.folder, self._config, **files)

    def _stored(self, value: Any) -> Progress:
        """It was loaded before the spec said which values are secret, so those are still concealed."""
        try:
            return msgspec.convert(from_json(self._job.secrets.reveal(to_json(value or {}).decode())), Progress)
        except msgspec.DecodeError:
            raise JobError("its position is not a connector's. Use `run --reread`.") from None

    def _choose(self, catalog: list[dict[str, Any]]) -> dict[str, tuple[Described, dict[str, Any]]]:
        try:
            described = msgspec.convert(catalog, list[Described])
        except msgspec.ValidationError as error:
            raise ReadError(f"the connector's catalog cannot be read ({error}). Try another version of it.") from None
        uses = Counter(each.name for each in described)
        names = [f"{each.namespace}.{each.name}" if uses[each.name] > 1 else each.name for each in described]
        found = dict(zip(names, zip(described, catalog, strict=True), strict=True))
        if not found:
            raise ReadError("the connector has no streams. Check input.airbyte.config.")
        for name in self._plan.spec.streams or ():
            if name not in found:
                hint = f"{nearest(name, found)} It has: {', '.join(names)[:SHOWN_CHARACTERS]}."
                raise JobError(f"input.airbyte.streams: the connector has no stream '{name}'.{hint}")
        return {name: found[name] for name in self._plan.spec.streams or found}

    def _sharing_a_table(self, streams: Collection[str]) -> set[str]:
        if not self._job.output_database:
            return set()
        uses = Counter(map(self._job.target_of, streams))
        return {name for name in streams if uses[self._job.target_of(name)] > 1}

    def _admit(self, name: str, described: Described, progress: Progress, key_fields: list[str]) -> None:
        incremental = described.is_incremental and not self._plan.spec.full_refresh
        if name in progress.incremental and not incremental:
            raise JobError(
                f"the stream '{name}' was read incrementally, and would now be read whole. "
                "Use `run --reread` to start it afresh."
            )
        self._check(name, incremental, key_fields)
        if incremental:
            progress.lowest.setdefault(name, None)
            progress.incremental = sorted({*progress.incremental, name})

    def _configured(self, described: Described, whole: dict[str, Any], incremental: bool) -> dict[str, Any]:
        return {
            "stream": whole,
            "sync_mode": "incremental" if incremental else "full_refresh",
            "destination_sync_mode": "append" if incremental else "overwrite",
            "cursor_field": described.default_cursor_field or [],
            "primary_key": whole.get("source_defined_primary_key") or [],
        }
