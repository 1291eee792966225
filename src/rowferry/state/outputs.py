"""The `outputs` table: the output of a job that sends, kept across runs so that no id is ever lost."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from rowferry.core.rows import NO_HISTORY, Result, troubled
from rowferry.core.values import from_json, to_json
from rowferry.state.aside import Slot
from rowferry.state.database import Database, Statement, in_bulk, read_among
from rowferry.state.rows import UNSAFELY_APPLIED
from rowferry.state.runs import Run


class OutputRow(Struct, gc=False):
    identity: str
    occurrence: int
    stream: str
    place_run: int
    place_number: int
    """These two give its place in the file: that of its row in the last whole input which had it."""
    version: int
    """It rises with each change, so a table can be given just what it lacks."""
    last_seen: int
    succeeded: int
    key: bytes
    line: bytes
    """Empty for a row that only holds the place for its later success."""


_SAVE = "INSERT INTO outputs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (identity, occurrence) DO UPDATE SET "
_SAVE += ", ".join(f"{column} = excluded.{column}" for column in OutputRow.__struct_fields__[2:])


class Outputs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def is_empty(self) -> bool:
        return not self._db.read("SELECT 1 FROM outputs LIMIT 1")

    def find(self, identities: Sequence[str]) -> dict[Slot, OutputRow]:
        found = read_among(self._db, "SELECT * FROM outputs WHERE identity IN ({})", identities)
        return {row[:2]: OutputRow(*row) for row in found}

    def streams(self) -> list[str]:
        return [stream for (stream,) in self._db.read("SELECT DISTINCT stream FROM outputs WHERE length(line) > 0")]

    def lines(self, streams: list[str]) -> Iterator[bytes]:
        """As JSON lines, in input order."""
        sql = """SELECT place_run, place_number, version, stream, line FROM outputs
                 WHERE (place_run, place_number, version) > (?, ?, ?) ORDER BY 1, 2, 3 LIMIT 1000"""
        after = (-1, 0, 0)
        while found := self._db.read(sql, after):
            after = found[-1][:3]
            yield b"".join(line + b"\n" for *_, stream, line in found if line and stream in streams)

    def changed_since(self, version: int, streams: list[str]) -> Iterator[list[OutputRow]]:
        sql = "SELECT * FROM outputs WHERE version > ? ORDER BY version LIMIT 1000"
        while found := [OutputRow(*row) for row in self._db.read(sql, (version,))]:
            version = found[-1].version
            if rows := [row for row in found if row.line and row.stream in streams]:
                yield rows


def output_after(earlier: OutputRow | None, slot: Slot, result: Result, run: Run, version: int) -> OutputRow | None:
    """A row's output once it has this result. It takes `version` if it has changed."""
    line = result.output or b""
    if run.keeps_input and not line:
        line = result.data or b""  # it was closed after a crash, with no job to make its columns
    key = b"" if result.key is None else str(result.key).encode()
    new = OutputRow(
        *slot, result.stream, run.number, result.number, version, run.number, int(not result.verdict), key, line
    )
    if earlier is None:
        return new if line or troubled(result.verdict) else None
    if run.partial or (result.history or NO_HISTORY).retried:
        new.place_run, new.place_number = earlier.place_run, earlier.place_number
    if result.verdict and earlier.succeeded:
        new = replace(new, succeeded=1, line=_with_own_columns(earlier.line, line))
        if not run.updates_output:
            new.version = earlier.version
    is_news = not result.verdict and (run.appends_output or not earlier.succeeded)
    if new.line == earlier.line and not is_news:
        new.version = earlier.version
    return new


def _with_own_columns(success: bytes, line: bytes) -> bytes:
    """The row's own columns as they are now, and the new columns as its earlier success left them."""
    filled = {name: value for name, value in from_json(line).items() if value is not None} if line else {}
    return to_json(from_json(success) | filled) if filled else success


def replacing(gone: Iterable[Slot], rows: Iterable[OutputRow]) -> Iterator[Statement]:
    yield "DELETE FROM outputs WHERE identity = ? AND occurrence = ?", list(gone)
    yield from in_bulk(_SAVE, list(map(astuple, rows)))


def dropping_unmet(run: int, looked_up_too: bool) -> Iterator[Statement]:
    """For a run that has met every row of the input. The others stay only for ids that may exist nowhere else."""
    yield "DELETE FROM outputs WHERE last_seen < ? AND succeeded = 0", (run,)
    if looked_up_too:
        is_applied = f"EXISTS (SELECT 1 FROM rows WHERE rows.identity = outputs.identity AND {UNSAFELY_APPLIED})"
        yield f"DELETE FROM outputs WHERE last_seen < ? AND NOT {is_applied}", (run,)
