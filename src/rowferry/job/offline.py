"""Builds a row's requests with no network, as far as they can be known before any reply."""

from collections.abc import Callable
from typing import Any

from rowferry.core.errors import RowError
from rowferry.core.reading import Page
from rowferry.core.secrets import names_credential
from rowferry.core.values import Missing, to_json
from rowferry.job.fingerprint import what_is_sent
from rowferry.job.job import Job, fields_of
from rowferry.job.request import REPLY_NAMES, RequestPlan
from rowferry.template.expression import Expression, Names


class Rehearsal:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.later = {*REPLY_NAMES, *job.step_names, "token"}
        """The names that have no value until a server has answered."""
        senders = [job.item_compiler] if job.item else [step.compiler for step in job.steps]
        fields = fields_of("row", senders)
        self.columns = None if None in fields or not fields else [name for name in fields if name]
        """The columns that are sent. None for the whole row."""
        self._needed = {name for name in fields if name}
        if job.item:
            self._only_copies = all(leaf.plain or not leaf.names for leaf in job.item_compiler.leaves)
            self._builders = [self._item_builder(job.item)]
        else:
            self._only_copies = all(step.only_copies and not step.when for step in job.steps)
            self._builders = [self._step_builder(step) for step in job.steps]

    def cannot_fail(self, page: Page) -> bool:
        if not self._only_copies:
            return False
        if page.columns is not None:
            return self._needed.issubset(page.columns)
        return all(row.keys() >= self._needed for row in page.rows)

    def check(self, names: Names) -> None:
        """Raises RowError for a row that cannot be sent."""
        for build in self._builders:
            build(names, False)

    def describe(self, names: Names) -> bytes:
        """Like `check`, and gives what would be sent, credentials aside."""
        return b"\0".join([build(names, True) for build in self._builders])

    def _item_builder(self, item: Callable[[Names], Any]) -> Callable[[Names, bool], bytes]:
        fixed = self._without_secrets(to_json([what_is_sent(step.spec) for step in self._job.steps]))
        hide = self._hider(self._job.spec.batch)

        def build(names: Names, describe: bool) -> bytes:
            value = item(names)
            try:
                return hide(to_json(value)) + fixed
            except TypeError as error:
                raise RowError(f"batch.item: {error}.") from None

        return build

    def _step_builder(self, step: RequestPlan) -> Callable[[Names, bool], bytes]:
        when = step.when if not step.when_uses & self.later else None
        if step.uses & self.later or not step.url.prefix:
            return self._outline_builder(step, when)
        headers = [name.lower() for name in step.spec.headers if not names_credential(name)]
        hide = self._hider(
            [step.spec.url, step.spec.query, step.spec.json, step.spec.form, step.spec.ndjson, step.spec.body]
        )
        hide_headers = self._hider(
            {name: step.spec.headers[name] for name in step.spec.headers if name.lower() in headers}
        )

        def build(names: Names, describe: bool) -> bytes:
            if when and not when(names):
                return b""
            request = step.build(names)
            if not describe:
                return b""
            described = hide(f"{request.method} {request.url}\n".encode() + (request.body or b""))
            if headers:
                described += hide_headers(to_json([request.headers.get(name) for name in headers]))
            return described

        return build

    def _outline_builder(
        self, step: RequestPlan, when: Callable[[Names], Any] | None
    ) -> Callable[[Names, bool], bytes]:
        """For a request that needs a reply: every value in it that does not, and the columns that the others read."""
        fixed = self._without_secrets(to_json(what_is_sent(step.spec)))
        leaves = [leaf for leaf in step.compiler.leaves if leaf.names]

        def known(leaf: Expression, names: Names) -> Any:
            if leaf.names & self.later:
                return [
                    names["row"].get(field) if field else names["row"] for name, field in leaf.fields if name == "row"
                ]
            value = leaf.evaluate(names)
            return None if isinstance(value, Missing) else value

        def build(names: Names, describe: bool) -> bytes:
            if when and not when(names):
                return b""
            values = [known(leaf, names) for leaf in leaves]
            return fixed + self._without_secrets(to_json(values)) if describe else b""

        return build

    def _without_secrets(self, content: bytes) -> bytes:
        return self._job.secrets.mask_for_digest(content.decode()).encode() if self._job.secrets else content

    def _hider(self, source: Any) -> Callable[[bytes], bytes]:
        """Masking every row is slow, so it is done only where the job puts a credential."""
        text = repr(source)
        if "env" in text or self._job.secrets.mask_for_digest(text) != text:
            return self._without_secrets
        return lambda content: content
