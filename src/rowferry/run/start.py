"""`run` and `resume`. Starting is one path: take the lock, recover the journal's tail, compare the job, and go on."""

from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import asdict

from rowferry.core.errors import Halt, InputError, JobError
from rowferry.core.rows import FAILED, UNKNOWN
from rowferry.job.job import Job
from rowferry.run import targets
from rowferry.run.claims import Claims
from rowferry.run.edits import Edits
from rowferry.run.faults import opening
from rowferry.run.inputs import STDIN, Inputs
from rowferry.run.loaders import is_published_whole
from rowferry.run.memories import open_workspace, owner_now
from rowferry.run.options import Options
from rowferry.run.output_state import OutputState
from rowferry.run.publish_file import finish_publishing
from rowferry.run.recover import check_report, close_books, record_unknown
from rowferry.run.session import Session
from rowferry.run.status import has_live_workers, still_running
from rowferry.run.summary import Summary
from rowferry.run.takeover import undo, unread
from rowferry.run.wording import count_of_rows, for_shell, short
from rowferry.run.workspace import Workspace
from rowferry.state.answers import has_answers, proven_columns
from rowferry.state.aside import Aside
from rowferry.state.fold import Folder
from rowferry.state.ledger import Balance, opening_ledger
from rowferry.state.reading import Reading, has_moved
from rowferry.state.report import relative_to
from rowferry.state.rows import Rows
from rowferry.state.runs import Answers, Run
from rowferry.state.store import adding_lanes, saving, setting


async def start(job: Job, options: Options) -> Summary:
    if options.loader is None:
        job.need_target()
    if options.limit is not None and not job.steps:
        raise JobError(f"--limit counts rows to send, and {job.name} has no request. Narrow the input instead.")
    inputs = Inputs(job, options.stand_in)
    targets.TargetChecks(inputs).check_job()
    fingerprint = inputs.fingerprint()
    with opening() as stack:
        starter = Starter(inputs, options, open_workspace(job, options, stack), fingerprint)
        return await starter.run()


