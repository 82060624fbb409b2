"""Remembers what earlier calls have shown of a function, so that a loop seldom checks or records it.

Everything here has a bound, and goes away with the module or the code that it belongs to.
"""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from lightning_inputgrad._utils.containers import Recent
from lightning_inputgrad.ops._forward.kernel.lowering import lowered
from lightning_inputgrad.ops._forward.script import Script
from lightning_inputgrad.ops._points import Points

_LONGEST_PAUSE = 256
# Bounds on what is kept: for one module, for one function, and for one form of its input.
_MOST_HISTORIES = 64
_MOST_FORMS = 8
_MOST_SCRIPTS = 8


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


class Scripts:
    """The latest scripts of a function, for each form of its input. ``misses`` counts calls that followed none."""

    def __init__(self) -> None:
        self.misses = 0
        self.obstacle = "it makes other calls each time"
        self._by_form = Recent(_MOST_FORMS)

    def are_followed(self) -> bool:
        return self.misses <= _MOST_SCRIPTS // 2

    def add(self, points: Points, joins: bool, script: Script | str) -> None:
        """``script`` may be the reason why there is none."""
        self.misses += 1
        if isinstance(script, str):
            self.misses = max(self.misses, _MOST_SCRIPTS)
            self.obstacle = script
        else:
            self._of(points, joins).appendleft(script)

    def candidates(self, points: Points, joins: bool) -> list[Script]:
        """Those to try in this call. A function that keeps leaving its scripts is seldom tried."""
        if self.misses > 2 * _MOST_SCRIPTS and self.misses % _LONGEST_PAUSE:
            return []
        scripts = sorted(self._of(points, joins), key=lambda script: script.points != points.count)
        if scripts and scripts[0].points != points.count:
            # The number of points varies. Two scripts with one flat program show how the others follow from it.
            small, *_, large = sorted([scripts[0], *scripts], key=attrgetter("points"))
            is_alike = small.points < points.count < large.points and lowered(small.program) is lowered(large.program)
            resized = large.resized(small, points.count) if is_alike else None
            return [resized] if resized else []
        return [script for script in scripts if script.points == points.count]

    def _of(self, points: Points, joins: bool) -> deque[Script]:
        like = points.tensors[0]
        leading = points.leading if len(points.leading) > 1 else len(points.leading)
        strides = tuple([tensor.stride() for tensor in points.tensors])
        form = leading, points.input_shapes, strides, like.dtype, like.device, joins, torch.get_default_dtype()
        return self._by_form.get(form, partial(deque, maxlen=_MOST_SCRIPTS))


@dataclass
class History:
    """What is known of one function on one layout of points. It decides speed and the rate of checks, and no result."""

    calls: int = 0
    outputs: int = 1
    scripts: Scripts = field(default_factory=Scripts)
    backoffs: Recent = field(default_factory=partial(Recent, _MOST_HISTORIES))
    # Whether the last recording held, and set or drew nothing in Python. The next one then skips watching for that.
    is_pure: bool = False
    plans: int = 0
    autograd_calls: int = 0
    may_couple: bool = False
    # The kinds of custom node that leave their slope out of the graph.
    stored_slopes: set[type] = field(default_factory=set)

    def backoff(self, kind: Hashable) -> Backoff:
        return self.backoffs.get(kind, Backoff)

    def may_plan(self) -> bool:
        """Planning the kernel takes as long as many calls, so a function gets new plans ever more seldom."""
        is_due = self.plans < _MOST_SCRIPTS + self.calls // _LONGEST_PAUSE
        self.plans += is_due
        return is_due

    def is_probe_due(self) -> bool:
        """Probes cost backward passes. They come in calls 1, 2, 4, 8 and so on, and in all after a suspicion."""
        self.autograd_calls += 1
        return self.may_couple or self.autograd_calls.bit_count() == 1


_histories: WeakKeyDictionary[object, Recent] = WeakKeyDictionary()


def history_of(fn: Callable, layout: Hashable) -> History:
    """A lambda or a bound method is a new object in each call, but its code lasts, and so does the module it uses."""
    try:
        parts = _parts_of(fn)
        modules = [part for part in parts if isinstance(part, nn.Module)]
        owner = modules[0] if modules else getattr(parts[0], "__code__", parts[0])
        histories = _histories.get(owner) or _histories.setdefault(owner, Recent(_MOST_HISTORIES))
        return histories.get((layout, *map(_signature, parts)), History)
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
