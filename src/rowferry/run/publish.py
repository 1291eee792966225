"""Writes the outputs that wait for a run's end: files, tables that are replaced, and what requests have given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from msgspec.structs import replace

from rowferry.api.columns import placeholder
from rowferry.core.errors import InputError
from rowferry.core.rows import NOT_SENT, SKIPPED, Entry, Result, Row, Verdict, result_of
from rowferry.core.values import Record, from_json, from_json_lines
from rowferry.engine.load import accounting
from rowferry.run import targets
from rowferry.run.claims import Claims
from rowferry.run.inputs import Inputs
from rowferry.run.output_state import OutputState, is_intact
from rowferry.run.primary_key import primary_key_of
from rowferry.run.publish_file import Publishing, acking_streams, acknowledge, blocks_of, publish_file
from rowferry.run.wording import short
from rowferry.run.workspace import Workspace
from rowferry.state.facets import Written
from rowferry.state.fold import Folder, folded
from rowferry.state.loaded import forgetting_loaded
from rowferry.state.outputs import OutputRow, Outputs
from rowferry.state.reading import Reading
from rowferry.state.runs import Run
from rowferry.state.store import setting

_NOT_YET_SENT = Verdict(SKIPPED, "unprocessed", "")


class Publisher:
    def __init__(self, inputs: Inputs, space: Workspace, run: Run, say: Callable[[str], None]) -> None:
        self._inputs, self._job, self._space, self._run, self._say = inputs, inputs.job, space, run, say
        self._store = space.store
        self._state = OutputState(inputs, space.store, run.answers)
        self._claims = Claims(self._job, space, run.answers)
        self._reading = Reading(space.store.db, run)
        self._mode = targets.mode_of(self._job)

    # A job with no request

    def publish_spool(self, now: float) -> None:
        """A target that is replaced waits until its streams are read. One that is added to takes what there is."""
        summaries = self._reading.streams()
        for streams in self._by_target(summaries):
            is_read = all(summaries[stream].status == "COMPLETE" for stream in streams)
            if is_read and self._is_given_no_rows(streams[0]):
                self._say(f"The input has no rows, so {self._job.target_of(streams[0])} stays as it is.")
                self._store.write(acking_streams(self._run, streams))
            elif self._appends(streams[0]):
                if is_read or self._reading.has_read_any():
                    self._add_spooled(streams, now)
            elif is_read and not set(streams).issubset(self._run.published):
                if self._job.output_database:
                    self._replace_table(streams[0], now)
                else:
                    self._write_spooled(streams, now, replaces=True, moves_aside=self._is_foreign(streams[0]))

    def is_published(self) -> bool:
        return set(self._reading.streams()).issubset(self._run.published)

    def _is_given_no_rows(self, stream: str) -> bool:
        """With no rows, --input cannot show that it is an export, which must not replace the file."""
        if not (self._inputs.stand_in.file and targets.is_file(self._job)):
            return False
        return not self._reading.totals().records and targets.has_rows(self._job, stream)

    def _appends(self, stream: str) -> bool:
        job, run = self._job, self._run
        if self._mode:
            return self._mode == "append"
        if run.partial:  # the file holds the rows that this run is not given
            return run.corrects or job.streams[0].leaf.spec.incremental is not None
        plan = job.plan_of(stream)
        return plan.cursor.incremental and stream in self._state.streams_of(plan)

    def _add_spooled(self, streams: list[str], now: float) -> None:
        starts_afresh = self._is_foreign(streams[0]) or any(map(self._state.would_double, streams))
        has_rows = not set(streams).isdisjoint(self._store.spooled_streams())
        if has_rows or starts_afresh or not targets.file_of(self._job, streams[0]).exists():
            self._write_spooled(streams, now, replaces=starts_afresh, moves_aside=starts_afresh)
        else:
            self._store.write(acking_streams(self._run, streams))

    def _write_spooled(self, streams: list[str], now: float, replaces: bool, moves_aside: bool) -> None:
        earlier = None if replaces else self._state.written(streams[0])
        with_rows = {*(earlier.streams if earlier else ()), *set(streams).intersection(self._store.spooled_streams())}
        written = Written(self._run.number, sorted(with_rows), was_added_to=self._appends(streams[0]))
        publishing = Publishing(self._job.target_of(streams[0]), written, streams, replaces)
        entry = Entry(now)
        self._put(streams[0], publishing, lambda: self._spooled_lines(streams, entry), moves_aside, entry)

    def _spooled_lines(self, streams: list[str], entry: Entry) -> Iterator[bytes]:
        """It fills in the entry on its way, anew each time, as some formats read their rows twice."""
        entry.loaded, entry.loads, entry.results, entry.receipts = 0, {}, [], []
        for block in blocks_of(self._store, streams):
            is_noted = block.receipt and (block.receipt.digests or block.receipt.mended)
            accounting([block if is_noted else replace(block, receipt=None)], entry)
            if not block.histories:
                yield block.lines

    def _replace_table(self, stream: str, now: float) -> None:
        job, entry = self._job, Entry(now)
        is_empty = all(block.histories for block in blocks_of(self._store, [stream]))
        if is_empty and not self._run.answers.allow_deletes and targets.has_rows(job, stream):
            raise InputError(
                f"There are no rows to load, so `output.mode: replace` would empty {job.target_of(stream)}. "
                f"If that is meant, use `{self._space.command} --allow-deletes`."
            )
        with closing(targets.open_table(job, stream, primary_key_of(job, self._store, stream))) as table:
            table.replace(map(from_json_lines, self._spooled_lines([stream], entry)), f"{self._run.id}/{stream}")
        target = job.target_of(stream)
        forgetting = [setting(f"filled {target}", None), forgetting_loaded(target, self._run.number + 1)]
        # After a crash before this commit, the table is replaced once more.
        self._store.lane.commit(entry, *forgetting, *acking_streams(self._run, [stream]))

    # A job that sends

    def note_unsent(self) -> None:
        """With `keep_input` the output holds every row, those that are still to be sent included."""
        folder = Folder(self._store, self._run)
        for lane, rows in self._store.pending(self._job.risks):
            folder.fold_outputs(lane, list(map(self._unsent, rows)))

    def publish_results(self, finished: bool) -> None:
        """From all that the job's runs have left in its store, so it needs no question if the output has gone."""
        job, outputs = self._job, Outputs(self._store.db)
        streams = list(dict.fromkeys([*(self._reading.streams() if finished else ()), *outputs.streams()]))
        if job.output_database:
            for stream in streams:
                self._load_results(stream, outputs)
        elif targets.is_file(job):
            for sharing in self._by_target(streams):
                self._write_results(sharing, outputs)
        else:
            from rowferry.files.write import write_stdout

            write_stdout(lambda: outputs.lines(streams))

    def _unsent(self, row: Row) -> Result:
        result = result_of(row, _NOT_YET_SENT, NOT_SENT, row.history)
        result.output = placeholder(row, self._job)
        return result

    def _write_results(self, streams: list[str], outputs: Outputs) -> None:
        earlier, file = self._state.written(streams[0]) or Written(), targets.file_of(self._job, streams[0])
        version, appends = folded(self._store).output_version, self._mode == "append"
        is_same = earlier.output_version == version and (appends or not self._reading.totals().records)
        if is_same and earlier.size and (file.exists() if appends else is_intact(file, earlier)):
            return

        def lines() -> Iterable[bytes]:
            if not appends:
                return outputs.lines(streams)
            changed = outputs.changed_since(earlier.output_version, streams)
            return (b"".join(row.line + b"\n" for row in rows if row.succeeded) for rows in changed)

        written = Written(self._run.number, output_version=version)
        publishing = Publishing(self._job.target_of(streams[0]), written, [], replaces=not appends)
        self._put(streams[0], publishing, lines, earlier.is_foreign, Entry(0))

    def _load_results(self, stream: str, outputs: Outputs) -> None:
        job, load_id = self._job, f"{self._store.id}/{stream}"
        key_column = job.key_column(job.plan_of(stream))

        def record(row: OutputRow) -> Record:
            values: Record = from_json(row.line)
            return values | ({"_key": row.key.decode()} if key_column == "_key" else {})

        with closing(targets.open_table(job, stream)) as table:
            if self._mode != "append" and table.position(load_id) and not table.has_rows():
                table.start_again(load_id)
            for rows in outputs.changed_since(table.position(load_id), [stream]):
                # With no key, a later success could not replace the row.
                fit = [row for row in rows if (row.key if key_column else row.succeeded)]
                table.load(list(map(record, fit)), load_id, rows[-1].version)

    # Both

    def _put(
        self, stream: str, publishing: Publishing, lines: Callable[[], Iterable[bytes]], moves_aside: bool, entry: Entry
    ) -> None:
        with self._claims.turn(stream):
            aside = publish_file(self._space, self._run, self._job, stream, publishing, lines, moves_aside)
        acknowledge(self._store, self._run, publishing, entry)
        if aside:
            self._say(f"The earlier {publishing.target} is now {short(aside)}.")

    def _is_foreign(self, stream: str) -> bool:
        written = self._state.written(stream)
        return written is not None and written.is_foreign

    def _by_target(self, streams: Iterable[str]) -> list[list[str]]:
        sharing: dict[str, list[str]] = {}
        for stream in streams:
            sharing.setdefault(targets.shared_target_of(self._job, stream), []).append(stream)
        return list(sharing.values())
