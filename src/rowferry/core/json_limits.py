"""How deep and how large a JSON value may be, wherever it comes from."""

MAX_DEPTH = 200
"""Far enough under Python's recursion limit that what was decoded can be encoded again, wherever that happens."""
MAX_VALUES = 5_000_000
"""Decoded, a small value takes thirty times its bytes."""
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def is_too_deep(json: bytes, limit: int = MAX_DEPTH) -> bool:
    """For valid JSON, or lines of it. It works on the bytes, as a walk through the values is several times slower."""
    if len(json) <= 2 * limit or _count(json, b"[", limit + 1) + _count(json, b"{", limit + 1) <= limit:
        return False
    if b"\\" in json:
        json = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = json.translate(_AS_SQUARE, _NOT_STRUCTURE)
    brackets = marks.translate(None, b'"')
    if 2 * marks.count(b'""') != len(marks) - len(brackets):  # some string holds a bracket
        brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    levels = 0
    while brackets and levels < limit:
        brackets = brackets.replace(b"[]", b"")  # takes off the innermost level
        levels += 1
    return bool(brackets)


def _count(json: bytes, mark: bytes, most: int) -> int:
    return len(json) - len(json.replace(mark, b"", most))  # ten times as fast as `count`, which looks at each byte


def has_too_many_values(json: bytes) -> bool:
    """An estimate, made before decoding: marks inside strings count too."""
    is_long_structure = len(json) > MAX_VALUES and json.lstrip().startswith((b"[", b"{"))
    return is_long_structure and sum(map(json.count, b",[{")) > MAX_VALUES
