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
