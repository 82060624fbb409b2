"""Each sample is evaluated once, however the loader was built."""

import importlib

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Sampler,
    SubsetRandomSampler,
)

from tests.support.models import GEOMETRIC_IMPORTS, PACKAGES, Stream, evaluate, module
from tests.support.ranks import attempt, ddp_trainer, on_ranks

SAMPLES = range(7)


class Shuffled(Sampler):
    def __iter__(self):
        return iter(np.random.permutation(SAMPLES).tolist())

    def __len__(self):
        return len(SAMPLES)


class Buckets:
    def __iter__(self):
        return iter([[0, 1, 2], [3], [4, 5], [6]])

    def __len__(self):
        return 4


class OwnArguments(DataLoader):
    def __init__(self, count):
        super().__init__(range(count), batch_size=2)


class PadsInBlocks(DistributedSampler):
    def __iter__(self):
        padded = [index % len(self.dataset) for index in range(self.total_size)]
        return iter(padded[self.rank * self.num_samples :][: self.num_samples])


class YieldsBatches(DistributedSampler):
    def __iter__(self):
        return iter(BatchSampler(list(super().__iter__()), 2, False))

    def __len__(self):
        return -(-self.num_samples // 2)


def graphs(rank):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    return DataLoader([Data(x=torch.tensor([index])) for index in SAMPLES], batch_size=2)


LOADERS = {
    "plain": lambda rank: DataLoader(SAMPLES, batch_size=2),
    "unbatched": lambda rank: DataLoader(torch.arange(7)[:, None], batch_size=None),
    "shuffled": lambda rank: DataLoader(SAMPLES, batch_size=2, shuffle=True),
    "subset sampler": lambda rank: DataLoader(range(20), sampler=SubsetRandomSampler(SAMPLES)),
    "numpy sampler": lambda rank: DataLoader(SAMPLES, sampler=Shuffled()),
    "batch sampler": lambda rank: DataLoader(SAMPLES, batch_sampler=BatchSampler(Shuffled(), 3, False)),
    "custom batch sampler": lambda rank: DataLoader(SAMPLES, batch_sampler=Buckets()),
    "list of batches": lambda rank: DataLoader(SAMPLES, batch_sampler=list(Buckets())),
    "subclass": lambda rank: OwnArguments(7),
    "own distributed sampler": lambda rank: DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES, 3, rank)),
    "own padding": lambda rank: DataLoader(SAMPLES, sampler=PadsInBlocks(SAMPLES, 3, rank)),
    "yields batches": lambda rank: DataLoader(torch.arange(7), None, sampler=YieldsBatches(SAMPLES, 3, rank)),
    "uneven streams": lambda rank: DataLoader(Stream([SAMPLES[:5], [], SAMPLES[5:]][rank]), batch_size=2),
    **({"graphs": graphs} if GEOMETRIC_IMPORTS else {}),
}


def seen_in(stage, data, **options):
    seen = []
    model = module(
        importlib.import_module(options.get("package", PACKAGES[0])),
        step=lambda self, batch: seen.extend(getattr(batch, "x", batch).tolist()) or 0,
    )
    evaluate(ddp_trainer(num_sanity_val_steps=0, **options), stage, model, data)
    return seen


def _every_loader(rank, stage, package):
    torch.manual_seed(rank)
    np.random.seed(rank)
    return {name: seen_in(stage, build(rank), package=package) for name, build in LOADERS.items()}


@pytest.mark.parametrize(
    ("stage", "package"),
    [("fit", PACKAGES[0]), ("validate", PACKAGES[-1]), ("test", PACKAGES[0]), ("predict", PACKAGES[-1])],
)
def test_every_kind_of_loader(stage, package):
    by_rank = on_ranks(_every_loader, 3, stage, package)
    seen = {name: sorted(index for own in by_rank for index in own[name]) for name in LOADERS}
    assert seen == {name: list(SAMPLES) for name in LOADERS}


def _counting(rank, count, options):
    return seen_in("test", DataLoader(range(count)), **options)


def test_fewer_samples_than_ranks():
    assert on_ranks(_counting, 3, 2, {}) == [[0], [1], []]


def test_padding_can_be_kept():
    assert on_ranks(_counting, 2, 3, {"strategy": {"exact_sharding": False}}) == [[0, 2], [1, 0]]


def test_batch_limit_is_per_rank():
    assert on_ranks(_counting, 2, 7, {"limit_test_batches": 0.5}) == [[0, 2], [1, 3]]


def _own_shards(rank):
    return seen_in("validate", DataLoader([[], [4, 5]][rank]), use_distributed_sampler=False)


def test_own_shard_of_length_zero():
    assert on_ranks(_own_shards, 2) == [[], [4, 5]]


def _different_samplers(rank):
    return seen_in("test", DataLoader(SAMPLES, sampler=SAMPLES[rank::2]))


def test_sampler_that_is_sharded_already_is_not_split_again():
    for error in attempt(_different_samplers, 2):
        assert error.kind == "RankSyncError"
        assert "use_distributed_sampler=False" in error.message


def _written_predictions(rank):
    written = []

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
            written.extend([[batch.tolist() for batch in predictions], batch_indices[0]])

    data = DataLoader(SAMPLES, batch_size=3)
    ddp_trainer(Writer("epoch")).predict(module(pl, step=lambda self, batch: batch), data)
    assert list(data.sampler) == list(SAMPLES)
    return written


def test_prediction_writer_is_told_the_indices():
    assert on_ranks(_written_predictions, 2) == [[[[0, 2, 4], [6]]] * 2, [[[1, 3, 5]]] * 2]


def _expects_equal_shards(rank):
    ddp_trainer().test(module(pl, step=lambda self, x: x.reshape(2)), DataLoader(SAMPLES, 2), verbose=False)


def test_any_error_on_uneven_shards_names_the_option():
    assert all("exact_sharding=False" in error.trace for error in attempt(_expects_equal_shards, 2))
