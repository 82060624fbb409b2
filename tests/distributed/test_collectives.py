"""The collectives that users write work on exact shards, or raise on every rank."""

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.distributed import all_gather
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_inputgrad import InputGradCallback, gather
from tests.support.models import Stream, loader, module
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def _rows(rank, count, size, plugin):
    def end(self):
        rows = torch.cat(kept) if kept else torch.tensor([])
        found["end"], found["samples"] = self.all_gather(rows), gather(rows.tolist())

    def step(self, x):
        kept.append(torch.stack([x, -x], 1).float())
        if size > 1 and not plugin:
            found["steps"] += self.all_gather(x).t().flatten().tolist()

    kept, found = [], {"steps": []}
    ddp_trainer(plugin=plugin).test(module(pl, step=step, on_test_epoch_end=end), DataLoader(range(count), size))
    return found


@pytest.mark.parametrize(("count", "size", "plugin"), [(13, 4, {}), (7, 2, {}), (2, 1, {}), (11, 2, {"ordered": True})])
def test_ragged_rows_come_back_in_the_order_of_one_process(count, size, plugin):
    rows = [[index, -index] for index in range(count)]
    for found in on_ranks(_rows, 3, count, size, plugin):
        assert (found["end"].tolist(), found["samples"]) == ([rows], rows)
        assert found["steps"] == (list(range(count)) if size > 1 and not plugin else [])


def _with_gradients(rank):
    def step(self, x):
        rows = self.all_gather(x.requires_grad_(), sync_grads=True)
        return torch.autograd.grad(rows.square().sum(), x)[0].tolist()

    return ddp_trainer().predict(module(pl, step=step), DataLoader(torch.arange(1.0, 4.0), 2))


def test_ragged_rows_keep_their_gradients():
    # Both ranks take the same loss, and `sync_grads` adds them up.
    assert on_ranks(_with_gradients, 2) == [[[4, 12]], [[8]]]


def _shapes(rank, count, plugin):
    shapes = []
    model = module(pl, step=lambda self, x: shapes.append(tuple(self.all_gather(x).shape)))
    ddp_trainer(plugin=plugin).test(model, loader(count, 1), verbose=False)
    return shapes


@pytest.mark.parametrize(("count", "plugin"), [(4, {}), (3, {"exact_sharding": False})])
def test_even_or_padded_shards_keep_an_axis_for_the_ranks(count, plugin):
    assert on_ranks(_shapes, 2, count, plugin) == [[(2, 1, 2)] * 2] * 2


def _running_totals(rank):
    def step(self, x):
        dist.all_reduce(raw := x.sum())
        found.append((raw.item(), self.each(x).item(), self.total.update(x) or self.total.compute().item()))

    found, model = [], module(pl, step=step)
    model.each, model.total = SumMetric(dist_sync_on_step=True), SumMetric()
    ddp_trainer().test(model, DataLoader(torch.arange(9.0), 4), verbose=False)
    return found


def test_a_step_may_reduce_and_compute():
    assert on_ranks(_running_totals, 2) == [[(15, 15, 15), (21, 21, 36)]] * 2


def raw_gather(self, rows):
    all_gather([torch.empty_like(rows) for _ in range(2)], rows)


CALLS = {
    "all_gather": raw_gather,
    "into a tensor": lambda self, rows: dist.all_gather_into_tensor(rows.new_empty(2 * len(rows), 2), rows),
    "gather": lambda self, rows: dist.gather(rows, None if self.global_rank else [rows.clone(), rows.clone()]),
    "other axes": lambda self, rows: self.all_gather(rows @ rows.T),
}


def _unequal(rank, call, data):
    data = DataLoader(Stream(torch.ones(2 - rank, 2)), 2) if data == "stream" else loader(3)
    ddp_trainer().test(module(pl, step=CALLS[call]), data)


@pytest.mark.parametrize(("call", "data"), [*((call, "indexed") for call in CALLS), ("all_gather", "stream")])
def test_a_gather_that_cannot_work_names_the_option(call, data):
    for error in attempt(_unequal, 2, call, data):
        assert (error.kind, "exact_sharding=False" in error.message) == ("RankSyncError", True)


def _surplus_call(rank, is_raw):
    step = (lambda self, x: dist.all_reduce(x)) if is_raw else (lambda self, x: self.all_gather(x))
    ddp_trainer().test(module(pl, step=step), loader(3, 1))


@pytest.mark.parametrize("is_raw", [False, True])
def test_a_call_in_a_batch_that_only_some_ranks_have_raises_at_once(is_raw):
    for error in attempt(_surplus_call, 2, is_raw, deadline=20):
        assert "in round 1 of loader 0" in error.message
        assert "exact_sharding=False" in error.message


def _harmless_raw_calls(rank):
    def end(self):
        dist.all_gather_object(names, "x" * (1 + rank))
        raw_gather(self, torch.ones(2))
        dist.barrier() if rank else self.trainer.strategy.barrier()

    names, before = [None, None], dict(vars(dist.ProcessGroup))
    ddp_trainer().test(module(pl, on_test_epoch_end=end), loader(3, 1), verbose=False)
    return names, dict(vars(dist.ProcessGroup)) == before


def test_raw_calls_that_match_work_and_torch_is_left_as_it_was():
    assert on_ranks(_harmless_raw_calls, 2) == [(["x", "xx"], True)] * 2


def _unrelated_list(rank):
    model = module(pl, step=lambda self, x: 0)
    ddp_trainer(plugin={"ordered": True}).test(model, [loader(1, 1), loader(2, 1)], verbose=False)
    return gather(["a", "c"] if rank == 0 else ["b"])


def test_a_later_list_of_the_same_lengths_is_taken_in_turn():
    assert on_ranks(_unrelated_list, 2) == [["a", "b", "c"]] * 2


def _hosted(rank):
    strategy = type("Hosted", (pl.strategies.DDPStrategy,), {})()
    lightning = ddp_trainer(InputGradCallback(), strategy=strategy)
    lightning.fit(module(pl), loader(4), loader(3))
    owners = lightning, strategy, strategy.precision_plugin, lightning.fit_loop.epoch_loop
    return [name for owner in owners for name in vars(owner) if callable(getattr(type(owner), name, None))]


def test_the_callback_leaves_a_frameworks_strategy_as_it_found_it():
    assert on_ranks(_hosted, 2) == [[], []]
