"""Notices a reply that names a next page which the job is not going to read."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rowferry.core.values import Missing
from rowferry.template.expression import Expression, Names, Path, text_of_path, value_at

SEARCHED_LEVELS = 8
_FLAG = re.compile(r"has(more|next)(page|pages|results|items|data)?|more(results|records|available|itemsincollection)")
_END_FLAG = re.compile(r"endofstream|islast(page)?|last|done")
_POINTER = re.compile(
    r"(odata)?next(page|records)?(url|uri|link|cursor|token|offset|marker)?"
    r"|continuationtoken|continue|after(url|cursor)|scrollid|offset"
)
_TOTAL = re.compile(r"(odata|total)(count|items|elements|size|results|records|entries)")
_PAGE_SIZES = {"limit", "perpage", "pagesize", "maxresults", "relation"}
"""Beside one of these, a bare `total` is a count of rows, and no sum of money. The last is Elasticsearch's."""


class Sign(NamedTuple):
    field: str
    advice: str
    """The `paginate` that would follow it."""


def is_nothing(value: Any) -> bool:
    return value is None or value is False or isinstance(value, Missing) or value in ("", [], {})


def lacking(expression: Expression, names: Names) -> list[Path]:
    """The parts of the reply that the expression names, and that are not there."""
    paths = [path for path in sorted(expression.paths) if path[0] in ("body", "headers", "links")]
    return [path for path in paths if isinstance(value_at(names, path), Missing)]


def list_of_rows(body: Any) -> str | None:
    """A field with the usual name of a page's rows, if it holds some."""
    for name in ("data", "results", "items", "records", "value", "values") if isinstance(body, dict) else ():
        if isinstance(rows := body.get(name), list) and rows and isinstance(rows[0], dict):
            return f"body.{name}"
    return None


def sure_sign(names: Names) -> Sign | None:
    """A `Link` header or a flag, which can mean nothing else."""
    if names["links"].get("next"):
        return Sign("a `Link` header with rel=next", "{next_url: links.next}")
    fields = dict(_fields(names))
    for path, value in fields.items():
        if value is True and _FLAG.fullmatch(_loosely(path[-1])):
            cursor = next((each for each in fields if _loosely(each[-1]) == "endcursor"), None)
            guess = "records[-1].id" if fields.get(("body", "object")) == "list" else "(page or 1) + 1"
            following = text_of_path(cursor) if cursor else guess
            return Sign(f"`{text_of_path(path)}`", _mapping({"next": following, "while": text_of_path(path)}))
    return None


def likely_sign(names: Names, wanted: list[Path], known: list[Any]) -> Sign | None:
    """A field that is named like a next page, or nearly as the job has it. `known` are values that mean otherwise."""
    fields = dict(_fields(names))
    if not names["records"] or any(_says_no_more(path, value) for path, value in fields.items()):
        return None
    spellings = [_loosely(path[-1]) for path in wanted]
    for path, value in fields.items():
        name = _loosely(path[-1])
        if not value or value in known or (name == "offset" and not _is_token(value)):
            continue
        if path[-2] == "next" and name in ("href", "url", "link", "after"):
            name = "next"
        if _POINTER.fullmatch(name) or difflib.get_close_matches(name, spellings, cutoff=0.8):
            is_link = isinstance(value, str) and re.match(r"https?://|[/?]", value)
            return Sign(f"`{text_of_path(path)}`", _mapping({"next_url" if is_link else "next": text_of_path(path)}))
    return _greater_total(names, fields)


def _greater_total(names: Names, fields: dict[Path, Any]) -> Sign | None:
    has_page_size = any(_loosely(path[-1]) in _PAGE_SIZES for path in fields)
    totals = {
        text_of_path(path): value
        for path, value in fields.items()
        if _TOTAL.fullmatch(_loosely(path[-1])) or (has_page_size and "total" in path[-2:])
    }
    totals["headers['x-total-count']"] = names["headers"].get("x-total-count")
    for field, total in totals.items():
        if re.fullmatch(r"[0-9]{1,15}", str(total)) and int(total) > len(names["records"]):
            advice = {"next": "(page or 0) + records | length", "while": "records", "total": field}
            return Sign(f"`{field}`, which is {total}", _mapping(advice))
    return None


def _says_no_more(path: Path, value: Any) -> bool:
    pattern = _END_FLAG if value is True else _FLAG if value is False else None
    return bool(pattern and pattern.fullmatch(_loosely(path[-1])))


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and not value.isdigit()


def _mapping(entries: dict[str, str]) -> str:
    """As YAML, in which brackets need quotes."""
    return (
        "{" + ", ".join(f'{key}: "{text}"' if "[" in text else f"{key}: {text}" for key, text in entries.items()) + "}"
    )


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
