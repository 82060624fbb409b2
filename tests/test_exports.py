"""Hooks that export or cast the model."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import InputGradCallback
from tests.support.models import Wave, flags, loader, module, points, trainer, weights

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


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
