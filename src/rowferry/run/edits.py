"""What has changed since the last run, and what that means: go on, forget something, or ask.

The rule of doubt: where only one reading of a change is safe, take it. Where the readings differ in what is lost or
doubled, stop before any harm, and give the way to go on for each. An answer is given once, as `accepting` then stores
the job as it is. A facet that the store lacks is taken on with no question.
"""

from collections.abc import Collection, Iterator

from rowferry.core.errors import Question, asking, together
from rowferry.core.known import KEYLESS
from rowferry.job.inputs import StreamPlan
from rowferry.job.outline import Value, digest
from rowferry.run import changes, targets
from rowferry.run.accounts import Account, other_account
from rowferry.run.changes import Values
from rowferry.run.inputs import Inputs
from rowferry.run.keys import Keys
from rowferry.run.output_state import OutputState
from rowferry.run.workspace import Workspace
from rowferry.state.database import Statement
from rowferry.state.facets import Deferred, Restart, Source
from rowferry.state.reading import forgetting_positions, has_moved, has_positions
from rowferry.state.rows import Rows
from rowferry.state.runs import Answers
from rowferry.state.store import setting
from rowferry.template.place import dotted

_TO_REQUESTS = {"request": Value("", "", {}, "requests")}


class Edits:
    def __init__(self, inputs: Inputs, space: Workspace, answers: Answers) -> None:
        self._inputs, self._job, self._answers = inputs, inputs.job, answers
        self._store, self._command = space.store, space.command
        self._rows = Rows(space.store.db)
        self.keys = Keys(self._job, self._store)
        self.account = Account(self._job, self._store)
        self.outputs = OutputState(inputs, space.store, answers, space.command)
        self.secret_places: Collection[str] = ()
        """Those that a connector's spec marks."""
        self._sources = self._store.facets("source ", Source)
        self._moved = [name for name in inputs.positioned if has_moved(self._store.db, name)]
        self._doubted: set[str] = set()
        """The streams that a question was about."""
        self._open: list[Question] = []

    # Questions

    def check(self) -> None:
        """For a new run."""
        if self._answers.again:
            return
        would_skip_rows = self._would_skip_rows()
        self._check_account(would_skip_rows)
        self._note(self.keys.question(self._command))
        self._check_stream_names()
        self._check_spool()
        for plan in self._job.streams:
            self._check_source(plan)
            self._check_target(plan)
        # The rows behind a position are not read, so they would be skipped without being counted.
        skips_unread = self._moved and not self._answers.reread
        if self._job.steps and skips_unread:
            self._note(self._request_question())
        if self._job.steps and self._open and would_skip_rows:
            self._note(self.question_for_skipping(sent_in_run=0))
        self._raise_open()

    def check_going_on(self, is_resume: bool) -> None:
        """For an unfinished run of the same job. To type `resume` is to say that the account is the same."""
        if not is_resume:
            self._check_account(would_skip_rows=True)
        for plan in self._job.streams:
            self._check_source(plan, is_resume)
            self._check_target(plan)
        self._raise_open()

    def _note(self, question: Question | None) -> None:
        if question:
            self._open.append(question)

    def _raise_open(self) -> None:
        if self._open:
            raise together(self._open)

    def _check_account(self, would_skip_rows: bool) -> None:
        if self.account.is_in_doubt and (would_skip_rows or self._moved) and not self._answers.keep_state:
            self._note(other_account(self._command, bool(self._job.steps)))

    def question_for_skipping(self, sent_in_run: int) -> Question | None:
        """To be raised if a row of that run turns out to be skipped as applied: the recipient may be another now."""
        if self._answers.keep_state or self._answers.again:
            return None
        deferred = self._store.facet("deferred", Deferred)
        if deferred and sent_in_run < deferred.before_run:
            return self._request_question() or Question(deferred.question)
        return self._request_question()

    def may_have_new_recipient(self) -> bool:
        return self._request_question() is not None

    def _request_question(self) -> Question | None:
        old, new = self._store.facet("request", Values), self._request_values()
        if old is None or self._answers.keep_state:
            return None
        names = changes.changed_env(old, new)
        # A step that is added or removed brings or takes its headers, and changes no other step's recipient.
        kept_steps = {_step_of(place) for place in old} & {_step_of(place) for place in new}
        places = [
            place
            for place in changes.changed_places(old, new)
            if _step_of(place) in kept_steps
            and (".headers." in f".{place}" or any(name in names for name in new.get(place, _NO_VALUE).env))
        ]
        if not places:
            return None
        answers = {
            f"{self._command} --keep-state": "it is the same recipient, which has those rows",
            f"{self._command} --again": "it is another: send them all",
        }
        seen = "The request has changed, and rows that earlier runs sent would not be sent with it."
        return asking(f"{seen}\n{changes.in_words(old, new, places)}", answers | _varies(names))

    def doubts_positions(self) -> bool:
        """After a check: whether an answer was needed for some stream."""
        return bool(self._doubted)

    def has_other_config(self) -> bool:
        plan = self._job.streams[0]
        return self._inputs.has_connector and bool(self._changed_in_source(plan))

    def _would_skip_rows(self) -> bool:
        if not self._job.idempotent and self._rows.has_applied():
            return True
        return any(map(self._rows.has_sent, self.keys.prefixes.values()))

    def _check_stream_names(self) -> None:
        """A stream under a new name would start from nothing."""
        earlier = self._store.facet("streams", list[str]) or []
        names = [plan.name for plan in self._job.streams]
        new = [name for name in names if name not in earlier]
        for gone in (name for name in earlier if new and name not in names):
            if self._would_repeat(gone, new):
                question = asking(
                    f"Earlier runs remembered their rows under the stream '{gone}'. If '{new[0]}' is its new name, "
                    "they would all be delivered again.",
                    {
                        "its old name": "put it back; or add the new stream in one run and drop this in the next",
                        f"{self._command} --again": "deliver them all once more",
                    },
                )
                self._note(question)

    def _would_repeat(self, gone: str, new: list[str]) -> bool:
        had_positions = has_moved(self._store.db, gone)
        if not self._job.steps:
            return had_positions and any(self.outputs.would_add_to(name, gone) for name in new)
        if self._job.idempotent:
            return False
        return self.keys.has_applied(gone) or (had_positions and self._rows.has_applied(KEYLESS))

    def _check_spool(self) -> None:
        """Rows that a position has passed exist only in the spool, so they must be able to go on in this job."""
        previous = self._store.latest_accepted_run()
        if previous is None or previous.finished or not previous.incremental:
            return
        spooled = self._store.spooled_streams()
        # A connector's streams are spooled under their own names, and its position under its input's.
        names = [
            name
            for name in previous.incremental
            if name in spooled or (spooled and previous.names_streams and name == "input")
        ]
        for name in names:
            why = self._why_stranded(name, bool(previous.risks))
            if why is None:
                continue
            self._doubted.add(name)
            if self._inputs.replaced or not self._answers.reread:
                answers = {"rowferry resume": "with the job as it was, to deliver them first"}
                if not self._inputs.replaced:
                    answers[f"{self._command} --reread"] = "drop them, and read the stream from its start"
                seen = f"The run {previous.id} has pulled rows that it has not delivered, and {why}."
                self._note(asking(seen, answers))

    def _why_stranded(self, stream: str, was_sending: bool) -> str | None:
        job, source = self._job, self._sources.get(stream)
        if self._inputs.replaced:
            return "this run is given other rows"
        if stream not in [plan.name for plan in job.streams]:
            return f"the job no longer has their stream, '{stream}'"
        if stream not in self._inputs.positioned:
            return None  # it is read whole now
        if was_sending != bool(job.steps):
            return "they were not meant for the target that the job has now"
        kept = source.context if source else []
        for path in sorted(job.row_context(job.plan_of(stream))):
            if path not in kept and path[:1] not in kept:
                return f"the job now needs `{'.'.join(path)}` for them, which they have not kept"
        return None

    def _check_source(self, plan: StreamPlan, is_resume: bool = False) -> None:
        old, new = self._sources.get(plan.name), self._source_of(plan)
        if old is None or plan.name not in self._moved:
            return
        below = f"{dotted(plan.leaf.place)}."
        changed = self._changed_in_source(plan)
        places = [place for place in changed if below + place not in self.secret_places]
        is_same_account = is_resume or self._answers.keep_state or self._job.state.account
        if len(places) < len(changed) and not is_same_account:
            self._note(other_account(self._command, bool(self._job.steps)))
        if old.parents != new.parents:
            seen = f"{self._name(plan)} now tells its parents apart in another way, so it cannot find their positions."
            self._ask(plan, seen, keeping=None)
        elif places:
            seen = f"{self._name(plan)} reads something else than its position was kept for."
            more = _varies(changes.changed_env(old.values, new.values))
            keeping = "go on from the position; any older rows that it now selects never arrive"
            self._ask(plan, f"{seen}\n{changes.in_words(old.values, new.values, places, below)}", keeping, more)

    def _check_target(self, plan: StreamPlan) -> None:
        """The rows behind a position are in the output, or nowhere."""
        if targets.mode_of(self._job) == "append" or not has_moved(self._store.db, plan.name):
            self._check_plain_file(plan)
            return
        old, new = self._sources.get(plan.name), self._source_of(plan)
        if not plan.cursor.incremental:
            return
        more = {} if self._job.steps else {"output.mode: append": "in the job, if something takes the rows away"}
        keeping = "go on from the position, without the earlier rows"
        if old and (places := changes.changed_places(old.target, new.target)):
            seen = f"{self._name(plan)} reads only what is new, and its earlier rows went elsewhere."
            more |= _varies(changes.changed_env(old.target, new.target))
            self._ask(plan, f"{seen}\n{changes.in_words(old.target, new.target, places)}", keeping, more)
        elif loss := self.outputs.loss(plan):
            self._ask(plan, f"{self._name(plan)} reads only what is new, and {loss}.", keeping, more)

    def _check_plain_file(self, plan: StreamPlan) -> None:
        """A stream that becomes incremental from a `start` reads some of the rows that its file has, or none."""
        incremental = plan.leaf.spec.incremental
        if (
            incremental
            and incremental.start is not None
            and not self._inputs.replaced
            and self.outputs.has_plain_rows(plan)
        ):
            target = self._job.target_of(plan.name)
            seen = f"{self._name(plan)} is now incremental from a `start`, and {target} holds its last whole read."
            self._ask(plan, seen, "add to the file; any rows in it from `start` on will be there twice")

    def _ask(self, plan: StreamPlan, seen: str, keeping: str | None, more: dict[str, str] | None = None) -> None:
        self._doubted.add(plan.name)
        if (self._answers.reread and not self._inputs.replaced) or (keeping and self._answers.keep_state):
            return
        appends = not self._job.steps and targets.mode_of(self._job) == "append"
        effect = "with `mode: append`, its rows are added again" if appends else "nothing that was delivered is doubled"
        answers = {f"{self._command} --reread": f"read it from its start; {effect}"}
        if keeping:
            answers[f"{self._command} --keep-state"] = keeping
        self._note(asking(seen, answers | (more or {})))

    # What follows

    def restarted(self) -> list[str]:
        """The streams whose positions are to be forgotten."""
        job, inputs = self._job, self._inputs
        if inputs.replaced:
            return []
        plain = [plan.name for plan in job.streams if plan.name not in inputs.positioned]
        if self._answers.again or (self._answers.reread and not self._doubted):
            return [*plain, *inputs.positioned, *self._sources]
        if not self._answers.reread:
            return plain
        return [*plain, *self._doubted, *self.outputs.sharing_a_file(self._doubted)]

    def goes_on_from_position(self, stream: str) -> bool:
        return stream in self._moved and stream not in self.restarted()

    def touches_positions(self) -> bool:
        """Whether this run will move or forget any."""
        if self._inputs.replaced:
            return False
        return any(plan.cursor.incremental or has_positions(self._store.db, plan.name) for plan in self._job.streams)

    def has_same_source(self, stream: str) -> bool:
        return not self._changed_in_source(self._job.plan_of(stream))

    def accepting(self, run: int) -> Iterator[Statement]:
        """For a new run. The request is accepted later, when its rows have been read."""
        job, inputs, restarted = self._job, self._inputs, self.restarted()
        if self.account.is_in_doubt and not self._answers.keep_state:
            yield from self._deferring(other_account(self._command, sends=True), run)
        is_unbound = self._answers.again or not (self._moved or self._would_skip_rows())
        yield from self.account.accepting(self._answers.keep_state, alone=is_unbound)
        yield from self.keys.accepting(self._answers.again, rereads=not inputs.replaced and not self._moved)
        if not job.idempotent or not self._rows.has_applied():
            yield setting("streams", [plan.name for plan in job.streams])
        if inputs.replaced:
            return
        yield from self.accepting_sources()
        for plan in job.streams:
            if plan.name not in inputs.positioned:
                yield setting(f"restart {plan.name}", None)
            elif plan.name in restarted or plan.name not in self._moved:
                skips = self._answers.reread or self._answers.skip_sent
                keeps_file = self._answers.keep_state and plan.name in self._doubted and plan.name not in restarted
                yield setting(f"restart {plan.name}", Restart(run, skips, keeps_file))
        yield from forgetting_positions(restarted)

    def accepting_sources(self) -> Iterator[Statement]:
        for plan in () if self._inputs.replaced else self._job.streams:
            yield setting(f"source {plan.name}", self._source_of(plan))
            if plan.name in self._doubted:
                yield from self.outputs.accepting_loss(plan)

    def accepting_request(self, run: int) -> Iterator[Statement]:
        if self._answers.keep_state:
            yield setting("deferred", None)
        elif question := self._request_question():
            yield from self._deferring(question, run)
        yield setting("request", self._request_values())

    def _deferring(self, question: Question, run: int) -> list[Statement]:
        """This run skips no row that the former recipient had, but a later one may."""
        return [setting("deferred", Deferred(run, str(question)))] if self._rows.has_applied() else []

    def _request_values(self) -> Values:
        values = changes.for_storing(self._job.identity.request_values, self._job, self._store.id)
        return {place.replace("steps[0].", "request."): value for place, value in values.items()}

    def _changed_in_source(self, plan: StreamPlan) -> list[str]:
        old = self._sources.get(plan.name)
        return changes.changed_places(old.values, self._source_of(plan).values) if old else []

    def _source_of(self, plan: StreamPlan) -> Source:
        job, salt = self._job, self._store.id
        values = changes.for_storing(job.identity.sources[plan.name].values, job, salt, f"{dotted(plan.leaf.place)}.")
        target = _TO_REQUESTS if job.steps else changes.for_storing(job.identity.target.values, job, salt)
        return Source(values, target, _parents_of(plan), sorted(job.row_context(plan)))

    def _name(self, plan: StreamPlan) -> str:
        return f"The stream '{plan.name}'" if self._job.spec.input.streams else "The job"


_NO_VALUE = Value("", "", {}, "")


def _step_of(place: str) -> str:
    return place.partition(".")[0]


def _parents_of(plan: StreamPlan) -> str:
    depth = len(plan.levels) + (plan.listed is not None)
    lister = plan.levels[-2] if len(plan.levels) > 1 else None
    if lister and lister.key_expression:
        return digest([depth, lister.key_expression.text, lister.parent_identity])
    return digest([depth, plan.leaf.parent_identity])


def _varies(names: list[str]) -> dict[str, str]:
    if not names:
        return {}
    return {f"state: {{varies: [{', '.join(names)}]}}": "in the job, if that changes from run to run"}
