"""`rowferry worker`: takes lanes from Temporal and works them until it is told to stop."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import timedelta

from rowferry.cluster.lane import work_lane
from rowferry.cluster.workflow import LANE_ACTIVITY, RunWorkflow, connect, task_queue
from rowferry.core.errors import RowferryError
from rowferry.core.protocols import Stop
from rowferry.run.loop import in_background
from rowferry.state.lane import ATTEMPT_BITS
from rowferry.state.postgres import Postgres, UnknownStore, cluster_address

from temporalio import activity  # isort: skip (after our own modules, which say what to install)
from temporalio.exceptions import ApplicationError  # isort: skip
from temporalio.worker import Worker  # isort: skip

LANES_PER_SECOND = 4
"""A worker that has just taken a lane waits before it asks for another, so lanes spread over the workers."""


def _run_id() -> str:
    return (activity.info().workflow_id or "").removeprefix("rowferry-").rpartition("-")[0]


class _Lanes:
    def __init__(self, env: Sequence[str], stop: Stop, say: Callable[[str], None]) -> None:
        self._env, self._stop, self._say = env, stop, say

    @activity.defn(name=LANE_ACTIVITY)
    async def work(self, schema: str, lane: int, generation: int) -> None:
        name, stop = f"Run {_run_id()}, lane {lane}", Stop()
        epoch = (generation << ATTEMPT_BITS) + activity.info().attempt
        self._say(f"{name}: taken.")
        try:
            done = await self._follow(
                asyncio.wrap_future(in_background(work_lane(schema, lane, epoch, self._env, stop))), stop
            )
        except Exception as error:
            # Temporal would keep the error's text in the clear, so it gets only the kind.
            self._say(f"{name}: lost: {error if isinstance(error, RowferryError) else type(error).__name__}")
            kind = type(error).__name__
            is_lasting = isinstance(error, UnknownStore) or not isinstance(error, RowferryError)
            raise ApplicationError(kind, type=kind, non_retryable=is_lasting) from None
        self._say(f"{name}: {'done' if done else 'handed over'}.")
        if not done:
            raise ApplicationError("handed over", next_retry_delay=timedelta(milliseconds=10))

    async def _follow(self, working: asyncio.Future[bool], stop: Stop) -> bool:
        while not working.done():
            activity.heartbeat()
            if self._stop.forced:
                stop.force()
            if self._stop.requested:
                stop.request()
            try:
                await asyncio.wait([working], timeout=0.05)
            except asyncio.CancelledError:  # Temporal has given up on this attempt
                stop.request()
        return working.result()


async def serve(allowed: Sequence[str], max_lanes: int, stop: Stop, say: Callable[[str], None]) -> None:
    with closing(Postgres(cluster_address(), "public")):  # a wrong address should show now, not at the first lane
        pass
    logging.getLogger("temporalio").setLevel(logging.ERROR)  # it logs a traceback for every hand-over
    worker = Worker(
        await connect(),
        task_queue=task_queue(),
        workflows=[RunWorkflow],
        activities=[_Lanes(allowed, stop, say).work],
        max_concurrent_activities=max_lanes,
        max_activities_per_second=LANES_PER_SECOND,
        max_concurrent_activity_task_polls=1,
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        max_cached_workflows=0,  # a cached workflow waits for its worker, which may be gone
        disable_eager_activity_execution=True,
        graceful_shutdown_timeout=timedelta(days=1),
    )
    async with worker:
        say(f"Worker ready, on the task queue '{task_queue()}'.")
        while not stop.requested:
            await asyncio.sleep(0.02)
