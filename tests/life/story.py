"""One seed's life. The user acts at random and answers each question truthfully, and the promises are checked."""

import csv
import json
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from random import Random

from msgspec.structs import asdict
from simulation.machine import Disk, Process, installed
from simulation.trial import empty, output_rows, require
from simulation.world import Broken, World

from life.project import OUTPUTS, Plan, load_job, save_job, write_csv
from life.witness import Witness, account_of
from rowferry.core.errors import InputError, JobError
from rowferry.job.job import Job
from rowferry.run.export import Standings, export
from rowferry.run.inputs import StandIn
from rowferry.run.locate import Located, locate
from rowferry.run.resume import resume
from rowferry.run.services import Services
from rowferry.run.start import start
from rowferry.run.summary import Summary
from rowferry.state.runs import Answers

STEPS = 12
MOST_QUESTIONS = 7
KEYS = [None, "row.id", "[row.tier, row.id]"]
TIERS = ["gold", "silver"]
METHODS = ["POST", "POST", "PUT", "two steps"]
NO_KEY_QUESTIONS = ("--skip-sent to send only the others", "this run would add them again")
"""A job with no key cannot tell a row that comes again from its twin, and says so on each run until it has one."""


class Life:
    def __init__(self, seed: int, folder: Path) -> None:
        self.seed, self.world = seed, World(seed)
        self.happened: Counter[str] = Counter()
        self._random, self._folder = Random(f"life {seed}"), folder
        self._disk, self._witness = Disk(self.world, 0.001), Witness(self.world)
        self._env = {"TOKEN": "test-token0", "TENANT": "tenant0"}
        self._tokens = {"test": "test-token0", "live": "live-token0"}
        self._serial = 0
        self._plan = self._accepted = self._first_plan()
        self._ever_keyed = False
        self._news: set[str] = {"job"}
        """What the user has changed since a command last ran to its end."""
        self._began: dict[str, int] = {}
        """For each run, the source's last change when it began."""

    def story(self) -> str:
        return "\n".join(text for _, text in self.world.events)

    def play(self) -> "Life":
        try:
            with installed(self._disk, block_rows=3):
                self._play()
        except Exception as error:
            raise Broken(f"{error if isinstance(error, Broken) else repr(error)} (seed {self.seed})") from error
        finally:
            empty(self._folder)
        return self

    def _play(self) -> None:
        self._set_plan(self._plan)
        for _ in range(self._random.randint(2, 4)):
            self._add_person()
        acts = [self._run] * 3 + [self._kill] * 2 + [self._edit_job] * 5 + [self._edit_people] * 3
        acts += [self._change_env, self._change_env, self._delete_output]
        if self._plan.method:
            acts += [self._try_a_few, self._retry, self._correct]
        self._random.choice([self._run, self._run, self._kill])()
        for _ in range(STEPS):
            self._random.choice(acts)()
        self._run()

    # Edits

    def _first_plan(self) -> Plan:
        pick = self._random.choice
        method = pick(METHODS) if self._random.random() < 0.7 else None
        source = pick(["file", "file", "api", "incremental"] if method else ["file", "api", "incremental"])
        output = pick([None, None, *OUTPUTS] if method else list(OUTPUTS))
        return Plan("job.json", source, pick([None, *TIERS]), pick(KEYS[:2]), method, output)

    def _set_plan(self, plan: Plan) -> None:
        if plan.name != self._plan.name:
            self._news.add("name")
        self._plan = plan
        self._news.add("job")
        self._witness.job_has_key = bool(plan.key)
        self._ever_keyed |= bool(plan.key)
        self.world.log(f"the job is {plan}")
        save_job(self._folder, plan)

    def _edit_job(self) -> None:
        plan, pick = self._plan, self._random.choice
        edits = {"name": f"job{self._next()}.json", "tier": pick([None, None, *TIERS]), "key": pick([*KEYS, "row.id"])}
        edits["output"] = pick([None, *OUTPUTS] if plan.method else list(OUTPUTS))
        if plan.method:
            edits["method"] = pick(METHODS)
        if plan.has_api:
            edits["source"] = "api" if plan.source == "incremental" else "incremental"
        part = pick(list(edits))
        self._set_plan(replace(plan, **{part: edits[part]}))

    def _next(self) -> int:
        self._serial += 1
        return self._serial

    def _add_person(self) -> None:
        self._save({"id": f"p{self._next()}", "tier": self._random.choice(TIERS)})

    def _edit_people(self) -> None:
        people = self._witness.people
        if self._random.random() < 0.5:
            self._add_person()
        else:
            self._save(people.pop(self._random.randrange(len(people))))

    def _save(self, person: dict) -> None:
        """Each version of a person has a name of its own. The target refuses those that begin with `bad`."""
        at, people = self._next(), self._witness.people
        people.append(person | {"name": f"{'bad' if self._random.random() < 0.2 else 'name'}{at}", "at": at})
        self.world.log(f"the source has {people[-1]}")
        write_csv(self._folder / "people.csv", people, ["id", "name", "tier"])

    def _change_env(self) -> None:
        """One change at a time: an option answers every question that offers it."""
        if self._news & {"token", "account", "tenant"}:
            return
        change = self._random.choice(["token", "account", "tenant"] if self._plan.method else ["token"])
        account = account_of(self._env["TOKEN"])
        if change == "token":
            self._tokens[account] = f"{account}-token{self._next()}"
        elif change == "account":
            account = "live" if account == "test" else "test"
        else:
            self._env["TENANT"] = f"tenant{self._next()}"
        self._env["TOKEN"] = self._tokens[account]
        self._news.add(change)
        self.world.log(f"env is {self._env}")

    def _delete_output(self) -> None:
        for path in self._folder.glob("out.*"):
            path.unlink()
            self._news.add("output")
            self.world.log(f"{path.name} is deleted")

    # Commands

    def _run(self) -> None:
        summary = self._insist()
        require(summary.state.startswith("completed"), f"a calm run halts: {summary.halt_reason}")
        self._check_nothing_is_missing(summary)

    def _kill(self) -> None:
        self._insist(killed_at=self._random.randint(1, 50))

    def _try_a_few(self) -> None:
        self._insist(limit=self._random.randint(1, 2))

    def _retry(self) -> None:
        if self._has_new_recipient():  # to type `resume` is to say that it is the same
            return
        unknown = self._standing({"unknown"})
        has_arrived = any(self._witness.has(self._recipient(), "people", row["id"]) for row in unknown)
        try:
            self._command(retry=("failed",) if has_arrived else ("failed", "unknown"))
        except (JobError, InputError) as refusal:
            self.world.log(f"refused: {refusal}")

    def _correct(self) -> None:
        if self._has_new_recipient() or not self._standing({"failed"}):
            return
        path = self._folder / "corrected.csv"
        with ExitStack() as stack:
            export(self._locate(stack), {"failed"}, path)
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row | {"name": row["name"].replace("bad", "fixed")} for row in csv.DictReader(file)]
        write_csv(path, rows, list(rows[0]))
        self.happened["corrected"] += 1
        self._insist(stand_in=StandIn(str(path)))

    def _insist(self, **given) -> Summary | None:
        """Gives the command until it goes through, doing as each refusal says."""
        options: set[str] = set()
        for _ in range(MOST_QUESTIONS):
            try:
                summary = self._command(answers=Answers(**dict.fromkeys(options, True)), **given)
                if not (summary and "Cannot write to table" in (summary.halt_reason or "")):
                    return summary
                self.happened["dropped a table that was made for another key"] += 1
                self._delete_output()
                options = set()
            except (JobError, InputError) as refusal:
                self.world.log(f"refused: {refusal}")
                is_about_twins = any(words in str(refusal) for words in NO_KEY_QUESTIONS)
                if "stand_in" in given and not is_about_twins:
                    return None  # the job's own input must be run first
                require(self._news or is_about_twins, f"an unchanged job is asked: {refusal}")
                options = self._answer(str(refusal), options)
        raise Broken("the answers lead nowhere")

    def _answer(self, asked: str, options: set[str]) -> set[str]:
        """The options for the next try. The user may edit the job instead."""
        if "put that key back" in asked:
            self.happened["asked about the key"] += 1
            self._set_plan(replace(self._plan, key=asked.split("`")[1]))
            return set()
        if "keep the request idempotent" in asked:
            self._set_plan(replace(self._plan, method="PUT"))
            return set()
        if "no memory yet" in asked or "other addresses have changed" in asked:
            self.happened["asked about the name"] += 1
            return {"keep_state"}
        if "The credentials are not" in asked or "The request has changed" in asked:
            self.happened["asked about the recipient"] += 1
            if "token" not in self._news or "The request has changed" in asked:
                self._witness.excuse(self._recipient())
                return {"again"}
            options = options | {"keep_state"}
            if "--reread" not in asked:
                return options
        if "--reread" in asked:
            self.happened["asked about the position"] += 1
            return options | {"reread"}
        if "--skip-sent" in asked and "skip_sent" not in options:
            self.happened["asked about twins"] += 1
            return options | {"skip_sent"}
        self.happened["gave up an edit"] += 1
        if self._plan.output == "table":
            self._delete_output()
        self._set_plan(replace(self._accepted, name=self._plan.name))
        return set()

    def _command(self, killed_at: int = 0, **given) -> Summary | None:
        def on_start(session) -> None:
            self._began.setdefault(session.run.id, self._serial)

        answers = [name for name, is_given in asdict(given.get("answers", Answers())).items() if is_given]
        others = {name: value for name, value in given.items() if name != "answers"}
        self.world.log(f"$ {answers} {others}" + f", killed at step {killed_at}" * bool(killed_at))
        process = Process(self.world, killed_at, Process.die)
        options = process.options(self._disk, self._witness, on_start=on_start, on_message=self.world.log, **given)
        process.start((resume if options.retry else start)(self._job(), options))
        try:
            self.world.run(until=process.has_ended)
            summary = None if process.dead else process.main.result()
        finally:
            self._witness.command_ended(was_killed=process.dead)
            process.die()
            process.close()
        self.world.now += 1
        self.world.log(f"ends {summary.state} {summary.halt_reason or ''}" if summary else "dies")
        self.happened["commands" if summary else "kills"] += 1
        self._check_output_has_no_doubles()
        if summary and not options.retry and not options.stand_in.file:
            self._news, self._accepted = set(), self._plan
        return summary

    # What is true

    def _recipient(self) -> tuple[str, str]:
        return account_of(self._env["TOKEN"]), self._env["TENANT"]

    def _has_new_recipient(self) -> bool:
        return bool(self._news & {"account", "tenant"})

    def _locate(self, stack: ExitStack) -> Located:
        return locate(self._job(), stack, services=Services(folder_home=self._disk.home))

    def _job(self) -> Job:
        return load_job(self._folder, self._plan, self._env["TOKEN"], self._env["TENANT"])

    def _standing(self, outcomes: set[str]) -> list[dict]:
        try:
            with ExitStack() as stack, closing(Standings(self._locate(stack).space, outcomes)) as standings:
                return [json.loads(row.data) for row in standings]
        except JobError:  # it has had no run under this name
            return []

    def _landed(self) -> list[dict]:
        return output_rows(self._folder, self._plan.output) if self._plan.output else []

    def _check_output_has_no_doubles(self) -> None:
        if not self._plan.method:
            doubled = [name for name, count in Counter(row["name"] for row in self._landed()).items() if count > 1]
            require(not doubled, f"in the output twice: {doubled}")

    def _check_nothing_is_missing(self, summary: Summary) -> None:
        plan = self._plan
        # A run that is continued does not read its pages again, and says so.
        horizon = self._began[Path(summary.run_directory).name] if plan.source == "api" else self._serial
        wanted = [person for person in self._witness.people if plan.selects(person) and person["at"] <= horizon]
        if not plan.method:
            landed = {row["name"] for row in self._landed()}
            missing = [person for person in wanted if person["name"] not in landed]
        else:
            reported = {row["id"] for row in self._standing({"failed", "unknown"})}
            missing = [person for person in wanted if person["id"] not in reported and not self._has_arrived(person)]
        require(not missing, f"missing: {missing}")

    def _has_arrived(self, person: dict) -> bool:
        """A job with a key creates a person once, and only a PUT brings a later name."""
        plan, recipient = self._plan, self._recipient()
        versions = {person["name"], person["name"].replace("bad", "fixed")}
        if plan.method == "PUT" and plan.source != "incremental" and not person["name"].startswith("bad"):
            return self._witness.names.get(recipient, {}).get(person["id"]) in versions
        return self._witness.has(recipient, "people", person["id"])
