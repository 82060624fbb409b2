"""Guards and restores of one process that ordinary programs never reach."""

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close
from torchmetrics import CatMetric

from lightning_inputgrad import InputGradCallback, input_grad_mode
from tests.support.models import Wave, as_batches, callback, flags, loader, module, points, score, trainer, true_score


def test_input_grad_mode_refuses_a_sharded_part():
    model = torch.nn.Sequential(Wave(), type("FullyShardedDataParallel", (Wave,), {})())
    with pytest.raises(ValueError, match="does not support FullyShardedDataParallel"), input_grad_mode(model):
        pass
    assert model.training
    assert all(flags(model).values())


@pytest.mark.parametrize("inputs", [None, True])
def test_a_tensor_keeps_its_attributes(inputs):
    x = points(2)
    x.unit = "metre"
    model = module(pl, step=lambda self, x: x.unit)
    assert trainer(pl, InputGradCallback(inputs)).predict(model, as_batches(x)) == ["metre"]


def test_a_metric_of_the_data_module_keeps_no_graph():
    data, held = type("Data", (pl.LightningDataModule,), {"test_dataloader": lambda self: loader(4)})(), []
    data.scores = CatMetric()

    def step(self, x):
        held.extend(state.requires_grad for state in data.scores.value)
        data.scores.value.append(score(self.net, x))

    trainer(pl, InputGradCallback()).test(module(pl, step=step), data, verbose=False)
    assert held == [False]


@pytest.mark.parametrize("hook", ["on_predict_start", "on_predict_batch_end"])
def test_grad_mode_comes_back_after_a_hook_turned_it_off(hook):
    hooks = callback(pl, **{hook: lambda *_: torch.set_grad_enabled(False)})
    got = trainer(pl, InputGradCallback(), hooks).predict(module(pl), loader(5))
    assert_close(torch.cat(got), true_score(points(5)))


def test_a_hook_may_resize_a_parameter_that_has_a_pending_gradient():
    net = Wave()
    net(points(2)).sum().backward()
    with input_grad_mode(net):
        net.head.bias.data = torch.zeros(3)
    assert (net.head.bias.grad, net.head.weight.grad is None) == (None, False)


def test_a_list_state_that_was_rewritten_keeps_no_graph():
    def step(self, x):
        held.extend(state.requires_grad for state in self.scores.value)
        self.scores.value[:] = [score(self.net, x)]

    held, model = [], module(pl, step=step)
    model.scores = CatMetric()
    trainer(pl, InputGradCallback()).test(model, loader(6), verbose=False)
    assert held == [False, False]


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
