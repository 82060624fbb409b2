"""Under DDP, evaluation never hangs training and never changes it."""

import importlib

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_inputgrad as ig
from tests.support.models import (
    PACKAGES,
    Stream,
    Wave,
    loader,
    module,
    points,
    score,
    slope,
    trainer,
    true_slope,
    weights,
)
from tests.support.ranks import attempt, ddp_trainer, on_ranks


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 1))


def _fit_with_and_without_validation(rank, package, ours, counts, ddp_options, keep_trainable=()):
    lightning, seen, trained = importlib.import_module(package), [], []

    def attack(self, x):
        seen.append(self.net[1].running_mean.clone())
        self.net(x.requires_grad_()).sum().backward()

    for limit in (0, 1.0):
        options = {"keep_trainable": keep_trainable}
        strategy = ddp_options | options if ours else lightning.strategies.DDPStrategy(**ddp_options)
        callbacks = [] if ours else [ig.InputGradCallback(**options)]
        model = module(lightning, normed(), attack)
        fit = ddp_trainer(*callbacks, package=package, strategy=strategy, max_epochs=2, limit_val_batches=limit).fit
        torch.manual_seed(0)
        fit(model, loader(16, 4), DataLoader(Stream(points(counts[rank])), batch_size=2))
        trained.append(model.state_dict())
    return trained, seen


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("ours", [False, True], ids=["callback", "strategy"])
@pytest.mark.parametrize(
    ("counts", "ddp_options"),
    [((1, 6), {}), ((0, 3), {"static_graph": True}), ((5, 2), {"find_unused_parameters": True})],
)
def test_uneven_validation_leaves_training_bit_identical(package, ours, counts, ddp_options):
    outcomes = on_ranks(_fit_with_and_without_validation, 2, package, ours, counts, ddp_options)
    for (without, with_validation), _ in outcomes:
        assert_close(with_validation, without, rtol=0, atol=0)
    # Rank 1 scored the buffers of rank 0, which the checkpoint holds, and not its own.
    first, second = (trained[1]["net.1.running_mean"] for trained, _ in outcomes)
    assert torch.equal(outcomes[1][1][-1], first)
    assert not torch.equal(second, first)


@pytest.mark.parametrize("ours", [False, True], ids=["callback", "strategy"])
def test_backward_into_kept_parameters_leaves_training_bit_identical(ours):
    for trained, _ in on_ranks(_fit_with_and_without_validation, 2, PACKAGES[0], ours, (0, 4), {}, "net.3.*"):
        assert_close(*trained, rtol=0, atol=0)


@pytest.mark.parametrize("ours", [False, True], ids=["callback", "strategy"])
def test_keep_trainable_with_static_graph_is_refused_on_every_rank(ours):
    arguments = PACKAGES[0], ours, (2, 2), {"static_graph": True}, "net.3.*"
    for error in attempt(_fit_with_and_without_validation, 2, *arguments):
        assert "`keep_trainable` cannot be combined with `static_graph=True`" in error.message


def _predict_in_inference_mode(rank, ours):
    backend = {"process_group_backend": "cpu:gloo"}
    lightning = ddp_trainer(ig.InputGradCallback(), strategy=backend if ours else pl.strategies.DDPStrategy(**backend))
    return torch.cat(lightning.predict(module(pl, step=lambda self, x: slope(self.net, x)), loader(4)))


@pytest.mark.parametrize("ours", [False, True], ids=["callback", "both"])
def test_backend_that_gets_inference_mode(ours):
    assert_close(on_ranks(_predict_in_inference_mode, 2, ours), [true_slope(points(4))[rank::2] for rank in range(2)])


def _fit_on_slopes(rank, optimizer, make_trainer=ddp_trainer):
    torch.manual_seed(0)
    optimizers = {
        "sgd": lambda self: torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1),
        "lbfgs": lambda self: torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe"),
    }
    model = module(
        pl,
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)),
        training_step=lambda self, x, _: (score(self.net, x) - 1).square().mean(),
        configure_optimizers=optimizers[optimizer],
    )
    make_trainer(max_epochs=3, precision="64-true").fit(model, loader(8, 8))
    return weights(model)


@pytest.mark.parametrize("optimizer", ["sgd", "lbfgs"])
def test_loss_made_of_derivatives_trains_as_in_one_process(optimizer):
    alone = _fit_on_slopes(0, optimizer, lambda **options: trainer(pl, **options))
    assert_close(on_ranks(_fit_on_slopes, 2, optimizer), [alone, alone])


def _plain_ddp(rank, evaluate):
    dist.init_process_group("gloo")
    wrapper = DistributedDataParallel(normed())
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        wrapper(points(4, seed=2 * step + rank)).square().sum().backward()
        if evaluate and rank == 0:
            with ig.input_grad_mode(wrapper) as model:
                model(points(3).requires_grad_()).sum().backward()
        optimizer.step()
    return wrapper.state_dict()


