"""Finds and replaces tensors in batches and outputs of any form. The object that was given is never changed."""

import copy
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from functools import cache
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

_ATOMS: frozenset[type] = frozenset({str, bytes, int, float, bool, complex, type(None)})
# Objects that a batch may point to but does not own.
_OPAQUE: tuple[type, ...] = (Tensor, *_ATOMS, type, Enum, ModuleType, nn.Module, Dataset)
_DICTS = (dict, MappingProxyType)
_SEQUENCES = (list, tuple, deque)


class Recent:
    """A cache that keeps the ``size`` entries that were used last. Unlike ``lru_cache``, it can belong to an object."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        # Each step is atomic, so threads can at worst make an entry twice.
        value = self._entries.pop(key, self)
        self._entries[key] = value = make() if value is self else value
        if len(self._entries) > self._size:
            self._entries.pop(next(iter(self._entries.copy())), None)
        return value

    def __len__(self) -> int:
        return len(self._entries)


def walk(data: Any, with_atoms: bool = False) -> Iterator[tuple[Any, Any]]:
    """Each ``(holder, item)`` in nested containers and objects, depth first. No object is opened twice."""
    opened = set()
    pending = [(None, data)]
    while pending:
        yield (link := pending.pop())
        item = link[1]
        if id(item) not in opened and not isinstance(item, _OPAQUE):
            opened.add(id(item))
            items = item.values() if isinstance(item, _DICTS) else item if isinstance(item, _SEQUENCES) else ()
            children = reversed((*items, *attributes_of(item).values()))
            pending += [(item, child) for child in children if with_atoms or type(child) not in _ATOMS]


def tensors_in(data: Any) -> Iterator[Tensor]:
    """Every tensor in nested containers, dataclasses, graph objects and plain objects."""
    if isinstance(data, Tensor):
        return iter((data,))
    return (item for _, item in walk(data) if isinstance(item, Tensor))


def map_tensors(data: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return ``data`` with ``function`` applied once to each tensor. Whatever leads to a new tensor is copied."""
    return function(data) if isinstance(data, Tensor) else _Mapping(data, function).result


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def copy_with(original: Any, **attributes: object) -> Any:
    """A shallow copy with other attributes."""
    duplicate = copy.copy(original)
    vars(duplicate).update(attributes)
    return duplicate


def detached(tensor: Tensor, copy: bool = False, device: str | None = None) -> Tensor:
    """Ask for a ``copy`` before pickling, because a pickled view takes its whole storage along."""
    result = tensor.detach().to(device, copy=True) if copy else tensor.detach()
    vars(result).update(vars(tensor))  # labels and units that a subclass or the user attached
    return result


class _Mapping:
    """Does the work of ``map_tensors``. An object that occurs twice gets one replacement, so cycles survive."""

    def __init__(self, data: Any, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        # The originals are kept, so that no id is used twice.
        self._originals: dict[int, Any] = {}
        holders = defaultdict(list)
        for holder, item in walk(data):
            self._originals[id(item)] = item
            holders[id(item)].append(id(holder))
        self._new = {key: function(item) for key, item in self._originals.items() if isinstance(item, Tensor)}
        pending = [key for key, tensor in self._new.items() if tensor is not self._originals[key]]
        self._outdated: set[int] = set()
        while pending:
            reached = set(holders[pending.pop()]) - self._outdated
            self._outdated |= reached
            pending += reached
        self._unfilled: list[Any] = []
        self.result = self._replacement(data)
        while self._unfilled:
            self._fill(self._unfilled.pop())

    def _replacement(self, old: Any) -> Any:
        key = id(old)
        if key in self._new:
            return self._new[key]
        is_known = key in self._originals
        if isinstance(old, Tensor):
            new: Any = self._function(old)
        elif isinstance(old, _OPAQUE) or (is_known and key not in self._outdated):
            return old
        elif isinstance(old, MappingProxyType):
            new = MappingProxyType({name: self._replacement(value) for name, value in old.items()})
        elif isinstance(old, tuple):
            new = getattr(type(old), "_make", type(old))([self._replacement(item) for item in old])
        else:
            # What the walk has not met was made by a `__copy__`, so it is a copy already.
            new = _shallow_copy(old) if is_known else old
            self._unfilled.append(new)
        self._originals[key] = old
        self._new[key] = new
        return new

    def _fill(self, holder: Any) -> None:
        if isinstance(holder, (dict, list, deque)):
            for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                holder[key] = self._replacement(value)
        for name, value in attributes_of(holder).items():
            _set_attribute(holder, name, self._replacement(value))


def attributes_of(data: Any) -> dict[str, Any]:
    """What an object stores in its ``__dict__`` and slots."""
    if type(data) in (dict, list, tuple) or inspect.isroutine(data):
        return {}
    slots = {name: getattr(data, name) for name in _slot_names(data.__class__) if hasattr(data, name)}
    return {**(vars(data) if type(data).__dictoffset__ else {}), **slots}


@cache
def _slot_names(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


def _set_attribute(data: Any, name: str, value: Any) -> None:
    # Past `__setattr__`, which frozen dataclasses forbid and graph objects redirect.
    if name in _slot_names(data.__class__):
        object.__setattr__(data, name, value)
    else:
        vars(data)[name] = value


def _shallow_copy(data: Any) -> Any:
    kind = data.__class__
    if hasattr(kind, "__copy__") or kind.__new__ is not object.__new__:
        return copy.copy(data)
    # `copy.copy` recurses without end on objects that forward `__getattr__` to a member.
    duplicate = object.__new__(kind)
    for name, value in attributes_of(data).items():
        _set_attribute(duplicate, name, value)
    return duplicate
