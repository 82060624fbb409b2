"""What surrounds a call is as with autograd: hooks, generators, attributes, later writes and Fabric."""

import math
import random

import numpy as np
import pytest
import torch
from lightning_fabric import Fabric
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from tests.ops.oracle import (
    COUNTS,
    ROWS,
    d,
    fallbacks,
    forward_only,
    mlp,
    on_engines,
    rows,
    stock_laplacian,
    with_gradients,
)

pytestmark = on_engines("tape", "kernel")


@COUNTS
def test_hooks_run_only_for_parameters_that_get_a_gradient(count):
    net, called = mlp(), []
    hooks = {
        name: lambda gradient, name=name: called.append(name) or 2 * gradient for name, _ in net.named_parameters()
    }
    for name, parameter in net.named_parameters():
        parameter.register_hook(hooks[name])
    ops.laplacian(net, rows(count)).sum().backward()
    assert sorted(called) == ["0.bias", "0.weight", "2.weight"]
    assert list(net[2].bias._backward_hooks.values()) == [hooks["2.bias"]]


def test_every_generator_is_drawn_from_once_after_a_fallback():
    generator = torch.Generator()

    def fn(x):
        noise = torch.rand(3, generator=generator) + torch.rand(3) + np.random.rand() + random.random()
        return (x + noise).sin().cummax(1).values

    values = []
    for call in (lambda: ops.derivatives(fn, rows()).value, lambda: fn(rows())):
        for seed in (generator.manual_seed, torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        values.append(call())
    assert_close(*values)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_pass_uses_the_tensors_as_fn_saw_them(create_graph):
    def gradient(laplacian):
        net, x, shift = mlp(), rows(), rows(ROWS * 5000, 1).view(ROWS, -1)
        loss = laplacian(lambda x: net(x + (x[:, :1] + shift).mean(1, keepdim=True)), x).square().mean()
        with torch.no_grad():
            for tensor in (x, shift, net[0].bias, net[2].bias):
                tensor.add_(1)
        return torch.autograd.grad(loss, net[0].weight, create_graph=create_graph)

    with forward_only():
        assert_close(gradient(ops.laplacian), gradient(stock_laplacian))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_under_fabric(precision):
    fabric, net, reference, x = (
        Fabric(accelerator="cpu", devices=1, precision=precision),
        mlp().float(),
        mlp().float(),
        rows().float(),
    )
    wrapped = fabric.setup(net)
    with fallbacks() as reasons:
        fabric.backward(ops.laplacian(wrapped, x).square().mean() + 0 * ops.grad(wrapped(x.requires_grad_()), x).sum())
    stock_laplacian(reference, x).square().mean().backward()
    assert_close(net[0].weight.grad, reference[0].weight.grad, rtol=0.1, atol=1e-3)
    assert precision != "32-true" or not reasons
    if precision != "32-true" and hasattr(type(wrapped), torch_private.FABRIC_BACKWARD_GUARD):
        ops.laplacian(wrapped, x)
        with pytest.raises(RuntimeError, match=r"fabric\.backward"):  # its guard is back
            wrapped(x).sum().backward()


def test_a_weight_that_fn_gives_other_data_counts_as_it_was_used():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))

    def fn(x):
        weight.data = torch.ones_like(weight)
        result = (x + weight).sin()
        weight.data = 2 * weight.detach()
        return result

    assert_close(ops.laplacian(fn, rows()), -(rows() + 1).sin())


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    table = nn.Embedding(2, 3, padding_idx=0).double()
    ops.laplacian(lambda x: (x * (1 + table((x[:, 0] > 0).long()))).sin(), rows()).sum().backward()
    assert table.weight.grad.any(1).tolist() == [False, True]


def test_left_over_memory_is_no_reason_to_fall_back():
    def fn(x):
        out = torch.empty(len(x), 3, dtype=x.dtype)
        out[:, :1], out[:, 1:] = x[:, :1].sin(), x[:, 1:].sin()
        return out

    torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
    try:
        with forward_only():
            assert_close(ops.laplacian(fn, rows()), -rows().sin())
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_write_to_a_complex_tensor_shows_in_its_conjugate():
    def fn(x):
        wave = torch.exp(1j * x) + 0
        conjugate = wave.conj()
        wave.mul_(2)
        return conjugate.imag

    assert_close(ops.laplacian(fn, rows()), 2 * rows().sin())


