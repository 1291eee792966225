"""`validate` and `--dry-run`: the preflight, and the requests themselves, with no network and nothing stored."""

import random
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, closing
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rowferry.api.batch import BatchSender
from rowferry.api.sender import RowSender
from rowferry.core import retry
from rowferry.core.cursor import Position
from rowferry.core.errors import JobError, RowError
from rowferry.core.protocols import Journal, Meter, Stop
from rowferry.core.reading import Partition, names_for
from rowferry.core.rows import SKIPPED, Block, Result, Row, Unit, Verdict
from rowferry.core.values import OMIT
from rowferry.core.wire import Grant, Reply, Request
from rowferry.http.caller import Caller
from rowferry.http.judge import Endpoint, Refusal
from rowferry.http.limiter import Limiter
from rowferry.http.oauth2 import OAuth2
from rowferry.job.job import Job
from rowferry.job.rehearsal import Rehearsal
from rowferry.run.edits import Edits
from rowferry.run.faults import opening
from rowferry.run.inputs import Inputs, StandIn
from rowferry.run.keys import Keys
from rowferry.run.options import Options
from rowferry.run.recall import Recall, Repeats
from rowferry.run.remembered import current_store
from rowferry.run.row_faults import RowFaults
from rowferry.run.screens import Screens
from rowferry.run.services import REAL_CLOCK, Services, make_caller
from rowferry.run.streams import make_stream
from rowferry.run.targets import TargetChecks
from rowferry.run.wording import count_of_rows
from rowferry.state import schema
from rowferry.state.database import Sqlite
from rowferry.state.runs import Answers, Run
from rowferry.state.store import Store
from rowferry.state.vault import NO_VAULT


class Validation(Struct):
    """What `validate` found in a job that has no faults."""

    rows: int | None
    """None if the rows come from a server, which validation does not ask."""
    filtered: int = 0


async def _blocks(inputs: Inputs, screens: Screens, say: Callable[[str], None], pack: bool) -> AsyncIterator[Block]:
    faults = RowFaults(inputs.job.secrets)
    for plan in inputs.job.streams:
        screen = screens.of(plan.name)
        screen.packs = pack or not inputs.whole  # the faults of a query's rows are in their blocks
        stream = make_stream(inputs, plan, None, screen)
        whole = Partition(stream=plan.name, level=0, scope=plan.name)
        for partition in stream.cursor.plan(whole, Position(), inputs.job.started_at)[0]:
            async with aclosing(stream.levels[-1].source.pages(partition)) as pages:
                async for page in pages:
                    if page.message:
                        say(page.message)
                    for block in screen.admit(page, partition, None):
                        faults.note(block)
                        yield block
        for block in screen.finish():
            yield block
    if not screens.recall.run.answers.skip_invalid:
        faults.report()


def _is_local(inputs: Inputs) -> bool:
    """Whether the rows can be read with no network: from files, or from SQLite."""
    if inputs.replaced:
        return inputs.whole
    leaves = [plan.leaf for plan in inputs.job.streams]
    return all(leaf.file or (leaf.database or "").lower().startswith("sqlite") for leaf in leaves)


def _screens(inputs: Inputs, answers: Answers, stack: ExitStack, store: Store | None = None) -> Screens:
    """As a new run would have them. With no store, as the job's first run would."""
    if store is None:
        store = stack.enter_context(closing(Store(Sqlite.scratch(*schema.SQLITE.split(";")))))
    latest = store.latest_run()
    number = latest.number + 1 if latest else 1
    run = Run(
        number=number,
        id="",
        created_at=0,
        directory="",
        answers=answers,
        job_fingerprint="",
        input_fingerprint=None,
        risks=inputs.job.risks,
        prefixes=Keys(inputs.job, store).prefixes,
        again_since=number if answers.again else 0,
    )
    recall = Recall(inputs, store, run, False, Repeats(), lambda statement: None)
    return stack.enter_context(closing(Screens(inputs, recall)))


async def validate(job: Job, stand_in: StandIn, say: Callable[[str], None]) -> Validation:
    job.need_target()
    inputs = Inputs(job, stand_in)
    TargetChecks(inputs).check_job()
    with ExitStack() as stack:
        make_caller(job, NO_VAULT, Meter(), Services(), stack)  # it reads the TLS files
        if not _is_local(inputs):
            await _first_reads(inputs)
            return Validation(None)
        rows = filtered = 0
        async for block in _blocks(inputs, _screens(inputs, Answers(), stack), say, pack=False):
            rows, filtered = rows + block.size, filtered + block.filtered
    return Validation(rows + filtered, filtered)


async def _first_reads(inputs: Inputs) -> list[Request]:
    """Each stream's first request, where that needs no server's answer. Files of parents are read through."""
    job, requests = inputs.job, []
    caller = _DryCaller(job, lambda request: None)
    if inputs.has_connector:
        return []
    with ExitStack() as stack:
        screens = _screens(inputs, Answers(), stack)
        streams = [make_stream(inputs, plan, caller, screens.of(plan.name)) for plan in job.streams]
    for stream, plan in zip(streams, job.streams, strict=True):
        partition: Partition | None = Partition(stream=stream.name, level=0, scope=stream.name)
        plans = [None] * (len(stream.levels) - len(plan.levels)) + list(plan.levels)
        for level, level_plan in zip(stream.levels, plans, strict=False):
            if partition is None or inputs.replaced or (level_plan and not level_plan.file):
                break
            above, partition = partition, None
            async for page in level.source.pages(above):
                partition = partition or next(iter(level.children(page, above) if level.children else ()), None)
        request = level_plan and level_plan.request
        if partition and request and not inputs.replaced and "token" not in request.uses:
            planned = (
                stream.cursor.plan(partition, Position(), job.started_at)[0] if level_plan is plan.leaf else [partition]
            )
            try:
                requests += [
                    request.build(names_for(each) | {"page": OMIT, "now": job.started_at}) for each in planned[:1]
                ]
            except RowError as error:
                raise JobError(f"{job.name}: {error}") from None
    return requests


