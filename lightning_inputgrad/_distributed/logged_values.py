"""Merges the ranks' results of an evaluation: logged values by name, metrics, and ordered predictions.

Lightning pairs synced values by their order. If ranks log different names, it hangs or mixes the values up:
https://github.com/Lightning-AI/pytorch-lightning/issues/19106 and
https://github.com/Lightning-AI/pytorch-lightning/issues/20946.
So ``self.log`` stays local here, and the ranks merge once after each loader and once after the epoch-end hooks.
"""

import math
from collections.abc import Sequence, Set
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_inputgrad._distributed.failures.rank_sync import RankSync, RankSyncError
from lightning_inputgrad._distributed.gathering import in_turn, portable
from lightning_inputgrad._distributed.generators import GeneratorsInStep
from lightning_inputgrad._distributed.metric_sync import MetricSync
from lightning_inputgrad._distributed.run import Run
from lightning_inputgrad._distributed.shared_streams import StreamRecord, require_same_stream
from lightning_inputgrad._evaluation.graphs import metrics_of
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private, torchmetrics_private
from lightning_inputgrad._upstream.lightning_private import LogKey
from lightning_inputgrad._utils.patching import replaced

# What a rank contributes to a name that it did not log.
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "min": math.inf, "max": -math.inf}


class _LogCall(NamedTuple):
    """What another rank needs to log the same name."""

    loader: int | None
    options: dict[str, Any]
    reduction: str
    metric: str | None
    contributors: list[int] | None
    # `None` for a value from the end of the epoch, whose weight follows from the ranks' shares.
    weight: int | None = 1


class _LoggedTotal(NamedTuple):
    """For a mean, ``total`` is the sum over ``samples``."""

    total: float
    samples: int
    dtype: torch.dtype


class _MergeReport(NamedTuple):
    """What a rank brings to a merge. Those in a batch bring its step values, and the others wait for them."""

    # The position of that batch in the loader, or infinity after the last one.
    position: float
    calls: dict[LogKey, _LogCall]
    values: dict[LogKey, _LoggedTotal]
    # For each loader, how many samples this rank has run.
    samples: Sequence[int] = ()
    updated_metrics: Set[str] = frozenset()
    # These two are sent at the end of a loader.
    has_batches: bool = False
    stream: StreamRecord | None = None


