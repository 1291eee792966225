"""Builds a row's requests with no network: to find its faults, and to tell whether it has changed."""

from collections.abc import Callable
from itertools import repeat
from operator import itemgetter
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from rowferry.core.credentials import names_credential
from rowferry.core.errors import RowError
from rowferry.core.reading import Page
from rowferry.core.values import Missing, Record, to_json, to_json_lines
from rowferry.job.job import Job, fields_of
from rowferry.job.outline import Outline
from rowferry.job.request import REPLY_NAMES, RequestPlan
from rowferry.template.expression import Expression, Names

Describe = Callable[[Names], bytes]
"""Gives what would be sent for a row, credentials aside. Raises RowError for a row that cannot be sent."""

SOME_TIME = 1_700_000_000
"""`now` while a request is rehearsed: a row has not changed because the time has."""


class Rehearsal:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.later = {*REPLY_NAMES, *job.step_names, "token"}
        """The names that have no value until a server has answered."""
        senders = [job.item_compiler] if job.item else [step.compiler for step in job.steps]
        fields = fields_of("row", senders)
        self._needed = {name for name in fields if name}
        self.columns = _named(fields)
        """The columns that are sent. None for the whole row."""
        self._read = _named(fields_of("row", job.request_compilers))
        outlines = [*job.identity.steps, job.identity.item]
        self._shape = "".join(outline.digest for outline in outlines).encode()
        self.follows_from_columns = not any("row_number" in hole.names for each in outlines for hole in each.holes)
        """Whether a row whose key and columns are the same has the same request."""
        if job.item:
            self._only_copies = all(leaf.plain or not leaf.names for leaf in job.item_compiler.leaves)
            self._parts = [self._describe_item(job.item)]
        else:
            self._only_copies = all(step.only_copies and not step.when for step in job.steps)
            self._parts = list(map(self._describe_step, job.steps, job.identity.steps))

    def only_copies(self, page: Page) -> bool:
        """Whether the requests hold these rows' columns as they stand, so that none of them can fail."""
        if not self._only_copies:
            return False
        if page.columns is not None:
            return self._needed.issubset(page.columns)
        return all(row.keys() >= self._needed for row in page.rows)

    def request_digest(self, names: Names) -> bytes:
        """Raises RowError for a row that cannot be sent."""
        if len(self._parts) == 1:
            return xxh3_128_digest(self._parts[0](names))
        return xxh3_128_digest(b"\0".join([describe(names) for describe in self._parts]))

    def ingredient_digests(self, rows: list[Record]) -> list[bytes]:
        """Over the job and the columns that it reads. That is far quicker than building each request."""
        picked: list[Any] = rows
        if self._read:
            try:
                picked = list(map(itemgetter(*self._read), rows))
            except KeyError:
                picked = [{name: row[name] for name in self._read if name in row} for row in rows]
        lines = to_json_lines(picked).split(b"\n")[:-1]
        return list(map(xxh3_128_digest, lines, repeat(xxh3_64_intdigest(self._shape))))

    def _describe_item(self, item: Callable[[Names], Any]) -> Describe:
        identity = self._job.identity
        requests = "".join(outline.digest for outline in identity.steps).encode()
        by_outline = self._describe_outline(identity.item) if identity.item.hides else None

        def describe(names: Names) -> bytes:
            try:
                built = to_json(item(names))
            except TypeError as error:
                raise RowError(f"batch.item: {error}.") from None
            return requests + (by_outline(names) if by_outline else built)

        return describe

    def _describe_step(self, step: RequestPlan, outline: Outline) -> Describe:
        when = None if step.when_uses & self.later else step.when
        can_be_built = bool(step.url.prefix) and not step.uses & self.later
        by_outline = self._describe_outline(outline)
        # A credential that comes from the row is the row's data.
        fixed_credentials = set(filter(names_credential, step.fixed_headers))
        headers = sorted({*map(str.lower, step.spec.headers), *step.row_header_names} - fixed_credentials)

        def describe(names: Names) -> bytes:
            if when and not when(names):
                return b""
            if not can_be_built:
                self._check_leaves(step, names)
                return by_outline(names)
            request = step.build(names)
            if outline.hides:
                return by_outline(names)
            described = f"{request.method} {request.url}\n".encode() + (request.body or b"")
            if headers:
                described += to_json([(name, request.headers.get(name)) for name in headers])
            return described

        return describe

    def _check_leaves(self, step: RequestPlan, names: Names) -> None:
        for leaf in step.compiler.leaves:
            if not leaf.names & self.later:
                leaf.evaluate(names)

    def _describe_outline(self, outline: Outline) -> Describe:
        """For a request that needs a reply or holds a credential: its outline, and what fills the holes in it."""
        shape = outline.digest.encode()
        fillers = [
            _columns_read_by(hole) if hole.names & self.later or outline.leaves_out(hole) else hole.evaluate
            for hole in outline.holes
            if "items" not in hole.names
        ]

        def describe(names: Names) -> bytes:
            values = [fill(names) for fill in fillers]
            return shape + to_json([[] if isinstance(value, Missing) else [value] for value in values])

        return describe


def _named(fields: dict[str | None, bool]) -> list[str] | None:
    if not fields or None in fields:
        return None
    return [name for name in fields if name]


def _columns_read_by(expression: Expression) -> Callable[[Names], Any]:
    columns = [field for name, field in expression.fields if name == "row"]
    return lambda names: [names["row"].get(column) if column else names["row"] for column in columns]
