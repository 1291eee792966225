"""Runs a job's steps for one row or batch, never repeating a step that was applied."""

import uuid
from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from rowferry.core import retry
from rowferry.core.credentials import names_credential
from rowferry.core.decide import ALREADY_APPLIED
from rowferry.core.errors import Halt, RowError
from rowferry.core.protocols import Journal
from rowferry.core.rows import FAILED, FRESH, SKIPPED, UNKNOWN, Progress, Unit, Verdict, without_key
from rowferry.core.values import Missing, from_json, to_json
from rowferry.core.wire import Reply, Request, origin_of
from rowferry.http.caller import Caller
from rowferry.http.hidden_errors import ERROR_FIELDS
from rowferry.http.judge import Endpoint, Refusal
from rowferry.http.reply import HeaderNames
from rowferry.job.job import Job, fields_of
from rowferry.job.request import REPLY_NAMES, RequestPlan
from rowferry.job.spec import seconds, size_in_bytes
from rowferry.job.url import BASE
from rowferry.template.compiler import Compiler
from rowferry.template.expression import Names

FIRST_POLL_SECONDS = 0.1

_KEY_OUTDATED = Verdict(
    UNKNOWN,
    "interrupted",
    "An earlier attempt may have been applied, and its batch has changed since, so its idempotency key is of no use.",
)
NOT_NEEDED = Verdict(SKIPPED, "not_needed", "No request was sent for this row, because `when` was false.")


def endpoint_for(plan: RequestPlan, caller: Caller, reply_names: Collection[str]) -> Endpoint:
    used = {*reply_names, *plan.reply_uses} & {*REPLY_NAMES, "now"}
    endpoint = Endpoint(name=plan.label, risk=plan.risk, rules=plan.rules, per_second=plan.per_second, reply_names=used)
    endpoint.key_lasts_seconds = seconds(plan.key_lasts)
    endpoint.oauth2 = caller.oauth2(plan.grant) if plan.grant else None
    endpoint.gate = caller.gate(endpoint, plan.url.origin) if plan.url.origin else None
    endpoint.credential_headers = ["authorization", *filter(names_credential, map(str.lower, plan.spec.headers))]
    return endpoint


def unread_error_fields(compilers: Iterable[Compiler], names: Collection[str]) -> list[str]:
    """`names` are those under which the job sees the reply's body.

    A rule that looks inside a field, as for one kind of error, says nothing of the other kinds.
    """
    read = {
        field
        for compiler in compilers
        for name in names
        for field in fields_of(name, [compiler]).keys() - compiler.narrowed
    }
    return [field for field in ERROR_FIELDS if field not in read]


async def add_token(names: Names, endpoint: Endpoint) -> None:
    if endpoint.oauth2:
        await endpoint.oauth2.header()
        names["token"] = endpoint.oauth2.reply


