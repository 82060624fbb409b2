"""Configuration files can name the callback and the strategy, with their options."""

import importlib
from datetime import timedelta

import pytest
import torch

from tests.support.models import QUIET, module

STRATEGY = {"inputs": True, "sync_timeout": "0:02:00", "ordered": True, "stop_at_shortest": True}


def configured(pl, monkeypatch, **trainer):
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli = importlib.import_module(f"{pl.__name__}.cli")
    arguments = {"seed_everything": 0, "trainer": {"accelerator": "cpu", "devices": 1, **QUIET, **trainer}}
    return cli.LightningCLI(pl.LightningModule, args=arguments, run=False, save_config_callback=None).trainer


@pytest.mark.parametrize("inputs", [True, 0, [0]])
def test_callback(pl, inputs, monkeypatch):
    entry = {
        "class_path": "lightning_inputgrad.InputGradCallback",
        "init_args": {"inputs": inputs, "stages": ["predict"]},
    }
    model = module(pl, step=lambda self, batch: [tensor.requires_grad for tensor in batch])
    data = torch.utils.data.DataLoader([(torch.ones(1), torch.ones(1))])
    assert configured(pl, monkeypatch, callbacks=[entry]).predict(model, data) == [[True, inputs is True]]


def test_strategy(pl, monkeypatch):
    path = f"lightning_inputgrad.{pl.__name__.removesuffix('.pytorch')}.InputGradDDPStrategy"
    strategy = configured(pl, monkeypatch, strategy={"class_path": path, "init_args": STRATEGY}).strategy
    given = {**STRATEGY, "inputs": (True,), "sync_timeout": timedelta(minutes=2)}
    assert strategy._inputgrad_options == {**given, "keep_trainable": (), "stages": ("validate", "test", "predict")}
    assert "find_unused_parameters" not in strategy._ddp_kwargs
