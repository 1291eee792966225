"""Turns parents into partitions. A parent is known by its `key`, or else by just what its child's request reads."""

from collections.abc import Callable
from typing import Any

from rowferry.core.errors import InputError, ReadError
from rowferry.core.reading import Page, Partition, projected, scope_of
from rowferry.core.secrets import Secrets
from rowferry.job.inputs import LevelPlan
from rowferry.job.job import Fields


def children_of(
    lister: LevelPlan | None, child: LevelPlan | None, needs: Fields, secrets: Secrets
) -> Callable[[Page, Partition], list[Partition]]:
    """`lister` gives the parents, unless they are a list. `child` is given for the last level, which has positions."""

    def names_of(parent: Any, above: Partition) -> dict[str, Any]:
        return {"row": parent, "parent": above.parent, "stream": above.stream}

    def partition_for(parent: Any, above: Partition) -> Partition:
        key = None
        if isinstance(parent, dict):
            key = lister.key(names_of(parent, above)) if lister and lister.key else None
            parent = _as_needed(parent, above.parent, needs)
        identity = parent
        if key and lister:
            identity = [projected(above.parent, lister.parent_identity), key] if above.parent else key
        elif child:
            identity = projected(parent, child.parent_identity)
        scope = secrets.conceal_links(scope_of(above.stream, identity, above.level + 1))
        return Partition(stream=above.stream, level=above.level + 1, scope=scope, parent=parent)

    def children(page: Page, above: Partition) -> list[Partition]:
        for index, fault in page.faults.items():
            error = InputError if page.lines else ReadError
            raise error(f"{page.origin}, {page.unit} {page.lines[index] if page.lines else index}: {fault}")
        rows = page.rows
        if lister and lister.where:
            rows = [row for row in rows if lister.where(names_of(row, above))]
            if not rows:
                lister.check_where(page)
        return [partition_for(row, above) for row in rows]

    return children


def _as_needed(parent: dict[str, Any], grandparent: Any, needs: Fields) -> dict[str, Any]:
    """A partition keeps only the fields of its parent that the job reads."""
    if "parent" in needs and "parent" not in parent:
        parent = {**parent, "parent": grandparent}
    if not needs or None in needs:
        return parent
    return {name: parent[name] for name in needs if name and name in parent}
