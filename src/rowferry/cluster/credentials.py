"""On a cluster the job is stored as it is written, and each worker has the credentials in its own environment."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rowferry.core.credentials import names_credential
from rowferry.core.errors import JobError
from rowferry.core.secrets import Secrets
from rowferry.core.values import to_json
from rowferry.job.document import Document
from rowferry.job.inputs import env_names_in
from rowferry.job.job import Job
from rowferry.template.environment import Environment
from rowferry.template.expression import env_names
from rowferry.template.place import Place

_PASSWORD_IN_URL = re.compile(r'://[^/:@\s"]*:[^/\s"{]+@|[?&](?:ssl)?password=[^{&"]')
_IN_AUTH = ("bearer", "password", "client_secret", "refresh_token")
_ADVICE = 'For --cluster, write "{{ env.NAME }}", and start the workers with --allow-env NAME.'


class AllowedOnly(dict[str, str]):
    """As a job's `env`, it lets only these names be looked up."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __bool__(self) -> bool:
        return True

    def get(self, name: str, default: Any = None) -> None:  # type: ignore[override]
        if name not in self._names:
            raise JobError(f"the job uses env.{name}. Start every worker with --allow-env {name}.")


def _credentials(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Where the job's requests take a credential, and what it says there."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if key in ("json", "form", "ndjson", "body", "item", "columns"):
            continue
        is_header = place[-1:] == ("headers",) and names_credential(str(key))
        if is_header or ("auth" in place[-2:] and key in _IN_AUTH):
            yield (*place, key), value
        else:
            yield from _credentials(value, (*place, key))


def load_job(path: Path) -> Job:
    """For the command, which sends nothing, and so needs no credentials of its own."""
    document = Document.read(path := path.absolute())
    names = [name for _, value in _credentials(document.data) for name in env_names(str(value))]
    env = Environment(path.parent, Secrets())
    stand_ins = {name: f"only-on-workers-{name}" for name in names if not env.get(name)}
    job = Job(document, path.parent, path, stand_ins)
    job.lacks_credentials = bool(stand_ins)
    refuse_stored_credentials(job)
    return job


def for_workers(data: dict[str, Any]) -> dict[str, Any]:
    """Where the job's state is, and whose, is the command's business."""
    varies = data.get("state", {}).get("varies", [])
    return data | {"state": {"varies": [name for name in varies if name in env_names_in(data | {"state": {}})]}}


def refuse_stored_credentials(job: Job) -> None:
    if job.spec.input.airbyte:
        why = "a connector is a command, and workers run none: it would see all their variables. Leave out --cluster."
        raise job.document.error(("input", "airbyte"), why)
    for place, _ in _credentials(job.document.data):
        if place[-1] == "refresh_token":
            why = "workers cannot share a refresh token, which may work only once. Use client credentials."
            raise job.document.error(place, why)
    for credential in job.identity.credentials:
        if credential.is_literal and len(credential.value) > 1:  # some APIs want any one letter for a password
            raise job.document.error(credential.place, f"this credential would be stored in the database. {_ADVICE}")
    if _PASSWORD_IN_URL.search(to_json(for_workers(job.document.data)).decode()):
        raise JobError(f"{job.name} spells out a credential, which would be stored in the database. {_ADVICE}")
