"""The engines agree on infinities and on what surrounds a call, and say when ``fn`` breaks an assumption."""

import math
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning_fabric import Fabric
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels
from tests.ops.oracle import ROWS, fallbacks, forward_only, rows, stock_laplacian

COUNTS = pytest.mark.parametrize("count", [4, ROWS])
KEEP = torch.tensor([True, True, False])


def mlp(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def with_gradients(result, net):
    return result, torch.autograd.grad(result.square().mean(), list(net.parameters()), materialize_grads=True)


def padded_attention(h):
    tokens = torch.stack([h, h.cos()], 2)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(tokens, tokens, tokens, KEEP[:, None] & KEEP)[..., 0]


EXTREME = [
    padded_attention,
    lambda h: torch.where(h > 0, h.sqrt(), h),
    lambda h: torch.cat([h, h.log()], 1)[:, :3],
    lambda h: (h * torch.tensor([1, 1, math.nan]))[:, [0, 1, 1]],
    lambda h: torch.where(KEEP, h, (1e3 * h).exp()).clamp(-5, 5),
    lambda h: h.masked_fill(~KEEP, -math.inf).softmax(1),
    lambda h: h.masked_fill(h[:, :1] > 0, -math.inf).logsumexp(1, keepdim=True).exp() + h,
    lambda h: (300 * h).softmax(1) + h,
    lambda h: (300 * h).log_softmax(1) / 300,
    lambda h: torch.logaddexp(200 * h, -200 * h) / 200,
    lambda h: F.softplus(h, beta=100),
    lambda h: (100 * h).sigmoid() + h,
    torch.tanh,
]


@pytest.mark.parametrize("seed", range(60))
def test_random_masks_infinities_and_saturation_in_values_and_weight_gradients(seed):
    draw, net = random.Random(seed), nn.ModuleList([mlp(), mlp(1)])
    first, second, dtype = *draw.choices(EXTREME, k=2), draw.choice([torch.float32, torch.float64])

    def fn(x):
        return net[1](second(first(net[0](x))))

    x = rows(seed=seed).to(dtype)
    net.to(dtype)
    got = with_gradients(ops.laplacian(fn, x), net)
    with SafeKernels(None):  # stock torch, but for the kernels whose own tests follow
        expected = with_gradients(stock_laplacian(fn, x), net)
    for ours, stock in zip((got[0], *got[1]), (expected[0], *expected[1]), strict=True):
        scale = stock.nan_to_num(0, 0, 0).abs().max().item() + 1e-3
        assert_close(ours, stock, rtol=0, atol=scale * (2e-2 if dtype == torch.float32 else 1e-7), equal_nan=True)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="a fully masked token gives NaN in this torch")
def test_masked_attention_stays_on_the_forward_path():
    net = mlp()
    with forward_only():
        got = with_gradients(ops.laplacian(lambda x: padded_attention(net(x)), rows()), net)
    assert_close(got, with_gradients(stock_laplacian(lambda x: padded_attention(net(x)), rows()), net))


@pytest.mark.parametrize(
    "saturate",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: z.logsumexp(1, True),
        lambda z: torch.logaddexp(*z.split(1, 1)),
    ],
)
def test_nothing_must_cancel_in_a_saturated_softmax(saturate):
    def gate(x):  # a parabola at most, to within exp(-80)
        return saturate(-((x - torch.tensor([0.0, 1.0])) ** 2) / 0.005)[:, :1]

    with forward_only():
        assert ops.partials(gate, torch.linspace(0, 0.3, ROWS)[:, None], [(0, 0, 0, 0)])[0].abs().max() < 1e-3


@COUNTS
def test_kernels_whose_derivatives_torch_gets_wrong(count):
    x = 1000 * rows(count)
    assert_close(ops.laplacian(lambda x: torch.logaddexp(x, -x), x), 4 * (2 * x).sigmoid() * (-2 * x).sigmoid())
    assert_close(ops.divergence(lambda x: torch.polar(x, 0 * x).real, x), torch.full_like(x[:, 0], 3))


def test_a_steep_softplus_keeps_its_tail_where_no_sum_drowns_it():
    x = torch.linspace(-0.7, -0.4, ROWS)[:, None]
    with forward_only():
        assert_close(ops.jacobian(lambda x: F.softplus(x, beta=100).log(), x), torch.full((ROWS, 1, 1), 100.0))


