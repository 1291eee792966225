"""Reads JSON lines, and JSON arrays one item at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from rowferry.connectors.input_file import MAX_DEPTH, MAX_ROW_CHARS, TOO_LONG, InputFile
from rowferry.core.reading import PAGE_BYTES, PAGE_ROWS, Page
from rowferry.core.values import Record, from_json, to_json

_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep. Flatten them."
_IS_ARRAY = " If the file is one array, or its rows span lines, set `input.format: json`."
_SPACE = re.compile(r"[ \t\r\n]*")
_ESCAPED_COLON = re.compile(r"\\u003[aA]")
_find_end = json.JSONDecoder(parse_float=len, parse_int=len, strict=False).raw_decode


def read_json_lines(file: InputFile) -> Iterator[Page]:
    return _pages(_lines(file.whole_lines()), numbered=True)


def read_json(file: InputFile) -> Iterator[Page]:
    return _pages(_Items(file).batches(), numbered=False)


def _lines(pieces: Iterator[str]) -> Iterator[tuple[list[str], Sequence[int]]]:
    first = 1
    for piece in pieces:
        if "\r" in piece:
            piece = piece.replace("\r\n", "\n").replace("\r", "\n")
        texts = piece.removesuffix("\n").split("\n")
        lines: Sequence[int] = range(first, first + len(texts))
        first += len(texts)
        if not all(map(str.strip, texts)):
            lines = [line for line, text in zip(lines, texts, strict=True) if text.strip()]
            texts = list(filter(str.strip, texts))
        yield texts, lines


def _pages(batches: Iterator[tuple[list[str], Sequence[int]]], *, numbered: bool) -> Iterator[Page]:
    texts: list[str] = []
    lines: list[int] = []
    for more_texts, more_lines in chain(batches, [([], [0])]):
        texts += more_texts
        lines += more_lines
        is_last = lines[-1:] == [0]
        while len(texts) >= PAGE_ROWS or (texts and (is_last or sum(map(len, texts)) > PAGE_BYTES)):
            page = _decode(texts[:PAGE_ROWS])
            count = len(page.rows)
            page.lines = lines[:count]
            page.numbers = page.lines if numbered else None
            del texts[:count], lines[:count]
            yield page


def _decode(texts: list[str]) -> Page:
    try:
        rows = list(map(from_json, texts))
        if set(map(type, rows)) == {dict} and not _may_repeat_keys("".join(texts), rows) and not _too_deep(texts, rows):
            return Page(rows=rows)
    except (msgspec.DecodeError, RecursionError):
        pass
    checked = [_decode_one(text) for text in texts]
    faults = {index: fault for index, (_, fault) in enumerate(checked) if fault}
    return Page(rows=[row for row, _ in checked], faults=faults)


def _decode_one(text: str) -> tuple[Record, str | None]:
    try:
        row = from_json(text)
    except RecursionError:
        return {}, _TOO_DEEP
    except msgspec.DecodeError as error:
        return {}, _describe(text, error)
    if type(row) is not dict:
        hint = _IS_ARRAY if type(row) is list else ""
        return {}, f'a row must be a JSON object, such as {{"id": 1}}, not {text.strip()[:40]}.{hint}'
    if _too_deep([text], [row]):
        return {}, _TOO_DEEP
    if _may_repeat_keys(text, [row]) and (repeated := _repeated_keys(text)):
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


def _may_repeat_keys(text: str, rows: list[Record]) -> bool:
    """A repeated key takes its colon with it, so rows that still have all the colons of their text had none."""
    colons = text.count(":")
    if colons == sum(map(len, rows)):
        return False
    return colons != to_json(rows).count(b":") or bool(_ESCAPED_COLON.search(text))


def _repeated_keys(text: str) -> list[str]:
    repeated: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> None:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)

    json.loads(text, object_pairs_hook=note, parse_float=len, parse_int=len)
    return repeated


def _too_deep(texts: list[str], rows: list[Record]) -> bool:
    if max(map(len, texts)) <= 2 * MAX_DEPTH:
        return False
    pairs = zip(texts, rows, strict=True)
    level: list[Any] = [row for text, row in pairs if text.count("{") + text.count("[") > MAX_DEPTH]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(value.values() if type(value) is dict else value for value in level)
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True


class _Items:
    """Cuts a JSON document into the texts of its rows, holding little more than one at a time.

    The document is an array of rows or, as some databases export it, one row after another.
    """

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.pieces = file.text()
        self.text = ""
        self.at = 0
        self.lines_dropped = 0

    def batches(self) -> Iterator[tuple[list[str], Sequence[int]]]:
        texts: list[str] = []
        count = size = 0
        for count, text in enumerate(self._array() if self._peek() == "[" else self._objects(), 1):
            texts.append(text)
            size += len(text)
            if len(texts) == PAGE_ROWS or size > PAGE_BYTES:
                yield texts, range(count + 1 - len(texts), count + 1)
                texts, size = [], 0
        yield texts, range(count + 1 - len(texts), count + 1)

    def _array(self) -> Iterator[str]:
        self.at += 1
        is_open = self._peek() != "]"
        while is_open:
            yield self._value()
            if (mark := self._peek()) == ",":
                self.at += 1
                self._peek()
            elif mark == "]":
                is_open = False
            else:
                raise self._error("a comma or ] is missing" if mark else "the file ends before its array does", self.at)
        self.at += 1
        if self._peek():
            raise self._error("there is more after the end of the array", self.at)

    def _objects(self) -> Iterator[str]:
        is_first = True
        while self._peek():
            text = self._value()
            if is_first and not self._peek():
                self._refuse_wrapper(_decode_one(text)[0])
            is_first = False
            yield text

    def _refuse_wrapper(self, only: Record) -> None:
        """A lone object that holds a list of objects may be one row, or a wrapper around many."""
        lists = [key for key, value in only.items() if type(value) is list and all(type(v) is dict for v in value)]
        if lists and not (self.file.wanted and all(name in only for name in self.file.wanted)):
            raise self.file.error(
                1,
                f"the file holds one object, not an array of rows. If the rows are in '{lists[0]}', save that array "
                "alone. If the object is the only row, put [ and ] around it.",
            )

    def _peek(self) -> str:
        """Moves to the next character that is not a space, and returns it; '' at the end."""
        while True:
            if space := _SPACE.match(self.text, self.at):
                self.at = space.end()
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> str:
        while True:
            try:
                end = _find_end(self.text, self.at)[1]
            except RecursionError:
                raise self.file.error(self._line(self.at), _TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (is_cut and self._read_more()):
                    raise self._error(error.msg.lower().removesuffix(" at"), error.pos) from None
                continue
            # A number may go on in the next piece.
            if end < len(self.text) - 2 or not self._read_more():
                start, self.at = self.at, end
                return self.text[start:end]

    def _read_more(self) -> bool:
        """At least doubles the text that is left, so that a long row is scanned only a few times."""
        left = len(self.text) - self.at
        if left > MAX_ROW_CHARS:
            raise self.file.error(self._line(self.at), f"{TOO_LONG}. The file must be an array of smaller objects.")
        more, size = [], 0
        for _, piece in self.pieces:
            more.append(piece)
            size += len(piece)
            if size > min(left, MAX_ROW_CHARS - left):
                break
        if size:
            self.lines_dropped = self._line(self.at) - 1
            self.text, self.at = "".join([self.text[self.at :], *more]), 0
        return size > 0

    def _line(self, position: int) -> int:
        return self.lines_dropped + self.text.count("\n", 0, position) + 1

    def _error(self, reason: str, position: int) -> Exception:
        near = self.text[position : position + 20]
        problem = f"this is not valid JSON: {reason}{f', at {near!r}' if near else ''}. Correct it or export it again."
        return self.file.error(self._line(position), problem)
