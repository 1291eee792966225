"""A worker's turn at one lane, in a thread and on a loop of its own."""

import asyncio
import tempfile
import time
from collections.abc import Collection
from contextlib import AsyncExitStack, closing
from pathlib import Path

from rowferry.cluster.credentials import AllowedOnly, refuse_stored_credentials
from rowferry.cluster.limiter import LeasedPace, share_pauses
from rowferry.cluster.plan import Control, Order, Report, has_one_reader, routes_for
from rowferry.core.errors import Halt, JobError, RowferryError, StaleOwner
from rowferry.core.protocols import Stop
from rowferry.core.values import from_json
from rowferry.http.caller import Caller
from rowferry.job.document import Document
from rowferry.job.fingerprint import hosts_fingerprint
from rowferry.job.inputs import LevelPlan
from rowferry.job.job import Job
from rowferry.run.inputs import STDIN, Given, Inputs
from rowferry.run.mover import Mover
from rowferry.run.options import Options
from rowferry.run.outside import Outside
from rowferry.state.lane import ATTEMPT_BITS, OwnedLane
from rowferry.state.postgres import Postgres
from rowferry.state.run_store import RunStore
from rowferry.state.sent import KeyMemory

WATCH_SECONDS = 0.05
REPORT_SECONDS = 0.5
KEPT_MESSAGES = 20


class _RemoteInputs(Inputs):
    def paths(self, level: LevelPlan) -> list[Path]:
        return []  # the command has read the files


async def work_lane(run_id: str, number: int, epoch: int, env: Collection[str], stop: Stop) -> bool:
    """Whether the lane needs no worker any more. False if it is to be handed over."""
    with closing(Postgres.for_run(run_id)) as db:
        store = RunStore(db)
        if store.generation() > epoch >> ATTEMPT_BITS:
            return True  # a command has taken the run back
        lane = store.own(number, epoch)
        order = store.note("order", Order)
        assert order is not None
        turn = _Turn(store, lane, order, stop)
        async with AsyncExitStack() as cleanup:
            try:
                await turn.run(env, cleanup)
            except (StaleOwner, asyncio.CancelledError):
                raise
            except Exception as error:
                why = str(error) if isinstance(error, RowferryError) else repr(error)
                stop.halt(turn.mask(f"on a worker: {why}"))
        return turn.end()


class _Turn:
    def __init__(self, store: RunStore, lane: OwnedLane, order: Order, stop: Stop) -> None:
        self._store, self._lane, self._order, self._stop = store, lane, order, stop
        self._report = Report(lane.epoch, 0, False, 0, 0, 0, None, [])
        self._mover: _LaneMover | None = None
        self._run_is_stopping = False

    def mask(self, text: str) -> str:
        return self._mover.job.secrets.mask(text) if self._mover else text

    async def run(self, env: Collection[str], cleanup: AsyncExitStack) -> None:
        order = self._order
        self._obey()
        self._send_report()
        if self._stop.requested:
            return
        job = _load_job(order, env, cleanup)
        if hosts_fingerprint(job) != order.record.fingerprints.hosts:
            raise JobError("its `env` values name another host or database than the command's. Make them agree.")
        lanes, number = order.record.lanes, self._lane.number
        share = order.concurrency // lanes + (number <= order.concurrency % lanes)
        outside = Outside(make_pace=lambda name, rate: LeasedPace(self._store.db, f"rate {name}", rate, time.monotonic))
        options = Options(concurrency=share, stop=self._stop, on_message=self._say, outside=outside)
        inputs = _RemoteInputs(job, Given(STDIN if order.replaced else None))
        routes = routes_for(job, lanes, order.replaced)
        self._mover = _LaneMover(inputs, options, order.record, self._store, self._lane, cleanup, routes)
        watching = asyncio.create_task(self._watch(self._mover.caller))
        try:
            await self._mover.move(order)
        finally:
            watching.cancel()
        if watching.done() and not watching.cancelled():
            watching.result()

    def end(self) -> bool:
        self._spread_halt()
        self._report.done = self._run_is_stopping or not self._stop.requested
        self._send_report()
        return self._report.done

    def _spread_halt(self) -> None:
        if (reason := self._stop.halt_reason) and not self._run_is_stopping:
            self._lane.write([self._store.noting("control", Control(True, halt_reason=self.mask(reason)))])
            self._run_is_stopping = True

    def _say(self, text: str) -> None:
        self._report.messages = [*self._report.messages, text][-KEPT_MESSAGES:]

    def _obey(self) -> None:
        control = self._store.note("control", Control) or Control()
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
        if mover := self._mover:
            meter = mover.meter
            report.requests, report.throttled, report.seconds = meter.requests, meter.throttled, meter.seconds
            report.limiting = mover.limiting()
        self._lane.write([self._store.noting(f"report {self._lane.number}", report)])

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


def _load_job(order: Order, env: Collection[str], cleanup: AsyncExitStack) -> Job:
    data = from_json(order.job)
    if order.ca_pem is not None:
        ca_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "ca.pem")
        ca_file.write_text(order.ca_pem, "latin-1")
        data["execution"]["tls"]["ca_file"] = str(ca_file)
    job = Job(Document(order.record.job_name, data), Path.cwd(), None, AllowedOnly(env))
    refuse_stored_credentials(job)
    return job


class _LaneMover(Mover):
    def readers(self) -> int:
        return self._all_readers if has_one_reader(self.job) else self.concurrency

    def more_coming(self) -> bool:
        return self.store.has_waiting()

    async def move(self, order: Order) -> None:
        self._all_readers = order.concurrency
        read = self._read(order.until) if self.store.has_waiting() else None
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
        self.open_streams(KeyMemory(self.store.db))
        if guard := self.screens.keys:  # the copy of the job's memory does not have this run's own results
            for entry in self.store.entries({}):
                guard.add_met(result for result in entry.results if result.retries >= 0)
        await self.intake().run(until, self.more_coming)

    async def _deliver(self, has_succeeded: bool) -> None:
        if self.job.steps:
            await self.send(has_succeeded)
        elif self.lane.number in self.partitions.routes.blocks:
            await self.load()
        while self.more_coming() and not self.stop.requested:
            await asyncio.sleep(WATCH_SECONDS)
