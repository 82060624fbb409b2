"""Keeping ``self.log`` local during an evaluation, and merging the epoch values by name."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torchmetrics import Metric

from lightning_inputgrad._adapters.scope import EvaluationScope
from lightning_inputgrad._ranks.merging import NEUTRAL, merge_totals
from lightning_inputgrad._ranks.metric_sync import MetricSync
from lightning_inputgrad._ranks.rendezvous import RankSyncError, Rendezvous
from lightning_inputgrad._upstream import lightning_private, torchmetrics_private
from lightning_inputgrad._utils.patching import patched, replaced


class _Key(NamedTuple):
    hook: str
    name: str
    suffix: int | None


class _Call(NamedTuple):
    """What another rank needs to log the same name."""

    loader: int | None
    options: dict[str, Any]
    reduction: str
    metric: str | None
    contributors: list[int] | None


class LoggedValues:
    """Merges once after each loader and once after the epoch-end hooks, however many names there are."""

    def __init__(self, scope: EvaluationScope, rendezvous: Rendezvous, metrics: MetricSync) -> None:
        self._scope, self._rendezvous, self._metrics = scope, rendezvous, metrics
        self._results = lightning_private.logged_results(scope.loop)
        self._log_locally = self._results.log
        self._store_outputs = getattr(scope.loop, lightning_private.STORE_LOADER_OUTPUTS)
        self._unmerged: dict[_Key, _Call] = {}
        self._loader = 0
        self._had_batches = self._in_epoch_end = False

    def attach(self, stack: ExitStack) -> None:
        loop, enter = self._scope.loop, stack.enter_context
        enter(patched(self._results, "log", self._log))
        enter(patched(self._results, "metrics", self._read))
        enter(patched(loop, lightning_private.step_method(self._scope.stage), self._batch))
        # Lightning stores when a batch of the next loader arrives, which some ranks never see.
        enter(patched(loop, lightning_private.STORE_LOADER_OUTPUTS, lambda _: None))
        enter(patched(loop, "on_run_end", self._end_batches))
        enter(patched(lightning_private.logger_connector(self._scope.trainer), "on_epoch_end", self._end_epoch))

    @torch.compiler.disable
    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        synced, group = options.pop("sync_dist"), options.pop("sync_dist_group")
        del options["sync_dist_fn"]
        log(hook, name, value, **options)
        loader = self._results.dataloader_idx
        key = _Key(hook, name, loader if options["add_dataloader_idx"] else None)
        if key in self._unmerged or not options["on_epoch"]:
            return
        is_per_batch = hook.endswith("_step") or "batch" in hook
        if isinstance(value, Metric):
            self._remember(key, _Call(loader, options, "metric", self._adopt(value, options), None))
        elif (is_per_batch or synced) and not (options["rank_zero_only"] and self._rendezvous.rank):
            members = dist.get_process_group_ranks(group) if synced and group is not None else None
            reduction = lightning_private.logged_reduction(lightning_private.logged_entry(self._results, *key))
            self._remember(key, _Call(loader, options, reduction, None, [0] if options["rank_zero_only"] else members))

    def _remember(self, key: _Key, call: _Call) -> None:
        call.options["batch_size"] = 0  # so that repeating the call adds nothing
        self._unmerged[key] = call

    def _adopt(self, metric: Metric, options: dict[str, Any]) -> str | None:
        if self._metrics.name_of(metric) is None:
            self._metrics.adopt(self._scope.metrics())
            self._metrics.adopt({options["metric_attribute"]: metric})
        return self._metrics.name_of(metric)

    def _batch(self, run: Callable[..., None], batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._finish_loaders_before(loader)
        self._had_batches = True
        run(batch, index, loader, iterator)

    def _end_batches(self, on_run_end: Callable[[], Any]) -> Any:
        self._finish_loaders_before(lightning_private.loaders_in_sequence(self._scope.loop))
        self._in_epoch_end = True
        return on_run_end()

    def _finish_loaders_before(self, loader: int) -> None:
        while self._loader < loader:
            had_batches = self._merge(f"the end of loader {self._loader}", self._had_batches)
            # As in one process, where an empty loader gets an entry in the results only if it is the first.
            if any(had_batches) or self._loader == 0:
                is_one_of_several = lightning_private.loaders_in_sequence(self._scope.loop) > 1
                self._results.dataloader_idx = self._loader if is_one_of_several and any(had_batches) else None
                self._store_outputs()
            self._loader, self._had_batches = self._loader + 1, False

    def _read(self, read: Callable[[bool], Any], on_step: bool) -> Any:
        # A hook that logs a value and reads `callback_metrics` must see it merged.
        if self._in_epoch_end and self._unmerged:
            self._merge_in_epoch_end(finished=False)
        return read(on_step)

    def _end_epoch(self, on_epoch_end: Callable[[], None]) -> None:
        # Ranks that are through their hooks keep serving those that still read.
        while not all(self._merge_in_epoch_end(finished=True)):
            pass
        self._in_epoch_end = False
        on_epoch_end()

    def _merge_in_epoch_end(self, finished: bool) -> list[bool]:
        return self._merge("the merging of values from the epoch-end hooks", finished)

    def _merge(self, purpose: str, flag: bool) -> list[bool]:
        """Merge what any rank logged since the last merge, and return each rank's ``flag``."""
        own, self._unmerged = self._unmerged, {}
        notes = self._rendezvous.meet(purpose, (flag, own))
        calls = _union([calls for _, calls in notes]) | own
        if calls:
            gathered = self._rendezvous.gather(
                "the exchange of logged values",
                {key: self._contribution(key, call, key in own) for key, call in calls.items()},
            )
            for key, call in calls.items():
                self._settle(key, call, [gathered[rank][key] for rank in call.contributors or range(len(gathered))])
        return [flag for flag, _ in notes]

    def _contribution(self, key: _Key, call: _Call, was_logged: bool) -> Any:
        metric = None if call.metric is None else self._metric(key, call.metric)
        if not was_logged:
            device = self._scope.trainer.strategy.root_device
            value = torch.tensor(NEUTRAL[call.reduction], device=device) if metric is None else metric
            with replaced(self._results, "dataloader_idx", call.loader):
                self._log_locally(key.hook, key.name, value, **call.options)
        if metric is not None:
            return self._metrics.states_of(metric)
        total, samples = lightning_private.logged_total(lightning_private.logged_entry(self._results, *key))
        return total.item(), samples, total.dtype

    def _settle(self, key: _Key, call: _Call, parts: list[Any]) -> None:
        entry = lightning_private.logged_entry(self._results, *key)
        if call.metric is None:
            torchmetrics_private.set_computed(
                entry, merge_totals(call.reduction, parts).to(lightning_private.logged_total(entry)[0].device)
            )
        else:
            with self._metrics.already_gathered(self._metric(key, call.metric), parts):
                entry.compute()

    def _metric(self, key: _Key, name: str) -> Metric:
        if name not in self._metrics.metrics:
            self._metrics.adopt(self._scope.metrics())
        if name not in self._metrics.metrics:
            raise RankSyncError(
                f"Another rank logged the metric {name} as {key.name!r}, but rank {self._rendezvous.rank} has no such "
                "metric. Create metrics in `__init__` or `setup`, so that a rank without batches has them too."
            )
        return self._metrics.metrics[name]


def _union(by_rank: list[dict[_Key, _Call]]) -> dict[_Key, _Call]:
    """All calls, in the same order on every rank."""
    union: dict[_Key, _Call] = {}
    for calls in by_rank:
        for key, call in calls.items():
            first = union.setdefault(key, call)
            if (first.reduction, first.metric) != (call.reduction, call.metric):
                raise RankSyncError(
                    f"The ranks logged {key.name!r} in different ways: as {first.metric or first.reduction} and as "
                    f"{call.metric or call.reduction}. Use the same `reduce_fx` or metric on every rank."
                )
    return union
