"""The screen of a job that sends rows with keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from rowferry.core.decide import SEND, SUPERSEDED, UNCHANGED
from rowferry.core.known import DIGEST_BYTES, Known, keyed_identities, keyed_identity
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.rows import FAILED, NO_HISTORY, UNKNOWN, Block, History, Result, Row, alike_rows, block_of
from rowferry.job.inputs import StreamPlan
from rowferry.job.job import Job
from rowferry.run.met import Meeting, Met
from rowferry.run.recall import Recall
from rowferry.run.screen import Candidates
from rowferry.run.send_screen import SendScreen
from rowferry.template.expression import Names


class KeyedScreen(SendScreen):
    def __init__(self, job: Job, plan: StreamPlan, recall: Recall, met: Met, *, strict: bool, numbered: bool) -> None:
        super().__init__(job, plan, recall, strict=strict, numbered=numbered)
        self._met = met
        self._waiting: dict[str, Row] = {}
        """Withheld rows whose keys are on this page."""
        self._superseded: list[Row] = []

    def meet_again(self, rows: Iterable[Row | Result]) -> None:
        meetings = []
        first = self._met.first_place("row")
        for row in rows:
            history = row.history or NO_HISTORY
            is_sent = row.was_sent if isinstance(row, Result) else history.verdict in (None, INTERRUPTED)
            if row.key is not None and is_sent:
                identity = keyed_identity(self._recall.run.prefix_of(row.stream), row.key)
                meetings.append((identity, first + row.number, history.occurrence, row.request))
        self._met.add(meetings)

    def finish(self) -> Iterator[Block]:
        """The input has ended, so the rows that still wait are the latest of their keys after all."""
        super().finish()
        for rows in self._met.release_all():
            yield from map(self._block_of, alike_rows(rows))

    def _recognise(self, rows: Candidates) -> None:
        indexes = rows.undecided()
        keys = rows.keys if len(indexes) == len(rows.keys) else [rows.keys[index] for index in indexes]
        identities = dict(zip(indexes, keyed_identities(self._recall.run.prefix_of(rows.stream), keys), strict=True))
        self._contents = self._rehearsal.ingredient_digests(rows.rows)
        met = {} if rows.earlier and rows.earlier[0].retried else self._met.find(list(identities.values()))
        places = self._places(rows)
        has_repeats = bool(met) or len(set(identities.values())) < len(identities)
        if not has_repeats:
            identities = self._skip_unchanged(rows, identities, places)
        self._build_requests(rows, identities)
        identities = {index: identity for index, identity in identities.items() if index not in rows.invalid}
        known = self._find(rows, identities)
        if known or has_repeats or rows.earlier:
            self._decide_rows(rows, identities, known, met, places)
        else:
            self._met.add([(identity, places[at], 0, self._requests[at]) for at, identity in identities.items()])

    def _places(self, rows: Candidates) -> Sequence[int]:
        page = rows.page
        first = self._met.first_place(f"{page.origin}, {page.unit}" if page.lines else "row")
        return [first + line for line in page.lines or rows.numbers]

    def _skip_unchanged(self, rows: Candidates, identities: dict[int, str], places: Sequence[int]) -> dict[int, str]:
        """Most rows of a rerun are just as they were delivered, and need no request built. Gives the rest."""
        recall, contents = self._recall, self._contents
        if not (recall.has_rows and self._rehearsal.follows_from_columns) or self._has_output or rows.earlier:
            return identities
        delivered = recall.rows.delivered_contents(list(identities.values()), recall.run.again_since)
        same = [index for index, identity in identities.items() if delivered.get(identity) == contents[index]]
        self._unchanged = set(same)
        self._met.add_skipped([identities[index] for index in same], [places[index] for index in same])
        if len(same) == len(identities):
            return {}
        return {index: identity for index, identity in identities.items() if index not in self._unchanged}

    def _find(self, rows: Candidates, identities: dict[int, str]) -> dict[int, Known]:
        """What is known of each row: under its key, or else as the row that it was before it had that key."""
        recall = self._recall
        if not identities or not (recall.has_rows or recall.has_aside):
            return {}
        by_identity = recall.rows.find(list(identities.values()))
        known = {index: by_identity[identity] for index, identity in identities.items() if identity in by_identity}
        former = self._former_identities(rows, identities)
        by_identity = recall.rows.find(list(former.values()))
        known = {index: by_identity[identity] for index, identity in former.items() if identity in by_identity} | known
        if recall.has_keyless and not rows.earlier:
            unapplied = [index for index in identities if not (index in known and known[index].may_be_applied)]
            for index, twin in self._pair_with_keyless(rows, unapplied, recall.run.number).items():
                if index not in known or twin.may_be_applied:
                    known[index] = twin
        return known

    def _former_identities(self, rows: Candidates, identities: dict[int, str]) -> dict[int, str]:
        if rows.earlier:
            return {index: rows.earlier[index].identity for index in identities}
        former = {}
        for index, origin in self._recall.corrections.origins(rows, list(identities)).items():
            rows.histories[index] = History(corrects=origin.slot, mends=True)
            if origin.result.was_sent and (origin.history.progress.applied or origin.result.outcome == UNKNOWN):
                former[index] = origin.identity  # its key was corrected, but what was applied still holds
        return former

    def _decide_rows(
        self,
        rows: Candidates,
        identities: dict[int, str],
        known: dict[int, Known],
        met: dict[str, Meeting],
        places: Sequence[int],
    ) -> None:
        self._waiting = self._met.release(list(met))
        for index, identity in identities.items():
            earlier = met.get(identity)
            occurrence = self._occurrence(rows, index, earlier, known.get(index))
            if earlier and self._is_another_row(earlier, index):
                self._refuse_repeat(rows, index, earlier, occurrence)
                met[identity] = earlier._replace(occurrence=occurrence)
                continue
            if older := self._waiting.pop(identity, None):
                self._superseded.append(older)
            in_this_run = earlier.request if earlier else None
            if self._decide_row(rows, index, identity, known.get(index), in_this_run, occurrence):
                in_this_run = self._requests[index]
            met[identity] = Meeting(identity, places[index], occurrence, in_this_run)
        self._met.add(list(met.values()))
        self._met.withhold(self._waiting)

    def _is_another_row(self, earlier: Meeting, index: int) -> bool:
        """Only an API can give one row twice, and changed on the way. A request that is idempotent takes both."""
        terms = self._recall.terms
        is_from_query = bool(self._plan.leaf.database) and earlier.request != self._requests[index]
        return not terms.idempotent and (terms.from_file or is_from_query)

    def _occurrence(self, rows: Candidates, index: int, earlier: Meeting | None, known: Known | None) -> int:
        if rows.earlier and rows.earlier[index].retried:
            return rows.earlier[index].occurrence
        if earlier:
            return earlier.occurrence + 1
        return known.occurrence + 1 if known and known.run == self._recall.run.number else 0

    def _refuse_repeat(self, rows: Candidates, index: int, earlier: Meeting, occurrence: int) -> None:
        key, place = str(rows.keys[index])[:80], self._met.in_words(earlier.place)
        rows.invalid[index] = f"the key '{key}' is also at {place}. Make it unique, or remove one of the rows."
        rows.malformed.add(index)
        rows.histories[index] = History(occurrence=occurrence)

    def _decide_row(
        self,
        rows: Candidates,
        index: int,
        identity: str,
        known: Known | None,
        in_this_run: bytes | None,
        occurrence: int,
    ) -> bool:
        """Whether it will be sent."""
        request = self._as_it_was_stored(rows, index, known)
        history = self._decide(rows, index, known, request, in_this_run)
        is_on_record = known and known.identity == identity and known.content == self._contents[index]
        if (
            history.verdict is UNCHANGED
            and is_on_record
            and not (self._has_output or rows.earlier or index in rows.histories)
        ):
            self._unchanged.add(index)
            return False
        must_wait = history is SEND and in_this_run is None and self._is_older_version(rows, known, request)
        tie = rows.histories.get(index, NO_HISTORY)
        former = known.identity if known and known.identity != identity else ""
        mends = tie.mends or bool(known and known.outcome in (FAILED, UNKNOWN))
        if occurrence or former or mends:
            history = replace(history, identity=former, corrects=tie.corrects, occurrence=occurrence, mends=mends)
        if must_wait:
            self._withheld.add(index)
            data, key = rows.rows[index], rows.keys[index]
            digests = (self._contents[index], self._requests[index])
            self._waiting[identity] = Row(0, rows.numbers[index], data, key, *digests, rows.stream, b"", history)
        elif history is not SEND:
            rows.histories[index] = history
        return not must_wait and history.verdict is None

    def _is_older_version(self, rows: Candidates, known: Known | None, request: bytes) -> bool:
        """Such a row of a file waits: if a later row has its key too, this one must not undo that."""
        if not (known and self._recall.counting(known) and self._recall.terms.from_file) or rows.earlier:
            return False
        return known.requests.find(request, 0, len(known.requests) - DIGEST_BYTES) >= 0

    def _as_it_was_stored(self, rows: Candidates, index: int, known: Known | None) -> bytes:
        """The row's request, by the kind of digest that the store has for it."""
        if known and not known.content and self._former_digest:
            former: bytes = rows.evaluate([index], self._former_digest).get(index, b"")
            if former and former in known.requests:
                return former
        return self._requests[index]

    @cached_property
    def _former_digest(self) -> Callable[[Names], bytes] | None:
        if self._recall.store.facet("migrated", dict) is None:
            return None
        from rowferry.state.format1 import request_digester

        return request_digester(self._job, self._recall.store)

    def _pack(self, rows: Candidates, whole: Block) -> list[Block]:
        superseded, self._superseded = self._superseded, []
        blocks = super()._pack(rows, whole)
        if not (self._has_output or self._recall.has_aside):
            blocks[0].unchanged += len(superseded)
            return blocks
        for row in superseded:
            row.history = replace(row.history, verdict=SUPERSEDED, mends=True)
        return [*map(self._block_of, alike_rows(superseded)), *blocks]

    def _block_of(self, rows: list[Row]) -> Block:
        block = block_of(rows)
        return block if self._numbered else replace(block, numbers=None)
