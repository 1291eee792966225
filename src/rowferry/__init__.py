"""Move rows between files, databases and HTTP APIs, and always know what happened to each."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowferry.core.errors import Halt, InputError, JobError, RowferryError
    from rowferry.core.protocols import Stop
    from rowferry.library.calls import export, read, resume, resume_async, run, run_async, status, validate
    from rowferry.library.rows import Source
    from rowferry.run.summary import Snapshot, Summary

__all__ = [
    "Halt",
    "InputError",
    "JobError",
    "RowferryError",
    "Snapshot",
    "Source",
    "Stop",
    "Summary",
    "export",
    "read",
    "resume",
    "resume_async",
    "run",
    "run_async",
    "status",
    "validate",
]

# `run` is both a folder and a function. Python binds a folder's name only when it first imports it, so importing it
# now and unbinding it leaves the name to the function. `from rowferry.run import x` still finds the folder.
import_module("rowferry.run")
del globals()["run"]

_HOMES = {
    "core.errors": ("Halt", "InputError", "JobError", "RowferryError"),
    "core.protocols": ("Stop",),
    "library.rows": ("Source",),
    "run.summary": ("Snapshot", "Summary"),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `rowferry --help` and shell completion do not pay for the engine.
    if name not in __all__:
        raise AttributeError(f"module 'rowferry' has no attribute '{name}'")
    home = next((module for module, names in _HOMES.items() if name in names), "library.calls")
    return getattr(import_module(f"rowferry.{home}"), name)


def __dir__() -> list[str]:
    return __all__
