"""Hooks see the model as it is without the plugin, and can differentiate by inputs all the same."""

import copy
import io
import pickle
import traceback

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from lightning_inputgrad import InputGradCallback, input_grad_mode
from tests.support.models import (
    Wave,
    callback,
    flags,
    loader,
    module,
    points,
    score,
    slope,
    trainer,
    true_slope,
    weights,
)

HOOKS = [
    "on_test_model_eval",
    "on_test_start",
    "on_test_epoch_start",
    "on_before_batch_transfer",
    "on_test_batch_start",
    "on_test_batch_end",
    "on_test_epoch_end",
    "on_test_end",
]
OWN_FLAGS = {"head.weight": True, "head.bias": False}


def half_frozen(pl, **methods):
    model = module(pl, **methods)
    model.net.head.bias.requires_grad_(False)
    return model


def run(pl, model, *callbacks, **options):
    return trainer(pl, *callbacks, InputGradCallback(**options)).test(model, loader(4), verbose=False)


def saved_and_loaded(net):
    file = io.BytesIO()
    torch.save(net, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("hook", HOOKS)
def test_hook_reads_copies_and_sets_the_users_flags(pl, hook):
    seen = []

    def look(self, batch=None, *_):
        if not seen:
            copies = self.net, copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net)), saved_and_loaded(self.net)
            seen.extend(map(flags, copies))
            self.net.head.weight.requires_grad = False
            self.net.head.bias.requires_grad_()
        return batch

    run(pl, model := half_frozen(pl, **{hook: look}))
    assert seen == [OWN_FLAGS] * 4
    assert flags(model.net) == {"head.weight": False, "head.bias": True}


def test_loader_hook_and_a_checkpoint_from_a_step_see_the_users_flags(pl):
    seen = []
    model = half_frozen(
        pl,
        step=lambda self, x: self.trainer.save_checkpoint("step.ckpt"),
        test_dataloader=lambda self: seen.append(flags(self.net)) or loader(1),
        on_save_checkpoint=lambda self, _: seen.append(flags(self.net)),
    )
    trainer(pl, InputGradCallback()).test(model, verbose=False)
    assert seen == [OWN_FLAGS] * 2


def test_steps_stay_frozen_and_their_changes_are_undone(pl):
    def hook(self):
        with input_grad_mode(self.net):
            seen.append(any(flags(self).values()))

    def step(self, x):
        seen.append(self.net.head.weight.requires_grad)
        self.net.head.bias.requires_grad_()

    seen = []
    run(pl, model := half_frozen(pl, step=step, on_test_start=hook))
    assert seen == [False] * 3
    assert flags(model.net) == OWN_FLAGS


WRITES = {
    "method": lambda p, other: p.copy_(other),
    "operator": lambda p, other: p.__iadd__(other - p),
    "slice": lambda p, other: p.__setitem__(..., other),
    "view": lambda p, other: p.view(-1).copy_(other.view(-1)),
    "out": lambda p, other: torch.add(other, 0, out=p),
    "foreach": lambda p, other: torch._foreach_lerp_([p], [other], 1.0),
}


@pytest.mark.parametrize("keep_trainable", [(), "*"])
@pytest.mark.parametrize("write", WRITES)
def test_hook_writes_to_a_parameter_and_exports_without_detach(write, keep_trainable):
    if write == "slice" and keep_trainable and torch.__version__ < "2.4":
        pytest.skip("this torch does not show the assignment to a mode")
    teacher, exported = nn.Parameter(torch.ones(1, 2)), []

    def hook(self):
        WRITES[write](self.net.head.weight, teacher)
        output = self.net(torch.zeros(1, 2, requires_grad=True))
        exported.extend([self.net.head.weight.numpy().sum(), np.asarray(output).item(), copy.deepcopy(output).item()])

    run(pl, model := module(pl, on_test_epoch_end=hook), keep_trainable=keep_trainable)
    assert exported == [2, 0.25, 0.25]
    assert model.net.head.weight.is_leaf


