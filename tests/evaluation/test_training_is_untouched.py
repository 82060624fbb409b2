"""Evaluation leaves flags, gradients, modes, random numbers and checkpoints as they were."""

import copy
import io
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_inputgrad import InputGradCallback
from tests.support.models import Wave, evaluate, flags, loader, module, slope, trainer, weights


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), Wave())


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_each_flag_is_put_back(pl, stage):
    seen = []
    model = module(pl, two_layers(), lambda self, x: seen.extend(flags(self).values()) or 0)
    model.net[0].bias.requires_grad_(False)
    before = flags(model)
    evaluate(trainer(pl, InputGradCallback()), stage, model, loader())
    assert set(seen) == {False}
    assert flags(model) == before


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["fit", "test", "predict"])
def test_nothing_is_lost_after_an_error(pl, stage, error, grad_mode, monkeypatch):
    def fail(self, x):
        self.zero_grad()
        raise error

    monkeypatch.setattr("signal.signal", lambda *_: None)  # after Ctrl-C Lightning ignores further ones
    model = module(pl, two_layers(), fail, on_validation_model_zero_grad=lambda self: None)
    model.net[1].eval()
    if stage != "fit":  # `fit` clears gradients by itself
        model.net[0].weight.grad = torch.ones(2, 2)
    before = flags(model), [child.training for child in model.modules()]
    with torch.set_grad_enabled(grad_mode):
        with suppress(error, SystemExit):
            lightning = trainer(pl, InputGradCallback())
            evaluate(lightning, stage, model, loader())
        assert torch.is_grad_enabled() == grad_mode
    assert lightning.interrupted
    assert (flags(model), [child.training for child in model.modules()]) == before
    assert lightning.test_loop.inference_mode
    assert lightning.predict_loop.inference_mode


@pytest.mark.parametrize("keep_trainable", [(), "net.2.*"])
def test_training_is_bit_identical_with_validation_inside_accumulation(pl, keep_trainable):
    def attack(self, x):
        self.zero_grad()
        self.net((x + torch.randn_like(x)).requires_grad_()).sum().backward()

    plain = module(pl, two_layers())
    trainer(pl, max_epochs=2, accumulate_grad_batches=3, limit_val_batches=0).fit(plain, loader(12, shuffle=True))
    validated = module(pl, two_layers(), attack)
    options = {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": 2}
    trainer(pl, InputGradCallback(keep_trainable=keep_trainable, seed=0), **options).fit(
        validated, loader(12, shuffle=True), loader()
    )
    assert torch.equal(weights(validated), weights(plain))


def test_keep_trainable_leaves_only_its_matches_unfrozen(pl):
    model = module(pl, two_layers(), lambda self, x: [name for name, flag in flags(self).items() if flag])
    kept = trainer(pl, InputGradCallback(keep_trainable=["*.bias"])).predict(model, loader(1))
    assert kept == [["net.0.bias", "net.2.head.bias"]]


def test_lazy_layer_made_in_the_sanity_check_is_trained(pl):
    model = module(pl, nn.LazyLinear(1), on_train_start=lambda self: seen.append(weights(self)))
    seen = []
    trainer(pl, InputGradCallback()).fit(model, loader(), loader())
    assert (weights(model) != seen[0]).all()


def test_copy_taken_when_validation_ends_is_trainable(pl):
    copies = []
    model = module(pl, on_validation_end=lambda self: copies.append(copy.deepcopy(self.net)))
    trainer(pl, InputGradCallback()).validate(model, loader(), verbose=False)
    assert all(flags(copies[0]).values())


def test_module_saved_during_evaluation_does_not_need_the_package(pl):
    file = io.BytesIO()
    trainer(pl, InputGradCallback()).test(
        module(pl, nn.GRU(2, 2), lambda self, x: torch.save(self.net, file)), loader(1)
    )
    assert b"inputgrad" not in file.getvalue()
    file.seek(0)
    assert torch.load(file, weights_only=False)(torch.ones(1, 2))[0].shape == (1, 2)


def test_checkpoint_holds_nothing_of_ours_and_resumes(pl):
    straight, resumed = module(pl), module(pl)
    trainer(pl, InputGradCallback(), max_epochs=2).fit(straight, loader(), loader())
    saver = pl.callbacks.ModelCheckpoint(".", "first", monitor="score")
    trainer(pl, InputGradCallback(), saver, enable_checkpointing=True).fit(module(pl), loader(), loader())
    with zipfile.ZipFile("first.ckpt") as archive:
        (index,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    assert b"inputgrad" not in index.lower().replace(str(Path.cwd()).encode().lower(), b"")
    trainer(pl, max_epochs=2, limit_val_batches=0).fit(resumed, loader(), ckpt_path="first.ckpt")
    assert torch.equal(weights(resumed), weights(straight))


def test_trainer_is_stock_again_without_the_callback(pl):
    lightning, model = trainer(pl, InputGradCallback()), module(pl, step=lambda self, x: slope(self.net, x))
    lightning.predict(model, loader())
    lightning.callbacks.clear()
    with pytest.raises(RuntimeError, match="does not require grad"):
        lightning.predict(model, loader())
