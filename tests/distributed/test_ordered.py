"""``ordered=True`` and ``gather`` give what one process gives."""

import importlib
import itertools
import random
from collections import UserList
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import CombinedLoader
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_inputgrad import InputGradCallback, gather
from tests.support.models import PACKAGES, Stream, evaluate, loader, module, points, score, trainer, true_score
from tests.support.ranks import attempt, ddp_trainer, on_ranks

ORDERED = {"ordered": True}


def stream(count, size=2):
    return DataLoader(Stream(points(count)), batch_size=size)


LOADERS = {
    "uneven": lambda: loader(11),
    "one batch": lambda: loader(1),
    "ragged": lambda: DataLoader([points(1 + n % 3, n) for n in range(7)], batch_size=2, collate_fn=torch.cat),
    "unbatched": lambda: DataLoader(points(8).split(2), batch_size=None),
    "batch sampler": lambda: DataLoader(points(7), batch_sampler=UserList([[0], [3, 2, 1], [4, 5], [6]])),
    "drop_last": lambda: loader(7, drop_last=True),
    "stream": lambda: stream(9),
    "several": lambda: [loader(1), stream(5), loader(0), loader(9, seed=2)],
}
if pl.__version__ < "2.6":  # the reference, stock Lightning, cannot predict with it
    del LOADERS["batch sampler"]
ZIPPED = {
    f"{mode} with {kind.__name__}": lambda mode=mode, kind=kind: CombinedLoader([loader(9), kind(3, 1)], mode)
    for mode in ("min_size", "max_size", "max_size_cycle")
    for kind in (loader, stream)
}


def _evaluated(rank, package, stage, options, alone=False):
    def step(self, x, batch_idx, dataloader_idx=0):
        x = torch.cat([part for part in x if part is not None]) if isinstance(x, list) else x
        scores = score(self.net, x)
        self.seen.append((dataloader_idx, batch_idx, len(x)))
        if stage != "predict":  # unlike a mean, this depends on which samples share a batch
            self.log("rmse", scores.mean().sqrt(), batch_size=len(x))
        return {"scores": scores, "at": (dataloader_idx, batch_idx)}

    lightning, outcomes = importlib.import_module(package), {}
    shuffled = {"shuffled": lambda: loader(11, shuffle=True)} if stage == "validate" else {}
    for name, make in (LOADERS if stage == "predict" else LOADERS | ZIPPED | shuffled).items():
        model = module(lightning, **dict.fromkeys(["validation_step", "predict_step"], step))
        model.seen, model.training_step = [], lambda *_: model.net.head.bias.sum()  # noqa: B023
        torch.manual_seed(0)
        own = (
            trainer(lightning, InputGradCallback(), **options)
            if alone
            else ddp_trainer(package=package, strategy=ORDERED, **options)
        )
        result = evaluate(own, stage, model, make())
        outcomes[name] = (dict(own.callback_metrics) if stage == "fit" else result), sorted(model.seen)
    return outcomes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "world_size", "stage", "options"),
    [
        (PACKAGES[0], 3, "predict", {}),
        (PACKAGES[-1], 2, "predict", {"limit_predict_batches": 3}),
        (PACKAGES[0], 3, "validate", {}),
        (PACKAGES[0], 2, "validate", {"limit_val_batches": 3}),
        (PACKAGES[0], 2, "fit", {"num_sanity_val_steps": 3}),
    ],
)
def test_batches_and_results_are_those_of_one_process(package, world_size, stage, options):
    by_rank = on_ranks(_evaluated, world_size, package, stage, options)
    for name, (result, batches) in _evaluated(0, package, stage, options, alone=True).items():
        assert sorted(itertools.chain(*(own[name][1] for own in by_rank))) == batches, name
        assert_close([own[name][0] for own in by_rank], [result] * world_size, rtol=1e-5, atol=1e-6, msg=name)


class Counted(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


def indices_model():
    return module(pl, step=lambda self, batch: batch.tolist() if isinstance(batch, torch.Tensor) else batch)


def _indices(rank, kind, options):
    data = Counted()
    sampler = DistributedSampler(data, 2, rank) if kind == "distributed" else None
    batches = DataLoader(data, 3, shuffle=kind == "shuffled", sampler=sampler)
    return ddp_trainer(strategy=ORDERED, **options).predict(indices_model(), batches), data.loaded


@pytest.mark.parametrize("kind", ["plain", "shuffled", "distributed"])
def test_prediction_is_in_data_set_order_and_a_rank_loads_only_its_own(kind):
    batches = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    expected = [(batches, [0, 1, 2, 6, 7, 8]), (batches, [3, 4, 5])]
    assert on_ranks(_indices, 2, kind, {"limit_predict_batches": 0.8}) == expected


def _streams(rank, shares, options):
    return ddp_trainer(strategy=ORDERED, **options).predict(indices_model(), DataLoader(Stream(shares[rank])))


@pytest.mark.parametrize("shares", [([0, 2], [1, 3]), ("ab", "cd"), ([0, 1], [0, 1, 2]), ([], [0])])
def test_stream_that_is_split_already_raises(shares):
    assert all("use_distributed_sampler=False" in error.message for error in attempt(_streams, 2, shares, {}))


def test_own_streams_are_taken_in_turn():
    options = {"use_distributed_sampler": False, "limit_predict_batches": 5}
    assert on_ranks(_streams, 2, ([0, 2, 4], [1, 3, 5]), options) == [[[0], [1], [2], [3], [4]]] * 2


def _written(rank, returns):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, batch, batch_idx, dataloader_idx):
            Path(f"{batch_idx}.txt").write_text(f"{indices} {prediction}")

        def write_on_epoch_end(self, trainer, model, predictions, indices):
            self.at_the_end = predictions, indices[0]

    writer = Writer("batch_and_epoch")
    result = ddp_trainer(writer, strategy=ORDERED).predict(
        indices_model(), DataLoader(range(5), 2), return_predictions=returns
    )
    return result, writer.at_the_end


