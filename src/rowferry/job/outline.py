"""A part of a job as it can be compared and stored: with `env` values put in, and credentials taken out.

A credential is known by where it stands. That is `auth`, a password in a URL, a header, parameter or field with a
credential's name, and an `env` variable with such a name. A value that reads the row, its parent or a reply is never
one, so `device_token: {from: token}` is data.
"""

import hashlib
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from rowferry.core.credentials import is_literal_credential, names_credential
from rowferry.core.secrets import PASSWORD_IN_URL
from rowferry.core.values import OMIT, to_json, to_text
from rowferry.template.compiler import Compiler, is_column, is_mapping
from rowferry.template.environment import Environment
from rowferry.template.expression import Expression, is_template
from rowferry.template.place import Locator, Place, dotted

_FIELD_IN_TEXT = re.compile(r'(?<![\w-])([\w-]+)(?:"?\s*[:=]\s*"([^"\0]+)|=([^&\s"\0]+)|>([^<\0]+)</)')
"""`name=value`, `"name": "value"` or `<name>value</`."""
_HOLE = "\0"
"""Stands in a text for a credential, or for an expression whose value is not known yet or must not count."""
_SCHEME = re.compile(r"^(Bearer|Basic|Token|ApiKey|Bot|OAuth) +", re.IGNORECASE)
_LEAST_PIN = 1000
"""A smaller number under a credential's name is a flag or a count."""


class Credential(Struct):
    place: Place
    value: str
    is_literal: bool
    """The job spells it out."""
    varies: bool = False


class Value(Struct):
    """One value of the job. Only `shown` can be read; the rest are digests."""

    resolved: str
    written: str
    """With `env` names in place of their values."""
    env: dict[str, str]
    """The settings that it reads: not credentials, and not those in `state.varies`."""
    shown: str

    def is_same(self, earlier: "Value") -> bool:
        """A name that has been added to `state.varies` since no longer counts."""
        if self.resolved == earlier.resolved:
            return True
        return self.written == earlier.written and self.env.items() <= earlier.env.items()


def digest(value: Any) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()[:32]


