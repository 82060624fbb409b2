"""``taylor`` against the unchanged program."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel.backend import Kernel
from lightning_inputgrad.ops._forward.replay import Replay
from tests.ops.oracle import ROWS, fallbacks, forward_only, on_engines, rows
from tests.support.models import module, weights
from tests.support.ranks import ddp_trainer, on_ranks

pytestmark = on_engines("tape", "kernel")


def mlp(inputs=2, outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def d(y, x, create_graph=True):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=create_graph, retain_graph=True)[0]


def on_columns(call, net, x):
    x, t = x[:, :1], x[:, 1:]
    u, v = call(lambda x, t: net(torch.cat([x, t], 1)).split(1, 1), (x, t))
    return d(u, t) + v * d(d(u, x), x) + d(x * t * d(u * v, x), t)


def on_one_tensor(call, net, x):
    u = call(net, x)
    return d(d(u[:, 0], x)[:, 0], x)[:, :1] + u[:, 1:] * d(u[:, 1], x)


def with_a_coefficient_from_outside(call, net, x):
    coefficient = x.sin()
    return d(d(call(lambda x: coefficient * net(x), x), x)[:, 0], x)


def with_an_unmarked_argument(call, net, x):
    x, t = x[:, 0], x[:, 1].detach()
    return d(d(call(lambda x, t: net(torch.stack([x, t], 1))[:, 0], (x, t)), x), x)


def complex_wave(call, net, x):
    psi = call(lambda x: torch.exp(1j * net(x)), x)
    return d(d(psi.real, x)[:, 0], x) + d((psi * psi).imag, x)


def changed_in_place(call, net, x):
    u = call(net, x)
    u *= x
    return d(d(u, x), x)


def on_a_grid(call, net, x):
    x = x.view(2, -1, 2)
    return d(d(call(net, x)[..., 0], x)[..., 1], x)


def by_a_weight_in_between(call, net, x):
    slope = d(call(net, x), x)
    return slope * d(slope, net[0].bias).sum() if net[0].bias.requires_grad else slope


def with_ops_grad(call, net, x):
    return ops.grad(ops.grad(call(net, x), x)[:, 0], x)


RESIDUALS = [
    *(on_columns, on_one_tensor, with_a_coefficient_from_outside, with_an_unmarked_argument, complex_wave),
    *(changed_in_place, on_a_grid, by_a_weight_in_between, with_ops_grad),
]


@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("wanted", [2, [(0,)]], ids=["enough", "too few"])
@pytest.mark.parametrize(("count", "trainable"), [(2, True), (ROWS, True), (ROWS, False)])
def test_values_and_gradients_are_unchanged(residual, wanted, count, trainable):
    def run(call):
        net, x = mlp().requires_grad_(trainable), rows(count, 2).requires_grad_()
        result = residual(call, net, x)
        result.square().mean().backward()
        return result, [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in (x, *net.parameters())]

    with forward_only() if count == ROWS else nullcontext():
        got = run(lambda fn, x: ops.taylor(fn, x, wanted))
    assert_close(got, run(lambda fn, x: fn(*x) if isinstance(x, tuple) else fn(x)))


@pytest.mark.parametrize(("residual", "wanted"), [(on_columns, ["xx", "xt"]), (on_one_tensor, ["xx"])])
def test_named_derivatives_need_no_backward_pass(residual, wanted, monkeypatch):
    for name in ("backward", "recorded"):
        monkeypatch.setattr(Replay, name, None)
    monkeypatch.setattr(Kernel, "backward", None)
    with forward_only():
        got = residual(lambda fn, x: ops.taylor(fn, x, wanted, "xt"), mlp(), rows(columns=2).requires_grad_())
    assert got.requires_grad


def test_without_a_graph_or_with_a_huge_table_it_is_the_plain_call():
    net, x = mlp(40, 1), rows(columns=40)
    with torch.no_grad():
        assert not ops.taylor(net, x.clone().requires_grad_(), 2).requires_grad
    assert_close(ops.taylor(net, x, 2), net(x))
    with fallbacks() as reasons:
        assert_close(d(ops.taylor(net, x.requires_grad_(), 4), x), d(net(x), x))
    assert "too large" in reasons[0]


def test_the_graph_is_freed_without_the_garbage_collector():
    net, x = mlp(), rows(columns=2).requires_grad_()
    gc.disable()
    try:
        with forward_only():
            u = ops.taylor(net, x, 2)
        entries = list(map(weakref.ref, u.grad_fn.table.entries.values()))
        work = weakref.ref(entries[0]().grad_fn.work)
        d(d(u, x), x).sum().backward()
        del u
        assert [reference() for reference in (*entries, work)] == [None] * 7
    finally:
        gc.enable()


class Labelled(torch.Tensor):
    pass


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tensor_subclass_keeps_its_class_and_labels(factor):
    def fn(x):
        u = net(x) * (factor if isinstance(x, Labelled) else 1)
        u.labels = "uv"
        return u

    net, x = mlp(), rows(columns=2).as_subclass(Labelled).requires_grad_()
    with fallbacks() as reasons:
        u = ops.taylor(fn, x, 2)
    assert (type(u), u.labels, bool(reasons)) == (Labelled, "uv", factor != 1)
    assert_close(d(d(u, x), x), d(d(fn(x), x), x))


def _trained(rank, fast):
    def residual(self, x):
        call = (lambda fn, x: ops.taylor(fn, x, 2)) if fast else (lambda fn, x: fn(*x))
        return on_columns(call, self.net, x.requires_grad_()).square().mean()

    model = module(
        pl,
        mlp(),
        step=lambda self, x: self.log("residual", residual(self, x)),
        training_step=lambda self, x, _: residual(self, x),
        configure_optimizers=lambda self: torch.optim.LBFGS(
            self.parameters(), max_iter=3, line_search_fn="strong_wolfe"
        ),
    )
    lightning, data = ddp_trainer(precision="64-true", max_epochs=2), DataLoader(rows(4000, 2), 2000)
    with fallbacks() as reasons:
        lightning.fit(model, data, data)
    return weights(model), lightning.callback_metrics["residual"], len(reasons) <= 4  # the first two calls in each mode


def test_under_ddp_with_lbfgs_and_validation():
    assert_close(on_ranks(_trained, 2, True), on_ranks(_trained, 2, False))


def test_the_second_run_for_a_subclass_draws_no_random_number():
    def draws(call):
        torch.manual_seed(0)
        u = call(lambda x: (x + torch.rand(2)).sin(), rows(columns=2).as_subclass(Labelled).requires_grad_())
        return u, torch.rand(())

    with forward_only():
        assert_close(draws(lambda fn, x: ops.taylor(fn, x, 2)), draws(lambda fn, x: fn(x)))
