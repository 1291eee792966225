"""`env.NAME`: the process's variables, then the `.env` beside the job."""

import os
from collections.abc import Mapping
from pathlib import Path

from rowferry.core.credentials import LONG, names_credential
from rowferry.core.secrets import Secrets


class Environment:
    """`env.NAME`: the process's variables, then the `.env` beside the job."""

    def __init__(self, folder: Path, secrets: Secrets, given: Mapping[str, str] | None = None) -> None:
        self.file = folder / ".env"
        self.used: dict[str, str] = {}
        self._secrets = secrets
        self.given = given or {}
        self._from_file: Mapping[str, str | None] | None = None

    def get(self, name: str) -> str | None:
        value = self.given.get(name) or os.environ.get(name) or self._read_file().get(name)
        if not value:
            return None
        self.used[name] = value
        if names_credential(name):
            self._secrets.add(f"env.{name}", value)
        elif len(value) >= LONG:
            self._secrets.add_setting(f"env.{name}", value)
        return value

    def is_left_empty(self, name: str) -> bool:
        """Whether the file says `NAME=`. For a credential, that is a blank which has yet to be filled in."""
        return self._read_file().get(name) == "" and not names_credential(name)

    def _read_file(self) -> Mapping[str, str | None]:
        if self._from_file is None:
            self._from_file = {}
            if self.file.is_file():
                import io

                import webencodings
                from dotenv import dotenv_values

                text, _ = webencodings.decode(self.file.read_bytes(), "utf-8")
                self._from_file = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return self._from_file
