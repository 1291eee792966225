"""The command's side of a run on a cluster. It reads and writes files, and sends no rows."""

import asyncio
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

from rowferry.cluster.credentials import for_workers
from rowferry.cluster.plan import Control, Order, Report, command_loads, routes_for
from rowferry.cluster.workflow import RunWorkflow, connect, task_queue
from rowferry.core.errors import Halt, JobError
from rowferry.core.values import to_json
from rowferry.engine.intake import Intake
from rowferry.run.edits import Edits
from rowferry.run.inputs import Inputs
from rowferry.run.options import Options
from rowferry.run.session import Session
from rowferry.run.workspace import Workspace
from rowferry.state.lane import ATTEMPT_BITS, OwnedLane
from rowferry.state.postgres import Postgres
from rowferry.state.runs import Run
from rowferry.state.store import setting

from temporalio.client import WorkflowExecutionStatus  # isort: skip (after our own modules, which say what to install)
from temporalio.service import RPCError  # isort: skip

POLL_SECONDS = 0.03
SILENT_SECONDS = 3.0
"""A lane that has not reported for this long has no worker."""
_RPC = timedelta(seconds=3)


class ClusterSession(Session):
    def __init__(
        self, inputs: Inputs, options: Options, run: Run, space: Workspace, edits: Edits, stack: ExitStack
    ) -> None:
        super().__init__(inputs, options, run, space, edits, stack, routes_for(inputs.job, run))
        lanes = run.lanes
        if options.limit is not None:
            raise JobError("--limit is for a trial on this machine, and this run is on a cluster. Leave it out.")
        if self.concurrency < lanes:
            raise JobError(f"This run has {lanes} lanes, so its concurrency must be {lanes} or more.")
        self._lanes = range(1, lanes + 1)
        self._reports: dict[int, tuple[Report, float]] = {}
        """Each lane's last report, and when it was new."""
        self._workers_busy = False
        self._limiting: str | None = None

    def limiting(self) -> str | None:
        return self._limiting

    def more_coming(self) -> bool:
        return self._workers_busy

    async def _move_rows(self, read: bool, renew: bool, has_succeeded: bool) -> None:
        self._client, self._has_succeeded, self._workers_read_first = await connect(), has_succeeded, renew
        if await self._status(self.store.generation()) == WorkflowExecutionStatus.RUNNING:
            self.options.on_message("Attached to the run, which its workers have kept going.")
            await self.halting(self._follow(self.store.generation()))
        await super()._move_rows(read, renew, has_succeeded)

    def _must_read_first(self) -> bool:
        """What is on this machine always is. The workers' partitions are too, if their rows could raise a question."""
        self._workers_read_first |= self._may_ask()
        return True

    async def _read_first(self, renew: bool) -> None:
        await self.read_to_end(partial(self._read, renew))

    async def _read_and_deliver(self, read: bool, renew: bool, has_succeeded: bool) -> None:
        self._workers_busy = True
        workers = partial(self._run_workers, self.run.until or 0, delivers=True)
        await self.side_by_side(workers, self._deliver(has_succeeded))

    async def _read_waiting(self, intake: Intake, until: float) -> None:
        await intake.run(until)  # only what is on this machine: the other partitions are in the workers' lanes
        if self._workers_read_first and self.reading.has_waiting() and not self.stop.requested:
            await self._run_workers(until, delivers=False)
            for report, _ in self._reports.values():
                self.repeats.add(report.repeats)
        self._workers_read_first = self._may_ask()

    async def _deliver(self, has_succeeded: bool) -> None:
        if command_loads(self.job):
            await super()._deliver(has_succeeded)
        while self._workers_busy:
            await asyncio.sleep(POLL_SECONDS)
        await self._wait_for_proof()

    async def _run_workers(self, until: float, delivers: bool) -> None:
        try:
            generation = self._take_lanes()
            ca_file = self.job.fixed_text(self.job.spec.execution.tls.ca_file)
            ca_pem = (self.job.folder / ca_file).read_text("latin-1") if ca_file else None
            order = Order(
                name=self.job.name,
                job=to_json(for_workers(self.job.document.data)).decode(),
                ca_pem=ca_pem,
                hosts=self.job.identity.hosts,
                checks_account=self.job.lacks_credentials,
                concurrency=self.concurrency,
                until=until,
                delivers=delivers,
                has_succeeded=self._has_succeeded,
            )
            self.store.write([setting("order", order), setting("control", Control())])
            assert isinstance(self.store.db, Postgres)
            arguments = [self.store.db.schema, len(self._lanes), generation]
            try:
                await self._client.start_workflow(
                    RunWorkflow.run, args=arguments, id=self._id(generation), task_queue=task_queue()
                )
            except RPCError as error:
                raise Halt(f"Temporal did not start the run: {error}") from None
            await self._follow(generation)
        finally:
            self._workers_busy = False

    def _take_lanes(self) -> int:
        """Fences off whoever works the lanes now. Gives the generation for the next workers."""
        generation = self.store.generation() + 1
        for lane in self._lanes:
            OwnedLane(self.store.db, lane, generation << ATTEMPT_BITS)
        return generation

    def _id(self, generation: int) -> str:
        return f"rowferry-{self.run.id}-{generation}"

    async def _status(self, generation: int) -> WorkflowExecutionStatus | None:
        with suppress(RPCError):  # the lanes go on while Temporal is away
            return (
                (await self._client.get_workflow_handle(self._id(generation)).describe(rpc_timeout=_RPC)).status
                if generation
                else None
            )
        return None

    async def _follow(self, generation: int) -> None:
        """Returns when every lane is done, or when the run is stopping and those that are not have no worker."""
        self._reports, sent, began = {}, Control(), self.clock.monotonic()
        asking: asyncio.Task[WorkflowExecutionStatus | None] | None = None
        asked_at, said = began, False
        while True:
            control = Control(self.stop.requested, self.stop.forced, self.stop.halt_reason)
            if control != sent:
                self.store.write([setting("control", sent := control)])
            now, unfinished, silent = self._read_reports(generation, began)
            if not unfinished or (self.stop.requested and unfinished == silent):
                break
            self._limiting = (
                f"waiting for a worker to take {len(silent)} of {len(self._lanes)} lanes" if silent else self._limiting
            )
            if silent and not said:
                said = True
                self.options.on_message("Waiting for a worker. Start one with: rowferry worker")
            if asking and asking.done():
                if asking.result() not in (None, WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED):
                    self.stop.halt(
                        "its workflow has failed or was ended. Do the workers use this database and version?"
                    )
                asking = None
            if silent and not asking and now - asked_at > SILENT_SECONDS:
                asking, asked_at = asyncio.create_task(self._status(generation)), now
            await asyncio.sleep(POLL_SECONDS)
        if reason := (self.store.facet("control", Control) or Control()).halt_reason:
            self.stop.halt(reason)
        if unfinished:
            self._take_lanes()
            with suppress(RPCError):
                await self._client.get_workflow_handle(self._id(generation)).terminate(rpc_timeout=_RPC)

    def _read_reports(self, generation: int, began: float) -> tuple[float, set[int], set[int]]:
        """The time, the lanes that are not done, and those of them that are silent."""
        meter, found = self.meter, self.store.facets("report ", Report)
        now = self.clock.monotonic()
        for lane in self._lanes:
            report, before = found.get(str(lane)), self._reports.get(lane, (None,))[0]
            if report is None or report.epoch >> ATTEMPT_BITS != generation or report == before:
                continue
            self._reports[lane] = (report, now)
            if before is None or before.epoch != report.epoch:
                before = Report(0, 0, False, 0, 0, 0, None, [])
            meter.requests += report.requests - before.requests
            meter.throttled += report.throttled - before.throttled
            meter.seconds += report.seconds - before.seconds
            for message in (text for text in report.messages if text not in before.messages):
                self.options.on_message(message)
        unfinished = {lane for lane in self._lanes if lane not in self._reports or not self._reports[lane][0].done}
        silent = {lane for lane in unfinished if now - self._reports.get(lane, (None, began))[1] > SILENT_SECONDS}
        self._limiting = next(
            (report.limiting for report, _ in self._reports.values() if report.limiting and not report.done), None
        )
        return now, unfinished, silent
