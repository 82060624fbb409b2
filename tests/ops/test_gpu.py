"""The operators on a GPU, against the same calls on a CPU and against stock torch."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_inputgrad import ops
from tests.ops.cases import CASES, CONSTANTS, between_curves
from tests.ops.oracle import d, forward_only, on_engines, rows, stock_laplacian
from tests.ops.test_choice import network

pytestmark = pytest.mark.gpu


@contextmanager
def trainable_constants_on(device):
    for constant in CONSTANTS:
        constant.data = constant.data.to(device)
    try:
        with torch.device(device):
            # Autograd remembers the device of a leaf for as long as a graph uses it.
            yield [constant.requires_grad_() for constant in CONSTANTS]
    finally:
        for constant in CONSTANTS:
            constant.requires_grad_(False).data = constant.data.cpu()


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def mlp(*middle, activation=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), *middle, activation(), nn.Linear(7, 7), activation(), nn.Linear(7, 1)).cuda()


def with_gradients(result, *leaves):
    return result, torch.autograd.grad(result.square().mean(), leaves, materialize_grads=True)


def case(name):
    is_simulated = name not in ("grouped convolution", "transposed convolution")  # their kernels have no CPU form
    return name if is_simulated else pytest.param(name, marks=pytest.mark.gpu(only="real"))


@pytest.mark.parametrize("name", [case(name) for name in CASES if name != "recurrent cell"])  # a GPU fuses that one
def test_rule(name):
    def on(device, x):
        with trainable_constants_on(device) as constants, forward_only():
            found = with_gradients(ops.laplacian(between_curves(CASES[name]), x), x, *constants)
            return [own.detach().cpu() for own in (found[0], *found[1])]

    assert_close(on("cuda", rows().cuda().requires_grad_()), on("cpu", rows().requires_grad_()))


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.gpu(only="real"))])
def test_training_step_never_waits_for_the_device(fused):
    model, x = mlp(nn.LayerNorm(7)).double(), rows(1001).cuda()
    expected = stock_laplacian(model, x).detach()
    with forward_only():
        ops.laplacian(model, x, fused=fused).sum().backward()  # compiling may wait
        with never_waiting():
            got = ops.laplacian(model, x, fused=fused)
            got.sum().backward()
    assert_close(got, expected)


def test_logaddexp_never_waits_for_the_device():
    x = (1000 * rows(4)).cuda().requires_grad_()
    with never_waiting():
        got = d(d(ops.taylor(lambda x: torch.logaddexp(x, -x), x, 2), x), x)
    assert_close(got, 1 - x.tanh() ** 2)


@pytest.mark.gpu(only="real")
@pytest.mark.parametrize("fused", [False, True])
def test_training_step_in_a_cuda_graph(fused):
    model, x, graph = mlp(), rows(1000).float().cuda(), torch.cuda.CUDAGraph()

    def step():
        return with_gradients(ops.laplacian(model, x, fused=fused), model[0].weight)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph):
        got = step()
    x.mul_(2)
    model[2].weight.detach().mul_(3)
    graph.replay()
    assert_close(got, with_gradients(stock_laplacian(model, x), model[0].weight))


@pytest.mark.parametrize("count", [4, 1000])
def test_cudnn_batch_norm_in_eval_mode(count):
    model = mlp(nn.Unflatten(1, (7, 1, 1)), nn.BatchNorm2d(7), nn.Flatten()).double().eval()
    x, leaves = rows(count).cuda(), (model[0].weight, model[2].weight)
    assert_close(*(with_gradients(laplacian(model, x), *leaves) for laplacian in (ops.laplacian, stock_laplacian)))


@pytest.mark.parametrize("count", [4, 1000])
def test_dropout_draws_what_stock_torch_draws(count):
    model, x, results = mlp(nn.Dropout(0.3)).double(), rows(count).cuda(), []
    for laplacian in (ops.laplacian, lambda fn, x: sum(own.sum(1, keepdim=True) for own in curvatures(fn, x))):
        torch.manual_seed(1)
        results.append((laplacian(model, x), torch.rand(1, device="cuda")))
    assert_close(*results)


def curvatures(fn, x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
    return [torch.autograd.grad(first[:, dim].sum(), x, create_graph=True)[0][:, dim, None] for dim in range(3)]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("training", [False, True])
def test_recurrent_layer_has_a_second_derivative(kind, training):
    rnn = kind(1, 4, batch_first=True).double().train(training)

    def fn(x):
        return rnn(x[..., None])[0][:, -1]

    expected = stock_laplacian(fn, rows()).detach()
    rnn.cuda()
    assert_close(ops.laplacian(fn, rows().cuda()).cpu(), expected)


def test_a_grid_and_rms_norm():
    middle = [nn.RMSNorm(7)] if hasattr(nn, "RMSNorm") else []
    model, x = mlp(*middle).double(), rows().cuda()
    expected = stock_laplacian(model, x).view(20, 3, 1)
    with forward_only():
        assert_close(ops.laplacian(lambda x: model(x.flip(2).flip(2)), x.view(20, 3, 3)), expected)
    assert_close(ops.laplacian(model, x[:3]), expected[0])


def test_check_and_block_hessians():
    model, x, batch = mlp().double(), rows(10_000).cuda(), torch.tensor([0, 0, 1])
    assert ops.check(model, x) == []
    assert {finding.kind for finding in ops.check(lambda x: model(x + x.detach()), x, 1)} == {"mismatch"}
    blocks = ops.hessian(lambda x: x.new_zeros(2).index_add(0, batch.cuda(), model(x)[:, 0]), x[:3], batch=batch)
    assert_close(blocks[1][0, :, 0], ops.hessian(model, x[2:3])[0, 0])


@on_engines("shipped")
@pytest.mark.parametrize(
    ("wanted", "width", "count", "expected"),
    [
        (["", "t", "x", "xx"], 20, 1000, "autograd"),
        (["", "t", "x", "xx"], 20, 40_000, "autograd"),
        (["", "t", "x", "xx"], 128, 150_000, "replay"),
        (["xx", "yy", "tt"], 20, 1000, "replay"),
    ],
)
def test_the_engine_follows_the_launches_until_the_card_is_the_limit(wanted, width, count, expected):
    net = network(3, width).cuda()
    assert ops.explain(net, torch.rand(count, 3, device="cuda"), wanted, "xyt").engine == expected


@pytest.mark.gpu(only="simulated")
def test_nothing_waits_while_a_cuda_graph_is_captured(monkeypatch):
    model = mlp().double()
    x = rows().cuda()
    expected = stock_laplacian(lambda x: model(x).exp().sqrt(), x)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with never_waiting():
        got = ops.laplacian(lambda x: model(x).exp().sqrt(), x)
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            ops.check(model, x)
    assert_close(got, expected)


class RoundedProduct(torch.autograd.Function):
    """``a @ b`` with the ten bits that TF32 keeps of each factor."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        a, b = ((factor.contiguous().view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) for factor in (a, b))
        return a @ b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return RoundedProduct.apply(gradient, b.T), RoundedProduct.apply(a.T, gradient)


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_causes_no_finding_and_no_error(tf32):
    first, second, third = (torch.randn(shape, device="cuda") / 4 for shape in [(3, 32), (32, 32), (32, 1)])

    def fn(x):
        return RoundedProduct.apply(RoundedProduct.apply(RoundedProduct.apply(x, first).tanh(), second).tanh(), third)

    x = rows(300).float().cuda()
    assert ops.check(fn, x) == []
    assert_close(ops.laplacian(fn, x), stock_laplacian(fn, x), rtol=0, atol=1e-3)
    assert {finding.kind for finding in ops.check(lambda x: fn(x + x.detach()), x, 1)} == {"mismatch"}


class WithoutFloat64(TorchDispatchMode):
    """As on Apple's MPS."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cuda and result.dtype is torch.float64:
            raise TypeError(f"{func} needs float64")
        return result


def test_a_device_without_float64():
    model = mlp(nn.LayerNorm(7))
    x = rows(300).float().cuda()
    with WithoutFloat64():
        assert ops.check(model, x) == []
        with forward_only():
            got = ops.laplacian(model, x)
        got.sum().backward()
        assert_close(ops.laplacian(model, x[:3]), got[:3])
