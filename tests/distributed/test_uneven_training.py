"""``stop_at_shortest=True`` trains as one process does on the batches that all ranks have."""

import importlib
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_inputgrad import InputGradCallback
from tests.support.models import PACKAGES, Stream, loader, module, points, trainer, weights
from tests.support.ranks import attempt, ddp_trainer, on_ranks

KINDS = {
    "stream": lambda rows, size: DataLoader(Stream(rows), size),
    "sized": DataLoader,
    "combined": lambda rows, size: CombinedLoader([DataLoader(rows, size), loader(2, 2)], "max_size_cycle"),
}


def _fit(rank, package, counts, kind, options, alone=False, **strategy):
    lightning, events = importlib.import_module(package), []
    shares = points(sum(counts)).double().split(counts)
    # One process takes, batch by batch, what the ranks take together.
    rows = torch.stack([own[: min(counts)] for own in shares], 1).flatten(0, 1) if alone else shares[rank]

    def training_step(self, x, batch_idx):
        loss = (self.net(x[0] if kind == "combined" else x) - 1).square().mean()
        self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        events.append(self.trainer.estimated_stepping_batches)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    hooks = {"on_validation_start": lambda self: events.append(self.global_step), "step": lambda *_: None}
    folder = Path("alone" if alone else "ranks")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for epochs, ckpt_path in [(2, None), (3, folder / "last.ckpt")]:
            model = module(lightning, training_step=training_step, configure_optimizers=configure_optimizers, **hooks)
            saver = lightning.callbacks.ModelCheckpoint(folder, save_top_k=-1, save_last=True)
            shared = {"max_epochs": epochs, "precision": "64-true", "enable_checkpointing": True, **options}
            if alone:
                own = trainer(lightning, saver, InputGradCallback(), **shared)
            else:
                ours = {"stop_at_shortest": True, **strategy}
                own = ddp_trainer(saver, package=package, strategy=ours, use_distributed_sampler=False, **shared)
            own.fit(model, KINDS[kind](rows, len(counts) if alone else 1), loader(2), ckpt_path=ckpt_path)
    warned = any("stop_at_shortest" in str(warning.message) for warning in caught)
    return (
        (weights(model), own.callback_metrics["loss"].item()),
        (events, sorted(file.name for file in folder.iterdir())),
        warned,
    )


@pytest.mark.parametrize(
    ("package", "counts", "kind", "options"),
    [
        (PACKAGES[0], [3, 5], "stream", {"accumulate_grad_batches": 2}),
        (PACKAGES[-1], [6, 4, 5], "stream", {"val_check_interval": 2}),
        (PACKAGES[0], [7, 4], "sized", {"val_check_interval": 0.5, "accumulate_grad_batches": 3}),
        (PACKAGES[0], [2, 5], "combined", {}),
        (PACKAGES[-1], [3, 3], "stream", {}),
    ],
)
def test_equals_one_process_with_resuming(package, counts, kind, options):
    numbers, events, _ = _fit(0, package, counts, kind, options, alone=True)
    by_rank = on_ranks(_fit, len(counts), package, counts, kind, options)
    assert_close([own[0] for own in by_rank], [numbers] * len(counts), rtol=1e-6, atol=1e-9)
    assert [own[1] for own in by_rank] == [events] * len(counts)
    assert by_rank[0][2] == (len(set(counts)) > 1)


def _without_validation(rank):
    return _fit(rank, PACKAGES[0], [2, 4], "stream", {}, stages="predict")[1]


def test_whatever_the_stages():
    assert on_ranks(_without_validation, 2) == [_fit(0, PACKAGES[0], [2, 4], "stream", {}, alone=True)[1]] * 2


@pytest.mark.parametrize("kind", ["stream", "sized"])
def test_rank_without_a_batch_raises(kind):
    for error in attempt(_fit, 2, PACKAGES[0], [3, 0], kind, {}):
        assert "no training batch on rank 1" in error.message


def _by_default(rank, then):
    def training_step(self, x, batch_idx):
        self.log("loss", 1.0, on_step=False, on_epoch=True, sync_dist=then == "synced log", batch_size=1)
        return self.net(x).sum()

    lightning = ddp_trainer(limit_val_batches=int(then == "validation"))
    lightning.fit(module(pl, training_step=training_step), DataLoader(Stream(points(2 + 2 * rank))), loader(2))


@pytest.mark.parametrize("then", ["validation", "synced log", "the end"])
def test_without_the_option_the_stall_names_it(then):
    for error in attempt(_by_default, 2, then, deadline=40):
        assert error.kind == "RankSyncError"
        assert "stop_at_shortest=True" in error.message
        assert "exact_sharding" not in error.message
