"""Notices two keys that come to the same column values, such as 007 and 7 under `int`, however far apart."""

import sqlite3
from collections.abc import Sequence

from rowferry.sql.dialect import Unfit

Pair = tuple[str, str]
"""What the key's columns hold, and the key as the job worked it out."""

# Another key for the same columns breaks NOT NULL, so the usual case takes one statement for each row.
_ADD = "INSERT INTO seen VALUES (?, ?) ON CONFLICT (held) DO UPDATE SET key = NULL WHERE key <> excluded.key"


class KeyClash(Unfit):
    def __init__(self, earlier: Pair, key: str, fields: Sequence[str]) -> None:
        super().__init__(
            f"the keys {earlier[1]!r} and {key!r} would be one row, with the same {', '.join(fields)}. "
            "Convert `input.key` and `output.columns` alike."
        )
        self.earlier = earlier


class SeenKeys:
    """They are kept in a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._scratch = sqlite3.connect("", check_same_thread=False)
        self._scratch.execute("PRAGMA journal_mode = OFF")
        self._scratch.execute("CREATE TABLE seen (held TEXT PRIMARY KEY, key TEXT NOT NULL) WITHOUT ROWID")

    def add(self, pairs: list[Pair], fields: Sequence[str]) -> None:
        try:
            self._scratch.executemany(_ADD, pairs)
        except sqlite3.IntegrityError:
            for held, key in pairs:
                (earlier,) = self._scratch.execute("SELECT key FROM seen WHERE held = ?", (held,)).fetchone()
                if earlier != key:
                    raise KeyClash((held, earlier), key, fields) from None
            raise

    def close(self) -> None:
        self._scratch.close()
