"""An open input file, its limits, and its bytes as text."""

import codecs
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import webencodings
from msgspec import Struct

from rowferry.core.errors import InputError, JobError
from rowferry.core.json_limits import MAX_VALUES, TOO_DEEP

MAX_ROW_CHARS = 32_000_000
MAX_COLUMNS = 20_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
ROW_TOO_DEEP = f"values are {TOO_DEEP}. Flatten them."
TOO_MANY_VALUES = f"the row holds over {MAX_VALUES:,} values. Split it."
_CHUNK_BYTES = 1 << 16

FORMATS = {name: name for name in ("csv", "tsv", "jsonl", "json", "xlsx", "parquet")} | {"ndjson": "jsonl"}


def format_of(name: str) -> str | None:
    """The format that a file name's extension stands for."""
    _, dot, extension = name.lower().removesuffix(".gz").rpartition(".")
    return FORMATS.get(extension) if dot else None


class InputFile(Struct):
    """One open file, and what the job says about it."""

    stream: IO[bytes]
    origin: str
    format: str
    wanted: Sequence[str] = ()
    optional: Sequence[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | int | None = None
    columns: Sequence[str] = ()
    """Names for a file that has no header."""
    records: Callable[[Any], Any] | None = None
    """Finds the rows in a JSON document."""
    uses_whole_row: bool = True
    may_be_empty: bool = False

    @property
    def named(self) -> list[str]:
        return [*self.wanted, *self.optional]

    @property
    def unit(self) -> str:
        return "row" if self.format == "xlsx" else "line"

    def uses(self, column: str) -> bool:
        return self.uses_whole_row or not self.named or column in self.named

    def found_empty(self) -> None:
        """An export that failed leaves such a file, which must not pass for a table of no rows."""
        if self.named and not self.may_be_empty:
            raise InputError(
                f"{self.origin} is empty, and the job reads the column '{self.named[0]}'. Check what wrote it. "
                "To say that there are no rows, give a CSV file with only its header, or [] in a .json file."
            )

    def place(self, line: int) -> str:
        return f"{self.origin}, {self.unit} {line}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place(line)}: {problem}")

    def text(self) -> Iterator[tuple[int, str]]:
        """The text in pieces, each with the number of the line on which it starts. No piece ends inside a CRLF."""
        encoding = _encoding(self.encoding or "utf-8")
        line, held = 1, ""
        try:
            chunks = iter(lambda: self.stream.read(_CHUNK_BYTES), b"")
            pieces, encoding = webencodings.iter_decode(chunks, encoding, errors="strict")
            for piece in pieces:
                piece, held = held + piece, ""
                if piece.endswith("\r"):
                    piece, held = piece[:-1], "\r"
                if line == 1 and "\0" * 4 in (piece[0:8:2], piece[1:8:2]):
                    raise self.error(1, "this is not UTF-8 text. If it is UTF-16, set `input.encoding: utf-16le`.")
                yield line, piece
                line += _count_lines(piece)
        except UnicodeDecodeError as error:
            line += _count_lines(held + error.object[: error.start].decode(encoding.codec_info.name, "replace"))
            raise self.error(
                line,
                f"byte 0x{error.object[error.start]:02X} is not valid {encoding.name.upper()}. Save the file as UTF-8, "
                "or set `input.encoding` to the one it has (cp1252 for Excel in Western Europe and the Americas).",
            ) from None
        yield line, held

    def whole_lines(self) -> Iterator[str]:
        """The text in pieces that end where a line ends."""
        unfinished: list[str] = []
        size = 0
        for line, piece in self.text():
            if end := max(piece.rfind("\n"), piece.rfind("\r")) + 1:
                yield "".join([*unfinished, piece[:end]])
                unfinished, size = [], 0
            unfinished.append(piece[end:])
            size += len(piece) - end
            if size > MAX_ROW_CHARS:
                raise self.error(line, f"{TOO_LONG}. Check that the file is {self.format}, or set `input.format`.")
        if size:
            yield "".join(unfinished)


@contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """The bytes as a real file, for formats that keep their index at the end."""
    if isinstance(stream, io.BufferedReader | io.BufferedRandom) and stream.seekable():
        yield stream
        return
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _encoding(label: str) -> Any:
    """The encoding that has this label on the web or in Python."""
    if known := webencodings.lookup(label):
        return known
    try:
        "".encode(label)  # Refuses codecs that are not for text, such as zlib.
        return webencodings.Encoding(label, codecs.lookup(label))
    except (LookupError, ValueError):
        raise JobError(f"`input.encoding` cannot be '{label}'. Use a name such as utf-8, cp1252 or utf-16le.") from None
