"""Takes the compression off an input. Its first bytes say which there is, whatever it is called."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any, cast

from rowferry.core.errors import InputError
from rowferry.files.input_file import seekable

Unpacked = tuple[IO[bytes], str]
"""The content, and the name that it would have as a file of its own."""

_SUFFIX = re.compile(r"\.(gz|bz2|xz|zip)$", re.IGNORECASE)
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_PARTS_OF_WORKBOOKS = {"[Content_Types].xml", "xl/workbook.xml", "mimetype"}


def first_bytes(stream: IO[bytes]) -> bytes:
    return cast(io.BufferedReader, stream).peek(10)


def unpacked(stream: IO[bytes], origin: str) -> AbstractContextManager[Unpacked]:
    start = first_bytes(stream)
    name = _SUFFIX.sub("", origin)
    if start.startswith(b"\x1f\x8b"):
        return _decompressed(gzip.GzipFile(fileobj=stream, mode="rb"), name, origin, "gzip", gzip.BadGzipFile)
    if _BZIP2.match(start):
        import bz2

        return _decompressed(bz2.BZ2File(stream), name, origin, "bzip2", OSError)
    if start.startswith(b"\xfd7zXZ\0"):
        import lzma

        return _decompressed(lzma.LZMAFile(stream), name, origin, "xz", lzma.LZMAError)
    if start.startswith(_ZIP):
        return _unzipped(stream, name, origin)
    return nullcontext((stream, name))


def _damaged(origin: str, kind: str, error: Exception) -> InputError:
    return InputError(f"{origin}: the {kind} data is damaged or cut short ({error}). Get a new copy.")


@contextmanager
def _decompressed(content: Any, name: str, origin: str, kind: str, own_error: type[Exception]) -> Iterator[Unpacked]:
    try:
        with content:
            yield content, name
    except (own_error, zlib.error, EOFError) as error:
        raise _damaged(origin, kind, error) from None


@contextmanager
def _unzipped(stream: IO[bytes], name: str, origin: str) -> Iterator[Unpacked]:
    """A workbook is a zip file too, and is left as it is."""
    import zipfile

    with seekable(stream) as whole:
        try:
            archive = zipfile.ZipFile(whole)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            if origin.lower().endswith(".zip"):
                raise _damaged(origin, "zip", error) from None
            archive = None
        if archive is None or _PARTS_OF_WORKBOOKS.intersection(archive.namelist()):
            whole.seek(0)
            yield whole, name
            return
        member = _only_file(archive.namelist(), origin)
        try:
            content = archive.open(member)
        except zipfile.BadZipFile as error:
            raise _damaged(origin, "zip", error) from None
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise InputError(f"{origin} cannot be unpacked ({error}). Unpack it, and name the file inside.") from None
        inner_name = member if "." in member else name
        with _decompressed(content, inner_name, origin, "zip", zipfile.BadZipFile) as result:
            yield result


def _only_file(members: list[str], origin: str) -> str:
    # macOS adds files of its own to every archive.
    files = [name for name in members if not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")]
    if not files:
        raise InputError(f"{origin} holds no file. Get a new copy.")
    if len(files) > 1:
        listed = ", ".join(files[:5])
        raise InputError(f"{origin} holds {len(files)} files, such as {listed}. Unpack it, and name those to read.")
    return files[0]
