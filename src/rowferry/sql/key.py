"""Finds the columns of an output that a composite or converted key is made of."""

import re
from typing import Any, NamedTuple

_PATH = r"""\w+(?:\.\w+|\[(?:'[^']*'|"[^"]*")\])*"""
_TERM = re.compile(rf"\s*({_PATH})((?:\s*\|\s*\w+(?:\([^()]*\))?)*)\s*")
# Text with a letter or a digit is no separator: it may be all that tells two jobs' rows apart.
_SEPARATOR = re.compile(r"""(?:~\s*(?:'[^\w']*'|"[^\w"]*")\s*)?~|,(?![^()]*\))""")
_CONVERSIONS = ("int", "number", "string", "bool", "date", "epoch")
_FOLDS = ("lower", "upper", "trim")


class KeyPart(NamedTuple):
    fields: dict[str, bool]
    """The fields that are made from it, and whether each differs from it in type or folding at most."""
    folds: list[str]
    """What the key does to it that SQL can do under the same name."""


def key_parts(key: str, columns: dict[str, Any], keeps_input: bool) -> list[KeyPart]:
    """Empty if the key is not a list or a concatenation of values."""
    key = key.strip().removeprefix("{{").removesuffix("}}").strip()
    sources = {name: _source(node) for name, node in columns.items()}
    if whole := [name for name, source in sources.items() if source in ("key", key) and not _TERM.fullmatch(key)]:
        return [KeyPart(dict.fromkeys(whole, True), [])]
    terms = {name: _term(key if source == "key" else source) for name, source in sources.items()}
    parts = []
    for source in _SEPARATOR.split(re.sub(r"^[(\[](.*)[)\]](\s*\|\s*join\([^()]*\))?$", r"\1", key)):
        path, filters = _term(source)
        if not path:
            return []
        is_kept = keeps_input and len(path) == 2 and path[0] == "row" and path[1] not in columns
        made = {name: used for name, (other, used) in terms.items() if other == path}
        made |= {path[1]: set()} if is_kept else {}
        fields = {name: used <= {*filters, *_FOLDS} for name, used in made.items() if filters <= {*used, *_FOLDS}}
        parts.append(KeyPart(fields, [fold for fold in _FOLDS if fold in filters]))
    return parts


def _source(node: Any) -> str:
    if isinstance(node, dict) and len(node) == 1 and node.keys() <= {"from", "from_column"}:
        return f"row[{str(*node.values())!r}]"
    found = re.fullmatch(r"\{\{([^{}]*)\}\}", str(node))
    return found[1].strip() if found else ""


def _term(source: str) -> tuple[list[str], set[str]]:
    """The path that it reads, and its filters but those that only change the type."""
    if not (term := _TERM.fullmatch(source)):
        return [], set()
    path = ["".join(step) for step in re.findall(r"""(\w+)|'([^']*)'|"([^"]*)\"""", term[1])]
    filters = re.findall(r"(\w+)(\([^()]*\))?", term[2])
    return path, {name + arguments for name, arguments in filters if name not in _CONVERSIONS}
