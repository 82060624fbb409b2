"""No sample is lost or miscounted, whatever the loader, the limit or the epoch."""

import gc
import itertools
import multiprocessing
import pickle
import random
from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback
from tests.support.models import Stream, loader, module, trainer
from tests.support.ranks import attempt, ddp_trainer, on_ranks

MODES = ["min_size", "max_size", "max_size_cycle", "sequential"]


def samples_seen(lightning, data, stage="validate"):
    seen = []

    def step(self, batch):
        seen.extend(
            index
            for part in (batch if isinstance(batch, list) else [batch])
            if part is not None
            for index in part.tolist()
        )
        return 0

    getattr(lightning, stage)(module(pl, step=step), data)
    return seen


def random_combination(seed):
    draw = random.Random(seed)
    sizes = [(draw.randint(2, 11), draw.randint(1, 3)) for _ in range(draw.randint(2, 3))]
    loaders = [DataLoader(range(100 * n, 100 * n + count), size) for n, (count, size) in enumerate(sizes)]
    return CombinedLoader(loaders, MODES[seed % 4])


def _combinations(rank, seeds):
    # The same object serves a second call, which must not split the shards again.
    return [[samples_seen(ddp_trainer(), data) for _ in range(2)] for data in map(random_combination, seeds)]


@pytest.mark.parametrize("world_size", [2, 3])
def test_combined_loader_yields_the_samples_of_one_process(world_size):
    seeds = range(12 * world_size, 12 * world_size + 12)
    for seed, *by_rank in zip(seeds, *on_ranks(_combinations, world_size, seeds), strict=True):
        expected = Counter(samples_seen(trainer(pl), random_combination(seed)))
        assert [Counter(itertools.chain(*call)) for call in zip(*by_rank, strict=True)] == [expected] * 2, seed


def _cycled_beside_a_stream(rank):
    stream = DataLoader(Stream(range(10 + 3 * rank, 13 + 3 * rank)))
    return samples_seen(ddp_trainer(), CombinedLoader([stream, DataLoader(range(1))], "max_size_cycle"))


def test_short_cycled_loader_does_not_end_a_stream():
    assert on_ranks(_cycled_beside_a_stream, 2) == [[10, 0, 11, 0, 12, 0], [13, 0, 14, 0, 15, 0]]


def _own_empty_cycle(rank):
    data = CombinedLoader([DataLoader(range(3)), DataLoader(range(rank))], "max_size_cycle")
    samples_seen(ddp_trainer(use_distributed_sampler=False), data)


def test_cycled_loader_that_the_user_left_empty_is_refused():
    assert all("is empty on rank 0" in error.message for error in attempt(_own_empty_cycle, 2))


class Packing:
    """Has no length, and another number of batches each time."""

    def __iter__(self):
        order = random.sample(range(20), 20)
        while order:
            size = random.randint(1, 6)
            yield order[:size]
            order = order[size:]


def validations(lightning, data, **hooks):
    runs = []

    def start(self):
        runs.append([])

    def end(self):
        assert self.trainer.num_val_batches == [len(runs[-1])]

    step = lambda self, batch: runs[-1].append(batch.tolist())  # noqa: E731
    model = module(pl, step=step, on_validation_start=start, on_validation_epoch_end=end, **hooks)
    lightning.fit(model, loader(4, 1), data)
    return [list(itertools.chain(*batches)) for batches in runs]


def _packed(rank):
    random.seed(rank)
    return validations(
        ddp_trainer(max_epochs=8, num_sanity_val_steps=0), DataLoader(range(20), batch_sampler=Packing())
    )


def test_batch_sampler_whose_length_varies():
    for first, second in zip(*on_ranks(_packed, 2), strict=True):
        assert sorted(first + second) == list(range(20))


def _shuffled_subsets(rank, strategy):
    pl.seed_everything(5)
    lightning = ddp_trainer(strategy=strategy, max_epochs=2, limit_val_batches=2, num_sanity_val_steps=0)
    return validations(lightning, DataLoader(range(1000), batch_size=2, shuffle=True))


def test_a_shuffled_subset_is_that_of_stock_lightning():
    assert on_ranks(_shuffled_subsets, 2, None) == on_ranks(_shuffled_subsets, 2, "ddp")


def _chosen_in_a_hook(rank):
    def choose(self):
        chosen[:] = range(10 * self.current_epoch, 10 * self.current_epoch + 3)

    chosen = [0] * 3
    lightning = ddp_trainer(max_epochs=2, num_sanity_val_steps=0)
    return validations(lightning, DataLoader(range(20), sampler=chosen), on_validation_epoch_start=choose)


def test_hook_can_still_change_the_sampler():
    assert on_ranks(_chosen_in_a_hook, 2) == [[[0, 2], [10, 12]], [[1], [11]]]


class Endless:
    def __iter__(self):
        return itertools.cycle(range(9))


def _endless(rank, options):
    return samples_seen(ddp_trainer(**options), DataLoader(range(9), batch_size=2, sampler=Endless()))


def test_endless_sampler_is_served_under_a_limit_and_refused_without():
    assert on_ranks(_endless, 2, {"limit_val_batches": 2}) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert all("seems to be endless" in error.message for error in attempt(_endless, 2, {}))


