"""Where an assumption about ``fn`` fails, an operator raises. Where it holds, nothing is said."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from tests.ops.oracle import (
    COUNTS,
    ROWS,
    d,
    fallbacks,
    mlp,
    on_engines,
    rows,
    stock_laplacian,
)


class Ramp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rounds):
        ctx.slope = torch.ones_like(x) if rounds else (x > 0).to(x)
        return x.round() if rounds else x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


class StoredSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


@COUNTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stored_slope_gives_the_first_derivative_and_refuses_the_second(count, dtype):
    net, x = mlp().to(dtype), rows(count).to(dtype)

    def fn(x):
        return StoredSlope.apply(net(x))

    for _ in range(2):
        with pytest.raises(RuntimeError, match="StoredSlopeBackward, which multiplies by a slope"):
            ops.hessian(fn, x)
    slope = ops.jacobian(fn, x)
    assert_close(slope, ops.jacobian(lambda x: net(x).sin(), x))
    with pytest.raises(RuntimeError, match="StoredSlopeBackward"):
        slope.sum().backward()


def test_a_transform_is_explained():
    with pytest.raises(RuntimeError, match=r"inside a `torch\.func` transform"):
        torch.func.vmap(lambda x: ops.laplacian(torch.sin, x))(rows(4)[None])


BROKEN = [
    (lambda x: x - x.mean(0), "depend on each other.*`point_dims`.*`ops.grad"),
    (lambda x: x.softmax(0), "depend on each other"),
    (lambda x: torch.fft.ifft(torch.fft.fft(x, dim=0) ** 2, dim=0).real, "depend on each other"),
    (lambda x: (x * x.roll(2, 0)).softmax(1), "depend on each other"),
    (lambda x: (x - x.amin(0)) / (x.amax(0) - x.amin(0)), "depend on each other"),
    (lambda x: x.detach().sin(), "detach"),
    (lambda x: x.data.sin(), "detach"),
    (lambda x: x * x.clone().detach().requires_grad_().sin(), "detach"),
    (lambda x: x * torch.cat([x.detach()[:, :1], x.detach()[:, 1:]], 1).requires_grad_(), "detach"),
    (lambda x: x * torch.tensor(x, requires_grad=True), "detach"),
    (torch.no_grad()(torch.sin), "no_grad"),
    (lambda x: torch.from_numpy(np.sin(x.detach().numpy())), "NumPy"),
    (lambda x: torch.special.airy_ai(x) + x, "airy_ai"),
    (lambda x: torch.special.chebyshev_polynomial_t(x, 3) * x, "chebyshev_polynomial_t"),
    (lambda x: torch.autograd.grad(x.sin().sum(), x)[0], "create_graph=True"),
    (lambda x: x.sin().sum().backward() or x * x.grad, "create_graph=True"),
]


@on_engines()
@COUNTS
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(("fn", "message"), BROKEN)
def test_a_broken_assumption_raises_in_every_call(fn, message, count):
    for _ in range(5):
        with pytest.raises((RuntimeError, ValueError), match=message):
            ops.laplacian(fn, rows(count))


def with_a_logged_number_and_an_inner_derivative(x):
    x.sum().item()
    t = torch.ones_like(x).requires_grad_()
    return d((x * t).sin(), t)


@COUNTS
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fn",
    [
        torch.ones_like,
        lambda x: (x > 0).double(),
        lambda x: x * x.detach(),
        lambda x: x - x.detach().mean(0),
        lambda x: x.cummax(1).values,
        lambda x: torch.special.i0(x).cummax(1).values,
        lambda x: x.sin() * (torch.special.airy_ai(x) > 0.3),
        lambda x: x.sin() * torch.special.airy_ai(x).detach(),
        lambda x: x.sin() * torch.autograd.grad(x.cos().sum(), x)[0].detach(),
        lambda x: (shifted := (x - x.max()).exp()) / shifted.sum(1, keepdim=True),
        lambda x: torch.fft.fft(x).abs(),
        lambda x: Ramp.apply(x, False).sin(),
        lambda x: Ramp.apply(x, True).sin(),
        lambda x: ops.laplacian(torch.sin, x),
        with_a_logged_number_and_an_inner_derivative,
    ],
)
def test_a_sound_function_passes_and_nothing_is_drawn(fn, count):
    state = torch.get_rng_state()
    assert_close(ops.laplacian(fn, rows(count)), stock_laplacian(fn, rows(count)), check_dtype=False)
    assert torch.equal(state, torch.get_rng_state())


@on_engines()
@pytest.mark.parametrize("shape", [(4, 3), (ROWS, 3), (20, 6, 3)], ids=str)
def test_points_that_become_coupled_are_noticed_by_the_next_power_of_two(shape):
    net, gate, x = mlp(), torch.zeros(()), rows(math.prod(shape[:-1])).view(shape)

    def fn(x):
        return net(x + gate * x.mean(-2, keepdim=True))

    for _ in range(3):
        assert_close(ops.jacobian(fn, x), ops.jacobian(net, x))
    gate += 1
    for _ in range(3):
        with pytest.raises(ValueError, match="depend on each other"):
            ops.jacobian(fn, x)


MIXERS = [
    lambda h: h + 0 * h.sum(1, keepdim=True),
    lambda h: torch.where(h > 100, h.flip(1), h),
    lambda h: h + (h @ h.mT * 0) @ h,
    lambda h: h + 0 * F.conv1d(h.mT, torch.ones(3, 3, 3, dtype=h.dtype), padding=1).mT,
    lambda h: h + 0 * h.gather(1, h.argmax(1, keepdim=True)),
    lambda h: h + 0 * torch.linalg.inv(h[:, :3] + 9 * torch.eye(3)).sum(1, keepdim=True),
    lambda h: torch.cat([h[:, :-1], h[:, -1:] + 0 * h[:, 1:2]], 1),
]


@pytest.mark.parametrize("mix", MIXERS)
def test_coupling_that_the_values_hide_is_read_from_the_steps(mix):
    with fallbacks() as reasons:
        ops.taylor(lambda x: mix(x.sin()), rows(100).view(20, 5, 3).requires_grad_(), 1)
    assert reasons == ["Using autograd. The points may depend on each other."]


def test_a_script_that_replaces_its_global_model_is_checked_anew(monkeypatch):
    def slopes():
        return ops.jacobian(lambda x: MODEL(x), rows(4))  # noqa: F821

    monkeypatch.setitem(globals(), "MODEL", nn.Softmax(1))
    slopes(), slopes()
    monkeypatch.setitem(globals(), "MODEL", nn.Softmax(0))
    with pytest.raises(ValueError, match="depend on each other"):
        slopes()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.partials(torch.sin, rows(), [(0,) * 13]),
        lambda: ops.taylor(torch.sin, rows(), 13),
        lambda: ops.divergence(torch.sin, rows(), probes=10**9),
    ],
)
def test_an_absurd_request_is_refused(call):
    with pytest.raises(ValueError, match="at most"):
        call()
