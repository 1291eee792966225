"""Where in the job file a value stands."""

from typing import Protocol

from rowferry.core.errors import JobError

Place = tuple[str | int, ...]


def dotted(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


class Locator(Protocol):
    def error(self, place: Place, message: str) -> JobError:
        """An error that names the file and the line of that place."""
