"""Programs drawn from parts run on stock Lightning and with the plugin.

Wherever stock Lightning is right, the plugin gives the same result, or every rank raises and names the choice.
"""

import math
import random
from itertools import chain

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
)
from torchmetrics import SumMetric

from tests.support.models import Stream, loader, module
from tests.support.ranks import ddp_trainer, on_ranks

CHOICES = ("exact_sharding=False", "sync_dist", "lightning_inputgrad.gather")


class Shuffled(Sampler):
    def __init__(self, count):
        self.indices = list(range(count))

    def __iter__(self):
        np.random.shuffle(self.indices)
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


class Batches(BatchSampler):
    pass


# Each takes the numbers, the batch size, the rank and the number of ranks.
LOADERS = {
    "plain": lambda x, size, *_: DataLoader(x, size),
    "shuffled": lambda x, size, *_: DataLoader(x, size, shuffle=True),
    "torch sampler": lambda x, size, *_: DataLoader(x, size, sampler=SubsetRandomSampler(range(len(x)))),
    "numpy sampler": lambda x, size, *_: DataLoader(x, size, sampler=Shuffled(len(x))),
    "batch sampler": lambda x, size, *_: DataLoader(x, batch_sampler=Batches(SequentialSampler(x), size, False)),
    "own sampler": lambda x, size, *_: DataLoader(x, size, sampler=DistributedSampler(x, shuffle=False)),
    "split stream": lambda x, size, rank, ranks: DataLoader(Stream(x[: len(x) // ranks * ranks][rank::ranks]), size),
    "repeated stream": lambda x, size, *_: DataLoader(Stream(x), size),
}


def raw_gather(rows):
    dist.all_gather(parts := [torch.empty_like(rows) for _ in range(dist.get_world_size())], rows)
    return parts


def objects(value):
    dist.all_gather_object(parts := [None] * dist.get_world_size(), value)
    return parts


def trimmed(rows, count):
    return sorted(float(number) for number in list(rows)[:count])


# What a step does with its batch.
STEPS = {
    "mean": lambda self, x: self.log("value", x.mean(), sync_dist=True),
    "maximum": lambda self, x: self.log("value", x.max(), sync_dist=True, reduce_fx="max"),
    "sum": lambda self, x: self.log("value", x.sum(), sync_dist=True, reduce_fx="sum"),
    "gathered sum": lambda self, x: self.log("value", self.all_gather(x).sum(), reduce_fx="sum"),
    "reduced sum": lambda self, x: self.log(
        "value", self.trainer.strategy.reduce(x.sum(), reduce_op="sum"), reduce_fx="sum", rank_zero_only=True
    ),
    "metric": lambda self, x: self.total.update(x) or self.log("value", self.total),
    "own offset": lambda self, x: self.log(
        "value", (self.all_gather(x).flatten()[self.global_rank * len(x)] == x[0]).float()
    ),
}
# What the end of the epoch makes of this rank's rows, of which there are `n` on all ranks.
ENDS = {
    "nothing": lambda self, rows, n: None,
    "interleaved": lambda self, rows, n: trimmed(self.all_gather(rows).t().flatten(), n),
    "pairs": lambda self, rows, n: self.all_gather(rows.repeat_interleave(2)).reshape(-1, 2).diff().abs().max().item(),
    "raw": lambda self, rows, n: trimmed(torch.stack(raw_gather(rows), 1).flatten(), n),
    "joined": lambda self, rows, n: sorted(set(chain(*objects(rows.tolist())))),
    "zipped": lambda self, rows, n: trimmed(chain(*zip(*objects(rows.tolist()), strict=False)), n),
    "mean": lambda self, rows, n: self.log("end", rows.mean(), sync_dist=True),
}
DRAWS = {
    "none": lambda x: None,
    "for each batch": lambda x: (torch.rand(()), random.random()),
    "for each sample": lambda x: (torch.randn(len(x), 3), np.random.rand(len(x))),
    "seeded by rank": lambda x: torch.manual_seed(dist.get_rank()),
}


def program_of(seed):
    draw = random.Random(seed)
    parts = [draw.choice(list(table)) for table in (LOADERS, STEPS, ENDS, DRAWS)]
    return *parts, draw.choice([6, 7, 9, 12]), draw.choice([2, 3, 4]), draw.choice([0, 2])


def run(seed, rank, ranks, strategy):
    """The scores of the last validation, and the random numbers of training."""
    data, step, end, draws, count, size, sanity = program_of(seed)

    def validation_step(self, x):
        rows.append(x)
        DRAWS[draws](x)
        STEPS[step](self, x)

    def on_validation_epoch_end(self):
        found["gathered"] = ENDS[end](self, torch.cat(rows), count)
        found["rows"] = sum(objects(sum(map(len, rows))))
        rows.clear()

    def on_train_batch_start(self, *_):
        drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))

    rows, drawn, found = [], [], {}
    hooks = {"on_validation_epoch_end": on_validation_epoch_end, "on_train_batch_start": on_train_batch_start}
    model = module(pl, step=validation_step, **hooks)
    model.total = SumMetric()
    pl.seed_everything(0, verbose=False)
    lightning = ddp_trainer(strategy=strategy, max_epochs=2, num_sanity_val_steps=sanity)
    lightning.fit(model, loader(ranks, 1), LOADERS[data](torch.arange(float(count)) ** 2, size, rank, ranks))
    return found | {name: value.item() for name, value in lightning.callback_metrics.items()}, drawn


def _both(rank, ranks, seeds):
    outcomes = []
    for seed in seeds:
        stock = run(seed, rank, ranks, "ddp")
        try:
            outcomes.append((stock, run(seed, rank, ranks, None)))
        except (ValueError, RuntimeError) as error:
            outcomes.append((stock, str(error)))
    return outcomes


@pytest.mark.parametrize(("ranks", "seeds"), [(2, range(40)), (3, range(40, 55))], ids=["two", "three"])
def test_the_same_as_stock_or_an_error_that_names_the_choice(ranks, seeds):
    refused = 0
    for seed, *outcomes in zip(seeds, *on_ranks(_both, ranks, ranks, seeds, deadline=240), strict=True):
        data, step, end, _, count, *_ = program = program_of(seed)
        is_padded = count % ranks and "stream" not in data
        if any(isinstance(ours, str) for _, ours in outcomes):
            assert all(any(choice in ours for choice in CHOICES) for _, ours in outcomes), (program, outcomes)
            assert is_padded or step == "gathered sum", (program, outcomes)
            refused += 1
            continue
        for (stock, stock_draws), (ours, our_draws) in outcomes:
            assert our_draws == stock_draws or (is_padded and program[3] == "seeded by rank"), program
            if is_padded:  # stock counts some samples twice, so the right values come from the data
                numbers = [float(index**2) for index in range(count)]
                stock["rows"] = count
                if step in ("mean", "sum", "reduced sum", "metric") and "value" in stock:
                    stock["value"] = math.fsum(numbers) / (count if step == "mean" else 1)
                if end == "mean":
                    stock["end"] = math.fsum(numbers) / count
            assert ours.pop("gathered") == stock.pop("gathered"), program
            assert ours == pytest.approx(stock, rel=1e-5), program
    assert 0 < refused < len(seeds) / 2
