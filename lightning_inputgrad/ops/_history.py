"""What earlier calls have shown of a function, so that a loop seldom checks it and does not record it in vain."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_LONGEST_PAUSE = 256


@dataclass
class Backoff:
    """After a failure, the 1st, 2nd, 4th, 8th and so on of the following calls try again."""

    # Empty while there is no failure.
    reason: str = ""
    calls: int = 0

    def is_due(self) -> bool:
        self.calls += 1
        return not self.reason or self.calls.bit_count() == 1 or self.calls % _LONGEST_PAUSE == 0

    def note_failure(self, reason: str) -> None:
        if not self.reason:
            self.calls = 0
        self.reason = reason

    def note_success(self) -> None:
        self.reason = ""


@dataclass
class History:
    calls: int = 0
    outputs: int = 1
    # By the kind and the size of the call.
    backoffs: dict[Hashable, Backoff] = field(default_factory=partial(defaultdict, Backoff))
    # The recorders whose last recording held, and set or drew nothing in Python. They then skip watching for that.
    pure_with: set[object] = field(default_factory=set)
    autograd_calls: int = 0
    may_couple: bool = False
    # The kinds of custom node that leave their slope out of the graph.
    stored_slopes: set[type] = field(default_factory=set)

    def is_probe_due(self) -> bool:
        """Probes cost backward passes. They come in calls 1, 2, 4, 8 and so on, and in all after a suspicion."""
        self.autograd_calls += 1
        return self.may_couple or self.autograd_calls.bit_count() == 1


_histories: WeakKeyDictionary[object, dict[Hashable, History]] = WeakKeyDictionary()


def history_of(fn: Callable, layout: Hashable) -> History:
    """A lambda or a bound method is a new object in each call, but its code lasts, and so does the module it uses."""
    try:
        parts = _parts_of(fn)
        modules = [part for part in parts if isinstance(part, nn.Module)]
        owner = modules[0] if modules else getattr(parts[0], "__code__", parts[0])
        histories = _histories.get(owner) or _histories.setdefault(owner, defaultdict(History))
        return histories[(layout, *map(_signature, parts))]
    except (TypeError, ValueError):  # an owner without weak references, or an empty cell
        return History()


def modules_of(fn: Callable) -> list[nn.Module]:
    with suppress(ValueError):  # an empty cell
        return [part for part in _parts_of(fn) if isinstance(part, nn.Module)]
    return []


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
        return type(part), getattr(part, "training", None)
    if isinstance(part, (bool, str)):
        return part
    return getattr(part, "__code__", None) or (getattr(part, "__name__", None) if callable(part) else type(part))
