"""Every rank scores the buffers that a checkpoint holds, and keeps those that are its own."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_inputgrad import InputGradCallback
from tests.support.models import Wave, callback, loader, module
from tests.support.ranks import ddp_trainer, on_ranks

BOTH = pytest.mark.parametrize("ours", [False, True], ids=["callback", "strategy"])


def fitter(ours, *callbacks, **ddp):
    return ddp_trainer(*callbacks, InputGradCallback(), strategy=ddp if ours else pl.strategies.DDPStrategy(**ddp))


def _own(rank, ours):
    def look(self, x):
        seen.add(
            (
                self.longer.sum().item(),
                self.same_size.item(),
                self.graph.sum().item(),
                self.net[0].running_mean[0].item(),
            )
        )

    seen, model = set(), module(pl, nn.Sequential(nn.BatchNorm1d(2), Wave()), look)
    model.register_buffer("longer", torch.ones(2 + rank))
    model.register_buffer("same_size", torch.tensor(float(rank)))
    model.register_buffer("graph", (rank * torch.eye(2)).to_sparse())
    model.on_validation_model_zero_grad = lambda: seen.clear()
    fitter(ours, broadcast_buffers=False).fit(model, loader(8), loader(4))
    return *seen, model.net[0].running_mean[0].item()


@BOTH
def test_without_broadcast_only_running_statistics_are_shared(ours):
    (first, saved), (second, own) = on_ranks(_own, 2, ours)
    assert (first, second) == ((2, 0, 0, saved), (3, 1, 2, saved))
    assert own != saved


def _swapped(rank, ours, hook):
    def swap(self, trainer, model):
        held = model.net[0].running_mean.clone()
        model.net[0].running_mean.copy_(average)
        average.copy_(held)

    average, seen = torch.full((2,), 5.0 + rank), set()
    model = module(
        pl, nn.Sequential(nn.BatchNorm1d(2), Wave()), lambda self, x: seen.add(self.net[0].running_mean[0].item())
    )
    lightning = fitter(ours, callback(pl, **{f"{hook}_start": swap, f"{hook}_end": swap}))
    lightning.fit(model, loader(8), loader(4))
    lightning.validate(model, loader(4), verbose=False)
    return seen, average[0].item()


@BOTH
@pytest.mark.parametrize("hook", ["on_validation", "on_validation_epoch"])
def test_swapped_in_average_is_rank_zeros_and_goes_back_unchanged(ours, hook):
    assert on_ranks(_swapped, 2, ours, hook) == [({5}, 5), ({5}, 6)]


def _buffers(rank):
    def before_validation(self):
        for buffer in self.buffers():
            buffer.fill_(10 * rank)

    def step(self, x):
        seen.update({name: buffer.item() for name, buffer in self.named_buffers()})
        self.written += 1

    seen, model = {}, module(pl, step=step, on_train_batch_end=lambda self, *_: before_validation(self))
    for name in ("read", "written", "ignored"):
        model.register_buffer(name, torch.zeros(()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["ignored"])
    ddp_trainer(num_sanity_val_steps=0).fit(model, loader(4), loader(4))
    return seen, {name: buffer.item() for name, buffer in model.named_buffers()}


def test_written_buffers_stay_and_ignored_ones_are_not_lent():
    seen, afterwards = on_ranks(_buffers, 2)[1]
    assert seen == {"read": 0, "written": 0, "ignored": 10}
    assert afterwards == {"read": 10, "written": 1, "ignored": 10}
