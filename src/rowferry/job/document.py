"""A job file as plain data, with the line of every key, and its check against the spec's types."""

import copy
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import msgspec
import webencodings

from rowferry.core.errors import JobError, nearest
from rowferry.core.values import exact_number
from rowferry.job.spec import Spec
from rowferry.template.place import Place, dotted

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 200_000
MAX_CHARACTERS = 10_000_000
"""Of keys and values, with aliases written out."""

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,4})?")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten it."
_QUOTE_TEMPLATE = 'a value that starts with {{ needs quotes: "{{ row.id }}".'
_TYPE_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "decimal": "a decimal number",
    "bool": "true or false",
    "object": "a mapping",
    "array": "a list",
    "null": "nothing",
}


class Document:
    def __init__(self, name: str, data: Any = None) -> None:
        self.name = name
        self.data = data
        self._lines: dict[Place, int] = {}
        self._values = self._characters = 0

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(path.name)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise JobError(f"{path}: a job file may be 1 MB at most. Is this the data file? Name the job instead.")
            text, _ = webencodings.decode(content, "utf-8", errors="strict")
        except OSError as error:
            raise JobError(f"{path}: cannot read the job file ({error.strerror}). Check the path.") from None
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise JobError(f"{path}, line {line}: the job file is not UTF-8. Save it as UTF-8.") from None
        document._parse(text)
        return document

    @classmethod
    def of(cls, name: str, data: Mapping[str, Any]) -> "Document":
        document = cls(name)
        document.data = document._exact(data, ())
        return document

    def only_reading(self) -> "Document":
        """The same input, with no request and no output."""
        document = copy.copy(self)
        document.data = {key: value for key, value in self.data.items() if key in ("input", "execution", "retry")}
        return document

    def error(self, place: Place, message: str) -> JobError:
        known = (place[:length] for length in range(len(place), 0, -1))
        line = next((f", line {self._lines[part]}" for part in known if part in self._lines), "")
        return JobError(f"{self.name}{line}: {dotted(place) + ': ' if place else ''}{message}")

    def to_spec(self) -> Spec:
        if not isinstance(self.data, dict):
            raise self.error((), "a job is a mapping with `input`, and a `request` or an `output`.")
        while True:
            try:
                return msgspec.convert(self.data, Spec)
            except msgspec.ValidationError as error:
                empty = re.fullmatch(r"Expected `(?:object|array)`, got `null` - at `\$(.*\w)`", str(error))
                if not empty:
                    raise self._explain(str(error)) from None
            # A section whose lines are all commented out is as good as absent.
            *above, name = self._follow(empty[1], None)[0]
            del reduce(getitem, above, self.data)[name]

    def _exact(self, value: Any, place: Place) -> Any:
        """A job given as Python data, with its floats as the decimals that they print as."""
        if len(place) > MAX_DEPTH:
            raise self.error(place[:3], _TOO_DEEP)
        if isinstance(value, Mapping):
            return {key: self._exact(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._exact(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, float):
            return exact_number(repr(value))
        return str(value) if isinstance(value, Path) else value

    def _parse(self, text: str) -> None:
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

        try:
            root = YAML(typ="safe", pure=True).compose(text)
            self.data = root and self._plain(root, ())
        except RecursionError:
            raise self.error((), _TOO_DEEP) from None
        except AssertionError:  # how the library refuses a version
            raise self.error((), "this version of YAML is not supported. Remove the %YAML line.") from None
        except YAMLError as error:
            # The library's own message quotes the line, which may hold a credential.
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or getattr(error, "reason", "")
            hint = "Indent with spaces, not tabs." if "\\t" in problem else "Check the indentation and the quotes."
            if mark and re.match(r"[^\"']*[:-] +\{\{", text[mark.index - mark.column : mark.index + 2]):
                hint = _QUOTE_TEMPLATE.capitalize()
            elif re.search(r"^ *([\w-]+:)?\u00a0", text, re.MULTILINE):
                hint = "Replace the no-break spaces, which come with text copied from a web page, with spaces."
            line = f", line {mark.line + 1}" if mark else ""
            raise JobError(f"{self.name}{line}: not valid YAML: {problem}. {hint}") from None

    def _plain(self, node: Any, place: Place) -> Any:
        self._lines.setdefault(place, node.start_mark.line + 1)
        self._values += 1
        if len(place) > MAX_DEPTH:
            raise self.error(place[:3], _TOO_DEEP)
        if self._values > MAX_VALUES:
            raise self.error((), f"it holds more than {MAX_VALUES:,} values. Move the data to an input file.")
        if node.id == "sequence":
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        return self._mapping(node, place) if node.id == "mapping" else self._scalar(node, place)

    def _count_text(self, text: str, place: Place) -> None:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            why = f"aliases expand the job to over {MAX_CHARACTERS:,} characters. Move the data to an input file."
            raise self.error(place[:3], why)

    def _mapping(self, node: Any, place: Place) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.id != "scalar":
                raise self.error(place, _QUOTE_TEMPLATE)
            if key.tag.endswith(":merge"):
                for part in reversed(value.value if value.id == "sequence" else [value]):
                    if part.id != "mapping":
                        raise self.error(place, "`<<` merges mappings only.")
                    merged |= self._plain(part, (*place, "<<"))
                continue
            self._count_text(key.value, place)
            self._lines[(*place, key.value)] = key.start_mark.line + 1
            if key.value in own:
                raise self.error((*place, key.value), "this key is given twice. Remove one.")
            own[key.value] = self._plain(value, (*place, key.value))
        return merged | own

    def _scalar(self, node: Any, place: Place) -> Any:
        text, kind = node.value, node.tag.rpartition(":")[2]
        self._count_text(text, place)
        if kind in ("int", "float"):
            if not _JSON_NUMBER.fullmatch(text) or len(text) > 1000:
                if re.fullmatch(r"-?\.\d+", text):
                    return Decimal(text)
                why = "starts with a zero" if re.match(r"[+-]?0\d", text) else "is not written plainly"
                raise self.error(place, f"this number {why}. Put it in quotes to keep it as text.")
            return int(text) if text.lstrip("-").isdigit() else exact_number(text)
        if kind == "bool":
            return text.lower() in ("true", "yes", "y", "on")  # the last three only under a %YAML 1.1 line
        if kind == "null":
            return None
        if kind not in ("str", "timestamp", "value", "merge"):
            raise self.error(place, f"the tag {node.tag} is not supported. Put the value in quotes.")
        try:
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON spells an emoji as two escapes
        except UnicodeError:
            raise self.error(place, "a \\u escape here is half of a character. Complete or remove it.") from None

    def _explain(self, message: str) -> JobError:
        """Turns msgspec's message into one with a line and the nearest valid name."""
        why, _, path = message.partition(" - at `$")
        unknown = re.fullmatch(r"Object contains unknown field `(.*)`", why, re.DOTALL)
        place, fields = self._follow(path, unknown and unknown[1])
        if unknown:
            hint = nearest(unknown[1], fields) or f" The keys here are: {', '.join(fields)}."
            return self.error((*place, unknown[1]), f"unknown key.{hint}")
        why = re.sub(r"Object missing required field (.*)", r"\1 is missing. Add it", why)
        why = re.sub(r"Expected `str` matching regex .*ms.*", "expected seconds, or a duration: 30s, 5m, 1h, 7d", why)
        why = re.sub(r"Expected `str` matching regex .*kK.*", "expected bytes, or a size: 500KB, 5MB", why)
        why = re.sub(r"Invalid enum value (.*)", rf"\1 is not one of: {', '.join(fields)}", why)
        why = re.sub(r"`([a-z |]+)`", lambda found: _in_words(found[1]) or found[0], why)
        return self.error(place, why[0].lower() + why[1:] + ".")

    def _follow(self, path: str, unknown: str | None) -> tuple[Place, list[str]]:
        """The place that msgspec's path names, and the keys or values that are valid there."""
        from msgspec import inspect

        def chosen(kind: Any, value: Any) -> Any:
            wanted = inspect.ListType if isinstance(value, list) else (inspect.StructType, inspect.DictType)
            options = [getattr(option, "type", option) for option in getattr(kind, "types", [kind])]
            return next((option for option in options if isinstance(option, wanted)), options[0])

        place: Place = ()
        value, kind = self.data, chosen(inspect.type_info(Spec), self.data)
        for name, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", path):
            part: str | int
            if name:
                part, kind = name, next(field.type for field in kind.fields if field.encode_name == name)
            elif index == "...":  # msgspec does not say which entry of a mapping it means
                part, kind = next(key for key in value if _fails(value[key], kind.value_type)), kind.value_type
            else:
                part, kind = int(index), kind.item_type
            place, value = (*place, part), value[part]
            kind = chosen(kind, value)
        names = [field.encode_name for field in getattr(kind, "fields", ())] if unknown else getattr(kind, "values", ())
        return place, [str(name) for name in names]


def _fails(value: Any, kind: Any) -> bool:
    try:
        msgspec.convert(value, getattr(kind, "cls", Any))
    except msgspec.ValidationError:
        return True
    return False


def _in_words(types: str) -> str:
    names = types.split(" | ")
    if not all(name in _TYPE_NAMES for name in names):
        return ""
    return " or ".join(_TYPE_NAMES[name] for name in names if name != "null" or len(names) == 1)