def test_parameter_that_a_step_writes_to_is_a_trainable_leaf_again():
    model = module(pl, step=lambda self, x: self.net.head.weight.add_(x[:1]))
    run(pl, model, inputs=True)
    assert (model.net.head.weight.is_leaf, model.net.head.weight.requires_grad) == (True, True)


def test_hook_reads_pending_gradients_but_cannot_lose_them(pl):
    def look(self):
        seen.append(self.net.head.bias.grad.item())
        self.net.head.bias.register_hook(lambda gradient: gradient)
        self.zero_grad(set_to_none=False)

    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 0, "max_steps": 1}
    seen, model = [], module(pl, on_validation_start=look, training_step=lambda self, x, _: self.net(x).sum())
    model.on_validation_model_zero_grad = lambda: None
    trainer(pl, InputGradCallback(), **options).fit(model, loader(4), loader(1))
    assert seen == [1, 2]


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_batch_end_hook_gets_the_graph_and_keeps_none_past_the_run(pl, stage):
    def differentiate(self, trainer, model, output, *_):
        kept.append((torch.autograd.grad(output[0].sum(), output[2])[0], *output[:2]))

    kept = []
    model = module(pl, step=lambda self, x: (self.net(x), self.net(x)[:, 0], x))
    hooks = callback(pl, **{f"on_{stage}_batch_end": differentiate})
    getattr(trainer(pl, hooks, InputGradCallback(inputs=True)), stage)(model, loader(4))
    assert_close(torch.cat([slopes for slopes, *_ in kept]), true_slope(points(4)))
    assert not any(tensor.requires_grad for entry in kept for tensor in entry)


def test_prediction_writer_stores_no_graph(pl):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, *_):
            torch.save(prediction, "prediction.pt")

    trainer(pl, Writer(), InputGradCallback()).predict(module(pl), loader(2))
    assert not torch.load("prediction.pt", weights_only=True).requires_grad


def test_mode_of_the_users_may_span_hooks(pl):
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    calls, mode = [], Counting()
    hooks = {
        "on_test_start": lambda _: mode.__enter__(),
        "on_test_epoch_end": lambda _: mode.__exit__(None, None, None),
    }
    run(pl, module(pl, **hooks))
    torch.ones(1).tan()
    assert calls.count(torch.Tensor.sin) == 2
    assert torch.Tensor.tan not in calls


def test_hook_calls_a_compiled_model():
    def hook(self):
        seen.append((self.net(points(3)).numpy(), flags(self.net)))
        seen.append(torch.autograd.grad(self.net(x := points(3).requires_grad_()).sum(), x)[0])

    torch.compiler.reset()
    seen, net = [], torch.compile(Wave(), backend="aot_eager")
    run(pl, module(pl, net, step=lambda *_: None, on_test_epoch_end=hook))
    assert all(seen[0][1].values())
    assert_close(seen[1], true_slope(points(3)))
    assert_close(weights(net), weights(Wave()))


def by_activation(self, x):
    hidden = self.net(x)
    return torch.autograd.grad(hidden.square().sum(), hidden)[0]


def by_retained_gradient(self, x):
    (hidden := self.net(x)).retain_grad()
    hidden.sum().backward()
    return hidden.grad


def by_hook(self, x):
    self.net(x).register_hook(print)
    return x


def through_checkpoint(self, x):
    return torch.autograd.grad(checkpoint(self.net, x, use_reentrant=False).sum(), self.net.head.bias)[0]


@pytest.mark.parametrize("step", [by_activation, by_retained_gradient, by_hook, through_checkpoint])
def test_error_from_freezing_names_the_options(step):
    with pytest.raises(RuntimeError) as caught:
        run(pl, module(pl, step=step))
    text = "".join(traceback.format_exception_only(caught.value))
    assert text.count("`keep_trainable`") == text.count("`inputs=`") == 1
    run(pl, module(pl, step=step), keep_trainable="net.*")


