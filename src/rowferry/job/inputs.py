"""A job's inputs, compiled: each stream as a chain of levels, from the outermost parent to the rows."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from rowferry.core.credentials import names_credential
from rowferry.core.cursor import Cursor, TokenCursor, ValueCursor, WindowCursor, rank
from rowferry.core.errors import InputError, ReadError, RowError, nearest
from rowferry.core.reading import Page
from rowferry.core.secrets import Secrets
from rowferry.core.values import OMIT
from rowferry.job import spec
from rowferry.job.document import Document
from rowferry.job.request import BODY_KINDS, REPLY_NAMES, RequestPlan
from rowferry.template.compiler import Compiler
from rowferry.template.expression import Evaluate, Expression, Path, env_names
from rowferry.template.place import Place, dotted

DEFAULT_STREAM = "input"
ROW_NAMES = ("row", "row_number", "stream")

MakeCompiler = Callable[[Collection[str], bool], Compiler]
_BARE_EXPRESSIONS = (
    "key",
    "where",
    "records",
    "next",
    "next_url",
    "while",
    "total",
    "cursor",
    "token",
    "if",
    "when",
    "until",
    "wait",
)
_SHARED_BY_STREAMS = ("format", "encoding", "delimiter", "sheet", "columns", "key", "where")


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each value in a structure that is neither a mapping nor a list, with its place."""
    if not isinstance(value, dict | list):
        yield place, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*place, key))


def env_names_in(data: Any) -> dict[str, bool]:
    """The `env` names in a job that cannot be compiled yet, and whether each must be set."""
    names: dict[str, bool] = {}
    for place, text in leaves(data):
        if isinstance(text, str):
            is_bare = place[-1] in _BARE_EXPRESSIONS and "{{" not in text
            for name, needed in env_names("{{ " + text + " }}" if is_bare else text).items():
                names[name] = needed or names.get(name, False)
    return names


def is_credential(place: Place) -> bool:
    return names_credential(next((part for part in reversed(place) if isinstance(part, str)), ""))


def is_spliced(parts: list[str | Expression], in_url: bool) -> bool:
    """Whether a `state` that has no value would take other text with it. In a URL it takes only its parameter."""
    for at, part in enumerate(parts):
        if isinstance(part, str) or not _is_left_out_with_state(part):
            continue
        before, after = parts[at - 1] if at else "", parts[at + 1] if at + 1 < len(parts) else "&"
        if in_url:
            stands_alone = isinstance(before, str) and re.search(r"[?&][^=&]+=$", before) and str(after)[0] == "&"
        else:
            stands_alone = len(parts) == 1
        if not stands_alone or part.text.startswith("Concat("):
            return True
    return False


def _is_left_out_with_state(part: Expression) -> bool:
    if "state" not in part.names or "omit" in part.text:
        return False
    with suppress(RowError):
        return part.evaluate(dict.fromkeys(part.names, OMIT)) is OMIT
    return False


class ConnectorPlan:
    """`input.airbyte`, with the values from `env` put in."""

    def __init__(self, given: spec.Airbyte, place: Place, compiler: Compiler) -> None:
        self.spec, self.silence_seconds = given, spec.seconds(given.timeout)
        self.command = [compiler.fixed_text(word, (*place, "command", at)) for at, word in enumerate(given.command)]
        self.manifest = compiler.fixed_text(given.manifest, (*place, "manifest"))
        # Key by key, as a config with the one key `value` or `from` is still a config.
        values = {key: compiler.fixed(node, (*place, "config", key)) for key, node in given.config.items()}
        self.config = {key: value for key, value in values.items() if value is not OMIT}


