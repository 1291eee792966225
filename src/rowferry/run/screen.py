"""The preflight: every row is checked before it is packed for the spool. Subclasses say what becomes of it."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.decide import FILTERED
from rowferry.core.errors import InputError, RowError
from rowferry.core.reading import Page, Partition, names_for
from rowferry.core.rows import FAILED, NO_HISTORY, Block, History, Key, Row, Verdict
from rowferry.core.values import Missing, Record, from_json, to_json, to_text
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.job.rehearsal import SOME_TIME
from rowferry.run.proof import Proof
from rowferry.template.expression import Names

LISTED_FAULTS = 20
IS_FILTERED = History(FILTERED)


class Candidates(Struct):
    """A page's rows, with what the screen has worked out for each."""

    page: Page
    stream: str
    names: Names
    numbers: Sequence[int]
    """What templates see as `row_number`."""
    keys: list[Key]
    from_start: bool = True
    earlier: list[History] | None = None
    """For rows that come from the store, what was known of each."""
    was_compared: bool = False
    """Whether rows from the store have already been told apart from those that a keyless output holds."""
    histories: dict[int, History] = {}
    """A row that has one with a verdict is decided."""
    invalid: dict[int, str] = {}
    malformed: set[int] = set()
    """The invalid rows whose fault lies in the input, whatever the job."""

    @property
    def rows(self) -> list[Record]:
        return self.page.rows

    def undecided(self) -> Sequence[int]:
        if not self.histories and not self.invalid:
            return range(len(self.rows))
        return [index for index in range(len(self.rows)) if index not in self.histories and index not in self.invalid]

    def evaluate(self, indexes: Iterable[int], function: Callable[[Names], Any]) -> dict[int, Any]:
        """What it gives for each of those rows. One for which it fails becomes invalid."""
        names, rows, numbers, keys = self.names, self.rows, self.numbers, self.keys
        values = {}
        for index in indexes:
            names["row"], names["row_number"], names["key"] = rows[index], numbers[index], keys[index]
            try:
                values[index] = function(names)
            except RowError as error:
                self.invalid[index] = str(error)
        return values

    def locate(self, index: int) -> str:
        page = self.page
        return f"{page.origin}, {page.unit} {page.lines[index]}" if page.lines else f"row {self.numbers[index]}"


