"""Input derivatives are right wherever evaluation code runs."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import InputGradCallback, InputGradStrategyMixin
from tests.support.models import (
    Wave,
    callback,
    evaluate,
    loader,
    module,
    points,
    slope,
    trainer,
    true_score,
    true_slope,
)


def by_backward(net, x):
    net(x.requires_grad_()).sum().backward()
    return x.grad


def by_functional(net, x):
    return torch.func.vmap(torch.func.grad(lambda row: net(row).sum()))(x)


def by_forward_mode(net, x):
    return torch.func.vmap(torch.func.jacfwd(net))(x)[:, 0]


@pytest.mark.parametrize("differentiate", [slope, by_backward, by_functional, by_forward_mode])
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_derivative_in_a_step(pl, stage, differentiate):
    seen = []
    model = module(pl, step=lambda self, x: seen.append(differentiate(self.net, x)) or 0, training_step=lambda *_: None)
    evaluate(trainer(pl, InputGradCallback()), stage, model, loader(4))
    runs = 2 if stage == "fit" else 1  # the sanity check is the first
    assert_close(torch.cat(seen), true_slope(points(4)).repeat(runs, 1))


def test_stock_lightning_fails(pl):
    with pytest.raises(RuntimeError, match="does not require grad"):
        trainer(pl).test(module(pl), loader())


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_hooks_of_other_callbacks(pl, stage, position):
    seen = {}

    def hook(name):
        return lambda self, trainer, model, *args, **kwargs: seen.update({name: slope(model.net, points(3))})

    prefix = "on_validation" if stage == "validate" else f"on_{stage}"
    names = [f"{prefix}_{moment}" for moment in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end")]
    callbacks = [callback(pl, **{name: hook(name) for name in names})]
    callbacks.insert(position, InputGradCallback())
    evaluate(trainer(pl, *callbacks), stage, module(pl), loader())
    assert_close(seen, dict.fromkeys(names, true_slope(points(3))))


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-12), ("bf16-mixed", 2e-2)])
def test_precision(pl, precision, tolerance):
    model = module(pl, step=lambda self, x: torch.autograd.grad(self.net(x).sum(), x)[0])
    slopes = trainer(pl, InputGradCallback(inputs=True), precision=precision).predict(model, loader())
    assert_close(torch.cat(slopes).double(), true_slope(points(5).double()), rtol=tolerance, atol=tolerance)


def test_compiled_submodule(pl):
    model = module(pl, torch.compile(Wave(), backend="aot_eager"), lambda self, x: by_backward(self.net, x))
    lightning = trainer(pl, InputGradCallback())
    lightning.fit(model, loader(), loader())
    expected = model.net.head.weight.detach() * points(5).cos()
    assert_close(torch.cat(lightning.predict(model, loader())), expected)


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_tuner(pl, search):
    seen = []
    model = module(
        pl,
        step=lambda self, x: seen.append((slope(self.net, x), self.net.head.weight * x.cos())),
        train_dataloader=lambda self: loader(4, self.batch_size),
        val_dataloader=lambda self: loader(4, self.batch_size),
    )
    model.lr, model.batch_size = 0.1, 2
    options = {"num_training": 8} if search == "lr_find" else {"max_trials": 2, "method": "validate"}
    getattr(pl.tuner.Tuner(trainer(pl, InputGradCallback(), max_epochs=9)), search)(model, **options)
    assert seen
    assert_close(*zip(*seen, strict=True))
    assert model.net.head.weight.requires_grad


def test_stage_left_out_is_as_in_stock_lightning(pl):
    model = module(pl, step=lambda self, x: (torch.is_grad_enabled(), self.net.head.weight.requires_grad))
    assert trainer(pl, InputGradCallback(stages="test")).predict(model, loader(1)) == [(False, True)]


def test_mixin_on_one_device(pl):
    class Single(InputGradStrategyMixin, pl.strategies.SingleDeviceStrategy): ...

    assert_close(torch.cat(trainer(pl, strategy=Single()).predict(module(pl), loader())), true_score(points(5)))


def test_second_derivative_through_a_transformer_layer(pl):
    layer = nn.TransformerEncoderLayer(2, 2, 4, dropout=0.5, batch_first=True, activation="gelu", norm_first=True)
    layer = layer.double().eval()
    x, direction = points(4).double()[None], points(4, seed=1).double()[None]

    def curvature(self, x):
        return torch.autograd.grad((slope(lambda x: self.net(x).square(), x) * direction).sum(), x)[0]

    (got,) = trainer(pl, InputGradCallback()).predict(module(pl, layer, curvature), torch.utils.data.DataLoader(x))
    up, down = (slope(lambda x: layer(x).square(), x + step * direction) for step in (1e-6, -1e-6))
    assert_close(got, (up - down).detach() / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_rnn_is_differentiable_with_dropout_off(pl, kind, accelerator):
    rnn, plain = kind(2, 3, num_layers=2, dropout=0.9), kind(2, 3, num_layers=2)
    plain.load_state_dict(rnn.state_dict())
    model = module(pl, rnn, lambda self, x: slope(lambda x: self.net(x)[0], x))
    (got,) = trainer(pl, InputGradCallback(), accelerator=accelerator).predict(model, loader(5, 5))
    assert_close(got, slope(lambda x: plain(x)[0], points(5)).detach(), rtol=1e-4, atol=1e-5)
    assert torch.backends.cudnn.enabled
    assert "forward" not in vars(rnn)


def test_the_summary_of_a_forward_that_differentiates(pl):
    modes = []
    model = module(
        pl, forward=lambda self, x: slope(self.net, x), on_train_start=lambda self: modes.append(self.net.training)
    )
    example = model.example_input_array = points(2)
    trainer(pl, InputGradCallback(), enable_model_summary=True).fit(model, loader(), loader())
    assert (modes, model.example_input_array is example) == ([True], True)


def test_a_wrong_example_still_raises():
    model = module(pl, forward=lambda self, x: self.net(x))
    model.example_input_array = torch.ones(1, 5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trainer(pl, InputGradCallback(), enable_model_summary=True).fit(model, loader())