class LevelPlan:
    """One input: the stream's own, or an `each` above it."""

    def __init__(self, source: spec.Input, place: Place, make: MakeCompiler, secrets: Secrets) -> None:
        self.spec, self.place, self._make = source, place, make
        self.has_source = bool(source.given(*spec.SOURCES))
        self.compilers: list[Compiler] = []
        incremental = source.incremental
        optional = {
            "parent": source.each is not None,
            "state": incremental is not None,
            "window": incremental and incremental.window,
        }
        self.names = ["stream", *(name for name, is_known in optional.items() if is_known)]
        self.file = source.file and self._compiler(()).fixed_text(source.file, (*place, "file"))
        self.database = source.database and self._compiler(()).fixed_text(source.database, (*place, "database"))
        secrets.add_password_of("input.database", self.database or "")
        airbyte = source.airbyte
        self.connector = ConnectorPlan(airbyte, (*place, "airbyte"), self._compiler(())) if airbyte else None
        if self.connector and place != ("input",):
            raise self.error(("airbyte",), "a connector is a job's whole input. Put it directly under `input`.")
        self.request: RequestPlan | None = None
        if source.http:
            self.request = RequestPlan(
                source.http,
                (*place, "http"),
                lambda more, lenient: self._compiler([*self.names, "page", "state", *more], lenient),
                secrets,
                reading=True,
                from_replies={"parent", "page"},
            )
        if source.http and (given := source.http.given("when", "until", "name", "idempotency_key")):
            raise self.error(("http", given[0]), "this belongs to requests that send, not to an input.")
        paginate = source.paging
        self.records_expression = self._of_page(source.records or "body", "records")
        self.records = self.records_expression.evaluate
        self.next = self._paging(paginate and paginate.next, "next")
        self.next_url = self._paging(paginate and paginate.next_url, "next_url")
        self.more = self._paging(paginate and paginate.more, "while")
        self.total = self._paging(paginate and paginate.total, "total")
        token = incremental and incremental.token
        self.position = self._of_page(token, "incremental", "token").evaluate if token else None
        before = len(self.compilers)
        self.key_expression: Expression | None = None
        self.cursor_expression: Expression | None = None
        if source.key is not None:
            self.key_expression = self._compiler([*ROW_NAMES, *self.names]).bare(source.key, (*place, "key"))
            if self.key_expression.names.isdisjoint(("row", "row_number", "parent", "window")):
                raise self.error(("key",), "it is the same for every row. Name what tells them apart, as in row.id.")
        self.key = self.key_expression.evaluate if self.key_expression else None
        self.where = self._of_row(source.where, "where")
        self._where_paths = {path for leaf in self.compilers[-1].leaves for path in leaf.paths} if self.where else set()
        self.row_compilers = self.compilers[before:]
        if self.request and paginate and paginate.next and "page" not in self.request.uses:
            raise self.error(("paginate", "next"), 'the request never uses it. Add "{{ page }}" to its query or body.')
        if source.http and not (incremental and incremental.window):
            self._check_no_split(source.http)
        if source.http and incremental and incremental.start is None:
            self._check_state_stands_alone(source.http)

    def check_where(self, page: Page) -> None:
        """For a page of which `where` has left nothing. A misspelt field would empty the output."""
        for name in sorted(path[1] for path in self._where_paths if path[0] == "row" and path[1:]):
            if page.rows and not any(name in row for row in page.rows) and (hint := nearest(name, page.rows[0])):
                error = InputError if page.lines else ReadError
                raise error(f"no row of a page has '{name}', which `{dotted((*self.place, 'where'))}` names.{hint}")

    def _check_no_split(self, request: spec.Request) -> None:
        for index, rule in enumerate(request.rules):
            if rule.then == "split":
                raise self.error(("http", "rules", index, "then"), "`split` halves a window. Add `incremental.window`.")

    def _check_state_stands_alone(self, request: spec.Request) -> None:
        """Until there is a position, a value that holds `state` is left out whole, with any other condition in it."""
        compiler = self._make([*self.names, "page", "token"], True)
        written = {key: getattr(request, key) for key in request.given("url", "query", "headers", *BODY_KINDS)}
        for place, text in leaves(written, ("http",)):
            if isinstance(text, str) and "state" in text and is_spliced(compiler.parts(text, place), place[1] == "url"):
                why = "the first run has no `state`, and would leave out all of this text."
                raise self.error(place, f"{why} Add `incremental.start`, the value to begin with.")

    @cached_property
    def parent_identity(self) -> list[Path]:
        """What tells one parent from another: the paths that its request reads. Empty if it reads none."""
        leaves = self.request.compiler.leaves if self.request else []
        paths = {path[1:] for leaf in leaves for path in leaf.paths if path[0] == "parent"}
        return sorted(path for path in paths if not any(path[:length] in paths for length in range(len(path))))

    def error(self, keys: Place, message: str) -> Exception:
        return self._compiler(()).document.error((*self.place, *keys), message)

    def cursor(self) -> Cursor:
        incremental = self.spec.incremental
        if incremental is None:
            return TokenCursor() if self.connector else Cursor()
        start = self._compiler(()).fixed(incremental.start, (*self.place, "incremental", "start"))
        if incremental.cursor is not None:
            self.cursor_expression = self._compiler(["row"]).bare(
                incremental.cursor, (*self.place, "incremental", "cursor")
            )
        lookback = spec.seconds(incremental.lookback)
        read = self.cursor_expression.evaluate if self.cursor_expression else None
        if incremental.token and not self.request:
            raise self.error(("incremental", "token"), "this needs an `http` input. Use `cursor`.")
        try:
            if incremental.window is not None:
                return WindowCursor(start, spec.seconds(incremental.window), lookback)
            if read is None:
                return TokenCursor(start)
            if start is not None:
                rank(start)
        except ReadError as error:
            raise self.error(("incremental", "start"), str(error)) from None

        is_paged = self.spec.paging is not None
        return ValueCursor(lambda rows: [read({"row": row}) for row in rows], start, lookback, is_paged)

    def _compiler(self, names: Collection[str], lenient: bool = False) -> Compiler:
        self.compilers.append(self._make(names, lenient))
        return self.compilers[-1]

    def _of_page(self, source: Any, *keys: str) -> Expression:
        names = [*self.names, *REPLY_NAMES, "page", "state"]
        if keys != ("records",):
            names.append("records")
        elif self.file:
            names = ["body"]
        return self._compiler(names).bare(source, (*self.place, *keys))

    def _paging(self, source: Any, key: str) -> Expression | None:
        if source is None:
            return None
        compiler = self._compiler([*self.names, *REPLY_NAMES, "page", "state", "records"])
        compiler.scope.orders_strictly = True  # or a misspelt bound would end the paging
        return compiler.bare(source, (*self.place, "paginate", key))

    def _of_row(self, source: Any, *keys: str) -> Evaluate | None:
        names = [*ROW_NAMES, *self.names]
        return None if source is None else self._compiler(names).expression(source, (*self.place, *keys))


