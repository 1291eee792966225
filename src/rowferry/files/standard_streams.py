"""Stand-ins for the standard streams that a process was started without."""

import io
import os
import sys


def hold_closed_streams() -> None:
    """A free descriptor below 3 would go to the next file that is opened, and the event loop aborts on closing it.

    Input and output are opened the wrong way round, so that using them still fails: no row may vanish.
    """
    for descriptor, mode in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)  # It gets the lowest that is free, which is this one.


class _StandIn(io.TextIOWrapper):
    """It has no buffer, as Python exits with 120 if it cannot flush one."""

    def __init__(self, descriptor: int) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(file, "utf-8", "backslashreplace", write_through=True)


def is_closed(stream: object) -> bool:
    return stream is None or isinstance(stream, _StandIn)


def replace_closed_streams() -> None:
    """For a process of our own, in which Python has left None for each of them."""
    hold_closed_streams()
    sys.stdout = sys.stdout or _StandIn(1)
    sys.stderr = sys.stderr or _StandIn(2)
