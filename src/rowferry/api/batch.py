"""The API sink, many rows to a request, with a result for each."""

from collections.abc import Collection
from itertools import repeat
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from rowferry.api.columns import names_of
from rowferry.api.sender import RowSender
from rowferry.api.steps import unread_error_fields
from rowferry.core import retry
from rowferry.core.errors import Halt, RowError
from rowferry.core.protocols import Journal, Stop
from rowferry.core.recovery import share_of
from rowferry.core.retry import Breaker
from rowferry.core.rows import FAILED, FRESH, NOT_SENT, SKIPPED, UNKNOWN, Result, Unit, Verdict
from rowferry.core.tally import cause_of
from rowferry.core.values import Missing, to_text
from rowferry.core.wire import Reply
from rowferry.http.caller import Caller
from rowferry.http.hidden_errors import SHOWN_CHARACTERS, errors_of, in_words, lacked_in_words
from rowferry.http.judge import Refusal
from rowferry.job.job import Job
from rowferry.template.expression import Names


class _Unmatched(Exception):
    """The reply holds no list of results."""


class _Unjudged(Exception):
    """It holds results, of which the job makes no sense."""


class BatchSender(RowSender):
    def __init__(self, job: Job, caller: Caller, breaker: Breaker, stop: Stop, proven: Collection[str]) -> None:
        super().__init__(job, caller, breaker, stop, proven)
        assert job.spec.batch and job.item
        self.batch_size, self._item = job.spec.batch.size, job.item
        self._item_is_row = job.spec.batch.item is UNSET
        self._error_fields = unread_error_fields([*job.request_compilers, *job.output_compilers], ["result"])

    async def deliver(self, unit: Unit, journal: Journal) -> None:
        if unit.progress.answer and self._finish_from_answer(unit, journal):
            return
        halves: list[Unit] = []
        while True:
            if unit.progress.batch and not unit.progress.reply and self._steps.carries_rows_from(unit.progress.step):
                unit.progress = replace(unit.progress, batch=0)  # sent anew, its rows have new places
            items = self._items(unit, journal)
            if unit.rows:
                names: Names = {"items": items, "stream": unit.rows[0].stream}
                sent_at = self._caller.clock.monotonic()
                answer = await self._steps.run(unit, names, journal)
                if not isinstance(answer, Refusal):
                    if await self._judge_items(unit, names, answer, sent_at, journal):
                        continue
                elif self._refuse_or_split(unit, answer, halves, journal):
                    continue
            if not halves:
                return
            half = halves.pop()
            unit.rows, unit.progress, unit.intent = half.rows, half.progress, False

    def _items(self, unit: Unit, journal: Journal) -> list[Any]:
        """Builds the items, and fails the rows that have none, so that places in the batch match its rows."""
        if self._item_is_row:
            return [row.data for row in unit.rows]
        items, rows = [], []
        now = int(self._caller.clock.wall())
        for row in unit.rows:
            try:
                item = self._item(names_of(row) | {"now": now})
            except RowError as error:
                verdict = Verdict(FAILED, "invalid_row", self._caller.error_text(str(error)))
                journal.finish([self._refused(row, verdict, row.history.progress, NOT_SENT)])
            else:
                items.append(item)
                rows.append(row)
        if len(rows) < len(unit.rows):
            unit.rows = rows
            journal.note(unit)
        return items

    def _refuse_or_split(self, unit: Unit, refusal: Refusal, halves: list[Unit], journal: Journal) -> bool:
        """Whether the unit is now the first half of what it was."""
        # Each row would keep the whole reply, so that is done only where the run halts.
        if refusal.reply and (refusal.action == retry.UNJUDGED or not self._breaker.has_succeeded):
            self._keep(unit, refusal.reply, refusal.verdict.error, halts=True)
        retries = unit.progress.retries
        if refusal.action == retry.SPLIT:
            unit.progress = replace(unit.progress, retries=0) if unit.progress.applied else FRESH
            if len(unit.rows) > 1:
                journal.note(unit)
                middle = (len(unit.rows) + 1) // 2
                halves.append(Unit(unit.rows[middle:], unit.progress))
                unit.rows = unit.rows[:middle]
                return True
        journal.finish(
            [self._refused(row, refusal.verdict, share_of(unit, at), retries) for at, row in enumerate(unit.rows)]
        )
        self._count_refusal(refusal.verdict)
        return False

    async def _judge_items(
        self, unit: Unit, names: Names, reply: Reply | None, sent_at: float, journal: Journal
    ) -> bool:
        """Gives each row its result. Whether some must go again, which the unit then holds."""
        status, progress = reply.status if reply else None, unit.progress
        if self._job.results is None:
            seen = [names | names_of(row) for row in unit.rows] if self._output else repeat(names)
            results = list(map(self._succeeded, unit.rows, repeat(reply), repeat(progress), seen))
            journal.finish(results)
            self._count_batch(results)
            return False
        # For a row with no result, the last step is in doubt, and `--retry unknown` sends it again.
        unit.progress = replace(progress, applied=tuple(step for step in progress.applied if step != progress.step))
        rewound = self._steps.rewound(progress)
        try:
            matched = self._match(unit, names)
            self._check_judged(unit, matched, names)
        except (_Unmatched, _Unjudged, RowError) as error:
            verdict = Verdict(UNKNOWN, "no_result", self._caller.error_text(str(error)), status)
            action = retry.UNJUDGED if isinstance(error, _Unjudged) else retry.MAYBE_APPLIED
            return self._refuse_or_split(unit, Refusal(verdict, action, reply=reply), [], journal)
        results, again, asked = [], [], {}
        for index, (row, found) in enumerate(zip(unit.rows, matched, strict=True)):
            names.update(names_of(row))
            action, message, wait = self._judge_item(found, names)
            if action == retry.SUCCEED:
                results.append(self._succeeded(row, reply, progress, names))
            elif action in (retry.THROTTLE, retry.STOP) or (
                action == retry.RETRY and progress.retries + 1 < self._caller.policy.max_attempts
            ):
                again.append(row)
                asked[action] = (message, wait)
            elif action == retry.MAYBE_APPLIED:
                verdict = Verdict(UNKNOWN, "no_result", message, status)
                results.append(self._refused(row, verdict, share_of(unit, index), progress.retries))
            else:
                verdict = Verdict(
                    SKIPPED if action == retry.SKIP else FAILED, "rule", message, status, action == retry.RETRY
                )
                results.append(self._refused(row, verdict, rewound, progress.retries))
        journal.finish(results)
        if results and not again:
            self._count_batch(results)
        else:
            self._breaker.succeeded()
        if again:
            unit.rows = again
            unit.progress = replace(
                rewound, retries=progress.retries + (retry.RETRY in asked), round=progress.round + 1
            )
            journal.note(unit)
            await self._before_going_again(unit, asked, reply, sent_at)
        return bool(again)

    def _count_batch(self, results: list[Result]) -> None:
        """A request that refuses all its rows alike, or leaves any unknown, counts as one that went wrong."""
        first = results[0]
        if self._job.results is None and not self._output:
            self._count(first)
        elif unknown := next((result for result in results if result.outcome == UNKNOWN), None):
            self._count(unknown)
        elif len({result.verdict and cause_of(result.verdict) for result in results}) == 1:
            self._count(first)
        else:
            self._count(next((result for result in results if not result.verdict), replace(first, verdict=None)))

    async def _before_going_again(
        self, unit: Unit, asked: dict[str, tuple[str, float | None]], reply: Reply | None, sent_at: float
    ) -> None:
        if retry.STOP in asked:
            raise Halt(f"a rule says stop: {asked[retry.STOP][0]}")
        if retry.THROTTLE in asked and reply:
            if unit.progress.round > 1000:
                raise Halt("the server has throttled the same rows of a batch 1,000 times.")
            gate = self._caller.gate(self._steps.steps[-1][1], reply.url)
            self._caller.throttle(gate, sent_at, reply, asked[retry.THROTTLE][1], unit)
        wait = asked.get(retry.RETRY, ("", None))[1]
        await self._caller.back_off(unit, unit.progress.round, wait or 0)

    def _check_judged(self, unit: Unit, matched: list[list[Any]], names: Names) -> None:
        """Before any row has its result, so that the whole batch can be judged again."""
        is_unproven = not (self._breaker.has_succeeded or self._job.idempotent)
        sent = names["items"][0] if isinstance(names["items"][0], dict) else {}
        fields = [field for field in self._error_fields if field not in sent]
        lacked = []
        for row, found in zip(unit.rows, matched, strict=True):
            for result in found:
                errors = type(result) is dict and not result.keys().isdisjoint(fields) and errors_of(result, fields)
                if errors or is_unproven:
                    rule = self._rule_for(names | names_of(row) | {"result": result})
                    lacked.append(rule and rule.lacks({"result": result, "body": names.get("body")}))
                    if errors and rule is None:
                        raise _Unjudged(in_words("result", errors[0], "batch.rules", to_text(result)))
        if is_unproven and lacked and all(lacked):
            raise _Unjudged(lacked_in_words(str(lacked[0]), to_text(next(filter(None, matched))[0])))

    def _rule_for(self, names: Names) -> retry.Rule | None:
        return retry.first_match(self._job.item_rules, 200, names)

    def _judge_item(self, found: list[Any], names: Names) -> tuple[str, str, float | None]:
        if not found:
            return retry.MAYBE_APPLIED, "The reply has no result for this row (see batch.results).", None
        try:
            for names["result"] in found:
                rule = self._rule_for(names)
                if rule and rule.then != retry.SUCCEED:
                    message, wait = rule.outcome(names)
                    return rule.then, self._caller.error_text(message or to_text(names["result"])), wait
        except RowError as error:
            return retry.MAYBE_APPLIED, self._caller.error_text(f"A rule could not be applied: {error}"), None
        return retry.SUCCEED, "", None

    def _match(self, unit: Unit, names: Names) -> list[list[Any]]:
        """For each row, the results that speak of it."""
        job, pinned = self._job, unit.progress.batch
        assert job.results is not None
        results = job.results(names)
        if not isinstance(results, list):
            raise _Unmatched(f"batch.results names no list in the reply: {_shown(names)}")
        places = [row.history.progress.batch_index for row in unit.rows] if pinned else range(len(unit.rows))
        identify = job.match_key or job.match_index
        if identify is None:
            size = unit.progress.batch_size if pinned else len(unit.rows)
            if len(results) != size:
                raise _Unjudged(
                    f"the reply has {len(results)} results for {size} rows. Use `match_key` or `match_index`, "
                    f"or a rule in `request.rules` that says `then: unknown`. It is: {_shown(names)}"
                )
            return [[results[place]] for place in places]
        by_name: dict[str, list[Any]] = {}
        for names["result"] in results:
            named = identify(names)
            for name in [] if isinstance(named, Missing) else named if isinstance(named, list) else [named]:
                by_name.setdefault(to_text(name), []).append(names["result"])
        wanted = [str(name) for name in ([row.key for row in unit.rows] if job.match_key else places)]
        is_whole = not pinned or len(unit.rows) == unit.progress.batch_size
        if results and is_whole and by_name.keys().isdisjoint(wanted):
            raise _Unjudged(
                f"`batch.{'match_key' if job.match_key else 'match_index'}` matches no result to a row, such as "
                f"'{wanted[0]}'. Correct it, or add a rule that says `then: unknown`. The reply is: {_shown(names)}"
            )
        return [by_name.get(name, []) for name in wanted]


def _shown(names: Names) -> str:
    return to_text(names.get("body") or "")[:SHOWN_CHARACTERS]
