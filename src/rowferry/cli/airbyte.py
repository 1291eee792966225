"""`rowferry airbyte`: the files that the protocol passes in, and errors as its messages."""

import os
import sys
import threading
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from msgspec import Struct

from rowferry.airbyte.connector.protocol import Descriptor, State
from rowferry.airbyte.serving.actions import Connector
from rowferry.airbyte.serving.messages import Emitter
from rowferry.cli.signals import Signals
from rowferry.core.errors import Halt, JobError, RowferryError
from rowferry.core.json_limits import TOO_DEEP, is_too_deep
from rowferry.core.protocols import Stop
from rowferry.core.values import from_json, to_text
from rowferry.run.loop import run_to_end

T = TypeVar("T")
_writing = threading.Lock()


class _Configured(Struct):
    stream: Descriptor
    sync_mode: str = "full_refresh"


class _Catalog(Struct):
    streams: list[_Configured]


def serve(job_file: Path, action: str, config: Path | None, catalog: Path | None, state: Path | None) -> int:
    if action == "read" and catalog is None:
        raise click.UsageError("`read` needs --catalog, the configured catalog that names the streams to read.")
    emit, stop = Emitter(_write), Stop()
    signals, code = Signals(stop), 0
    with signals.handled():
        try:
            values = _load(config, dict[str, Any], "config") if config else {}
            connector = Connector(job_file, {name: to_text(value) for name, value in values.items()}, emit, stop)
            if action == "spec":
                emit.message("SPEC", spec=connector.spec())
            elif action == "discover":
                emit.message("CATALOG", catalog=run_to_end(connector.discover()))
            elif action == "check":
                run_to_end(connector.discover())
                emit.message("CONNECTION_STATUS", connectionStatus={"status": "SUCCEEDED"})
            elif catalog:
                modes = {each.stream.name: each.sync_mode for each in _load(catalog, _Catalog, "catalog").streams}
                code = 0 if run_to_end(connector.read(modes, _states(state))) else 3
        except RowferryError as error:
            if action == "check":  # a failed check is an answer, not a failure
                emit.message("CONNECTION_STATUS", connectionStatus={"status": "FAILED", "message": str(error)})
            else:
                emit.error(error)
                raise
    return signals.exit_code or code


def _write(data: bytes) -> None:
    """Unbuffered, so that nothing is left to flush when the reader has gone."""
    with _writing:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(sys.stdout.fileno(), rest) :]
        except BrokenPipeError:
            raise Halt("standard output was closed before the last message.") from None


def _load(path: Path, kind: type[T], what: str) -> T:
    try:
        value = from_json(content := path.read_bytes())
        if is_too_deep(content):
            raise JobError(f"--{what} {path}: it is {TOO_DEEP}. Flatten it.")
        return msgspec.convert(value, kind)
    except OSError as error:
        raise JobError(f"--{what} {path}: cannot read it ({error.strerror}). Check the path.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise JobError(f"--{what} {path}: this is not an Airbyte {what} in JSON ({error}). Correct it.") from None


def _states(path: Path | None) -> dict[str, Any]:
    if path is None or _load(path, object, "state") in (None, {}):  # as some callers spell "no state"
        return {}
    streams = [state.stream for state in _load(path, list[State], "state") if state.stream]
    return {stream.stream_descriptor.name: stream.stream_state for stream in streams}
