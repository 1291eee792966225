"""Compiled expressions. A plain path such as `row.id` becomes a lookup; anything more goes to Jinja."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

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


Path = tuple[str, ...]
"""A name and the fields below it: ("parent", "owner", "login")."""


class Term(Struct, frozen=True):
    """A path and the filters that it passes through, as in `row.email | trim | lower`."""

    path: Path
    filters: tuple[tuple[str, str], ...] = ()
    """Each one's name, and the text of its arguments."""


class Expression(Struct):
    """It tells all that is asked of it, so nothing parses its source a second time."""

    evaluate: Evaluate
    names: set[str]
    """The names that it reads, `env` aside. With none, it is a constant."""
    fields: dict[tuple[str, str | None], bool] = {}
    """Each (name, field) that it reads, and whether it must be there. A field of None is the whole value."""
    plain: bool = False
    """It only looks up a name, or one field of it."""
    paths: set[Path] = set()
    env: dict[str, bool] = {}
    """Each `env` name that it reads, and whether it must be set."""
    text: str = ""
    """The same for two expressions that differ only in spacing or quoting. It holds no `env` value."""
    terms: list[Term] = []
    """What it is made of, if it is one term, or a list or a concatenation of them."""

    @property
    def only_path(self) -> Path | None:
        """The path whose value it gives unchanged."""
        is_bare = len(self.terms) == 1 and self.text == text_of_path(self.terms[0].path)
        return self.terms[0].path if is_bare else None


def text_of_path(path: Path) -> str:
    return path[0] + "".join(f".{key}" if key.isidentifier() else f"[{key!r}]" for key in path[1:])


def value_at(names: Names, path: Path) -> Any:
    value: Any = names
    for key in path:
        value = lookup(value, key)
    return value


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

    whole = (name, *keys)
    fields = {(name, keys[0] if keys else None): True}
    return Expression(follow, {name}, fields, len(keys) < 2, {whole}, text=text_of_path(whole), terms=[Term(whole)])


class Scope:
    """The names that an expression may use in one part of a job."""

    def __init__(self, names: Collection[str] | None, env: Environment | None) -> None:
        """With no `names` any is allowed. With no `env` its values are left out, and only their names noted."""
        self.names = {*(names or ()), "now"}
        self._allows_any = names is None
        self.env = env
        self.orders_strictly = False
        """Whether `<` or `>` with a missing value is an error, and not just false."""

    def check(self, name: str) -> None:
        if name not in self.names and not self._allows_any:
            hint = nearest(name, self.names) or (f" For a column, write row.{name}." if "row" in self.names else "")
            raise BadExpression(
                f"'{name}' means nothing here.{hint} The names here are: {', '.join(sorted(self.names))}."
            )

    def env_value(self, name: str, needed: bool) -> Any:
        if self.env is None:
            return OMIT
        value = self.env.get(name)
        if value is None and needed:
            if self.env.is_left_empty(name):
                return ""
            raise BadExpression(f"env.{name} is not set. Export it, or add {name}=... to {self.env.file}.")
        return OMIT if value is None else value

    def expression(self, source: str) -> Expression:
        """A bare expression. Braces around it are forgiven."""
        source = source.strip()
        if _PLAIN_PATH.fullmatch(source):
            name, *keys = source.split(".")
            if name == "env" and len(keys) == 1:
                return replace(constant(self.env_value(keys[0], needed=True)), env={keys[0]: True}, text=source)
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


def env_names(source: str) -> dict[str, bool]:
    """The `env` names in a template, and whether each must be set. For use before their values are known."""
    names: dict[str, bool] = {}
    with suppress(BadExpression):  # compiling the job will say where
        for part in Scope(None, None).parts(source):
            for name, needed in {}.items() if isinstance(part, str) else part.env.items():
                names[name] = needed or names.get(name, False)
    return names
