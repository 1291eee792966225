"""The event loop that the command and the library's blocking calls run on."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from rowferry.files.standard_streams import hold_closed_streams

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(work)
    import uvloop

    hold_closed_streams()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(work)


def settle(future: "Future[T]", compute: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(compute())
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError("an interrupt"))
            if not isinstance(error, Exception):
                raise


def in_background(work: Coroutine[Any, Any, T]) -> "Future[T]":
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, lambda: run_to_end(work)), daemon=True).start()
    return future
