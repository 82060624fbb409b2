"""Step outputs that hooks have kept."""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_inputgrad._utils.containers import tensors_in


class KeptOutputs:
    """Hooks get outputs with their graphs. Those that are still alive when the evaluation ends lose them then."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watch(self, output: Any) -> None:
        self._alive.update((id(tensor), tensor) for tensor in tensors_in(output) if not tensor.is_leaf)

    def detach(self) -> None:
        while self._alive:
            _, tensor = self._alive.popitem()
            try:
                tensor.detach_()
            except RuntimeError:  # a view
                with suppress(RuntimeError):  # which another graph still uses
                    torch.utils.swap_tensors(tensor, tensor.detach())
