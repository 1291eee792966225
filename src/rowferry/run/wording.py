"""Counts and paths as messages spell them. It imports little, as every command imports it at start-up."""

import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path


def count_of_rows(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [f"{count:,}", kind, "row" if count == 1 else "rows"]))


def short(path: Path | str) -> str:
    with suppress(ValueError):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path)


def for_shell(path: Path | str) -> str:
    """The path as one word of a command that the user is advised to type."""
    if sys.platform == "win32":  # cmd knows no single quotes
        return str(path) if re.fullmatch(r"[\w.:\\/-]+", str(path)) else f'"{path}"'
    return shlex.quote(str(path))


def run_command(job_file: Path | None) -> str:
    """How the user is advised to run the job. One that the library was given as data has no file to name."""
    return f"rowferry run {for_shell(short(job_file))}" if job_file else "run"
