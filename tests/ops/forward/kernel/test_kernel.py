"""The compiled kernel against nested autograd."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._forward.kernel import backend
from tests.ops.oracle import fallbacks, kernel_only, on_engines, rows, stock_jacobian, stock_laplacian, stock_partial

pytestmark = on_engines("kernel")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
ACTIVATIONS = {
    **{function.__name__: function for function in (torch.tanh, torch.sigmoid, torch.sin, torch.cos, torch.exp)},
    **{"silu": F.silu, "gelu": F.gelu, "softplus": F.softplus},
    "gelu by tanh": lambda h: F.gelu(h, approximate="tanh"),
    "steep softplus": nn.Softplus(7, 3),
    "cube": lambda h: h**3,
}


def assert_near(got, expected, dtype, roundings=100, least_scale=1e-6):
    """Beside the largest entry. Autograd gives zeros to some parameters that a derivative only touches."""
    for ours, stock in zip(got, expected, strict=True):
        if ours is None:
            assert stock is None or not stock.any()
        else:
            scale = max(stock.abs().max().item(), least_scale)
            assert_close(ours.double(), stock.double(), rtol=0, atol=roundings * torch.finfo(dtype).eps * scale)


def with_gradients(results, leaves):
    loss = sum((result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum() for result in results)
    return [*results, *torch.autograd.grad(loss, leaves, allow_unused=True)]


@DTYPES
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("scale", [1e-20, 1e-3, 1, 30, 1e4])
def test_each_activation_to_the_fifth_derivative(name, scale, dtype):
    function, wanted = ACTIVATIONS[name], [(0,) * order for order in range(5)]
    scale = min(scale, {"exp": 60, "gelu by tanh": 3}.get(name, scale))  # it overflows, or cancels in autograd too
    x = (torch.linspace(-1, 1, 1000, dtype=dtype)[:, None] * scale).requires_grad_()
    exact = x.detach().double().requires_grad_()
    if "softplus" in name and scale > 30:  # torch's own higher slopes overflow
        wanted = wanted[:2]
    with kernel_only():
        got = with_gradients(ops.partials(function, x, wanted), [x])
    assert_near(
        got, with_gradients([stock_partial(function, exact, index) for index in wanted], [exact]), dtype, 1000, 1
    )


@DTYPES
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "exp", "softplus", "sin", "cos"])
def test_the_functions_are_exact_to_a_few_roundings(name, dtype):
    sizes = torch.cat([torch.linspace(0, 80, 40_001, dtype=dtype), torch.logspace(-30, 0, 301, dtype=dtype)])
    x, is_periodic = torch.cat([sizes, -sizes])[:, None], name in ("sin", "cos")
    if is_periodic:
        x = torch.cat([x, 70 * x, 1e4 * x, torch.logspace(3, 38, 1000, dtype=dtype)[:, None]])
    with kernel_only():
        got = ops.derivatives(ACTIVATIONS[name], x).value
    eps = torch.finfo(dtype).eps
    assert_close(got.double(), ACTIVATIONS[name](x.double()), rtol=4 * eps, atol=eps if is_periodic else 0)


class Parts(nn.Module):
    """Pieces of networks from six columns to six, as people write them."""

    def __init__(self, count):
        super().__init__()
        self.first, self.second, self.wide = nn.Linear(6, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 53)
        self.back, self.narrow = nn.Linear(53, 6), nn.Linear(6, 1)
        self.scale, self.gains = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.rand(6))
        self.frequencies, self.codes = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(count, 6))
        self.register_buffer("bounds", torch.rand(1, 6) + 1)

    def in_place(self, h):
        result = self.first(h)
        result += h
        result *= 0.5
        return F.silu(result, inplace=True)

    def pieces(self):
        return [
            *(lambda h, function=function: function(self.first(h).tanh()) for function in ACTIVATIONS.values()),
            lambda h: self.back(self.wide(h).sin()),
            lambda h: h + self.second(h).tanh(),
            lambda h: (1 - (gate := self.first(h).sigmoid())) * h + gate * self.second(h),
            lambda h: torch.cat([(angles := 2 * math.pi * h @ self.frequencies / 9).sin(), angles.cos()], -1),
            lambda h: h[:, :1] * (1 - h[..., 1:2]) * self.first(h) + self.narrow(h),
            lambda h: torch.tanh(self.scale * h * self.gains - self.gains),
            lambda h: 2.0 * (h - self.bounds) / (self.bounds + 1) - 1,
            lambda h: h / self.scale + self.codes * h[:, 2, None],
            lambda h: torch.stack([*h.unbind(1)[:4], h[:, -1] * h[:, 0], self.codes[:, 0]], dim=1),
            lambda h: torch.hstack([*h.chunk(4, dim=1)[::-1]]) - h.sum(1, keepdim=True) * h.mean(-1).unsqueeze(1),
            lambda h: torch.cat([h[:, [4, 0]], h.split([1, 3, 2], 1)[1].square(), torch.ones_like(h[:, 3:4])], axis=1),
            lambda h: -torch.addmm(self.gains, h.view(len(h), 2, 3).flatten(1), self.first.weight).clone(),
            lambda h: F.dropout(h.to(h.dtype).contiguous(), training=False) * self.narrow(h).squeeze(-1).view(-1, 1),
            lambda h: h * self.gains.exp() + torch.arange(6),
            self.in_place,
        ]


def random_network(seed, count, dtype):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    parts, entry = Parts(count).to(dtype), nn.Linear(3, 6).to(dtype)
    chosen = [(draw.randrange(len(parts.pieces())), draw.randint(0, step)) for step in range(4)]
    for parameter in parts.parameters():
        parameter.requires_grad_(draw.random() < 0.7)

    def fn(x):
        values, pieces = [entry(x)], parts.pieces()
        for piece, other in chosen:
            values.append(0.5 * pieces[piece](values[-1]).tanh() + 0.3 * values[other])
        return values[-1][:, :3]

    return fn, [parameter for parameter in (*entry.parameters(), *parts.parameters()) if parameter.requires_grad]


WANTED = [(), (1,), (0, 0), (0, 2), (1, 1, 1), (0, 1, 2), (0, 0, 2, 2)]


@pytest.mark.parametrize("seed", range(100))
def test_random_networks(seed, monkeypatch):
    """The seed is also the number of points, less six, so that a tile has every remainder."""
    draw, dtype = random.Random(seed), [torch.float64, torch.float32][seed % 3 == 0]
    monkeypatch.setattr(backend, "MOST_KEPT_BYTES", draw.choice([0, 2**30]))
    fn, leaves = random_network(seed, seed + 6, dtype)
    x, wanted = rows(seed + 6, seed=seed).to(dtype).requires_grad_(), draw.sample(WANTED[1:], 2) + WANTED[:1]
    ours, stock = draw.choice(
        [
            (lambda: ops.partials(fn, x, wanted), lambda: [stock_partial(fn, x, index) for index in wanted]),
            (lambda: ops.partials(fn, x, wanted)[:1], lambda: [stock_partial(fn, x, wanted[0])]),
            (lambda: [ops.laplacian(fn, x)], lambda: [stock_laplacian(fn, x)]),
            (lambda: [ops.divergence(fn, x)], lambda: [sum(stock_partial(fn, x, (i,))[:, i] for i in range(3))]),
            (
                lambda: [ops.derivatives(fn, x, [2]).jacobian],
                lambda: [torch.stack([stock_partial(fn, x, (i,)) for i in range(3)], 2)],
            ),
        ]
    )
    with kernel_only():
        got = with_gradients(ours(), [x, *leaves])
    assert_near(got, with_gradients(stock(), [x, *leaves]), dtype, roundings=1000)


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_to_a_second_backward_pass(seed):
    fn, leaves = random_network(seed, 9, torch.float64)

    def curvature(laplacian):
        (first,) = torch.autograd.grad(laplacian(fn, rows(9)).square().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaves, allow_unused=True)

    with kernel_only():
        got = [gradient for gradient in curvature(ops.laplacian) if gradient is not None and gradient.any()]
    expected = [gradient for gradient in curvature(stock_laplacian) if gradient is not None and gradient.any()]
    assert_close(got, expected)


@pytest.mark.parametrize("width", [1, 2, 5, 8, 13, 24, 25, 33, 64, 97])
def test_every_shape_of_a_block(width):
    net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width + 3), nn.Tanh(), nn.Linear(width + 3, 1))
    x, leaves = rows(30).float(), list(net.parameters())
    with kernel_only():
        got = with_gradients([ops.laplacian(net, x)], leaves)
    assert_near(got, with_gradients([stock_laplacian(net, x)], leaves), torch.float32)


@pytest.mark.parametrize("leading", [(1, 40), (3, 20), (20, 3)], ids=str)
def test_leading_axes_with_a_constant_for_each_point(leading):
    net, x = nn.Linear(3, 2).double(), rows(math.prod(leading)).view(*leading, 3)
    weights = torch.rand(*leading, 1, dtype=torch.float64, requires_grad=True)
    with kernel_only():
        got = with_gradients([ops.laplacian(lambda x: (net(x) * weights).sin(), x)], [weights])
    expected = stock_laplacian(lambda x: (net(x) * weights.view(-1, 1)).sin(), x.view(-1, 3)).view(*leading, 2)
    assert_close(got, with_gradients([expected], [weights]))


def test_nothing_is_stale_when_weights_numbers_and_sizes_change():
    net, scale = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(), 1.0
    for count in (30, 30, 7, 100):
        scale *= 1.5
        net[0].weight.data.add_(0.1)
        net[2].weight.requires_grad_(count == 30)

        def fn(x, scale=scale):
            return net(x * scale) / len(x)

        with kernel_only():
            assert_close(ops.laplacian(fn, rows(count)), stock_laplacian(fn, rows(count)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (1e3 * x).exp().tanh(),
        lambda x: torch.cat([x, (1e3 * x).exp()], 1)[:, :3] * x,
        lambda x: (x * torch.tensor([1, math.nan, 1])).sin(),
        lambda x: F.gelu(x / 0),
        lambda x: F.softplus(x + math.nan),
        lambda x: (x + math.inf).cos(),
    ],
)
def test_infinities_and_nan_are_left_to_autograd(fn):
    with fallbacks() as reasons:
        assert_close(ops.jacobian(fn, rows()), stock_jacobian(fn, rows()), equal_nan=True)
    assert "infinite or NaN" in reasons[0]


def written_through_a_view(x):
    h = x * 2
    h[:, :1].mul_(3)
    return h.sin()


def written_under_a_view(x):
    h = x * 2
    first = h[:, :1]
    h += x * x
    return first * h


@pytest.mark.parametrize(
    "fn",
    [
        *(written_through_a_view, written_under_a_view),
        lambda x: x[:, ::2].sin(),
        lambda x: x[:, True].sin()[:, 0],
        lambda x: torch.add(x, x.sin(), alpha=3),
        lambda x: torch.div(x, 0.1, rounding_mode="floor") * x,
        lambda x: x.sin() / (2 + x.cos()),
        lambda x: x.abs() ** 2.5,
        lambda x: (x.sin() * 1j).imag * x,
        lambda x: x.sum(1, dtype=torch.float32)[:, None].sin(),
        lambda x: x.sin()[:, :, None] * x[:, None],
        lambda x: x.sin() * torch.tensor(1j).conj().imag.double(),
        lambda x: x.view(-1).sin().view(-1, 3),
    ],
)
def test_other_forms_go_to_the_other_engines(fn):
    def on_matrix(x):
        return fn(x).flatten(1)

    assert_close(
        ops.laplacian(on_matrix, rows()), stock_laplacian(on_matrix, rows()), check_dtype=False, rtol=1e-5, atol=1e-5
    )


def test_threads_repeat_bit_for_bit_and_long_sums_stay_exact():
    net, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), rows(1).float().expand(300_000, 3)

    def gradients(threads, x=x):
        torch.set_num_threads(threads)
        with kernel_only():
            return torch.autograd.grad(ops.laplacian(net, x).mean(), net[0].parameters())

    assert_close([gradients(3) for _ in range(3)], [gradients(3)] * 3, rtol=0, atol=0)
    assert_close([gradients(1), gradients(3)], [gradients(1, x[:8])] * 2, rtol=1e-5, atol=0)


def test_the_floating_point_mode_is_left_as_it_was():
    with kernel_only():
        ops.laplacian(torch.tanh, rows())
    assert torch.tensor(1e-300, dtype=torch.float64) * 1e-10 > 0
