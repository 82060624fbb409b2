"""Finding torchmetrics objects and releasing the graphs that their states hold."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_inputgrad._core.batches import without_graph
from lightning_inputgrad._upstream import torch_private, torchmetrics_private

_CONTAINER_DEPTH = 3


def find_metrics(owners: Mapping[str, object]) -> dict[str, Metric]:
    """The metrics that ``owners`` hold as submodules, attributes or in plain containers, by path."""
    found: dict[int, tuple[str, Metric]] = {}
    for prefix, owner in owners.items():
        for name, value in getattr(owner, "__dict__", {}).items():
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
