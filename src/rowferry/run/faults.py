"""Faults of the disk and of the store, as errors for the user."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from rowferry.core.errors import Halt, damaged


def reason_to_halt(error: Halt | OSError) -> str:
    if isinstance(error, Halt):
        return str(error)
    if error.errno in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full: cannot write {error.filename or 'a file'}. Free some space."
    return f"cannot write {error.filename or 'the output'}: {error.strerror or error}."


@contextmanager
def opening() -> Iterator[ExitStack]:
    """For all that a command holds open."""
    try:
        with ExitStack() as stack:
            yield stack
    except OSError as error:
        raise Halt(reason_to_halt(error)) from None
    except msgspec.DecodeError as error:
        raise damaged("The stored state", error) from None
