"""Values of a job file (columns, literals, templates, and structures of them) compiled to functions."""

import re
from collections.abc import Callable, Collection
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from rowferry.core.errors import RowError
from rowferry.core.values import OMIT, Missing, to_json, to_text
from rowferry.template.environment import Environment
from rowferry.template.expression import (
    BadExpression,
    Evaluate,
    Expression,
    Names,
    Scope,
    absent,
    constant,
    is_template,
    path,
    text_of,
)
from rowferry.template.place import Locator, Place, dotted


def _as_row_error(label: str, error: Exception) -> RowError:
    if re.search(
        r"not supported between instances of ('str' and '(int|decimal)|'(int|decimal.Decimal)' and 'str')", str(error)
    ):
        return RowError(f"{label}: text cannot be compared with a number. Convert it in the job, with `| number`.")
    if isinstance(error, ArithmeticError):
        return RowError(f"{label}: the calculation is impossible or too large. Check its numbers.")
    if isinstance(error, MemoryError):
        return RowError(f"{label}: it ran out of memory. Build a smaller value.")
    if isinstance(error, TypeError | AttributeError):
        advice = "Check the filter's arguments, or convert the value first, as with `| number` or `| string`."
        return RowError(f"{label}: a value is of the wrong kind ({error}). {advice}")
    return RowError(f"{label}: {error}")


def _column_of(node: Any) -> str | None:
    if isinstance(node, dict) and len(node) == 1:
        column = node.get("from", node.get("from_column"))
        if isinstance(column, str | int) and not isinstance(column, bool) and not is_template(str(column)):
            return str(column)
    return None


def _column_in(node: Any) -> str | None:
    items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return _column_of(node) or next(filter(None, map(_column_in, items)), None)


def is_column(node: Any) -> bool:
    return _column_of(node) is not None


def is_mapping(node: Any) -> bool:
    """Whether the job spells out its fields."""
    return isinstance(node, dict) and _column_of(node) is None and node.keys() != {"value"}


