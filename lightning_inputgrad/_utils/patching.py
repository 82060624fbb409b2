"""Temporary changes to single objects, where upstream offers no hook."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Patch:
    """Stands in for a method of one object and calls ``wrapper(original, *args, **kwargs)``."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._original = getattr(owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles of the owner get the plain method, so they load without this package.
        return getattr, (self._owner, self._name)


@contextmanager
def patched(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route ``owner.name(...)`` through ``wrapper`` inside the block."""
    attributes = vars(owner)
    previous = attributes.get(name)
    attributes[name] = Patch(owner, name, wrapper)
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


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
        self._setting, self._lock, self._users = setting, threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._active = self._setting()
                self._active.__enter__()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._active.__exit__(None, None, None)
