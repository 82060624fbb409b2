"""Detaches step outputs and metric states, so that memory does not grow with the batches.

With grad mode on, each of them would keep the whole graph of its batch alive.
"""

import weakref
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_inputgrad._evaluation.kept_tensors import detach_in_place
from lightning_inputgrad._upstream import torch_private, torchmetrics_private
from lightning_inputgrad._utils.containers import detached, map_tensors, tensors_in

_CONTAINERS = (dict, list, tuple)
_DATA = {int, float, str, Tensor}
_CONTAINER_DEPTH = 3
# A container without a metric up to here holds data. A history of losses would make each validation longer.
_LONGEST_SEARCH = 100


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
            detach_in_place(self._alive.popitem()[1])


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
        # Submodules are among the attributes too, in the dict that `nn.Module` keeps them in.
        registry = torch_private.child_slots(owner) if isinstance(owner, nn.Module) else None
        for name, value in getattr(owner, "__dict__", {}).items():
            if (issubclass(type(value), _CONTAINERS) and value) or issubclass(type(value), nn.Module):
                for path, metric in _metrics_in(value, prefix if value is registry else f"{prefix}.{name}"):
                    found.setdefault(id(metric), (path, metric))
    return dict(found.values())


def _metrics_in(holder: Any, path: str, depth: int = _CONTAINER_DEPTH) -> list[tuple[str, Metric]]:
    if isinstance(holder, nn.Module):
        return [(name, child) for name, child in holder.named_modules(prefix=path) if Metric in type(child).__mro__]
    first_items = islice(holder.values() if isinstance(holder, dict) else holder, _LONGEST_SEARCH)
    if not depth or set(map(type, first_items)) <= _DATA:
        return []
    found: list[tuple[str, Metric]] = []
    for position, (key, item) in enumerate(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if position == _LONGEST_SEARCH and not found:
            break
        if isinstance(item, (nn.Module, *_CONTAINERS)):
            found += _metrics_in(item, f"{path}.{key}", depth - 1)
    return found


class GraphReleaser:
    """Detaches the metric states of one run, at a cost for each batch that does not grow with a list state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # Looked for only after the first batch, because hooks and the first step may create metrics.
        self._metrics: list[Metric] = []
        self._batches = 0
        self._last_seen: dict[tuple[int, str], tuple[int, Any]] = {}

    def after_batch(self) -> None:
        if not self._batches:
            self._metrics = list(metrics_of(self._trainer).values())
        self._batches += 1
        self._release()

    def after_epoch(self, has_user_hook: bool) -> None:
        if self._batches != 1 or has_user_hook:  # which may have created more
            self._metrics = list(metrics_of(self._trainer).values())
        self._last_seen = {}
        self._release()

    def _release(self) -> None:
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