class StreamPlan:
    def __init__(self, name: str, source: spec.Input, place: Place, make: MakeCompiler, secrets: Secrets) -> None:
        self.name = name
        self.levels = [LevelPlan(source, place, make, secrets)]
        self.listed: list[Any] | None = None
        """The parents of the first level, if the job lists them."""
        while isinstance(each := self.levels[0].spec.each, spec.Input):
            parent = LevelPlan(each, (*self.levels[0].place, "each"), make, secrets)
            if not parent.has_source or each.incremental:
                raise parent.error((), "give a list, or a `file`, `http` or `database` input with no `incremental`.")
            self.levels.insert(0, parent)
        if each is not None:
            self.listed = make((), False).fixed(each, (*self.levels[0].place, "each"))
        for level in self.levels:
            if level.spec.each is not None and (level.file or level.database):
                raise level.error(("each",), "this needs an `http` input that uses `parent`.")
        self.leaf = self.levels[-1]
        self.cursor = self.leaf.cursor()


def plan_streams(source: spec.Input, document: Document, make: MakeCompiler, secrets: Secrets) -> list[StreamPlan]:
    if source.streams is None:
        return [StreamPlan(DEFAULT_STREAM, source, ("input",), make, secrets)]
    if given := source.given("each", "incremental"):
        raise document.error(("input", given[0]), "this belongs inside each of the streams.")
    if not source.streams:
        raise document.error(("input", "streams"), "name at least one stream.")
    plans = []
    for name, stream in source.streams.items():
        place = ("input", "streams", name)
        if not stream.given(*spec.SOURCES):
            raise document.error(place, "give one of: file, http, database.")
        if not name.replace("-", "_").replace(".", "_").isidentifier():
            raise document.error(
                place, "a stream's name is made of letters, digits, _, - and dots, with a letter first."
            )
        shared = {key: getattr(source, key) for key in _SHARED_BY_STREAMS if not stream.given(key)}
        plans.append(StreamPlan(name, replace(stream, **shared), place, make, secrets))
    return plans
