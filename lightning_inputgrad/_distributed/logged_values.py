"""Merging what the ranks have made of an evaluation: logged values by name, metrics, and ordered predictions.

Lightning pairs synced values by their order, which hangs or mixes them if ranks log different names. So ``self.log``
stays local here, and the ranks merge once after each loader and once after the epoch-end hooks.
"""

import math
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_inputgrad._distributed.failures.meetings import Meetings, RankSyncError
from lightning_inputgrad._distributed.fingerprints import Evidence, Reading, Total, are_repeats, compare_shared
from lightning_inputgrad._distributed.gathering import Run, in_turn, portable
from lightning_inputgrad._distributed.metric_sync import MetricSync
from lightning_inputgrad._evaluation.graphs import metrics_of
from lightning_inputgrad._evaluation.seams import Participant, Proceed
from lightning_inputgrad._upstream import lightning_private, torchmetrics_private
from lightning_inputgrad._upstream.lightning_private import LogKey
from lightning_inputgrad._utils.patching import replaced

# What a rank contributes to a name that it did not log.
_NEUTRAL = {"mean": 0.0, "sum": 0.0, "min": math.inf, "max": -math.inf}


class _Call(NamedTuple):
    """What another rank needs to log the same name."""

    loader: int | None
    options: dict[str, Any]
    reduction: str
    metric: str | None
    contributors: list[int] | None
    # A value from the end of the epoch stands for all samples of its rank.
    weight: int = 1


class _Value(NamedTuple):
    """For a mean, ``total`` is the sum over ``samples``."""

    total: float
    samples: int
    dtype: torch.dtype


class _Report(NamedTuple):
    """What a rank brings to a merge. Those in a batch bring its step values, and the others wait for them."""

    # The position of that batch in the loader, or infinity after the last one.
    position: float
    calls: dict[LogKey, _Call]
    values: dict[LogKey, _Value]
    evidence: Evidence | None
    reading: Reading | None = None
    has_batches: bool = False
    unfinished_metrics: tuple[str, ...] = ()


