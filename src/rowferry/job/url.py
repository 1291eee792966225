"""URL templates and forms, in which a row's text stays text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urljoin

from rowferry.core.errors import RowError
from rowferry.core.values import OMIT, to_text
from rowferry.core.wire import origin_of
from rowferry.template.compiler import Compiler
from rowferry.template.expression import Evaluate, Expression, Names
from rowferry.template.place import Place, dotted

BASE = "\0base"
"""Under this name is the address that a link in a reply came from."""

_UNRESERVED = re.compile(r"[A-Za-z0-9_~-][A-Za-z0-9_.~-]*")
_PAST_THE_HOST = re.compile(r"\w+://[^/?]*[/?]")
_LEFT_OUT = "\0"
_EMPTY = "\1"
_BAD_SEGMENT = re.compile(r"/(?:\x01*\.){0,2}\x01+\.?(?=/|$)")


def encode(text: str) -> str:
    return text if _UNRESERVED.fullmatch(text) else quote(text, safe="")


@lru_cache(1024, typed=True)
def _encode_name(name: object) -> str:
    return encode(str(name))


def _pairs(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _pairs(f"{name}[{key}]", item)
    else:
        yield f"{encode(name)}={encode(to_text(value))}"


def encode_form(fields: Any, label: str) -> str:
    """A mapping as a query or a form, nested as a[b][0]. A list under a name that ends in [] repeats that name."""
    if fields is OMIT:
        return ""
    if not isinstance(fields, dict):
        raise RowError(f"{label}: this must be a mapping of names to values.")
    pairs: list[str] = []
    for name, value in fields.items():
        if type(value) is str:
            pairs.append(f"{_encode_name(name)}={encode(value)}")
            continue
        repeats = isinstance(value, list) and str(name).endswith("[]")
        for item in value if repeats else [value]:
            pairs += _pairs(str(name), item)
    return "&".join(pairs)


class UrlTemplate:
    def __init__(self, compiler: Compiler, source: str, place: Place, from_replies: set[str]) -> None:
        self._label = dotted(place)
        parts = _merge_constants(compiler.parts(source.strip(), place))
        self._pieces: list[str | Evaluate] = []
        self.origin: str | None = None
        """The origin, if it is the same for every row."""
        self.prefix = parts[0] if parts and isinstance(parts[0], str) else ""
        self.fixed = len(parts) == 1 and bool(self.prefix)
        self.build: Evaluate = self._fill
        if len(parts) == 1 and isinstance(parts[0], Expression) and parts[0].names & from_replies:
            self._link = parts[0].evaluate
            self.build = self._follow_link
            return
        shape = ""  # the URL with a stand-in for each value
        for part in parts:
            if isinstance(part, str):
                self._pieces.append(part)
                shape += part
            else:
                self._pieces.append(self._encoder(part, shape))
                shape += "http://token" if not shape and part.names == {"token"} else "0"
        try:
            origin = origin_of(shape)
        except ValueError as error:
            why = f"this is not a usable address: {error}. A row's value can be a part of the path, but not all of it."
            raise compiler.document.error(place, why) from None
        if self.fixed:
            self.build = lambda names: self.prefix
        if shape == self.prefix or _PAST_THE_HOST.match(self.prefix):
            self.origin = origin

    def _encoder(self, part: Expression, before: str) -> Evaluate:
        evaluate = part.evaluate
        if part.names == {"token"}:
            return lambda names: to_text(evaluate(names))
        in_query, in_host = "?" in before, not _PAST_THE_HOST.match(before)

        def encoded(names: Names) -> str:
            value = evaluate(names)
            if value is OMIT:
                return _LEFT_OUT if in_query else _EMPTY
            text = to_text(value)
            if in_host and not re.fullmatch(r"[A-Za-z0-9-]+", text):
                raise RowError(f"{self._label}: '{text[:80]}' cannot be part of a host name. Is a / missing before it?")
            # The mark lets _fill tell a segment that a value emptied, or made of dots, from one the job wrote.
            return text if _UNRESERVED.fullmatch(text) else quote(text, safe="") + _EMPTY

        return encoded

    def _fill(self, names: Names) -> str:
        url = ""
        for piece in self._pieces:
            url += piece if isinstance(piece, str) else piece(names)
        if _EMPTY not in url and _LEFT_OUT not in url:
            return url
        address, _, query = url.partition("?")
        if _BAD_SEGMENT.search(address):
            raise RowError(
                f"{self._label}: a value in the path is empty, '.' or '..', which would name another address."
            )
        query = "&".join(pair for pair in query.split("&") if _LEFT_OUT not in pair)
        return (f"{address}?{query}" if query else address).replace(_EMPTY, "")

    def _follow_link(self, names: Names) -> str:
        link, base = self._link(names), names.get(BASE) or ""
        try:
            url = urljoin(base, link) if isinstance(link, str) and link else ""
            if origin_of(url) == origin_of(base):
                return url
        except ValueError:
            pass
        raise RowError(f"{self._label}: '{to_text(link)[:200]}' is not an address on the server that gave it.")


def _merge_constants(parts: list[str | Expression]) -> list[str | Expression]:
    """The parts, with the job's own text and `env` values, which stand as they are, joined into text."""
    merged: list[str | Expression] = []
    for part in parts:
        if isinstance(part, Expression) and not part.names:
            value = part.evaluate({})
            part = "" if value is OMIT else to_text(value).strip()
        if isinstance(part, str) and merged and isinstance(last := merged[-1], str):
            if part.startswith("/") and not last.endswith("//"):  # a base URL may end in a slash, or not
                last = last.removesuffix("/")
            merged[-1] = last + part
        else:
            merged.append(part)
    return merged
