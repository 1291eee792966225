"""One request of a job, compiled: how to build it for a row, and how to read its reply."""

import base64
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from rowferry.core.credentials import names_credential
from rowferry.core.errors import RowError
from rowferry.core.retry import IDEMPOTENT, KEYED, MAYBE_APPLIED, UNSAFE, Rule
from rowferry.core.secrets import Secrets
from rowferry.core.values import OMIT, Missing, to_json, to_json_lines, to_text
from rowferry.core.wire import METHODS, Grant, Request
from rowferry.job import spec
from rowferry.job.url import UrlTemplate, encode_form
from rowferry.template.compiler import Compiler, is_mapping
from rowferry.template.expression import Evaluate, Expression, Names, constant, text_of_path, value_at
from rowferry.template.place import Place, dotted

REPLY_NAMES = frozenset({"status", "headers", "body", "links"})
MAX_URL = 65_000
KEY_LASTS = "5m"
"""How long a server is trusted to remember an idempotency key. Xero forgets after six minutes."""

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NOT_IN_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_JSON_AS_TEXT = re.compile(r'\s*(\{\s*".*\}|\[\s*["{].*\])\s*', re.DOTALL)
BODY_KINDS = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "ndjson": "application/x-ndjson",
    "body": "text/plain; charset=utf-8",
}


def _ndjson(value: Any, label: str) -> bytes:
    if not isinstance(value, list):
        raise RowError(f"{label}: this must be a list, with an element for each line.")
    return to_json_lines([line for item in value for line in (item if isinstance(item, list) else [item])])


def compile_rules(rules: list[spec.Rule], place: Place, make: Callable[[], Compiler]) -> list[Rule]:
    compiled = []
    for index, rule in enumerate(rules):
        here, compiler = (*place, index), make()
        compiler.narrowed = set(re.findall(r"\.(\w+)(?=[.\[])", str(rule.condition)))
        condition = compiler.bare(rule.condition, (*here, "if"))
        names_status = "status" in compiler.names
        wait: Evaluate | None = None
        if rule.wait is not None:
            source = str(rule.wait)
            is_duration = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(ms|s|m|h)", source)
            wait = compiler.expression(f"{spec.seconds(source)}" if is_duration else source, (*here, "wait"))
        message = compiler.value(rule.message, (*here, "message")).evaluate if rule.message else None
        then = MAYBE_APPLIED if rule.then == "unknown" else rule.then
        compiled.append(Rule(condition.evaluate, then, names_status, wait, message))
        if then in ("fail", "retry") and not re.search(r"default|defined", str(rule.condition)):
            compiled[-1].lacks = partial(_lacked_field, condition)
    return compiled


def _lacked_field(condition: Expression, names: Names) -> str | None:
    paths = sorted(path for path in condition.paths if path[0] in ("body", "result"))
    if not paths or not all(isinstance(value_at(names, path), Missing) for path in paths):
        return None
    gives_reason = any(value_at(names, (paths[0][0], field)) for field in ("error", "errors"))
    return None if gives_reason else text_of_path(paths[0])


