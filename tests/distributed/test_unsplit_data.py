"""Data that we do not split adds up over the ranks as on stock Lightning, whether it is repeated or not."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, PearsonCorrCoef, SumMetric

from lightning_inputgrad import gather
from tests.support.models import Stream, module
from tests.support.ranks import attempt, ddp_trainer, on_ranks

NUMBERS = torch.arange(4.0)
DATA = {
    "stream": (lambda: DataLoader(Stream(NUMBERS), 3), {}),
    "list": (lambda: Stream(NUMBERS.split(3)), {}),
    "no sampler": (lambda: DataLoader(NUMBERS, 3), {"use_distributed_sampler": False}),
    "single sample": (lambda: DataLoader(NUMBERS[3:]), {}),
}


def _totals(rank, name):
    def step(self, x):
        self.total.update(x)
        kept.extend(x.tolist())
        self.log("sum", x.sum(), reduce_fx="sum", sync_dist=True)
        self.log("mean", x.mean())

    def end(self):
        self.log_dict({"metric": self.total.compute(), "entries": float(len(gather(kept)))})

    kept, model = [], module(pl, step=step, on_test_epoch_end=end)
    model.total = SumMetric()
    data, options = DATA[name]
    return ddp_trainer(**options).test(model, data(), verbose=False)[0]


def _all_totals(rank):
    return {name: _totals(rank, name) for name in DATA}


def test_equal_shares_add_up():
    expected = {name: {"sum": 12, "metric": 12, "entries": 8, "mean": 1.5} for name in DATA}
    expected["single sample"] = {"sum": 6, "metric": 6, "entries": 2, "mean": 3}
    assert on_ranks(_all_totals, 2) == [expected] * 2


def _sum(rank, options):
    model = module(pl, step=lambda self, x: self.log("count", 1.0 + rank, reduce_fx="sum", **options))
    return ddp_trainer().test(model, DataLoader(NUMBERS[:3]), verbose=False)


def test_a_sum_without_sync_dist_raises_on_every_rank():
    assert all("`sync_dist=True`" in error.message for error in attempt(_sum, 2, {}))


def test_a_sum_that_names_its_meaning():
    assert on_ranks(_sum, 2, {"rank_zero_only": True}) == [[{"count": 2}]] * 2
    assert on_ranks(_sum, 2, {"on_step": True, "on_epoch": False}) == [[{}]] * 2


def _mean_at_the_end(rank, counts, value):
    loaders = [DataLoader(range(count) if count else Stream(range(1 + 2 * rank))) for count in counts]
    end = lambda self: self.log("mean", float(value[rank]), sync_dist=True)  # noqa: E731
    return ddp_trainer().test(module(pl, step=lambda *_: None, on_test_epoch_end=end), loaders, verbose=False)[0][
        "mean"
    ]


@pytest.mark.parametrize(
    ("counts", "value", "mean"), [([None, 4], [0, 8], 4), ([3, 5], [0, 8], 3), ([3, 4], [5, 5], 5)]
)
def test_a_mean_at_the_end_is_weighed_only_where_we_have_split_unevenly(counts, value, mean):
    assert on_ranks(_mean_at_the_end, 2, counts, value) == [mean] * 2


def test_a_mean_whose_weights_depend_on_its_loader_raises():
    assert all("`batch_size`" in error.message for error in attempt(_mean_at_the_end, 2, [3, 4], [0, 8]))


def _asks_before_computing(rank):
    def step(self, x):
        self.mean.update(x)
        self.correlation.update(x, -x)

    def end(self):
        if self.mean.update_called and self.correlation.update_called:
            self.log_dict({"mean": self.mean.compute(), "correlation": self.correlation.compute()})

    model = module(pl, step=step, on_test_epoch_end=end)
    model.mean, model.correlation = MeanMetric(), PearsonCorrCoef()
    return ddp_trainer().test(model, DataLoader(NUMBERS, batch_sampler=[[0, 1, 2, 3]]), verbose=False)


def test_update_called_holds_on_a_rank_without_a_batch():
    assert on_ranks(_asks_before_computing, 2) == [[pytest.approx({"mean": 1.5, "correlation": -1})]] * 2
