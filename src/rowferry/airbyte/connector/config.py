"""A connector's config: which of its values are secret, and the credentials that the connector replaces."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rowferry.core.credentials import LONG
from rowferry.core.secrets import Secrets
from rowferry.core.values import from_json, to_json, to_sorted_json, to_text
from rowferry.core.wire import Grant
from rowferry.http.oauth2 import Vault
from rowferry.job.inputs import is_credential, leaves
from rowferry.template.place import Place, dotted


def _marked(schema: Any, value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """The values that any branch of the spec marks secret."""
    if not isinstance(schema, dict):
        return
    if schema.get("airbyte_secret"):
        yield from leaves(value, place)
    for branches in filter(None, map(schema.get, ("oneOf", "anyOf", "allOf"))):
        for branch in branches:
            yield from _marked(branch, value, place)
    if isinstance(value, dict) and isinstance(known := schema.get("properties"), dict):
        for key, item in value.items():
            yield from _marked(known.get(key), item, (*place, key))
    for index, item in enumerate(value if isinstance(value, list) else ()):
        yield from _marked(schema.get("items"), item, (*place, index))


class Config:
    def __init__(self, given: dict[str, Any], secrets: Secrets, vault: Vault, job_name: str) -> None:
        self._given, self._secrets, self._vault = given, secrets, vault
        self._short = Secrets()
        """Masked in messages only: concealed in a stored state, one could stand where JSON needs a number."""
        self.hidden: set[Place] = set()
        self._schema: Any = None
        self._hide(given)
        # As with a refresh token, new credentials in the job start a new chain.
        credentials = [value for place, value in leaves(given) if is_credential(place)]
        self._grant = Grant("airbyte", job_name, "", "", to_json(credentials).decode(), False)
        self.current = from_json(to_json(given))
        for (*path, last), value in from_json(vault.load(self._grant) or "[]"):
            with suppress(LookupError, TypeError):
                owner = self.current
                for key in path:
                    owner = owner[key]
                owner[last] = value
        self._hide(self.current)

    @property
    def needs_spec(self) -> bool:
        """Whether it has text that only the spec can tell to be secret."""
        return any(isinstance(value, str) and place not in self.hidden for place, value in leaves(self._given))

    def learn(self, schema: Any) -> None:
        self._schema = schema
        self._hide(self._given)
        self._hide(self.current)

    def digest(self) -> str:
        plain = sorted((dotted(place), value) for place, value in leaves(self._given) if place not in self.hidden)
        return hashlib.sha256(self._secrets.mask_credentials(to_sorted_json(plain).decode()).encode()).hexdigest()

    def mask(self, text: str) -> str:
        return self._short.mask(self._secrets.mask(text))

    def replace(self, config: dict[str, Any]) -> None:
        """The old refresh token may be spent already, so the new one is saved at once."""
        self.current, given = config, dict(leaves(self._given))
        self._hide(config)
        changed = [(place, value) for place, value in leaves(config) if value != given.get(place)]
        if tokens := [(place, value) for place, value in changed if "token" in str(place[-1]).lower()]:
            self._vault.save(self._grant, to_json(tokens).decode())

    def _hide(self, config: dict[str, Any]) -> None:
        named = [(place, value) for place, value in leaves(config) if is_credential(place)]
        for place, value in [*named, *_marked(self._schema, config, ())]:
            if value is not None and not isinstance(value, bool):
                self.hidden.add(place)
                text = to_text(value)
                is_long = len(text) >= LONG and not text.replace(".", "").isdigit()
                (self._secrets if is_long else self._short).add(f"config.{dotted(place)}", text)
        for place, value in leaves(config):
            self._secrets.add_password_of(f"config.{dotted(place)}", to_text(value))
