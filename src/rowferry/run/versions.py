"""Compares each row with the earlier ones of this run that have its key, before it is screened.

the earlier row                        this one
------------------------------------   -------------------------------------------------------------
came from another parent, and differs  is invalid: the key does not tell them apart
has a greater cursor value             is dropped, so that the newer stays
has a smaller one, on another page     was edited while we paged, which may have shifted the pages
was taken in                           replaces it, in a table
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from rowferry.core.cursor import ValueCursor, rank
from rowferry.core.digests import line_digests
from rowferry.core.reading import Page, Partition
from rowferry.core.rows import Key
from rowferry.core.values import from_json, to_json
from rowferry.state.database import Sqlite, in_bulk, read_among

KEYS_IN_MEMORY = 50_000
SHARED_KEY = (
    "its key, '{}', is also that of a different row from another parent. Put the parent in `input.key`, "
    'as in key: "[parent.id, row.id]", and run with --reread.'
)

Version = tuple[Any, Any, Any, int, bool]
"""A row's scope and digest, if it has a parent; its cursor value; its page's number; whether it was taken in."""


class _Versions:
    """By key, in flat memory."""

    def __init__(self) -> None:
        self._recent: dict[str, Version] = {}
        self._db: Sqlite | None = None

    def find(self, keys: list[str]) -> dict[str, Version]:
        stored = read_among(self._db, "SELECT * FROM versions WHERE key IN ({})", keys) if self._db else []
        found = {key: tuple(from_json(version)) for key, version in stored}
        return found | {key: self._recent[key] for key in self._recent.keys() & keys}

    def add(self, versions: dict[str, Version], most_in_memory: int) -> None:
        self._recent |= versions
        if len(self._recent) > most_in_memory:
            self._db = self._db or Sqlite.scratch("CREATE TABLE versions (key TEXT PRIMARY KEY, version) WITHOUT ROWID")
            values = sorted((key, to_json(version).decode()) for key, version in self._recent.items())
            self._db.write(in_bulk("INSERT OR REPLACE INTO versions VALUES (?, ?)", values))
            self._recent = {}

    def clear(self) -> None:
        if self._db:
            self._db.close()
        self._recent, self._db = {}, None


class VersionSieve:
    def __init__(
        self, keys_of: Callable[[Page, Partition], list[Key]], cursor: ValueCursor | None, merges: bool
    ) -> None:
        """`keys_of` gives None for a row that has none. `merges` if the target holds one row for each key."""
        self._keys_of, self._cursor, self._merges = keys_of, cursor, merges
        self._versions: defaultdict[str, _Versions] = defaultdict(_Versions)
        """For each partition that is being read; or one for them all, if the target merges."""
        self._pages = 0

    def forget(self) -> None:
        while self._versions:
            self._versions.popitem()[1].clear()

    def sift(self, page: Page, partition: Partition, new: Sequence[int]) -> Page:
        self._pages += 1
        keys = [key if key is None else f"{page.stream or ''} {key}" for key in self._keys_of(page, partition)]
        versions = self._describe(page, partition, new)
        owner = "" if self._merges else partition.name
        known = self._versions[owner]
        met = known.find([key for key in keys if key])
        latest = {key: version for key, version in zip(keys, versions, strict=True) if key}
        if met or len(latest) < len(keys):
            sifted, latest = self._compare(page, partition, keys, versions, met), met
        else:
            sifted = page if len(new) == len(keys) else page.select(new)
        if page.last and not self._merges:
            self._versions.pop(owner).clear()
        else:
            known.add(latest, KEYS_IN_MEMORY // len(self._versions))
        return sifted

    def _describe(self, page: Page, partition: Partition, new: Sequence[int]) -> list[Version]:
        size = len(page.rows)
        is_child = self._merges and partition.parent is not None
        digests = [each.hex() for each in line_digests(page.rows, None)] if is_child else repeat(None)
        values = self._cursor.values(page.rows) if self._cursor else repeat(None)
        are_new = repeat(True, size) if len(new) == size else map(set(new).__contains__, range(size))
        return list(zip(repeat(partition.scope if is_child else None), digests, values, repeat(self._pages), are_new))

    def _compare(
        self, page: Page, partition: Partition, keys: list[str | None], versions: list[Version], met: dict[str, Version]
    ) -> Page:
        """Brings `met` up to date."""
        taken: list[int] = []
        replacing: set[int] = set()
        for index, (key, version) in enumerate(zip(keys, versions, strict=True)):
            scope, digest, value, _, is_new = version
            earlier = met.get(key) if key else None
            if earlier and earlier[0] != scope and earlier[1] != digest:
                page.faults[index] = SHARED_KEY.format(str(key).partition(" ")[2][:80])
            elif earlier and self._merges and _is_older(value, earlier[2]):
                continue
            elif key:
                was_taken = bool(earlier and earlier[4])
                if earlier and is_new and earlier[3] != self._pages and _is_older(earlier[2], value):
                    _note_shift(partition, earlier[2])
                if is_new and was_taken and self._merges:
                    replacing.add(len(taken))
                met[key] = (scope, digest, value, self._pages, is_new or was_taken)
            if is_new:
                taken.append(index)
        page = page.select(taken)
        page.replacing = replacing
        return page


def _is_older(value: Any, other: Any) -> bool:
    return value is not None and other is not None and bool(rank(value) < rank(other))


def _note_shift(partition: Partition, former_value: Any) -> None:
    partition.has_shifted = True
    if partition.shifted_at is None or _is_older(former_value, partition.shifted_at):
        partition.shifted_at = former_value
