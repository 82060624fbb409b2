"""What earlier calls have shown of a function, so that a loop checks it once and does not record it in vain."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_FAILURES_BEFORE_PAUSE = 3
_CALLS_BETWEEN_TRIES = 32


@dataclass
class Setback:
    """Failures of the forward path in a row. Pausing it makes a mid-sized call 1.1 to 1.3 times as fast."""

    reason: str = ""
    failures: int = 0
    calls: int = 0

    def obstacle(self) -> str | None:
        """Why this call should not try."""
        self.calls += 1
        return self.reason if self.failures >= _FAILURES_BEFORE_PAUSE and self.calls % _CALLS_BETWEEN_TRIES else None

    def note(self, reason: str) -> None:
        if reason != self.reason:
            self.reason, self.failures = reason, 0
        self.failures += 1

    def clear(self) -> None:
        self.failures = 0


@dataclass
class History:
    outputs: int = 1
    # By the kind and the size of the call.
    setbacks: dict[Hashable, Setback] = field(default_factory=dict)
    # `None` until the check has run.
    couples_within_rows: bool | None = None
    findings: list[str] | None = None
    hiding: set[type] = field(default_factory=set)
    warned_at: int | None = None


_histories: WeakKeyDictionary[object, dict[Hashable, History]] = WeakKeyDictionary()


def history_of(fn: Callable, layout: Hashable) -> History:
    """A lambda or a bound method is a new object in each call, but its code lasts, and so does the module it uses."""
    with suppress(TypeError, ValueError):  # an owner without weak references, or an empty cell
        parts = _parts_of(fn)
        modules = [part for part in parts if isinstance(part, nn.Module)]
        owner = modules[0] if modules else getattr(parts[0], "__code__", parts[0])
        key = layout, *map(_signature, parts)
        return _histories.setdefault(owner, {}).setdefault(key, History())
    return History()


def _parts_of(fn: Any) -> list[Any]:
    """The function, and what it is bound to, closes over or takes from a script's globals."""
    if isinstance(fn, partial):
        return [*_parts_of(fn.func), *fn.args, *fn.keywords.values()]
    if isinstance(fn, nn.Module):
        return [fn]
    cells = [cell.cell_contents for cell in getattr(fn, "__closure__", None) or ()]
    names = fn.__code__.co_names if hasattr(fn, "__globals__") else ()
    modules = [value for name in names if isinstance(value := fn.__globals__.get(name), nn.Module)]
    return [fn, getattr(fn, "__self__", None), *cells, *modules, *(getattr(fn, "__defaults__", None) or ())]


def _signature(part: Any) -> object:
    """What may change the operations that a function runs. Numbers and tensors change in every call of a loop."""
    if isinstance(part, nn.Module):
        return type(part), part.training
    if isinstance(part, (bool, str)):
        return part
    return getattr(part, "__code__", None) or (getattr(part, "__name__", None) if callable(part) else type(part))
