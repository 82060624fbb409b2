"""Metric objects give the one-process value on uneven and empty ranks."""

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_inputgrad.metrics import RelativeL2Error, ResidualNorm
from tests.support.models import Stream, loader, module, points
from tests.support.ranks import ddp_trainer, on_ranks

COUNT = 9
PREDS, TARGET = points(COUNT).sigmoid().T
LABELS, QUERIES = (TARGET > 0.5).long(), torch.arange(COUNT) % 2

# Each metric, and its arguments for the samples `i`.
CASES = {
    "sums": (tm.MeanSquaredError, lambda i: (PREDS[i], TARGET[i])),
    "maximum": (tm.MaxMetric, lambda i: (-PREDS[i],)),
    "lists": (tm.SpearmanCorrCoef, lambda i: (PREDS[i], TARGET[i])),
    "integer lists": (tm.classification.BinaryAUROC, lambda i: (PREDS[i], LABELS[i])),
    "unreduced lists": (tm.retrieval.RetrievalMAP, lambda i: (PREDS[i], LABELS[i], QUERIES[i])),
    "unreduced tensors": (tm.PearsonCorrCoef, lambda i: (PREDS[i], TARGET[i])),
    "composed": (lambda: tm.SumMetric() / tm.MaxMetric(), lambda i: (PREDS[i],)),
    "relative": (RelativeL2Error, lambda i: (PREDS[i], TARGET[i])),
    "residual": (lambda: ResidualNorm(float("inf")), lambda i: (PREDS[i],)),
}


def in_one_process(repeats=1):
    values = {}
    for name, (kind, arguments) in CASES.items():
        metric = kind()
        for _ in range(repeats):
            metric.update(*arguments(torch.arange(COUNT)))
        values[name] = metric.compute().item()
    return pytest.approx(values, rel=1e-4)


def share(rank, counts):
    return DataLoader(Stream(torch.arange(COUNT).split(counts)[rank]), batch_size=2)


def with_metrics(log=False, **methods):
    def step(self, indices):
        for name, metric in self.metrics.items():
            metric.update(*CASES[name][1](indices))
            if log:
                self.log(name, metric, batch_size=len(indices))

    model = module(pl, step=step, **methods)
    model.metrics = torch.nn.ModuleDict({name: kind() for name, (kind, _) in CASES.items()})
    return model


def computed(model):
    return {name: metric.compute().item() for name, metric in model.metrics.items()}


def _logged_in_steps(rank, counts):
    model, lightning = with_metrics(log=True), ddp_trainer()
    return [lightning.validate(model, share(rank, counts), verbose=False)[0] for _ in range(2)]


def _computed_at_epoch_end_and_never_reset(rank, counts):
    values = []
    model = with_metrics(on_test_epoch_end=lambda self: values.append(computed(self)))
    for _ in range(2):
        ddp_trainer().test(model, share(rank, counts), verbose=False)
    return values


def _computed_after_the_run(rank, counts):
    model = with_metrics()
    ddp_trainer().predict(model, share(rank, counts))
    return computed(model)


@pytest.mark.filterwarnings("ignore:Metric `Spearman")
@pytest.mark.parametrize("counts", [(7, 2), (0, 9), (4, 0, 5)], ids=str)
class TestEqualsOneProcess:
    def test_logged_in_steps(self, counts):
        assert on_ranks(_logged_in_steps, len(counts), counts) == [[in_one_process()] * 2] * len(counts)

    def test_computed_at_epoch_end_and_never_reset(self, counts):
        expected = [in_one_process(1), in_one_process(2)]
        assert on_ranks(_computed_at_epoch_end_and_never_reset, len(counts), counts) == [expected] * len(counts)

    def test_computed_after_the_run(self, counts):
        assert on_ranks(_computed_after_the_run, len(counts), counts) == [in_one_process()] * len(counts)


def collection():
    return tm.MetricCollection([tm.classification.BinaryAUROC(), tm.classification.BinaryAveragePrecision()])


def _collection(rank, at_epoch_end):
    def step(self, indices):
        self.metrics.update(PREDS[indices], LABELS[indices])
        if not at_epoch_end:
            self.log_dict(self.metrics, batch_size=len(indices))

    def end(self):
        if at_epoch_end:
            self.log_dict(self.metrics.compute())

    model = module(pl, step=step, on_test_epoch_end=end)
    model.metrics = collection()
    (values,) = ddp_trainer().test(model, share(rank, (1, 8, 0)), verbose=False)
    return {name: torch.tensor(value) for name, value in values.items()}


@pytest.mark.parametrize("at_epoch_end", [False, True])
def test_collection_whose_metrics_share_states(at_epoch_end):
    assert_close(on_ranks(_collection, 3, at_epoch_end), [collection()(PREDS, LABELS)] * 3)


class Unsynced(tm.SumMetric):
    def _sync_dist(self, *args, **kwargs):
        self.sum_value = -self.sum_value


def _own_sync(rank):
    def step(self, x):
        for metric in self.metrics:
            metric.update(1.0 + rank)

    def end(self):
        values.extend(metric.compute().item() for metric in self.metrics)

    values, model = [], module(pl, step=step, on_test_epoch_end=end)
    model.metrics = torch.nn.ModuleList([tm.SumMetric(dist_sync_fn=lambda state, group: [state] * 5), Unsynced()])
    ddp_trainer().test(model, DataLoader(range(2)), verbose=False)
    return values


def test_metric_with_its_own_sync_keeps_it():
    assert on_ranks(_own_sync, 2) == [[5, -1], [10, -2]]


def _own_group(rank):
    def setup(self, stage):
        groups = [dist.new_group([0, 1]), dist.new_group([2])]
        self.total = SumMetric(process_group=groups[rank // 2])

    totals = []
    model = module(
        pl,
        step=lambda self, x: self.total.update(10.0**rank),
        setup=setup,
        on_test_epoch_end=lambda self: totals.append(self.total.compute().item()),
    )
    ddp_trainer().test(model, loader(3, 1), verbose=False)
    return totals


def test_a_metric_syncs_within_its_own_process_group():
    assert on_ranks(_own_group, 3) == [[pytest.approx(11)], [pytest.approx(11)], [pytest.approx(100)]]
