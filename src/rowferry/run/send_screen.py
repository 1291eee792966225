"""The screen of a job that sends: finds what the store knows of each row, and has `decide` say what becomes of it."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rowferry.core.decide import SEND, SUPERSEDED, UNCHANGED, decide
from rowferry.core.digests import content_digests
from rowferry.core.known import KEYLESS, Known
from rowferry.core.reading import Page
from rowferry.core.rows import FAILED, NO_HISTORY, UNKNOWN, Block, Columns, History, Result, Row
from rowferry.core.values import to_json_lines
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.job.rehearsal import Rehearsal
from rowferry.run.recall import Recall
from rowferry.run.screen import IS_FILTERED, Candidates, Screen


class SendScreen(Screen):
    def __init__(self, job: Job, plan: StreamPlan, recall: Recall, *, strict: bool, numbered: bool) -> None:
        super().__init__(job, plan, recall.proof, strict=strict, numbered=numbered)
        self._recall, self._rehearsal = recall, Rehearsal(job)
        self._has_output = job.spec.output is not None
        self._lists_filtered = not recall.run.is_rerun or recall.run.keeps_input
        # These four are of the page that is being screened.
        self._contents: list[bytes] = []
        self._requests: list[bytes] = []
        self._unchanged: set[int] = set()
        """The rows that are only counted: nothing in the store needs to hear of them."""
        self._withheld: set[int] = set()

    def meet_again(self, rows: Iterable[Row | Result]) -> None:
        """Hears of the rows that this run took in before it was resumed."""
        raise NotImplementedError

    def columns(self, page: Page) -> Columns:
        """What a keyless row is known by."""
        return self._rehearsal.columns or (page.columns and sorted(page.columns))

    def _examine(self, rows: Candidates) -> None:
        self._contents, self._requests = [], []
        self._unchanged, self._withheld = set(), set()
        self._recognise(rows)
        self._recall.note_repeats()

    def _recognise(self, rows: Candidates) -> None:
        raise NotImplementedError

    def _build_requests(self, rows: Candidates, indexes: Iterable[int]) -> None:
        self._requests = [b""] * len(rows.rows)
        for index, digest in rows.evaluate(indexes, self._rehearsal.request_digest).items():
            self._requests[index] = digest

    def _pair_with_keyless(self, rows: Candidates, indexes: Sequence[int], before_run: int) -> dict[int, Known]:
        """A keyless row is the same row if its sent columns are, under any version of the job, or its request is."""
        recall, own = self._recall, self.columns(rows.page)
        pairs: dict[int, Known] = {}
        for columns in [own, *(columns for columns in recall.column_sets if columns != own)]:
            if left := [index for index in indexes if index not in pairs]:
                digests = content_digests([rows.rows[index] for index in left], columns)
                pairs |= recall.twins.pair("content", dict(zip(left, digests, strict=True)), before_run)
        if self._requests and (left := [index for index in indexes if index not in pairs]):
            pairs |= recall.twins.pair("requests", {index: self._requests[index] for index in left}, before_run)
        return pairs

    def _decide(
        self, rows: Candidates, index: int, known: Known | None, request: bytes, in_this_run: bytes | None = None
    ) -> History:
        recall, earlier = self._recall, rows.earlier[index] if rows.earlier else NO_HISTORY
        terms = recall.terms
        if earlier.retried:  # the user has named this very row
            terms = replace(terms, from_file=True)
        else:
            known = recall.counting(known)
        history = decide(request, known, in_this_run, terms)
        is_skipped_as_applied = history.verdict.outcome != FAILED if history.verdict else bool(history.progress.applied)
        is_held_back = is_skipped_as_applied and not terms.idempotent and not earlier.retried
        if known and is_held_back and (known.is_keyless or not known.requests.endswith(request)):
            recall.repeats.note_applied(known.run)
        return history

    def _pack(self, rows: Candidates, whole: Block) -> list[Block]:
        self._add_origins(rows)
        whole.keys = rows.keys if self._plan.leaf.key else None
        whole.contents, whole.requests, whole.histories = self._contents or None, self._requests or None, rows.histories
        filtered = set() if self._lists_filtered else {at for at, each in rows.histories.items() if each is IS_FILTERED}
        left_out = self._unchanged | self._withheld | filtered
        if not left_out:
            whole.lines = whole.lines or to_json_lines(rows.rows)
            return [whole]
        kept = [index for index in range(whole.size) if index not in left_out] if len(left_out) < whole.size else []
        part = whole.select(kept, to_json_lines([rows.rows[index] for index in kept]))
        part.offsets, part.filtered, part.unchanged = None, len(filtered), len(self._unchanged)
        return [part]

    def _add_origins(self, rows: Candidates) -> None:
        """Each row keeps its ties to the export or the stored row that it came from."""
        for index, number in enumerate(rows.page.exported_numbers or ()):
            rows.histories[index] = replace(rows.histories.get(index, NO_HISTORY), exported_number=number)
        for index, earlier in enumerate(rows.earlier or ()):
            history = rows.histories.get(index, NO_HISTORY)
            verdict = history.verdict
            if index in rows.invalid and verdict and earlier.verdict and earlier.verdict.outcome == UNKNOWN:
                verdict = replace(verdict, outcome=UNKNOWN)  # that it cannot be sent now settles no doubt
            elif earlier.verdict == SUPERSEDED:
                verdict = SUPERSEDED
            if self._has_lost_its_key(earlier):
                earlier = replace(earlier, identity="", corrects=(earlier.identity, earlier.occurrence))
            occurrence = earlier.occurrence if earlier.retried else history.occurrence
            rows.histories[index] = replace(
                earlier, verdict=verdict, progress=history.progress, occurrence=occurrence, malformed=history.malformed
            )

    def _has_lost_its_key(self, earlier: History) -> bool:
        """Such a row must be remembered by its content from now on. Nothing was created under that key."""
        return not (self._job.keyed or self._job.idempotent or earlier.identity.startswith(KEYLESS))


class KeylessScreen(SendScreen):
    def meet_again(self, rows: Iterable[Row | Result]) -> None:
        histories = [row.history for row in rows if row.history and row.history.identity]
        self._recall.twins.claim(history.identity for history in histories)

    def _recognise(self, rows: Candidates) -> None:
        recall = self._recall
        needs_requests = any(step.spec.idempotency_key for step in self._job.steps)
        if needs_requests or not self._rehearsal.only_copies(rows.page):
            self._build_requests(rows, rows.undecided())
        if not self.packs:
            return
        recall.note_columns(self.columns(rows.page))
        self._contents = content_digests(rows.rows, self.columns(rows.page))
        if recall.has_keyless or recall.has_aside:
            identities, known = self._find(rows)
            for index, identity in identities.items():
                self._decide_row(rows, index, identity, known.get(identity))

    def _find(self, rows: Candidates) -> tuple[dict[int, str], dict[str, Known]]:
        """The identity of each row that has been met before, and what is known of those."""
        recall = self._recall
        if rows.earlier:
            identities = {index: rows.earlier[index].identity for index in rows.undecided()}
            return identities, recall.rows.find(list(identities.values()))
        # A row that is as it was exported is that very row. One that has changed may now be the twin of another.
        origins = recall.corrections.origins(rows, [*rows.undecided(), *rows.invalid])
        identities = {
            at: origin.identity for at, origin in origins.items() if origin.result.content == self._contents[at]
        }
        recall.twins.claim(identities.values())
        pairs = {}
        if recall.has_keyless and (before_run := recall.guarded_before(rows)):
            pairs = self._pair_with_keyless(rows, [at for at in rows.undecided() if at not in identities], before_run)
        identities |= {index: known.identity for index, known in pairs.items()}
        paired = set(identities.values())
        corrected = {
            at: origin.identity
            for at, origin in origins.items()
            if at not in identities and origin.identity not in paired
        }
        recall.twins.claim(corrected.values())
        known = recall.rows.find([origin.identity for origin in origins.values()])
        return identities | corrected, known | {each.identity: each for each in pairs.values()}

    def _decide_row(self, rows: Candidates, index: int, identity: str, known: Known | None) -> None:
        recall, request = self._recall, self._requests[index] if self._requests else b""
        if known and known.requests == self._contents[index]:
            request = known.requests  # only its columns were on record
        history = SEND if index in rows.invalid else self._decide(rows, index, known, request)
        is_repeat = history.verdict and history.verdict.outcome != FAILED
        if is_repeat and not recall.skips_unasked(rows.stream) and not (rows.earlier and rows.earlier[index].retried):
            recall.repeats.count_keyless(rows.locate(index))
        # The claim of a row from a server must reach the store, as its reading may be resumed.
        is_on_record = known and known.content == self._contents[index] and recall.terms.from_file and not rows.earlier
        if history.verdict is UNCHANGED and is_on_record and not self._has_output:
            self._unchanged.add(index)
        else:
            mends = known is None or known.outcome in (FAILED, UNKNOWN)
            rows.histories[index] = replace(history, identity=identity, mends=mends)
