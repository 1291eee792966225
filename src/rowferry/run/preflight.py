"""Chooses each stream's screen, and holds the guards against repeats that they share."""

from collections.abc import Callable

from msgspec import Struct

from rowferry.job.inputs import StreamPlan
from rowferry.run.corrections import Corrections
from rowferry.run.inputs import Inputs
from rowferry.run.repeats import DigestGuard, KeyGuard
from rowferry.run.screen import KeyedScreen, KeylessScreen, LoadScreen, Screen
from rowferry.state.sent import Columns, DigestMemory, KeyMemory


class Known(Struct):
    """What a run can know of the job's other runs."""

    salt: str = ""
    run_id: str = ""
    keys: KeyMemory | None = None
    sent: DigestMemory | None = None
    corrections: Corrections | None = None


class Screens:
    def __init__(
        self,
        inputs: Inputs,
        known: Known,
        *,
        strict: bool,
        on_columns: Callable[[Columns], None] = lambda _: None,
        on_export: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_columns` hears what digests are taken over, and `on_export` that rows for an output were exported."""
        self._job = job = inputs.job
        self._settings = {"strict": strict, "numbered": len(job.streams) == 1 and inputs.whole}
        self._on_columns, self._on_export = on_columns, on_export if inputs.given.file else lambda: None
        self._past_of = known.corrections.past_of if known.corrections and len(job.steps) > 1 else None
        self._salt = known.salt
        exempt = () if job.keyed else inputs.incremental_streams
        is_guarded = not job.idempotent and len(exempt) < len(job.streams)
        self.sent = DigestGuard(known.sent if is_guarded else None, known.run_id, exempt)
        self.keys = KeyGuard(job, known.keys, inputs.whole) if job.steps and job.keyed else None
        self.may_refuse = self.sent.has_history and not self.keys
        """Whether rows that were sent before could refuse the whole input."""

    def make(self, plan: StreamPlan) -> Screen:
        if not self._job.steps:
            return LoadScreen(self._job, plan, self._on_export, **self._settings)
        if self.keys:
            return KeyedScreen(self._job, plan, self.sent, self.keys, self._salt, **self._settings)
        return KeylessScreen(self._job, plan, self.sent, self._on_columns, self._past_of, **self._settings)

    def close(self) -> None:
        if self.keys:
            self.keys.close()
