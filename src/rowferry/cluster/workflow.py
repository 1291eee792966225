"""The Temporal side: one long activity for each lane. Its history holds ids and counts, and nothing of the job."""

import asyncio
import os
from datetime import timedelta

from rowferry.core.errors import JobError, missing_extra

try:
    from temporalio import workflow
    from temporalio.client import Client
    from temporalio.common import RetryPolicy
    from temporalio.envconfig import ClientConfig
except ImportError:
    raise missing_extra("A run on a cluster", "cluster") from None

LANE_ACTIVITY = "rowferry.lane"
HEARTBEAT_SECONDS = 6
"""A frozen worker's open poll can swallow the first retry, so a takeover may need two of these."""


@workflow.defn(name="rowferry.run", sandboxed=False)
class RunWorkflow:
    @workflow.run
    async def run(self, schema: str, lanes: int, generation: int) -> None:
        await asyncio.gather(
            *(
                workflow.execute_activity(
                    LANE_ACTIVITY,
                    args=[schema, lane, generation],
                    start_to_close_timeout=timedelta(days=365),
                    heartbeat_timeout=timedelta(seconds=HEARTBEAT_SECONDS),
                    retry_policy=RetryPolicy(timedelta(seconds=1), backoff_coefficient=1),
                )
                for lane in range(1, lanes + 1)
            )
        )


def task_queue() -> str:
    return os.environ.get("ROWFERRY_TASK_QUEUE") or "rowferry"


async def connect() -> Client:
    """By TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE, TEMPORAL_API_KEY, TEMPORAL_TLS and the rest of Temporal's settings."""
    try:
        settings = ClientConfig.load_client_connect_config()
        settings.setdefault("target_host", "127.0.0.1:7233")
        return await Client.connect(**settings)
    except (RuntimeError, ValueError, OSError) as error:
        where = os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233")
        why = "the connection was refused" if "ConnectionRefused" in str(error) else str(error)[:300]
        raise JobError(f"Cannot reach Temporal at {where}: {why}. Start it, or set TEMPORAL_ADDRESS.") from None