def _empty_rank_with_checkpoints(rank):
    saver = pl.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1)
    lightning = ddp_trainer(saver, enable_checkpointing=True, val_check_interval=1, num_sanity_val_steps=0)
    return validations(lightning, DataLoader(range(2), batch_sampler=[[0, 1]])), saver.best_model_path.rpartition("/")[
        2
    ]


def test_empty_rank_counts_no_batch_and_saves_with_the_others():
    assert on_ranks(_empty_rank_with_checkpoints, 2) == [([[0, 1], [0, 1]], "step=2.ckpt"), ([[], []], "step=2.ckpt")]


def _with_options(rank, stage, options):
    return samples_seen(ddp_trainer(), DataLoader(range(7), batch_size=3, **options), stage)


@pytest.mark.parametrize(
    ("stage", "options", "expected"),
    [
        ("predict", {"drop_last": True}, [[0, 2, 4, 6], [1, 3, 5]]),
        ("test", {"drop_last": True}, [[0, 2, 4], [1, 3, 5]]),
        (
            "test",
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"},
            [[0, 2, 4, 6], [1, 3, 5]],
        ),
    ],
)
def test_loader_options(stage, options, expected):
    assert on_ranks(_with_options, 2, stage, options) == expected


def _looked_at(rank):
    lightning = ddp_trainer()
    samples_seen(lightning, DataLoader(range(7), batch_size=2))
    shard = pickle.loads(pickle.dumps(lightning.val_dataloaders))
    return len(shard), len(shard.sampler), shard.batch_sampler.batch_size, [batch.tolist() for batch in shard]


def test_shard_can_be_inspected_and_pickled():
    assert on_ranks(_looked_at, 2) == [(2, 4, 2, [[0, 2], [4, 6]]), (2, 3, 2, [[1, 3], [5]])]


def _replicated(rank, options):
    from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy

    kind = type("Replicated", (InputGradDDPStrategy,), {"distributed_sampler_kwargs": {"num_replicas": 1, "rank": 0}})
    return samples_seen(ddp_trainer(InputGradCallback(), strategy=kind(**options)), DataLoader(range(3)))


def test_strategys_own_layout_is_refused_or_followed_with_padding():
    assert all("`distributed_sampler_kwargs`" in error.message for error in attempt(_replicated, 2, {}))
    assert on_ranks(_replicated, 2, {"exact_sharding": False}) == [[0, 1, 2]] * 2


def _unequal_loaders(rank):
    samples_seen(ddp_trainer(), [DataLoader(Stream(range(2)))] * (2 + rank))


def test_unequal_numbers_of_loaders():
    assert all("numbers of evaluation loaders: [2, 3]" in error.message for error in attempt(_unequal_loaders, 2))


class EpochBatches:
    """Each epoch has batches of its own."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([[2 * self.epoch], [2 * self.epoch + 1]])


def _by_epoch(rank):
    seen, data = [], DataLoader(range(6), batch_sampler=EpochBatches())
    model = module(pl, step=lambda self, x: seen.append(x.item()))
    ddp_trainer(max_epochs=3, num_sanity_val_steps=0).fit(model, loader(4), data)
    return seen


def test_set_epoch_reaches_a_batch_sampler():
    assert on_ranks(_by_epoch, 2) == [[0, 2, 4], [1, 3, 5]]


def _persistent(rank):
    gc.disable()
    lightning, totals = ddp_trainer(max_epochs=2), []
    data = DataLoader(torch.arange(5.0), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    model = module(
        pl,
        step=lambda self, x: self.log("total", x.sum(), reduce_fx="sum", sync_dist=True),
        on_train_epoch_end=lambda self: totals.append(self.trainer.callback_metrics["total"].item()),
    )
    lightning.fit(model, loader(4), data)
    return totals, len(multiprocessing.active_children())


def test_persistent_workers_serve_each_run_and_end_with_the_call():
    assert on_ranks(_persistent, 2) == [([10, 10], 0)] * 2


def _batches(rank, cases):
    found = []
    for count, size in cases:
        found.append(ran := [])
        ddp_trainer().test(
            module(pl, step=lambda self, x, ran=ran: ran.append(x.tolist())), DataLoader(range(count), size)
        )
    return found


def test_only_the_last_batch_of_a_rank_is_short():
    cases = [(count, size) for count in (3, 7, 8, 10, 13, 14, 19) for size in (2, 3, 4)]
    for rank, found in enumerate(on_ranks(_batches, 3, cases)):
        assert found == [[part.tolist() for part in torch.arange(rank, count, 3).split(size)] for count, size in cases]


def _attributes(rank, options):
    lightning = ddp_trainer()
    samples_seen(lightning, DataLoader(range(7), batch_size=2, **options))
    sampler = lightning.val_dataloaders.sampler
    return (
        sampler.num_samples,
        sampler.total_size,
        len(sampler.dataset),
        sampler.shuffle,
        sampler.drop_last,
        sampler.epoch,
    )


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sampler": range(7)}], ids=str)
def test_the_sampler_has_the_attributes_of_a_distributed_one(options):
    assert on_ranks(_attributes, 2, options) == [(own, 7, 7, "shuffle" in options, False, 0) for own in (4, 3)]
