"""The keys by which a job has known its rows, and what becomes of them when the key or a stream's name changes."""

from collections.abc import Iterator

from rowferry.core.errors import Question, asking
from rowferry.job.job import Job
from rowferry.state.database import Statement
from rowferry.state.facets import Keying
from rowferry.state.rows import Rows, retiring
from rowferry.state.store import Store, setting


class Keys:
    def __init__(self, job: Job, store: Store) -> None:
        self._job, self._rows = job, Rows(store.db)
        self._all = store.facet("keys", list[Keying]) or []
        self.prefixes: dict[str, str] = {}
        """For each of the job's keyed streams, how its rows' identities begin."""
        for plan in job.streams if job.steps else ():
            if key := plan.leaf.key_expression:
                self.prefixes[plan.name] = self._prefix_for(Keying(plan.name, key.text, str(plan.leaf.spec.key)))

    def by_prefix(self) -> dict[str, Keying]:
        return {f"{number}:": keying for number, keying in enumerate(self._all, 1)}

    def has_applied(self, stream: str) -> bool:
        return any(
            self._rows.has_applied(prefix) for prefix, keying in self.by_prefix().items() if keying.stream == stream
        )

    def question(self, command: str) -> Question | None:
        """Rows that were applied under another key could not be recognised."""
        if self._job.idempotent:
            return None
        applied = [keying for prefix, keying in self._former().items() if self._rows.has_applied(prefix)]
        if not applied:
            return None
        shown = applied[0].shown
        way_back = {f"key: {shown}": "put that key back"}
        if len({each.key for each in applied}) > 1 or self._has_applied_under_own(applied[0].stream):
            way_back = {"method: PUT": "rows were created under two keys, so keep the request idempotent"}
        seen = f"Earlier runs remembered their rows by input.key `{shown}`, so they would all be sent again."
        return asking(seen, way_back | {f"{command} --again": "send them all once more"})

    def _has_applied_under_own(self, stream: str) -> bool:
        return stream in self.prefixes and self._rows.has_applied(self.prefixes[stream])

    def accepting(self, again: bool, rereads: bool) -> Iterator[Statement]:
        yield setting("keys", self._all)
        for prefix in self._former():
            if self._rows.has_any(prefix):
                yield from retiring(prefix, applied_too=again, with_results=rereads)

    def _former(self) -> dict[str, Keying]:
        """The other keys that the job's streams have had."""
        streams = {plan.name for plan in self._job.streams if self._job.steps}
        return {
            prefix: keying
            for prefix, keying in self.by_prefix().items()
            if keying.stream in streams and prefix not in self.prefixes.values()
        }

    def _prefix_for(self, wanted: Keying) -> str:
        for prefix, keying in self.by_prefix().items():
            if (keying.stream, keying.key) == (wanted.stream, wanted.key):
                return prefix
        self._all.append(wanted)
        return f"{len(self._all)}:"