class Annealed(nn.Module):
    """Counts its calls, and then does what no recording follows."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.net, self.log = kind, mlp(), []
        if kind == "buffer":
            self.register_buffer("calls", torch.zeros(()))
        else:
            self.calls = {"number": 0, "tensor": torch.zeros(())}[kind]

    def forward(self, x):
        self.calls = self.calls + 1
        self.log.append(len(x))
        return self.net(x * self.calls).cummax(1).values


@pytest.mark.parametrize("kind", ["buffer", "tensor", "number"])
def test_a_dropped_recording_sets_nothing_on_the_model(kind):
    model, reference = Annealed(kind), Annealed(kind)
    for _ in range(5):
        assert_close(ops.laplacian(model, rows()), stock_partial_sum(reference, rows()))
    assert (model.calls, model.log) == (5, [ROWS] * 5)


class SwitchedByHand(nn.Module):
    """Does what no recording follows while something is switched, without a ``with`` that would switch it back."""

    def __init__(self, switch):
        super().__init__()
        self.switch, self.net, self.is_followed = switch, mlp(), False

    def forward(self, x):
        y = self.net(x) + torch.tensor(0.1) * x[:, :1] ** 2
        read, write, other = {
            "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled, False),
            "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
            "mode": (lambda: self.net.training, self.net.train, False),
            "flags": (lambda: self.net[0].weight.requires_grad, self.net.requires_grad_, False),
        }[self.switch]
        before = read()
        write(other)
        scale = 1 if self.is_followed else x.cummax(1).values.sign()[:, :1]
        write(before)
        return y * scale


@pytest.mark.parametrize("earlier_calls", [0, 3])
@pytest.mark.parametrize("switch", ["grad mode", "dtype", "mode", "flags"])
def test_a_dropped_recording_leaves_nothing_switched(switch, earlier_calls):
    model = SwitchedByHand(switch)
    model.is_followed = True
    with forward_only():
        for _ in range(earlier_calls):
            ops.laplacian(model, rows())
    model.is_followed = False
    expected = stock_partial_sum(model, rows())
    try:
        result = ops.laplacian(model, rows())
        assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (True, torch.float32)
    finally:
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)
    assert_close(result, expected, rtol=1e-10, atol=1e-10)
    assert model.net.training
    assert all(parameter.requires_grad for parameter in model.parameters())


def stock_partial_sum(fn, x):
    """The Laplacian from one call of ``fn``."""
    y = fn(x.requires_grad_())
    return torch.stack([sum(d(d(column, x)[:, dim], x)[:, dim] for dim in range(3)) for column in y.T], 1)


def test_a_buffer_of_a_model_that_we_cannot_see_is_assigned_once():
    hidden = {"model": Annealed("buffer")}
    ops.laplacian(lambda x: hidden["model"](x), rows())
    assert hidden["model"].calls == 1


def test_numpy_is_put_back_when_a_loop_meets_nan():
    def draws(call):
        np.random.seed(0)
        for x in [rows()] * 3 + [rows() * math.nan]:
            call(lambda x: net(x * np.random.rand()), x)
        return np.random.rand()

    net = mlp()
    assert draws(ops.laplacian) == draws(lambda fn, x: fn(x))


@COUNTS
@pytest.mark.parametrize(
    "derivative",
    [ops.laplacian, ops.jacobian, lambda fn, x: ops.grad(fn(x.requires_grad_()), x)],
    ids=["laplacian", "jacobian", "grad"],
)
def test_a_computed_offset_is_not_visited(derivative, count):
    net, level, seen = mlp(), torch.ones(3, dtype=torch.float64, requires_grad=True), []
    offset = level.exp()
    offset.register_hook(seen.append)
    derivative(lambda x: net(x) + offset, rows(count)).square().sum().backward()
    assert (seen, level.grad) == ([], None)
    offset.sum().backward()  # its graph is still there
    assert_close(level.grad, offset.detach())


@COUNTS
def test_noise_follows_the_layout_of_each_argument(count):
    x, t = rows(3, count).T, rows(count, 1)

    def fn(x, t):
        return (x + torch.randn_like(x)).sin() * t

    torch.manual_seed(0)
    expected = fn(x, t)
    torch.manual_seed(0)
    assert_close(ops.derivatives(fn, (x, t)).value, expected)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[:, 3:], lambda w: w[:1].expand(600, -1)])
def test_weight_too_large_to_copy(view):
    net = nn.ModuleList([nn.Linear(3, 600), nn.Linear(600, 600, bias=False)]).double()

    def fn(x):
        return (net[0](x).tanh() @ view(net[1].weight)).mean(1, True)

    with forward_only():
        assert_close(*(with_gradients(laplacian(fn, rows(40)), net) for laplacian in (ops.laplacian, stock_laplacian)))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_frozen_torchscript_module(is_wrapped):
    frozen = torch.jit.freeze(torch.jit.script(mlp().eval()))
    assert_close(ops.laplacian(nn.Sequential(frozen) if is_wrapped else frozen, rows()), stock_laplacian(mlp(), rows()))
