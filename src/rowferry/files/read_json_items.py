"""Cuts a JSON document into the texts of its rows, holding little more than one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rowferry.core.json_limits import MAX_VALUES, has_too_many_values
from rowferry.files.input_file import MAX_ROW_CHARS, ROW_TOO_DEEP, TOO_LONG, TOO_MANY_VALUES, InputFile

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_COMMA = re.compile(r",[ \t\r\n]*+(?=.)")
# Only the shape of a value is wanted here, so its numbers are not converted.
_scan = json.JSONDecoder(parse_float=len, parse_int=len, strict=False).raw_decode


class Items:
    """The document is an array of rows or, as some databases export it, one row after another."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
        self.pieces = file.text()
        self.text = ""
        self.at = 0
        self.lines_dropped = 0

    def texts(self) -> Iterator[str]:
        if not self._peek():
            self.file.found_empty()
        return self._array() if self._peek() == "[" else self._objects()

    def document(self) -> str:
        """All of it, which may be as large as one row."""
        if not self._peek():
            self.file.found_empty()
            return "[]"
        text = self._value()
        if self._peek():
            raise self._error("there is more after the end of the document", self.at)
        return text

    def _array(self) -> Iterator[str]:
        self.at += 1
        if self._peek() != "]":
            yield self._value()
            while self._pass_comma():
                yield self._value()
        if (mark := self._peek()) != "]":
            raise self._error("a comma or ] is missing" if mark else "the file ends before its array does", self.at)
        self.at += 1
        if self._peek():
            raise self._error("there is more after the end of the array", self.at)

    def _pass_comma(self) -> bool:
        """Moves to the next item, if there is one."""
        if comma := _COMMA.match(self.text, self.at):
            self.at = comma.end()
        elif self._peek() == ",":  # after a space, or at the end of what has been read
            self.at += 1
            self._peek()
        else:
            return False
        return True

    def _objects(self) -> Iterator[str]:
        is_first = True
        while self._peek():
            text = self._value()
            if is_first and not self._peek() and text.startswith("{"):
                self._refuse_wrapper(_scan(text)[0])
            is_first = False
            yield text

    def _refuse_wrapper(self, only: dict[str, Any]) -> None:
        """A lone object that holds a list of objects may be one row, or a wrapper around many."""
        lists = [key for key, value in only.items() if type(value) is list and all(type(v) is dict for v in value)]
        if lists and not (self.file.wanted and all(name in only for name in self.file.wanted)):
            raise self.file.error(
                1,
                f"the file holds one object, not an array of rows. If the rows are in '{lists[0]}', set "
                f"`input.records: {_path_to(lists[0])}`. If the object is the only row, put [ and ] around it.",
            )

    def _peek(self) -> str:
        """Moves to the next character that is not a space, and returns it; '' at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def _value(self) -> str:
        while True:
            try:
                end = _scan(self.text, self.at)[1]
            except RecursionError:
                raise self.file.error(self._line(self.at), ROW_TOO_DEEP) from None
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
        if left > MAX_VALUES and has_too_many_values(self.text[self.at :].encode()):
            raise self.file.error(self._line(self.at), TOO_MANY_VALUES)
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


def _path_to(key: str) -> str:
    return f"body.{key}" if key.isidentifier() else f"body[{key!r}]"
