"""Finds the tensors with a graph that a program has stored, and turns them into constants.

On stock Lightning, a baseline that validation keeps is a constant in training. With grad mode on it would carry its
graph there, and change the gradient of whatever it was computed from.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

# How many containers or plain objects may lie between a module and a tensor.
_DEPTH = 4
# A container is searched from its end, until this many entries in a row have had nothing to detach. Otherwise a history
# of losses would make each validation longer than the last.
_PATIENCE = 100
_PLAIN = frozenset({bool, int, float, str, type(None), nn.Parameter})
_SEQUENCES = (list, tuple, deque)
_NOT_STATE = (type, ModuleType, DataLoader, Dataset, Optimizer)


def detach_in_place(tensor: Tensor) -> None:
    try:
        tensor.detach_()
    except RuntimeError:  # a view
        with suppress(RuntimeError):  # which another graph still uses
            torch.utils.swap_tensors(tensor, tensor.detach())


def detach_kept_tensors(trainer: Any, step: Any, should_detach: Callable[[Tensor], bool]) -> None:
    """Search the model, the data module, the callbacks, and the variables that the function ``step`` can see."""
    search = _Search(should_detach, skipped=trainer)
    for owner in (trainer.lightning_module, trainer.datamodule, *trainer.callbacks):
        search.visit_all(getattr(owner, "__dict__", {}).values(), _DEPTH)
    for cell in getattr(step, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            search.visit(cell.cell_contents, _DEPTH)
    variables = getattr(step, "__globals__", {})
    search.visit_all([value for name, value in list(variables.items()) if name != "__builtins__"], _DEPTH - 1)


class _Search:
    def __init__(self, should_detach: Callable[[Tensor], bool], skipped: object) -> None:
        self._should_detach = should_detach
        self._seen = {id(skipped)}

    def visit(self, value: Any, depth: int) -> bool:
        """Returns whether it has detached something. It goes by ``type``, so that it runs none of the user's code."""
        kind = type(value)
        if issubclass(kind, Tensor):
            if value.grad_fn is None or not self._should_detach(value):
                return False
            detach_in_place(value)
            return True
        if not depth or id(value) in self._seen:
            return False
        self._seen.add(id(value))
        if issubclass(kind, nn.Module):
            return self.visit_all(vars(value).values(), _DEPTH)
        if issubclass(kind, dict):
            return self._visit_tail(dict.values(value), depth - 1)
        if issubclass(kind, _SEQUENCES):
            return self._visit_tail(value, depth - 1)
        is_plain_object = kind.__dictoffset__ and not callable(value) and not issubclass(kind, _NOT_STATE)
        return bool(is_plain_object) and self.visit_all(getattr(value, "__dict__", {}).values(), depth - 1)

    def visit_all(self, values: Iterable[Any], depth: int) -> bool:
        has_found = False
        for value in list(values):
            # Most attributes of a module are empty tables of hooks.
            if type(value) not in _PLAIN and not (issubclass(type(value), dict) and not dict.__len__(value)):
                has_found |= self.visit(value, depth)
        return has_found

    def _visit_tail(self, values: Any, depth: int) -> bool:
        has_found = False
        misses = 0
        with suppress(RuntimeError):  # another thread has changed the container
            for value in reversed(values):
                if type(value) not in _PLAIN and self.visit(value, depth):
                    has_found = True
                    misses = 0
                elif not issubclass(type(value), nn.Module) and (misses := misses + 1) == _PATIENCE:
                    break
        return has_found
