"""Finding and replacing tensors in whatever holds them, without changing the holder."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

# Objects that a batch may point to but does not own.
_OPAQUE = (str, bytes, int, float, type, Enum, ModuleType, nn.Module, Dataset)
_DICTS = (dict, MappingProxyType)
_SEQUENCES = (list, tuple, deque)


def tensors_in(data: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Every tensor in nested containers, dataclasses, graph objects and plain objects."""
    seen = set() if seen is None else seen
    if isinstance(data, Tensor):
        yield data
    elif not isinstance(data, _OPAQUE) and id(data) not in seen:
        seen.add(id(data))
        items = data.values() if isinstance(data, _DICTS) else data if isinstance(data, _SEQUENCES) else ()
        for child in (*items, *attributes_of(data).values()):
            yield from tensors_in(child, seen)


def map_tensors(data: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return ``data`` with ``function`` applied once to each tensor. Whatever holds a tensor is copied."""
    # The originals are kept, so that no id is used twice.
    done: dict[int, tuple[Any, Any]] = {}

    def visit(old: Any) -> Any:
        if id(old) in done:
            return done[id(old)][1]
        if isinstance(old, Tensor):
            new: Any = function(old)
        elif next(tensors_in(old), None) is None:
            return old
        elif isinstance(old, MappingProxyType):
            new = MappingProxyType({key: visit(value) for key, value in old.items()})
        elif isinstance(old, tuple):
            new = getattr(type(old), "_make", type(old))([visit(item) for item in old])
        else:
            new = _shallow_copy(old)
            done[id(old)] = old, new  # before the children, which may point back
            if isinstance(new, (dict, list, deque)):
                for key, value in list(new.items() if isinstance(new, dict) else enumerate(new)):
                    new[key] = visit(value)
            for name, value in attributes_of(new).items():
                _set_attribute(new, name, visit(value))
        done[id(old)] = old, new
        return new

    try:
        return visit(data)
    finally:
        # `visit` refers to itself, so only the garbage collector would free the originals and their graphs.
        done.clear()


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
