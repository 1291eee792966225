"""What makes a job the same job: whom it speaks to and as whom, what it reads, and what it sends."""

import hashlib
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from rowferry.core.credentials import names_credential
from rowferry.core.values import to_json
from rowferry.job import spec
from rowferry.job.inputs import ConnectorPlan, LevelPlan, StreamPlan, leaves
from rowferry.job.outline import Credential, Outline, Value, digest
from rowferry.job.request import BODY_KINDS, RequestPlan
from rowferry.template.place import Place

_NAMES_HOST = re.compile(r"(.*_)?(host|url|domain|subdomain|database)")


class Identity:
    def __init__(
        self,
        given: spec.Spec,
        streams: list[StreamPlan],
        steps: list[RequestPlan],
        output_database: str,
        reply_columns: list[str],
        new_outline: Callable[[], Outline],
    ) -> None:
        self._spec, self._streams, self._steps = given, streams, steps
        self._new_outline = new_outline
        self._outlines: list[Outline] = []
        self._users: list[str] = []
        """Names that say who we are, and are no secret."""
        self._no_account: list[Credential] = []
        """Credentials that may change while we stay the same user."""
        self.steps = [self._outline_step(step) for step in steps]
        self.item = self._outline()
        if given.batch and given.batch.given("item"):
            self.item.add(given.batch.item, ("batch", "item"))
        self.sources = {stream.name: self._outline_source(stream.leaf) for stream in streams}
        """For each stream, what its positions are positions in."""
        self._rest = self._outline_rest(reply_columns)
        self.target = self._outline()
        """The name of the output's file or table."""
        if output := given.output:
            self.target.add(
                output.file or output.table or "{{ stream }}", ("output", "file" if output.file else "table")
            )
        self._output_database = output_database
        self._note_user_of(output_database)

    @property
    def credentials(self) -> list[Credential]:
        return [*self._no_account, *(each for outline in self._outlines for each in outline.credentials)]

    @property
    def account(self) -> list[str]:
        """Who the credentials say we are. Only a salted digest of this may be stored."""
        found = {each.value for outline in self._outlines for each in outline.credentials if not each.varies}
        return sorted({*found, *self._users})

    @property
    def request_values(self) -> dict[str, Value]:
        return {place: value for outline in (*self.steps, self.item) for place, value in outline.values.items()}

    @property
    def fingerprint(self) -> str:
        """An unfinished run goes on only while this stays the same."""
        sources = {name: outline.digest for name, outline in self.sources.items() if not self._is_connector(name)}
        steps = [(step.spec.name, step.spec.idempotency_key) for step in self._steps]
        return digest([[outline.digest for outline in (*self.steps, self.item, self._rest)], sources, steps])

    @property
    def hosts_read(self) -> list[str]:
        hosts = set()
        for level in self._levels():
            if level.request:
                hosts.add(host_of(level.request))
            if level.database:
                hosts.add(address_of(level.database))
            if level.connector:
                hosts.update(address_of(f"//{host}") for host in _hosts_in(level.connector))
        return sorted(hosts)

    @property
    def hosts(self) -> str:
        """A digest of the servers and databases that the job speaks to. Its memory belongs to them."""
        hosts = {*self.hosts_read, *map(host_of, self._steps), address_of(self._output_database)} - {""}
        return hashlib.sha256(to_json(sorted(hosts))).hexdigest()[:16]

    def _levels(self) -> list[LevelPlan]:
        return [level for stream in self._streams for level in stream.levels]

    def _is_connector(self, stream: str) -> bool:
        """Only a connector can say which of its config is secret, so its text is compared when it has been asked."""
        return any(each.name == stream and each.leaf.connector for each in self._streams)

    def _outline(self) -> Outline:
        self._outlines.append(self._new_outline())
        return self._outlines[-1]

    def _outline_step(self, step: RequestPlan) -> Outline:
        outline = self._outline()
        self._add_request(outline, step)
        outline.add_expression(step.spec.when, (*step.place, "when"))
        return outline

    def _outline_source(self, level: LevelPlan, outline: Outline | None = None) -> Outline:
        outline = outline or self._outline()
        given, place = level.spec, level.place
        if level.request:
            self._add_request(outline, level.request)
            outline.add_expression(given.records or "body", (*place, "records"))
        if level.database:
            outline.add_text(address_of(level.database), (*place, "database"))
            outline.add_text(" ".join((given.query or "").split()), (*place, "query"))
            self._note_user_of(level.database)
        if given.airbyte:
            for key, node in given.airbyte.config.items():
                outline.add(node, (*place, "airbyte", "config", key), key)
        outline.add_expression(given.where, (*place, "where"))
        if incremental := given.incremental:
            outline.add_expression(
                None if incremental.window else incremental.cursor, (*place, "incremental", "cursor")
            )
            outline.add_expression(incremental.token, (*place, "incremental", "token"))
        return outline

    def _outline_rest(self, reply_columns: list[str]) -> Outline:
        """What else decides which rows a run has, and what is written for them."""
        outline = self._outline()
        for stream in self._streams:
            if stream.listed is not None:
                outline.add(stream.levels[0].spec.each, (*stream.levels[0].place, "each"))
            for level in stream.levels:
                if level is not stream.leaf:
                    self._outline_source(level, outline)
                elif level.connector:
                    outline.add_expression(level.spec.where, (*level.place, "where"))
                outline.add_expression(level.spec.key, (*level.place, "key"))
                outline.add_text(to_json(_how_it_is_read(level)).decode(), level.place)
        if output := self._spec.output:
            # A column that reads a reply may be corrected in the middle of a run, as a rule may.
            columns = {name: node for name, node in (output.columns or {}).items() if name not in reply_columns}
            outline.add(columns, ("output", "columns"))
            outline.add_text(
                to_json([output.keep_input, output.table, bool(output.file), output.mode]).decode(), ("output",)
            )
        return outline

    def _add_request(self, outline: Outline, request: RequestPlan) -> None:
        given, place = request.spec, request.place
        outline.add_text(request.method, (*place, "method"))
        outline.add(given.url, (*place, "url"))
        for kind in given.given("query", *BODY_KINDS):
            outline.add(getattr(given, kind), (*place, kind))
        for name, node in given.headers.items():
            if names_credential(name):
                outline.add_credential(node, (*place, "headers", name.lower()))
            else:
                outline.add(node, (*place, "headers", name.lower()))
        if given.auth:
            self._add_auth(outline, given.auth, (*place, "auth"))

    def _add_auth(self, outline: Outline, auth: spec.Auth, place: Place) -> None:
        if auth.bearer is not None:
            outline.add_credential(auth.bearer, (*place, "bearer"))
        if auth.basic:
            outline.add_credential(auth.basic.password, (*place, "basic", "password"))
            self._note_user(auth.basic.username, (*place, "basic", "username"))
            if len(str(auth.basic.password)) <= 1:  # some APIs take the key as the user's name
                outline.add_credential(auth.basic.username, (*place, "basic", "username"))
        if auth.oauth2:
            outline.add_credential(auth.oauth2.refresh_token, (*place, "oauth2", "refresh_token"))
            self._note_user(auth.oauth2.client_id, (*place, "oauth2", "client_id"))
            secret = self._new_outline()
            secret.add_credential(auth.oauth2.client_secret, (*place, "oauth2", "client_secret"))
            self._no_account += secret.credentials

    def _note_user(self, node: Any, place: Place) -> None:
        outline = self._new_outline()
        outline.add_credential(node, place)
        self._users += [each.value for each in outline.credentials if not each.varies]

    def _note_user_of(self, database: str) -> None:
        login, at, _ = database.partition("://")[2].rpartition("@")
        if at:
            self._users.append(login.partition(":")[0])


def host_of(request: RequestPlan) -> str:
    return request.url.origin or (request.grant.token_url if request.grant else request.url.prefix)


def address_of(database: str) -> str:
    """A database's host and name, with no login."""
    try:
        parts = urlsplit(database)
    except ValueError:
        return ""
    return parts.netloc.rpartition("@")[2] + parts.path


def _hosts_in(connector: ConnectorPlan) -> list[str]:
    named = [value for place, value in leaves(connector.config) if _NAMES_HOST.fullmatch(str(place[-1]))]
    return [value.partition("://")[2].partition("/")[0] or value for value in named if isinstance(value, str)]


def _how_it_is_read(level: LevelPlan) -> list[Any]:
    given = level.spec
    connector = given.airbyte and [given.airbyte.streams, given.airbyte.manifest, given.airbyte.full_refresh]
    how = [given.format, given.encoding, given.delimiter, given.sheet, given.paginate, given.incremental, connector]
    # Only if given, so that a job without them keeps the fingerprint that its unfinished run has stored.
    if given.columns or (given.file and given.records):
        return [*how, given.columns, given.records]
    return how
