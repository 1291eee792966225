"""A multiset of digests, of any size, in flat memory."""

from collections.abc import Iterable, Sequence

from rowferry.core.known import DIGEST_BYTES
from rowferry.state.database import Sqlite, in_bulk, read_among


class Bag:
    def __init__(self, joined_digests: Iterable[bytes]) -> None:
        self._db = Sqlite.scratch("CREATE TABLE bag (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID")
        self._size = 0
        for joined in joined_digests:
            digests = [(joined[at : at + DIGEST_BYTES],) for at in range(0, len(joined), DIGEST_BYTES)]
            self._db.write(
                in_bulk("INSERT INTO bag VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1", digests)
            )
            self._size += len(digests)

    def __bool__(self) -> bool:
        return self._size > 0

    def __del__(self) -> None:
        self._db.close()

    def take(self, digests: Sequence[bytes]) -> set[int]:
        if not self._size:
            return set()
        counts = dict(read_among(self._db, "SELECT digest, count FROM bag WHERE digest IN ({})", digests))
        taken = set()
        for index, digest in enumerate(digests if counts else ()):
            if counts.get(digest):
                counts[digest] -= 1
                taken.add(index)
        if taken:
            self._db.write(
                [("UPDATE bag SET count = ? WHERE digest = ?", [(n, digest) for digest, n in counts.items()])]
            )
            self._size -= len(taken)
        return taken
