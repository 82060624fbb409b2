"""The operators in a process of their own, where no other test has touched the device."""

import pytest
import torch
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.gpu.test_ranks import mlp
from tests.ops.oracle import fallbacks, stock_laplacian, stock_partial
from tests.ops.test_gpu import never_waiting
from tests.support.gpus import on_gpus

pytestmark = pytest.mark.gpu


def _operators(rank):
    net, x = mlp(6).double().cuda(), torch.randn(1000, 6, dtype=torch.float64, device="cuda")
    calls = {
        lambda: ops.laplacian(net, x): stock_laplacian(net, x),
        lambda: sum(ops.partials(net, x, [(0, 0, 0), (1, 1), (2, 2), (3, 3), (4, 4), (5, 5)])): (
            stock_partial(net, x, (0, 0, 0)) + sum(stock_partial(net, x, (dim, dim)) for dim in range(1, 6))
        ),
    }
    for call, expected in calls.items():
        with fallbacks() as reasons, never_waiting():
            got = call()
            slopes = torch.autograd.grad(got.square().mean(), net[0].weight)
            with torch.no_grad():
                evaluated = call()
        assert reasons == []
        assert_close((got, evaluated), (expected, expected))
        assert_close(slopes, torch.autograd.grad(expected.square().mean(), net[0].weight))


def test_forward_path_is_right_and_never_waits():
    on_gpus(_operators, 1)


def _noise_from_the_host(rank):
    def fn(x):  # `cummax` has no rule, so autograd takes over after the draw
        return (x + torch.randn(2).to(x.device)).sin().cummax(1).values

    x, values = torch.rand(4096, 2, device="cuda"), []
    for call in (lambda: ops.partials(fn, x, [(), (0, 0)])[0], lambda: fn(x)):
        torch.manual_seed(0)
        values.append(call().cpu())
    return values


def test_fallback_draws_what_stock_torch_draws_on_the_host():
    assert_close(*on_gpus(_noise_from_the_host, 1)[0])


def _conjugates(rank):
    x = torch.rand(4, 2, device="cuda")
    assert_close(ops.laplacian(lambda x: (1j * x).exp(), x), -(1j * x).exp())


def test_complex_results():
    on_gpus(_conjugates, 1)
