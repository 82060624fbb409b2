"""Guards and restores of several ranks that ordinary programs never reach."""

import gc
import multiprocessing

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from tests.support.models import loader, module, points, trainer, weights
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def _unfrozen_by_a_hook(rank):
    model = module(
        pl,
        step=lambda self, x: self.net(x).sum().backward(),
        on_validation_start=lambda self: self.net.requires_grad_() and None,
    )
    ddp_trainer(strategy={"static_graph": True}).fit(model, loader(4), loader(4))


def test_static_graph_refuses_a_backward_pass_into_an_unfrozen_parameter():
    assert all("`static_graph=True`" in error.message for error in attempt(_unfrozen_by_a_hook, 2))


class EpochBatches:
    """Each epoch has batches of its own."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([[2 * self.epoch], [2 * self.epoch + 1]])


def _by_epoch(rank):
    seen, data = [], DataLoader(range(6), batch_sampler=EpochBatches())
    model = module(pl, step=lambda self, x: seen.append(x.item()))
    ddp_trainer(max_epochs=3, num_sanity_val_steps=0).fit(model, loader(4), data)
    return seen


def test_set_epoch_reaches_a_batch_sampler():
    assert on_ranks(_by_epoch, 2) == [[0, 2, 4], [1, 3, 5]]


def _fetches_for_itself(rank):
    def test_step(self, dataloader_iter):
        next(dataloader_iter)

    ddp_trainer(strategy={"ordered": True}).test(module(pl, test_step=test_step), loader(6, 1))


def test_ordered_refuses_a_step_that_fetches_for_itself():
    assert all("`dataloader_iter`" in error.message for error in attempt(_fetches_for_itself, 2, deadline=30))


class Polyak(torch.optim.Optimizer):
    """Its step length follows the loss."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss = closure().item()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.05 * loss * parameter.grad


def _own_optimizer(rank, alone=False):
    model = module(pl, configure_optimizers=lambda self: Polyak(self.parameters()))
    (trainer(pl) if alone else ddp_trainer()).fit(model, DataLoader(points(8), 8))
    return weights(model)


def test_an_optimizer_from_outside_torch_sees_the_mean_loss():
    assert_close(on_ranks(_own_optimizer, 2), [_own_optimizer(0, alone=True)] * 2)


def _buffers(rank):
    def before_validation(self):
        for buffer in self.buffers():
            buffer.fill_(10 * rank)

    def step(self, x):
        seen.update({name: buffer.item() for name, buffer in self.named_buffers()})
        self.written += 1

    seen, model = {}, module(pl, step=step, on_train_batch_end=lambda self, *_: before_validation(self))
    for name in ("read", "written", "ignored"):
        model.register_buffer(name, torch.zeros(()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["ignored"])
    ddp_trainer(num_sanity_val_steps=0).fit(model, loader(4), loader(4))
    return seen, {name: buffer.item() for name, buffer in model.named_buffers()}


def test_written_buffers_stay_and_ignored_ones_are_not_lent():
    seen, afterwards = on_ranks(_buffers, 2)[1]
    assert seen == {"read": 0, "written": 0, "ignored": 10}
    assert afterwards == {"read": 10, "written": 1, "ignored": 10}


def _own_group(rank):
    def setup(self, stage):
        groups = [dist.new_group([0, 1]), dist.new_group([2])]
        self.total = SumMetric(process_group=groups[rank // 2])

    totals = []
    model = module(
        pl,
        step=lambda self, x: self.total.update(10.0**rank),
        setup=setup,
        on_test_epoch_end=lambda self: totals.append(self.total.compute().item()),
    )
    ddp_trainer().test(model, loader(3, 1), verbose=False)
    return totals


def test_a_metric_syncs_within_its_own_process_group():
    assert on_ranks(_own_group, 3) == [[pytest.approx(11)], [pytest.approx(11)], [pytest.approx(100)]]


def _persistent(rank):
    gc.disable()
    lightning, totals = ddp_trainer(max_epochs=2), []
    data = DataLoader(torch.arange(5.0), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    model = module(
        pl,
        step=lambda self, x: self.log("total", x.sum(), reduce_fx="sum"),
        on_train_epoch_end=lambda self: totals.append(self.trainer.callback_metrics["total"].item()),
    )
    lightning.fit(model, loader(4), data)
    return totals, len(multiprocessing.active_children())


def test_persistent_workers_serve_each_run_and_end_with_the_call():
    assert on_ranks(_persistent, 2) == [([10, 10], 0)] * 2
