"""How a run was asked for, by the command, the library or a worker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from rowferry.core.protocols import Loader, Stop
from rowferry.run.inputs import Given
from rowferry.run.outside import Outside
from rowferry.run.summary import Snapshot
from rowferry.state.directory import RunDirectory


class Options(Struct, kw_only=True):
    given: Given = field(default_factory=Given)
    limit: int | None = None
    concurrency: int | None = None
    output_dir: Path | None = None
    skip_invalid: bool = False
    skip_sent: bool = False
    again: bool = False
    stop: Stop = field(default_factory=Stop)
    on_progress: Callable[[Snapshot], None] | None = None
    on_message: Callable[[str], None] = lambda text: None
    on_trouble: Callable[[str], None] | None = None
    """Hears of every attempt that does not succeed."""
    on_start: Callable[[RunDirectory], None] = lambda directory: None
    outside: Outside = field(default_factory=Outside)
    loader: Loader | None = None
    """Takes the rows in place of the job's output."""
    lanes: int = 0
    """How many lanes workers take, for a new run on a cluster."""
    cluster_session: Callable[..., Any] | None = None
    """Makes the Session of a run on a cluster."""
