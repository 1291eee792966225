"""Files that survive a power loss, and the lock that dies with its process."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

TAIL_BYTES = 256


class Busy(Exception):
    """Another process holds the lock."""


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        with suppress(OSError):  # some file systems lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        sync_file(folder)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """The file, readable by the user alone, holds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            if durable:
                file.flush()
                sync(file.fileno())
        os.replace(partial, path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def tail_of(file: Path, size: int) -> str:
    """A digest of the bytes just before `size`. Rows that others add to the file leave it the same."""
    with file.open("rb") as stream:
        stream.seek(max(size - TAIL_BYTES, 0))
        return xxh3_64_hexdigest(stream.read(min(size, TAIL_BYTES)))


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Raises Busy if another process holds it for that long."""
    deadline = time.monotonic() + seconds
    with path.open("ab") as file:
        while not _try_lock(file.fileno()):
            if time.monotonic() >= deadline:
                raise Busy
            time.sleep(0.02)
        try:
            yield
        finally:
            if sys.platform != "win32":  # closing is not enough while a forked child has the file open
                fcntl.flock(file, fcntl.LOCK_UN)


def is_locked(path: Path) -> bool:
    try:
        with locked(path, 0):
            return False
    except Busy:
        return True
    except OSError:
        return False


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
