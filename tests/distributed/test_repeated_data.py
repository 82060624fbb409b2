"""Data that every rank reads stays whole on each and counts once. Whatever differs between the ranks adds up."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, SumMetric

from lightning_inputgrad import gather
from lightning_inputgrad._distributed.fingerprints import fingerprint
from tests.support.models import Stream, evaluate, module, trainer
from tests.support.ranks import ddp_trainer, on_ranks

NUMBERS = torch.arange(10.0)
# Each makes the loaders for a rank, of which there are `ranks`.
DATA = {
    "stream": lambda rank, ranks: DataLoader(Stream(NUMBERS), 4),
    "list": lambda rank, ranks: Stream(NUMBERS.split(3)),
    "single sample": lambda rank, ranks: DataLoader(NUMBERS[3:4]),
    "after a split one": lambda rank, ranks: [DataLoader(NUMBERS, 3), DataLoader(Stream(NUMBERS), 4)],
    "before a split one": lambda rank, ranks: [DataLoader(NUMBERS[5:6]), DataLoader(NUMBERS, 3)],
    "split stream": lambda rank, ranks: DataLoader(Stream(NUMBERS[rank::ranks]), 4),
    "same start": lambda rank, ranks: DataLoader(
        Stream([[0.0, 0, 1, 4], [0.0, 0, 2, 3]][rank] if ranks > 1 else [0.0] * 4 + [1, 2, 3, 4])
    ),
}


def totals(lightning, data, stage="test"):
    def step(self, x):
        x = x.float()
        self.total.update(x), self.joined.update(x), kept.extend(x.tolist())
        if stage != "predict":
            self.log_dict({"sum": x.sum(), "count": float(len(x))}, reduce_fx="sum")
        return 0

    def end(self):
        self.late.update(torch.tensor(kept))
        found.append(
            [self.total.compute().item(), sorted(self.joined.compute().reshape(-1).tolist()), sorted(gather(kept))]
        )
        if not isinstance(data, list):  # by hand, what came from which loader is lost
            found.append(self.late.compute().item())
        kept.clear()

    kept, found, model = [], [], module(pl, step=step, **{f"on_{stage}_epoch_end": end})
    model.total, model.late, model.joined = SumMetric(), SumMetric(), CatMetric()
    # Twice, and without a reset.
    results = [evaluate(lightning, stage, model, data) for _ in range(2)]
    return found, model.total.compute().item(), None if stage == "predict" else results


def _all(rank, stage):
    return {name: totals(ddp_trainer(), make(rank, 2), stage) for name, make in DATA.items()}


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_sums_metrics_and_gather_equal_one_process(stage):
    expected = {name: totals(trainer(pl), make(0, 1), stage) for name, make in DATA.items()}
    assert on_ranks(_all, 2, stage) == [expected] * 2


def _shuffled(rank):
    torch.manual_seed(rank)
    return totals(ddp_trainer(use_distributed_sampler=False), DataLoader(NUMBERS, 4, shuffle=True))[1:]


def test_the_order_in_which_a_rank_reads_does_not_matter():
    assert on_ranks(_shuffled, 2) == [(90, [[{"sum": 45, "count": 10}]] * 2)] * 2


def _by_hand(rank, share, plugin):
    def step(self, _):
        kept.append(NUMBERS[share[rank]].sum())
        self.total.update(kept[-1])
        self.log("step", kept[-1], reduce_fx="sum", on_step=True, on_epoch=True, sync_dist=True)
        running.append(self.total.compute().item())

    kept, running = [], []
    model = module(
        pl,
        step=step,
        on_test_batch_end=lambda self, *_: running.append(self.trainer.logged_metrics["step_step"].item()),
        on_test_epoch_end=lambda self: self.log("end", sum(kept), reduce_fx="sum", sync_dist=True),
    )
    model.total = SumMetric()
    (result,) = ddp_trainer(plugin=plugin).test(model, DataLoader([0]), verbose=False)
    return {*result.values(), *running}


@pytest.mark.parametrize(
    ("share", "plugin", "total"),
    [
        ([slice(10), slice(10)], {}, 45),
        ([slice(5), slice(5, 10)], {}, 45),
        ([slice(10), slice(10)], {"exact_sharding": False}, 90),
    ],
)
def test_a_placeholder_loader(share, plugin, total):
    assert on_ranks(_by_hand, 2, share, plugin) == [{total}] * 2


class Touchy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise SystemExit("A check has called the user's code.")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.as_subclass(Touchy),
        lambda x: torch.masked.masked_tensor(x, x > -1),
        lambda x: x.to_mkldnn(),
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.bfloat16),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.double().repeat(1, 1000),
        lambda x: 10**5000 + int(x.sum()),
        lambda x: np.array([str(x)]),
        lambda x: {"meta": x.to("meta"), "nested": torch.nested.nested_tensor(list(x)), "empty": x[:0], "x": x},
    ],
)
def test_any_batch_has_a_fingerprint_that_follows_its_values(make):
    x = torch.ones(2, 3)
    assert fingerprint(make(x)) == fingerprint(make(x.clone())) != fingerprint(make(2 * x))
