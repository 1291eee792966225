"""How an exported row is spelled in cells, so that it survives a spreadsheet, and how it is read back.

Text that a spreadsheet would run or rewrite gets an apostrophe in front. Cells cannot tell 1 from "1", or empty from
null and absent, so rows that need it get one more column, which lists their fields of each such kind.
"""

import re
from collections.abc import Collection, Sequence
from itertools import repeat
from operator import contains
from typing import Any

import msgspec

from rowferry.core.reading import EXPORT_COLUMNS, Page
from rowferry.core.values import Record, from_json, to_json, to_text

TYPES_COLUMN = "_rowferry_types"
_NUMBER, _STATUS, _ERROR = EXPORT_COLUMNS
_AT_RISK = re.compile(
    r"""'|[\t\r\n]
    | (?!-\d+(\.\d+)?\Z) \s*[-=+@]      # a formula
    | -?(0\d+|\d{12,}|(?=[\d.]{17})\d+\.\d+|\d+(\.\d+)?[eE][-+]?\d+)\Z      # a number that would lose digits
    """,
    re.VERBOSE,
)


class _Types(msgspec.Struct, omit_defaults=True):
    json: list[str] = []
    null: list[str] = []
    absent: list[str] = []


def is_export(names: Collection[Any]) -> bool:
    return _NUMBER in names and (_STATUS in names or _ERROR in names)


def guard(text: str, *, is_csv: bool) -> str:
    """Only CSV leaves it to the spreadsheet to decide what is text."""
    return f"'{text}" if (_AT_RISK.match(text) if is_csv else text.startswith("'")) else text


def unguard(text: str) -> str:
    return text.removeprefix("'")


def describe_types(row: Record, columns: Sequence[str], never_text: Collection[str]) -> str:
    """The row's cell in TYPES_COLUMN. What a person types into a gap takes the type of the rest of its column."""
    types = _Types()
    for name in columns:
        value = row.get(name)
        if type(value) is str or name in EXPORT_COLUMNS:
            continue
        if value is None:
            (types.null if name in row else types.absent).append(name)
        if value is not None or name in never_text:
            types.json.append(name)
    return "" if types == _Types() else to_json(types).decode()


def restore(page: Page) -> Page:
    """Takes off what `rowferry export` added, if it wrote this page."""
    if page.columns is not None:
        if not is_export(page.columns):
            return page
        has_types = TYPES_COLUMN in page.columns
        page.columns = None if has_types else [name for name in page.columns if name not in EXPORT_COLUMNS]
        for index, row in enumerate(page.rows):
            if fault := _restore_cells(row):
                page.faults.setdefault(index, fault)
    elif not (any(map(contains, page.rows, repeat(_NUMBER))) and any(map(is_export, page.rows))):
        return page
    numbers = [to_text(row.get(_NUMBER)).strip() for row in page.rows]
    page.exported_numbers = [int(text) if text.isdecimal() and len(text) < 19 else None for text in numbers]
    page.exported_statuses = [to_text(row.get(_STATUS)).strip() for row in page.rows]
    for row in page.rows:
        for name in EXPORT_COLUMNS:
            row.pop(name, None)
    return page


def _restore_cells(row: Record) -> str | None:
    described = to_text(row.pop(TYPES_COLUMN, "")).strip()
    row.update({name: unguard(to_text(value)) for name, value in row.items()})
    if not described:
        return None
    try:
        types = msgspec.json.decode(described, type=_Types)
    except (msgspec.DecodeError, RecursionError):
        return f"the cell in column '{TYPES_COLUMN}' was changed. Undo that, or empty it to read the row as text."
    for name in types.absent:
        if row.get(name) == "":
            del row[name]
    row.update({name: None for name in (*types.null, *types.json) if row.get(name) == ""})
    fault = None
    for name in filter(row.get, types.json):
        text = row[name]
        try:
            row[name] = from_json(text.lower() if text in ("TRUE", "FALSE") else text)
        except (msgspec.DecodeError, RecursionError):
            fault = f"column '{name}' held a number, true, false or JSON, but now holds {text[:40]!r}. "
            fault += 'Correct it, or put "quotes" around it to make it text.'
    return fault
