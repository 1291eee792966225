"""The preflight: every row is checked, and what was checked is packed for the spool."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.core.errors import InputError, RowError
from rowferry.core.reading import PAGE_ROWS, Page, Partition, names_for
from rowferry.core.rows import FAILED, NO_PAST, SKIPPED, Block, Key, Past, Row, Verdict, block_of
from rowferry.core.values import OMIT, Record, to_json_lines
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.job.offline import Rehearsal
from rowferry.run.repeats import Candidates, DigestGuard, KeyGuard, digests_of, key_of
from rowferry.state.sent import Columns
from rowferry.template.expression import Names

LISTED_FAULTS = 20
FILTERED = Past(Verdict(SKIPPED, "filtered", "input.where is false for this row."))
SOME_TIME = 1_700_000_000
"""`now` while a request is rehearsed: a row has not changed because the time has."""


class Screen:
    """Works out each row's key, and whether it is wanted and valid. Subclasses say what becomes of it."""

    def __init__(self, job: Job, stream: StreamPlan, *, strict: bool, numbered: bool) -> None:
        """If `strict`, an invalid row refuses the input; else it fails. If `numbered`, the source's numbers count."""
        self._job, self._leaf, self._numbered = job, stream.leaf, numbered
        self._strict = strict
        self.packs = True
        """Validation turns this off, and gets blocks that only count their rows."""
        self._faults: list[str] = []
        self._fault_count = self._row_count = 0
        self._key = stream.leaf.key

    def admit(self, page: Page, partition: Partition, lines: bytes | None) -> list[Block]:
        size, first = len(page.rows), self._row_count + 1
        self._row_count += size
        numbers = list(page.numbers) if page.numbers and self._numbered else None

        def locate(index: int) -> str:
            return f"{page.origin}, {page.unit} {page.lines[index]}" if page.lines else f"row {first + index}"

        stream = page.stream or partition.stream
        rows = Candidates(stream, page.rows, numbers, [None] * size, [], {}, locate)
        invalid: dict[int, str] = dict(page.faults)
        names = names_for(partition) | {"stream": stream, "now": SOME_TIME, "key": None}
        self._examine(rows, page, names, numbers or range(first, first + size), invalid)
        for index, why in sorted(invalid.items()):
            # A row that the store will number has no place yet but that number.
            error = self._job.secrets.mask(f"{locate(index)}: {why}" if page.lines or numbers else why)[:1000]
            rows.pasts[index] = Past(Verdict(FAILED, "invalid_row", error))
            if self._strict:
                self._fault_count += 1
                if len(self._faults) < LISTED_FAULTS:
                    self._faults.append(error)
        if not self.packs:
            filtered = sum(past is FILTERED for past in rows.pasts.values())
            return [Block(stream=stream, size=size - filtered, lines=b"", left_out=filtered)]
        return [] if self._faults or not size else self._pack(rows, page, lines)

    def finish(self) -> list[Block]:
        if self._faults:
            more = self._fault_count - len(self._faults)
            count = "1 row is" if self._fault_count == 1 else f"{self._fault_count:,} rows are"
            listed = "\n  ".join(self._faults) + (f"\n  and {more:,} more" if more else "")
            advice = "Correct the input, or use `run --skip-invalid` to fail these rows and go on with the rest."
            raise InputError(f"{count} invalid, so nothing was sent.\n  {listed}\n{advice}")
        return []

    def _each_row(
        self, rows: Candidates, names: Names, numbers: Any, invalid: dict[int, str], then: Callable[[Names], Any] | None
    ) -> list[Any]:
        """What `then` gives for each wanted and valid row, and None for the others."""
        where, key, keys = self._leaf.where, self._key, rows.keys
        values: list[Any] = [None] * len(keys)
        for index, row in enumerate(rows.rows if where or key or then else ()):
            if index in invalid:
                continue
            names["row"], names["row_number"] = row, numbers[index]
            try:
                if where and not where(names):
                    rows.pasts[index] = FILTERED
                    continue
                if key:
                    names["key"] = keys[index] = key_of(key(names))
                    if keys[index] is None:
                        raise RowError(f"its key, {self._leaf.spec.key}, is empty. Every row needs one.")
                if then:
                    values[index] = then(names)
            except RowError as error:
                invalid[index] = str(error)
        return values

    def _examine(self, rows: Candidates, page: Page, names: Names, numbers: Any, invalid: dict[int, str]) -> None:
        raise NotImplementedError

    def _pack(self, rows: Candidates, page: Page, lines: bytes | None) -> list[Block]:
        raise NotImplementedError


class SendScreen(Screen):
    """For a job that sends. Blocks hold the rows as they were read, each with its digest and what is known of it."""

    def __init__(self, job: Job, stream: StreamPlan, sent: DigestGuard, *, strict: bool, numbered: bool) -> None:
        super().__init__(job, stream, strict=strict, numbered=numbered)
        self._sent, self._rehearsal = sent, Rehearsal(job)

    def _columns(self, page: Page) -> Columns:
        return self._rehearsal.columns or (page.columns and sorted(page.columns))

    def _pack(self, rows: Candidates, page: Page, lines: bytes | None) -> list[Block]:
        for index, number in enumerate(page.exported_numbers or ()):
            rows.pasts[index] = replace(rows.pasts.get(index, NO_PAST), exported_number=number)
        block = Block(
            stream=rows.stream,
            size=len(rows.rows),
            lines=lines or to_json_lines(rows.rows),
            numbers=rows.numbers,
            keys=rows.keys if self._key else None,
            digests=rows.digests or None,
            pasts=rows.pasts,
        )
        if rows.withheld:
            return blocks_of([row for at, row in enumerate(block.rows()) if at not in rows.withheld])
        return [block]