class Steps:
    def __init__(self, job: Job, caller: Caller) -> None:
        self._caller, self._secrets = caller, job.secrets
        used = {name for compiler in (*job.request_compilers, *job.output_compilers) for name in compiler.names}
        self._carried = [*(used & {*REPLY_NAMES, *job.step_names}), BASE]
        self.steps = [
            (plan, endpoint_for(plan, caller, used | ({"body"} if plan.spec.name else set()))) for plan in job.steps
        ]
        self.last = len(self.steps) - 1
        self._blank: Names = {name: Missing(name) for name in self._carried if name != BASE}
        if (pulled := job.streams[0].leaf.request) and job.steps[0].url.origin is None:
            self._blank[BASE] = pulled.url.origin
        self._carriers = [
            index
            for index, plan in enumerate(job.steps)
            if ("items" in plan.uses if job.spec.batch else plan.method not in ("GET", "HEAD") and not plan.until)
        ]
        """The steps that bring the rows to the server, unlike those that open, close or poll a task."""
        self._logins = [
            index
            for index, plan in enumerate(job.steps[:-1])
            if job.steps[index + 1].credentials_use & REPLY_NAMES
            or any(plan.spec.name in later.credentials_use for later in job.steps[index + 1 :])
        ]
        """The steps whose replies hold a later step's credential, and so are never stored."""
        self.secret_names = {job.steps[login].spec.name for login in self._logins}
        compilers = [*job.request_compilers, *job.output_compilers]
        for index, (plan, endpoint) in enumerate(self.steps):
            # A batch's `results` say what became of its rows, and a login that failed gives no credential.
            if not (index in self._logins or (index == self.last and job.results)):
                endpoint.error_fields = unread_error_fields(compilers, ["body", plan.spec.name or "body"])
        self._uses_now = "now" in used
        self._max_bytes = size_in_bytes(job.spec.batch.max_bytes) if job.spec.batch and job.spec.batch.max_bytes else 0

    async def run(self, unit: Unit, names: Names, journal: Journal) -> Reply | Refusal | None:
        """The last reply, which `names` then holds; or None if earlier steps had left nothing to send."""
        if self._blank:
            names.update(self._blank)
        if unit.progress.bodies and (refusal := await self._restore(names, unit.progress)):
            return refusal
        answer: Reply | Refusal | None = None
        for index in range(unit.progress.step, self.last + 1):
            plan, endpoint = self.steps[index]
            if self._uses_now:
                names["now"] = int(self._caller.clock.wall())
            if "token" in plan.uses:
                await add_token(names, endpoint)
            try:
                if plan.when and not plan.when(names):
                    continue
                if unit.progress.applied and self._was_applied(index, unit.progress):
                    return Refusal(ALREADY_APPLIED, retry.SKIP)
                if index != unit.progress.step:
                    unit.progress = replace(unit.progress, step=index, reply=b"")
                    journal.note(unit)
                request = plan.build(names)
            except RowError as error:
                return self._unbuilt(error, plan, unit.progress)
            if self._max_bytes and len(request.body or b"") > self._max_bytes and self._may_split(unit.progress):
                why = f"This row alone makes a request of {len(request.body or b''):,} bytes, over batch.max_bytes."
                return Refusal(Verdict(FAILED, "invalid_row", why), retry.SPLIT)
            if plan.spec.idempotency_key:
                if not self._give_key(unit, plan):
                    return Refusal(_KEY_OUTDATED, retry.MAYBE_APPLIED)
                request.headers = {**request.headers, plan.spec.idempotency_key.lower(): unit.progress.idempotency_key}
            if plan.until:
                answer = await self._poll(plan, endpoint, request, names, unit, journal)
            else:
                answer = await self._caller.call(endpoint, request, names, unit, journal)
            if isinstance(answer, Refusal):
                if index in self._logins:
                    answer.reply = None  # it is never stored
                return self._before_split(answer, unit) if answer.action == retry.SPLIT else answer
            if self.last or plan.spec.name:
                self._step_done(index, request, answer, unit, names, journal)
        if answer is None and not unit.progress.step:
            return Refusal(NOT_NEEDED, retry.SKIP)
        return answer

    def carries_rows_from(self, step: int) -> bool:
        return any(index >= step for index in self._carriers)

    def rewound(self, progress: Progress) -> Progress:
        """Where rows go on from when the last step that carried them did not apply them. Those before it did."""
        earlier = [index for index in self._carriers if index <= progress.step][:-1]
        step = max((index + 1 for index in earlier if index in progress.applied), default=0)
        # What an earlier run applied stands too: a later step, or any if the steps have changed since.
        undone = range(step, progress.step + 1) if progress.step_count == self.last + 1 else ()
        if not (applied := tuple(index for index in progress.applied if index not in undone)):
            return FRESH
        return Progress(step, progress.step_count, applied, progress.bodies if step else "")

    def _unbuilt(self, error: RowError, plan: RequestPlan, progress: Progress) -> Refusal:
        why = self._caller.error_text(str(error))
        if plan.until and progress.applied:  # only the poll could have told what became of it
            return Refusal(Verdict(UNKNOWN, "bad_reply", why), retry.MAYBE_APPLIED)
        return Refusal(Verdict(FAILED, "invalid_row", why), retry.FAIL)

    def _may_split(self, progress: Progress) -> bool:
        # The halves of a batch in doubt would have new idempotency keys.
        is_key_at_stake = progress.doubt_since is not None and self.steps[progress.step][0].risk == retry.KEYED
        return not (progress.applied or is_key_at_stake)

    def _before_split(self, refusal: Refusal, unit: Unit) -> Refusal:
        """Only a rule can say that a step which succeeded applied nothing."""
        rewound = self.rewound(unit.progress)
        if not refusal.by_rule and rewound.applied != unit.progress.applied:
            return Refusal(refusal.verdict, retry.FAIL)
        unit.progress = replace(rewound, retries=unit.progress.retries)
        return Refusal(refusal.verdict, retry.SPLIT)

    def _was_applied(self, index: int, progress: Progress) -> bool:
        # If steps were added or removed since, we cannot tell which was which.
        same_steps = progress.step_count == self.last + 1
        return self.steps[index][0].risk != retry.IDEMPOTENT and (index in progress.applied or not same_steps)

    def _step_done(
        self, index: int, request: Request, reply: Reply, unit: Unit, names: Names, journal: Journal
    ) -> None:
        plan, progress = self.steps[index][0], unit.progress
        # Links are followed on this origin, with credentials, so a redirect must not move it.
        is_home = reply.url is request.url or origin_of(reply.url) == origin_of(request.url)
        names[BASE] = reply.url if is_home else request.url
        if plan.spec.name:
            names[plan.spec.name] = names["body"]
        if plan.risk != retry.IDEMPOTENT and self.last:
            progress = replace(progress, applied=(*progress.applied, index), step_count=self.last + 1)
        unit.progress = progress
        if index < self.last:
            secret = self.secret_names | (REPLY_NAMES if index in self._logins else set())
            carried = {n: names[n] for n in self._carried if n not in secret and not isinstance(names[n], Missing)}
            bodies = self._secrets.conceal(to_json(carried).decode())
            unit.progress = replace(without_key(progress), step=index + 1, bodies=bodies, doubt_since=None)
            journal.note(unit)

    async def _restore(self, names: Names, progress: Progress) -> Refusal | None:
        """Brings back the earlier steps' replies: from the journal, or for a login, from the server."""
        restored: dict[str, Any] = from_json(self._secrets.reveal(progress.bodies))
        if "headers" in restored:
            restored["headers"] = HeaderNames(restored["headers"])
        names.update(restored, now=int(self._caller.clock.wall()))
        for plan, endpoint in (self.steps[index] for index in self._logins if index < progress.step):
            if plan.risk != retry.IDEMPOTENT:
                why = (
                    f"The credential that {plan.label} fetched is not stored. Set `idempotent: true` to fetch another."
                )
                return Refusal(Verdict(UNKNOWN, "interrupted", why), retry.MAYBE_APPLIED)
            try:
                answer = await self._caller.call(endpoint, plan.build(names), names, Unit([]), None)
            except RowError as error:
                raise Halt(f"a credential could not be fetched again: {self._caller.error_text(str(error))}") from None
            if isinstance(answer, Refusal):
                raise Halt(f"{plan.label} could not fetch a credential again: {answer.verdict.error}")
            names[plan.spec.name or "body"] = names.get("body")
            names.update(restored)
        return None

    def _give_key(self, unit: Unit, plan: RequestPlan) -> bool:
        """A request keeps its idempotency key exactly while it stays the same. False if it needed one that it lost."""
        progress = unit.progress
        requests = b"".join([row.request for row in unit.rows])
        covers = xxh3_128_digest(b"%d %d %b" % (progress.step, progress.round, requests))
        if progress.idempotency_key and not progress.key_covers and len(unit.rows) == progress.batch_size:
            progress = unit.progress = replace(
                progress, key_covers=covers
            )  # only its batch is known, and that is whole
        if progress.key_covers == covers:
            return True
        if progress.doubt_since is not None and plan.risk == retry.KEYED:
            return False
        unit.progress = replace(progress, idempotency_key=str(uuid.uuid4()), key_covers=covers)
        unit.intent = False  # an intent that was made ahead does not hold the key
        return True

    async def _poll(
        self, plan: RequestPlan, endpoint: Endpoint, request: Request, names: Names, unit: Unit, journal: Journal
    ) -> Reply | Refusal:
        assert plan.until is not None
        clock, policy = self._caller.clock, self._caller.policy
        deadline = clock.monotonic() + seconds(plan.spec.until_timeout)
        pause = FIRST_POLL_SECONDS
        while True:
            answer = await self._caller.call(endpoint, request, names, unit, journal)
            if isinstance(answer, Refusal):
                if answer.reply or (answer.by_rule and answer.action != retry.RETRY):
                    return answer
                return Refusal(replace(answer.verdict, outcome=UNKNOWN), retry.MAYBE_APPLIED)
            try:
                if plan.until(names):
                    return answer
            except RowError as error:
                why = self._caller.error_text(str(error))
                return Refusal(Verdict(UNKNOWN, "rule_error", why, answer.status), retry.MAYBE_APPLIED)
            if (left := deadline - clock.monotonic()) <= 0:
                why = f"{plan.label}.until was still false after {plan.spec.until_timeout} (see until_timeout)."
                return Refusal(Verdict(UNKNOWN, "poll_timeout", why, answer.status, True), retry.MAYBE_APPLIED)
            unit.patient = True
            await self._caller.wait(unit, min(pause, left))
            pause = min(pause * 1.5, max(policy.max_backoff_seconds, FIRST_POLL_SECONDS))
