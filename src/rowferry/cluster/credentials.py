"""On a cluster the job is stored as it is written, and each worker has the credentials in its own environment."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from rowferry.core.errors import JobError
from rowferry.core.secrets import Secrets, names_credential
from rowferry.core.values import to_json
from rowferry.job.document import Document
from rowferry.job.job import Job
from rowferry.template.environment import Environment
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
    names = re.findall(r"\benv\.(\w+)", to_json([value for _, value in _credentials(document.data)]).decode())
    env = Environment(path.parent, Secrets())
    job = Job(document, path.parent, path, {name: f"only-on-workers-{name}" for name in names if not env.get(name)})
    refuse_stored_credentials(job)
    return job


def refuse_literals_in_bodies(job: Job) -> None:
    """For `run` alone. A run that is stored already must be able to end, and with `env` it would be another job."""
    if places := job.secrets.places_in_bodies:
        raise job.document.error(places[0], f"this credential would be stored in the database. {_ADVICE}")


def refuse_stored_credentials(job: Job) -> None:
    if job.spec.input.airbyte:
        why = "a connector is a command, and workers run none: it would see all their variables. Leave out --cluster."
        raise job.document.error(("input", "airbyte"), why)
    for place, value in _credentials(job.document.data):
        if place[-1] == "refresh_token":
            why = "workers cannot share a refresh token, which may work only once. Use client credentials."
            raise job.document.error(place, why)
        if "{{" not in str(value) and len(str(value)) > 1:
            raise job.document.error(place, f"this credential would be stored in the database. {_ADVICE}")
    text = to_json(job.document.data).decode()
    if job.secrets.mask(text, literals_only=True) != text or _PASSWORD_IN_URL.search(text):
        raise JobError(f"{job.name} spells out a credential, which would be stored in the database. {_ADVICE}")