async def dry_run(job: Job, options: Options, show: Callable[[str], None]) -> str:
    """Shows what `run` would send or write, and gives a line that sums it up."""
    job.need_target()
    inputs, shown = Inputs(job, options.stand_in), 0

    def show_request(request: Request) -> None:
        nonlocal shown
        shown += 1
        show(job.secrets.mask(_as_text(request)))

    if not _is_local(inputs):
        for request in await _first_reads(inputs):
            show_request(request)
        return "That is how a first run starts reading. What follows depends on the replies."
    with opening() as stack:
        screens = _screens(inputs, options.answers, stack, _store_for(inputs, options, stack))
        summary = await _show_rows(inputs, screens, options, show, _DryCaller(job, show_request))
        if screens.recall.repeats.keyless:
            options.on_message(
                f"Without --skip-sent or --again, `run` would refuse this input. {screens.recall.repeats.in_words()}"
            )
    if inputs.incremental:
        return f"{summary} The rows were read from the start, and `run` goes on from its position."
    return summary


async def _show_rows(
    inputs: Inputs, screens: Screens, options: Options, show: Callable[[str], None], caller: "_DryCaller"
) -> str:
    job = inputs.job
    sender = (BatchSender if job.spec.batch else RowSender)(
        job, caller, retry.Breaker(True), Stop(), list(map(job.column_id, job.columns))
    )
    waiting: list[Row] = []
    wanted = left_out = 0
    async for block in _blocks(inputs, screens, options.on_message, pack=True):
        rows = [row for row in block.rows() if not row.history.verdict]
        left_out += block.size - len(rows) + block.filtered + block.unchanged
        waiting += rows[: None if options.limit is None else max(options.limit - wanted, 0)]
        wanted += len(rows)
        if not job.steps:
            show(b"".join(block.lines.splitlines(True)[: len(waiting)]).decode().rstrip("\n"))
            waiting = []
        while len(waiting) >= sender.batch_size:
            await sender.deliver(Unit(waiting[: sender.batch_size]), _NoJournal())
            del waiting[: sender.batch_size]
    if waiting:
        await sender.deliver(Unit(waiting), _NoJournal())
    skipped = f", and {left_out:,} would not" if left_out else ""
    later = " Steps that need a reply are not shown." if caller.stopped_short else ""
    return f"Dry run: {count_of_rows(wanted)} would go{skipped}. Nothing was sent or written.{later}"


def _store_for(inputs: Inputs, options: Options, stack: ExitStack) -> Store | None:
    """A dry run asks nothing, but says what `run` would ask."""
    space = current_store(inputs.job, options, stack) if inputs.job.steps else None
    if space is None:
        return None
    try:
        Edits(inputs, space, options.answers).check()
    except JobError as question:
        options.on_message(f"`run` would ask first. {question}")
    return space.store


def _as_text(request: Request) -> str:
    head = [f"{request.method} {request.url}", *(f"{name}: {value}" for name, value in request.headers.items())]
    return "\n".join([*head, *(["", request.body.decode().rstrip("\n")] if request.body else []), ""])


class _NoNetwork:
    async def send(self, request: Request) -> Reply:
        raise AssertionError("a dry run sends nothing")


class _NoJournal:
    async def intend(self, unit: Unit) -> None: ...

    def note(self, unit: Unit) -> None: ...

    def finish(self, results: list[Result]) -> None: ...


class _PlaceholderToken(OAuth2):
    def __init__(self, grant: Grant) -> None:
        self.reply = _AnyField()

    async def header(self) -> str:
        return "Bearer [access_token]"


class _AnyField(dict[str, Any]):
    def __missing__(self, name: str) -> str:
        return f"[token.{name}]"


class _DryCaller(Caller):
    """Shows each request where the real one would send it."""

    def __init__(self, job: Job, show: Callable[[Request], None]) -> None:
        limiter = Limiter(None, monotonic=REAL_CLOCK.monotonic, wall=REAL_CLOCK.wall)
        super().__init__(
            _NoNetwork(),
            limiter,
            job.policy,
            secrets=job.secrets,
            vault=NO_VAULT,
            clock=REAL_CLOCK,
            meter=Meter(),
            chance=random.random,
        )
        self._job, self._show = job, show
        self._later = Rehearsal(job).later - {"token"}
        self.stopped_short = False

    def oauth2(self, grant: Grant) -> OAuth2:
        return _PlaceholderToken(grant)

    async def call(
        self,
        endpoint: Endpoint,
        request: Request,
        names: dict[str, Any],
        unit: Unit,
        journal: Journal | None,
        trusted: bool = True,
    ) -> Reply | Refusal:
        if endpoint.oauth2:
            request = replace(request, headers={**request.headers, "authorization": await endpoint.oauth2.header()})
        self._show(request)
        steps = self._job.steps
        rest = steps[unit.progress.step + 1 :]
        if rest and not steps[unit.progress.step].until and not (rest[0].uses | rest[0].when_uses) & self._later:
            names["body"] = {}
            return Reply(200, None, b"", request.url)  # type: ignore[arg-type]
        self.stopped_short |= bool(rest)
        return Refusal(Verdict(SKIPPED, "dry_run", ""), retry.SKIP, by_rule=True)
