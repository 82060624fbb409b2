"""Which ranks and batches draw the same random numbers."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_inputgrad import InputGradCallback
from tests.support.models import loader, module, trainer
from tests.support.ranks import ddp_trainer, on_ranks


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


def _after_uneven_shards(rank, counts, strategy):
    def draw(self, *_):
        drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))

    def step(self, x):
        for _ in x:
            torch.rand(()), np.random.rand(), random.random()

    torch.manual_seed(0), random.seed(0), np.random.seed(rank)
    drawn, model = [], module(pl, step=step, on_train_batch_start=draw, on_validation_epoch_end=draw)
    ddp_trainer(strategy=strategy, max_epochs=2).fit(model, loader(6), [DataLoader(Noise(n), 2) for n in counts])
    return drawn


@pytest.mark.parametrize("counts", [[7], [4, 7, 6], [2, 8], [6, 2]], ids=str)
def test_generators_that_were_in_step_stay_so_and_others_stay_apart(counts):
    ours, stock = (np.array(on_ranks(_after_uneven_shards, 3, counts, strategy)) for strategy in (None, "ddp"))
    assert (ours[..., ::2] == stock[..., ::2]).all()
    assert len(set(ours[..., 1].flat)) == ours[..., 1].size


def _seeds_its_rank(rank):
    torch.manual_seed(0)
    ddp_trainer().test(module(pl, step=lambda *_: torch.manual_seed(10 + rank) and None), loader(3), verbose=False)
    return torch.initial_seed()


def test_a_step_may_seed_the_ranks_apart():
    assert on_ranks(_seeds_its_rank, 2) == [10, 11]


class Noise(Dataset):
    def __init__(self, count=7):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(())


class NoisyStream(IterableDataset):
    def __iter__(self):
        return (torch.rand(()) for _ in range(7))


def noise(make_trainer, data):
    """What the data set, torch, NumPy and Python draw for each batch, in two calls."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = module(pl, step=lambda self, x: [*x.tolist(), torch.rand(()).item(), np.random.rand(), random.random()])
    return [make_trainer().predict(model, DataLoader(data(), 2)) for _ in range(2)]


def _noise(rank, data, plugin):
    return noise(lambda: ddp_trainer(plugin=plugin), data)


@pytest.mark.parametrize("data", [Noise, NoisyStream])
def test_no_two_ordered_batches_or_calls_get_the_same_noise(data):
    first, second = on_ranks(_noise, 2, data, {"ordered": True})
    numbers = [number for call in first for batch in call for number in batch]
    assert len(set(numbers)) == len(numbers) == 2 * (7 + 3 * 4)
    assert first == second


@pytest.mark.parametrize("data", [Noise, NoisyStream])
def test_a_seed_gives_the_same_noise_on_any_number_of_ranks(data):
    plugin = {"ordered": True, "seed": 3}
    first, second = alone = noise(lambda: trainer(pl, InputGradCallback(**plugin)), data)
    assert first == second != noise(lambda: trainer(pl, InputGradCallback(ordered=True, seed=4)), data)[0]
    assert on_ranks(_noise, 3, data, plugin) == [alone] * 3


def test_a_seed_gives_ranks_that_share_out_samples_their_own_noise():
    numbers = [number for calls in on_ranks(_noise, 2, Noise, {"seed": 3}) for batch in calls[0] for number in batch]
    assert len(set(numbers)) == len(numbers)