class Compiler:
    """Compiles one part of a job, and keeps every expression in it as a leaf."""

    def __init__(
        self, document: Locator, env: Environment, names: Collection[str] | None, lenient: bool = False
    ) -> None:
        self.document = document
        self.scope = Scope(names, env)
        self.leaves: list[Expression] = []
        self.narrowed: set[str] = set()
        """For a rule, the fields of which it reads only a part."""
        self._lenient = lenient
        """Whether a missing value is null, not an error."""

    @property
    def names(self) -> set[str]:
        return {name for leaf in self.leaves for name in leaf.names}

    def expression(self, source: str | bool | int, place: Place) -> Evaluate:
        return self.bare(source, place).evaluate

    def bare(self, source: str | bool | int, place: Place) -> Expression:
        """An expression with no braces, which may give a missing value."""
        if not isinstance(source, str):
            return constant(source)
        return self._guarded(self._checked(place, self.scope.expression, source), place, None)

    def value(self, node: Any, place: Place) -> Expression:
        """Any value. It gives OMIT for a field that is to be left out."""
        if (column := _column_of(node)) is not None:
            return self._leaf(self._column(column, place), place)
        if isinstance(node, dict) and node.keys() == {"value"}:
            return constant(self._literal(node["value"], place))
        if isinstance(node, dict):
            return self._folded(self._mapping(node, place), place)
        if isinstance(node, list):
            return self._folded(self._sequence(node, place), place)
        if not isinstance(node, str) or not is_template(node):
            return constant(node)
        parts = self.parts(node, place)
        if len(parts) == 1 and not isinstance(parts[0], str):
            return parts[0]
        return self._folded(_joined(parts), place)

    def parts(self, source: str, place: Place) -> list[str | Expression]:
        parts = self._checked(place, self.scope.parts, source)
        return [part if isinstance(part, str) else self._leaf(part, place) for part in parts]

    def fixed(self, node: Any, place: Place) -> Any:
        """A value that is the same for every row."""
        compiled = self.value(node, place)
        if compiled.names:
            raise self.document.error(place, f"only `env` can be used here, not {min(compiled.names)}.")
        return compiled.evaluate({})

    def fixed_text(self, node: Any, place: Place) -> str:
        before = len(self.leaves)
        value = self.fixed(node, place)
        needed = [name for leaf in self.leaves[before:] for name, is_needed in leaf.env.items() if is_needed]
        if value == "" and needed:  # an empty path or address would pass for none
            raise self.document.error(place, f"env.{needed[0]} is empty, and this needs a value. Give it one.")
        return "" if value is OMIT else to_text(value)

    def _checked(self, place: Place, compile_source: Callable[[str], Any], source: str) -> Any:
        try:
            return compile_source(source)
        except BadExpression as error:
            raise self.document.error(place, str(error)) from None

    def _column(self, column: str, place: Place) -> Expression:
        self._checked(place, self.scope.check, "row")
        return path("row", column)

    def _literal(self, value: Any, place: Place) -> Any:
        if re.search(r"\{\{\s*row\b", to_json(value).decode()):
            example = "\"{{ {'value': row.id} }}\""
            raise self.document.error(place, f"`value` is never a template. For a field named value, write {example}.")
        if "row" in self.scope.names and (column := _column_in(value)):
            raise self.document.error(
                place,
                f"`value` is a literal, so {{from: {column}}} would not be read as a column. "
                f"For a field named value, write \"{{{{ {{'value': row[{column!r}]}} }}}}\"; "
                f"for a field named from, \"{{{{ {{'from': {column!r}}} }}}}\".",
            )
        return value

    def _leaf(self, expression: Expression, place: Place) -> Expression:
        def missing(value: Missing) -> None:
            if not self._lenient:
                raise absent(value)

        return self._folded(self._guarded(expression, place, missing), place)

    def _guarded(self, inner: Expression, place: Place, missing: Callable[[Missing], Any] | None) -> Expression:
        """The expression, with whatever goes wrong in it turned into that row's error."""
        evaluate, label = inner.evaluate, dotted(place)

        def guarded(names: Names) -> Any:
            try:
                value = evaluate(names)
                if missing and type(value) is not str and isinstance(value, Missing) and value is not OMIT:
                    return missing(value)
            except Exception as error:  # a filter can raise anything
                raise _as_row_error(label, error) from None
            return value

        def field_or_guarded(names: Names) -> Any:
            try:
                return names[name][field]
            except (LookupError, TypeError):
                return guarded(names)

        name, field = next(iter(inner.fields)) if inner.plain else ("", None)
        self.leaves.append(replace(inner, evaluate=field_or_guarded if field else guarded))
        return self.leaves[-1]

    def _folded(self, expression: Expression, place: Place) -> Expression:
        try:
            if expression.names:
                return expression
            return replace(expression, evaluate=constant(expression.evaluate({})).evaluate)
        except RowError as error:
            raise self.document.error(place, str(error).removeprefix(f"{dotted(place)}: ")) from None

    def _mapping(self, node: dict[str, Any], place: Place) -> Expression:
        if key := next(filter(is_template, node), None):
            raise self.document.error((*place, key), 'a key cannot be a template. Write "{{ {row.name: row.value} }}".')
        compiled = {key: self.value(item, (*place, key)) for key, item in node.items()}
        fields = [(key, item.evaluate) for key, item in compiled.items()]

        def build(names: Names) -> dict[str, Any]:
            return {key: value for key, evaluate in fields if (value := evaluate(names)) is not OMIT}

        def build_from_columns(names: Names) -> dict[str, Any]:
            try:
                return dict(zip(keys, pick(names["row"])))  # noqa: B905 (a keyword doubles the cost of this line)
            except KeyError:
                return build(names)

        used = {name for item in compiled.values() for name in item.names}
        columns = [_column_of(item) for item in node.values()]
        if len(columns) > 1 and None not in columns:
            keys, pick = tuple(node), itemgetter(*columns)
            return Expression(build_from_columns, used)
        return Expression(build, used)

    def _sequence(self, node: list[Any], place: Place) -> Expression:
        compiled = [self.value(item, (*place, index)) for index, item in enumerate(node)]
        items = [item.evaluate for item in compiled]
        return Expression(
            lambda names: [value for evaluate in items if (value := evaluate(names)) is not OMIT],
            {name for item in compiled for name in item.names},
        )


def _joined(parts: list[str | Expression]) -> Expression:
    compiled = [constant(part) if isinstance(part, str) else part for part in parts]
    pieces = [part.evaluate for part in compiled]

    def join(names: Names) -> Any:
        text = ""
        for evaluate in pieces:
            if (value := evaluate(names)) is OMIT:
                return OMIT
            text += value if type(value) is str else text_of(value)
        return text

    return Expression(join, {name for part in compiled for name in part.names})
