"""Changes that last for one ``with`` block, where torch or Lightning offers no hook.

``overridden`` and ``patched`` give a class or an object an attribute of its own. ``replaced`` assigns a value in the
ordinary way, ``switched`` sets flags through their functions, and ``SharedSetting`` lets threads share any of those.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

_LIBRARIES = (
    "torch.",
    "torchmetrics.",
    "pytorch_lightning.",
    "lightning.",
    "lightning_fabric.",
    "lightning_inputgrad.",
)
_NOTE_PREFIX = "lightning_inputgrad: "
# The functions that read and write a flag.
Switch = tuple[Callable[[], bool], Callable[[bool], object]]


class Patch(partial):
    """Stands in for a method of one object. As a ``partial``, it adds no frame to a traceback."""

    _replaces: tuple[object, str]

    @classmethod
    def of(cls, owner: object, name: str, *wrappers: Callable[..., Any]) -> "Patch":
        """Each wrapper gets the next one as its first argument, and the last one gets the method."""
        chain = getattr(owner, name)
        for wrapper in reversed(wrappers):
            chain = cls(wrapper, chain)
            chain._replaces = owner, name
        return chain

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles of the owner get the plain method, so they load without this package.
        return getattr, self._replaces


@contextmanager
def overridden(*changes: tuple[object, str, object]) -> Iterator[None]:
    """Give each class or object an attribute of its own inside the block. What it inherits shows again afterwards."""
    previous = []
    try:
        for owner, name, value in changes:
            previous.append((owner, name, vars(owner).get(name)))
            _set_own_attribute(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(previous):
            _set_own_attribute(owner, name, value)


def _set_own_attribute(owner: object, name: str, value: object) -> None:
    """``None`` removes it. An object's ``__setattr__`` is passed over, because Fabric's wrapper redirects that."""
    if isinstance(owner, type):
        delattr(owner, name) if value is None else setattr(owner, name, value)
    elif value is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def patched(owner: object, name: str, *wrappers: Callable[..., Any]) -> AbstractContextManager:
    """Route ``owner.name(...)`` through ``wrappers`` inside the block."""
    return overridden((owner, name, Patch.of(owner, name, *wrappers)))


class switched:
    """Turn process-wide switches on or off inside the block."""

    def __init__(self, *changes: tuple[Switch, bool]) -> None:
        self._changes = changes
        self._flipped: list[tuple[Callable[[bool], object], bool]] = []

    def __enter__(self) -> None:
        for (read, write), is_on in self._changes:
            if read() != is_on:
                self._flipped.append((write, not is_on))
                write(is_on)

    def __exit__(self, *_: object) -> None:
        for write, was_on in self._flipped:
            write(was_on)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set ``owner.name`` to ``value`` inside the block."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


class SharedSetting:
    """A process-wide setting that lasts from the first entry to the last exit, in whichever threads those happen."""

    def __init__(self, setting: Callable[[], AbstractContextManager]) -> None:
        self._setting = setting
        self._lock = threading.Lock()
        # The thread of each entry that is open.
        self._users: list[int] = []
        self._active: AbstractContextManager | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._active = self._setting()
                self._active.__enter__()
            self._users.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            thread = threading.get_ident()
            self._users.remove(thread if thread in self._users else self._users[-1])
            self._end_if_unused()

    def leave(self) -> None:
        """End all entries of this thread, whose exits an interrupt has skipped."""
        with self._lock:
            self._users = [thread for thread in self._users if thread != threading.get_ident()]
            self._end_if_unused()

    def _end_if_unused(self) -> None:
        if not self._users and self._active is not None:
            self._active.__exit__(None, None, None)
            self._active = None


def called_from_user_code(frame: FrameType) -> bool:
    """Whether a call of a patched method comes from the user's program."""
    module = frame.f_globals.get("__name__") or "torch."  # the compiler generates code that has no module
    return not module.startswith(_LIBRARIES)


def add_note(error: BaseException, hint: str) -> None:
    """Add a hint to an error without changing its type. All our hints share one note."""
    notes = getattr(error, "__notes__", [])
    if not isinstance(error, Exception) or any(hint in text for text in (str(error), *notes)):
        return
    if sys.version_info < (3, 11):
        error.args = (f"{error}\n{_NOTE_PREFIX}{hint}",)
    elif notes and notes[-1].startswith(_NOTE_PREFIX):
        notes[-1] += f" {hint}"
    else:
        error.add_note(_NOTE_PREFIX + hint)


def publish(module: str, *result_types: str) -> None:
    """Make what ``module`` exports pickle under its name, so that private modules are free to move."""
    for name in (*sys.modules[module].__all__, *result_types):
        getattr(sys.modules[module], name).__module__ = module
