"""Notices a reply that names a next page which the job is not going to read."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rowferry.core.values import Missing
from rowferry.template.expression import Expression, Names, Path, lookup, text_of_path

SEARCHED_LEVELS = 4
_FLAG = re.compile(r"has(more|next)(page|pages|results|items|data)?|more(results|records|available|itemsincollection)")
_POINTER = re.compile(r"(odata)?next(page|records)?(url|uri|link|cursor|token|offset|marker)?|continuationtoken")


class Sign(NamedTuple):
    field: str
    advice: str
    """The `paginate` that would follow it."""


def is_nothing(value: Any) -> bool:
    return value is None or value is False or isinstance(value, Missing) or value in ("", [], {})


def lacking(expression: Expression, names: Names) -> list[Path]:
    """The parts of the reply that the expression names, and that are not there."""
    paths = [path for path in sorted(expression.paths) if path[0] in ("body", "headers", "links")]
    return [path for path in paths if isinstance(_at(names, path), Missing)]


def sure_sign(names: Names) -> Sign | None:
    """A `Link` header or a flag, which can mean nothing else."""
    if names["links"].get("next"):
        return Sign("a `Link` header with rel=next", "{next_url: links.next}")
    for path, value in _fields(names):
        if value is True and _FLAG.fullmatch(_loosely(path[-1])):
            flag = text_of_path(path)
            return Sign(f"`{flag}`", f"{{next: (page or 1) + 1, while: {flag}}}")
    return None


def likely_sign(names: Names, wanted: list[Path], known: list[Any]) -> Sign | None:
    """A field that is named like a next page, or nearly as the job has it. `known` are values that mean otherwise."""
    fields = [(path, value) for path, value in _fields(names) if value and value not in known]
    says_no_more = any(value is False and _FLAG.fullmatch(_loosely(path[-1])) for path, value in _fields(names))
    if says_no_more or not names["records"]:
        return None
    spellings = [_loosely(path[-1]) for path in wanted]
    for path, value in fields:
        name = _loosely(path[-1])
        if path[-2] == "next" and name in ("href", "url", "link", "after"):
            name = "next"
        if _POINTER.fullmatch(name) or difflib.get_close_matches(name, spellings, cutoff=0.8):
            is_link = isinstance(value, str) and re.match(r"https?://|[/?]", value)
            return Sign(f"`{text_of_path(path)}`", f"{{{'next_url' if is_link else 'next'}: {text_of_path(path)}}}")
    return None


def _at(names: Names, path: Path) -> Any:
    value: Any = names
    for key in path:
        value = lookup(value, key)
    return value


def _fields(names: Names) -> Iterator[tuple[Path, Any]]:
    """The body's values that lie outside its rows."""
    first_row = names["records"][0] if names["records"] else None

    def below(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        if not isinstance(value, dict) or value is first_row or len(path) > SEARCHED_LEVELS:
            return
        for name, item in value.items():
            if isinstance(item, dict):
                yield from below(item, (*path, name))
            elif not isinstance(item, list):
                yield (*path, name), item

    return below(names["body"], ("body",))


def _loosely(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.casefold())
