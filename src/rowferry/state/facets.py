"""What the store keeps of the job as it was last accepted. run/edits.py compares a job with these."""

from msgspec import Struct

from rowferry.job.outline import Value


class Owner(Struct):
    """The facet `owner`. A store that lacks it has never had a run."""

    job_file: str | None = None
    """From the home's folder, if it has one."""
    used_at: float = 0
    targets: list[str] | None = None
    """A digest of each address that the job has written to. None if they are not known."""
    routes: list[str] = []
    """A digest of each pair of a source and a server at which a request that goes twice does harm."""
    servers: str = ""
    """For a job that sends, a digest of all that it reads from and sends to. Its output's database is not in it."""


class Keying(Struct):
    """An item of the facet `keys`. Its place there, from 1, is the prefix of its rows' identities."""

    stream: str
    key: str
    """The expression's own text, whatever its spacing."""
    shown: str


class Source(Struct):
    """The facet `source STREAM`: what the stream's positions are positions in, and where the rows before them went."""

    values: dict[str, Value]
    target: dict[str, Value]
    parents: str
    """A digest of what tells one parent from another."""
    context: list[tuple[str, ...]]
    """What its spooled rows have kept of their partitions."""


class Restart(Struct):
    """The facet `restart STREAM`: an incremental stream is being read from its start, so its rows may be old ones."""

    since_run: int
    skips_sent: bool = False
    keeps_file: bool = False


class Deferred(Struct):
    """The facet `deferred`: the recipient may have changed, at a time when that cost no row, so nobody was asked."""

    before_run: int
    """To skip a row that was sent before this run is to raise the question."""
    question: str


class Written(Struct):
    """The facet `file TARGET`: an output file as the job last left it."""

    run: int = 0
    streams: list[str] = []
    """Those that have rows in it."""
    size: int = 0
    tail: str = ""
    """A digest of its last bytes."""
    was_added_to: bool = False
    output_version: int = 0
    is_foreign: bool = False
    """Another job or memory wrote it, so it must be moved aside."""


class Claim(Struct):
    """Shared by the jobs of a home: which of them last wrote a file or a table."""

    job: str
    store_id: str
    """Empty once that memory has been reset."""
    job_file: str | None
    appends: bool
    format_version: int = 1
