"""The collectives that users write work on exact shards, or raise on every rank."""

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.distributed import all_gather, all_gather_object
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

    kept, found = [], {}
    ddp_trainer(plugin=plugin).test(module(pl, step=step, on_test_epoch_end=end), DataLoader(range(count), size))
    return found


@pytest.mark.parametrize(("count", "size", "plugin"), [(13, 4, {}), (7, 2, {}), (2, 1, {}), (11, 2, {"ordered": True})])
def test_ragged_rows_come_back_in_the_order_of_one_process(count, size, plugin):
    rows = [[index, -index] for index in range(count)]
    for found in on_ranks(_rows, 3, count, size, plugin):
        assert (found["end"].tolist(), found["samples"]) == ([rows], rows)


def _with_gradients(rank):
    def end(self):
        (x,) = kept
        rows = self.all_gather(x.requires_grad_(), sync_grads=True)
        kept[:] = torch.autograd.grad(rows.square().sum(), x)[0].tolist()

    kept = []
    model = module(pl, step=lambda self, x: kept.append(x), on_test_epoch_end=end)
    ddp_trainer().test(model, DataLoader(torch.arange(1.0, 4.0), 2), verbose=False)
    return kept


def test_ragged_rows_keep_their_gradients():
    # Both ranks take the same loss, and `sync_grads` adds them up.
    assert on_ranks(_with_gradients, 2) == [[4, 12], [8]]


def _gathers_later(rank, hook, call, data):
    def step(self, x):
        kept.append(x.float())

    def later(self, *_):
        if kept and not found:
            found.append(LATER[call](self, torch.cat(kept)))

    kept, found = [], []
    lightning = ddp_trainer(max_epochs=2, num_sanity_val_steps=0)
    lightning.fit(module(pl, step=step, **{hook: later}), loader(4), LOADERS[data](rank))
    return found[0]


def zipped(self, rows):
    all_gather_object(parts := [None, None], rows.tolist())
    return list(zip(*parts, strict=False))


LATER = {
    "rows": lambda self, rows: self.all_gather(rows).tolist(),
    "last loader": lambda self, rows: self.all_gather(rows[rows >= 10]).tolist(),
    "two rows a sample": lambda self, rows: self.all_gather(rows.repeat_interleave(2)),
    "raw": lambda self, rows: raw_gather(self, rows),
    "zipped": zipped,
}
LOADERS = {
    "plain": lambda rank: DataLoader(range(5), 2),
    "two": lambda rank: [DataLoader(range(3), 2), DataLoader(range(10, 15), 2)],
    "batch sampler": lambda rank: DataLoader(range(5), batch_sampler=[[0, 1], [2], [3, 4]]),
    "stream": lambda rank: DataLoader(Stream(range(rank, 5, 2)), 2),
}


@pytest.mark.parametrize(
    ("hook", "call", "data", "rows"),
    [
        ("on_train_epoch_end", "rows", "two", [0, 1, 2, 10, 11, 12, 13, 14]),
        ("on_train_batch_start", "rows", "batch sampler", [0, 1, 2, 3, 4]),
        ("on_validation_end", "last loader", "two", [10, 11, 12, 13, 14]),
    ],
)
def test_one_row_for_each_sample_comes_in_the_order_of_the_data(hook, call, data, rows):
    assert on_ranks(_gathers_later, 2, hook, call, data) == [[rows]] * 2


@pytest.mark.parametrize(
    ("hook", "call", "data"),
    [
        ("on_validation_epoch_end", "two rows a sample", "plain"),
        ("on_validation_epoch_end", "rows", "stream"),
        ("on_train_epoch_end", "raw", "plain"),
        ("on_train_batch_start", "raw", "plain"),
        ("on_train_end", "zipped", "plain"),
    ],
)
def test_any_other_gather_of_uneven_results_raises(hook, call, data):
    for error in attempt(_gathers_later, 2, hook, call, data):
        assert "lightning_inputgrad.gather" in error.message
        assert ("exact_sharding=False" in error.message) == (data != "stream")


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
    ddp_trainer().test(model, DataLoader(torch.arange(11.0), 4), verbose=False)
    return found


def test_a_step_may_reduce_and_compute():
    assert on_ranks(_running_totals, 2) == [[(28, 28, 28), (27, 27, 55)]] * 2


def raw_gather(self, rows):
    all_gather([torch.empty_like(rows) for _ in range(2)], rows)


CALLS = {
    "all_gather": raw_gather,
    "into a tensor": lambda self, rows: dist.all_gather_into_tensor(rows.new_empty(2 * len(rows), 2), rows),
    "gather": lambda self, rows: dist.gather(rows, None if self.global_rank else [rows.clone(), rows.clone()]),
    "rows in a step": lambda self, rows: self.all_gather(rows),
    "other axes": lambda self, rows: self.all_gather(rows @ rows.T),
}


def _unequal(rank, call):
    ddp_trainer().test(module(pl, step=CALLS[call]), loader(3))


@pytest.mark.parametrize("call", CALLS)
def test_a_gather_that_cannot_work_names_the_option(call):
    for error in attempt(_unequal, 2, call):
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