@pytest.mark.parametrize("returns", [False, True])
def test_stock_writer_writes_the_files_of_one_process(returns):
    batches = [[0, 1], [2, 3], [4]]
    shares = [batches] * 2 if returns else [batches[::2], batches[1::2]]
    assert on_ranks(_written, 2, returns) == [(batches if returns else None, (own, own)) for own in shares]
    assert [Path(f"{n}.txt").read_text() for n in range(3)] == [f"{batch} {batch}" for batch in batches]


def _progress(rank):
    class Bar(pl.callbacks.TQDMProgressBar):
        def on_test_batch_end(self, *args, **kwargs):
            super().on_test_batch_end(*args, **kwargs)
            shown.append((self.test_progress_bar.n, self.test_progress_bar.total))

    shown = []
    ddp_trainer(Bar(), strategy=ORDERED, enable_progress_bar=True).test(module(pl), loader(12), verbose=False)
    return shown


def test_progress_bar_counts_the_batches_of_all_ranks():
    assert on_ranks(_progress, 2)[0] == [(2, 6), (4, 6), (6, 6)]


def _collectives(rank):
    counts = []
    for batches in (2, 20):
        with torch.profiler.profile() as profile:
            ddp_trainer(strategy=ORDERED).predict(module(pl), [loader(batches, 1), stream(batches, 1)])
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


def test_no_collective_for_each_batch():
    assert all(few == many > 0 for few, many in on_ranks(_collectives, 2))


def _gathered(rank, count):
    kept, gathered = [], []
    model = module(
        pl,
        step=lambda self, x: kept.append(score(self.net, x)),
        on_test_epoch_end=lambda _: gathered.extend(gather(kept)),
    )
    ddp_trainer(strategy=ORDERED).test(model, loader(count), verbose=False)
    return gathered, gather([rank] * rank)


@pytest.mark.parametrize("count", [1, 11])
def test_gather_during_and_after_a_run(count):
    for gathered, afterwards in on_ranks(_gathered, 3, count):
        assert_close(gathered, list(true_score(points(count)).split(2)))
        assert not any(tensor.requires_grad for tensor in gathered)
        assert afterwards == [1, 2, 2]


def test_gather_takes_a_list():
    with pytest.raises(TypeError, match=r"pass `\[value\]`"):
        gather(torch.ones(2))


def _gather_alone(rank, hook):
    ddp_trainer(max_epochs=2).fit(module(pl, **{hook: lambda self: rank or gather([1])}), loader(4), loader(4))


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end"])
def test_gather_on_one_rank_raises_on_all(hook):
    for error in attempt(_gather_alone, 2, hook, deadline=40):
        assert error.kind == "RankSyncError"
        assert "`gather`" in error.message


def _unpicklable(rank, in_trainer):
    if in_trainer:
        ddp_trainer(strategy=ORDERED).predict(module(pl, step=lambda self, x: (lambda: 0) if rank else 0), loader(4))
    dist.init_process_group("gloo")
    gather([lambda: 0] * rank)


@pytest.mark.parametrize("in_trainer", [False, True])
def test_result_that_cannot_be_sent_ends_every_rank(in_trainer):
    assert all("<lambda>" in error.message for error in attempt(_unpicklable, 2, in_trainer))


def _concatenated(rank):
    kept = []
    model = module(pl, step=lambda self, x: kept.append(x), on_test_epoch_end=lambda _: torch.cat(kept))
    ddp_trainer().test(model, loader(2))


def test_error_on_a_rank_without_batches_names_gather():
    assert all("lightning_inputgrad.gather" in error.trace for error in attempt(_concatenated, 3))


def _several_loaders(rank, alone=False):
    def test_step(self, x, index, dataloader_idx):
        kept.append((dataloader_idx, index, x.tolist()))
        self.log("total", x.sum().round(), reduce_fx="sum", sync_dist=True)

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


def _fetches_for_itself(rank):
    def test_step(self, dataloader_iter):
        next(dataloader_iter)

    ddp_trainer(strategy={"ordered": True}).test(module(pl, test_step=test_step), loader(6, 1))


def test_ordered_refuses_a_step_that_fetches_for_itself():
    assert all("`dataloader_iter`" in error.message for error in attempt(_fetches_for_itself, 2, deadline=30))
