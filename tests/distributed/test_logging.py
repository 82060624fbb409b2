"""Values from ``self.log`` meet by name and equal those of one process."""

import csv
import random
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from tests.support.models import Stream, loader, module, points, score, trainer, true_score
from tests.support.ranks import attempt, ddp_trainer, on_ranks

REDUCTIONS = {"mean": torch.mean, "sum": torch.sum, "min": torch.min, "max": torch.max}


def random_case(seed):
    """Loaders, and names that are logged for only some of the samples and so on only some of the ranks."""
    draw = random.Random(seed)
    names = {
        f"name{index}": (draw.choice(list(REDUCTIONS)), draw.uniform(0, 2.5), draw.random() < 0.5)
        for index in range(draw.randint(1, 5))
    }
    sizes = [(draw.randint(2, 11), draw.randint(1, 4)) for _ in range(draw.randint(1, 3))]
    return names, sizes, draw.choice(["validate", "test"])


def run_case(seed, lightning):
    names, sizes, stage = random_case(seed)

    def step(self, x):
        scores = score(self.net, x)
        for name in random.sample(list(names), len(names)):
            reduction, least, sync_dist = names[name]
            if len(chosen := scores[scores >= least]):
                value = REDUCTIONS[reduction](chosen)
                self.log(
                    name, value, reduce_fx=reduction, batch_size=len(chosen), sync_dist=sync_dist or reduction == "sum"
                )

    loaders = [loader(*size, seed=index) for index, size in enumerate(sizes)]
    return getattr(lightning, stage)(module(pl, step=step), loaders, verbose=False)


def _random_cases(rank, seeds):
    random.seed(rank)
    return [run_case(seed, ddp_trainer()) for seed in seeds]


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_random_cases_equal_one_process(world_size):
    seeds = range(100 * world_size, 100 * world_size + 12)
    by_rank = on_ranks(_random_cases, world_size, seeds)
    for seed, *results in zip(seeds, *by_rank, strict=True):
        with torch.enable_grad():
            stock = run_case(seed, trainer(pl, GradOn(), inference_mode=False))
        assert results == [[pytest.approx(values, rel=1e-5) for values in stock]] * world_size, f"seed {seed}"


class GradOn(pl.Callback):
    """What it takes to get the reference from stock Lightning."""

    def on_validation_batch_start(self, *args, **kwargs):
        torch.set_grad_enabled(True)

    on_test_batch_start = on_validation_batch_start


def _stream_empty_on_one_rank(rank):
    streams = [DataLoader(Stream(points(3)[: 3 * (rank == owner)]), batch_size=2) for owner in (1, 0)]
    return ddp_trainer().validate(module(pl), streams, verbose=False)


def test_loaders_that_are_empty_on_different_ranks():
    mean = pytest.approx(true_score(points(3)).mean().item())
    expected = [{"score/dataloader_idx_0": mean}, {"score/dataloader_idx_1": mean}]
    assert on_ranks(_stream_empty_on_one_rank, 2) == [expected] * 2


def _epoch_end(rank):
    def log(self):
        for name in ["a", "b"] if rank else ["b", "only_first", "a"]:
            self.log(name, {"a": 1.0, "b": 10.0}.get(name, 7.0) + rank, sync_dist=True)
        self.log("local", float(rank))

    return ddp_trainer().test(module(pl, step=lambda *_: None, on_test_epoch_end=log), loader(4), verbose=False)


def test_values_from_epoch_end_hooks_meet_by_name():
    assert on_ranks(_epoch_end, 2) == [[{"a": 1.5, "b": 10.5, "only_first": 7, "local": rank}] for rank in (0, 1)]


def _fit_until_stopped(rank, make_trainer=ddp_trainer):
    # The mean is best in epoch 2. Each rank alone would pick another epoch.
    def step(self, x):
        self.log("loss", (self.current_epoch - x).square().mean(), batch_size=len(x))

    def optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    folder = make_trainer.__name__
    saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="loss")
    options = {"max_epochs": 9, "enable_checkpointing": True, "logger": pl.loggers.CSVLogger(folder, "", "")}
    lightning = make_trainer(pl.callbacks.EarlyStopping("loss", patience=2), saver, **options)
    model = module(pl, step=step, configure_optimizers=optimizers)
    lightning.fit(model, loader(4, 4), DataLoader(torch.tensor([0.0, 6.0, 0.0])))
    return lightning.current_epoch, Path(saver.best_model_path).name, lightning.optimizers[0].param_groups[0]["lr"]


@pytest.mark.filterwarnings("ignore:The number of training batches", "ignore:.*exists and is not empty")
def test_stopping_checkpoints_schedulers_and_loggers_see_the_whole_set():
    def alone(*callbacks, **options):
        return trainer(pl, *callbacks, **options)

    expected = _fit_until_stopped(0, alone)
    assert expected[:2] == (5, "epoch=2.ckpt")
    assert on_ranks(_fit_until_stopped, 2) == [expected] * 2
    ours, stock = (Path(folder, "metrics.csv").read_text().splitlines() for folder in ("ddp_trainer", "alone"))
    assert list(csv.DictReader(ours)) == list(csv.DictReader(stock))


