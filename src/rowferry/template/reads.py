"""What a Jinja expression reads, told from its tree as it was written."""

import re
from collections.abc import Collection, Iterator

from jinja2 import nodes

from rowferry.template.expression import Path, Term, text_of_path

_NOT_DATA = ("env", "omit", "null")


def path_of(node: nodes.Node) -> Path | None:
    if isinstance(node, nodes.Name):
        return (node.name,)
    key = None
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    if not isinstance(key, str):
        return None
    owner = path_of(node.node)  # type: ignore[attr-defined]
    return (*owner, key) if owner else None


def paths_in(node: nodes.Node, local: Collection[str]) -> Iterator[Path]:
    """Each as long as it can be told: `parent.owner.login`, and not `parent.owner` too."""
    children = list(node.iter_child_nodes())
    if path := path_of(node):
        children = []
        if path[0] not in _NOT_DATA and path[0] not in local:
            yield path
    elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        children[0] = node.node.node  # in `row.name.lower()`, `lower` is no field
    for child in children:
        yield from paths_in(child, local)


def canonical_text(node: nodes.Node) -> str:
    path = path_of(node)
    return text_of_path(path) if path else repr(node)


def terms_of(node: nodes.Node) -> list[Term]:
    """Empty unless it is one term, or a list or a concatenation of them."""
    if isinstance(node, nodes.Filter) and node.name == "join" and isinstance(node.node, nodes.List | nodes.Tuple):
        node = node.node
    items: list[nodes.Node] = [node]
    if isinstance(node, nodes.List | nodes.Tuple):
        items = list(node.items)
    elif isinstance(node, nodes.Concat):
        items = [item for item in node.nodes if not _is_separator(item)]
    terms = [term for term in map(_term, items) if term]
    return terms if len(terms) == len(items) else []


def _is_separator(node: nodes.Node) -> bool:
    """Text with a letter or a digit is none: it may be all that tells two jobs' rows apart."""
    return isinstance(node, nodes.Const) and isinstance(node.value, str) and not re.search(r"\w", node.value)


def _term(node: nodes.Node | None) -> Term | None:
    filters: list[tuple[str, str]] = []
    while isinstance(node, nodes.Filter):
        filters.insert(0, (node.name, "".join(map(repr, [*node.args, *node.kwargs]))))
        node = node.node
    path = path_of(node) if node else None
    return Term(path, tuple(filters)) if path else None