class KeylessScreen(SendScreen):
    def __init__(
        self,
        job: Job,
        stream: StreamPlan,
        sent: DigestGuard,
        note_columns: Callable[[Columns], None],
        past_of: Callable[[int, Record], Past] | None,
        *,
        strict: bool,
        numbered: bool,
    ) -> None:
        """`past_of` says what is known of an exported row, given its number."""
        super().__init__(job, stream, sent, strict=strict, numbered=numbered)
        self._note_columns, self._past_of = note_columns, past_of

    def _examine(self, rows: Candidates, page: Page, names: Names, numbers: Any, invalid: dict[int, str]) -> None:
        rehearsal = self._rehearsal
        self._each_row(rows, names, numbers, invalid, None if rehearsal.cannot_fail(page) else rehearsal.check)
        if self.packs and (not self._job.idempotent or self._job.spec.output):
            self._note_columns(columns := self._columns(page))
            rows.digests = digests_of(rows.rows, columns)
            rows.pasts.update(dict.fromkeys(invalid, NO_PAST))
            self._sent.check(rows, columns)
        if self._past_of and page.exported_numbers:
            for index in rows.undecided():
                if number := page.exported_numbers[index]:
                    rows.pasts[index] = self._past_of(number, rows.rows[index])


class KeyedScreen(SendScreen):
    def __init__(
        self,
        job: Job,
        stream: StreamPlan,
        sent: DigestGuard,
        keys: KeyGuard,
        salt: str,
        *,
        strict: bool,
        numbered: bool,
    ) -> None:
        """`sent` knows the rows that went before the job had a key."""
        super().__init__(job, stream, sent, strict=strict, numbered=numbered)
        self._keys, self._salt = keys, salt.encode()

    def finish(self) -> list[Block]:
        super().finish()
        self._keys.finish()
        return blocks_of(self._keys.take_released())

    def _examine(self, rows: Candidates, page: Page, names: Names, numbers: Any, invalid: dict[int, str]) -> None:
        requests = self._each_row(rows, names, numbers, invalid, self._rehearsal.describe)
        rows.digests = [xxh3_128_digest((request or b"") + self._salt) for request in requests]
        rows.pasts.update(dict.fromkeys(invalid, NO_PAST))
        self._sent.check(rows, self._columns(page))
        self._keys.check(rows, invalid.__setitem__)

    def _pack(self, rows: Candidates, page: Page, lines: bytes | None) -> list[Block]:
        return super()._pack(rows, page, lines) + blocks_of(self._keys.take_released())


class LoadScreen(Screen):
    """For a job with no request. Blocks hold the rows as the output will, so loading only copies them."""

    def __init__(
        self, job: Job, stream: StreamPlan, on_export: Callable[[], None], *, strict: bool, numbered: bool
    ) -> None:
        super().__init__(job, stream, strict=strict, numbered=numbered)
        self._on_export = on_export
        self._adds_key = job.key_column(stream) == "_key"
        self._keeps_input = not job.columns or bool(job.spec.output and job.spec.output.keep_input)
        self._shaped: list[Record | None] | None = None

    def _examine(self, rows: Candidates, page: Page, names: Names, numbers: Any, invalid: dict[int, str]) -> None:
        if page.exported_numbers:
            self._on_export()
        names["now"] = self._job.started_at
        shapes = bool(self._job.columns or self._adds_key)
        values = self._each_row(rows, names, numbers, invalid, self._shape if shapes else None)
        self._shaped = values if shapes else None

    def _shape(self, names: Names) -> Record:
        record = dict(names["row"]) if self._keeps_input else {}
        for name, evaluate in self._job.columns.items():
            if (value := evaluate(names)) is not OMIT:
                record[name] = value
        if self._adds_key:
            record["_key"] = str(names["key"])
        return record

    def _pack(self, rows: Candidates, page: Page, lines: bytes | None) -> list[Block]:
        records: list[Any] = self._shaped or rows.rows
        if rows.pasts or self._shaped:
            records, lines = [record for at, record in enumerate(records) if at not in rows.pasts], None
        refused = [index for index, past in sorted(rows.pasts.items()) if past is not FILTERED]
        left_out = len(rows.pasts) - len(refused)
        blocks = [
            Block(stream=rows.stream, size=len(records), lines=lines or to_json_lines(records), left_out=left_out)
        ]
        if refused:
            keys: list[Key] = rows.keys
            block = block_of([Row(0, 0, rows.rows[at], keys[at], b"", rows.stream, rows.pasts[at]) for at in refused])
            blocks.append(replace(block, numbers=rows.numbers and [rows.numbers[at] for at in refused]))
        return blocks


def blocks_of(rows: list[Row]) -> list[Block]:
    runs = [list(same) for _, same in groupby(rows, lambda row: row.stream)]
    return [block_of(same[at : at + PAGE_ROWS]) for same in runs for at in range(0, len(same), PAGE_ROWS)]
