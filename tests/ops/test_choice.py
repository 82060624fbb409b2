"""Which engine the shipped thresholds choose."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops import _dispatch
from lightning_inputgrad.ops._forward.kernel import library
from tests.ops.oracle import d, on_engines, rows, stock_laplacian

pytestmark = on_engines("shipped")


def network(inputs, width, outputs=1, activation=nn.Tanh):
    return nn.Sequential(
        nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


def engines_of(call, count):
    """One letter for each call: autograd, replay or kernel."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        tries_forward = _dispatch.Call.tries_forward
        patch.setattr(_dispatch.Call, "tries_forward", lambda self, x: calls.append(self) or tries_forward(self, x))
        for _ in range(count):
            call()
    return "".join(call.engine[0] for call in calls)


class LogGamma(nn.Module):
    """The kernel has no such function."""

    def forward(self, x):
        return (x + 5).lgamma()


def burgers_terms(net, x):
    return ops.partials(net, x, ["", "t", "xx"], names="xt")


def second_derivative(net, x):
    return d(d(ops.taylor(net, x.requires_grad_(), 2)[:, 0], x), x)


@pytest.mark.parametrize(
    ("operator", "sizes", "count", "expected"),
    [
        (ops.laplacian, (2, 32), 256, "aakk"),
        (ops.laplacian, (2, 32), 20_000, "rrkk"),
        (partial(ops.laplacian, fused=True), (2, 32), 256, "kk"),
        (ops.laplacian, (2, 32, 1, LogGamma), 256, "aarr"),
        (ops.laplacian, (2, 32, 40, LogGamma), 100, "arrr"),
        (ops.laplacian, (3, 512), 256, "aarr"),
        (ops.laplacian, (3, 256, 1, LogGamma), 512, "aarr"),
        (ops.jacobian, (16, 64), 1000, "aaaa"),
        (burgers_terms, (2, 20, 1, LogGamma), 40_000, "aaaa"),
        (burgers_terms, (2, 20, 1, nn.Sigmoid), 40_000, "rr"),
        (second_derivative, (2, 20), 128, "aaaa"),
        (second_derivative, (2, 64), 2000, "aakk"),
        (second_derivative, (1, 32, 40, LogGamma), 100, "arrr"),
    ],
)
def test_a_loop(operator, sizes, count, expected):
    if "k" in expected and library.load(torch.float32) is None:
        pytest.skip("not run: needs a C++ compiler")
    net, x = network(*sizes), torch.rand(count, sizes[0])
    assert engines_of(lambda: operator(net, x), len(expected)) == expected


def test_small_calls_do_not_slow_a_large_one():
    net = network(3, 32, activation=LogGamma).requires_grad_(False)
    assert engines_of(lambda: ops.jacobian(net, torch.rand(20, 3)), 6) == "a" * 6
    assert engines_of(lambda: ops.laplacian(net, torch.rand(50_000, 3)), 1) == "r"


def test_divergence_of_many_columns_goes_forward_on_few_rows():
    x = rows(32, 300)
    assert engines_of(lambda: assert_close(ops.divergence(torch.sin, x), x.cos().sum(1)), 1) == "r"


def test_a_function_that_keeps_falling_back_is_seldom_recorded():
    net, calls = network(3, 4).double(), []
    for _ in range(100):
        got = ops.laplacian(lambda x: calls.append(1) or net(x).cummax(1).values, rows(200))
    assert_close(got, stock_laplacian(net, rows(200)))
    assert len(calls) < 120


def test_training_repeats_bit_for_bit():
    def trained():
        torch.manual_seed(0)
        net = network(2, 16)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            (ops.laplacian(net, torch.rand(100, 2)) - 1).square().mean().backward()
            optimizer.step()
        return list(net.parameters())

    assert_close(trained(), trained(), rtol=0, atol=0)