@COUNTS
def test_hooks_run_only_for_parameters_that_get_a_gradient(count):
    net, called = mlp(), []
    hooks = {
        name: lambda gradient, name=name: called.append(name) or 2 * gradient for name, _ in net.named_parameters()
    }
    for name, parameter in net.named_parameters():
        parameter.register_hook(hooks[name])
    ops.laplacian(net, rows(count)).sum().backward()
    assert sorted(called) == ["0.bias", "0.weight", "2.weight"]
    assert list(net[2].bias._backward_hooks.values()) == [hooks["2.bias"]]


def test_every_generator_is_drawn_from_once_after_a_fallback():
    generator = torch.Generator()

    def fn(x):
        noise = torch.rand(3, generator=generator) + torch.rand(3) + np.random.rand() + random.random()
        return (x + noise).sin().cummax(1).values

    values = []
    for call in (lambda: ops.derivatives(fn, rows()).value, lambda: fn(rows())):
        for seed in (generator.manual_seed, torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        values.append(call())
    assert_close(*values)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_backward_pass_uses_the_tensors_as_fn_saw_them(create_graph):
    def gradient(laplacian):
        net, x, shift = mlp(), rows(), rows(ROWS * 5000, 1).view(ROWS, -1)
        loss = laplacian(lambda x: net(x + (x[:, :1] + shift).mean(1, keepdim=True)), x).square().mean()
        with torch.no_grad():
            for tensor in (x, shift, net[0].bias, net[2].bias):
                tensor.add_(1)
        return torch.autograd.grad(loss, net[0].weight, create_graph=create_graph)

    with forward_only():
        assert_close(gradient(ops.laplacian), gradient(stock_laplacian))


@pytest.mark.parametrize("count", [4, 25, 26, ROWS])
@pytest.mark.parametrize("p", [2, 3])
def test_distances(count, p):
    centres, x = rows(4, seed=2), rows(count).requires_grad_()
    expected = stock_laplacian(lambda x: (x[:, None] - centres).norm(p, 2), x)
    assert_close(ops.laplacian(lambda x: torch.cdist(x, centres, p), x), expected)
    slope = ops.grad(torch.cdist(x, centres, p), x)
    assert_close(sum(ops.grad(slope[:, dim], x)[:, dim] for dim in range(3)), expected.sum(1))


def test_pair_distances_of_one_molecule():
    atoms, (first, second) = rows(4).requires_grad_(), torch.triu_indices(4, 4, 1)
    expected = torch.autograd.functional.hessian(lambda atoms: (atoms[first] - atoms[second]).norm(dim=1).sum(), atoms)
    assert_close(ops.hessian(lambda atoms: F.pdist(atoms).sum(), atoms, point_dims=2), expected)
    assert_close(ops.hessian(lambda atoms: torch.cdist(atoms, atoms).sum() / 2, atoms, point_dims=2), expected)
    assert_close(ops.grad(ops.grad(F.pdist(atoms), atoms)[0, 0], atoms), expected[0, 0])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_under_fabric(precision):
    fabric, net, reference, x = (
        Fabric(accelerator="cpu", devices=1, precision=precision),
        mlp().float(),
        mlp().float(),
        rows().float(),
    )
    wrapped = fabric.setup(net)
    with fallbacks() as reasons:
        fabric.backward(ops.laplacian(wrapped, x).square().mean() + 0 * ops.grad(wrapped(x.requires_grad_()), x).sum())
    stock_laplacian(reference, x).square().mean().backward()
    assert_close(net[0].weight.grad, reference[0].weight.grad, rtol=0.1, atol=1e-3)
    assert precision != "32-true" or not reasons
    if precision != "32-true" and hasattr(type(wrapped), torch_private.FABRIC_BACKWARD_GUARD):
        ops.laplacian(wrapped, x)
        with pytest.raises(RuntimeError, match=r"fabric\.backward"):  # its guard is back
            wrapped(x).sum().backward()


def said_by(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught]


@COUNTS
@pytest.mark.parametrize(
    ("fn", "word"),
    [
        (lambda x: x - x.mean(0), "depend on each other"),
        (lambda x: x.softmax(0), "depend on each other"),
        (lambda x: torch.fft.ifft(torch.fft.fft(x, dim=0) ** 2, dim=0).real, "depend on each other"),
        (lambda x: (x * x.roll(2, 0)).softmax(1), "depend on each other"),
        (lambda x: x.detach().sin(), "detach"),
        (lambda x: x.data.sin(), "detach"),
        (lambda x: x * x.clone().detach().requires_grad_().sin(), "detach"),
        (torch.no_grad()(torch.sin), "no_grad"),
        (lambda x: torch.from_numpy(np.sin(x.detach().numpy())), "NumPy"),
        (lambda x: torch.special.bessel_j0(x) + x, "bessel_j0"),
        (lambda x: torch.special.chebyshev_polynomial_t(x, 3) * x, "chebyshev_polynomial_t"),
    ],
)
def test_a_broken_assumption_warns_once(fn, word, count):
    said = said_by(lambda: [ops.laplacian(fn, rows(count)) for _ in range(3)])
    assert [word in message for message in said] == [True]


class Ramp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rounds):
        ctx.slope = torch.ones_like(x) if rounds else (x > 0).to(x)
        return x.round() if rounds else x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


