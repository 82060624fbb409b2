"""Loaders of unusual kinds count each sample once, or raise."""

import warnings
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.models import Stream, loader, module, points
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


class UnsizedHalving(Halving):
    def __len__(self):
        raise TypeError


class LazilyCached(DataLoader):
    batches = None

    def __iter__(self):
        self.batches = self.batches or list(super().__iter__())
        return iter(self.batches)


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
    "prefetching": lambda: Prefetching(NUMBERS, 4),
    "keeping workers": lambda: KeepingWorkers(NUMBERS, 4),
    "keeping workers, split": lambda: KeepingWorkers(NUMBERS, 4, sampler=DistributedSampler(NUMBERS)),
    "endless with a length": lambda: OwnLength(NUMBERS, 2, sampler=Forever(range(14))),
    "halving": lambda: Halving(NUMBERS, 4),
    "halving without a length": lambda: UnsizedHalving(NUMBERS, 4),
    "caching what it has drawn": lambda: LazilyCached(NUMBERS, 4),
    "hidden and even": lambda: Hiding(NUMBERS),
    "hidden padding": lambda: Hiding(NUMBERS[1:]),
    "whole stream": lambda: DataLoader(Stream(NUMBERS), 4),
    "whole list": lambda: Stream(NUMBERS.split(4)),
}


def log_total(self, x):
    self.log("total", x.sum(), reduce_fx="sum", sync_dist=True)


def _totals(rank, plugin):
    torch.distributed.init_process_group("gloo")
    found = {}
    for name, make in LOADERS.items():
        if plugin and name.startswith("hidden"):  # split already, which `ordered` would refuse
            continue
        totals = []
        model = module(
            pl,
            step=log_total,
            on_validation_end=lambda self, kept=totals: kept.append(self.trainer.callback_metrics["total"].item()),
        )
        lightning = ddp_trainer(plugin=plugin, max_epochs=2, num_sanity_val_steps=0)
        found[name] = totals, with_warnings(partial(lightning.fit, model, loader(4), make()))[1]
    return found


@pytest.mark.parametrize("plugin", [{}, {"ordered": True}], ids=str)
def test_unusual_loaders_count_each_sample_once_without_a_warning(plugin):
    for found in on_ranks(_totals, 2, plugin):
        # Data that every rank reads adds up, unless its batches are dealt out.
        totals = {name: 182 if name.startswith("whole") and not plugin else 91 for name in found}
        assert found == {name: ([total] * 2, []) for name, total in totals.items()}


class PadsAtRandom(DistributedSampler):
    def __iter__(self):
        return iter([0] * self.num_samples)


REFUSED = {
    "did not draw": lambda: Cached(NUMBERS, 4),
    "Cannot tell which samples": lambda: DataLoader(NUMBERS[1:], sampler=PadsAtRandom(NUMBERS[1:])),
    "repeats some of its 2 samples": lambda: Stream([Hiding(NUMBERS[:2]), Hiding(NUMBERS)]),
}


def _refused(rank, cause):
    torch.distributed.init_process_group("gloo")
    ddp_trainer().test(module(pl, step=log_total), REFUSED[cause](), verbose=False)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_count_that_cannot_be_made_right_raises(cause):
    assert all(
        cause in error.message and "exact_sharding=False" in error.message for error in attempt(_refused, 3, cause)
    )


def _padding_afterwards(rank):
    torch.distributed.init_process_group("gloo")
    ddp_trainer().test(module(pl, step=log_total), data := Hiding(NUMBERS[1:]), verbose=False)
    return len(list(data.parts["inner"].sampler))


def test_a_hidden_sampler_gets_its_padding_back():
    assert on_ranks(_padding_afterwards, 2) == [7, 7]


def _shown_and_run(rank, plugin, options):
    ran, lightning = [], ddp_trainer(plugin=plugin)
    lightning.test(module(pl, step=lambda self, x: ran.append(x.tolist())), DataLoader(range(9), **options))
    return ran, [batch.tolist() for batch in lightning.test_dataloaders]


@pytest.mark.parametrize("plugin", [{}, {"ordered": True}], ids=str)
@pytest.mark.parametrize(
    "options", [{"batch_size": 2, "shuffle": True}, {"batch_sampler": [[0, 8], [3], [4, 5]]}], ids=str
)
def test_the_trainer_shows_what_the_rank_ran(plugin, options):
    assert all(ran == shown != [] for ran, shown in on_ranks(_shown_and_run, 2, plugin, options))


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

    model = module(
        pl, step=lambda self, x: self.log("total", x.sum(), reduce_fx="sum", sync_dist=True), on_train_start=double
    )
    lightning = ddp_trainer()
    lightning.fit(model, loader(4), DataLoader(NUMBERS[:7], 2))
    return lightning.callback_metrics["total"].item(), ddp_trainer().test(
        model, lightning.val_dataloaders, verbose=False
    )


def test_a_shown_loader_can_be_changed_and_evaluated_again():
    assert on_ranks(_reused, 2) == [(42, [{"total": 42}])] * 2
