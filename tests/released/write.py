"""Writes what users of a release can have stored, for the tests of later releases to open.

Run it once for each release, with that release importable, and never again for the same folder:

    python tests/released/write.py tests/released/COMMIT
"""

import importlib
import inspect
import json
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader

import lightning_inputgrad as ig
from lightning_inputgrad import metrics, ops

MODULES = ["", ".lightning", ".pytorch_lightning", ".metrics", ".ops", ".remote"]
OPTIONS = {"inputs": [0], "keep_trainable": "net.bias", "stages": ["test", "predict"]}
RANK_OPTIONS = {"ordered": True, "stop_at_shortest": True, "find_unused_parameters": False}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Scored(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)
        self.error = metrics.RelativeL2Error()
        self.norms = torch.nn.ModuleList(metrics.ResidualNorm(p) for p in (2, 1.5, float("inf")))
        for metric in (self.error, *self.norms):
            metric.persistent(True)

    def test_step(self, x):
        self.error.update(x, torch.tensor([[3.0, 4.0]]))
        for norm in self.norms:
            norm.update(x)

    def predict_step(self, batch):
        return [tensor.requires_grad for tensor in (*batch, self.net.weight, self.net.bias)]


def parameters(function):
    return [
        [name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def signatures():
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"lightning_inputgrad{suffix}")
        for name in module.__all__:
            value = getattr(module, name)
            if value is not ig.RankSyncError:
                found[f"{module.__name__}:{name}"] = parameters(value.__init__ if inspect.isclass(value) else value)
    for name in metrics.__all__:
        found[f"lightning_inputgrad.metrics:{name}.update"] = parameters(getattr(metrics, name).update)
    return found


def config(strategy_options):
    strategy = {
        "class_path": "lightning_inputgrad.pytorch_lightning.InputGradDDPStrategy",
        "init_args": strategy_options,
    }
    callback = {"class_path": "lightning_inputgrad.InputGradCallback", "init_args": OPTIONS}
    arguments = {
        "trainer": {"accelerator": "cpu", "devices": 2, "strategy": strategy, "callbacks": [callback], **QUIET}
    }
    cli = LightningCLI(Scored, args={"seed_everything": 0, **arguments}, run=False, save_config_callback=None)
    return cli.parser.dump(cli.config, skip_none=False)


def write(folder):
    folder.mkdir()
    model, trainer = Scored(), pl.Trainer(accelerator="cpu", **QUIET)
    trainer.test(model, DataLoader(torch.tensor([[3.0, 5.0]])), verbose=False)
    trainer.save_checkpoint(folder / "metrics.ckpt")

    objects = {
        "callback": ig.InputGradCallback(**OPTIONS),
        "derivatives": ops.derivatives(lambda p: p[:, :1] ** 3 * p[:, 1:], torch.tensor([[2.0, 5.0]])),
        "error": ig.RankSyncError("Rank 1 failed"),
        "metrics": [model.error, *model.norms],
        "functions": [ig.input_grad_mode, *(getattr(ops, name) for name in ops.__all__)],
    }
    remote = importlib.import_module("lightning_inputgrad.remote")
    objects["functions"] += [getattr(remote, name) for name in remote.__all__]
    for package in ("lightning", "pytorch_lightning"):
        kind = importlib.import_module(f"lightning_inputgrad.{package}").InputGradDDPStrategy
        objects[f"strategy_{package}"] = kind(**OPTIONS, exact_sharding=False, sync_timeout=timedelta(minutes=2))
        objects[f"ordered_{package}"] = kind(**OPTIONS, **RANK_OPTIONS)
    for name, value in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    (folder / "config.yaml").write_text(config({"sync_timeout": "0:02:00", "exact_sharding": False}))
    (folder / "ordered.yaml").write_text(config(RANK_OPTIONS))

    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(Path(sys.argv.pop()))
