"""How large a template may make a value. The filters and methods that can grow one are checked before they run."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from decimal import Decimal
from typing import Any

from rowferry.core.errors import RowError
from rowferry.template.conversions import MAX_DIGITS

MAX_LENGTH = 64_000_000
MAX_WIDTH = 1_000_000

_SPECIFICATION = re.compile(r"%(?:\([^)]*\))?([-+ #.*\d]*)|\{[^{}:]*:([^}]*)")


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise RowError(f"the value would be too large: over {MAX_LENGTH:,} characters. Build a smaller one.")


def _check_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise RowError(f"a width or a count is too large: over {MAX_WIDTH:,}. Use a smaller one.")


def _check_digits(number: Any) -> None:
    if isinstance(number, Decimal) and abs(number.adjusted()) > MAX_DIGITS:
        raise OverflowError


def joined(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_LENGTH:
            check_length(length)
    return "".join(kept)


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict):
            yield from value.values()
        elif isinstance(value, list | tuple):
            yield from value
        else:
            yield value


@functools.lru_cache(maxsize=16)
def _takes_widths(pattern: str) -> bool:
    """Whether the format takes widths from its arguments. It checks those that it spells out."""
    specifications = " ".join(percent or braces for percent, braces in _SPECIFICATION.findall(pattern))
    _check_width(sum(map(int, re.findall(r"\d+", specifications))))
    return "*" in specifications or "{" in specifications


def check_format(pattern: Any, /, *arguments: Any, **named: Any) -> None:
    """For both % and {} formats."""
    takes_widths = _takes_widths(str(pattern))
    for value in _flattened((*arguments, *named.values())):
        _check_digits(value)
        if takes_widths and isinstance(value, int | Decimal):
            _check_width(abs(int(value)))


# Each of these takes the arguments of the filter or method that it checks, under the same names.


def _pad(value: Any, width: int = 0, *_: Any, length: int = 0, **__: Any) -> None:
    _check_width(max(width, length))


def _batch(value: Any, linecount: int, fill_with: Any = None) -> None:
    if fill_with is not None:
        _check_width(linecount)


def _slice(value: Any, slices: int, fill_with: Any = None) -> None:
    _check_width(slices)


def _expand_tabs(text: Any, tabsize: int = 8) -> None:
    check_length(text.count("\t" if isinstance(text, str) else b"\t") * tabsize)


def _indent(text: str, width: int | str = 4, *_: Any, **__: Any) -> None:
    check_length((text.count("\n") + 1) * (len(width) if isinstance(width, str) else width))


def _wrap(text: str, width: int = 79, break_long_words: bool = True, wrapstring: str = "", *_: Any, **__: Any) -> None:
    check_length(len(text) // max(width, 1) * len(wrapstring or ""))


def _replace(text: Any, old: Any, new: Any, count: int | None = None) -> None:
    if (growth := len(str(new)) - len(str(old))) > 0:
        check_length(str(text).count(str(old)) * growth)


def _join(separator: Any, items: Any) -> None:
    if isinstance(items, Sized):
        check_length(len(items) * len(separator))


def _translate(text: Any, table: Any, *_: Any, **__: Any) -> None:
    check_length(len(text) * max((len(new) for new in _flattened([table]) if isinstance(new, str)), default=1))


CHECKS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _pad),
    **dict.fromkeys(("format", "format_map"), check_format),
    "as_integer_ratio": _check_digits,
    "batch": _batch,
    "expandtabs": _expand_tabs,
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "slice": _slice,
    "translate": _translate,
    "wordwrap": _wrap,
}
