"""The answer does not depend on the engine, and so not on the number of rows."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_inputgrad import ops
from tests.ops.oracle import ROWS, fallbacks, forward_only, on_engines, rows, stock_laplacian

FEW = 4
pytestmark = on_engines("tape", "kernel")


def on_both_sides(fn, x, operator=ops.derivatives, **tolerances):
    few, many = operator(fn, x[:FEW]), operator(fn, x)
    assert_close([part[:FEW] for part in many], list(few), equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("fn", "row"),
    [
        (lambda x: x.exp() / x.exp().sum(1, keepdim=True), [36.0, 37.0]),
        (lambda x: x.exp() * (1 + x.exp()).reciprocal(), [36.0]),
        (lambda x: (1 + x.exp()).log(), [40.0]),
        (lambda x: x.exp() * (x.exp() ** 2 + 1).rsqrt(), [20.0]),
        (lambda x: (1e-15 * x.sin()) / (1e-15 * x), [0.7]),
        (lambda x: F.layer_norm(1e9 * x, [3]), [1.0, 2.0, 4.0]),
    ],
)
def test_float32_keeps_its_range(fn, row):
    x = torch.tensor([row] * ROWS)
    x[0] /= 10  # if all points were so extreme, the call would be left to autograd
    with forward_only():
        got = ops.laplacian(fn, x)
    assert_close(got[-1:].double(), ops.laplacian(fn, x[-1:].double()), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, :1].sqrt() + x[:, 1:2],
        lambda x: x.norm(dim=1, keepdim=True),
        lambda x: x.std(1, keepdim=True),
        lambda x: x.relu() ** 2.5,
        lambda x: x.log(),
        lambda x: (x + 1).asin(),
    ],
)
def test_singular_points_are_as_in_autograd(fn):
    on_both_sides(fn, torch.zeros_like(rows()))


def detached_in_place(x):
    h = x * x
    h.detach_()
    return h * x


def written_behind_autograd(x):
    h = x * x
    h.data.mul_(2)
    return h + 1


def rewritten_constant(write):
    def fn(x):
        shift, total = torch.zeros(1, dtype=x.dtype), 0
        for k in (1.0, 2.0):
            write(shift, k)
            total = total + (x + shift).sin()
        return total

    return fn


def with_hook(x):
    h = x.sin()
    h.register_hook(lambda gradient: 3 * gradient)
    return h.exp()


def with_node_hook(x):
    h = x.sin()
    h.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return h.exp()


def with_module_hook(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, incoming, outgoing: (3 * incoming[0],))
    return layer(x.sin())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, hide):
        return torch.ones(x.shape, dtype=x.dtype) if hide else x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


class Recording(torch.autograd.Function):
    forward = staticmethod(torch.enable_grad()(lambda ctx, x: x.sin()))
    backward = staticmethod(lambda ctx, gradient: 5 * gradient)


def aliased(x):
    h = x * 1.5
    return h + h.contiguous().mul_(2)


def reshaped(x):
    h = x * 1.5
    h.reshape(-1).mul_(2)
    return h.sin()


def catching(x):
    try:
        return x.cummax(1).values.sin()
    except RuntimeError:
        return x


def stale_view(x):
    out = torch.ones(len(x), 3, dtype=x.dtype)
    earlier = out[:, :2]
    out[:, 1] = x[:, 0].sin()
    return earlier.exp()


TRAPS = {
    "branch on requires_grad": lambda x: x.sin() if (2 * x).requires_grad else x.cos(),
    "branch on strides": lambda x: x.sin() if x.is_contiguous() else x.cos(),
    "detach": lambda x: x.sin().detach() * x + (x.data * x).cos(),
    "detach_": detached_in_place,
    "written behind autograd": written_behind_autograd,
    "constant rewritten": rewritten_constant(lambda shift, k: shift.data.fill_(k)),
    "constant rewritten by NumPy": rewritten_constant(lambda shift, k: np.copyto(shift.numpy(), k)),
    "constant replaced": rewritten_constant(lambda shift, k: setattr(shift, "data", torch.full_like(shift, k))),
    "custom with grad mode on": lambda x: Recording.apply(x).exp(),
    "tensor hook": with_hook,
    "node hook": with_node_hook,
    "module hook": with_module_hook,
    "custom identity": lambda x: Reversal.apply(x.sin(), False).exp(),
    "custom constant": lambda x: Reversal.apply(x, True) * x.sin(),
    "contiguous": aliased,
    "reshape": reshaped,
    "caught exception": catching,
    "view from before an assignment": stale_view,
    "inner derivative": lambda x: ops.grad(x.sin().prod(1), x),
    "cast": lambda x: x.float().sin().to(x.dtype),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, 3:],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TRAPS)
def test_placeholder_is_like_the_input(name, layout):
    on_both_sides(TRAPS[name], LAYOUTS[layout](rows()), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_random_traps_at_any_scale(seed):
    draw = random.Random(seed)
    calm = [lambda h: h / (1 + h * h), lambda h: h.softmax(1), lambda h: (h * h + 1).log(), lambda h: h.atan()]
    layers = [draw.choice([*calm, *calm, *TRAPS.values()]) for _ in range(3)]
    scale, dtype = 10.0 ** draw.choice([-12, -4, 0, 4, 12]), draw.choice([torch.float32, torch.float64])

    def fn(x):
        h = (scale * x) / (scale * (2 + x.cos()))
        for layer in layers:
            h = layer(h).tanh()
        return h

    on_both_sides(fn, draw.choice(list(LAYOUTS.values()))(rows(seed=seed).to(dtype)), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    on_both_sides(lambda x: F.layer_norm(x, [3]), torch.tensor([[0, 0.05, 0.15]] * ROWS, dtype=dtype))


def test_side_effects_happen_once_and_dropout_draws_as_in_autograd():
    calls = torch.zeros(())

    def fn(x):
        h = F.dropout(x.sin())
        calls.add_(1)
        return h

    torch.manual_seed(0)
    got = ops.laplacian(fn, rows())
    torch.manual_seed(0)
    with forward_only():
        assert_close(ops.laplacian(lambda x: F.dropout(x.sin()), rows()), got)
    torch.manual_seed(0)
    assert_close(got, -F.dropout(rows().sin()))
    assert calls == 1


def test_result_that_fn_keeps_is_a_real_tensor():
    kept = []
    with fallbacks() as reasons:
        ops.laplacian(lambda x: kept.append(x.sin()) or kept[-1].exp(), rows())
    assert_close(kept[-1].detach(), rows().sin())
    assert "keeps an intermediate result" in reasons[-1]


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize("count", [FEW, ROWS])
def test_autocast_reaches_only_fn(count):
    net, x = mlp(), rows(count).float()
    exact = torch.autocast("cpu", enabled=False)(net.forward)
    with torch.autocast("cpu", torch.bfloat16):
        got = ops.laplacian(exact, x), ops.grad(exact(x.requires_grad_()), x)
        rounded = ops.laplacian(net, x)
    assert_close(got, (stock_laplacian(net, x), torch.autograd.grad(net(x).sum(), x)[0]))
    assert_close(rounded, got[0], rtol=0.1, atol=0.02)
    assert not torch.allclose(rounded, got[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("count", [FEW, ROWS])
@pytest.mark.parametrize("route", ["inside fn", "around the call", "grad"])
def test_layer_norm_under_activation_checkpointing(route, count):
    net, x = mlp(nn.LayerNorm(8)).double(), rows(count).requires_grad_()

    def saving(x):
        return checkpoint(net, x, use_reentrant=False)

    got = {
        "inside fn": lambda: ops.laplacian(saving, x, dims=0),
        "around the call": lambda: checkpoint(ops.laplacian, net, x, 0, use_reentrant=False),
        "grad": lambda: ops.grad(ops.grad(saving(x), x)[:, 0], x)[:, :1],
    }[route]()
    expected = ops.laplacian(net, x, dims=0)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(own.square().sum(), net[0].weight) for own in (got, expected)))


@pytest.mark.parametrize("count", [FEW, ROWS])
def test_overlapping_calls_leave_the_process_as_it_was(count):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def call(arrived, awaited):
        ops.laplacian(lambda x: (arrived.set(), awaited.wait(10), x.sin())[-1], rows(count))

    other = threading.Thread(target=lambda: (first_in.wait(10), call(second_in, first_out)))
    other.start()
    call(first_in, second_in)
    first_out.set()
    other.join()
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)(rows(2))
    assert graphs
    assert torch.backends.cuda.flash_sdp_enabled()


def test_cudnn_batch_norm_node_is_corrected():
    """CPU stand-ins for cuDNN's two kernels give torch's real node."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")

    def forward(x, weight, bias, mean, var, training, momentum, eps):
        return *aten.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps), x.new_empty(0).byte()

    def backward(x, gradient, weight, mean, var, saved_mean, saved_scale, eps, _):
        options = True, eps, [True] * 3
        return aten.native_batch_norm_backward(gradient, x, weight, mean, var, saved_mean, saved_scale, *options)

    def gradient(norm, slope):
        x, weight = rows(5).requires_grad_(), rows(1)[0].requires_grad_()
        y = norm((x * weight).sin(), weight).tanh()
        return torch.autograd.grad(slope(slope(y, x).square(), x).square().sum(), weight)

    def written_out(h, weight):
        return (h - h.mean(0)) / (h.var(0, correction=0) + 0.1).sqrt() * weight

    library.impl("cudnn_batch_norm", forward, "CPU")
    library.impl("cudnn_batch_norm_backward", backward, "CPU")
    try:
        got = gradient(lambda h, w: aten.cudnn_batch_norm(h, w, 0 * w, None, None, True, 0.1, 0.1)[0], ops.grad)
    finally:
        library._destroy()
    assert_close(got, gradient(written_out, lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0]))
