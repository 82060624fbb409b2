"""A program that freezing or grad mode would mislead gives stock Lightning's result, or raises and names an option."""

import copy
import logging
import pickle
import traceback
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

from lightning_inputgrad import InputGradCallback
from tests.support.models import loader, module, points, slope, trainer, true_slope


def predicted(step, *callbacks, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    return trainer(pl, *callbacks, **options).predict(module(pl, step=step), loader(4))


def tuned(net, x, parameters=None):
    optimizer = torch.optim.SGD(parameters or net.parameters(), lr=0.1)
    with torch.enable_grad():
        net(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return net(x).detach()


def trainable(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def restored_flags(self, x):
    flags = [parameter.requires_grad for parameter in self.parameters()]
    self.requires_grad_(False)
    for parameter, flag in zip(self.parameters(), flags, strict=True):
        parameter.requires_grad = flag
    return tuned(copy.deepcopy(self.net), x.requires_grad_())


def beside_a_head(self, x):
    net = nn.Sequential(self.net, nn.Linear(1, 1))
    return tuned(net, x, trainable(net))


@torch.enable_grad()
def gradients_of_a_list(self, x):
    net = nn.Sequential(self.net, nn.Linear(1, 1))
    return sum(gradient.sum() for gradient in grad(net(x).sum(), trainable(net)))


def updated_by_hand(self, x):
    chosen = trainable(self)
    with torch.enable_grad():
        self.net(x).sum().backward()
    for parameter in chosen:
        parameter.data -= parameter.grad
    return self.net(x)


def guidance(net, x):
    outside = net(x.requires_grad_())
    with torch.enable_grad():
        return grad((x - outside).square().sum(), x)[0]


def forces(net, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return grad(net(x).sum(), x)[0]


class ByHand:
    def __enter__(self):
        self.before = torch.is_grad_enabled()
        torch.set_grad_enabled(True)

    def __exit__(self, *_):
        torch.set_grad_enabled(self.before)


def across_methods(self, x):
    with ByHand():
        x.requires_grad_().sum()
    outside = self.net(x)
    with ByHand():
        return grad((x - outside).square().sum(), x)[0]


def from_an_earlier_batch(self, x):
    latent = vars(self).setdefault("latent", torch.ones(2, 2, requires_grad=True))
    with torch.enable_grad():
        (pull,) = grad((latent - getattr(self, "last", 0)).square().sum(), latent)
    self.last = self.net(latent)
    return pull


def compiled(function, backend):
    return lambda self, x: torch.compile(function, backend=backend)(self.net, x)


def attack_that_freezes_by_hand(self, x):
    flags = [parameter.requires_grad for parameter in self.parameters()]
    self.requires_grad_(False)
    shift = nn.Parameter(torch.zeros(2))
    result = tuned(lambda x: self.net(x + shift), x, [shift])
    for parameter, flag in zip(self.parameters(), flags, strict=True):
        parameter.requires_grad_(flag)
    return result


def forces_by_hand(self, x):
    with ByHand():
        return slope(self.net, x).detach()


@pytest.mark.filterwarnings("ignore:This line reads")
@pytest.mark.parametrize(
    ("step", "option"),
    [
        (restored_flags, {"keep_trainable": "*"}),
        (beside_a_head, {"keep_trainable": "*"}),
        (gradients_of_a_list, {"keep_trainable": "*"}),
        (updated_by_hand, {"keep_trainable": "*"}),
        (compiled(guidance, "eager"), {"enable_grad": False}),
        (compiled(guidance, "aot_eager"), {"enable_grad": False}),
        (across_methods, {"enable_grad": False}),
        (from_an_earlier_batch, {"enable_grad": False}),
    ],
)
def test_raises_until_the_option_that_it_names_is_given(step, option):
    with pytest.raises(RuntimeError, match=next(iter(option))):
        predicted(step, InputGradCallback())
    assert_close(predicted(step, InputGradCallback(**option)), predicted(step, inference_mode=False))


@pytest.mark.filterwarnings("ignore:This line reads")
@pytest.mark.parametrize(
    "step",
    [
        lambda self, x: tuned(pickle.loads(pickle.dumps(self.net)), x),
        compiled(forces, "aot_eager"),
        attack_that_freezes_by_hand,
        forces_by_hand,
    ],
)
def test_equals_stock_lightning(step):
    assert_close(predicted(step, InputGradCallback()), predicted(step, inference_mode=False))


KEEPERS = {
    "attribute": (lambda self, value: setattr(self, "baseline", value), lambda self: self.baseline),
    "buffer": (lambda self, value: self.buffer.copy_(value), lambda self: self.buffer),
    "history": (lambda self, value: self.history.append({"a": value[None][0]}), lambda self: self.history[-1]["a"]),
    "object": (lambda self, value: setattr(self.net.state, "mean", value), lambda self: self.net.state.mean),
}


@pytest.mark.parametrize("place", [*KEEPERS, "closure"])
def test_a_value_that_validation_keeps_is_a_constant_in_training(place):
    def fitted(*callbacks):
        def validation_step(self, x, _):
            value = (viscosity * self.net(x)).mean()
            outside.append(value) if place == "closure" else keep(self, value)

        outside, viscosity = [], torch.ones((), requires_grad=True)
        keep, read = KEEPERS.get(place, (None, lambda _: outside[-1]))
        model = module(
            pl,
            validation_step=validation_step,
            training_step=lambda self, x, _: (viscosity * self.net(x) - read(self)).square().mean(),
            configure_optimizers=lambda self: torch.optim.SGD([viscosity, *self.parameters()], lr=0.1),
        )
        model.register_buffer("buffer", torch.zeros(()))
        model.history, model.net.state = [0.0] * 1000, SimpleNamespace()
        trainer(pl, *callbacks, max_epochs=2).fit(model, loader(4), loader(2, seed=1))
        return viscosity

    assert_close(fitted(InputGradCallback()), fitted())


@dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize("hooks", [{}, {"on_predict_batch_end": lambda *_: None}], ids=["plain", "hook"])
def test_a_prediction_with_an_attribute_beside_its_fields(hooks):
    def step(self, x):
        output = Output(self.net(x))
        output.slope = slope(self.net, x)
        return output

    (output,) = trainer(pl, InputGradCallback()).predict(module(pl, step=step, **hooks), loader(2))
    assert not output.slope.requires_grad
    assert_close(output.slope, true_slope(points(2)))


# --- What the plugin says ---


def warned(step, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predicted(step, InputGradCallback(**options))
    return [(entry.filename, entry.lineno) for entry in caught if "keep_trainable" in str(entry.message)]


def test_a_step_that_reads_a_frozen_flag_is_warned_once_at_its_line():
    assert warned(lambda self, x: len(trainable(self))) == [(__file__, trainable.__code__.co_firstlineno + 1)]
    assert warned(lambda self, x: len(trainable(self)), keep_trainable="*") == []
    assert warned(lambda self, x: (repr(self.net.head.weight), self.zero_grad(), slope(self.net, x))) == []


def swaps_in_averages(self, x):
    assert trainable(self)


@pytest.mark.filterwarnings("ignore:This line reads")
@pytest.mark.parametrize(
    "step", [swaps_in_averages, torch.enable_grad()(lambda self, x: grad(self.net(x).sum(), self.net.head.bias))]
)
def test_an_error_gets_one_note_with_the_likeliest_cause(step):
    with pytest.raises((AssertionError, RuntimeError)) as caught:
        predicted(step, InputGradCallback())
    said = "".join(traceback.format_exception_only(caught.value))
    assert (said.count("lightning_inputgrad:"), "keep_trainable" in said, "enable_grad=" in said) == (1, True, False)


def test_one_line_in_each_call_says_what_the_plugin_does(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
    trainer(pl, InputGradCallback(), InputGradCallback(keep_trainable="*bias"), max_epochs=2).fit(
        module(pl), loader(), loader()
    )
    assert [line for line in lines if "InputGradCallback" in line] == [
        "InputGradCallback: in validation, it freezes the parameters except *bias and keeps grad mode on."
    ]