class Merging(Participant):
    def __init__(self, trainer: Trainer, meetings: Meetings, run: Run) -> None:
        super().__init__(trainer)
        self._meetings, self._run = meetings, run
        self._logs = None if self.stage == "predict" else lightning_private.Logs(self.loop)
        self._metrics = MetricSync(meetings, self._evidence)
        self._unmerged: dict[LogKey, _Call] = {}
        self._unsynced: dict[LogKey, _Call] = {}
        # The names of metrics: those that were logged, and those that any rank may compute after the run.
        self._logged_metrics: set[str | None] = set()
        self._unfinished_metrics: set[str] = set()
        # The loader whose values are being collected, and how many of its batches have begun.
        self._loader = self._batches = 0
        self._in_epoch_end = False

    def around_run(self, proceed: Proceed) -> Any:
        self._unmerged, self._unsynced, self._batches = {}, {}, 0
        self._logged_metrics, self._unfinished_metrics = set(), set()
        metrics = MetricSync(self._meetings, self._evidence)
        with closing(metrics), replaced(self, "_metrics", metrics), replaced(self, "_loader", 0):
            metrics.adopt(metrics_of(self.trainer), new=False)
            result = proceed()
        metrics.keep_exact(self._unfinished_metrics)
        return result

    # --- Collecting ---

    @torch.compiler.disable
    def around_log(self, proceed: Proceed, hook: str, name: str, value: Any, **options: Any) -> None:
        assert self._logs is not None
        synced, group = options.pop("sync_dist"), options.pop("sync_dist_group")
        del options["sync_dist_fn"]
        proceed(hook, name, value, **options)
        loader = self._logs.loader
        key = LogKey(hook, name, loader if options["add_dataloader_idx"] else None)
        is_metric, is_rank_zeros = isinstance(value, Metric), options["rank_zero_only"]
        syncs_step = synced and options["on_step"] and not is_metric and not is_rank_zeros
        is_per_batch = hook.endswith("_step") or "batch" in hook
        merges = options["on_epoch"] and key not in self._unmerged
        if not is_metric:
            merges = merges and (is_per_batch or synced) and not (is_rank_zeros and self._meetings.rank)
        if not (merges or syncs_step):
            return
        members = dist.get_process_group_ranks(group) if synced and group is not None else None
        # With a `batch_size` of 0, repeating the call adds nothing.
        call = _Call(loader, options | {"batch_size": 0}, "metric", None, None)
        if is_metric:
            call = call._replace(metric=self._adopt(value, options["metric_attribute"]))
            self._logged_metrics.add(call.metric)
        else:
            call = call._replace(reduction=self._logs.reduction(key), contributors=[0] if is_rank_zeros else members)
        if syncs_step:
            self._unsynced[key] = call._replace(weight=options["batch_size"] or self._run.batches[-1].samples)
        if merges and self._in_epoch_end and options["batch_size"] is None:
            call = call._replace(weight=sum(batch.samples for batch in self._run.batches))
        if merges:
            self._unmerged[key] = call

    def _adopt(self, metric: Metric, attribute: str) -> str | None:
        if self._metrics.name_of(metric) is None:
            self._metrics.adopt(metrics_of(self.trainer))
            self._metrics.adopt({attribute: metric})
        return self._metrics.name_of(metric)

    def around_batch(self, proceed: Proceed, batch: Any, index: int, loader: int, iterator: Any) -> None:
        self._finish_loaders_before(loader)
        if self._batches == 0 and loader in self._run.readings:
            self._take_snapshots()
        self._batches += 1
        proceed(batch, index, loader, iterator)

    def around_step(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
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

    def around_epoch_end(self, proceed: Proceed) -> Any:
        self._finish_loaders_before(lightning_private.combined(self.loop).in_sequence)
        self._metrics.adopt(metrics_of(self.trainer))
        if self._logs is None and self._run.ordered and self.loop.return_predictions:
            self._gather_predictions()
        if self._run.all_repeated:
            self._take_snapshots()
        self._metrics.forget_results()
        with replaced(self, "_in_epoch_end", True):
            return proceed()

    def around_close_logs(self, proceed: Proceed) -> None:
        self._finish_epoch_end()  # training's epochs end here too
        proceed()

    def around_end_hooks(self, proceed: Proceed) -> None:
        self._finish_epoch_end()  # a prediction has no logs to close
        proceed()

    # --- Merging ---

    def _gather_predictions(self) -> None:
        lists = [*lightning_private.stored_predictions(self.loop), *self.loop.epoch_batch_indices]
        by_rank = self._meetings.gather("the gathering of predictions", portable(lists))
        for stored, *parts in zip(lists, *by_rank, strict=True):
            stored[:] = in_turn(parts)

    def _sync_step_values(self) -> None:
        """Among the ranks that have this batch."""
        if not self._unsynced:
            return
        assert self._logs is not None
        calls, self._unsynced = self._unsynced, {}
        tensors = {key: self._logs.step_value(key) for key in calls}
        values = {key: _Value(tensor.item(), 1, tensor.dtype) for key, tensor in tensors.items()}
        reports = self._meet_in_loader(_Report(self._batches, calls, values, self._evidence(values)))
        is_repeated = are_repeats([report.evidence for report in reports])
        for key, call in _union([report for report in reports if report.position == self._batches]).items():
            if key in calls:
                here = [
                    report
                    for report in _contributors(calls[key], reports, is_repeated)
                    if report.position == self._batches
                ]
                self._logs.set_step_value(key, _merged(key, call, here).to(tensors[key].device))

    def _meet_in_loader(self, report: _Report) -> list[_Report]:
        """Wait until no rank is at an earlier batch."""
        while True:
            reports = self._meetings.gather(f"the merging of values from loader {self._loader}", report)
            if min(theirs.position for theirs in reports) == report.position:
                return reports

    def _finish_loaders_before(self, loader: int) -> None:
        while self._loader < loader:
            reading = self._run.readings.get(self._loader)
            reports = self._meet_in_loader(
                self._report(math.inf)._replace(reading=reading, has_batches=self._batches > 0)
            )
            compare_shared(self._loader, [report.reading for report in reports])
            is_repeated, has_batches = self._merge(reports), any(report.has_batches for report in reports)
            if has_batches:
                self._run.is_repeated[self._loader] = is_repeated
            # As in one process, where an empty loader gets an entry in the results only if it is the first.
            if self._logs is not None and (has_batches or self._loader == 0):
                is_one_of_several = lightning_private.combined(self.loop).in_sequence > 1
                self._logs.store(self._loader if is_one_of_several and has_batches else None)
            self._loader, self._batches = self._loader + 1, 0

    def _finish_epoch_end(self) -> None:
        # Ranks that are through their hooks keep serving those that still read.
        while self._in_epoch_end:
            self._in_epoch_end = not self._merge_in_epoch_end(is_finished=True)

    def _merge_in_epoch_end(self, is_finished: bool) -> bool:
        """Returns whether all ranks are through their hooks."""
        report = self._report(math.inf if is_finished else 0)
        # Lightning resets the metrics that were logged.
        unfinished = set(self._metrics.unfinished()) - self._logged_metrics
        report = report._replace(unfinished_metrics=tuple(unfinished))
        reports = self._meetings.gather("the merging of values from the epoch-end hooks", report)
        self._unfinished_metrics.update(name for report in reports for name in report.unfinished_metrics)
        self._merge(reports)
        return all(report.position == math.inf for report in reports)

    def _report(self, position: float) -> _Report:
        values = self._epoch_values()
        return _Report(position, self._unmerged, values, self._evidence(values))

    def _epoch_values(self) -> dict[LogKey, _Value]:
        values = {}
        for key, call in self._unmerged.items():
            if self._logs is not None and call.metric is None:
                total, samples = self._logs.total(key)
                values[key] = _Value(total.item(), samples, total.dtype)
        return values

    def _merge(self, reports: list[_Report]) -> bool:
        """Merge what any rank has logged since the last merge. Returns whether all ranks did the same."""
        is_repeated = are_repeats([report.evidence for report in reports])
        if is_repeated and self._meetings.rank:
            self._metrics.go_back_to_snapshots()
        if self._in_epoch_end and reports[0].evidence is not None:
            self._take_snapshots()
        logged_here, self._unmerged = self._unmerged, {}
        calls = _union(reports) | logged_here
        metrics = {key: self._metric(key, call.metric) for key, call in calls.items() if call.metric is not None}
        states = (
            self._meetings.exchange({key: self._metrics.states_of(metric) for key, metric in metrics.items()})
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
                merged = _merged(key, call, _contributors(call, reports, is_repeated))
                torchmetrics_private.set_computed(self._logs.entry(key), merged.to(self._logs.total(key)[0].device))
        return is_repeated

    def _metric(self, key: LogKey, name: str) -> Metric:
        known = self._metrics.metrics
        if name not in known:
            self._metrics.adopt(metrics_of(self.trainer))
        if name not in known:
            raise RankSyncError(
                f"Another rank logged the metric {name} as {key.name!r}, but rank {self._meetings.rank} has no such "
                "metric. Create metrics in `__init__` or `setup`, so that a rank without batches has them too."
            )
        return known[name]

    # --- Data that every rank reads ---

    def _take_snapshots(self) -> None:
        self._metrics.adopt(metrics_of(self.trainer))
        self._metrics.take_snapshots()

    def _evidence(self, values: dict[LogKey, _Value] | None = None) -> Evidence | None:
        """What this rank has read and made of it, unless it is known to have a share of its own."""
        reading = self._run.readings.get(self._loader)
        if self._in_epoch_end and self._run.all_repeated:
            data: object = "the whole evaluation"
        elif reading is not None and reading.whole is not None and not reading.is_shared:
            data = reading.whole, reading.batches
        else:
            return None
        self._metrics.adopt(metrics_of(self.trainer))
        totals = self._metrics.totals()
        for key, value in (self._epoch_values() if values is None else values).items():
            call = self._unmerged.get(key)
            if call is None or call.contributors is None:
                totals[key] = Total.of(torch.tensor(value.total, dtype=value.dtype))
        return Evidence(data, totals)


def _union(reports: list[_Report]) -> dict[LogKey, _Call]:
    """All calls, in the same order on every rank."""
    union: dict[LogKey, _Call] = {}
    for report in reports:
        for key, call in report.calls.items():
            first = union.setdefault(key, call)
            if (first.reduction, first.metric) != (call.reduction, call.metric):
                raise RankSyncError(
                    f"The ranks logged {key.name!r} in different ways: as {first.metric or first.reduction} and as "
                    f"{call.metric or call.reduction}. Use the same `reduce_fx` or metric on every rank."
                )
    return union


def _contributors(call: _Call, reports: list[_Report], is_repeated: bool) -> list[_Report]:
    if call.contributors is not None:
        return [reports[rank] for rank in call.contributors]
    return reports[:1] if is_repeated else reports


def _merged(key: LogKey, call: _Call, reports: list[_Report]) -> Tensor:
    parts = [(report.values[key], report.calls[key].weight) for report in reports if key in report.values]
    if not parts:  # only ranks outside this one's group have logged it
        return torch.tensor(math.nan, device="cpu")
    dtype = reduce(torch.promote_types, (value.dtype for value, _ in parts))
    if call.reduction != "mean":
        totals = torch.tensor([value.total for value, _ in parts], dtype=torch.float64, device="cpu")
        return getattr(torch, call.reduction)(totals).to(dtype)
    if not any(weight for _, weight in parts):
        parts = [(value, 1) for value, _ in parts]
    # The mean of no samples is NaN, and must not spoil the others.
    total = sum(value.total * weight for value, weight in parts if value.samples * weight)
    samples = sum(value.samples * weight for value, weight in parts)
    return torch.tensor(total / samples if samples else math.nan, dtype=dtype, device="cpu")
