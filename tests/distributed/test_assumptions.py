"""Where an assumption of the strategy does not hold, the result is right all the same, or the user is told once."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import SumMetric

from lightning_inputgrad import gather
from tests.support.models import Stream, loader, module, points, trainer
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, [str(warning.message) for warning in caught if "lightning_inputgrad" in warning.filename]


class Prefetching(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.started = super().__iter__()

    def __iter__(self):
        batches, self.started = self.started, super().__iter__()
        return batches


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepingWorkers(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["batch_sampler"] = Forever(self.batch_sampler)
        self.batches = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.batches)


class OwnLength(DataLoader):
    def __len__(self):
        return 7


class Halving(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        for batch in super().__iter__():
            yield from batch.tensor_split(2)


class Cached(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


class Hiding:
    def __init__(self, rows):
        self.parts = {"inner": DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False))}

    def __iter__(self):
        return iter(self.parts["inner"])


NUMBERS = torch.arange(14.0)
LOADERS = {
    "prefetching": (lambda: Prefetching(NUMBERS, 4), None),
    "keeping workers": (lambda: KeepingWorkers(NUMBERS, 4), None),
    "keeping workers, split": (lambda: KeepingWorkers(NUMBERS, 4, sampler=DistributedSampler(NUMBERS)), None),
    "endless with a length": (lambda: OwnLength(NUMBERS, 2, sampler=Forever(range(14))), None),
    "halving": (lambda: Halving(NUMBERS, 4), None),
    "split stream": (lambda: DataLoader(Stream(NUMBERS[torch.distributed.get_rank() :: 2]), 4), None),
    "hidden and even": (lambda: Hiding(NUMBERS), None),
    "cached": (lambda: Cached(NUMBERS, 4), "was not split"),
    "hidden padding": (lambda: Hiding(NUMBERS[:7]), "holds a `DistributedSampler`"),
    "whole stream": (lambda: DataLoader(Stream(NUMBERS), 4), "ordered=True"),
    "whole list": (lambda: Stream(NUMBERS.split(4)), "ordered=True"),
}


def _totals(rank):
    torch.distributed.init_process_group("gloo")
    found = {}
    for name, (make, _) in LOADERS.items():
        totals = []
        model = module(
            pl,
            step=lambda self, x: self.log("total", x.sum(), reduce_fx="sum"),
            on_validation_end=lambda self, kept=totals: kept.append(self.trainer.callback_metrics["total"].item()),
        )
        lightning = ddp_trainer(max_epochs=2, num_sanity_val_steps=0)
        found[name] = totals, with_warnings(partial(lightning.fit, model, loader(4), make()))[1]
    return found


def test_unusual_loaders_count_each_sample_once_or_warn_once():
    for name, (totals, said) in on_ranks(_totals, 2)[0].items():
        if (expected := LOADERS[name][1]) is None:
            assert (totals, said) == ([91, 91], []), name
        else:
            assert [expected in message for message in said] == [True], name


def _logs(rank):
    steps = {
        "mean of a whole stream": lambda self, x: self.log("mean", x.mean(), batch_size=len(x)),
        "metric": lambda self, x: self.total.update(x.sum()),
        "step value": lambda self, x: self.log("mean", x.mean(), on_step=True, sync_dist=True, batch_size=len(x)),
    }
    said = []
    for step in steps.values():
        model = module(pl, step=step)
        model.total = SumMetric()
        said.append(with_warnings(partial(ddp_trainer().test, model, DataLoader(Stream(NUMBERS), 4), verbose=False))[1])
    return said


def test_what_is_logged_decides_the_warning():
    mean, (metric,), (step_value,) = on_ranks(_logs, 2)[0]
    assert (mean, "ordered=True" in metric, "on_step=True" in step_value) == ([], True, True)


def _shown(rank, strategy):
    def on_validation_end(self):
        shown.append(torch.cat(list(self.trainer.val_dataloaders)).tolist())

    shown, model = [], module(pl, step=lambda *_: None, on_validation_end=on_validation_end)
    first = ddp_trainer(strategy=strategy, limit_val_batches=1)
    first.fit(model, loader(4), loader(9))
    second = ddp_trainer(strategy=strategy, limit_val_batches=0)
    second.fit(model, first.val_dataloaders)
    third = ddp_trainer(strategy=strategy, overfit_batches=2, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    third.fit(module(pl, step=lambda *_: None), loader(8), CombinedLoader([loader(11)], "sequential"))
    return shown, second.global_step, third.global_step


def test_the_trainer_shows_a_whole_share_that_lightning_can_rebuild():
    for rank, (ours, stock) in enumerate(zip(on_ranks(_shown, 2, {}), on_ranks(_shown, 2, "ddp"), strict=True)):
        assert ours == ([points(9)[rank::2].tolist()] * 2, *stock[1:])


def _reused(rank):
    def double(self):
        self.trainer.val_dataloaders.collate_fn = lambda rows: 2 * torch.stack(rows)

    model = module(pl, step=lambda self, x: self.log("total", x.sum(), reduce_fx="sum"), on_train_start=double)
    lightning = ddp_trainer()
    lightning.fit(model, loader(4), DataLoader(NUMBERS[:7], 2))
    return lightning.callback_metrics["total"].item(), ddp_trainer().test(
        model, lightning.val_dataloaders, verbose=False
    )


def test_a_shown_loader_can_be_changed_and_evaluated_again():
    assert on_ranks(_reused, 2) == [(42, [{"total": 42}])] * 2


def _log_dir(rank):
    seen = []
    lightning = ddp_trainer(logger=CSVLogger(f"logs{rank}", version=0))
    lightning.test(module(pl, step=lambda self, x: seen.append(self.trainer.log_dir)), loader(3, 1), verbose=False)
    return seen


def test_a_step_reads_the_log_dir_of_rank_zero_on_uneven_shards():
    assert on_ranks(_log_dir, 2) == [["logs0/lightning_logs/version_0"] * count for count in (2, 1)]


def _reentrant(rank, strategy):
    def training_step(self, x, batch_idx):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=True).sum()

    ddp_trainer(strategy=strategy).fit(module(pl, training_step=training_step), loader(8))


def test_reentrant_checkpointing_names_the_option_that_mends_it():
    assert "find_unused_parameters=False" in attempt(_reentrant, 2, {})[0].trace
    on_ranks(_reentrant, 2, {"find_unused_parameters": False})


def _draws(rank):
    torch.manual_seed(0)
    np.random.seed(rank)
    drawn = []
    model = module(
        pl,
        step=lambda self, x: drawn.append((torch.rand(()).item(), np.random.rand(), random.random())),
        on_train_start=lambda self: random.seed(rank),
    )
    ddp_trainer(num_sanity_val_steps=0).fit(model, loader(4), loader(2))
    return drawn[0]


def test_ranks_differ_in_validation_where_their_seeds_do():
    assert [first == second for first, second in zip(*on_ranks(_draws, 2), strict=True)] == [True, False, False]


def _stops(rank, strategy):
    def step(self, x):
        if rank:
            raise StopIteration
        self.log("count", 1.0, reduce_fx="sum")

    model = module(pl, step=step, on_test_epoch_end=lambda self: self.trainer.strategy.barrier())
    data = DataLoader(Stream(points(4))) if strategy else loader(4, 1)
    return ddp_trainer(strategy=strategy).test(model, data, verbose=False)


@pytest.mark.parametrize("strategy", [{}, {"ordered": True}], ids=str)
def test_a_step_may_end_the_loop_of_its_rank(strategy):
    assert on_ranks(_stops, 2, strategy) == [[{"count": 2}]] * 2


def _several_loaders(rank, alone=False):
    def test_step(self, x, index, dataloader_idx):
        kept.append((dataloader_idx, index, x.tolist()))
        self.log("total", x.sum().round(), reduce_fx="sum")

    def collect(self):
        found.append(gather(kept))
        kept.clear()

    draw, kept, found = random.Random(0), [], []
    for _ in range(12):
        rows = [points(draw.randint(1, 7), seed) for seed in range(draw.randint(2, 4))]
        data = [DataLoader(Stream(part) if draw.random() < 0.3 else part, 2) for part in rows]
        options = draw.choice([{}, {"fast_dev_run": True}, {"limit_test_batches": 2}])
        lightning = trainer(pl, **options) if alone else ddp_trainer(strategy={"ordered": True}, **options)
        found.append(lightning.test(module(pl, test_step=test_step, on_test_epoch_end=collect), data, verbose=False))
    return found


@pytest.mark.parametrize("world_size", [2, 3])
def test_several_ordered_loaders_equal_one_process(world_size):
    assert on_ranks(_several_loaders, world_size) == [_several_loaders(0, alone=True)] * world_size