class Screen:
    def __init__(self, job: Job, plan: StreamPlan, proof: Proof, *, strict: bool, numbered: bool) -> None:
        """If `strict`, an invalid row refuses the input; else it fails. If `numbered`, the source's numbers count."""
        self._job, self._plan, self._proof = job, plan, proof
        self._strict, self._numbered = strict, numbered
        self.packs = True
        """Validation turns this off, and gets blocks that only count their rows."""
        self._faults: list[str] = []
        self._fault_count = self._row_count = 0
        self._context_names = sorted({path[0] for path in job.row_context(plan)})

    def admit(self, page: Page, partition: Partition, lines: bytes | None) -> list[Block]:
        size, first = len(page.rows), self._row_count + 1
        self._row_count += size
        numbers = list(page.numbers) if page.numbers and self._numbered else None
        stream, names = page.stream or partition.stream, names_for(partition)
        rows = Candidates(
            page, stream, names, numbers or range(first, first + size), [None] * size, partition.from_start
        )
        rows.invalid.update(page.faults)
        rows.malformed.update(page.faults)
        context = {name: names[name] for name in self._context_names if not isinstance(names[name], Missing)}
        return self._screen(rows, numbers, to_json(context) if context else b"", lines, self._strict)

    def readmit(self, stored: list[Row], keep_numbers: bool, was_compared: bool) -> list[Block]:
        """For rows that are alike, from the spool or from `aside`. The job may have changed since they were read."""
        first = stored[0]
        names = names_for(Partition(stream=first.stream, level=0, scope=""))
        names.update(from_json(first.context) if first.context else {})
        numbers = [row.number for row in stored]
        rows = Candidates(Page(rows=[row.data for row in stored]), first.stream, names, numbers, [None] * len(stored))
        rows.earlier, rows.was_compared = [row.history for row in stored], was_compared
        for index, history in enumerate(rows.earlier):
            if history.malformed and history.verdict:
                rows.histories[index] = History(history.verdict, malformed=True)
                rows.keys[index] = stored[index].key
        return self._screen(rows, numbers if keep_numbers else None, first.context, None, strict=False)

    def finish(self) -> Iterable[Block]:
        if self._faults:
            more = self._fault_count - len(self._faults)
            count = "1 row is" if self._fault_count == 1 else f"{self._fault_count:,} rows are"
            listed = "\n  ".join(self._faults) + (f"\n  and {more:,} more" if more else "")
            advice = "Correct the input, or use `run --skip-invalid` to fail these rows and go on with the rest."
            raise InputError(f"{count} invalid, so nothing was sent.\n  {listed}\n{advice}")
        if self._numbered and (complaint := self._proof.complaint()):
            raise InputError(f"{self._job.name}: {complaint}")
        return ()

    def _screen(
        self, rows: Candidates, numbers: list[int] | None, context: bytes, lines: bytes | None, strict: bool
    ) -> list[Block]:
        rows.names |= {"stream": rows.stream, "now": SOME_TIME}
        _filter(self._plan, rows)
        if rows.earlier is None and len(rows.histories) == len(rows.rows):
            self._plan.leaf.check_where(rows.page)
        _find_keys(self._plan, rows)
        self._examine(rows)
        self._proof.examine(rows.names, rows.rows, rows.numbers, rows.keys, rows.undecided())
        for index, why in sorted(rows.invalid.items()):
            # A row that the store will number has no place yet but that number.
            error = self._job.secrets.mask(f"{rows.locate(index)}: {why}" if rows.page.lines or numbers else why)[:1000]
            history = rows.histories.get(index, NO_HISTORY)
            rows.histories[index] = replace(
                history, verdict=Verdict(FAILED, "invalid_row", error), malformed=index in rows.malformed
            )
            if strict:
                self._fault_count += 1
                self._faults += [error] if len(self._faults) < LISTED_FAULTS else []
        if not self.packs:
            filtered = sum(history is IS_FILTERED for history in rows.histories.values())
            return [Block(stream=rows.stream, size=len(rows.rows) - filtered, lines=b"", filtered=filtered)]
        if self._faults or not rows.rows:
            return []
        whole = Block(stream=rows.stream, size=len(rows.rows), lines=lines or b"", context=context, numbers=numbers)
        return self._pack(rows, whole)

    def _examine(self, rows: Candidates) -> None:
        """Finds the rows that are invalid, and decides the others."""
        raise NotImplementedError

    def _pack(self, rows: Candidates, whole: Block) -> list[Block]:
        """`whole` is the page as one block. Its `lines` are empty unless the reader had made them."""
        raise NotImplementedError


def keys_of(plan: StreamPlan, page: Page, partition: Partition) -> list[Key]:
    """None for a row that is left out, or whose key cannot be had."""
    stream, size = page.stream or partition.stream, len(page.rows)
    names = names_for(partition) | {"stream": stream, "now": SOME_TIME}
    numbers = page.numbers or range(partition.count - size + 1, partition.count + 1)
    rows = Candidates(page, stream, names, numbers, [None] * size, invalid=dict(page.faults))
    _filter(plan, rows)
    _find_keys(plan, rows)
    return rows.keys


def _filter(plan: StreamPlan, rows: Candidates) -> None:
    if where := plan.leaf.where:
        for index, is_wanted in rows.evaluate(rows.undecided(), where).items():
            if not is_wanted:
                rows.histories[index] = IS_FILTERED


def _find_keys(plan: StreamPlan, rows: Candidates) -> None:
    leaf = plan.leaf
    if leaf.key_expression is None or _copy_keys(rows, leaf.key_expression.only_path):
        return
    for index, value in rows.evaluate(rows.undecided(), leaf.key_expression.evaluate).items():
        rows.keys[index] = key_of(value)
        if rows.keys[index] is None:
            rows.invalid[index] = f"its key, {leaf.spec.key}, is empty. Every row needs one."


def _copy_keys(rows: Candidates, path: tuple[str, ...] | None) -> bool:
    """The usual key is a column of text with no blank in it, or of small numbers, which needs no look at each row."""
    if path is None or len(path) != 2 or path[0] != "row" or rows.histories or rows.invalid or not rows.rows:
        return False
    try:
        keys = list(map(itemgetter(path[1]), rows.rows))
        are_numbers = (
            set(map(type, keys)) == {int} and key_of(min(keys)) == min(keys) and key_of(max(keys)) == max(keys)
        )
        if not (are_numbers or all(map(str.strip, keys))):
            return False
    except (KeyError, TypeError):
        return False
    rows.keys = keys
    return True


def key_of(value: Any) -> Key:
    """A key as it is stored: text, or an integer of ordinary size. None if it is empty."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    text = value if type(value) is str else to_text(value) if value or value == 0 else ""
    return text if text and not text.isspace() else None
