"""Compiled expressions. A plain path such as `row.id` becomes a lookup; anything more goes to Jinja."""

import re
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from rowferry.core.errors import RowError, nearest
from rowferry.core.values import OMIT, Missing, to_text
from rowferry.template.environment import Environment

Names = dict[str, Any]
Evaluate = Callable[[Names], Any]

_PATH = r"(?!(?:true|false|none|null|True|False|None|omit)\b)[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*"
_PLAIN_PATH = re.compile(_PATH)
_PLAIN_HOLE = re.compile(rf"\{{\{{\s*({_PATH})\s*\}}\}}")


class BadExpression(Exception):
    pass


class Expression(Struct):
    evaluate: Evaluate
    names: set[str]
    """The names that it reads, `env` aside. With none, it is a constant."""
    fields: dict[tuple[str, str | None], bool] = {}
    """Each (name, field) that it reads, and whether it must be there. A field of None is the whole value."""
    plain: bool = False
    """It only looks up a name, or one field of it."""


def constant(value: Any) -> Expression:
    return Expression(lambda names: value, set())


def lookup(value: Any, key: Any) -> Any:
    """`a.b`: data only, never an attribute."""
    try:
        return value[key]
    except (LookupError, TypeError):
        return value if isinstance(value, Missing) else Missing(key)


def absent(value: Missing) -> RowError:
    return RowError(f"there is no '{value.missing_name}'. Supply it, or add `| default(omit)` to leave the field out.")


def text_of(value: Any) -> str:
    if isinstance(value, Missing):
        raise absent(value)
    return to_text(value)


def path(name: str, *keys: str) -> Expression:
    def follow(names: Names) -> Any:
        value = names[name]
        for key in keys:
            value = lookup(value, key)
        return value

    return Expression(follow, {name}, {(name, keys[0] if keys else None): True}, len(keys) < 2)


class Scope:
    """The names that an expression may use in one part of a job."""

    def __init__(self, names: Collection[str], env: Environment) -> None:
        self.names = {*names, "now"}
        self.env = env

    def check(self, name: str) -> None:
        if name not in self.names:
            hint = nearest(name, self.names) or (f" For a column, write row.{name}." if "row" in self.names else "")
            raise BadExpression(
                f"'{name}' means nothing here.{hint} The names here are: {', '.join(sorted(self.names))}."
            )

    def env_value(self, name: str, needed: bool) -> Any:
        value = self.env.get(name)
        if value is None and needed:
            raise BadExpression(f"env.{name} is not set. Export it, or add {name}=... to {self.env.file}.")
        return OMIT if value is None else value

    def expression(self, source: str) -> Expression:
        """A bare expression. Braces around it are forgiven."""
        source = source.strip()
        if _PLAIN_PATH.fullmatch(source):
            name, *keys = source.split(".")
            if name == "env" and len(keys) == 1:
                return constant(self.env_value(keys[0], needed=True))
            self.check(name)
            return path(name, *keys)
        parts = self.parts(source if source.startswith("{{") else "{{ " + source + " }}")
        if len(parts) != 1 or isinstance(parts[0], str):
            raise BadExpression("this must be one expression, such as row.id, or row.a ~ '-' ~ row.b.")
        return parts[0]

    def parts(self, source: str) -> list[str | Expression]:
        """A template as its literal text and its expressions, in order."""
        pieces = _PLAIN_HOLE.split(source)
        if any(is_template(text) for text in pieces[::2]):
            from rowferry.template.jinja import compile_parts

            return compile_parts(source, self)
        return [self.expression(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]


def is_template(text: str) -> bool:
    return "{{" in text or ("{%" in text and "%}" in text)
