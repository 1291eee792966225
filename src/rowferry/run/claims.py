"""Which job an output belongs to. Two jobs that wrote to one would replace or lose each other's rows."""

from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

import msgspec

from rowferry.core.errors import RowferryError, asking, damaged
from rowferry.job.document import Document
from rowferry.job.job import Job
from rowferry.job.outline import digest
from rowferry.run import targets
from rowferry.run.workspace import Workspace, open_here
from rowferry.state.database import Statement
from rowferry.state.facets import Claim, Written
from rowferry.state.runs import Answers
from rowferry.state.store import setting

TURN_SECONDS = 600


class Claims:
    def __init__(self, job: Job, space: Workspace, answers: Answers) -> None:
        self._job, self._space, self._answers = job, space, answers
        self._home, self._name = space.home, space.memory.name
        self._appends = targets.mode_of(job) == "append"
        self._applies = targets.is_stored(job)

    def turn(self, stream: str) -> AbstractContextManager[None]:
        """While it is held, no other job of the home changes the stream's output or its claim."""
        return self._home.lock(self._key(stream), TURN_SECONDS)

    def check(self, stream: str) -> None:
        claim = self._read(stream) if self._applies else None
        if claim is None or claim.store_id == self._space.store.id or self._answers.again:
            return
        if not self._is_anothers(claim):
            self._check_own_other(claim, stream)
            return
        if self._appends and _says_append(claim):
            return
        if not self._home.is_locked(claim.job) and not targets.has_rows(self._job, stream):
            return
        target = self._job.target_of(stream)
        raise asking(
            f"Another job, {claim.job}, last wrote to {target}, so each would replace or spoil the other's rows.",
            {
                "another output": "give this job a file or a table of its own",
                "output.mode: append": "in both jobs, if both are meant to add to it",
                f"{self._space.command} --again": self._takeover(),
            },
        )

    def _check_own_other(self, claim: Claim, stream: str) -> None:
        """The job wrote it under its memory for another host or account. Only a stream that adds would mix them."""
        job = self._job
        adds = not job.steps and not self._appends and job.plan_of(stream).leaf.spec.incremental is not None
        if claim.store_id and adds and targets.has_rows(job, stream):
            raise asking(
                f"{job.target_of(stream)} holds what this job read from another host or account.",
                {
                    "another output": "give each a file or a table of its own, as with {{ env.NAME }} in its name",
                    "output.mode: append": "in the job, if all are meant to go into it",
                    f"{self._space.command} --again": self._takeover(),
                },
            )

    def _takeover(self) -> str:
        return "take it over" if self._job.output_database else "take it over; the file is moved aside"

    def take(self, stream: str) -> None:
        if not self._applies:
            return
        path = self._job.path
        ours = Claim(self._name, self._space.store.id, str(path) if path else None, self._appends)
        with self.turn(stream):
            self.check(stream)
            claim = self._read(stream)
            if self._must_move_aside(claim):
                self._space.store.write([self._disowning(stream)])
            if claim != ours:
                self._home.write_shared(self._key(stream), msgspec.json.encode(ours))

    def give_up(self, stream: str) -> None:
        """The memory is being reset, so the next run would add every row to the file again."""
        claim = self._read(stream) if self._applies else None
        if claim and claim.job == self._name:
            claim.store_id = ""
            self._home.write_shared(self._key(stream), msgspec.json.encode(claim))

    def _is_anothers(self, claim: Claim) -> bool:
        """A memory that has been moved to this job brings its claims along."""
        if claim.job == self._name:
            return False
        for memory in self._home.memories():  # those for its other hosts and accounts
            if memory.name == self._name and memory != self._space.memory:
                with closing(open_here(self._home, memory, has_lock=True)) as store:
                    if store.id == claim.store_id:
                        return False
        return True

    def _must_move_aside(self, claim: Claim | None) -> bool:
        if self._appends or not targets.is_file(self._job):
            return False
        if claim is None:  # a new memory cannot write again the ids that are in a file from before it
            return bool(self._job.steps) and self._space.store.latest_accepted_run() is None
        if claim.store_id == self._space.store.id:
            return False
        if not claim.store_id:
            return bool(self._job.steps) or any(plan.cursor.incremental for plan in self._job.streams)
        return self._answers.again

    def _disowning(self, stream: str) -> Statement:
        return setting(f"file {self._job.target_of(stream)}", Written(is_foreign=True))

    def _key(self, stream: str) -> str:
        return f"output-{digest(targets.shared_target_of(self._job, stream))[:16]}"

    def _read(self, stream: str) -> Claim | None:
        stored = self._home.read_shared(self._key(stream))
        try:
            return msgspec.json.decode(stored, type=Claim) if stored else None
        except msgspec.DecodeError as error:
            raise damaged(f"{self._key(stream)} in {self._home.label}", error) from None


def _says_append(claim: Claim) -> bool:
    """The other job's file has the last word: it may have been edited since that job ran."""
    if claim.job_file:
        with suppress(RowferryError):
            output = Document.read(Path(claim.job_file)).to_spec().output
            return output is not None and output.mode == "append"
    return claim.appends