def _different_reductions(rank):
    ddp_trainer().test(module(pl, step=lambda self, x: self.log("a", 1.0, reduce_fx=["min", "max"][rank])), loader())


def test_one_name_with_two_reductions_is_refused():
    for error in attempt(_different_reductions, 2):
        assert "logged 'a' in different ways: as min and as max" in error.message


def _collectives(rank):
    counts = []
    for names, batches in [(1, 2), (20, 2), (1, 20)]:
        values = {f"name{index}": 1.0 for index in range(names)}
        model = module(pl, step=lambda self, x, values=values: self.log_dict(values, sync_dist=True))
        with torch.profiler.profile() as profile:
            ddp_trainer().validate(model, loader(2 * batches, 1), verbose=False)
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


def test_collectives_grow_with_neither_names_nor_batches():
    for counts in on_ranks(_collectives, 2):
        assert counts[0] > 0
        assert len(set(counts)) == 1


def _from_some_ranks(rank):
    def step(self, x):
        self.log("first", 1.0 + rank, rank_zero_only=True, batch_size=1)
        self.log("pair", 1.0 + rank, sync_dist=True, sync_dist_group=groups[rank // 2], batch_size=1)

    groups = []
    model = module(pl, step=step, setup=lambda *_, **__: groups.extend(map(torch.distributed.new_group, ([0, 1], [2]))))
    return ddp_trainer().test(model, loader(6), verbose=False)


def test_values_of_rank_zero_only_or_of_a_group():
    assert on_ranks(_from_some_ranks, 3) == [[{"first": 1, "pair": pair}] for pair in (1.5, 1.5, 3)]


def _read_in_the_hook(rank):
    def end(self):
        self.log("a", 1.0 + rank, sync_dist=True)
        seen.extend([self.trainer.callback_metrics["a"].item()] if rank == 0 else [])

    seen = []
    ddp_trainer().test(module(pl, on_test_epoch_end=end), loader(4), verbose=False)
    return seen


def test_value_is_merged_when_a_hook_reads_it():
    assert on_ranks(_read_in_the_hook, 2) == [[1.5], []]


def _log_dir(rank):
    seen = []
    lightning = ddp_trainer(logger=CSVLogger(f"logs{rank}", version=0))
    lightning.test(module(pl, step=lambda self, x: seen.append(self.trainer.log_dir)), loader(3, 1), verbose=False)
    return seen


def test_a_step_reads_the_log_dir_of_rank_zero_on_uneven_shards():
    assert on_ranks(_log_dir, 2) == [["logs0/lightning_logs/version_0"] * count for count in (2, 1)]


def _stops(rank, strategy):
    def step(self, x):
        if rank:
            raise StopIteration
        self.log("count", 1.0, reduce_fx="sum", sync_dist=True)

    model = module(pl, step=step, on_test_epoch_end=lambda self: self.trainer.strategy.barrier())
    data = DataLoader(Stream(points(4))) if strategy else loader(4, 1)
    return ddp_trainer(strategy=strategy).test(model, data, verbose=False)


@pytest.mark.parametrize("strategy", [{}, {"ordered": True}], ids=str)
def test_a_step_may_end_the_loop_of_its_rank(strategy):
    assert on_ranks(_stops, 2, strategy) == [[{"count": 2}]] * 2


def _step_values(rank, count, size):
    def step(self, x):
        self.log("mean", x.mean(), on_step=True, on_epoch=False, sync_dist=True)
        if (x == 4).any():
            self.log("rare", x.max(), on_step=True, on_epoch=False, sync_dist=True, reduce_fx="max")

    means = []
    hook = lambda self, *_: means.append(self.trainer.logged_metrics["mean"].item())  # noqa: E731
    lightning = ddp_trainer()
    lightning.test(module(pl, step=step, on_test_batch_end=hook), DataLoader(torch.arange(float(count)), size))
    return means


@pytest.mark.parametrize(
    ("count", "size", "expected"),
    [(11, 4, [[3.5, 9]] * 2), (5, 1, [[0.5, 2.5, 4], [0.5, 2.5]])],
    ids=["even", "uneven"],
)
def test_step_values_are_synced_among_the_ranks_that_have_the_batch(count, size, expected):
    assert on_ranks(_step_values, 2, count, size) == expected


def _mean_by_hand(rank, plugin):
    def end(self):
        mean = torch.cat([torch.ones(0), *kept]).mean()
        self.log("mean", mean, sync_dist=True)
        self.log("weighed by the user", float(rank), sync_dist=True, batch_size=1)

    kept = []
    data = DataLoader(torch.arange(7.0) ** 2, 2)
    return ddp_trainer(plugin=plugin).test(module(pl, step=lambda self, x: kept.append(x), on_test_epoch_end=end), data)


@pytest.mark.parametrize("plugin", [{}, {"ordered": True}], ids=str)
def test_a_mean_at_the_end_weighs_each_rank_by_its_samples(plugin):
    assert on_ranks(_mean_by_hand, 3, plugin) == [[pytest.approx({"mean": 13, "weighed by the user": 1})]] * 3