@COUNTS
@pytest.mark.parametrize(
    "fn",
    [
        torch.ones_like,
        lambda x: (x > 0).double(),
        lambda x: x * x.detach(),
        lambda x: x - x.detach().mean(0),
        lambda x: x.cummax(1).values,
        lambda x: torch.special.i0(x).cummax(1).values,
        lambda x: torch.fft.fft(x).abs(),
        lambda x: Ramp.apply(x, False).sin(),
        lambda x: Ramp.apply(x, True).sin(),
        lambda x: ops.laplacian(torch.sin, x),
    ],
)
def test_an_ordinary_function_gets_no_warning_and_draws_nothing(fn, count):
    state = torch.get_rng_state()
    assert said_by(lambda: ops.laplacian(fn, rows(count))) == []
    assert torch.equal(state, torch.get_rng_state())


def test_a_loop_is_checked_in_its_first_call_only():
    net, passes = mlp(1), []

    def fn(x):
        x.register_hook(passes.append)
        return net(x)

    for _ in range(3):
        ops.jacobian(lambda x: fn(x), rows(4))
    assert len(passes) == 3 + 2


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


def test_the_choice_counts_the_outputs_and_forgets_small_calls(monkeypatch):
    monkeypatch.undo()
    wide, narrow = mlp(40), mlp(1).requires_grad_(False)
    ops.laplacian(wide, rows(100))
    for _ in range(5):
        ops.partials(narrow, rows(2000), [(0, 0), (1,)])
    with fallbacks() as reasons:
        ops.laplacian(wide, rows(100))
        ops.partials(narrow, rows(100_000), [(0, 0), (1,)])
    assert reasons == []


def test_a_weight_that_fn_gives_other_data_counts_as_it_was_used():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))

    def fn(x):
        weight.data = torch.ones_like(weight)
        result = (x + weight).sin()
        weight.data = 2 * weight.detach()
        return result

    assert_close(ops.laplacian(fn, rows()), -(rows() + 1).sin())


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    table = nn.Embedding(2, 3, padding_idx=0).double()
    ops.laplacian(lambda x: (x * (1 + table((x[:, 0] > 0).long()))).sin(), rows()).sum().backward()
    assert table.weight.grad.any(1).tolist() == [False, True]


def test_left_over_memory_is_no_reason_to_fall_back():
    def fn(x):
        out = torch.empty(len(x), 3, dtype=x.dtype)
        out[:, :1], out[:, 1:] = x[:, :1].sin(), x[:, 1:].sin()
        return out

    torch.use_deterministic_algorithms(True)  # which fills empty tensors with NaN
    try:
        with forward_only():
            assert_close(ops.laplacian(fn, rows()), -rows().sin())
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_write_to_a_complex_tensor_shows_in_its_conjugate():
    def fn(x):
        wave = torch.exp(1j * x) + 0
        conjugate = wave.conj()
        wave.mul_(2)
        return conjugate.imag

    assert_close(ops.laplacian(fn, rows()), 2 * rows().sin())


def test_a_script_that_replaces_its_global_model_is_checked_anew(monkeypatch):
    said = []
    for model in (nn.Softmax(1), nn.Softmax(0)):
        monkeypatch.setitem(globals(), "MODEL", model)
        said.append(len(said_by(lambda: ops.jacobian(lambda x: MODEL(x), rows(4)))))  # noqa: F821
    assert said == [0, 1]
