"""The quicker routes that the forward path takes on a CPU."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward import chunks, tanh
from tests.ops.oracle import forward_only, rows, stock_laplacian


def mlp(inputs=3, width=40):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 17), nn.Tanh(), nn.Linear(17, 2))


def check_against_float64(net, x, wrap=lambda net: net, **options):
    def with_gradients(laplacian, net, x):
        result = laplacian(wrap(net), x.requires_grad_())
        leaves = [x, *(own for own in net.parameters() if own.requires_grad)]
        return [own.float() for own in (result, *torch.autograd.grad(result.mean(), leaves, materialize_grads=True))]

    expected = with_gradients(stock_laplacian, copy.deepcopy(net).double(), x)
    x = x.detach().float()
    assert_close(ops.laplacian(wrap(net), x, create_graph=False, **options), expected[0], rtol=1e-5, atol=5e-7)
    got = with_gradients(lambda *args: ops.laplacian(*args, **options), net, x)
    assert_close(got, expected, rtol=1e-5, atol=5e-7)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[:, 3:], lambda w: w[:1].expand(600, -1)])
def test_weight_too_large_to_copy(view):
    net = nn.ModuleList([nn.Linear(3, 600), nn.Linear(600, 600, bias=False)])
    with forward_only():
        check_against_float64(
            net, rows(40), lambda net: lambda x: (net[0](x).tanh() @ view(net[1].weight)).mean(1, True)
        )


@pytest.mark.parametrize(("width", "rows_last"), [(20, True), (48, False)])
def test_rows_go_last_on_narrow_layers(width, rows_last, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**20)
    with forward_only(), mock.patch.object(torch, "bmm", wraps=torch.bmm) as spy:
        check_against_float64(mlp(width=width), rows(500))
    assert spy.called == rows_last


def test_quick_tanh_is_exact_in_float32():
    sizes = torch.cat([torch.linspace(0, 12, 50_001), torch.logspace(-30, 38, 1001), torch.tensor([torch.inf])])
    v = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    assert_close(tanh.by_fraction(v).double(), v.double().tanh(), rtol=3 * torch.finfo().eps, atol=0, equal_nan=True)
    assert tanh.by_fraction(v[:-1]).abs().max() == 1