def test_plain_ddp_can_evaluate_on_one_rank():
    assert_close(on_ranks(_plain_ddp, 2, True), on_ranks(_plain_ddp, 2, False), rtol=0, atol=0)


def _fabric(rank):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    net = Wave()
    net.register_buffer("broadcast_in_each_forward", torch.zeros(1))
    wrapper, result = fabric.setup(net), None
    if rank == 0:
        with ig.input_grad_mode(wrapper) as model:
            result = slope(model, points(3)).detach()
    fabric.backward(wrapper(points(1, seed=rank)).sum())
    return result, net.head.weight.grad


def test_fabric_can_evaluate_on_one_rank_and_still_averages_gradients():
    (result, first), (_, second) = on_ranks(_fabric, 2)
    assert_close(result, true_slope(points(3)))
    assert_close([first, second], [(points(1, seed=0).sin() + points(1, seed=1).sin()) / 2] * 2)


def _unused_in_training(rank, unfreeze):
    """Evaluation reaches a parameter that training leaves without a gradient."""
    model = module(pl, step=lambda self, x: (self.net(x.requires_grad_()) * self.spare).sum().backward())
    model.spare = nn.Parameter(torch.ones(()))
    model.on_validation_start = lambda: model.spare.requires_grad_() if unfreeze == "hook" else None
    strategy = {"keep_trainable": "spare"} if unfreeze == "option" else {}
    ddp_trainer(strategy=strategy, max_epochs=2).fit(model, loader(4), loader(4))
    return model.spare.item(), model.spare.grad


@pytest.mark.parametrize("unfreeze", ["option", "hook"])
def test_unfrozen_parameter_is_hidden_from_the_reducer(unfreeze):
    assert on_ranks(_unused_in_training, 2, unfreeze) == [(1, None)] * 2


def _fit_by_hand(rank, kind, make_trainer=ddp_trainer):
    def training_step(self, x, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward((score(self.net, x) - 1).square().mean())
        self.optimizers().step()

    def sharded(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        if not dist.is_initialized():
            return torch.optim.Adam(self.parameters(), lr=0.1)
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.1)

    torch.manual_seed(0)
    methods = {"training_step": training_step} if kind == "manual" else {"configure_optimizers": sharded}
    model = module(pl, nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), **methods)
    model.automatic_optimization = kind != "manual"
    lightning = make_trainer(ig.InputGradCallback(), max_epochs=3, precision="64-true", enable_checkpointing=True)
    lightning.fit(model, loader(8, 8), loader(5))
    return weights(model), lightning.callback_metrics["score"].item()


@pytest.mark.parametrize("kind", ["manual", "ZeroRedundancyOptimizer"])
def test_other_ways_to_optimise_equal_one_process(kind):
    alone = _fit_by_hand(0, kind, lambda *callbacks, **options: trainer(pl, *callbacks, **options))
    assert_close(on_ranks(_fit_by_hand, 2, kind), [alone] * 2, rtol=1e-6, atol=1e-9)


def _wrapper_on_a_device(rank):
    dist.init_process_group("gloo")
    wrapper = DistributedDataParallel(Wave())
    wrapper.module.to("meta")
    wrapper.device_type, wrapper.device_ids = "meta", [0]
    with ig.input_grad_mode(wrapper) as model:
        return model(points(3)).device.type, model(x=points(3)).device.type


def test_inputs_move_to_the_wrappers_device():
    assert on_ranks(_wrapper_on_a_device, 1) == [("meta", "meta")]


def _unfrozen_by_a_hook(rank):
    model = module(
        pl,
        step=lambda self, x: self.net(x).sum().backward(),
        on_validation_start=lambda self: self.net.requires_grad_() and None,
    )
    ddp_trainer(strategy={"static_graph": True}).fit(model, loader(4), loader(4))


def test_static_graph_refuses_a_backward_pass_into_an_unfrozen_parameter():
    assert all("`static_graph=True`" in error.message for error in attempt(_unfrozen_by_a_hook, 2))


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


class Reading(torch.optim.SGD):
    def step(self, closure):
        self.seen = closure()
        return self.seen


def _closure_results(rank):
    def training_step(self, x, index):
        for result in (torch.full([2], 1.0 * rank), torch.tensor(1.0 * rank), {"loss": rank}):
            assert self.optimizers().step(closure=lambda result=result: result) is result
            seen.append(self.optimizers().optimizer.seen)

    optimizers = lambda self: Reading(self.parameters(), lr=0.1)  # noqa: E731
    seen, model = [], module(pl, training_step=training_step, configure_optimizers=optimizers)
    model.automatic_optimization = False
    ddp_trainer(limit_val_batches=0).fit(model, loader(4))
    return seen[0].tolist(), seen[1].item(), seen[2]


def test_an_optimizer_gets_the_mean_of_a_loss_and_the_program_its_own_results():
    assert on_ranks(_closure_results, 2) == [([rank] * 2, 0.5, {"loss": rank}) for rank in range(2)]