class Outline:
    def __init__(self, document: Locator, env: Environment, varies: Collection[str]) -> None:
        self._compiler = Compiler(document, env, None, lenient=True)
        self._env, self._varies = env, varies
        self.values: dict[str, Value] = {}
        """By place."""
        self.credentials: list[Credential] = []
        self.holes: list[Expression] = []
        """The expressions that have a value only when there is a row, a parent or a reply."""
        self.hides = False
        """Whether a credential or a varying name was left out of what it holds."""

    @property
    def digest(self) -> str:
        """Its own place in the job does not count, so `request` may become the first of `steps`."""
        return digest(sorted((place.partition(".")[2], value.resolved) for place, value in self.values.items()))

    def leaves_out(self, expression: Expression) -> bool:
        return any(map(self._leaves_out, expression.env))

    def add(self, node: Any, place: Place, name: str = "") -> None:
        """Any value of the job. `name` is that of the field which holds it."""
        if is_column(node):
            column = self._compiler.value(node, place)
            self._add_parts([column], place, name, "{{ " + column.text + " }}")
        elif is_mapping(node) and node:
            for key, item in node.items():
                self.add(item, (*place, key), key)
        elif isinstance(node, list) and node:
            for index, item in enumerate(node):
                self.add(item, (*place, index), name)
        elif isinstance(node, str) and is_template(node):
            self._add_parts(self._compiler.parts(node, place), place, name, node)
        else:
            self._add_literal(self._compiler.fixed(node, place), place, name)

    def add_expression(self, source: str | bool | int | None, place: Place) -> None:
        if isinstance(source, str):
            self._add_parts([self._compiler.bare(source, place)], place, "", source)
        elif source is not None:
            self._add_literal(source, place, "")

    def add_text(self, text: str | None, place: Place) -> None:
        """Text that is no template, such as SQL."""
        if text is not None:
            self.values[dotted(place)] = Value(digest(text), digest(text), {}, text)

    def add_credential(self, node: Any, place: Place) -> None:
        """A value that is a credential for where it stands, unless it reads a row or a reply."""
        before = len(self._compiler.leaves)
        compiled = self._compiler.value(node, place)
        if compiled.names:
            self.add(node, place)
        elif (value := compiled.evaluate({})) is not OMIT:
            names = [name for leaf in self._compiler.leaves[before:] for name in leaf.env]
            self._note_credential(place, to_text(value), names)

    def _add_literal(self, value: Any, place: Place, name: str) -> None:
        if isinstance(value, dict | list) and value:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._add_literal(item, (*place, key), key if isinstance(key, str) else name)
        elif isinstance(value, str) or (type(value) is int and value >= _LEAST_PIN):
            self._add_parts([str(value)], place, name, str(value))
        else:
            self.add_text(to_json(value).decode(), place)

    def _add_parts(self, parts: list[str | Expression], place: Place, name: str, source: str) -> None:
        expressions = [part for part in parts if not isinstance(part, str)]
        holes = [expression for expression in expressions if expression.names]
        names = sorted({name for expression in expressions for name in expression.env})
        if not holes:
            whole = "".join(map(_constant_text, parts))
            if is_literal_credential(name, whole) or (names and names_credential(name)):
                self._note_credential(place, whole, names)
                self.hides = True
                return
        text, written = self._texts(parts, place)
        for each in filter(names_credential, names):
            self._note_credential(place, "", [each])
        settings = {each: self._setting(each) for each in names if not self._leaves_out(each)}
        in_holes = [[hole.text, [settings.get(each) for each in hole.env]] for hole in holes]
        shown = source if _HOLE in text else text
        self.values[dotted(place)] = Value(digest([text, in_holes]), digest(written), settings, shown)
        self.holes += holes
        self.hides |= len(settings) < len(names)

    def _texts(self, parts: list[str | Expression], place: Place) -> tuple[str, list[str]]:
        """The text with each setting's value in it; and as it was written, with each expression in it."""
        text = bare = ""
        expressions = []
        for part in parts:
            if isinstance(part, str):
                text += part
                bare += part
                continue
            text += _HOLE if part.names or self.leaves_out(part) else _constant_text(part)
            bare += _HOLE
            expressions.append(part.text)
        literals, bare = _without_credentials(bare)
        found, text = _without_credentials(text)
        for field, value in found:
            self.credentials.append(Credential((*place, field), value, is_literal=(field, value) in literals))
            self.hides = True
        return text, [bare, *expressions]

    def _leaves_out(self, name: str) -> bool:
        return name in self._varies or names_credential(name)

    def _setting(self, name: str) -> str:
        return digest(_without_credentials(self._env.get(name) or "")[1])

    def _note_credential(self, place: Place, text: str, names: list[str]) -> None:
        """`text` is made from the `env` variables in `names`, which are credentials too."""
        varies = any(name in self._varies for name in names)
        for value in (text, *map(self._env.get, names)):
            if value and value.strip():
                self.credentials.append(Credential(place, _SCHEME.sub("", value.strip()), not names, varies))


def _constant_text(part: str | Expression) -> str:
    value = part if isinstance(part, str) else part.evaluate({})
    return "" if value is OMIT else to_text(value)


def _without_credentials(text: str) -> tuple[list[tuple[str, str]], str]:
    """The credentials that stand inside a text, such as a URL or a form, each with its name; and the text less them."""
    found = []

    def hidden(field: re.Match[str]) -> str:
        group = field.lastindex or 0
        if not is_literal_credential(field[1], field[group]):
            return field[0]
        is_in_url = group == 3
        found.append((field[1], unquote(field[group]) if is_in_url else field[group]))
        return text[field.start() : field.start(group)] + _HOLE + text[field.end(group) : field.end()]

    rest = _FIELD_IN_TEXT.sub(hidden, text)
    password = PASSWORD_IN_URL.search(rest)
    if password and _HOLE not in password[1]:
        found.append(("password", unquote(password[1])))
        rest = rest[: password.start(1)] + _HOLE + rest[password.end(1) :]
    return found, rest
