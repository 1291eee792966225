"""How a run was asked for, by the command, the library or a worker."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from rowferry.core.errors import JobError
from rowferry.core.protocols import Loader, Stop
from rowferry.run.inputs import StandIn
from rowferry.run.services import Services
from rowferry.run.summary import Snapshot
from rowferry.run.wording import for_shell, run_command, short
from rowferry.state.home import Home
from rowferry.state.runs import Answers


class Options(Struct, kw_only=True):
    stand_in: StandIn = field(default_factory=StandIn)
    answers: Answers = field(default_factory=Answers)
    retry: Collection[str] = ()
    """The outcomes of the rows to send again."""
    limit: int | None = None
    concurrency: int | None = None
    output_dir: Path | None = None
    stop: Stop = field(default_factory=Stop)
    on_progress: Callable[[Snapshot], None] | None = None
    on_message: Callable[[str], None] = lambda text: None
    on_trouble: Callable[[str], None] | None = None
    """Hears of every attempt that does not succeed."""
    on_start: Callable[[Any], None] = lambda session: None
    services: Services = field(default_factory=Services)
    loader: Loader | None = None
    """Takes the rows in place of the job's output."""
    home: Home | None = None
    """In place of the job's own, for a run that must leave its memory alone."""
    lanes: int = 0
    """How many lanes workers take, for a new run on a cluster."""
    cluster_session: Callable[..., Any] | None = None
    """Makes the Session of a run on a cluster."""


def typed_command(job_file: Path | None, options: Options) -> str:
    """As advice must repeat it: without its --limit or --input, it would send other rows."""
    limit = "" if options.limit is None else f" --limit {options.limit}"
    given = f" --input {for_shell(short(options.stand_in.file))}" if options.stand_in.file else ""
    return run_command(job_file) + limit + given


def take_answers(settings: dict[str, Any]) -> Answers:
    """Takes the answers out of a command's or a call's settings."""
    answers = Answers(**{name: bool(settings.pop(name, False)) for name in Answers.__struct_fields__})
    for other in ("skip_sent", "keep_state", "reread"):
        if answers.again and getattr(answers, other):
            option = "--" + other.replace("_", "-")
            raise JobError(f"--again sets aside what the job remembers, and {option} relies on it. Choose one.")
    return answers
