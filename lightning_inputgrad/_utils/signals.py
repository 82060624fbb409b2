"""Telling whether code runs inside a signal handler."""

import inspect
import signal
import traceback
from functools import partial
from types import CodeType
from typing import Any


def is_handling_signal() -> bool:
    handlers = {_code_of(signal.getsignal(number)) for number in _SIGNALS}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


# Those with which schedulers announce the end of a job.
_SIGNALS = [
    number
    for number in signal.Signals
    if number.name[3:] in ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU", "CONT"]
]
