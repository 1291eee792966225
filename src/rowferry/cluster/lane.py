"""A worker's turn at one lane, in a thread and on a loop of its own."""

import asyncio
import tempfile
import time
from collections.abc import Collection
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from rowferry.cluster.credentials import AllowedOnly, refuse_stored_credentials
from rowferry.cluster.limiter import LeasedPace, share_pauses
from rowferry.cluster.plan import Control, Order, Report, has_one_reader, routes_for
from rowferry.core.errors import Halt, JobError, RowferryError, StaleOwner
from rowferry.core.protocols import Stop
from rowferry.core.values import from_json
from rowferry.http.caller import Caller
from rowferry.job.document import Document
from rowferry.job.inputs import LevelPlan
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.accounts import Account
from rowferry.run.inputs import STDIN, Inputs, StandIn
from rowferry.run.options import Options
from rowferry.run.output_state import OutputState
from rowferry.run.pipeline import Pipeline
from rowferry.run.services import Services
from rowferry.state.lane import ATTEMPT_BITS, OwnedLane
from rowferry.state.postgres import Postgres, cluster_address
from rowferry.state.store import Store, setting
from rowferry.state.vault import NO_VAULT

WATCH_SECONDS = 0.05
REPORT_SECONDS = 0.5
KEPT_MESSAGES = 20


class _RemoteInputs(Inputs):
    def paths(self, level: LevelPlan) -> list[Path]:
        return []  # the command has read the files


async def work_lane(schema: str, number: int, epoch: int, env: Collection[str], stop: Stop) -> bool:
    """Whether the lane needs no worker any more. False if it is to be handed over."""
    with closing(Store(Postgres.open_store(cluster_address(), schema))) as store:
        if store.generation() > epoch >> ATTEMPT_BITS:
            return True  # a command has taken the run back
        lane = store.take(number, epoch)
        order = store.facet("order", Order)
        assert order is not None
        turn = _Turn(store, lane, order, stop)
        with ExitStack() as cleanup:
            try:
                await turn.run(env, cleanup)
            except (StaleOwner, asyncio.CancelledError):
                raise
            except Exception as error:
                why = str(error) if isinstance(error, RowferryError) else repr(error)
                stop.halt(turn.mask(f"on a worker: {why}"))
        return turn.end()


class _Turn:
    def __init__(self, store: Store, lane: OwnedLane, order: Order, stop: Stop) -> None:
        self._store, self._lane, self._order, self._stop = store, lane, order, stop
        self._report = Report(lane.epoch, 0, False, 0, 0, 0, None, [])
        self._pipeline: _LanePipeline | None = None
        self._run_is_stopping = False

    def mask(self, text: str) -> str:
        return self._pipeline.job.secrets.mask(text) if self._pipeline else text

    async def run(self, env: Collection[str], cleanup: ExitStack) -> None:
        order = self._order
        self._obey()
        self._send_report()
        if self._stop.requested:
            return
        job = _load_job(order, env, cleanup)
        if job.identity.hosts != order.hosts:
            raise JobError("its `env` values name another host or database than the command's. Make them agree.")
        if order.checks_account:
            self._check_account(job)
        run = self._store.latest_run()
        assert run is not None
        lanes, number = run.lanes, self._lane.number
        share = order.concurrency // lanes + (number <= order.concurrency % lanes)
        services = Services(
            make_pace=lambda name, rate: LeasedPace(self._store.db, f"rate {name}", rate, time.monotonic)
        )
        options = Options(concurrency=share, stop=self._stop, on_message=self._say, services=services)
        inputs = _RemoteInputs(job, StandIn(STDIN if run.partial else None))
        self._pipeline = _LanePipeline(inputs, options, run, self._store, NO_VAULT, cleanup, routes_for(job, run))
        if targets.is_stored(job):
            self._pipeline.outputs = OutputState(inputs, self._store, run.answers)
        watching = asyncio.create_task(self._watch(self._pipeline.caller))
        try:
            await self._pipeline.move(order)
        finally:
            watching.cancel()
        if watching.done() and not watching.cancelled():
            watching.result()

    def _check_account(self, job: Job) -> None:
        account = Account(job, self._store)
        if account.is_in_doubt:
            raise JobError(
                "its credentials are not those of the last run. Use `run --cluster --keep-state` if they are the same "
                "account's. If they are another's, give the job a `state.account`."
            )
        self._store.write(account.accepting(is_vouched=True))

    def end(self) -> bool:
        self._spread_halt()
        self._report.done = self._run_is_stopping or not self._stop.requested
        self._send_report()
        return self._report.done

    def _spread_halt(self) -> None:
        if (reason := self._stop.halt_reason) and not self._run_is_stopping:
            self._lane.write([setting("control", Control(True, halt_reason=self.mask(reason)))])
            self._run_is_stopping = True

    def _say(self, text: str) -> None:
        self._report.messages = [*self._report.messages, text][-KEPT_MESSAGES:]

    def _obey(self) -> None:
        control = self._store.facet("control", Control) or Control()
        if control.stop:
            self._run_is_stopping = True
            self._stop.request()
        if control.halt_reason:
            self._stop.halt(control.halt_reason)
        if control.force:
            self._stop.force()

    def _send_report(self) -> None:
        report = self._report
        report.at = time.time()
        if pipeline := self._pipeline:
            meter = pipeline.meter
            report.requests, report.throttled, report.seconds = meter.requests, meter.throttled, meter.seconds
            report.limiting, report.repeats = pipeline.limiting(), pipeline.repeats
        self._lane.write([setting(f"report {self._lane.number}", report)])

    async def _watch(self, caller: Caller | None) -> None:
        try:
            while True:
                for _ in range(round(REPORT_SECONDS / WATCH_SECONDS)):
                    await asyncio.sleep(WATCH_SECONDS)
                    self._obey()
                    if caller:
                        share_pauses(self._store.db, caller.limiter)
                    self._spread_halt()
                self._send_report()
        except (Halt, StaleOwner) as error:
            self._stop.halt(str(error))
            raise


def _load_job(order: Order, env: Collection[str], cleanup: ExitStack) -> Job:
    data = from_json(order.job)
    if order.ca_pem is not None:
        ca_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "ca.pem")
        ca_file.write_text(order.ca_pem, "latin-1")
        data["execution"]["tls"]["ca_file"] = str(ca_file)
    job = Job(Document(order.name, data), Path.cwd(), None, AllowedOnly(env))
    refuse_stored_credentials(job)
    return job


class _LanePipeline(Pipeline):
    def readers(self) -> int:
        return self._all_readers if has_one_reader(self.job, self.run) else self.concurrency

    def more_coming(self) -> bool:
        return self.reading.has_waiting()

    async def move(self, order: Order) -> None:
        self._all_readers = order.concurrency
        read = partial(self._read, order.until) if self.reading.has_waiting() else None
        if read and order.delivers and not self.inputs.shares_origin_with_target():
            await self.side_by_side(read, self._deliver(order.has_succeeded))
            return
        if read:
            await self.read_to_end(read)
        if order.delivers and not self.stop.requested:
            if self.inputs.shares_origin_with_target():
                self.rewind_failed()
            await self.halting(self._deliver(order.has_succeeded))

    async def _read(self, until: float) -> None:
        await self.intake().run(until, self.more_coming)

    async def _deliver(self, has_succeeded: bool) -> None:
        if self.job.steps:
            await self.send(has_succeeded)
        elif self.store.lane.number in self.partitions.routes.blocks:
            await self.load()
        while self.more_coming() and not self.stop.requested:
            await asyncio.sleep(WATCH_SECONDS)
