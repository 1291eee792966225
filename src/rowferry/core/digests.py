"""Digests by which a row with no key is known when it comes again."""

from itertools import repeat
from operator import itemgetter

from xxhash import xxh3_128_digest, xxh32_intdigest

from rowferry.core.reading import Page
from rowferry.core.rows import Columns
from rowferry.core.values import Record, to_json_lines, to_sorted_json, to_text

_BETWEEN_CELLS = "\x1f"


def content_digests(rows: list[Record], columns: Columns) -> list[bytes]:
    """Over the text of those columns, so a row stays itself when another column is edited, or the file's format."""
    if not columns:
        return list(map(xxh3_128_digest, map(to_sorted_json, rows)))
    try:
        cells = map(itemgetter(*columns), rows)
        texts = map(_BETWEEN_CELLS.join, cells) if len(columns) > 1 else cells
        return list(map(xxh3_128_digest, map(str.encode, texts)))
    except (KeyError, TypeError):  # some are missing, or are not text
        joined = (_BETWEEN_CELLS.join([to_text(row.get(name)) for name in columns]) for row in rows)
        return [xxh3_128_digest(text.encode()) for text in joined]


def line_digests(rows: list[Record], columns: Columns, lines: bytes | None = None, seed: int = 0) -> list[bytes]:
    """Over the rows' JSON, which is quicker for rows from a server. `lines` is that, if it is at hand."""
    if columns:
        lines = to_json_lines([list(map(row.get, columns)) for row in rows])
    elif lines is None:
        lines = to_json_lines(rows)
    return list(map(xxh3_128_digest, lines.split(b"\n")[:-1], repeat(seed)))


def page_digests(page: Page, lines: bytes | None, columns: Columns) -> list[bytes]:
    seed = xxh32_intdigest(page.stream.encode()) if page.stream else 0  # equal rows of two streams are two rows
    return line_digests(page.rows, columns, lines, seed)
