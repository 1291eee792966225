"""What a source and intake say to each other."""

from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from rowferry.core.errors import ReadError
from rowferry.core.values import OMIT, Record, to_sorted_json

PAGE_ROWS = 1000
PAGE_BYTES = 1 << 20
"""A source that chooses its own page size ends a page at about either limit."""

USUAL_IDS = ("id", "Id", "ID", "_id", "uuid")
"""Fields that tell rows apart even where the job has no key."""
EXPORT_COLUMNS = ("_row_number", "_status", "_error")
"""What `rowferry export` adds to a row. Sources take them off again."""


class Page(Struct, kw_only=True):
    """Rows that a source read in one go."""

    rows: list[Record]
    faults: dict[int, str] = {}
    """Why a row, by its index here, is invalid. The row holds whatever could be read of it."""

    # A file says where its rows came from.
    origin: str = ""
    lines: Sequence[int] | None = None
    """The line (or sheet row, or array position) at which each row starts, for messages."""
    unit: str = "line"
    numbers: Sequence[int] | None = None
    """Each row's `row_number`. Intake counts rows itself when a source gives none."""
    columns: list[str] | None = None
    """The header, in formats that have one. Every row then has exactly these keys."""
    exported_numbers: Sequence[int | None] | None = None
    """The `_row_number` of each row, in a file that `rowferry export` wrote."""
    exported_statuses: Sequence[str] | None = None

    # A source that can go on from the middle says how.
    token: Any = None
    """With this as the partition's token, reading goes on after this page.

    The rows of a page that has none are held back until one that has, or until the partition's end.
    """
    last: bool = False
    position: Any = None
    """An opaque position for the next run."""
    is_by_place: bool = False
    """It was asked for by an offset or a page number."""
    total: int | None = None
    """How many rows the partition has, by this page's reply."""
    server_time: float | None = None
    stream: str | None = None
    """The rows' stream, where one partition carries several."""
    message: str | None = None
    """A line for the user."""
    replacing: Collection[int] = ()
    """The indexes of the rows that take the place of an earlier row of this run."""

    def select(self, indexes: Sequence[int]) -> "Page":
        """The same page with only these rows."""
        per_row = ("rows", "lines", "numbers", "exported_numbers", "exported_statuses")
        kept = {name: [values[at] for at in indexes] for name in per_row if (values := getattr(self, name))}
        faults = {new: self.faults[old] for new, old in enumerate(indexes) if old in self.faults}
        return replace(self, faults=faults, **kept)


class Partition(Struct, kw_only=True):
    """A slice of a stream, and how far it has been read."""

    stream: str
    level: int
    """Which of the stream's sources reads it. All but the last list the parents of the next."""
    scope: str
    """Identifies the stream, level and parent. Positions belong to a scope."""
    parent: Any = None
    window: tuple[Any, Any] | None = None
    state: Any = None
    token: Any = None
    highest: Any = None
    """The greatest cursor value, or the last opaque position, read so far."""
    began: float | None = None
    from_start: bool = True
    """No position tells which of its rows an earlier run has had."""
    splits: int = 0
    """How often its window has been halved."""

    # What this pass through its pages has shown.
    count: int = 0
    first_total: int | None = None
    last_total: int | None = None
    top: Any = None
    """The greatest cursor value of the pass."""
    first_top: Any = None
    """That of its first page."""
    is_ascending: bool = True
    """No page has had a cursor value below those of the pages before it."""
    was_resumed: bool = False
    has_shifted: bool = False
    """A row has left its place, so its neighbour may have slipped between two pages."""
    shifted_at: Any = None
    """The least cursor value that such a row had before."""

    @property
    def name(self) -> str:
        if self.window is None:
            return self.scope
        return f"{self.scope} {self.window[0]}" + (f"/{self.splits}" if self.splits else "")


NEW_PASS: dict[str, Any] = {
    **dict.fromkeys(("token", "first_total", "last_total", "top", "first_top", "shifted_at")),
    "count": 0,
    "is_ascending": True,
    "was_resumed": False,
    "has_shifted": False,
}
"""A partition's fields when it is read from its start."""


def names_for(partition: Partition) -> dict[str, Any]:
    """What templates see of a partition."""
    window = partition.window and {"start": partition.window[0], "end": partition.window[1]}
    state = OMIT if partition.state is None else partition.state
    return {"stream": partition.stream, "parent": partition.parent, "state": state, "window": window}


def id_field(rows: list[Record]) -> str | None:
    return next((name for name in USUAL_IDS if rows and rows[0].get(name) is not None), None)


def projected(value: Any, paths: list[tuple[str, ...]]) -> Any:
    """Just those parts of a parent. With no paths, or one that is the whole, it is all of it."""
    if not isinstance(value, dict) or not paths or () in paths:
        return value
    names = dict.fromkeys(path[0] for path in paths)
    below = {name: [path[1:] for path in paths if path[0] == name] for name in names if name in value}
    return {name: projected(value[name], inner) for name, inner in below.items()}


def scope_of(stream: str, parent: Any, level: int = 0) -> str:
    return stream if parent is None and not level else f"{stream}{'/' * level}{to_sorted_json(parent).decode()}"


class TokenRefused(Exception):
    """The source no longer takes the stored token, so the partition must start again."""


class BadPass(ReadError, TokenRefused):
    """Going on from the stored token cannot mend it, so the partition fails and will start afresh."""


class WindowTooLarge(Exception):
    """The source will not give all the rows of so long a window."""


class Source(Protocol):
    def pages(self, partition: Partition) -> AsyncGenerator[Page, None]:
        """Reads the partition from its token on."""
