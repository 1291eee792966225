"""Folds the journal into `rows`, `aside`, `outputs` and `loaded`.

Sending only appends to the journal, which is cheap. The tables are brought up to date when something asks for them,
many thousands of results at a time. Each such step moves the folded mark in the same commit, so a crash can make the
tables late, but never wrong.
"""

from collections.abc import Iterator

from msgspec import Struct

from rowferry.core.known import Known, after, before_correction, keyed_identity, keyless_identity
from rowferry.core.rows import BAD_COLUMN, FAILED, UNKNOWN, Receipt, Result, Row, troubled
from rowferry.state import answers, aside, outputs, rows
from rowferry.state.aside import Aside, AsideRow, Slot
from rowferry.state.database import Statement
from rowferry.state.loaded import noting_loaded
from rowferry.state.runs import Run
from rowferry.state.store import JournalPlace, Store, setting

RESULTS_AT_ONCE = 10_000
BYTES_AT_ONCE = 8 << 20


class Folded(Struct):
    place: JournalPlace = {}
    output_version: int = 0


def folded(store: Store) -> Folded:
    return store.facet("folded", Folded) or Folded()


def identity_of(result: Result | Row, lane: int, run: Run) -> str:
    if result.key is not None and run.prefixes:
        return keyed_identity(run.prefix_of(result.stream), result.key)
    return (result.history.identity if result.history else "") or keyless_identity(lane, result.seq)


def slots_of(result: Result, identity: str) -> tuple[Slot, Slot]:
    """Where it is kept, and where its earlier self was. They differ if its key was added or corrected."""
    if result.history is None:
        return (identity, 0), (identity, 0)
    occurrence = result.history.occurrence
    return (identity, occurrence), result.history.corrects or (result.history.identity or identity, occurrence)


def replaces_aside(result: Result, is_in_doubt: bool) -> bool:
    """A row that is merely invalid or left out now is no less unknown than it was."""
    return result.was_sent or result.outcome == UNKNOWN or not is_in_doubt


def fold(store: Store) -> None:
    if run := store.latest_accepted_run():
        Folder(store, run).fold_journal()


