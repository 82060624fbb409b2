"""Making ``compute()`` of torchmetrics objects right on uneven and empty ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_inputgrad._ranks.gathering import gather_objects
from lightning_inputgrad._ranks.merging import States, load_merged_states, local_states
from lightning_inputgrad._ranks.rendezvous import Rendezvous
from lightning_inputgrad._upstream import torchmetrics_private
from lightning_inputgrad._upstream.torchmetrics_private import SYNC_STATES
from lightning_inputgrad._utils.patching import Patch, patched

Gather = Callable[[Metric], list[States | None]]


class MetricSync:
    """Replaces, for one evaluation, the tensor-by-tensor gather of torchmetrics, which needs equal list lengths."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.metrics: dict[str, Metric] = {}
        self._rendezvous = rendezvous
        self._names: dict[int, str] = {}
        self._initial_updates: dict[str, int] = {}
        self._gathered: dict[int, list[States | None]] = {}
        self._overrides = ExitStack()

    def close(self) -> None:
        self._overrides.close()

    def adopt(self, metrics: Mapping[str, Metric], new: bool = True) -> None:
        """Take over the sync of ``metrics``. ``new`` ones were made during this evaluation."""
        for name, metric in metrics.items():
            if id(metric) not in self._names:
                self.metrics[name], self._names[id(metric)] = metric, name
                self._initial_updates[name] = 0 if new else metric.update_count
                wrapper = partial(_sync, metric, self._gather)
                self._overrides.enter_context(patched(metric, SYNC_STATES, wrapper))

    def name_of(self, metric: Metric) -> str | None:
        return self._names.get(id(metric))

    def forget_results(self) -> None:
        """A rank without updates would answer ``compute()`` from its cache while the others wait for it."""
        for metric in self.metrics.values():
            torchmetrics_private.set_computed(metric, None)

    def states_of(self, metric: Metric) -> list[States | None]:
        """The local states of a metric and of the metrics that it wraps."""
        return [local_states(part) if part.sync_on_compute else None for part in _parts(metric)]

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
        return [name for name, m in self.metrics.items() if m.update_count not in (0, self._initial_updates[name])]

    def keep_exact(self, names: Iterable[str]) -> None:
        """Leave the exact sync on these metrics for good: the stock one would hang on their uneven states."""
        for name in self.metrics.keys() & names:
            metric = self.metrics[name]
            if not isinstance(getattr(metric, SYNC_STATES), Patch):
                wrapper = partial(_sync, metric, _gather_later)
                vars(metric)[SYNC_STATES] = Patch(metric, SYNC_STATES, wrapper)

    def _gather(self, metric: Metric) -> list[States | None]:
        if id(metric) in self._gathered:
            return self._gathered[id(metric)]
        return self._rendezvous.gather(f"`compute()` of the metric {self._names[id(metric)]}", local_states(metric))


def _parts(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _gather_later(metric: Metric) -> list[States | None]:
    return gather_objects("`compute()` of a metric", local_states(metric))


def _sync(
    metric: Metric, gather: Gather, original: Callable[..., None], dist_sync_fn: Any = None, process_group: Any = None
) -> None:
    has_own_gather = dist_sync_fn not in (None, gather_all_tensors)
    if has_own_gather or process_group or metric.process_group or torchmetrics_private.has_own_sync(metric):
        original(dist_sync_fn, process_group=process_group)  # the user has chosen how this metric syncs
    elif torchmetrics_private.states_of(metric):
        load_merged_states(metric, gather(metric))
