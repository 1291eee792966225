"""Text for the user. It imports little, so that every command can import it at start-up."""

import re
import sys
from contextlib import suppress

import click

COLOURS = {"succeeded": "green", "failed": "red", "unknown": "yellow", "skipped": "cyan", "unprocessed": "blue"}
COLOURS |= {"dropped": "cyan", "replaced": "cyan"}

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def printable(text: str) -> str:
    """A server's or a file's text, unable to move the cursor or recolour the terminal."""
    return re.sub(_CONTROL, lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not end a run
        print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    import msgspec

    from rowferry.core.values import to_json

    click.echo(msgspec.json.format(to_json(value)))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
