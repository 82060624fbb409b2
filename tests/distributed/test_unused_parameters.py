"""With no flag, DDP trains as one process does, whichever parameters the loss reaches."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from lightning_inputgrad import InputGradCallback, ops
from lightning_inputgrad._upstream import torch_private
from tests.support.models import loader, module, points, score, trainer, weights
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def routed(self, x, index):
    """Only the first rank's rows reach the spare layer, and only in every other batch."""
    rows = x[x[:, 1] == 0] if index % 2 else x[:0]
    return self.net(x).square().mean() + (self.spare(rows).sum() / len(x) if len(rows) else 0)


def toggled(self, x, index):
    for optimizer in self.optimizers():
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward((self.net(x) * self.spare(x)).square().mean())
        optimizer.step()
        self.untoggle_optimizer(optimizer)


STEPS = {
    "derivatives": lambda self, x, index: (score(self.net, x) - 1).square().mean(),
    "operator": lambda self, x, index: (ops.laplacian(self.net, x) + self.spare(x) - 1).square().mean(),
    "reentrant": lambda self, x, index: checkpoint(self.net[1:], self.net[0](x), use_reentrant=True).square().mean(),
    "later": lambda self, x, index: self.net(x).square().mean() + (self.spare(x).mean() if index < 2 else 0),
    "routed": routed,
    "accumulated": routed,
    "toggled": toggled,
}


def _trained(rank, ranks, strategy):
    def optimizers(self):
        groups = [self.net, self.spare] if name == "toggled" else [self]
        return [torch.optim.AdamW(group.parameters(), lr=0.05, weight_decay=0.5) for group in groups]

    found, rows = {}, points(16)
    rows[:, 1] = torch.arange(16) % 2
    for name, step in STEPS.items():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        model = module(pl, net, training_step=step, configure_optimizers=optimizers)
        model.spare, model.automatic_optimization = nn.Linear(2, 1), name != "toggled"
        net[2].bias.register_hook(lambda gradient: gradient * 1)
        data = DataLoader(rows, 4 // ranks, sampler=DistributedSampler(rows, ranks, rank, shuffle=False))
        options = {
            "precision": "64-true",
            "max_epochs": 2,
            "accumulate_grad_batches": 3 if name == "accumulated" else 1,
        }
        (ddp_trainer(strategy=strategy, **options) if ranks > 1 else trainer(pl, **options)).fit(model, data)
        found[name] = weights(model)
    return found


@pytest.mark.parametrize("strategy", [None, {"gradient_as_bucket_view": True}], ids=["callback", "strategy"])
def test_equals_one_process(strategy):
    assert_close(on_ranks(_trained, 2, 2, strategy), [_trained(0, 1, None)] * 2)


def _collectives_and_keys(rank, callbacks, step):
    counts = []
    for batches in (2, 6):
        model = module(pl, **{"training_step": step} if step else {})
        model.spare = nn.Linear(2, 1) if step else None
        with torch.profiler.profile() as profile:
            ddp_trainer(*callbacks, strategy="ddp").fit(model, DataLoader(torch.ones(2 * batches, 2) * rank))
        torch.distributed.barrier()
        counts.append(
            (
                sum(event.name.startswith("c10d::") for event in profile.events()),
                torch_private.default_store().num_keys(),
            )
        )
        torch.distributed.barrier()
    return [more - fewer for fewer, more in zip(*counts, strict=True)]


def test_a_loss_that_reaches_everything_pays_no_collective():
    ours, stock = (on_ranks(_collectives_and_keys, 2, callbacks, None) for callbacks in ([InputGradCallback()], []))
    assert ours == stock


def on_one_rank(self, x, index):
    return self.net(x).sum() + (self.spare(x).sum() if self.global_rank else 0)


def test_ranks_that_differ_leave_no_keys():
    assert [keys for _, keys in on_ranks(_collectives_and_keys, 2, [InputGradCallback()], on_one_rank)] == [0, 0]


def _given(rank):
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=False)
    ddp_trainer(InputGradCallback(), strategy=strategy).fit(module(pl, training_step=STEPS["derivatives"]), loader(8))


def test_a_flag_that_the_user_gave_holds():
    assert all("parameters that were not used" in error.message for error in attempt(_given, 2))


def _one_device(rank):
    model = module(pl, training_step=STEPS["derivatives"])
    ddp_trainer(limit_val_batches=0).fit(model, loader(8, 8))
    return weights(model)


def test_a_loss_of_derivatives_under_ddp_on_one_device():
    trainer(pl, limit_val_batches=0).fit(model := module(pl, training_step=STEPS["derivatives"]), loader(8, 8))
    assert_close(on_ranks(_one_device, 1), [weights(model)])


def _second_pass(rank, hook, strategy):
    def training_step(self, x, index):
        self.probe_loss = self.spare(x).square().mean()
        return self.net(x).square().mean()

    torch.manual_seed(0)
    model = module(pl, training_step=training_step, **{hook: lambda self, *_: self.probe_loss.backward()})
    model.spare = nn.Linear(2, 1)
    ddp_trainer(strategy=strategy, limit_val_batches=0, accumulate_grad_batches=2).fit(model, loader(16))
    return weights(model)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_after_backward"])
def test_a_further_backward_pass_into_another_head_trains_as_on_stock(hook):
    assert_close(on_ranks(_second_pass, 2, hook, None), on_ranks(_second_pass, 2, hook, "ddp"))


def _swaps_its_head(rank):
    def swap(self):
        self.net.head = nn.Linear(2, 1)
        self.trainer.optimizers[0].add_param_group({"params": self.net.head.parameters()})

    ddp_trainer(limit_val_batches=0).fit(module(pl, on_train_start=swap), loader(8))


def test_a_head_that_ddp_does_not_know_raises_on_every_rank():
    assert all("'net.head.weight'" in error.message for error in attempt(_swaps_its_head, 2))
