"""Whether the job's output is as the job left it, and what this run may do to it."""

import sys
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path

from rowferry.core.errors import InputError, asking
from rowferry.job.inputs import StreamPlan
from rowferry.run import targets
from rowferry.run.inputs import Inputs
from rowferry.run.primary_key import primary_key_of
from rowferry.state.database import Statement
from rowferry.state.disk import tail_of
from rowferry.state.facets import Restart, Written
from rowferry.state.loaded import Loaded, forgetting_loaded
from rowferry.state.reading import has_positions
from rowferry.state.runs import Answers, Run
from rowferry.state.store import Store, setting


def is_intact(file: Path, written: Written) -> bool:
    return file.is_file() and tail_of(file, written.size) == written.tail


class OutputState:
    def __init__(self, inputs: Inputs, store: Store, answers: Answers, command: str = "") -> None:
        self._inputs, self._job, self._store, self._answers = inputs, inputs.job, store, answers
        self._command = command
        self._is_loaded = not self._job.steps and targets.is_stored(self._job)

    def written(self, stream: str) -> Written | None:
        return self._store.facet(f"file {self._job.target_of(stream)}", Written)

    def would_double(self, stream: str) -> bool:
        """Whether the stream's file has rows that the stream is now reading again."""
        written = self.written(stream)
        restart = self._store.facet(f"restart {self._job.plan_of(stream).name}", Restart)
        if written is None or restart is None or restart.keeps_file or targets.mode_of(self._job) == "append":
            return False
        return written.run < restart.since_run and stream in written.streams

    def loss(self, plan: StreamPlan) -> str | None:
        """What has become of the rows that the stream has delivered, unless they are still there."""
        return next((loss for loss in map(self._loss, self.streams_of(plan)) if loss), None)

    def accepting_loss(self, plan: StreamPlan) -> Iterator[Statement]:
        """The user knows, so it is not asked about again."""
        for stream in self.streams_of(plan):
            if not self._loss(stream):
                continue
            target, written = self._job.target_of(stream), self.written(stream)
            yield setting(f"filled {target}", None)
            if written:
                written.size, written.tail = 0, ""
                yield setting(f"file {target}", written)

    def is_emptied(self, stream: str) -> bool:
        """Whether a table that the job has loaded now has no rows, or is a copy from before the last load."""
        if not (self._is_loaded and self._job.output_database):
            return False
        last_load = self._store.facet(f"filled {self._job.target_of(stream)}", str)
        if last_load is None:
            return False
        with closing(targets.open_table(self._job, stream)) as table:
            return not (table.has_rows() and table.has_had(f"{last_load}/"))

    def has_lost_rows_of(self, run: Run, stream: str) -> bool:
        """Whether rows that the run has written, or has skipped as being there, may be gone."""
        if self._job.output_database:
            return self.is_emptied(stream)
        written = self.written(stream)
        return written is not None and written.run == run.number and self._loss(stream) is not None

    def has_plain_rows(self, plan: StreamPlan) -> bool:
        if not self._is_loaded or self._job.output_database or targets.mode_of(self._job) == "append":
            return False
        written = self.written(plan.name)
        if written is None or written.was_added_to or has_positions(self._store.db, plan.name):
            return False
        return plan.name in written.streams and targets.has_rows(self._job, plan.name)

    def would_add_to(self, stream: str, former: str) -> bool:
        """Whether the stream's rows would join those of a former one, with nothing to replace them."""
        job = self._job
        if not self._is_loaded or job.target_of(stream) != job.target_of(former):
            return False
        return stream in self._inputs.positioned and not self._has_key(stream)

    def sharing_a_file(self, streams: Collection[str]) -> list[str]:
        """A file that is moved aside takes all its streams' rows with it."""
        if not self._is_loaded or self._job.output_database:
            return []
        files = {self._job.target_of(stream) for stream in streams}
        return [name for name in self._inputs.positioned if self._job.target_of(name) in files]

    def streams_of(self, plan: StreamPlan) -> list[str]:
        """A connector's are those that were incremental when it was last asked."""
        if not self._is_loaded:
            return []
        if plan.leaf.connector:
            return [name for name, is_incremental in self._store.facets("connector ", bool).items() if is_incremental]
        return [plan.name]

    # A target with no key

    def is_keyless_table(self, stream: str) -> bool:
        return self._is_table_with_no_mode() and not self._has_key(stream)

    def _is_table_with_no_mode(self) -> bool:
        return self._is_loaded and bool(self._job.output_database) and targets.mode_of(self._job) is None

    def _has_key(self, stream: str) -> bool:
        job = self._job
        return bool(job.key_column(job.plan_of(stream)) or primary_key_of(job, self._store, stream))

    def earlier_loads(self, stream: str) -> Loaded | None:
        """What the stream's target holds from earlier runs, if it would take the same rows again."""
        loaded = Loaded(self._store.db, self._job.target_of(stream))
        if self._answers.again or not loaded.has_any(before_run=sys.maxsize) or not targets.has_rows(self._job, stream):
            return None
        return loaded

    def check_first_load(self, stream: str) -> None:
        """For a stream that is read from its start into a table that has rows which this memory knows nothing of."""
        if not self.is_keyless_table(stream) or self._answers.again or self.earlier_loads(stream):
            return
        with closing(targets.open_table(self._job, stream)) as table:
            is_doubling = table.has_rows() and (self._answers.reread or table.has_had(""))
        if is_doubling:
            raise second_load(f"These rows may be in {self._job.target_of(stream)} already", self._command, False)

    def check_second_load(self, stream: str, is_incremental: bool, run: int, is_same_file: bool = False) -> None:
        """Rows from a server may differ in some field each time that they are read, so digests cannot be relied on."""
        loaded = self.earlier_loads(stream) if self.is_keyless_table(stream) else None
        if loaded is None or not loaded.has_any(before_run=run):
            return
        can_skip = loaded.is_complete()
        if is_incremental:
            is_doubling = self._answers.reread and not can_skip
        elif self._inputs.whole:
            is_doubling = is_same_file and not can_skip
        else:
            is_doubling = not self._inputs.replaced and not (self._answers.skip_sent and can_skip)
        if is_doubling:
            seen = f"An earlier run has loaded these rows into {self._job.target_of(stream)}"
            raise second_load(seen, self._command, False)

    def forgetting_loads(self, stream: str, run: int) -> list[Statement]:
        """With a key too: should the key be removed again, stale digests would pass for all that the table holds."""
        if self._is_table_with_no_mode() and self.earlier_loads(stream) is None and not self._inputs.replaced:
            return [forgetting_loaded(self._job.target_of(stream), run)]
        return []

    def _loss(self, stream: str) -> str | None:
        target = self._job.target_of(stream)
        if self._job.output_database:
            loss = f"{target}, which had its earlier rows, is gone, empty or an older copy"
            return loss if self.is_emptied(stream) else None
        written, file = self.written(stream), targets.file_of(self._job, stream)
        if written is None or not written.size or stream not in written.streams:
            return None
        if is_intact(file, written) or self.would_double(stream):
            return None
        return f"{target}, which had its earlier rows, is {'not as it was left' if file.exists() else 'gone'}"


def second_load(seen: str, command: str, can_skip: bool, is_table: bool = True) -> InputError:
    answers = {f"{command} --skip-sent": "add only the other rows"} if can_skip else {}
    if is_table:
        answers["input.key"] = "in the job, so that a row replaces the one with its key"
        answers["output.mode: replace"] = "in the job, to leave the table with just this run's rows"
    answers["output.mode: append"] = "in the job, to add every run's rows"
    answers[f"{command} --again"] = "add them once more"
    return InputError(str(asking(f"{seen}, and this run would add them again.", answers)))
