"""The operators on whole functions: values, graphs, fallbacks and errors."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import ROWS, check_derivatives, fallbacks, finite_differences, rows, stock_hessian, stock_jacobian
from tests.support.ranks import on_ranks

OPERATORS = [ops.jacobian, ops.hessian, ops.divergence, ops.laplacian, lambda fn, x: ops.derivatives(fn, x).laplacian]


class Attention(nn.Module):
    def forward(self, h):
        tokens = h.view(-1, 1, 3, 2)
        return F.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


MIDDLES = {
    "plain": nn.Identity,
    "layer norm": lambda: nn.LayerNorm(6),
    "group norm": lambda: nn.GroupNorm(2, 6, eps=0.1),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, 0.1, affine=True), nn.Flatten()
    ),
    "batch norm": lambda: nn.BatchNorm1d(6).eval(),
    "attention": Attention,
}


def mlp(middle="plain"):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 6), MIDDLES[middle](), nn.Tanh(), nn.Linear(6, 3)).double()
    for parameter in net[1].parameters():
        nn.init.normal_(parameter)
    return net


@pytest.mark.parametrize("count", [5, ROWS])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("middle", MIDDLES)
def test_values(middle, trainable, count):
    net, x = mlp(middle).requires_grad_(trainable), rows(count)
    check_derivatives(net, x, [2, 0])
    assert_close(ops.jacobian(net, x), stock_jacobian(net, x))
    assert_close(ops.divergence(net, x), stock_jacobian(net, x).diagonal(dim1=1, dim2=2).sum(1))
    assert_close(ops.hessian(net, x), stock_hessian(net, x), rtol=1e-5, atol=1e-6)
    assert [operator(net, x).requires_grad for operator in OPERATORS] == [trainable] * len(OPERATORS)
    assert not x.requires_grad


def laplacian_by_grad(net, x):
    x = x.detach().requires_grad_(True)
    slope = ops.grad(net(x), x)
    return sum(ops.grad(slope[:, dim], x)[:, dim] for dim in range(3))


@pytest.mark.parametrize("laplacian", [ops.laplacian, laplacian_by_grad])
@pytest.mark.parametrize("middle", MIDDLES)
def test_parameter_gradient_of_a_laplacian(middle, laplacian):
    net, x = mlp(middle), rows(4)

    def loss(weight):
        with torch.no_grad():
            net[0].weight.copy_(weight.view(6, 3))
        return laplacian(net, x).square().sum()

    weight = net[0].weight.detach().clone().view(1, -1)
    expected = finite_differences(loss, weight)
    loss(weight).backward()
    assert_close(net[0].weight.grad.flatten(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("count", [5, ROWS])
def test_calls_compose(count):
    def wave(x):
        return math.prod((2 * x).sin().split(1, dim=1))

    x = rows(count)
    assert_close(ops.laplacian(lambda x: ops.laplacian(wave, x), x), 12**2 * wave(x))
    assert_close(ops.divergence(lambda x: ops.jacobian(wave, x)[:, 0], x), -12 * wave(x)[:, 0])
    assert_close(ops.laplacian(wave, x, dims=-1), -4 * wave(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("count", [5, ROWS])
def test_without_grad_mode_there_is_no_graph(mode, count):
    net = mlp()
    with mode():
        results = [operator(net, rows(count)) for operator in OPERATORS]
    assert not any(result.requires_grad for result in results)
    assert_close(results, [operator(net, rows(count)) for operator in OPERATORS])


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("count", [0, 5, ROWS])
def test_constant_slope_has_derivative_zero(trainable, count):
    line, x = nn.Linear(3, 2).double().requires_grad_(trainable), rows(count)
    assert_close(ops.laplacian(line, x), x.new_zeros(count, 2))
    assert_close(ops.hessian(line, x), x.new_zeros(count, 2, 3, 3))
    x.requires_grad_()
    assert_close(ops.grad(ops.grad(ops.grad(line(x), x), x), x), torch.zeros_like(x))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_slope_of_a_custom_function_outlives_its_value():
    x, unrelated = rows(5).requires_grad_(), rows(5).requires_grad_()
    slope = ops.grad(Double.apply(x), x)
    assert_close(slope, torch.full_like(x, 2))
    assert_close(ops.grad(slope, x), torch.zeros_like(x))
    with pytest.raises(RuntimeError, match="`y` was not computed from this `x`"):
        ops.grad(slope, unrelated)


def test_grad_takes_any_shapes():
    x = rows(4, 6).view(2, 2, 6).requires_grad_()
    assert_close(ops.grad(x.sin().sum((1, 2)), x), x.cos())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.sin().cummax(1).values, "aten.cummax.default: it has no forward rule"),
        (lambda x: x.flip(0).sin().flip(0), "works across rows"),
        (lambda x: x.sin() if x.abs().max() > 0 else x, "aten.max"),
        (Cube.apply, "custom autograd function"),
    ],
)
def test_fallback_is_right_and_names_its_cause(fn, reason):
    with fallbacks() as reasons:
        check_derivatives(fn, rows())
    assert reason in reasons[0]


@pytest.mark.parametrize("columns", [1, 3])
def test_function_that_closes_over_data_for_each_row(columns):
    data = rows(ROWS, columns, seed=5)
    assert_close(ops.laplacian(lambda x: (data * x).sin(), rows()), -(data**2) * (data * rows()).sin())


@pytest.mark.parametrize("count", [5, ROWS])
def test_error_in_the_function_surfaces_unchanged(count):
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied") as caught:
        ops.laplacian(nn.Linear(4, 1).double().requires_grad_(False), rows(count))
    assert type(caught.value) is RuntimeError
    assert caught.value.__context__ is None


@pytest.mark.parametrize("count", [5, ROWS])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.jacobian(torch.sin, x.long()), "floating-point tensor, but got torch.int64"),
        (lambda x: ops.laplacian(torch.sin, x[0], point_dims=2), r"at least `point_dims` = 2 axes, but got shape"),
        (lambda x: ops.laplacian(lambda x: x.sum(0), x), r"`fn\(x\)` of shape \(\d+, \.\.\.\).* got \(3,\)"),
        (lambda x: ops.laplacian(lambda x: {"u": x, "v": None}, x), "but got NoneType"),
        (lambda x: ops.laplacian(torch.mul, (x, x[:2])), r"`x` of shape \(\d+, \.\.\.\).* got \(2, 3\)"),
        (lambda x: ops.laplacian(torch.mul, (x, x.float())), "share one dtype"),
        (lambda x: ops.laplacian(torch.sin, x, point_dims=-1), "`point_dims`"),
        (lambda x: ops.laplacian(torch.sin, x, probes=x), r"`probes` of shape \(count, \d+, 3\), but got"),
        (lambda x: ops.laplacian(x.sin(), x), "ops.grad"),
        (lambda x: ops.taylor(torch.sin, x, -1), "an order from 0 on"),
        (lambda x: ops.divergence(lambda x: x[:, :2], x), "with 3 columns, one for each of `x`, but got 2"),
        (lambda x: ops.laplacian(torch.sin, x, dims=[0, 3]), "distinct columns"),
        (lambda x: ops.laplacian(torch.sin, x, dims=[0, -3]), "distinct columns"),
        (lambda x: ops.laplacian(mlp("batch norm").train().requires_grad_(False), x), "batch norm in training mode"),
    ],
)
def test_bad_input(call, message, count):
    with pytest.raises((TypeError, ValueError), match=message):
        call(rows(count))


@pytest.mark.parametrize(
    ("mode", "change", "message"),
    [
        (torch.no_grad, lambda x: x, "InputGradCallback"),
        (nullcontext, lambda x: x.detach(), "does not require grad"),
        (nullcontext, lambda x: x.float(), "cast, moved, sliced"),
        (nullcontext, lambda x: x[:, :1], "cast, moved, sliced"),
    ],
)
def test_grad_says_why_it_cannot(mode, change, message):
    x = rows(2).requires_grad_()
    y = x.sin()
    with mode(), pytest.raises(RuntimeError, match=message):
        ops.grad(y, change(x))


def _train_on_a_laplacian(rank):
    dist.init_process_group("gloo")
    wrapper = DistributedDataParallel(mlp())
    for _ in range(2):  # DDP complains of a parameter without a gradient in the second step
        wrapper.zero_grad()
        ops.laplacian(wrapper, rows(8)[rank::2]).square().mean().backward()
    return wrapper.module[0].weight.grad


def test_training_under_ddp():
    net = mlp()
    ops.laplacian(net, rows(8)).square().mean().backward()
    assert_close(on_ranks(_train_on_a_laplacian, 2), [net[0].weight.grad] * 2)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layer_runs_without_cudnn(kind):
    rnn, seen = kind(1, 4, batch_first=True).double(), set()

    def fn(x):
        with torch.autograd.graph.saved_tensors_hooks(note_switch, Tensor.detach):
            output, _ = rnn(x[..., None])
        return output[:, -1]

    def note_switch(saved):
        seen.add(torch.backends.cudnn.enabled)
        return saved.detach()

    got = ops.hessian(fn, rows(4))
    assert (seen, torch.backends.cudnn.enabled) == ({False}, True)
    assert_close(got, stock_hessian(fn, rows(4)))


@pytest.mark.gpu
def test_on_a_gpu():
    x = rows().cuda()
    assert_close(ops.laplacian(lambda x: (math.pi * x).sin(), x), -(math.pi**2) * (math.pi * x).sin())
    assert_close(ops.laplacian(mlp().cuda().requires_grad_(False), x).cpu(), ops.laplacian(mlp(), rows()).detach())


def test_tensor_subclass_is_asked_for_its_gradients():
    class Tagged(Tensor):
        pass

    x = rows(ROWS, 2).as_subclass(Tagged)
    (slope,) = ops.partials(lambda x: x[:, :1] ** 3, x, [(0,)])
    assert type(slope) is Tagged
    assert_close(slope, 3 * x[:, :1] ** 2)


def test_value_alone_needs_no_backward_pass():
    x = rows(ROWS, 2).requires_grad_()
    (value,) = ops.partials(torch.sin, x, [()])
    assert_close(torch.autograd.grad(value.sum(), x)[0], x.cos())
