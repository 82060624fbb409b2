"""``ops.check`` finds planted mistakes, and nothing in sound models."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import d

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def network(inputs=2, outputs=1, width=24, middle=torch.tanh):
    first, second, last = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)
    layers = nn.ModuleList([first, second, last])
    layers.forward = lambda x: last(second(middle(first(x))).tanh())
    return layers


def found(fn, x, wanted=("t", "xx"), names="xt", **options):
    return {(finding.kind, finding.derivative) for finding in ops.check(fn, x, wanted, names, **options)}


MIDDLES = [
    *(torch.tanh, F.silu, F.gelu, F.relu, F.elu, F.hardswish, torch.abs, nn.Softplus(100)),
    *(lambda h, frequency=frequency: (frequency * h).sin() for frequency in (30, 300, 3000, 1e5)),
    lambda h: F.layer_norm(h, h.shape[1:]),
    lambda h: (50 * h).softmax(1),
    lambda h: (h - 0.5).relu() + 1e-3 * h,
    lambda h: (100 * h).tanh(),
    lambda h: 1e-3 * h + 1,
    lambda h: h + (8 * h).floor() / 8,
]


@pytest.mark.parametrize("seed", range(54))
def test_a_sound_model_at_any_scale_has_no_finding(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype, count = draw.choice([torch.float32, torch.float32, torch.float64]), draw.choice([1, 7, 100, 1000])
    net = network(2, draw.choice([1, 3]), draw.choice([8, 64]), MIDDLES[seed % len(MIDDLES)]).to(dtype)
    scale = torch.tensor([10.0 ** draw.randint(-5, 5) for _ in range(2)], dtype=dtype)
    shift, level = draw.choice([0, 0, 100]), draw.choice([0, 0, 1000])
    x = (torch.rand(count, 2, dtype=dtype) + shift) * scale
    findings = ops.check(lambda x: net(x / scale - shift) + level, x, draw.choice([2, 2, 3]))
    assert [finding for finding in findings if finding.kind != "zero" or count > 7] == []


@DTYPES
def test_kinks_on_a_grid_and_in_a_wide_network(dtype):
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 5, dtype=dtype)] * 2)
    assert found(lambda p: (p[:, 0].relu() + p[:, 1].abs()).exp(), grid) == set()
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())]
    wide = nn.Sequential(nn.Linear(2, 256), *layers, nn.Linear(256, 1)).to(dtype)
    assert found(wide, torch.rand(200, 2, dtype=dtype)) == {("zero", "xx")}


def custom(backward, decorate=lambda function: function):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.slope = x.cos()
            return x.sin()

    Sine.backward = staticmethod(decorate(lambda ctx, gradient: gradient * backward(ctx, *ctx.saved_tensors)))
    return Sine.apply


def with_a_clipping_hook(x):
    hidden = 3 * x
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: 0.5 * gradient)
    return hidden.sin()


MISTAKES = {
    "NumPy": (lambda p: torch.cat([torch.from_numpy(np.sin(p[:, :1].detach().numpy())), p[:, 1:]], 1), "x"),
    "a new leaf": (lambda p: p.clone().detach().requires_grad_(), "t"),
    "a detached factor": (lambda p: p * (1 + p[:, :1].detach()), "x"),
    "a detached region": (lambda p: torch.where(p > 0.7, p.detach(), p), "t"),
    "a backward that is a tenth off": (custom(lambda ctx, x: 1.1 * x.cos()), "x"),
    "a stored slope": (lambda p: custom(lambda ctx, x: ctx.slope)(3 * p), "xx"),
    "once differentiable": (custom(lambda ctx, x: x.cos(), once_differentiable), "xx"),
    "a hook": (with_a_clipping_hook, "t"),
    "no derivative in torch": (lambda p: p + torch.special.airy_ai(-3 * p), "x"),
    "an inner derivative without a graph": (lambda p: p + torch.autograd.grad(p.sin().sum(), p)[0], "x"),
    "a block without grad": (lambda p: p + torch.no_grad()(torch.square)(p), "t"),
    "a straight-through step": (lambda p: p + (p.round() - p).detach(), "x"),
}


@DTYPES
@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("scale", [1, 1e4])
def test_a_mistake_shows_as_a_mismatch(name, scale, dtype):
    net, (mistake, derivative) = network().to(dtype), MISTAKES[name]
    assert ("mismatch", derivative) in found(lambda p: net(mistake(p / scale)), scale * torch.rand(300, 2, dtype=dtype))


@pytest.mark.parametrize(
    "scaled",
    [
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda x: (x - x.amin(0)) / (x.amax(0) - x.amin(0)),
        lambda x: x / x.max().item(),
        lambda x: x - x.detach().mean(0),
        nn.BatchNorm1d(2),
    ],
)
def test_statistics_of_the_batch(scaled):
    net = network()
    assert found(lambda x: net(scaled(x)), torch.rand(1000, 2)) == {("coupled", None)}


def test_an_unused_input_and_what_leads_up_to_a_derivative():
    net, x = network(1), torch.rand(50, 2)
    assert found(lambda p: net(p[:, :1]), x) == {("zero", "t")}
    assert found(lambda p: net(p[:, :1]), x, ["xx"]) == set()


@pytest.mark.parametrize(
    ("wanted", "names", "expected"),
    [
        ([(1, 0)], None, {(0,), (1, 0)}),
        ([(1, 0)], "xt", {(0,), (1, 0)}),
        (["tx"], "xt", {"x", "tx"}),
        (1, "xt", {"x"}),
        ([("vol", "spot")], ["spot", "vol"], {("spot",), ("vol", "spot")}),
    ],
)
def test_derivatives_are_spelled_as_they_were_given(wanted, names, expected):
    got = found(lambda p: p[:, 0].detach() * p[:, 1], torch.rand(50, 2), wanted, names)
    assert {derivative for _, derivative in got} == expected


@pytest.mark.parametrize(
    ("leading", "point"), [((50,), 17), ((100_000,), 77_777), ((300, 40), (251, 7)), ((3, 5000), (2, 4001))]
)
def test_a_singular_point_is_located(leading, point):
    x = torch.rand(*leading, 2) + 0.01
    x[point] = 0
    findings = ops.check(lambda p: p.square().sum(-1).sqrt(), x, 1)
    assert {(finding.kind, finding.point) for finding in findings} == {("not_finite", point)}
    assert str(point) in str(pickle.loads(pickle.dumps(findings[0])))


def test_all_the_shapes_of_the_operators():
    net, data = network(4, 9), torch.rand(1000, 1)
    assert ops.check(lambda x, t: {"u": net(torch.cat([x, t[:, None]], 1))}, (torch.rand(40, 3), torch.rand(40))) == []
    assert ops.check(lambda x: net(x.flatten(-2)), torch.rand(5, 8, 2, 2), point_dims=2) == []
    assert ops.check(torch.sin, torch.rand(30, 30), point_dims=0) == []
    assert ops.check(lambda x: torch.exp(1j * x * data), torch.rand(1000, 1), 4) == []
    assert ops.check(torch.exp, torch.tensor(0.5)) == []
    assert ops.check(network(200).forward, torch.rand(100, 200)) == []


def test_a_domain_that_the_differences_leave():
    def log_density(x):
        return torch.distributions.Beta(2.0, 3.0).log_prob(x)

    assert ops.check(log_density, torch.linspace(0.01, 0.99, 100)) == []


def test_it_leaves_no_trace():
    generator = torch.Generator().manual_seed(0)
    hidden = {"net": nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout())}
    x, pending = torch.rand(20, 2), hidden["net"](torch.rand(5, 2)).sum()

    def fn(x):
        return hidden["net"](x.mul_(2)) + torch.rand(4, generator=generator) + np.random.rand() + random.random()

    def state():
        tensors = [x, *hidden["net"].state_dict().values(), torch.get_rng_state(), generator.get_state()]
        return [tensor.clone() for tensor in tensors], np.random.get_state()[2], random.getstate()[1]

    before = state()
    with torch.inference_mode():
        assert found(fn, x) == {("random", None)}
    assert_close(state(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in hidden["net"].parameters())
    pending.backward()


def test_a_model_that_takes_its_own_derivative_is_sound():
    net = network()
    assert ops.check(lambda x: d(net(x), x) * math.pi, torch.rand(100, 2), 1) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.check(torch.sin, torch.rand(0, 2)), "at least one point"),
        (lambda: ops.check(torch.sin, torch.rand(3, 2), "xx", "xt"), "to be a list"),
        (lambda: ops.check(torch.sum, torch.rand(3, 2)), r"`fn\(x\)` of shape \(3, \.\.\.\)"),
        (lambda: ops.check(torch.rand(3), torch.rand(3, 2)), "a function or a module"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("large", [1e3, 1e8])
def test_each_output_is_judged_on_its_own_scale(large):
    net = network(outputs=3)

    def fields(x):
        pressure, u, v = net(x).unbind(1)
        return torch.stack([large * pressure, (u + u.detach()) / 2, v], 1)

    assert ("mismatch", "t") in found(fields, torch.rand(300, 2))
    assert not found(lambda x: net(x) * torch.tensor([large, 1, 1]), torch.rand(300, 2))


@pytest.mark.parametrize(("width", "column"), [(30, 1), (30, 22), (200, 77)])
def test_one_detached_column_among_many_is_found(width, column):
    net = network(width)
    is_cut = torch.arange(width) == column
    findings = ops.check(lambda x: net(torch.where(is_cut, x.detach(), x)), torch.rand(200, width))
    assert ("mismatch", (column,)) in {(finding.kind, finding.derivative) for finding in findings}
    assert ops.check(net, torch.rand(200, width)) == []


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast_is_no_fault_and_hides_none(is_inside):
    net = network(width=64)
    wrap = torch.autocast("cpu") if is_inside else lambda fn: fn
    with torch.autocast("cpu", enabled=not is_inside):
        for _ in range(3):
            assert not found(wrap(lambda x: net(x).float()), torch.rand(400, 2))
        assert found(wrap(lambda x: net(x.detach() + x).float()), torch.rand(400, 2))


@pytest.mark.parametrize("flag", ["attribute", "buffer"])
def test_a_layer_that_sets_itself_up_in_its_first_call_is_not_left_half_way(flag):
    class Centring(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Parameter(torch.zeros(2))
            self.register_buffer("calls", torch.tensor(0))
            self.is_ready = False

        def forward(self, x):
            if not (self.is_ready if flag == "attribute" else self.calls):
                self.centre.data.copy_(x.mean(0))
                self.is_ready = True
                self.calls += 1
            return (x - self.centre).sin()

    layer = Centring()
    assert ops.check(layer, torch.rand(500, 2), 1) == []
    x = torch.rand(500, 2) + 5
    layer(x)
    assert_close(layer.centre.detach(), x.mean(0))


def test_a_batch_of_structures():
    net = network(3)
    x = torch.rand(9, 3)
    batch = torch.tensor([0, 0, 1, 1, 1, 1, 2, 2, 2])

    def energies(x):
        centres = x.new_zeros(3, 3).index_add(0, batch, x) / batch.bincount()[:, None]
        return x.new_zeros(3).index_add(0, batch, net(x.square() - centres[batch])[:, 0])

    def kinds(fn):
        return {finding.kind for finding in ops.check(fn, x, batch=batch)}

    assert kinds(energies) == set()
    assert kinds(lambda x: energies((x + x.detach()) / 2)) == {"mismatch"}
    assert kinds(lambda x: energies(x - x.mean(0))) == {"coupled"}
