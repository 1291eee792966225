"""One seed's story: a user gives commands until the job is done, and the promises are checked after each."""

import json
import os
import shutil
import sqlite3
import tempfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random

from rowferry.core.errors import Halt, StaleOwner
from rowferry.core.recovery import INTERRUPTED
from rowferry.core.rows import NO_HISTORY
from rowferry.run.export import Standings
from rowferry.run.resume import resume
from rowferry.run.start import start
from rowferry.run.summary import Summary
from rowferry.run.workspace import Workspace
from rowferry.state.home import HOME
from rowferry.state.reading import Reading
from rowferry.state.runs import Answers
from rowferry.state.store import Store
from simulation.machine import Disk, Process, installed, journal_of
from simulation.scenario import BATCH_SIZE, INCREMENTAL, Command, draw, job_for
from simulation.servers import Network
from simulation.world import Broken, World

MAX_STEPS = 5000
FINISHED = ("completed", "completed_with_failures")


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Broken(fault)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as name:
        yield Path(name)


def empty(folder: Path) -> None:
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def output_rows(folder: Path, kind: str) -> list[dict]:
    """Of out.jsonl, or of the table `items` in out.db."""
    path = folder / ("out.jsonl" if kind == "file" else "out.db")
    if not path.exists():
        return []
    if kind == "file":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    with closing(sqlite3.connect(path)) as db:
        db.row_factory = sqlite3.Row
        has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'items'").fetchone()
        return [dict(row) for row in db.execute("SELECT * FROM items")] if has_table else []


