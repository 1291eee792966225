"""The parts of Airbyte's messages that we read. The protocol allows any other field."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field

from rowferry.core.errors import ReadError
from rowferry.core.json_limits import MAX_DEPTH, MAX_VALUES, TOO_DEEP, has_too_many_values, is_too_deep
from rowferry.core.values import exact_number


class Record(Struct, gc=False):
    stream: str
    data: dict[str, Any]
    namespace: str | None = None


class Descriptor(Struct, omit_defaults=True):
    name: str
    namespace: str | None = None


class StreamState(Struct):
    stream_descriptor: Descriptor
    stream_state: Any = None


class GlobalState(Struct):
    stream_states: list[StreamState] = []
    shared_state: Any = None


class State(Struct, omit_defaults=True):
    """Of one stream, of all of them, or in the legacy form, which is just `data`."""

    type: str | None = None
    stream: StreamState | None = None
    shared: GlobalState | None = field(name="global", default=None)
    data: Any = None


class Log(Struct):
    level: str = "INFO"
    message: str = ""


class Error(Struct):
    message: str | None = None
    internal_message: str | None = None


class StreamStatus(Struct):
    stream_descriptor: Descriptor
    status: str


class Trace(Struct):
    error: Error | None = None
    stream_status: StreamStatus | None = None


class ChangedConfig(Struct):
    config: dict[str, Any]


class Control(Struct):
    changed: ChangedConfig | None = field(name="connectorConfig", default=None)


class Spec(Struct):
    schema: dict[str, Any] = field(name="connectionSpecification", default={})


class Catalog(Struct):
    streams: list[dict[str, Any]]
    """Whole, as they go back to the connector."""


class Described(Struct):
    """A stream of the catalog."""

    name: str
    namespace: str | None = None
    supported_sync_modes: list[str] | None = None
    source_defined_cursor: bool | None = None
    default_cursor_field: list[str] | None = None
    source_defined_primary_key: Any = None
    """A list of paths. One of another shape does not stop the stream from being read."""

    @property
    def key_fields(self) -> list[str]:
        """Empty unless each part of the primary key is a field of the record itself."""
        fields = []
        paths = self.source_defined_primary_key
        for path in paths if isinstance(paths, list) else ():
            match path:
                case [str(name)]:
                    fields.append(name)
                case _:
                    return []
        return fields

    @property
    def is_incremental(self) -> bool:
        modes = self.supported_sync_modes or ()
        lacks_cursor = not (self.source_defined_cursor or self.default_cursor_field)
        return "incremental" in modes and not (lacks_cursor and "full_refresh" in modes)


class Message(Struct, gc=False):
    type: str
    record: Record | None = None
    state: State | None = None
    log: Log | None = None
    trace: Trace | None = None
    control: Control | None = None
    spec: Spec | None = None
    catalog: Catalog | None = None


_decoder = msgspec.json.Decoder(Message, float_hook=exact_number)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_MESSAGE_DEPTH = MAX_DEPTH + 2  # a row stands two levels down in its message
_MATTERS = re.compile(rb'"type"\s*:\s*"(RECORD|STATE|CATALOG|CONTROL|TRACE)"')


def decode(lines: bytes) -> list[Message]:
    if has_too_many_values(lines):  # they come a megabyte at a time, so one line is the cause
        raise ReadError(f"the connector wrote a line of over {MAX_VALUES:,} values. Leave that stream out.")
    with suppress(*_UNREADABLE):
        messages = _decoder.decode_lines(lines)
        if not is_too_deep(lines, _MESSAGE_DEPTH):
            return messages
    return [_decode_line(line) for line in lines.split(b"\n") if line.strip()]


def _decode_line(line: bytes) -> Message:
    """A line that is no message is a log line, unless passing over it could lose a row."""
    why = f"it is {TOO_DEEP}"
    try:
        message = _decoder.decode(line)
        if not is_too_deep(line, _MESSAGE_DEPTH):
            return message
    except RecursionError:
        pass
    except _UNREADABLE as error:
        why = str(error)
    if found := _MATTERS.search(line):
        kind = found[1].decode()
        raise ReadError(f"the connector wrote a {kind} that cannot be read ({why}). Try another version of it.")
    return Message("LOG", log=Log(message=line.decode(errors="replace")))
