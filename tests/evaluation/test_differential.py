"""Seeded fits with and without the plugin, over Lightning's callbacks and typical hand-written ones."""

import copy
import random
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import InputGradCallback
from tests.support.models import flags, loader, module, points, score, trainer


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Average(pl.Callback):
    def on_fit_start(self, trainer, model):
        self.means = {parameter: parameter.detach().clone() for parameter in model.parameters()}

    def on_train_batch_end(self, trainer, model, *_):
        for parameter in trainable(model):
            self.means[parameter].lerp_(parameter.detach(), 0.3)

    def on_validation_start(self, trainer, model):
        self.swapped = trainable(model)
        self.on_validation_end(trainer, model)

    def on_validation_end(self, trainer, model):
        for parameter in self.swapped:
            held = parameter.clone()
            parameter.copy_(self.means[parameter])
            self.means[parameter].copy_(held)


class Unfreezing(pl.Callback):
    def on_validation_epoch_end(self, trainer, model):
        model.net[0].bias.requires_grad_(trainer.current_epoch % 2 == 1)


class BestCopy(pl.Callback):
    def on_validation_epoch_end(self, trainer, model):
        best = copy.deepcopy(model.net)
        model.seen += [flags(best), [own.clone() for own in trainable(best)]]


class Plotting(pl.Callback):
    def on_validation_batch_end(self, trainer, model, output, batch, index):
        model.seen += [output.numpy().copy(), model.net(points(2)).numpy()]


class Clipping(pl.Callback):
    def on_validation_epoch_start(self, trainer, model):
        for parameter in trainable(model):
            parameter.clamp_(-0.6, 0.6)


class Finetuning(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.net[3])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(model.net[3])


CALLBACKS = [
    *(Average, Unfreezing, BestCopy, Plotting, Clipping, Finetuning),
    lambda: pl.callbacks.EarlyStopping("score", patience=1),
    lambda: pl.callbacks.ModelCheckpoint("saved", monitor="score", save_top_k=-1, enable_version_counter=False),
    lambda: pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
    lambda: pl.callbacks.ModelPruning("l1_unstructured", amount=0.2, prune_on_train_epoch_end=False),
    *([lambda: pl.callbacks.EMAWeightAveraging(decay=0.5)] if hasattr(pl.callbacks, "EMAWeightAveraging") else []),
]


def fit(seed, plugin):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    @torch.enable_grad()
    def step(self, x):
        self.log("score", value := score(self.net, x).mean())
        return value

    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    net[1].weight.requires_grad_(False)
    model = module(
        pl,
        net,
        step,
        on_validation_end=lambda self: self.seen.append(self.trainer.callback_metrics["score"]),
        on_save_checkpoint=lambda self, _: self.seen.append(flags(self)),
    )
    model.seen = []
    callbacks = [make() for make in draw.sample(CALLBACKS, 3)]
    if any(isinstance(own, pl.callbacks.ModelPruning) for own in callbacks):  # a pruned layer cannot be copied
        callbacks = [own for own in callbacks if not isinstance(own, BestCopy)]
    callbacks[(at := draw.randint(0, 3)) : at] = [InputGradCallback()] * plugin
    options = {"accumulate_grad_batches": draw.choice([1, 3]), "val_check_interval": draw.choice([1.0, 2])}
    lightning = trainer(pl, *callbacks, max_epochs=3, enable_checkpointing=True, default_root_dir=Path.cwd(), **options)
    lightning.fit(model, loader(16, 4), loader(6, 3, seed=1))
    return model.seen, model.state_dict(), flags(model), lightning.global_step


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_fit_is_the_same_with_the_plugin(seed):
    assert_close(fit(seed, plugin=True), fit(seed, plugin=False), rtol=0, atol=0)
