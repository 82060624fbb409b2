"""The quicker routes that the forward path takes on some processors. Each is forced, so that any machine tests it."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._forward import chunks, tanh
from tests.ops.oracle import forward_only, rows, stock_laplacian


@pytest.fixture
def onednn_calls(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**16)
    monkeypatch.setattr(torch_private, "is_mkl_untuned", lambda: True)
    monkeypatch.setattr(torch_private, "onednn_outruns_mkl", lambda: True)
    with mock.patch.object(torch_private, "onednn_product", wraps=torch_private.onednn_product) as spy, forward_only():
        yield spy.call_args_list


def mlp(inputs=3, width=40):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 33), nn.Tanh(), nn.Linear(33, 2))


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


@pytest.mark.parametrize("trains", [False, True])
def test_onednn_gives_the_same_values_and_gradients(trains, onednn_calls):
    check_against_float64(mlp().requires_grad_(trains), rows(500))
    assert onednn_calls


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[:, 3:], lambda w: w[:1].expand(600, -1)])
def test_onednn_beside_a_weight_too_large_to_copy(view, onednn_calls):
    net = nn.ModuleList([nn.Linear(3, 600), nn.Linear(600, 600, bias=False)])
    check_against_float64(net, rows(40), lambda net: lambda x: (net[0](x).tanh() @ view(net[1].weight)).mean(1, True))
    assert onednn_calls


def test_onednn_sees_the_same_shapes_for_any_number_of_rows(onednn_calls):
    net, shapes = mlp(), []
    for count in (400, 555, 1001):
        onednn_calls.clear()
        ops.laplacian(net, rows(count).float()).sum().backward()
        shapes.append({call.args[0].shape for call in onednn_calls})
    assert shapes[0] == shapes[1] == shapes[2] != set()


def test_onednn_obeys_torchs_switch_and_leaves_float64_alone(onednn_calls, monkeypatch):
    ops.laplacian(mlp().double(), rows(500))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    ops.laplacian(mlp(), rows(500).float())
    assert onednn_calls == []


def test_second_backward_pass_after_onednn(onednn_calls):
    def curvature(laplacian, net, x):
        (gradient,) = torch.autograd.grad(laplacian(net, x).square().mean(), net[0].weight, create_graph=True)
        return torch.autograd.grad(gradient.sum(), net[2].weight)[0].float()

    expected = curvature(stock_laplacian, mlp().double(), rows(500))
    assert_close(curvature(ops.laplacian, mlp(), rows(500).float()), expected, rtol=1e-4, atol=1e-7)
    assert onednn_calls


def test_many_fused_streams_take_chunks_of_odd_length(onednn_calls):
    check_against_float64(mlp(inputs=7), rows(500, 7), fused=True)
    assert {call.args[0].shape[1] % 2 for call in onednn_calls} == {1}


@pytest.mark.parametrize("untuned", [False, True])
def test_tanh_avoids_mkl_only_where_that_is_untuned(untuned, monkeypatch):
    monkeypatch.setattr(torch_private, "is_mkl_untuned", lambda: untuned)
    with forward_only(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_against_float64(mlp(), rows())
    assert any(event.name == "aten::expm1_" for event in profile.events()) == untuned


@pytest.mark.parametrize(("untuned", "width", "rows_last"), [(True, 48, False), (True, 40, True), (False, 48, True)])
def test_rows_go_last_unless_generic_mkl_has_full_tiles(untuned, width, rows_last, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_BYTES", 2**20)
    monkeypatch.setattr(torch_private, "is_mkl_untuned", lambda: untuned)
    monkeypatch.setattr(torch_private, "onednn_outruns_mkl", lambda: False)
    with forward_only(), mock.patch.object(torch, "bmm", wraps=torch.bmm) as spy:
        check_against_float64(mlp(width=width), rows(500))
    assert spy.called == rows_last


@pytest.mark.parametrize("function", [tanh.by_fraction, tanh.by_expm1])
def test_quick_tanh_is_exact_in_float32(function):
    sizes = torch.cat([torch.linspace(0, 12, 50_001), torch.logspace(-30, 38, 1001), torch.tensor([torch.inf])])
    v = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    assert_close(function(v).double(), v.double().tanh(), rtol=3 * torch.finfo().eps, atol=0, equal_nan=True)
    assert function(v[:-1]).abs().max() == 1
