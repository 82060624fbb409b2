"""Makes ``compute()`` of torchmetrics objects work on uneven and empty ranks.

Torchmetrics gathers a state tensor by tensor, which needs lists of equal length and the same shapes on every rank:
https://github.com/Lightning-AI/torchmetrics/issues/2170. Here all states of a metric travel in one pickle. They
add up over the ranks just as they do without the plugin.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_inputgrad._distributed.failures.rank_sync import RankSync
from lightning_inputgrad._distributed.gathering import gather_objects, portable
from lightning_inputgrad._upstream import torchmetrics_private
from lightning_inputgrad._upstream.torchmetrics_private import SYNC_STATES
from lightning_inputgrad._utils.containers import map_tensors
from lightning_inputgrad._utils.patching import Patch, patched

States = dict[str, Any]


class MetricSync:
    """Takes over the sync of the metrics that it adopts, until it is closed at the end of one evaluation."""

    def __init__(self, sync: RankSync) -> None:
        self.metrics: dict[str, Metric] = {}
        self._sync = sync
        # These go by the id of a metric.
        self._names: dict[int, str] = {}
        self._initial_updates: dict[int, int] = {}
        self._gathered: dict[int, list[States | None]] = {}
        self._overrides = ExitStack()

    def close(self) -> None:
        self._overrides.close()

    def adopt(self, metrics: Mapping[str, Metric], new: bool = True) -> None:
        """Take over the sync of ``metrics``. ``new`` ones were made during this evaluation."""
        for name, metric in metrics.items():
            if id(metric) not in self._names:
                self.metrics[name] = metric
                self._names[id(metric)] = name
                self._initial_updates[id(metric)] = 0 if new else metric.update_count
                self._overrides.enter_context(patched(metric, SYNC_STATES, partial(_sync, metric, self._gather)))

    def name_of(self, metric: Metric) -> str | None:
        return self._names.get(id(metric))

    def forget_results(self) -> None:
        """A rank without updates would answer ``compute()`` from its cache while the others wait for it."""
        for metric in self.metrics.values():
            torchmetrics_private.set_computed(metric, None)

    def states_of(self, metric: Metric) -> list[States | None]:
        """The local states of a metric and of the metrics that it wraps."""
        return [_sendable(part) if part.sync_on_compute else None for part in _parts(metric)]

    @contextmanager
    def already_gathered(self, metric: Metric, by_rank: Iterable[list[States | None]]) -> Iterator[None]:
        """Let ``metric.compute()`` use each rank's ``states_of(metric)`` in place of a collective."""
        for part, gathered in zip(_parts(metric), zip(*by_rank, strict=True), strict=True):
            torchmetrics_private.set_computed(part, None)
            self._gathered[id(part)] = list(gathered)
        try:
            yield
        finally:
            self._gathered.clear()

    def updated(self) -> set[str]:
        """The names of the metrics that hold data of this evaluation on this rank."""
        return {name for name, m in self.metrics.items() if m.update_count not in (0, self._initial_updates[id(m)])}

    def mark_updated(self, names: Iterable[str]) -> None:
        """Programs ask ``update_called`` before ``compute()``, which every rank must then reach."""
        for name in self.metrics.keys() & names:
            if self.metrics[name].sync_on_compute:
                torchmetrics_private.mark_updated(self.metrics[name])

    def keep_exact(self, names: Iterable[str]) -> None:
        """Leave the exact sync on these metrics for good: the stock one would hang on their uneven states."""
        for name in self.metrics.keys() & names:
            metric = self.metrics[name]
            if not isinstance(getattr(metric, SYNC_STATES), Patch):
                vars(metric)[SYNC_STATES] = Patch.of(metric, SYNC_STATES, partial(_sync, metric, _gather_later))

    def _gather(self, metric: Metric) -> list[States | None]:
        if id(metric) in self._gathered:
            return self._gathered[id(metric)]
        return self._sync.gather(f"`compute()` of the metric {self._names[id(metric)]}", _sendable(metric))


def _parts(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _sendable(metric: Metric) -> States | None:
    """The states of ``metric``, ready to be sent, or ``None`` if this rank has not added to them."""
    declared = torchmetrics_private.states_of(metric)
    is_updated = torchmetrics_private.has_own_updates(metric)
    if not is_updated and all(_is_default(state.value, state.default) for state in declared):
        return None
    states = {}
    for name, value, _, reduction in declared:
        can_be_joined = reduction is dim_zero_cat and isinstance(value, list) and len(value) > 0
        states[name] = [dim_zero_cat(value)] if can_be_joined else value
    return portable(states)


def _is_default(state: Any, default: Any) -> bool:
    return torch.equal(state.to(default), default) if isinstance(default, Tensor) else len(state) == 0


def _gather_later(metric: Metric) -> list[States | None]:
    return gather_objects("`compute()` of a metric", _sendable(metric))


def _has_own_sync(metric: Metric) -> bool:
    has_own_gather = metric.dist_sync_fn not in (None, gather_all_tensors)
    return has_own_gather or bool(metric.process_group) or torchmetrics_private.has_own_sync(metric)


def _sync(
    metric: Metric,
    gather: Callable[[Metric], list[States | None]],
    original: Callable[..., None],
    dist_sync_fn: Any = None,
    process_group: Any = None,
) -> None:
    if dist_sync_fn not in (None, gather_all_tensors) or process_group or _has_own_sync(metric):
        original(dist_sync_fn, process_group=process_group)  # the user has chosen how this metric syncs
    elif torchmetrics_private.states_of(metric):
        _load_merged_states(metric, gather(metric))


def _load_merged_states(metric: Metric, gathered: Sequence[States | None]) -> None:
    """Set the states to those of all ranks together. Empty ranks are left out, as their shapes and dtypes differ."""
    filled = [states for states in gathered if states is not None]
    if not filled:
        return
    for name, _, _, reduction in torchmetrics_private.states_of(metric):
        parts = [states[name] for states in filled]
        is_list = isinstance(parts[0], list)
        if not (is_list and metric.compute_on_cpu):
            parts = map_tensors(parts, lambda tensor: tensor.to(metric.device))
        if is_list:
            items = [item for part in parts for item in part]
            merged = reduction(items) if reduction and items else items
        elif len(parts) == 1:
            merged = parts[0]
        elif reduction is dim_zero_cat:
            merged = dim_zero_cat(parts)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*parts))
            merged = reduction(stacked) if reduction else stacked
        setattr(metric, name, merged)
