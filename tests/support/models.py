"""A model whose input derivative has a closed form, and ways to put it in a Trainer."""

from importlib.util import find_spec

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

PACKAGES = ["pytorch_lightning", *(["lightning.pytorch"] if find_spec("lightning") else [])]
# PyTorch Geometric 2.8 cannot be imported without TorchScript, which torch 2.16 lacks.
GEOMETRIC_IMPORTS = hasattr(torch.jit, "script")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
WEIGHT = torch.tensor([[1.5, -0.5]])


class Wave(nn.Module):
    """``WEIGHT . sin(x) + 0.25``."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)
        self.head.load_state_dict({"weight": WEIGHT, "bias": torch.tensor([0.25])})

    def forward(self, x):
        return self.head(x.sin())


def true_slope(x):
    return WEIGHT.to(x) * x.detach().cos()


def true_score(x):
    return true_slope(x).square().sum(1)


def slope(net, x):
    """As users write it."""
    x = x.requires_grad_(True)
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]


def score(net, x):
    return slope(net, x).square().sum(1)


def points(count, seed=0):
    return torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))


def loader(count=5, batch_size=2, seed=0, **options):
    return DataLoader(points(count, seed), batch_size=batch_size, **options)


def as_batches(*batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def module(pl, net=None, step=None, **methods):
    """A LightningModule that calls ``step(self, batch)`` in all three evaluation stages."""

    def log_score(self, x):
        scores = score(self.net, x)
        if not self.trainer.predicting:
            self.log("score", scores.mean(), batch_size=len(x))
        return scores

    def evaluate(self, batch, batch_idx, dataloader_idx=0):
        return (step or log_score)(self, batch)

    defaults = {
        "training_step": lambda self, x, batch_idx: (self.net(x) - 1).square().mean(),
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), lr=0.1),
        **dict.fromkeys(["validation_step", "test_step", "predict_step"], evaluate),
    }
    result = type("Model", (pl.LightningModule,), defaults | methods)()
    result.net = Wave() if net is None else net
    return result


def callback(pl, **hooks):
    return type("Hooks", (pl.Callback,), hooks)()


def trainer(pl, *callbacks, **options):
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, **QUIET}
    return pl.Trainer(callbacks=list(callbacks), **defaults | options)


def evaluate(trainer, stage, model, data):
    if stage == "fit":
        return trainer.fit(model, loader(4), data)
    return getattr(trainer, stage)(model, data, **({} if stage == "predict" else {"verbose": False}))


def flags(model):
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