class RequestPlan:
    """`make(names, lenient)` gives a compiler that knows the caller's names and those given."""

    def __init__(
        self,
        request: spec.Request,
        place: Place,
        make: Callable[[Collection[str], bool], Compiler],
        secrets: Secrets,
        *,
        reading: bool,
        from_replies: set[str],
    ) -> None:
        self.spec, self.place, self.label, self._secrets = request, place, dotted(place), secrets
        token = ["token"] if request.auth and request.auth.oauth2 else []
        self.compiler = compiler = make(token, False)
        self.method = (request.method or ("GET" if reading else "POST")).strip().upper()
        if self.method not in METHODS:
            raise compiler.document.error((*place, "method"), f"it must be one of: {', '.join(METHODS)}.")
        safe = reading or self.method in ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
        self.risk = IDEMPOTENT if (safe if request.idempotent is None else request.idempotent) else UNSAFE
        if request.idempotency_key is not None:
            self._check_header_name(request.idempotency_key, (*place, "idempotency_key"))
            self.risk = KEYED if self.risk == UNSAFE else self.risk
        self.key_lasts = KEY_LASTS if request.idempotency_key_lasts is None else request.idempotency_key_lasts
        self.per_second = request.rate_limit.per_second if request.rate_limit else None
        self.url = UrlTemplate(compiler, request.url, (*place, "url"), from_replies)
        self._query = self._compile_query()
        self.fixed_headers: dict[str, str] = {}
        self._row_headers: list[tuple[str, Evaluate]] = []
        self.credentials_use: set[str] = set()
        """The names from which its credential headers are made."""
        self._body = self._compile_body()
        self._compile_headers()
        self.grant = self._compile_auth(make((), False))
        self.uses = compiler.names
        # A form or a list of lines that is one value may turn out to be of the wrong shape.
        is_shaped = not request.ndjson and (request.form is None or is_mapping(request.form))
        self.only_copies = (
            is_shaped
            and not (self._row_headers or self._query)
            and (self.url.fixed and all(leaf.plain or not leaf.names for leaf in compiler.leaves))
        )
        """It cannot fail for a row that has the columns it names."""
        conditions = make((), True)
        self.when = self._condition(conditions, request.when, "when")
        self.when_uses = conditions.names
        readers: list[Compiler] = []

        def reader() -> Compiler:
            readers.append(make(REPLY_NAMES, True))
            return readers[-1]

        self.until = self._condition(reader(), request.until, "until")
        self.rules = compile_rules(request.rules, (*place, "rules"), reader)
        self.reply_uses = {name for each in readers for name in each.names}

    @property
    def row_header_names(self) -> list[str]:
        return [name for name, _ in self._row_headers]

    def build(self, names: Names) -> Request:
        url = self.url.build(names)
        if self._query and (query := encode_form(self._query(names), f"{self.label}.query")):
            url += ("&" if "?" in url else "?") + query
        if len(url) > MAX_URL:
            raise RowError(f"{self.label}.url: it is over {MAX_URL:,} characters. Send long values in the body.")
        headers = self.fixed_headers
        if self._row_headers:
            headers = headers.copy()
            for name, evaluate in self._row_headers:
                if (value := evaluate(names)) is not OMIT:
                    headers[name] = self._header_value(name, value)
        return Request(self.method, url, headers, self._body(names) if self._body else None)

    def _condition(self, compiler: Compiler, source: spec.Expression | None, key: str) -> Evaluate | None:
        return None if source is None else compiler.expression(source, (*self.place, key))

    def _compile_query(self) -> Evaluate | None:
        query = self.spec.query
        return self.compiler.value(query, (*self.place, "query")).evaluate if query else None

    def _compile_body(self) -> Evaluate | None:
        kinds = self.spec.given(*BODY_KINDS)
        if not kinds:
            return None
        kind = kinds[0]
        place = (*self.place, kind)
        if isinstance(self.spec.json, str) and _JSON_AS_TEXT.fullmatch(self.spec.json):
            advice = 'Write it as a structure, with no quotes around it: json: {id: "{{ row.id }}"}.'
            raise self.compiler.document.error(place, f"this is text, and would be sent as one JSON string. {advice}")
        evaluate, label = self.compiler.value(getattr(self.spec, kind), place).evaluate, dotted(place)
        self.fixed_headers["content-type"] = BODY_KINDS[kind]
        encoders: dict[str, Callable[[Any], bytes]] = {
            "json": to_json,
            "form": lambda value: encode_form(value, label).encode(),
            "ndjson": lambda value: _ndjson(value, label),
            "body": lambda value: to_text(value).encode(),
        }
        encode = encoders[kind]

        def body(names: Names) -> bytes | None:
            value = evaluate(names)
            try:
                return None if value is OMIT else encode(value)
            except (TypeError, ValueError) as error:
                raise RowError(f"{label}: {error}.") from None

        return body

    def _compile_headers(self) -> None:
        for name, node in self.spec.headers.items():
            place = (*self.place, "headers", name)
            self._check_header_name(name, place)
            if name.lower() in ("content-length", "transfer-encoding"):
                raise self.compiler.document.error(place, "this header is set for each request. Remove it.")
            self._set_header(name.lower(), self.compiler.value(node, place), place)

    def _set_header(self, name: str, compiled: Expression, place: Place) -> None:
        if compiled.names:
            self._row_headers.append((name, compiled.evaluate))
            if names_credential(name):
                self.credentials_use |= compiled.names
        elif (value := compiled.evaluate({})) is not OMIT:
            if names_credential(name):  # with any scheme taken off; this also covers what `basic` encodes
                self._secrets.add(name, re.sub(r"^[A-Za-z-]+ +", "", to_text(value).strip()))
            try:
                self.fixed_headers[name] = self._header_value(name, to_text(value).strip("\r\n"))
            except RowError:
                raise self.compiler.document.error(place, "the value holds a line break. Remove it.") from None

    def _header_value(self, name: str, value: Any) -> str:
        text = to_text(value)
        if _NOT_IN_HEADER.search(text):
            raise RowError(f"{self.label}.headers.{name}: the value holds a line break or a control character.")
        return text.strip(" \t")

    def _check_header_name(self, name: str, place: Place) -> None:
        if not _HEADER_NAME.fullmatch(name):
            raise self.compiler.document.error(place, "this is not a header's name. Write one such as X-Request-Id.")

    def _compile_auth(self, compiler: Compiler) -> Grant | None:
        auth, place = self.spec.auth, (*self.place, "auth")

        def credential(node: Any, *keys: str) -> str:
            value = compiler.fixed_text(node, (*place, *keys)).strip("\r\n")
            self._secrets.add(keys[-1], value)
            return value

        def authorize(value: str) -> None:
            self._set_header("authorization", constant(value), place)

        if auth is None:
            return None
        if auth.bearer is not None:
            bearer = compiler.value(auth.bearer, (*place, "bearer"))
            if bearer.names:  # a token that an earlier step fetched
                self.compiler.leaves += compiler.leaves
                self.credentials_use |= bearer.names
                self._row_headers.append(("authorization", lambda names: f"Bearer {bearer.evaluate(names)}"))
            else:
                authorize("Bearer " + credential(auth.bearer, "bearer").strip())
        if auth.basic is not None:
            password = credential(auth.basic.password, "basic", "password")
            username = compiler.fixed_text(auth.basic.username, (*place, "basic", "username"))
            if len(password) <= 1:  # some APIs take the key as the user's name
                self._secrets.add("username", username)
            authorize("Basic " + base64.b64encode(f"{username}:{password}".encode()).decode())
        if (oauth2 := auth.oauth2) is None:
            return None
        url = UrlTemplate(compiler, oauth2.token_url, (*place, "oauth2", "token_url"), set())
        scope = " ".join(oauth2.scope) if isinstance(oauth2.scope, list) else oauth2.scope
        if compiler.names:
            raise compiler.document.error((*place, "oauth2", "token_url"), "only `env` can be used here.")
        return Grant(
            url.prefix,
            compiler.fixed_text(oauth2.client_id, (*place, "oauth2", "client_id")),
            credential(oauth2.client_secret, "oauth2", "client_secret"),
            compiler.fixed_text(scope, (*place, "oauth2", "scope")),
            credential(oauth2.refresh_token, "oauth2", "refresh_token"),
            oauth2.client_auth == "body",
        )
