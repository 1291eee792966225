"""Spells values for PostgreSQL's types, and tells whether what a column made of one is still that value."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from rowferry.core.values import from_json, to_json
from rowferry.files.write_grid import kind_of, texts
from rowferry.sql.dialect import Column, Unfit, fits_float, fits_real, refuse_losses

_TEXT = re.compile(r'(text|citext|character.*|name|"char"|enum .*)(?<!\[\])')
_WHOLE = ("smallint", "integer", "bigint")
_SHAPE = str.maketrans("23456789", "11111111")


def prepare(column: Column, values: list[Any]) -> list[Any]:
    kind, is_json = kind_of(values), column.type in ("json", "jsonb")
    if kind == "text" and not is_json and not _TEXT.fullmatch(column.type):
        values = [None if value == "" else value for value in values]  # A CSV file has no other way to say null.
    if is_json:
        return [None if value is None else to_json(_parsed(value)).decode() for value in values]
    if column.type.endswith("[]"):
        return [_array(element_of(column), _parsed(value)) for value in values]
    if column.type == "real":
        refuse_losses(column, values, fits_real)
    elif column.type == "double precision":
        refuse_losses(column, values, fits_float)
    elif column.type.startswith((*_WHOLE, "numeric", "money")) and kind == "text":
        refuse_losses(column, values, lambda _: True)
    if kind == "empty" or (kind == "integer" and column.type != "bytea"):
        return values
    values = texts(values)
    joined = "".join(filter(None, values))
    if "\0" in joined:
        raise Unfit(
            f"a value for column '{column.name}' holds a NUL character, which PostgreSQL cannot store. "
            "Remove it with the `replace` filter in `output.columns`."
        )
    if column.type in _WHOLE and "." in joined:
        return [value and re.sub(r"(?<=\d)\.0*$", "", value) for value in values]
    return [_bytes(column, value) for value in values] if column.type == "bytea" else values


def element_of(column: Column) -> Column:
    return column._replace(type=column.type.removesuffix("[]"))


def _parsed(value: Any) -> Any:
    """Files and SQLite hold objects and lists as JSON text."""
    if type(value) is str and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return from_json(value)
    return value


def _array(element: Column, value: Any) -> Any:
    if not isinstance(value, list):
        return texts([value])[0]
    if value and not element.type.startswith("json") and all(isinstance(item, list) for item in value):
        return [_array(element, item) for item in value]
    return texts(prepare(element, value))


def _bytes(column: Column, value: str | None) -> str | None:
    if value is None or value.startswith("\\x"):
        return value
    if not re.fullmatch("[0-9a-fA-F]{32,}", value):  # A digest in hex would pass for Base64.
        with suppress(ValueError):
            return "\\x" + base64.b64decode(value, validate=True).hex()
    raise Unfit(f"column '{column.name}' is bytea, and {value[:60]} is not Base64. Write Base64, or \\x and hex.")


def in_doubt(column: Column, values: list[Any]) -> list[str]:
    """The prepared values that the column might round, cut or guess at. One stands for all of its shape."""
    is_text = column.type.startswith(("character varying(", "name"))
    if not is_text and not re.match(r"date\b|time(stamp)?\b|money\b|numeric\(", column.type):
        return []
    given = texts(list(filter(None, _elements(values) if column.type.endswith("[]") else values)))
    if is_text:  # Too long a value is an error, unless spaces make it so.
        return [text for text in given if text[-1] == " " or column.type == "name"]
    shapes = "\0".join(given).translate(_SHAPE)
    return (
        given if not given or "e" in shapes.lower() else [*dict(zip(shapes.split("\0"), given, strict=True)).values()]
    )


def _elements(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _elements(value) if value and isinstance(value[0], list) else value


def meaning(column: Column, text: str) -> object:
    """What is equal for two spellings of one value. Text that could be read in two ways is equal only to itself."""
    with suppress(ValueError, ArithmeticError):
        if column.type.startswith(("money", "numeric")) and text != "NaN":
            return Decimal(re.sub(r"\$|,(?=\d{3}\b)", "", text))
        if column.type.startswith(("date", "time")):
            iso = re.sub(r"\s*UTC$", "Z", text.strip())
            moment = datetime.fromisoformat(f"2000-01-01T{iso}" if iso[2:3] == ":" else iso)
            past_microseconds = re.findall(r"\.\d{6}(\d*[1-9])", text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC), past_microseconds
    return text
