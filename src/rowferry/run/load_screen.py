"""The screen of a job with no request. Its blocks hold the rows as the output will, so loading only copies them."""

from collections.abc import Callable

from msgspec.structs import replace

from rowferry.core.digests import content_digests, line_digests
from rowferry.core.rows import Block, Columns, Receipt, Row, block_of
from rowferry.core.values import OMIT, Record, to_json_lines
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job, fields_of
from rowferry.run import targets
from rowferry.run.output_state import OutputState
from rowferry.run.recall import Recall
from rowferry.run.screen import IS_FILTERED, Candidates, Screen
from rowferry.state.bag import Bag
from rowferry.state.loaded import Loaded
from rowferry.template.expression import Names


class LoadScreen(Screen):
    def __init__(
        self,
        job: Job,
        plan: StreamPlan,
        recall: Recall,
        outputs: OutputState | None,
        on_export: Callable[[], None],
        *,
        strict: bool,
        numbered: bool,
    ) -> None:
        """With no `outputs`, the rows go to no file or table of the job's."""
        super().__init__(job, plan, recall.proof, strict=strict, numbered=numbered)
        self._recall, self._outputs, self._on_export = recall, outputs, on_export
        self._adds_key = job.key_column(plan) == "_key"
        self._keeps_input = not job.columns or bool(job.spec.output and job.spec.output.keep_input)
        self._shapes = bool(job.columns or self._adds_key)
        used = fields_of("row", job.output_compilers)
        self._columns = None if self._keeps_input or None in used else [name for name in used if name]
        self._earlier_loads: dict[str, list[tuple[Columns, Bag]]] = {}
        self._shaped: dict[int, Record] = {}

    def _examine(self, rows: Candidates) -> None:
        if rows.page.exported_numbers:
            self._on_export()
        rows.names["now"] = self._job.started_at
        self._shaped = rows.evaluate(rows.undecided(), self._shape) if self._shapes else {}

    def _shape(self, names: Names) -> Record:
        record = dict(names["row"]) if self._keeps_input else {}
        for name, evaluate in self._job.columns.items():
            if (value := evaluate(names)) is not OMIT:
                record[name] = value
        if self._adds_key:
            record["_key"] = str(names["key"])
        return record

    def _pack(self, rows: Candidates, whole: Block) -> list[Block]:
        valid = rows.undecided()
        is_guarded = self._could_double(rows.stream)
        loaded = self._loaded_before(rows, list(valid)) if is_guarded and not rows.was_compared else set()
        kept = [index for index in valid if index not in loaded] if loaded else valid
        is_whole = len(kept) == whole.size
        records = rows.rows if is_whole else [rows.rows[index] for index in kept]
        as_read = whole.lines if is_whole else b""
        block = Block(stream=rows.stream, size=len(kept), lines=b"", unchanged=len(loaded))
        block.replaced = len(set(kept).intersection(rows.page.replacing)) if rows.page.replacing else 0
        block.filtered = sum(history is IS_FILTERED for history in rows.histories.values())
        block.lines = (
            to_json_lines([self._shaped[index] for index in kept])
            if self._shapes
            else as_read or to_json_lines(records)
        )
        if self._plan.cursor.incremental:  # the position moves past them, so an edit must find them here
            block.as_read = (as_read or to_json_lines(records)) if self._shapes else b""
            block.context = whole.context
        if self._outputs and kept:
            block.receipt = Receipt(self._job.target_of(rows.stream), self._columns_of(rows), b"")
            if is_guarded:
                lines = as_read if self._shapes else block.lines
                block.receipt.digests = b"".join(_digests(records, block.receipt.columns, lines))
        blocks = [block, *self._refused(rows, whole)]
        if rows.page.exported_numbers and block.receipt:
            origins = self._recall.corrections.origins(rows, kept)
            block.receipt.mended = [origin.identity for origin in origins.values()]
        return blocks

    def _refused(self, rows: Candidates, whole: Block) -> list[Block]:
        """Invalid rows go in a block of their own, which is never written."""
        indexes = [index for index, history in sorted(rows.histories.items()) if history is not IS_FILTERED]
        if not indexes:
            return []
        origins = self._recall.corrections.origins(rows, indexes) if rows.page.exported_numbers else {}
        refused = []
        for index in indexes:
            number = rows.page.exported_numbers[index] if rows.page.exported_numbers else None
            history = replace(
                rows.histories[index],
                exported_number=number,
                corrects=origins[index].slot if index in origins else None,
            )
            refused.append(Row(0, 0, rows.rows[index], rows.keys[index], b"", b"", rows.stream, whole.context, history))
        numbers = whole.numbers and [whole.numbers[index] for index in indexes]
        return [replace(block_of(refused), numbers=numbers)]

    def _could_double(self, stream: str) -> bool:
        """Whether the stream's rows are added to a target that would take them a second time."""
        if self._outputs is None:
            return False
        run = self._recall.run
        adds_to_file = targets.is_file(self._job) and run.partial and (run.corrects or self._plan.cursor.incremental)
        return self._outputs.is_keyless_table(stream) or (adds_to_file and targets.mode_of(self._job) is None)

    def _columns_of(self, rows: Candidates) -> Columns:
        return self._columns or (rows.page.columns and sorted(rows.page.columns))

    def _loaded_before(self, rows: Candidates, indexes: list[int]) -> set[int]:
        assert self._outputs is not None
        recall = self._recall
        before_run = recall.run.number if rows.earlier else recall.guarded_before(rows)
        if before_run is None:
            return set()
        if rows.stream not in self._earlier_loads:
            # Taking over has forgotten the loads of a table that is empty now, so a worker need not look at it.
            is_checked = recall.run.accepted and not recall.run.partial
            earlier = (
                Loaded(recall.store.db, self._job.target_of(rows.stream))
                if is_checked
                else self._outputs.earlier_loads(rows.stream)
            )
            self._earlier_loads[rows.stream] = earlier.bags(before_run) if earlier else []
        loaded: set[int] = set()
        for columns, bag in self._earlier_loads[rows.stream]:
            left = [index for index in indexes if index not in loaded]
            loaded.update(left[at] for at in bag.take(_digests([rows.rows[index] for index in left], columns, b"")))
        # Rows that are read again on purpose, or corrected, can only be meant once. A file's may be meant twice.
        if recall.terms.from_file and not (recall.run.corrects or recall.skips_unasked(rows.stream)):
            for index in sorted(loaded):
                recall.repeats.count_keyless(rows.locate(index))
        return loaded


def _digests(records: list[Record], columns: Columns, lines: bytes) -> list[bytes]:
    return content_digests(records, columns) if columns else line_digests(records, None, lines or None)
