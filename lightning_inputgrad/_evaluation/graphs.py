"""Releasing the graphs that outputs and metric states would keep alive."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_inputgrad._upstream import torch_private, torchmetrics_private
from lightning_inputgrad._utils.containers import detached, map_tensors, tensors_in

_CONTAINER_DEPTH = 3


def without_graph(output: Any) -> Any:
    return map_tensors(output, lambda tensor: detached(tensor) if tensor.requires_grad else tensor)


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


def metrics_of(trainer: Any) -> dict[str, Metric]:
    """Those of the model, the data module and the callbacks, by path. They may stand in plain containers."""
    owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule}
    for callback in trainer.callbacks:
        name = type(callback).__name__
        while name in owners:
            name += "'"
        owners[name] = callback
    found: dict[int, tuple[str, Metric]] = {}
    for prefix, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
            if not (isinstance(value, nn.Module) or (isinstance(value, (dict, list, tuple)) and value)):
                continue
            # Submodules are among these too, in the dict that `nn.Module` keeps them in.
            is_registry = isinstance(owner, nn.Module) and value is torch_private.child_slots(owner)
            for path, metric in _metrics_in(value, prefix if is_registry else f"{prefix}.{name}", _CONTAINER_DEPTH):
                found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def _metrics_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Metric]]:
    if isinstance(value, nn.Module):
        yield from ((name, child) for name, child in value.named_modules(prefix=path) if isinstance(child, Metric))
    elif depth and isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (nn.Module, dict, list, tuple)):
                yield from _metrics_in(item, f"{path}.{key}", depth - 1)


class GraphReleaser:
    """Detaches metric states, at a cost that does not grow with the length of a list state."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)
        self._last_seen: dict[tuple[int, str], tuple[int, Any]] = {}

    def release(self) -> None:
        for metric in self._metrics:
            for name in torchmetrics_private.tensor_attributes(metric):
                state = getattr(metric, name)
                if isinstance(state, list):
                    self._release_new_items((id(metric), name), state)
                elif (released := without_graph(state)) is not state:
                    setattr(metric, name, released)

    def _release_new_items(self, key: tuple[int, str], items: list[Any]) -> None:
        length, last = self._last_seen.get(key, (0, None))
        only_appended = 0 < length <= len(items) and items[length - 1] is last
        start = length if only_appended else 0
        items[start:] = map(without_graph, items[start:])
        self._last_seen[key] = len(items), items[-1] if items else None
