"""Keeping ``self.log`` local during an evaluation, and merging the epoch values by name."""

import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torchmetrics import Metric
from typing_extensions import override

from lightning_inputgrad._adapters.participant import Participant, Proceed
from lightning_inputgrad._adapters.synced_metrics import SyncedMetrics
from lightning_inputgrad._ranks.merging import NEUTRAL, merge_totals
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._upstream import lightning_private, torchmetrics_private
from lightning_inputgrad._upstream.lightning_private import LogKey
from lightning_inputgrad._utils.patching import replaced


class _Call(NamedTuple):
    """What another rank needs to log the same name."""

    loader: int | None
    options: dict[str, Any]
    reduction: str
    metric: str | None
    contributors: list[int] | None


class LoggedValues(Participant):
    """Merges once after each loader and once after the epoch-end hooks, however many names there are."""

    def __init__(self, trainer: Trainer, rendezvous: Rendezvous, metrics: SyncedMetrics) -> None:
        super().__init__(trainer)
        self._rendezvous, self._metrics = rendezvous, metrics
        self._logs = lightning_private.Logs(self.loop)
        self._unmerged: dict[LogKey, _Call] = {}
        self._loader = 0
        self._had_batches = self._in_epoch_end = self._has_warned = False

    @override
    def around_run(self, proceed: Proceed) -> Any:
        self._unmerged, self._had_batches = {}, False
        with replaced(self, "_loader", 0):
            return proceed()

    @torch.compiler.disable
    @override
    def around_log(self, proceed: Proceed, hook: str, name: str, value: Any, **options: Any) -> None:
        synced, group = options.pop("sync_dist"), options.pop("sync_dist_group")
        del options["sync_dist_fn"]
        proceed(hook, name, value, **options)
        if synced and options["on_step"] and not isinstance(value, Metric):
            self._warn_of_step_values(name)
        loader = self._logs.loader
        key = LogKey(hook, name, loader if options["add_dataloader_idx"] else None)
        if key in self._unmerged or not options["on_epoch"]:
            return
        is_per_batch = hook.endswith("_step") or "batch" in hook
        if isinstance(value, Metric):
            self._remember(key, _Call(loader, options, "metric", self._adopt(value, options), None))
        elif (is_per_batch or synced) and not (options["rank_zero_only"] and self._rendezvous.rank):
            members = dist.get_process_group_ranks(group) if synced and group is not None else None
            contributors = [0] if options["rank_zero_only"] else members
            self._remember(key, _Call(loader, options, self._logs.reduction(key), None, contributors))

    def _warn_of_step_values(self, name: str) -> None:
        if not self._has_warned and self._rendezvous.rank == 0 and self._rendezvous.world_size > 1:
            self._has_warned = True
            warnings.warn(
                f"{name!r} is logged with `on_step=True, sync_dist=True`, but in an evaluation its step values stay "
                "each rank's own, because the ranks may run different numbers of batches. Remove `sync_dist` or "
                "`on_step`. Epoch values are merged either way.",
                stacklevel=2,
            )

    def _remember(self, key: LogKey, call: _Call) -> None:
        call.options["batch_size"] = 0  # so that repeating the call adds nothing
        self._unmerged[key] = call

    def _adopt(self, metric: Metric, options: dict[str, Any]) -> str | None:
        sync = self._metrics.sync
        if sync.name_of(metric) is None:
            self._metrics.adopt_new()
            sync.adopt({options["metric_attribute"]: metric})
        return sync.name_of(metric)

    @override
    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._finish_loaders_before(loader)
        self._had_batches = True
        proceed(batch, index, loader, iterator)

    @override
    def around_store_logs(self, proceed: Proceed) -> None:
        """Lightning stores when a batch of the next loader arrives, which some ranks never see."""

    @override
    def around_epoch_end(self, proceed: Proceed) -> Any:
        self._finish_loaders_before(lightning_private.combined(self.loop).in_sequence)
        with replaced(self, "_in_epoch_end", True):
            return proceed()

    def _finish_loaders_before(self, loader: int) -> None:
        while self._loader < loader:
            had_batches = self._merge(f"the end of loader {self._loader}", self._had_batches)
            # As in one process, where an empty loader gets an entry in the results only if it is the first.
            if any(had_batches) or self._loader == 0:
                is_one_of_several = lightning_private.combined(self.loop).in_sequence > 1
                self._logs.store(self._loader if is_one_of_several and any(had_batches) else None)
            self._loader, self._had_batches = self._loader + 1, False

    @override
    def around_read_logs(self, proceed: Proceed, on_step: bool) -> Any:
        # A hook that logs a value and reads `callback_metrics` must see it merged.
        if self._in_epoch_end and self._unmerged:
            self._merge_in_epoch_end(finished=False)
        return proceed(on_step)

    @override
    def around_close_logs(self, proceed: Proceed) -> None:
        # Ranks that are through their hooks keep serving those that still read. Training's epochs end here too.
        while self._in_epoch_end:
            self._in_epoch_end = not all(self._merge_in_epoch_end(finished=True))
        proceed()

    def _merge_in_epoch_end(self, finished: bool) -> list[bool]:
        return self._merge("the merging of values from the epoch-end hooks", finished)

    def _merge(self, purpose: str, flag: bool) -> list[bool]:
        """Merge what any rank logged since the last merge, and return each rank's ``flag``."""
        logged_here, self._unmerged = self._unmerged, {}
        notes = self._rendezvous.meet(purpose, (flag, logged_here))
        calls = _union([calls for _, calls in notes]) | logged_here
        if calls:
            gathered = self._rendezvous.gather(
                "the exchange of logged values",
                {key: self._contribution(key, call, key in logged_here) for key, call in calls.items()},
            )
            for key, call in calls.items():
                self._settle(key, call, [gathered[rank][key] for rank in call.contributors or range(len(gathered))])
        return [flag for flag, _ in notes]

    def _contribution(self, key: LogKey, call: _Call, was_logged: bool) -> Any:
        metric = None if call.metric is None else self._metric(key, call.metric)
        if not was_logged:
            device = self.trainer.strategy.root_device
            value = torch.tensor(NEUTRAL[call.reduction], device=device) if metric is None else metric
            self._logs.log(key, value, call.loader, call.options)
        if metric is not None:
            return self._metrics.sync.states_of(metric)
        total, samples = self._logs.total(key)
        return total.item(), samples, total.dtype

    def _settle(self, key: LogKey, call: _Call, parts: list[Any]) -> None:
        entry = self._logs.entry(key)
        if call.metric is None:
            merged = merge_totals(call.reduction, parts)
            torchmetrics_private.set_computed(entry, merged.to(self._logs.total(key)[0].device))
        else:
            with self._metrics.sync.already_gathered(self._metric(key, call.metric), parts):
                entry.compute()

    def _metric(self, key: LogKey, name: str) -> Metric:
        known = self._metrics.sync.metrics
        if name not in known:
            self._metrics.adopt_new()
        if name not in known:
            raise RankSyncError(
                f"Another rank logged the metric {name} as {key.name!r}, but rank {self._rendezvous.rank} has no such "
                "metric. Create metrics in `__init__` or `setup`, so that a rank without batches has them too."
            )
        return known[name]


def _union(by_rank: list[dict[LogKey, _Call]]) -> dict[LogKey, _Call]:
    """All calls, in the same order on every rank."""
    union: dict[LogKey, _Call] = {}
    for calls in by_rank:
        for key, call in calls.items():
            first = union.setdefault(key, call)
            if (first.reduction, first.metric) != (call.reduction, call.metric):
                raise RankSyncError(
                    f"The ranks logged {key.name!r} in different ways: as {first.metric or first.reduction} and as "
                    f"{call.metric or call.reduction}. Use the same `reduce_fx` or metric on every rank."
                )
    return union
