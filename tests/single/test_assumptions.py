"""Programs that turn grad mode on themselves, train in an evaluation, or export and cast in a hook."""

import copy
import importlib
import traceback
import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_inputgrad
from lightning_inputgrad import InputGradCallback
from lightning_inputgrad.pytorch_lightning import InputGradDDPStrategy
from tests.support.commands import run_python
from tests.support.models import Wave, flags, loader, module, points, slope, trainer, weights

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def guided(self, x):
    for _ in range(3):
        drift = self.net(x)
        with torch.enable_grad():
            pull = torch.autograd.grad((x.requires_grad_() - drift).square().sum(), x)[0]
        x = x - 0.1 * drift - 0.05 * pull
    return x.numpy().tolist()


def test_without_enable_grad_a_sampler_equals_stock_lightning():
    expected = trainer(pl, inference_mode=False).predict(module(pl, step=guided), loader())
    assert trainer(pl, InputGradCallback(enable_grad=False)).predict(module(pl, step=guided), loader()) == expected


@pytest.mark.parametrize(("options", "expected"), [([False], False), ([False, True], True), ([True, False], True)])
def test_enable_grad_reaches_steps_hooks_and_data(options, expected):
    def note(*_):
        seen.add((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    seen = set()
    model = module(pl, step=note, **dict.fromkeys(["on_test_start", "on_test_batch_end", "on_test_epoch_end"], note))
    callbacks = [InputGradCallback(enable_grad=option) for option in options]
    trainer(pl, *callbacks).test(model, DataLoader(points(2), collate_fn=note), verbose=False)
    assert seen == {(expected, False)}


def trace_of(call):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        call()
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("step", "options", "note"),
    [
        (guided, {}, "pass `enable_grad=False`"),
        (lambda self, x: x.requires_grad_().add_(1), {}, "pass `enable_grad=False`"),
        (None, {"enable_grad": False}, "With `enable_grad=False`"),
        (lambda self, x: torch.optim.SGD([p for p in self.parameters() if p.requires_grad]), {}, "`keep_trainable`"),
    ],
)
def test_errors_name_the_option(step, options, note):
    assert note in trace_of(lambda: trainer(pl, InputGradCallback(**options)).predict(module(pl, step=step), loader()))


def test_enable_grad_must_be_a_flag():
    with pytest.raises(TypeError, match="`enable_grad`"):
        InputGradCallback(enable_grad="no")


@pytest.mark.parametrize(
    ("pick", "keep", "warnings_expected"),
    [
        (lambda net: net, (), 1),
        (copy.deepcopy, (), 1),
        (copy.deepcopy, "*", 0),
        (lambda net: net, "*.weight", 0),
        (lambda net: copy.deepcopy(net).requires_grad_(), (), 0),
        (lambda net: nn.Linear(2, 1).requires_grad_(False), (), 0),
    ],
)
def test_an_optimizer_that_can_move_nothing_warns_once(pick, keep, warnings_expected):
    def step(self, x):
        net = pick(self.net)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        net(x.requires_grad_()).sum().backward()
        optimizer.step()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(pl, InputGradCallback(keep_trainable=keep)).test(module(pl, step=step), loader(), verbose=False)
    assert sum("keep_trainable" in str(warning.message) for warning in caught) == warnings_expected


def scripted(net):
    torch.jit.save(torch.jit.script(net), "net.pt")
    return torch.jit.load("net.pt")


def traced(net):
    torch.jit.trace(net, points(3)).save("net.pt")
    return torch.jit.load("net.pt")


def exported(net):
    torch.export.save(torch.export.export(net, (points(3),)), "net.pt2")
    return torch.export.load("net.pt2").module()


def pickled(net):
    torch.save(net, "net.pt")
    return torch.load("net.pt", weights_only=False)


@needs_torchscript
@pytest.mark.parametrize("export", [scripted, traced, exported, pickled])
def test_an_export_in_a_hook_has_the_flags_that_it_has_without_us(export):
    def run(*callbacks):
        net, found = Wave() if export is exported else nn.GRU(2, 1), []
        next(net.parameters()).requires_grad_(False)
        model = module(pl, net, lambda *_: None, on_test_epoch_end=lambda self: found.append(flags(export(net))))
        trainer(pl, *callbacks, inference_mode=False).test(model, loader(), verbose=False)
        return found

    assert run(InputGradCallback()) == run()


def test_a_hook_may_cast_the_model_while_gradients_are_pending():
    def fitted(*callbacks):
        model = module(
            pl,
            step=lambda *_: None,
            on_validation_start=lambda self: self.double() and None,
            on_validation_end=lambda self: self.float() and None,
        )
        trainer(pl, *callbacks, val_check_interval=3, accumulate_grad_batches=2).fit(model, loader(8), loader(2))
        return weights(model)

    assert_close(fitted(InputGradCallback()), fitted())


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


def test_the_strategy_class_says_where_it_is():
    with pytest.raises(ImportError, match=r"lightning_inputgrad\.lightning.*lightning_inputgrad\.pytorch_lightning"):
        from lightning_inputgrad import InputGradDDPStrategy  # noqa: F401
    assert not hasattr(lightning_inputgrad, "InputGradDDPStrategy")


def test_a_notebook_is_told_to_fork(pl, monkeypatch):
    connector = importlib.import_module(f"{pl.__name__}.trainer.connectors.accelerator_connector")
    monkeypatch.setattr(connector, "_IS_INTERACTIVE", True)
    with pytest.raises(pl.utilities.exceptions.MisconfigurationException, match='start_method="fork"'):
        trainer(pl, strategy="ddp_inputgrad", devices=2)


def test_a_notebook_may_fork(monkeypatch):
    monkeypatch.setattr(pl.trainer.connectors.accelerator_connector, "_IS_INTERACTIVE", True)
    assert trainer(pl, strategy=InputGradDDPStrategy(start_method="fork"), devices=2).world_size == 2


@pytest.mark.parametrize("launcher", ["fork", "spawn"])
def test_ordered_predictions_come_back_from_fresh_workers(launcher):
    codes, output = run_python(["-m", "tests.support.launched", launcher, "predict"])
    assert codes == [0], output