class Folder:
    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._mark = folded(store)
        self._rows, self._outputs = rows.Rows(store.db), outputs.Outputs(store.db)
        self._is_first = self._rows.is_empty() and self._outputs.is_empty()
        """Then only a result with a history can speak of a row that is known."""

    def fold_journal(self) -> None:
        for view in self._store.views():
            results: list[Result] = []
            receipts: list[Receipt] = []
            size, last = 0, None
            for last, entry in view.entries(self._mark.place.get(view.number, 0)):
                results += entry.results
                receipts += entry.receipts
                size += _size_of(entry.results) + sum(len(receipt.digests) for receipt in entry.receipts)
                if len(results) >= RESULTS_AT_ONCE or size >= BYTES_AT_ONCE:
                    self._commit(view.number, last, results, receipts)
                    results, receipts, size = [], [], 0
            if last is not None and last != self._mark.place.get(view.number):
                self._commit(view.number, last, results, receipts)

    def fold_results(self, lane: int, results: list[Result]) -> None:
        """For results that are in no journal: they say how rows stand that are still in the spool."""
        identities = [identity_of(result, lane, self._run) for result in results]
        self._store.write(self._remembering(results, identities))

    def fold_outputs(self, lane: int, results: list[Result]) -> None:
        identities = [identity_of(result, lane, self._run) for result in results]
        self._store.write([*self._changing_outputs(results, identities), setting("folded", self._mark)])

    def _commit(self, lane: int, last: int, results: list[Result], receipts: list[Receipt]) -> None:
        identities = [identity_of(result, lane, self._run) for result in results]
        statements = list(self._remembering(results, identities))
        if self._run.has_output:
            statements += self._changing_outputs(results, identities)
            statements += self._changing_answers(results, identities)
        statements += [setting(f"filled {target}", self._run.id) for target in {receipt.target for receipt in receipts}]
        for receipt in receipts:
            statements.append(aside.clearing((identity, 0) for identity in receipt.mended))
            if receipt.digests:
                statements.append(noting_loaded(receipt, self._run.number))
        self._mark.place[lane] = last
        self._store.write([*statements, setting("folded", self._mark)])

    def _maybe_known(self, results: list[Result], identities: list[str]) -> list[str]:
        wanted = set() if self._is_first else set(identities)
        for result, identity in zip(results, identities, strict=True):
            if result.history:
                wanted.update((identity, result.history.identity or identity, slots_of(result, identity)[1][0]))
        return sorted(wanted)

    def _remembering(self, results: list[Result], identities: list[str]) -> Iterator[Statement]:
        maybe_known = self._maybe_known(results, identities)
        known, sending = self._rows.find(maybe_known), self._run.sending
        changed: dict[str, Known] = {}
        gone = []
        for result, identity in zip(results, identities, strict=True):
            earlier = changed.get(identity) or known.get(identity)
            if result.history and result.history.identity != identity and result.history.identity in known:
                former = known[result.history.identity]
                if earlier is None or (former.may_be_applied and not earlier.may_be_applied):
                    earlier = former
                if former.is_keyless or not former.may_be_applied:  # its old key may yet come back
                    gone.append(former.identity)
            if now := after(earlier, identity, result, sending):
                changed[identity] = now
            if result.history and result.history.exported_number and result.was_sent:
                if earlier and (before := before_correction(earlier, result)):
                    changed[before.identity] = before
                gone += _mere_failures(known.get(slots_of(result, identity)[1][0]), identity)
        yield rows.forgetting(gone)
        yield from rows.remembering(changed.values())
        yield from self._changing_aside(results, identities, maybe_known, changed)

    def _changing_aside(
        self, results: list[Result], identities: list[str], maybe_known: list[str], now: dict[str, Known]
    ) -> Iterator[Statement]:
        stored = Aside(self._store.db)
        there = {} if stored.is_empty() else stored.runs_by_occurrence(identities + maybe_known)
        if not there and not any(result.verdict for result in results):
            return
        cleared: set[Slot] = set()
        added: dict[Slot, AsideRow] = {}
        for result, identity in zip(results, identities, strict=True):
            if not replaces_aside(result, identity in now and now[identity].in_doubt):
                continue
            slots = slots_of(result, identity)
            for slot in slots:
                added.pop(slot, None)
                if slot[0] in there:
                    cleared.add(slot)
            if result.was_sent:  # so whatever an earlier run left of its key is out of date
                older = there.get(identity, {}).items()
                cleared.update((identity, occurrence) for occurrence, run in older if run < self._run.number)
            if troubled(result.verdict):
                added[slots[0]] = AsideRow(identity, self._run.number, result)
        yield aside.clearing(cleared)
        yield from aside.putting_aside(added.values())

    def _changing_answers(self, results: list[Result], identities: list[str]) -> list[Statement]:
        proofs = answers.proving(column for result in results for column in result.proves)
        if not (answers.has_answers(self._store.db) or any(result.answer for result in results)):
            return proofs
        latest = {
            slots_of(result, identity)[0]: result
            for result, identity in zip(results, identities, strict=True)
            if result.was_sent and (not result.verdict or result.verdict.classification == BAD_COLUMN)
        }
        kept = [answers.Kept(slot, self._run.number, result) for slot, result in latest.items() if result.answer]
        return [*proofs, *answers.replacing_answers(latest, kept)]

    def _changing_outputs(self, results: list[Result], identities: list[str]) -> Iterator[Statement]:
        stored = self._outputs.find(self._maybe_known(results, identities))
        gone: set[Slot] = set()
        changed: dict[Slot, outputs.OutputRow] = {}
        for result, identity in zip(results, identities, strict=True):
            slot, former = slots_of(result, identity)
            if result.history and result.history.corrects and former in stored and stored[former].succeeded:
                former = slot  # that key's own success stands
            selves = [changed.pop(slot, None), changed.pop(former, None), stored.get(slot), stored.get(former)]
            earlier = max(filter(None, selves), key=lambda each: each.succeeded, default=None)
            if earlier:
                gone.update((slot, former))
            if row := outputs.output_after(earlier, slot, result, self._run, self._mark.output_version + 1):
                changed[slot] = row
                self._mark.output_version = max(self._mark.output_version, row.version)
        return outputs.replacing(gone, changed.values())


def _mere_failures(former: Known | None, identity: str) -> list[str]:
    """A row whose key was corrected leaves nothing under the wrong one, unless something was applied under it."""
    is_left_over = former and former.identity != identity and former.outcome == FAILED and not former.may_be_applied
    return [former.identity] if former and is_left_over else []


def _size_of(results: list[Result]) -> int:
    return sum(
        len(result.output or b"") + len(result.data or b"") + len(result.answer)
        for result in results
        if result.output or result.data
    )
