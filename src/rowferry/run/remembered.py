"""`rowferry state`: showing and forgetting what a job remembers."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rowferry.core.cursor import Position
from rowferry.core.errors import RowferryError, damaged
from rowferry.core.times import from_epoch
from rowferry.core.values import from_json, to_text
from rowferry.job.job import Job
from rowferry.run.history import memory_path, still_running
from rowferry.state.directory import RunDirectory
from rowferry.state.disk import locked
from rowferry.state.home import Home
from rowferry.state.memory import Memory, move_memory


class Remembered(Struct):
    positions: dict[str, Any] = {}
    """For each partition's scope, its cursor value or token, or the spans of time that have been read."""
    rows: dict[str, int] = {}
    unfinished_run: str | None = None


def shown_position(stored: dict[str, Any]) -> Any:
    """None where nothing has been read yet."""
    position = msgspec.convert(stored, Position)
    if position.finished or position.kind == "window":
        spans = [[from_epoch(bound).strftime("%Y-%m-%dT%H:%M:%SZ") for bound in span] for span in position.finished]
        return spans or None
    return position.value


def state(job: Job) -> Remembered:
    path = memory_path(job)
    if not path.exists():
        return Remembered()
    memory = Memory(path)
    with closing(memory.db):
        stored = {scope: job.secrets.mask(job.secrets.reveal(text)) for scope, text in memory.positions().items()}
        try:
            shown = {scope: shown_position(from_json(text)) for scope, text in stored.items()}
            run = memory.run()
        except msgspec.DecodeError as error:
            raise damaged(path, error) from None
        unfinished = str(memory.directory_of(run)) if run and not run.finished else None
        positions = {scope: position for scope, position in shown.items() if position is not None}
        return Remembered(positions, memory.counts(), unfinished)


def reset(job: Job) -> None:
    home = Home.beside(job.folder)
    if home.path.is_dir():
        with locked(home.lock_of(job.name), job.name):
            _check_idle(path := memory_path(job))
            move_memory(path, None)
            Memory(path).db.close()  # an empty one, or `run` would look for one under the job's other hosts


def _check_idle(path: Path) -> None:
    run, is_live = None, False
    with suppress(RowferryError, msgspec.DecodeError), closing((memory := Memory(path)).db):  # a reset mends damage
        run = memory.run()
        is_live = bool(run and RunDirectory(memory.directory_of(run)).has_live_workers())
    if run and is_live:
        raise still_running(run)


def in_words(job_name: str, remembered: Remembered) -> str:
    lines = [f"{scope}: {to_text(position)}" for scope, position in remembered.positions.items()]
    if remembered.rows:
        lines.append("Rows: " + ", ".join(f"{count:,} {outcome}" for outcome, count in remembered.rows.items()))
    if remembered.unfinished_run:
        lines.append(f"Unfinished run: {remembered.unfinished_run}")
    return "\n".join(lines) or f"{job_name} remembers nothing yet."