@pytest.mark.parametrize("kind", ["module", "function"])
def test_second_derivative_through_compiled_code_raises(kind):
    torch.compiler.reset()
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    compiled = torch.compile(net if kind == "module" else lambda x: net(x), backend="aot_eager")

    def step(self, x):
        first = slope(lambda x: compiled(x) + x[:, :1].sin(), x)
        assert_close(first, slope(lambda x: net(x) + x[:, :1].sin(), x))
        return torch.autograd.grad(first.sum(), x)[0]

    with pytest.raises(RuntimeError, match=r"no second derivative through.*`torch\.compile`"):
        trainer(pl, InputGradCallback()).predict(module(pl, net, step), DataLoader(points(2), batch_size=2))


def test_a_metric_of_the_data_module_keeps_no_graph():
    data, held = type("Data", (pl.LightningDataModule,), {"test_dataloader": lambda self: loader(4)})(), []
    data.scores = CatMetric()

    def step(self, x):
        held.extend(state.requires_grad for state in data.scores.value)
        data.scores.value.append(score(self.net, x))

    trainer(pl, InputGradCallback()).test(module(pl, step=step), data, verbose=False)
    assert held == [False]


def test_a_list_state_that_was_rewritten_keeps_no_graph():
    def step(self, x):
        held.extend(state.requires_grad for state in self.scores.value)
        self.scores.value[:] = [score(self.net, x)]

    held, model = [], module(pl, step=step)
    model.scores = CatMetric()
    trainer(pl, InputGradCallback()).test(model, loader(6), verbose=False)
    assert held == [False, False]


@pytest.mark.parametrize(("place", "rows"), [("hook", 2), ("last step", 4)])
def test_a_metric_that_is_created_late_keeps_no_graph(place, rows):
    def create(self):
        self.late = CatMetric()
        self.late.value.append(score(self.net, points(2)))

    def step(self, x):
        if place == "last step" and self.trainer.test_loop.batch_progress.is_last_batch:
            create(self)

    model = module(pl, step=step, **({"on_test_epoch_end": create} if place == "hook" else {}))
    trainer(pl, InputGradCallback()).test(model, loader(rows), verbose=False)
    assert [state.requires_grad for state in model.late.value] == [False]


@pytest.mark.parametrize("entry", [0.5, {"loss": 0.5}])
def test_the_search_for_metrics_does_not_read_a_long_history(entry):
    class History(list):
        def __iter__(self):
            return (read.append(item) or item for item in super().__iter__())

    def step(self, x):
        self.by_class[-1][1].value.append(score(self.net, x))

    read, model = [], module(pl, step=step)
    model.history, model.by_class = History([entry] * 100_000), [(number, CatMetric()) for number in range(300)]
    trainer(pl, InputGradCallback()).test(model, loader(), verbose=False)
    assert len(read) < 1000
    assert [state.requires_grad for state in model.by_class[-1][1].value] == [False] * 3


def test_a_loader_that_is_reloaded_in_fit_sees_the_users_flags():
    seen = []
    model = module(pl, val_dataloader=lambda self: seen.append(flags(self)) or loader(1))
    model.train_dataloader = loader
    trainer(pl, InputGradCallback(), max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(model)
    assert len(seen) >= 3
    assert all(entry == flags(model) for entry in seen)


def test_modes_come_back_through_train_and_after_an_error():
    class Merging(Wave):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    def fail(self, x):
        raise ValueError("bad sample")

    model = module(pl, Merging(), fail)
    model.net.head.eval()
    with pytest.raises(ValueError, match="bad sample"):
        trainer(pl, InputGradCallback()).test(model, loader())
    assert (model.training, model.net.is_merged, model.net.head.training) == (True, False, False)
