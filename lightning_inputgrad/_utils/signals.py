"""Keeps Ctrl-C and a scheduler's signals, which can arrive between any two lines, from leaving a change half made."""

import _signal  # type: ignore[import-not-found]
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any

# Those with which schedulers announce the end of a job.
_SIGNALS = [
    number
    for number in signal.Signals
    if number.name[3:] in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU", "CONT"]
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a Ctrl-C until the block has ended, so that it cannot leave a change half made."""
    # The module behind `signal`, whose attempts to make an enum of each handler are slow before Python 3.12.
    handler = _signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[Any] = []
    _signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        _signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


def close_whole(stack: ExitStack) -> None:
    """Undo all that ``stack`` holds, wherever a Ctrl-C arrives."""
    try:
        with uninterrupted():
            stack.close()
    finally:
        stack.close()  # if it came before the handler was in place


def is_handling_signal() -> bool:
    handlers = {_code_of(signal.getsignal(number)) for number in _SIGNALS}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
