"""The world as a run meets it: the clock, chance, the disk, and the network behind one caller."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from rowferry.core.protocols import Clock, Meter
from rowferry.core.rate import Pace
from rowferry.http.caller import Caller, Transport
from rowferry.http.limiter import Limiter, local_pace
from rowferry.http.oauth2 import Vault
from rowferry.job import spec
from rowferry.job.job import Job
from rowferry.state.home import FolderHome
from rowferry.state.runs import new_run_id

REAL_CLOCK = Clock(time.monotonic, time.time)


class Services(Struct):
    """What the parts need of the world. A test may pass in its own."""

    clock: Clock = REAL_CLOCK
    chance: Callable[[], float] = random.random
    transport: Transport | None = None
    make_pace: Callable[[str, float], Pace] = local_pace
    folder_home: Callable[[Path], FolderHome] = FolderHome
    run_id: Callable[[float], str] = new_run_id


def make_caller(job: Job, vault: Vault, meter: Meter, services: Services, closing: ExitStack) -> Caller:
    execution, clock, transport = job.spec.execution, services.clock, services.transport
    if transport is None:
        from rowferry.http.client import Client, Settings

        timeout, tls = execution.timeout, execution.tls
        connect, read, write, pool = (spec.seconds(getattr(timeout, name)) for name in timeout.__struct_fields__)
        files = [
            job.folder / name if name else None
            for name in map(job.fixed_text, (tls.ca_file, tls.cert_file, tls.key_file))
        ]
        transport = Client(Settings(connect, read, write, connect + read + write + pool, *files))
        closing.callback(transport.close)
    per_second = execution.rate_limit.per_second if execution.rate_limit else None
    respect = job.spec.retry.respect_retry_after
    limiter = Limiter(
        per_second,
        monotonic=clock.monotonic,
        wall=clock.wall,
        respect_retry_after=respect,
        make_pace=services.make_pace,
    )
    return Caller(
        transport,
        limiter,
        job.policy,
        secrets=job.secrets,
        vault=vault,
        clock=clock,
        meter=meter,
        chance=services.chance,
    )