class Trial:
    def __init__(self, seed: int, folder: Path, crash_at: int | None = None) -> None:
        """With `crash_at`, one of the seed's commands crashes at that step, in place of its own mishap."""
        random = Random(f"scenario {seed}")
        self.seed, self.crash_at, self.scenario = seed, crash_at, draw(random)
        self.commands = [command for commands in self.scenario.rounds for command in commands]
        self.swept = random.choice(self.commands)
        if crash_at:
            self.swept.mishap, self.swept.at = "crash", crash_at
        self.struck: list[Command] = []
        self.world = World(seed)
        self._folder, self._shape = folder, self.scenario.shape
        self._disk = Disk(self.world, self.scenario.sync_seconds)
        self._network = Network(self.world, self.scenario)
        self._source, self._target = self._network.source, self._network.target
        self._run: Path | None = None
        self._may_resume = False
        self._overlapped: set[Path] = set()
        self._standing: dict[int, str] = {}
        """The rows that the job gives as failed or unknown."""
        self._once_reported: set[int] = set()
        self._taken_in: dict[int, int] = {}

    def story(self) -> str:
        return "\n".join([str(self.scenario), *(f"{at:9.4f} {text}" for at, text in self.world.events)])

    def play(self) -> "Trial":
        try:
            with installed(self._disk, self.scenario.block_rows):
                try:
                    self._play()
                finally:
                    for loop in self.world.loops[1:]:
                        loop.die()
                        loop.close()
        except Exception as error:
            replay = f"--seed {self.seed}" + f" --crash-at {self.crash_at}" * bool(self.crash_at)
            raise Broken(f"{error if isinstance(error, Broken) else repr(error)} (replay with {replay})") from error
        finally:
            empty(self._folder)
        return self

    def _play(self) -> None:
        source, random, is_incremental = self._source, self.world.random, self._shape.source in INCREMENTAL
        source.grow(self.scenario.rows, seconds_ago=8)
        if self._shape.source == "file":
            (self._folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in source.rows))
        for number, commands in enumerate(self.scenario.rounds):
            source.grow(random.randint(0, 6) if number else 0)
            self._network.trouble_share = self.scenario.trouble_share
            for command in commands:
                if is_incremental:  # rows also arrive while it reads
                    self._network.loop.call_later(random.random() * 5 * self.scenario.latency_seconds, source.grow, 2)
                source.broken_part = command.broken_part
                source.token_age += random.random() < 0.3
                summary = self._give(command)
            self._network.trouble_share, source.broken_part = 0, None
            if not (summary and summary.state in FINISHED):
                summary = self._give(Command(random.choice(["run", "resume"])))
            require(summary and summary.state in FINISHED, f"a calm command does not finish the run: {summary}")
            if not is_incremental:
                taken_in = summary.input_total - summary.dropped
                require(taken_in == len(source.rows), f"lost or doubled: it took in {taken_in}")
        if is_incremental:
            self._give(Command())
            total = sum(self._taken_in.values())
            require(total == len(source.rows), f"lost or doubled: it took in {total} rows of {len(source.rows)}")
        if self._shape.sends:
            self._check_none_lost()
        self._check_output_is_whole()

    def _give(self, command: Command) -> Summary | None:
        """None if the command did not live to give a summary."""
        if command.verb == "resume" and "unknown" in command.retry:
            for row in (row for row, outcome in self._standing.items() if outcome == "unknown"):
                self._target.excuse(row)
        self._network.answered_at.clear()
        processes = [self._start(command)]
        self.world.run(until=lambda: all(process.has_ended() for process in self.world.loops[1:]))
        processes += self.world.loops[2:]
        summaries = list(map(self._end, processes))
        self.world.run(self.world.random.uniform(1, 2))
        mishap = command.mishap if processes[0].struck else None
        if self._run:
            if len(processes) > 1:  # a lock guards this file, and the simulation has none
                (self._run / "results.jsonl").unlink(missing_ok=True)
                self._overlapped.add(self._run)
            if mishap == "crash":
                self._disk.lose_power(self._run / "results.jsonl")
            self._inspect(None if len(processes) > 1 else summaries[0], mishap)
        return None if len(processes) > 1 else summaries[0]

    def _start(self, command: Command) -> Process:
        def on_start(session) -> None:
            self._run, process.started = session.directory.path, True
            self.world.log(f"in the run {session.run.number}")

        self.world.log(str(command))
        process = Process(self.world, command.at, command.mishap and partial(self._strike, command))
        options = process.options(self._disk, self._network, concurrency=self.scenario.concurrency, on_start=on_start)
        options.limit, options.answers = command.limit, Answers(skip_sent=True)
        job = job_for(self._shape, self._folder)
        if command.verb == "resume" and self._may_resume:
            options.retry = command.retry
            process.start(resume(job, options))
        else:
            process.start(start(job, options))
        return process

    def _strike(self, command: Command, process: Process) -> None:
        self.world.log(f"{command.mishap}!")
        self.struck.append(command)
        match command.mishap:
            case "crash":
                process.die()
            case "stop":
                process.stop.request()
            case "force":
                process.stop.force()
            case "full disk":
                process.disk_full = True
            case "takeover" if process.started:
                process.frozen = process.stale = self._may_resume = True
                self._start(Command("resume"))
                self.world.run(self.world.random.choice([0.01, 0.1, 1]))
                self.world.log("the old owner wakes")
                process.frozen = False

    def _end(self, process: Process) -> Summary | None:
        process.close()
        self._may_resume = process.started  # else it may have begun a run that it never named
        if process.dead:
            return None
        error = process.main.exception()
        if (process.stale and isinstance(error, StaleOwner | Halt)) or (process.disk_full and isinstance(error, Halt)):
            return None
        summary = process.main.result()
        self.world.log(f"ends {summary.state} {summary.halt_reason or ''}")
        return summary

    def _inspect(self, summary: Summary | None, mishap: str | None) -> None:
        home = self._disk.home(self._folder / HOME)
        [memory] = home.memories()
        space = Workspace(home, memory, Store(home.open(memory)), self._folder, None)
        store, run = space.store, space.store.latest_run()
        doubled = [row for row, count in Counter(self._landed()).items() if count > 1]
        require(not doubled, f"in the output twice: rows {doubled}")
        if run is None:
            return
        totals = Reading(store.db, run).totals()
        results = [result for entry in journal_of(store.db, run.number) for result in entry.results]
        retried = [*results, *(row for _, rows in store.pending(run.risks) for row in rows if run.risks)]
        brought = {(row.number, row.history.from_run) for row in retried if row.history and row.history.from_run}
        self._taken_in[run.number] = totals.records - len(brought)
        if not self._shape.sends:
            return
        with closing(Standings(space, {"failed", "unknown"})) as standings:
            troubled = list(standings)
        standing = {json.loads(row.data)["id"]: row.outcome for row in troubled}
        before, self._standing = self._standing, standing
        self._once_reported.update(standing)
        self.world.log(f"failed or unknown: {standing}")
        require(len(standing) == len(troubled), "accounts: a row is exported twice")

        interrupted = [json.loads(row.data)["id"] for row in troubled if row.verdict == INTERRUPTED]
        new = [row for row in interrupted if before.get(row) != "unknown"]
        # A row that can safely go on is not unknown, unless it would otherwise still stand as failed.
        is_risky = self._shape.risk == "unsafe" and mishap not in (None, "stop")
        require(is_risky or all(before.get(row) == "failed" for row in new), f"needlessly unknown: {new}")
        require(len(new) <= self._most_unknown(mishap), f"too many unknown: {new} after {mishap}")

        # An idempotent request that runs out of attempts fails, even if one of them was applied.
        for row, outcome in standing.items() if self._shape.risk != "idempotent" else ():
            is_applied = (row, self._shape.effects[-1]) in self._target.unexcused
            require(outcome != "failed" or not is_applied, f"failed, yet applied: row {row}")

        outcomes: dict[tuple[int, str | None], str] = {}
        for result in results:
            history = result.history or NO_HISTORY
            row = (result.number, history.from_run)
            require(history.previous or row not in outcomes, f"accounts: two results for row {row}")
            outcomes[row] = result.outcome
            if result.outcome == "succeeded" and self._shape.source == "file":
                require(self._is_applied(result.number), f"succeeded, yet not applied: row {result.number}")
        if summary:
            exported = Counter(row.outcome for row in troubled if row.run == run.number)
            recorded = Counter(outcomes.values()) + Counter(skipped=totals.unchanged)
            self._check_accounts(summary, recorded, exported)
            waiting = [row.number for _, rows in store.pending(run.risks) for row in rows]
            require(summary.state not in FINISHED or not waiting, f"accounts: it finished with rows {waiting} waiting")
        if summary and self._run not in self._overlapped and mishap != "full disk":
            lines = [json.loads(line) for line in space.directory_of(run).results.read_bytes().splitlines()]
            listed = [each for each in results if not (each.verdict and each.verdict.classification == "already_sent")]
            is_same = [(x["row_number"], x["outcome"]) for x in lines] == [(x.number, x.outcome) for x in listed]
            require(is_same, "accounts: results.jsonl is not the journal")

    def _check_accounts(self, summary: Summary, recorded: Counter, exported: Counter) -> None:
        given = {name: getattr(summary, name) for name in ("succeeded", "failed", "unknown", "skipped")}
        require(+Counter(given) == recorded, f"accounts: the summary has {given}, the journal {recorded}")
        left = summary.input_total - summary.dropped - recorded.total()
        require(summary.unprocessed == left >= 0, f"accounts: {summary.unprocessed} unprocessed, not {left}")
        if summary.state in FINISHED:
            require(not left, f"accounts: it finished with {left} rows unprocessed")
            require(
                exported == +Counter(failed=summary.failed, unknown=summary.unknown), "accounts: the export differs"
            )

    def _most_unknown(self, mishap: str | None) -> int:
        units, times = self.scenario.concurrency, self._network.answered_at
        if (
            mishap in ("crash", "full disk", "takeover") and self.scenario.latency_seconds < 0.02
        ):  # add the busiest 20 ms
            units += max((bisect_right(times, at + 0.02) - index for index, at in enumerate(times)), default=0)
        return units * (1 if self._shape.batch == "none" else BATCH_SIZE)

    def _is_applied(self, row: int) -> bool:
        return all((row, step) in self._target.applied for step in self._shape.effects)

    def _check_none_lost(self) -> None:
        latest = {row["key"]: row["id"] for row in self._source.rows}
        for row in self._source.rows:
            is_reported = row["id"] in self._standing
            is_superseded = row["id"] < latest[row["key"]] and row["id"] in self._once_reported
            require(self._is_applied(row["id"]) or is_reported or is_superseded, f"lost: row {row['id']}")

    def _landed(self) -> list[int]:
        return [row["id"] for row in output_rows(self._folder, self._shape.output)]

    def _check_output_is_whole(self) -> None:
        if self._shape.output == "none":
            return
        latest = {row["key"]: row["id"] for row in self._source.rows}
        wanted = {row for row in latest.values() if row not in self._standing}
        missing = wanted - set(self._landed())
        require(not missing, f"lost: the output lacks rows {missing}")


def sweep(seed: int, folder: Path) -> Iterator[Trial]:
    """The seed's story with a crash at each step of one command in turn. Each must be played before the next."""
    for step in range(1, MAX_STEPS):
        yield (trial := Trial(seed, folder, step))
        if not any(command is trial.swept for command in trial.struck):
            return
    raise Broken(f"seed {seed} takes over {MAX_STEPS} steps")


def trials(first_seed: int, folder: Path, sweep_every: int = 200) -> Iterator[Trial]:
    for seed in range(first_seed, first_seed + 10**9):
        yield Trial(seed, folder)
        if seed % sweep_every == 0:
            yield from sweep(seed, folder)
