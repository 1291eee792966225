"""Reads JSON lines, and the items of a JSON document, as exact rows."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from rowferry.core.errors import InputError, RowError
from rowferry.core.json_limits import has_too_many_values, is_too_deep
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.core.values import Record, from_json, to_json
from rowferry.files.export_cells import is_export
from rowferry.files.input_file import ROW_TOO_DEEP, TOO_MANY_VALUES, InputFile
from rowferry.files.read_json_items import Items

_IS_ARRAY = " If the file is one array, or its rows span lines, set `input.format: json`."
_ESCAPED_COLON = re.compile(rb"\\u003[aA]")


def read_json_lines(file: InputFile) -> Iterator[Page]:
    is_empty = True
    for page in _pages(chain.from_iterable(map(_lines, file.whole_lines()))):
        page.numbers = page.lines
        is_empty = False
        yield page
    if is_empty:
        file.found_empty()


def read_json(file: InputFile) -> Iterator[Page]:
    if file.records is None:
        return _pages(Items(file).texts())
    return _pages(to_json(row).decode() for row in _records(file, file.records))


def _records(file: InputFile, find: Callable[[Any], Any]) -> list[Any]:
    wrapper, fault = _decode_one(f'{{"body":{Items(file).document()}}}')
    if fault:
        raise InputError(f"{file.origin}, which `input.records` reads as one row: {fault}")
    document = wrapper["body"]
    if type(document) is list and all(type(row) is dict and is_export(row) for row in document):
        return document  # An export has no wrapper.
    try:
        found = find(document)
    except RowError as error:
        raise InputError(f"{file.origin}: {error}") from None
    if type(found) is not list:
        keys = f" The document has: {', '.join(list(document)[:30])}." if type(document) is dict else ""
        raise InputError(f"{file.origin}: `input.records` must give a list of rows, as body.data may.{keys}")
    return found


def _lines(piece: str) -> list[str]:
    if "\r" in piece:
        piece = piece.replace("\r\n", "\n").replace("\r", "\n")
    return piece.removesuffix("\n").split("\n")


def _pages(all_texts: Iterator[str]) -> Iterator[Page]:
    """Blank texts are counted, but are no rows."""
    texts: list[str] = []
    places: list[int] = []
    size = 0
    for place, text in enumerate(all_texts, 1):
        if text.strip():
            texts.append(text)
            places.append(place)
            size += len(text)
            if len(texts) == PAGE_ROWS or size > PAGE_BYTES:
                yield _decode(texts, places)
                texts, places, size = [], [], 0
    if texts:
        yield _decode(texts, places)


def _decode(texts: list[str], places: list[int]) -> Page:
    encoded = list(map(str.encode, texts))
    whole = b"".join(encoded)
    with suppress(msgspec.DecodeError, RecursionError):
        rows = [] if has_too_many_values(whole) else list(map(from_json, encoded))
        if set(map(type, rows)) == {dict} and not _may_repeat_keys(whole, rows) and not is_too_deep(whole):
            return Page(rows=rows, lines=places)
    checked = [_decode_one(text) for text in texts]
    faults = {index: fault for index, (_, fault) in enumerate(checked) if fault}
    return Page(rows=[row for row, _ in checked], lines=places, faults=faults)


def _decode_one(text: str) -> tuple[Record, str | None]:
    if has_too_many_values(encoded := text.encode()):
        return {}, TOO_MANY_VALUES
    try:
        row = from_json(encoded)
    except RecursionError:
        return {}, ROW_TOO_DEEP
    except msgspec.DecodeError as error:
        return {}, _describe(text, error)
    if type(row) is not dict:
        hint = _IS_ARRAY if type(row) is list else ""
        return {}, f'a row must be a JSON object, such as {{"id": 1}}, not {text.strip()[:40]}.{hint}'
    if is_too_deep(encoded):
        return {}, ROW_TOO_DEEP
    if _may_repeat_keys(encoded, [row]) and (repeated := _repeated_keys(text)):
        return row, f"the key '{repeated[0][:60]}' appears twice in one object. Remove one."
    return row, None


def _describe(text: str, error: Exception) -> str:
    reason = str(error).removeprefix("JSON is malformed: ")
    if place := re.search(r" \(byte (\d+)\)", reason):
        near = text.encode()[int(place[1]) :][:20].decode(errors="ignore")
        reason = reason.replace(place[0], f", at {near!r}")
    try:
        json.dumps(json.loads(text), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return "a \\u escape is a lone surrogate, which is half of a character. Complete it or remove it."
    except (ValueError, RecursionError):
        pass
    hint = _IS_ARRAY if text.lstrip().startswith("[") or text.strip() == "{" else ""
    return f"this is not valid JSON: {reason}. Write the row as one whole object.{hint}"


def _may_repeat_keys(text: bytes, rows: list[Record]) -> bool:
    """A repeated key takes its colon with it, so rows that still have all the colons of their text had none."""
    colons = text.count(b":")
    if colons == sum(map(len, rows)):
        return False
    return colons != to_json(rows).count(b":") or bool(_ESCAPED_COLON.search(text))


def _repeated_keys(text: str) -> list[str]:
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads(text, object_pairs_hook=note, parse_float=len, parse_int=len)
    return repeated
