"""A reply as the names that rules and templates see."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from rowferry.core.errors import RowError
from rowferry.core.json_limits import MAX_VALUES, TOO_DEEP, has_too_many_values, is_too_deep
from rowferry.core.values import from_json
from rowferry.core.wire import Reply

_LINK = re.compile(r"<([^>]*)>((?:[^<\"]|\"[^\"]*\")*)")
_RELATION = re.compile(r";\s*rel\s*=\s*(?:\"([^\"]*)\"|([^\s;,]+))", re.I)


class HeaderNames(dict[str, str]):
    """Headers by lower-case name, found in any case."""

    def __missing__(self, name: object) -> str:
        if isinstance(name, str) and name != name.lower():
            return self[name.lower()]
        raise KeyError(name)


class Unreadable(str):
    """The text of a JSON reply that is past a limit. Asking for a part is an error: it may be there, unseen."""

    why: str

    def __getitem__(self, key: Any) -> str:
        if isinstance(key, slice):
            return super().__getitem__(key)
        raise RowError(self.why)


def text_of(reply: Reply) -> str:
    import webencodings

    charset = re.search(r"charset=\"?([\w-]+)", reply.headers.get("content-type") or "", re.I)
    return str(webencodings.decode(reply.body, (charset and webencodings.lookup(charset[1])) or "utf-8")[0])


def body_of(reply: Reply) -> Any:
    """Parsed JSON, else text."""
    try:
        return _parse(reply.body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        text = text_of(reply)
    try:
        return _parse(text.encode()) if "\ufffd" not in text else text
    except msgspec.DecodeError:
        return text


def _parse(json: bytes) -> Any:
    if has_too_many_values(json):
        return _unreadable(json, f"holds over {MAX_VALUES:,} values. Ask for less at once.")
    try:
        value = from_json(json)
        if not is_too_deep(json):
            return value
    except msgspec.DecodeError as error:
        if "out of range" not in str(error):
            raise
        return _unreadable(json, "holds a number that is out of range. Ask the API to leave that field out.")
    except RecursionError:
        pass
    return _unreadable(json, f"is {TOO_DEEP}. Ask the API to leave the deep field out.")


def _unreadable(json: bytes, why: str) -> Unreadable:
    text = Unreadable(json.decode(errors="replace"))
    text.why = f"the reply {why}"
    return text


def links_of(header: str) -> dict[str, str]:
    links: dict[str, str] = {}
    for url, parameters in _LINK.findall(header):
        if relation := _RELATION.search(parameters):
            for name in (relation[1] or relation[2] or "").lower().split():
                links.setdefault(name, url)
    return links


def fill_names(names: dict[str, Any], reply: Reply, used: Collection[str]) -> None:
    if "body" in used:
        names["body"] = body_of(reply)
    if "headers" in used or "links" in used:
        names["headers"] = HeaderNames(reply.headers.to_dict())
        names["links"] = links_of(names["headers"].get("link", ""))
