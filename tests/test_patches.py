"""The manual's table of what the plugin changes lists all that an evaluation changes in torch and in Lightning."""

import re
import sys
import warnings
from types import ModuleType

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import optimizer as torch_optimizer

from lightning_inputgrad import InputGradCallback
from tests.support.commands import ROOT
from tests.support.models import loader, module
from tests.support.ranks import ddp_trainer, on_ranks

LIBRARIES = ("torch", "torchmetrics", "pytorch_lightning", "lightning_fabric", "lightning")
SETTINGS = {
    "mha.fastpath": torch.backends.mha.get_fastpath_enabled,
    "flash_sdp": torch.backends.cuda.flash_sdp_enabled,
    "mem_efficient_sdp": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math_sdp": torch.backends.cuda.math_sdp_enabled,
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "register_module_forward_hook": lambda: len(torch_module._global_forward_hooks),
    "register_module_forward_pre_hook": lambda: len(torch_module._global_forward_pre_hooks),
    "register_optimizer_step_pre_hook": lambda: len(torch_optimizer._global_optimizer_pre_hooks),
    "warnings.filters": lambda: any("global hooks" in str(entry) for entry in warnings.filters),
}


def snapshot():
    """The functions and properties of each module of those libraries and of each class in one, and the settings."""
    modules = [value for name, value in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES]
    classes = {
        id(value): value
        for owner in modules
        for value in list(vars(owner).values())
        if type(value) is not ModuleType and issubclass(type(value), type)
    }
    found = {name: read() for name, read in SETTINGS.items()}
    for owner in (*modules, *classes.values()):
        for name, value in list(vars(owner).items()):
            if callable(value) or type(value) is property:
                found[id(owner), f"{getattr(owner, '__name__', '').rpartition('.')[2]}.{name}"] = id(value)
    return found


def _changed(rank):
    """In a step that does all that makes the plugin patch something, on shards of unequal length."""
    seen = []

    def step(self, x):
        with torch.enable_grad():
            self.net(x)
            seen.append(snapshot())

    model = module(pl, nn.Linear(2, 1), step)
    model.scripted = torch.jit.script(nn.LSTM(2, 2))
    torch.backends.cuda.enable_math_sdp(False)
    lightning = ddp_trainer(InputGradCallback())
    lightning.test(model, loader(3, 1), verbose=False)
    before = snapshot()
    lightning.test(model, loader(3, 1), verbose=False)
    assert snapshot() == before
    changed = [key for key, value in seen[-1].items() if before.get(key) != value]
    return {key if isinstance(key, str) else key[1] for key in changed}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases lack some of the names")
def test_the_table_lists_each_change_and_no_other():
    page = (ROOT / "docs/changes.md").read_text()
    table = page.partition("## For the whole process")[2].partition("\n## ")[0]
    listed = {
        name for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for name in re.findall(r"`(.*?)`", cell)
    }
    assert on_ranks(_changed, 2)[0] == listed
