"""Digests of what a job sends and where, with credentials left out."""

import hashlib
import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from rowferry.core.retry import IDEMPOTENT
from rowferry.core.secrets import SECRET_LENGTH, names_credential
from rowferry.core.values import to_sorted_json
from rowferry.job import spec
from rowferry.job.inputs import ConnectorPlan, is_credential, leaves
from rowferry.job.job import Job
from rowferry.job.request import RequestPlan

_MAY_BE_SECRET = re.compile(
    r"(^|_)(tok|token|key|pass|pw|auth|creds?|\w*hook|sig|session|jwt|bearer|pat)\d*(_|$)", re.I
)
"""Wider than `names_credential`: to take a new credential for a new setting would refuse a resume."""
_NAMES_HOST = re.compile(r"(.*_)?(host|url|domain|subdomain|database)")


def _digest(value: Any) -> str:
    return hashlib.sha256(to_sorted_json(value)).hexdigest()


def what_is_sent(request: spec.Request) -> dict[str, Any]:
    """The request without its credentials, and without what only governs how it is sent or its reply is read."""
    fields = msgspec.structs.asdict(request)
    sent = {name: fields[name] for name in ("url", "method", "query", "form", "ndjson", "body", "when", "name")}
    headers = {name.lower(): value for name, value in request.headers.items() if not names_credential(name)}
    return {**sent, "json": request.given("json") and request.json, "headers": headers, "key": request.idempotency_key}


def _what_is_read(source: Any) -> Any:
    if not isinstance(source, spec.Input):
        return source
    fields = {name: value for name, value in msgspec.structs.asdict(source).items() if value is not None}
    fields.pop("file", None)  # a file is known by its content
    if connector := source.airbyte:
        # Any text may be a secret, which only the connector can say. Its source compares the rest when it has asked.
        plain = [leaf for leaf in leaves(connector.config) if not (isinstance(leaf[1], str) or is_credential(leaf[0]))]
        fields["airbyte"] = [connector.streams, connector.manifest, connector.full_refresh, sorted(plain, key=str)]
    streams = {name: _what_is_read(stream) for name, stream in (source.streams or {}).items()}
    return fields | {
        "http": source.http and what_is_sent(source.http),
        "each": _what_is_read(source.each),
        "streams": streams,
    }


def job_fingerprint(job: Job) -> str:
    batch, output = job.spec.batch, job.spec.output
    described = {
        "input": _what_is_read(job.spec.input),
        "requests": [what_is_sent(request) for request in job.spec.requests],
        "item": batch and batch.given("item") and batch.item,
        "output": output and [output.columns, output.keep_input, output.table, bool(output.file)],
    }
    text = to_sorted_json(described).decode()
    settings = {name: value for name, value in job.env.used.items() if len(value) < SECRET_LENGTH and name in text}
    return _digest([job.secrets.mask(text, literals_only=True), settings])


def settings_fingerprint(job: Job) -> str:
    """The long `env` values in what is sent that are settings, such as an index's name, and not credentials.

    They are masked like credentials, so neither `job_fingerprint` nor a row's digest sees them.
    """
    parts: list[Any] = [job.spec.batch and job.spec.batch.item]
    for request in job.spec.requests:
        address, _, query = request.url.partition("?")
        parts.append(what_is_sent(request) | {"headers": None, "url": [address, dict(parse_qsl(query))]})
    text = " ".join(str(value) for place, value in leaves(parts) if not is_credential(place))
    names = [name for name in re.findall(r"\w+", text) if not (names_credential(name) or _MAY_BE_SECRET.search(name))]
    return _digest({name: value for name in names if len(value := job.env.used.get(name, "")) >= SECRET_LENGTH})


def _paths_read(job: Job) -> list[Any]:
    sources = [stream.leaf.spec for stream in job.streams]
    return [(each.query, each.http and each.http.url.partition("?")[0]) for each in sources]


def target_fingerprints(job: Job, by_path: bool) -> list[str]:
    """One for each place at which a request that goes twice does harm, for rows from these hosts."""
    source = [_hosts_read(job), by_path and _paths_read(job)]
    unsafe = [step for step in job.steps if step.risk != IDEMPOTENT]
    return sorted({_digest([source, _host_of(step), by_path and step.spec.url.partition("?")[0]]) for step in unsafe})


def route_fingerprint(job: Job) -> str:
    """What an incremental job's positions are positions in, and where the rows before them went."""
    output = job.spec.output
    return _digest([_paths_read(job), output and (output.file, output.table)])


def _host_of(request: RequestPlan) -> str:
    return request.url.origin or (request.grant.token_url if request.grant else request.url.prefix)


def _database_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return parts.netloc.rpartition("@")[2] + parts.path


def _hosts_in(connector: ConnectorPlan) -> list[str]:
    named = [value for place, value in leaves(connector.config) if _NAMES_HOST.fullmatch(str(place[-1]))]
    return [value.partition("://")[2].partition("/")[0] or value for value in named if isinstance(value, str)]


def _hosts_read(job: Job) -> list[str]:
    levels = [level for stream in job.streams for level in stream.levels]
    databases = [level.database for level in levels if level.database]
    databases += [f"//{host}" for level in levels if level.connector for host in _hosts_in(level.connector)]
    return sorted({*(_host_of(level.request) for level in levels if level.request), *map(_database_of, databases)})


def hosts_fingerprint(job: Job) -> str:
    """The servers and databases that the job speaks to. Its memory belongs to them."""
    return _digest(sorted({*_hosts_read(job), *map(_host_of, job.steps), _database_of(job.output_database)} - {""}))
