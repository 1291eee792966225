"""What a run's screens can ask of the job's store, and what they have found that may call for a question."""

from collections.abc import Callable

from msgspec import Struct

from rowferry.core.decide import Terms
from rowferry.core.known import KEYLESS, Known
from rowferry.core.rows import Columns
from rowferry.run.corrections import Corrections
from rowferry.run.inputs import Inputs
from rowferry.run.proof import Proof
from rowferry.run.screen import Candidates
from rowferry.run.twins import Twins
from rowferry.state.aside import Aside
from rowferry.state.database import Statement
from rowferry.state.facets import Restart
from rowferry.state.rows import Rows
from rowferry.state.runs import Run
from rowferry.state.store import Store, setting


class Repeats(Struct):
    """The rows of a run that are skipped because an earlier run delivered them."""

    keyless: int = 0
    """Those for which only their content says so. The user must agree to that."""
    first_place: str = ""
    applied_in: int | None = None
    """Of the rows that are skipped only because a request must not go twice, the earliest run that sent one."""

    def note_applied(self, run: int) -> None:
        self.applied_in = run if self.applied_in is None else min(run, self.applied_in)

    def count_keyless(self, place: str) -> None:
        self.keyless += 1
        self.first_place = self.first_place or place

    def add(self, other: "Repeats") -> None:
        self.keyless += other.keyless
        self.first_place = self.first_place or other.first_place
        if other.applied_in is not None:
            self.note_applied(other.applied_in)

    def in_words(self) -> str:
        return (
            f"{self.keyless:,} of these rows were sent by an earlier run, or may have been "
            f"(the first: {self.first_place}), and the request is not idempotent."
        )


def repeats_so_far(store: Store, run: Run) -> Repeats:
    return (store.facet("repeats", dict[str, Repeats]) or {}).get(run.id) or Repeats()


class Recall:
    def __init__(
        self,
        inputs: Inputs,
        store: Store,
        run: Run,
        retries_unknown: bool,
        repeats: Repeats,
        write: Callable[[Statement], None],
    ) -> None:
        self._inputs, self.store, self.run, self._write = inputs, store, run, write
        self.terms = Terms(inputs.job.risks, inputs.whole, retries_unknown)
        self.rows = Rows(store.db)
        self.repeats = repeats
        self.has_rows = not self.rows.is_empty()
        self.has_keyless = self.rows.has_any(KEYLESS)
        self.has_aside = not Aside(store.db).is_empty()
        self.column_sets = store.facet("columns", list[Columns]) or []
        self.proof = Proof(inputs.job, store, write)
        self.twins = Twins(self.rows)
        self.corrections = Corrections(inputs.job, Aside(store.db))
        self._restarts = store.facets("restart ", Restart)

    def close(self) -> None:
        self.twins.close()
        self.corrections.close()

    def note_columns(self, columns: Columns) -> None:
        """A later job must know what these rows' digests were taken over."""
        if columns not in self.column_sets:
            self.column_sets = [*(self.store.facet("columns", list[Columns]) or []), columns]
            self._write(setting("columns", self.column_sets))

    def noting_repeats(self) -> list[Statement]:
        """A run that is killed while it reads must still ask when it has gone on to the end."""
        if self.run.cleared or self.repeats == Repeats():
            return []
        return [setting("repeats", {self.run.id: self.repeats})]

    def note_repeats(self) -> None:
        for statement in self.noting_repeats():
            self._write(statement)

    def guarded_before(self, rows: Candidates) -> int | None:
        """These rows may be those of runs before this one. None for rows past a position, which are new."""
        if rows.stream not in self._inputs.incremental_streams:
            return self.run.number
        restart = self.restart_of(rows.stream)
        return restart.since_run if restart and rows.from_start else None

    def restart_of(self, stream: str) -> Restart | None:
        return self._restarts.get(self._inputs.job.plan_of(stream).name)

    def skips_unasked(self, stream: str) -> bool:
        restart = self.restart_of(stream) if stream in self._inputs.incremental_streams else None
        return self.run.answers.skip_sent or bool(restart and restart.skips_sent)

    def may_find_repeats(self) -> bool:
        """Whether keyless rows that were sent before could turn up, and call for a question."""
        inputs = self._inputs
        if inputs.job.idempotent or inputs.job.keyed or self.run.answers.skip_sent or self.run.again_since:
            return False
        plans = inputs.job.streams
        is_guarded = any(plan.name not in inputs.incremental_streams or plan.name in self._restarts for plan in plans)
        return is_guarded and self.rows.has_applied(KEYLESS)

    def counting(self, known: Known | None) -> Known | None:
        """None for a row that was last sent before the user said `--again`."""
        return known if known and known.run >= self.run.again_since else None