class Starter:
    def __init__(self, inputs: Inputs, options: Options, space: Workspace, input_fingerprint: str | None) -> None:
        self._inputs, self._job, self._options, self._space = inputs, inputs.job, options, space
        self._input_fingerprint = input_fingerprint
        self._now = options.services.clock.wall
        check_report(space)
        if (unaccepted := space.store.latest_run()) and not unaccepted.accepted:
            undo(space, unaccepted)
        self.latest = space.store.latest_run()
        if self.latest:
            finish_publishing(space, self.latest, self._now())

    async def run(self) -> Summary:
        latest = self.latest
        if latest is None or not self._can_go_on(latest) or await self._rereads_anew():
            return await self.begin()
        is_plain_pull = latest.reads and not latest.incremental and not self._job.steps
        stale = " What it has read is not read again; --again starts afresh." if is_plain_pull else ""
        if is_plain_pull and any(plan.leaf.database for plan in self._job.streams):
            stale = " A query that was cut short runs again from its first row; --again starts everything afresh."
        self._options.on_message(f"Continuing the unfinished run {latest.id}.{stale}")
        had_failed = self._is_stuck(latest)
        summary = await self.go_on(latest, is_resume=False)
        # A partition that fails for good must not keep the plain streams as they were when it first did.
        if had_failed and self._is_stuck(latest) and not self._options.stop.requested and self._may_read_afresh():
            self._options.on_message("Some partitions still fail, so a new run reads the others afresh.")
            return await self.begin()
        return summary

    def is_same_job(self, run: Run) -> bool:
        """Rows that were decided for an idempotent request must be decided anew for one that is not."""
        return run.job_fingerprint == self._job.identity.fingerprint and (self._job.idempotent or not run.idempotent)

    def _can_go_on(self, run: Run) -> bool:
        """Rows that cannot be compared, such as a Source's, may be any others. Only `resume` says that they are not."""
        answers = self._options.answers
        if run.finished or not self._input_fingerprint or run.input_fingerprint != self._input_fingerprint:
            return False
        if (answers.again and not run.answers.again) or (answers.reread and not run.answers.reread):
            return False
        if not self.is_same_job(run) or run.partial != self._inputs.replaced or (self._options.lanes and not run.lanes):
            return False
        return not self._has_lost_its_output(run)

    async def _rereads_anew(self) -> bool:
        """Typed again, `--reread` goes on with its run, unless it now answers a new question."""
        if not self._options.answers.reread:
            return False
        edits = await self._edits(self._options.answers)
        edits.check_going_on(is_resume=False)
        return edits.doubts_positions()

    def _has_lost_its_output(self, run: Run) -> bool:
        """A new run reads and writes such a stream whole. Where a position has moved, there is a question."""
        job, store = self._job, self._space.store
        if job.steps or not targets.is_stored(job) or targets.mode_of(job) == "append":
            return False
        if job.output_database and not has_live_workers(store, run):
            close_books(self._space, run, job, self._now())
        outputs = OutputState(self._inputs, store, run.answers)
        unmoved = [plan for plan in job.streams if not (plan.cursor.incremental and has_moved(store.db, plan.name))]
        return any(outputs.has_lost_rows_of(run, plan.name) for plan in unmoved)

    def _is_stuck(self, run: Run) -> bool:
        reading = Reading(self._space.store.db, run)
        return reading.has_failed() and not reading.has_waiting()

    def _may_read_afresh(self) -> bool:
        """Whether there are plain streams, and a second reading of them would raise no question."""
        job, inputs = self._job, self._inputs
        plain = [plan for plan in job.streams if plan.name not in inputs.positioned]
        if not plain or self._options.limit is not None or self._options.answers.again or self._options.answers.reread:
            return False
        if self._options.answers.skip_sent:
            return True
        if job.steps:
            return job.keyed or job.idempotent
        return is_published_whole(job) or bool(targets.mode_of(job)) or all(map(job.key_column, plain))

    # An unfinished run

    async def go_on(self, run: Run, is_resume: bool) -> Summary:
        job, options, space = self._job, self._options, self._space
        given = {name for name, is_given in asdict(options.answers).items() if is_given}
        if run.lanes:
            space.move_to_cluster()
        edits = await self._edits(options.answers)
        if not has_live_workers(space.store, run):
            # The job as it is now says what is in doubt: the user may have declared a request idempotent since.
            record_unknown(space.store, job.risks, self._now())
        renew = not is_resume and self._inputs.renews
        read = renew or not Reading(space.store.db, run).is_done()
        if read or options.retry or run.has_output or run.risks != job.risks:
            Folder(space.store, run).fold_journal()
        only_retries = run.finished and bool(options.retry)
        if not only_retries:
            edits.check_going_on(is_resume)
        run.answers = Answers(**{name: is_given or name in given for name, is_given in asdict(run.answers).items()})
        run.resumed, run.risks = True, job.risks
        accepting = edits.account.accepting(is_vouched=is_resume or options.answers.keep_state)
        accepting += [] if only_retries else edits.accepting_sources()
        space.store.write([*accepting, setting("owner", owner_now(job, space, self._now()))])
        return await self._execute(run, Edits(self._inputs, space, run.answers), read, renew)

    # A new run

    async def begin(self, only_retries: bool = False) -> Summary:
        job, options, space, previous = self._job, self._options, self._space, self.latest
        if previous:
            if has_live_workers(space.store, previous):
                raise still_running(previous)
            close_books(space, previous, job, self._now())
        if options.lanes:
            space.move_to_cluster()
            space.store.write(adding_lanes(options.lanes))
        edits = await self._edits(options.answers)
        number = previous.number + 1 if previous else 1
        if only_retries:
            if question := edits.keys.question(space.command):
                raise question
        else:
            self._check_claims()  # first, as its answer, --again, settles every other question
            edits.check()
            self._check_second_loads(edits, number)
        run = self._new_run(number, edits, only_retries)
        space.place_directory(run, options.output_dir)
        opening_balance = Balance(place=space.store.journal_end())
        space.store.write(
            [saving(run), opening_ledger(run, opening_balance), ("UPDATE counters SET next = 1 WHERE lane = -1", ())]
        )
        self._remark_on_earlier_rows(run)
        self._remark_on_new_columns(run)
        return await self._execute(run, edits, read=not only_retries, renew=False)

    def _written_streams(self) -> list[str]:
        """A connector's are checked when it has named them."""
        is_known = targets.is_stored(self._job) and not (self._options.loader or self._inputs.has_connector)
        return [plan.name for plan in self._job.streams] if is_known else []

    def _check_claims(self) -> None:
        for stream in self._written_streams():
            Claims(self._job, self._space, self._options.answers).check(stream)

    def _check_second_loads(self, edits: Edits, number: int) -> None:
        is_same_file = self.latest is not None and self.latest.input_fingerprint == self._input_fingerprint
        for stream in self._written_streams():
            if not edits.goes_on_from_position(stream):
                edits.outputs.check_first_load(stream)
            edits.outputs.check_second_load(stream, stream in self._inputs.positioned, number, is_same_file)

    def _new_run(self, number: int, edits: Edits, only_retries: bool) -> Run:
        job, inputs, options, space = self._job, self._inputs, self._options, self._space
        now, file, output = self._now(), inputs.stand_in.file, job.spec.output
        seqs = space.store.next_seqs()
        return Run(
            number=number,
            id=options.services.run_id(now),
            created_at=now,
            directory="",
            input_file=file if file in (None, STDIN) else relative_to(Path(file), space.folder),
            answers=options.answers,
            job_fingerprint=job.identity.fingerprint,
            input_fingerprint=None if only_retries else self._input_fingerprint,
            risks=job.risks,
            prefixes=edits.keys.prefixes,
            reads=not inputs.whole and not only_retries,
            partial=inputs.replaced or only_retries,
            only_retries=only_retries,
            incremental=[] if only_retries else inputs.positioned,
            names_streams=job.has_streams,
            has_output=bool(job.steps and output),
            keeps_input=bool(job.steps and output and output.keep_input),
            appends_output=targets.mode_of(job) == "append",
            updates_output=bool(job.keyed if job.output_database else targets.mode_of(job) != "append"),
            lanes=options.lanes,
            again_since=self._again_since(number, edits, only_retries),
            is_rerun=self.latest is not None,
            numbered_before=seqs.pop(-1),
            first_seqs=seqs,
            until=now if only_retries else None,
        )

    def _again_since(self, number: int, edits: Edits, only_retries: bool) -> int:
        """`--again` holds until a run has got through the input. It starts over only for a new recipient."""
        typed_now = number if self._options.answers.again else 0
        if only_retries or self._inputs.stand_in.file or (typed_now and edits.may_have_new_recipient()):
            return typed_now
        previous = self.latest
        while previous and (previous.input_file or previous.only_retries):  # corrections made on the way
            previous = self._space.store.run_numbered(previous.number - 1)
        if previous and previous.again_since and not previous.finished and not self._is_stuck(previous):
            return previous.again_since
        return typed_now

    def _remark_on_new_columns(self, run: Run) -> None:
        job, store = self._job, self._space.store
        if not job.reply_columns or job.idempotent or run.answers.again or has_answers(store.db):
            return
        proven = proven_columns(store)
        new = [name for name in job.reply_columns if job.column_id(name) not in proven]
        if new and Rows(store.db).has_applied():
            self._options.on_message(
                f"output.columns.{new[0]} is new or changed. Rows that earlier runs sent will not get it, as their "
                "replies were not kept. A job of GET requests can look them up."
            )

    def _remark_on_earlier_rows(self, run: Run) -> None:
        """A position has moved past these rows, so no run will bring them up by itself."""
        if not run.incremental or run.answers.again or (run.answers.reread and not self._job.steps):
            return
        job = for_shell(short(self._job.path)) if self._job.path else "JOB"
        counts = Aside(self._space.store.db).counts()
        if failed := counts.get(FAILED):
            step = f"resume {job} --retry failed" if self._job.steps else f"run {job} --reread"
            self._options.on_message(f"Earlier runs left {count_of_rows(failed, 'failed')}: rowferry {step}")
        if unknown := counts.get(UNKNOWN):
            self._options.on_message(
                f"Earlier runs left {count_of_rows(unknown, 'unknown')}: rowferry export {job} --only unknown"
            )

    # Both

    async def _edits(self, answers: Answers) -> Edits:
        edits = Edits(self._inputs, self._space, answers)
        if edits.has_other_config():
            from rowferry.run.connector import secret_places

            edits.secret_places = await secret_places(self._job, self._space.vault)
        return edits

    async def _execute(self, run: Run, edits: Edits, read: bool, renew: bool) -> Summary:
        kind = self._options.cluster_session if run.lanes else Session
        if kind is None:
            raise JobError("This run is on a cluster. Go on with it from the command: `rowferry resume`.")
        pointed_at = self._space.pointed_at()
        try:
            with ExitStack() as stack:
                session: Session = kind(self._inputs, self._options, run, self._space, edits, stack)
                return await session.execute(read, renew)
        except (InputError, JobError) as error:
            if self._refuse(run, str(error)):
                self._space.point_back(pointed_at, self.latest)
            raise

    def _refuse(self, run: Run, why: str) -> bool:
        """Whether it leaves no trace. A run that has delivered rows is halted instead, and can be resumed."""
        space, store = self._space, self._space.store
        has_delivered = run.cleared and (
            run.resumed or any(entry.results or entry.loaded for _, entry in store.entries({}))
        )
        if run.accepted and not has_delivered:
            unread(store, run)
        is_needed = run.accepted and (store.spooled_streams() or (self.latest and not self.latest.finished))
        if not (has_delivered or is_needed):
            undo(space, run)
            return True
        run.state, run.halt_reason = "halted", why
        with suppress(OSError):
            store.write([saving(run)])
            space.write_label(run)
        if has_delivered:
            raise Halt(why) from None
        return False