class Merging(Participant):
    """Notes each ``self.log`` of an evaluation, and gives every rank the merged value before anyone reads it.

    Each rank takes part in each loader's merge, also if it has had no batch of that loader.
    """

    def __init__(self, trainer: Trainer, sync: RankSync, run: Run, generators: GeneratorsInStep | None) -> None:
        super().__init__(trainer)
        self._sync = sync
        self._run = run
        self._generators = generators
        self._logs = None if self.stage == "predict" else lightning_private.Logs(self.loop)
        self._metrics = MetricSync(sync)
        self._in_epoch_end = False
        # The loader whose values are being collected.
        self._loader = 0
        self._clear()

    def _clear(self) -> None:
        # How many batches of that loader have begun.
        self._batches = 0
        # The calls whose epoch values, and whose step values, still wait for the other ranks.
        self._unmerged: dict[LogKey, _LogCall] = {}
        self._unsynced: dict[LogKey, _LogCall] = {}
        # The names of metrics: those that were logged, and those that any rank may compute after the run.
        self._logged_metrics: set[str | None] = set()
        self._unfinished_metrics: set[str] = set()

    def around_run(self, proceed: Proceed) -> Any:
        self._clear()
        metrics = MetricSync(self._sync)
        with closing(metrics), replaced(self, "_metrics", metrics), replaced(self, "_loader", 0):
            metrics.adopt(metrics_of(self.trainer), new=False)
            result = proceed()
        metrics.keep_exact(self._unfinished_metrics)
        return result

    # --- Collecting ---

    @torch.compiler.disable
    def around_log(self, proceed: Proceed, hook: str, name: str, value: Any, **options: Any) -> None:
        assert self._logs is not None
        is_synced = options.pop("sync_dist")
        group = options.pop("sync_dist_group")
        del options["sync_dist_fn"]
        proceed(hook, name, value, **options)
        loader = self._logs.loader
        key = LogKey(hook, name, loader if options["add_dataloader_idx"] else None)
        is_new = options["on_epoch"] and key not in self._unmerged
        # With a `batch_size` of 0, repeating the call on another rank adds nothing.
        if isinstance(value, Metric):
            if is_new:
                metric = self._adopt(value, options["metric_attribute"])
                self._logged_metrics.add(metric)
                self._unmerged[key] = _LogCall(loader, options | {"batch_size": 0}, "metric", metric, None)
            return
        is_rank_zeros = options["rank_zero_only"]
        syncs_step = is_synced and options["on_step"] and not is_rank_zeros
        merges = is_new and self._needs_epoch_reduction(key, is_synced, is_rank_zeros)
        if not (merges or syncs_step):
            return
        members = dist.get_process_group_ranks(group) if is_synced and group is not None else None
        contributors = [0] if is_rank_zeros else members
        call = _LogCall(loader, options | {"batch_size": 0}, self._logs.reduction(key), None, contributors)
        if syncs_step:
            self._unsynced[key] = call._replace(weight=options["batch_size"] or self._run.batches[-1].samples)
        if merges:
            stands_for_share = self._in_epoch_end and options["batch_size"] is None
            self._unmerged[key] = call._replace(weight=None) if stands_for_share else call

    def _needs_epoch_reduction(self, key: LogKey, is_synced: bool, is_rank_zeros: bool) -> bool:
        assert self._logs is not None
        is_per_batch = key.hook.endswith("_step") or "batch" in key.hook
        if not (is_per_batch or is_synced):
            return False
        if is_rank_zeros:
            return self._sync.rank == 0
        if not is_synced and self._logs.reduction(key) == "sum":
            raise ValueError(
                f"{key.name!r} is logged as a sum without `sync_dist`, so it could be this rank's share or a total "
                "that your code reduces itself. Pass `sync_dist=True` to add up the ranks, or `rank_zero_only=True` "
                "to keep the value of rank 0."
            )
        return True

    def _adopt(self, metric: Metric, attribute: str) -> str | None:
        if self._metrics.name_of(metric) is None:
            self._metrics.adopt(metrics_of(self.trainer))
            self._metrics.adopt({attribute: metric})
        return self._metrics.name_of(metric)

    def around_validation_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._finish_loaders_before(loader)
        self._batches += 1
        proceed(batch, index, loader, iterator)
        if self._generators is None or iterator is not None or not self._run.splits[loader].is_uneven:
            return
        self._generators.after_batch(loader, self._batches)
        # The generators must be in step again before the next loader draws its first batch.
        if loader + 1 < len(self._run.splits) and self._batches == self.loop.max_batches[loader]:
            self._finish_loader(is_on_time=True)

    def around_validation_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        output = proceed(*args, **kwargs)
        self._sync_step_values()
        return output

    def around_read_logs(self, proceed: Proceed, on_step: bool) -> Any:
        # A hook that logs a value and reads `callback_metrics` must see it merged.
        self._sync_step_values()
        if self._in_epoch_end and self._unmerged:
            self._merge_in_epoch_end(is_finished=False)
        return proceed(on_step)

    def around_store_logs(self, proceed: Proceed) -> None:
        """Lightning stores when a batch of the next loader arrives, which some ranks never see."""

    def around_validation_epoch_end(self, proceed: Proceed) -> Any:
        self._metrics.adopt(metrics_of(self.trainer))
        self._finish_loaders_before(len(self._run.splits))
        if self._logs is None and self._run.ordered and self.loop.return_predictions:
            self._gather_predictions()
        self._metrics.forget_results()
        with replaced(self, "_in_epoch_end", True):
            return proceed()

    def around_close_logs(self, proceed: Proceed) -> None:
        self._finish_epoch_end()  # training's epochs end here too
        proceed()

    def around_validation_end(self, proceed: Proceed) -> None:
        self._finish_epoch_end()  # a prediction has no logs to close
        proceed()

    # --- Merging ---

    def _gather_predictions(self) -> None:
        lists = [*lightning_private.stored_predictions(self.loop), *self.loop.epoch_batch_indices]
        by_rank = self._sync.gather("the gathering of predictions", portable(lists))
        for stored, *parts in zip(lists, *by_rank, strict=True):
            stored[:] = in_turn(parts)

    def _sync_step_values(self) -> None:
        """Among the ranks that have this batch."""
        if not self._unsynced:
            return
        assert self._logs is not None
        calls = self._unsynced
        self._unsynced = {}
        tensors = {key: self._logs.step_value(key) for key in calls}
        values = {key: _LoggedTotal(tensor.item(), 1, tensor.dtype) for key, tensor in tensors.items()}
        reports = self._meet_in_loader(_MergeReport(self._batches, calls, values))
        for key in _union([report for report in reports if report.position == self._batches]).keys() & calls:
            here = [report for report in _contributors(calls[key], reports) if report.position == self._batches]
            self._logs.set_step_value(key, self._merged(key, calls[key], here).to(tensors[key].device))

    def _meet_in_loader(self, report: _MergeReport) -> list[_MergeReport]:
        """Wait until no rank is at an earlier batch."""
        while True:
            reports = self._sync.gather(f"the merging of values from loader {self._loader}", report)
            if min(theirs.position for theirs in reports) == report.position:
                return reports

    def _finish_loaders_before(self, loader: int) -> None:
        while self._loader < loader:
            self._finish_loader(is_on_time=self._loader + 1 == len(self._run.splits))

    def _finish_loader(self, is_on_time: bool) -> None:
        loader = self._loader
        own = self._report(math.inf)._replace(has_batches=self._batches > 0, stream=self._run.streams.get(loader))
        reports = self._meet_in_loader(own)
        require_same_stream(loader, [report.stream or StreamRecord() for report in reports])
        if self._generators is not None:
            self._generators.after_loader(loader, is_on_time)
        if loader + 1 == len(self._run.splits):
            self._metrics.mark_updated(name for report in reports for name in report.updated_metrics)
        self._merge(reports)
        has_batches = any(report.has_batches for report in reports)
        # As in one process, where an empty loader gets an entry in the results only if it is the first.
        if self._logs is not None and (has_batches or loader == 0):
            self._logs.store(loader if has_batches and len(self._run.splits) > 1 else None)
        self._loader += 1
        self._batches = 0

    def _finish_epoch_end(self) -> None:
        # Ranks that are through their hooks keep serving those that still read.
        while self._in_epoch_end:
            self._in_epoch_end = not self._merge_in_epoch_end(is_finished=True)

    def _merge_in_epoch_end(self, is_finished: bool) -> bool:
        """Returns whether all ranks are through their hooks."""
        report = self._report(math.inf if is_finished else 0)
        # Lightning resets the metrics that were logged.
        report = report._replace(updated_metrics=report.updated_metrics - self._logged_metrics)
        reports = self._sync.gather("the merging of values from the epoch-end hooks", report)
        self._unfinished_metrics.update(name for report in reports for name in report.updated_metrics)
        self._merge(reports)
        return all(report.position == math.inf for report in reports)

    def _report(self, position: float) -> _MergeReport:
        values = {}
        for key, call in self._unmerged.items():
            if self._logs is not None and call.metric is None:
                total, samples = self._logs.total(key)
                values[key] = _LoggedTotal(total.item(), samples, total.dtype)
        return _MergeReport(position, self._unmerged, values, self._run.samples_by_loader(), self._metrics.updated())

    def _merge(self, reports: list[_MergeReport]) -> None:
        """Merge what any rank has logged since the last merge."""
        logged_here = self._unmerged
        self._unmerged = {}
        calls = _union(reports) | logged_here
        metrics = {key: self._metric(key, call.metric) for key, call in calls.items() if call.metric is not None}
        states = (
            self._sync.exchange({key: self._metrics.states_of(metric) for key, metric in metrics.items()})
            if metrics
            else []
        )
        for key, call in calls.items():
            assert self._logs is not None
            if key not in logged_here:
                neutral = torch.tensor(_NEUTRAL.get(call.reduction, 0), device=self.trainer.strategy.root_device)
                self._logs.log(key, metrics.get(key, neutral), call.loader, call.options)
            if key in metrics:
                with self._metrics.already_gathered(metrics[key], [theirs[key] for theirs in states]):
                    self._logs.entry(key).compute()
            else:
                merged = self._merged(key, call, _contributors(call, reports))
                torchmetrics_private.set_computed(self._logs.entry(key), merged.to(self._logs.total(key)[0].device))

    def _metric(self, key: LogKey, name: str) -> Metric:
        known = self._metrics.metrics
        if name not in known:
            self._metrics.adopt(metrics_of(self.trainer))
        if name not in known:
            raise RankSyncError(
                f"Another rank logged the metric {name} as {key.name!r}, but rank {self._sync.rank} has no such "
                "metric. Create metrics in `__init__` or `setup`, so that a rank without batches has them too."
            )
        return known[name]

    def _merged(self, key: LogKey, call: _LogCall, reports: list[_MergeReport]) -> Tensor:
        reports = [report for report in reports if key in report.values]
        if not reports:  # only ranks outside this one's group have logged it
            return torch.tensor(math.nan, device="cpu")
        values = [report.values[key] for report in reports]
        dtype = reduce(torch.promote_types, (value.dtype for value in values))
        if call.reduction != "mean":
            totals = torch.tensor([value.total for value in values], dtype=torch.float64, device="cpu")
            return getattr(torch, call.reduction)(totals).to(dtype)
        parts = list(zip(values, self._weights(key, reports), strict=True))
        # The mean of no samples is NaN, and must not spoil the others.
        total = sum(value.total * weight for value, weight in parts if value.samples * weight)
        samples = sum(value.samples * weight for value, weight in parts)
        return torch.tensor(total / samples if samples else math.nan, dtype=dtype, device="cpu")

    def _weights(self, key: LogKey, reports: list[_MergeReport]) -> list[int]:
        """A mean from the end of the epoch is weighed by samples only if we have made the ranks' shares unequal."""
        given = [report.calls[key].weight for report in reports]
        if None not in given:
            return [weight or 0 for weight in given]
        by_loader = zip(self._run.splits, zip(*(report.samples for report in reports), strict=True), strict=True)
        are_uneven = [split.is_ours and len(set(samples)) > 1 for split, samples in by_loader if any(samples)]
        if are_uneven and all(are_uneven):
            return [sum(report.samples) for report in reports]
        if any(are_uneven) and len({repr(report.values[key]) for report in reports}) > 1:
            raise RankSyncError(
                f"{key.name!r} is a mean from the end of the epoch, and only some loaders give the ranks unequal "
                "numbers of samples, so its weights depend on which loader it comes from. Pass the number of samples "
                "behind the value as `batch_size` to `self.log`, or pass `exact_sharding=False` to the callback."
            )
        return [1] * len(reports)


def _union(reports: list[_MergeReport]) -> dict[LogKey, _LogCall]:
    """All calls, in the same order on every rank."""
    union: dict[LogKey, _LogCall] = {}
    for report in reports:
        for key, call in report.calls.items():
            first = union.setdefault(key, call)
            if (first.reduction, first.metric) != (call.reduction, call.metric):
                raise RankSyncError(
                    f"The ranks logged {key.name!r} in different ways: as {first.metric or first.reduction} and as "
                    f"{call.metric or call.reduction}. Use the same `reduce_fx` or metric on every rank."
                )
    return union


def _contributors(call: _LogCall, reports: list[_MergeReport]) -> list[_MergeReport]:
    return reports if call.contributors is None else [reports[rank] for rank in call.contributors]
