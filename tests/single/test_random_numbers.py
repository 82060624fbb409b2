"""Each validation in ``fit`` has a stream of random numbers of its own."""

import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from lightning_inputgrad import InputGradCallback
from tests.support.models import loader, module, trainer


def draws(seed=0, accelerator="cpu", ckpt_path=None, seeds_torch=True, **options):
    def draw(self):
        return torch.rand((), dtype=torch.float64, device=self.device).item(), np.random.rand(), random.random()

    def training_step(self, x, batch_idx):
        trained.extend(draw(self) if batch_idx == 0 else ())  # so none between some of the validations
        return self.net(x).sum()

    trained, validated = [], []
    model = module(pl, step=lambda self, x: validated.extend(draw(self)), training_step=training_step)
    np.random.seed(seed)
    random.seed(seed)
    torch.manual_seed(seed) if seeds_torch else torch.seed()
    options = {"max_epochs": 2, "val_check_interval": 1, "accumulate_grad_batches": 2} | options
    lightning = trainer(pl, InputGradCallback(), accelerator=accelerator, **options)
    lightning.fit(model, loader(8), loader(1), ckpt_path=ckpt_path)
    return trained, validated, lightning


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fresh_reproducible_and_apart_from_training(accelerator):
    trained, validated, _ = draws(accelerator=accelerator)
    assert len({round(value, 7) for value in trained + validated}) == len(trained + validated)
    assert trained == draws(accelerator=accelerator, limit_val_batches=0)[0]
    assert validated == draws(accelerator=accelerator)[1]
    assert set(validated).isdisjoint(draws(seed=1, accelerator=accelerator)[1])


def test_the_same_after_resuming():
    saver = {"enable_checkpointing": True}
    path = draws(max_epochs=1, val_check_interval=1.0, **saver)[2].checkpoint_callback.best_model_path
    resumed, straight = (draws(ckpt_path=own, max_epochs=3, val_check_interval=1.0)[1] for own in (path, None))
    assert resumed[-6:] == straight[-6:]


def test_numpy_and_python_follow_their_own_seeds_if_torch_has_none():
    first, second = (draws(seeds_torch=False)[1] for _ in range(2))
    assert (first[1::3], first[2::3]) == (second[1::3], second[2::3])
