"""Finds the columns of an output that a composite or converted key is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from rowferry.core.values import Record, to_text
from rowferry.sql.dialect import Unfit
from rowferry.template.expression import Expression, Term

_CONVERSIONS = ("int", "number", "string", "bool", "date", "epoch")
_FOLDS = ("lower", "upper", "trim")


class KeyPart(NamedTuple):
    fields: dict[str, bool]
    """The fields that are made from it, and whether each differs from it in type or folding at most."""
    folds: list[str]
    """What the key does to it that SQL can do under the same name."""


def key_parts(key: Expression, columns: dict[str, Expression], keeps_input: bool) -> list[KeyPart]:
    """Empty if the key is not a list or a concatenation of values."""
    columns = {name: key if column.only_path == ("key",) else column for name, column in columns.items()}
    whole = [name for name, column in columns.items() if column.text == key.text]
    if whole and len(key.terms) != 1:
        return [KeyPart(dict.fromkeys(whole, True), [])]
    terms = {name: column.terms[0] for name, column in columns.items() if len(column.terms) == 1}
    parts = []
    for term in key.terms:
        filters = _changing_filters(term)
        made = {name: _changing_filters(other) for name, other in terms.items() if other.path == term.path}
        is_column = len(term.path) == 2 and term.path[0] == "row"
        if keeps_input and is_column and term.path[1] not in columns:
            made[term.path[1]] = set()
        fields = {name: used <= {*filters, *_FOLDS} for name, used in made.items() if filters <= {*used, *_FOLDS}}
        parts.append(KeyPart(fields, [fold for fold in _FOLDS if fold in filters]))
    return parts


def last_of_each_primary_key(rows: list[Record], fields: Sequence[str]) -> list[Record]:
    latest = {}
    for row in rows:
        for field in fields:
            if row.get(field) is None:  # nulls never match, so the row would be added by every run
                raise Unfit(
                    f"a row has no value for '{field}', which is in its connector's primary key. "
                    f"Give the job an `input.key`, or `output.mode: append`. The row: {to_text(row)[:200]}"
                )
        latest[tuple(to_text(row[field]) for field in fields)] = row
    return list(latest.values())


def _changing_filters(term: Term) -> set[str]:
    """Its filters, less those that only change the type."""
    return {name + arguments for name, arguments in term.filters if name not in _CONVERSIONS}
