"""The job file's types. They validate a job, and its JSON Schema is generated from them."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

Duration = (
    Annotated[float, Meta(ge=0, le=1e9)] | Annotated[str, Meta(pattern=r"^\s*\d{1,9}(\.\d+)?\s*(ms|s|m|h|d|w)?\s*$")]
)
Size = Annotated[int, Meta(gt=0)] | Annotated[str, Meta(pattern=r"^\s*\d{1,18}(\.\d+)?\s*([kKmMgG]i?)?[bB]?\s*$")]
Rate = Annotated[float, Meta(gt=0, le=1e9)]
Expression = str | bool | int
Action = Literal["succeed", "fail", "skip", "retry", "throttle", "split", "stop", "unknown"]

SOURCES = ("file", "http", "database", "airbyte")

_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def _scaled(text: str, units: dict[str, Any]) -> float:
    unit = text.strip().lstrip("0123456789. ")
    return float(text.strip().removesuffix(unit)) * float(units[unit])


def seconds(duration: float | str) -> float:
    return _scaled(duration, _SECONDS) if isinstance(duration, str) else duration


def size_in_bytes(size: int | str) -> int:
    return int(_scaled(size.lower().strip().removesuffix("b"), _BYTES)) if isinstance(size, str) else size


class Section(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) not in (None, UNSET)]

    def need_one(self, *names: str) -> None:
        if len(self.given(*names)) != 1:
            raise ValueError(f"give exactly one of: {', '.join(names)}")

    def allow_one(self, *names: str) -> None:
        if len(given := self.given(*names)) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be used together; keep one")


class RateLimit(Section, kw_only=True):
    """Evenly spaced request starts. Every attempt counts."""

    requests_per_second: Rate | None = None
    requests_per_minute: Rate | None = None
    requests_per_hour: Rate | None = None

    @property
    def per_second(self) -> float | None:
        """The tightest of the rates given."""
        rates = ((self.requests_per_second, 1), (self.requests_per_minute, 60), (self.requests_per_hour, 3600))
        return min((count / period for count, period in rates if count), default=None)


class Basic(Section, kw_only=True):
    username: str | int
    password: str | int = ""


class OAuth2(Section, kw_only=True):
    """Client credentials, or a refresh token if one is given."""

    token_url: str
    client_id: str | int
    client_secret: str | None = None
    scope: str | list[str] | None = None
    refresh_token: str | None = None
    client_auth: Literal["header", "body"] = "header"


class Auth(Section, kw_only=True):
    bearer: str | None = None
    basic: Basic | None = None
    oauth2: OAuth2 | None = None

    def __post_init__(self) -> None:
        self.need_one("bearer", "basic", "oauth2")


class Rule(Section, kw_only=True):
    """What a reply means. The first rule that matches wins."""

    condition: Expression = field(name="if")
    then: Action
    wait: float | str | None = None
    message: str | None = None


class Request(Section, kw_only=True):
    """One HTTP request."""

    url: str
    method: str | None = None
    query: dict[str, Any] | str | None = None
    headers: dict[str, Any] = {}
    json: Any | UnsetType = UNSET
    form: dict[str, Any] | str | None = None
    ndjson: list[Any] | str | None = None
    body: dict[str, Any] | str | None = None
    auth: Auth | None = None
    idempotent: bool | None = None
    idempotency_key: str | None = None
    idempotency_key_lasts: Duration | None = None
    rate_limit: RateLimit | None = None
    rules: list[Rule] = []
    name: Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*$")] | None = None
    when: Expression | None = None
    until: Expression | None = None
    until_timeout: Duration = "1h"

    def __post_init__(self) -> None:
        self.allow_one("json", "form", "ndjson", "body")
        if self.idempotency_key_lasts is not None and self.idempotency_key is None:
            raise ValueError("`idempotency_key_lasts` belongs beside `idempotency_key`")


class Batch(Section, kw_only=True):
    """Many rows in one request. Results stay per row."""

    size: Annotated[int, Meta(ge=1, le=100_000)] = 100
    max_bytes: Size | None = None
    item: Any | UnsetType = UNSET
    results: str | None = None
    match_key: str | None = None
    match_index: str | None = None
    rules: list[Rule] = []

    def __post_init__(self) -> None:
        self.allow_one("match_key", "match_index")
        if not self.results and (self.rules or self.match_key or self.match_index):
            raise ValueError("add `results`, the list in the reply that holds a result for each row")


class Paginate(Section, kw_only=True):
    next: str | None = None
    next_url: str | None = None
    more: Expression | None = field(name="while", default=None)
    total: str | None = None
    other_origin: Literal["rewrite", "follow"] | None = None

    def __post_init__(self) -> None:
        self.need_one("next", "next_url")
        if self.other_origin and not self.next_url:
            raise ValueError("`other_origin` belongs beside `next_url`")


class Incremental(Section, kw_only=True):
    """Read only what is new since the last run."""

    cursor: str | None = None
    start: str | int | None = None
    lookback: Duration = 0
    window: Duration | None = None
    token: str | None = None

    def __post_init__(self) -> None:
        self.allow_one("cursor", "token")
        self.allow_one("window", "token")
        if not self.given("cursor", "token", "window"):
            raise ValueError("give one of: cursor, token, window")
        if self.window is not None and (self.start is None or seconds(self.window) < 1):
            raise ValueError("`window` must be a second or more, and needs `start`, the time of the first window")


class Airbyte(Section, kw_only=True):
    """An Airbyte source connector."""

    command: Annotated[list[str | int], Meta(min_length=1)]
    config: dict[str, Any] = {}
    streams: Annotated[list[str], Meta(min_length=1)] | None = None
    manifest: str | None = None
    full_refresh: bool = False
    timeout: Duration = "30m"

    def __post_init__(self) -> None:
        if not seconds(self.timeout):
            raise ValueError("`timeout` must be more than 0")


class Input(Section, kw_only=True):
    """Where rows come from."""

    file: str | None = None
    http: Request | None = None
    database: str | None = None
    query: str | None = None
    airbyte: Airbyte | None = None
    streams: "dict[str, Input] | None" = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | int | None = None
    columns: Annotated[list[str | int], Meta(min_length=1)] | None = None
    key: str | None = None
    where: Expression | None = None
    records: str | None = None
    paginate: Paginate | bool | None = None
    each: "list[Any] | Input | None" = None
    incremental: Incremental | None = None

    def __post_init__(self) -> None:
        self.allow_one(*SOURCES, "streams")
        if (self.database is None) != (self.query is None):
            raise ValueError("`database` and `query` go together; give both")
        if self.paginate is not None and self.http is None:
            raise ValueError("`paginate` belongs beside `http`")
        if self.records is not None and not self.given("http", "file"):
            raise ValueError("`records` belongs beside `http` or `file`")
        if self.paginate is True:
            raise ValueError("`paginate: true` does not say how. Write one such as `paginate: {next_url: links.next}`")
        if self.airbyte and (given := self.given("each", "incremental")):
            raise ValueError(f"a connector does its own slicing and keeps its own state; remove `{given[0]}`")

    @property
    def paging(self) -> Paginate | None:
        return self.paginate if isinstance(self.paginate, Paginate) else None


class Output(Section, kw_only=True):
    """Where rows are written."""

    file: str | None = None
    database: str | None = None
    table: str | None = None
    columns: dict[str, Any] | None = None
    keep_input: bool = False
    mode: Literal["append", "replace"] | None = None

    def __post_init__(self) -> None:
        self.need_one("file", "database")
        if self.table is not None and self.database is None:
            raise ValueError("`table` belongs beside `database`")


class Timeout(Section, kw_only=True):
    connect_seconds: Duration = 10
    read_seconds: Duration = 30
    write_seconds: Duration = 30
    pool_seconds: Duration = 5

    def __post_init__(self) -> None:
        if not (seconds(self.connect_seconds) and seconds(self.read_seconds)):
            raise ValueError("connect_seconds and read_seconds must be more than 0")


class Tls(Section, kw_only=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class Execution(Section, kw_only=True):
    concurrency: Annotated[int, Meta(ge=1, le=1000)] = 1
    rate_limit: RateLimit | None = None
    timeout: Timeout = field(default_factory=Timeout)
    tls: Tls = field(default_factory=Tls)


class Retry(Section, kw_only=True):
    max_attempts: Annotated[int, Meta(ge=1, le=20)] = 5
    statuses: list[Annotated[int, Meta(ge=100, le=599)]] = []
    initial_backoff_seconds: Duration = 1
    max_backoff_seconds: Duration = 30
    jitter_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.2
    respect_retry_after: bool = True


class State(Section, kw_only=True):
    """Whose memory the job has, and where it is kept."""

    name: str | None = None
    account: str | int | None = None
    varies: list[str] = []
    folder: str | None = None
    database: str | None = None
    keep_runs: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        self.allow_one("folder", "database")
        if self.name is None and (given := self.given("folder", "database")):
            raise ValueError(f"add `name`: other jobs may share that {given[0]}, and each needs a memory of its own")


class Spec(Section, kw_only=True):
    """A rowferry job: an input, and a request (or steps), an output, or both."""

    version: Literal[1] = 1
    input: Input = field(default_factory=Input)
    request: Request | None = None
    steps: Annotated[list[Request], Meta(min_length=1, max_length=100)] | None = None
    batch: Batch | None = None
    output: Output | None = None
    execution: Execution = field(default_factory=Execution)
    retry: Retry = field(default_factory=Retry)
    state: State = field(default_factory=State)

    def __post_init__(self) -> None:
        self.allow_one("request", "steps")
        if self.batch and not self.requests:
            raise ValueError("`batch` needs a `request` or `steps`")

    @property
    def requests(self) -> list[Request]:
        return [self.request] if self.request else self.steps or []
