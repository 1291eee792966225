"""A run: a label on what one command, and those that resume it, did in the job's store."""

import secrets
import time
from typing import Literal

from msgspec import Struct

from rowferry.core.known import Sending
from rowferry.core.retry import IDEMPOTENT

State = Literal["running", "stopped", "forced", "halted", "completed", "completed_with_failures"]


class Answers(Struct, kw_only=True, omit_defaults=True):
    """What the user has said in advance. It holds for the run's resumes too."""

    skip_invalid: bool = False
    skip_sent: bool = False
    keep_state: bool = False
    reread: bool = False
    again: bool = False
    allow_deletes: bool = False


class Run(Struct, kw_only=True):
    """It holds nothing of the job but digests and names, so a resume reads the job file again."""

    number: int
    id: str
    created_at: float
    directory: str
    """This and `input_file` start from the home's folder, so that a project can be moved whole."""
    input_file: str | None = None
    answers: Answers

    # What it was started with. It goes on only while the two fingerprints stay the same.
    job_fingerprint: str
    input_fingerprint: str | None
    """None for an input that cannot be read twice, and empty for a Source, which can be given again."""
    risks: list[str]
    prefixes: dict[str, str] = {}
    """For each keyed stream, how its rows' identities begin."""
    reads: bool = False
    """Whether its rows come from anything but files."""
    partial: bool = False
    """It was given other rows than the job's own, so it says nothing of rows that it lacks."""
    only_retries: bool = False
    """It reads nothing: `--retry` began it, after an edit."""
    corrects: bool = False
    """Its rows come from an export."""
    incremental: list[str] = []
    names_streams: bool = False
    has_output: bool = False
    keeps_input: bool = False
    appends_output: bool = False
    updates_output: bool = False
    """Whether a row that is in the output already can be replaced there."""
    lanes: int = 0
    """For a run on a cluster, the number of lanes that workers take."""
    again_since: int = 0
    is_rerun: bool = False

    # How far it has come.
    first_seqs: dict[int, int] = {}
    """For each lane, where the blocks that it has read begin."""
    numbered_before: int = 1
    """Where the row numbers of the run before it had got to."""
    accepted: bool = False
    """It has taken the place of the run before it. Until then it can be undone."""
    cleared: bool = False
    """Its rows have raised no question, so they may be sent."""
    until: float | None = None
    """The time at which its windows end. None while its first partitions have not been planned."""
    published: list[str] = []
    """The streams whose rows have replaced their file or table."""
    finished: bool = False
    state: State = "running"
    resumed: bool = False
    halt_reason: str | None = None

    @property
    def idempotent(self) -> bool:
        return all(risk == IDEMPOTENT for risk in self.risks)

    @property
    def sending(self) -> Sending:
        return Sending(self.number, len(self.risks), self.idempotent, self.again_since)

    def prefix_of(self, stream: str) -> str:
        return prefix_of(self.prefixes, stream)


def prefix_of(prefixes: dict[str, str], stream: str) -> str:
    """A connector's streams are not known beforehand, and share the key of their input."""
    if stream in prefixes:
        return prefixes[stream]
    return f"{prefixes.get('input', '0:')}{len(stream)}:{stream}"


def new_run_id(now: float) -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}-{secrets.token_hex(4)}"
