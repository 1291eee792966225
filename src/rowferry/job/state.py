"""The job's `state` section, with the values from `env` put in. It needs none of the job's other variables."""

import os
import re
from pathlib import Path

from msgspec import Struct

from rowferry.job import spec
from rowferry.template.compiler import Compiler

_USABLE_NAME = re.compile(r"\w[\w .@+-]{0,99}")


class StatePlan(Struct):
    name: str | None = None
    account: str | None = None
    folder: Path | None = None
    database: str | None = None


def plan_state(given: spec.State, job_folder: Path, compiler: Compiler) -> StatePlan:
    def text(key: str) -> str | None:
        if getattr(given, key) is None:
            return None
        value = compiler.fixed_text(getattr(given, key), ("state", key)).strip()
        if not value:
            raise compiler.document.error(("state", key), "it is empty. Give it a value, or remove it.")
        return value

    name, folder, database = text("name"), text("folder"), text("database")
    if name and not _USABLE_NAME.fullmatch(name):
        why = "it is part of a file's name. Use up to 100 letters, digits, spaces, dots, _ and -, with a letter first."
        raise compiler.document.error(("state", "name"), why)
    if database and not database.startswith(("postgresql://", "postgres://")):
        why = "it must look like postgresql://user:password@host/name. For SQLite, name a `folder` instead."
        raise compiler.document.error(("state", "database"), why)
    path = job_folder / os.path.expanduser(folder) if folder else None
    return StatePlan(name, text("account"), path, database)
