"""Making ``compute()`` of torchmetrics objects right on uneven and empty ranks, and on data that all ranks read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_inputgrad._distributed.failures.meetings import Meetings
from lightning_inputgrad._distributed.fingerprints import Evidence, Total, are_repeats
from lightning_inputgrad._distributed.gathering import gather_objects, portable
from lightning_inputgrad._upstream import torchmetrics_private
from lightning_inputgrad._upstream.torchmetrics_private import SYNC_STATES
from lightning_inputgrad._utils.containers import map_tensors, tensors_in
from lightning_inputgrad._utils.patching import Patch, patched

States = dict[str, Any]


class _Snapshot(NamedTuple):
    states: States
    updates: int


class MetricSync:
    """Replaces, for one evaluation, the tensor-by-tensor gather of torchmetrics, which needs equal list lengths."""

    def __init__(self, meetings: Meetings, evidence: Callable[[], Evidence | None]) -> None:
        """``evidence`` tells what this rank has made of data that all ranks may be reading."""
        self.metrics: dict[str, Metric] = {}
        self._meetings, self._evidence = meetings, evidence
        # These go by the id of a metric.
        self._names: dict[int, str] = {}
        self._initial_updates: dict[int, int] = {}
        self._gathered: dict[int, list[States | None]] = {}
        self._snapshots: dict[int, _Snapshot] = {}
        self._overrides = ExitStack()

    def close(self) -> None:
        self._overrides.close()

    def adopt(self, metrics: Mapping[str, Metric], new: bool = True) -> None:
        """Take over the sync of ``metrics``. ``new`` ones were made during this evaluation."""
        for name, metric in metrics.items():
            if id(metric) not in self._names:
                self.metrics[name], self._names[id(metric)] = metric, name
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
        return [_sendable(part, _snapshot(part)) if part.sync_on_compute else None for part in _parts(metric)]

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

    def unfinished(self) -> list[str]:
        """The metrics that hold data of this evaluation, and so may be computed after it."""
        return [name for name, m in self.metrics.items() if m.update_count not in (0, self._initial_updates[id(m)])]

    def keep_exact(self, names: Iterable[str]) -> None:
        """Leave the exact sync on these metrics for good: the stock one would hang on their uneven states."""
        for name in self.metrics.keys() & names:
            metric = self.metrics[name]
            if not isinstance(getattr(metric, SYNC_STATES), Patch):
                vars(metric)[SYNC_STATES] = Patch.of(metric, SYNC_STATES, partial(_sync, metric, _gather_later))

    def _gather(self, metric: Metric) -> list[States | None]:
        if id(metric) in self._gathered:
            return self._gathered[id(metric)]
        purpose, evidence = f"`compute()` of the metric {self._names[id(metric)]}", self._evidence()
        states, evidences = zip(
            *self._meetings.gather(purpose, (_sendable(metric, _snapshot(metric)), evidence)), strict=True
        )
        if not are_repeats(evidences):
            return list(states)
        earlier = None if torchmetrics_private.is_scoring_one_batch(metric) else _sendable(metric, self._before(metric))
        return [states[0], *self._meetings.exchange(earlier)[1:]]

    # --- Data that every rank reads ---

    def take_snapshots(self) -> None:
        self._snapshots = {id(metric): _snapshot(metric, copy=True) for metric in self.metrics.values()}

    def totals(self) -> dict[object, Total]:
        """What each state has gained since the snapshots."""
        found: dict[object, Total] = {}
        for name, metric in self.metrics.items():
            before = self._before(metric)
            if metric.update_count == before.updates:
                continue
            for state in torchmetrics_private.states_of(metric):
                gain, earlier = state.value, before.states[state.name]
                if isinstance(gain, list):
                    found[name, state.name] = Total.of_items(list(tensors_in(gain[len(earlier) :])))
                elif state.reduction is dim_zero_sum and gain.shape == earlier.shape:
                    found[name, state.name] = Total.of(gain, earlier)
                elif before.updates == 0:
                    found[name, state.name] = Total.of(gain)
        return found

    def go_back_to_snapshots(self) -> None:
        """Another rank has the same updates, so those of this one must not be merged."""
        for metric in self.metrics.values():
            if metric.sync_on_compute and not _has_own_sync(metric):
                before = self._before(metric)
                for name, value in before.states.items():
                    setattr(metric, name, value)
                torchmetrics_private.set_update_count(metric, before.updates)

    def _before(self, metric: Metric) -> _Snapshot:
        snapshot = self._snapshots.get(id(metric))
        if snapshot is not None and snapshot.updates <= metric.update_count:
            return snapshot
        # It has been made or reset since.
        defaults = {state.name: _copied(state.default) for state in torchmetrics_private.states_of(metric)}
        return _Snapshot(map_tensors(defaults, lambda tensor: tensor.to(metric.device)), 0)


def _parts(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _copied(state: Any) -> Any:
    return list(state) if isinstance(state, list) else state.detach().clone()


def _snapshot(metric: Metric, copy: bool = False) -> _Snapshot:
    states = {
        state.name: _copied(state.value) if copy else state.value for state in torchmetrics_private.states_of(metric)
    }
    return _Snapshot(states, metric.update_count)


def _sendable(metric: Metric, snapshot: _Snapshot) -> States | None:
    """States of ``metric``, ready to be sent, or ``None`` if this rank has not added to them."""
    declared, states = torchmetrics_private.states_of(metric), dict(snapshot.states)
    if not snapshot.updates and all(_is_default(states[state.name], state.default) for state in declared):
        return None
    for name, _, _, reduction in declared:
        if reduction is dim_zero_cat and isinstance(states[name], list) and states[name]:
            states[name] = [dim_zero_cat(states[name])]
    return portable(states)


def _is_default(state: Any, default: Any) -> bool:
    return torch.equal(state.to(default), default) if isinstance(default, Tensor) else len(state) == 0


def _gather_later(metric: Metric) -> list[States | None]:
    return gather_objects("`compute()` of a metric", _sendable(metric, _snapshot(metric)))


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
