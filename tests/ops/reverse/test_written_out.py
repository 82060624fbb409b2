"""The functions that we write out follow torch's options, dtypes and precision."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_inputgrad import ops
from lightning_inputgrad.ops import _written_out
from lightning_inputgrad.ops._forward.rules.registry import RULES
from tests.ops.oracle import (
    COUNTS,
    ROWS,
    d,
    forward_only,
    rows,
    stock_laplacian,
)


@COUNTS
def test_kernels_whose_derivatives_torch_gets_wrong(count):
    x = 1000 * rows(count)
    assert_close(ops.laplacian(lambda x: torch.logaddexp(x, -x), x), 4 * (2 * x).sigmoid() * (-2 * x).sigmoid())
    assert_close(ops.divergence(lambda x: torch.polar(x, 0 * x).real, x), torch.full_like(x[:, 0], 3))


@pytest.mark.parametrize("count", [4, 25, 26, ROWS])
@pytest.mark.parametrize("p", [2, 3])
def test_distances(count, p):
    centres, x = rows(4, seed=2), rows(count).requires_grad_()
    expected = stock_laplacian(lambda x: (x[:, None] - centres).norm(p, 2), x)
    assert_close(ops.laplacian(lambda x: torch.cdist(x, centres, p), x), expected)
    slope = ops.grad(torch.cdist(x, centres, p), x)
    assert_close(sum(ops.grad(slope[:, dim], x)[:, dim] for dim in range(3)), expected.sum(1))


@COUNTS
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_distances_within_each_point(count, p):
    x, centres = rows(count, 12).view(count, 4, 3), rows(5, seed=2)
    expected = stock_laplacian(lambda x: (x.view(-1, 4, 1, 3) - centres).norm(p, 3).sin().flatten(1), x.flatten(1))
    assert_close(ops.laplacian(lambda x: torch.cdist(x, centres, p).sin().flatten(1), x, point_dims=2), expected)


@COUNTS
def test_an_infinite_slope_at_a_distance_of_zero_does_not_spread(count):
    def by_hand(x):
        first, second = torch.triu_indices(4, 4, 1)
        atoms = x.view(-1, 4, 3)
        return 2 * (atoms[:, first] - atoms[:, second]).norm(dim=2).sqrt().sum(1, keepdim=True)

    x = rows(count, 12)
    got = ops.jacobian(lambda x: torch.cdist(x.view(-1, 4, 3), x.view(-1, 4, 3)).sqrt().sum((1, 2)), x)
    assert_close(got, d(by_hand(x.requires_grad_()), x))


def test_pair_distances_of_one_molecule():
    atoms, (first, second) = rows(4).requires_grad_(), torch.triu_indices(4, 4, 1)
    expected = torch.autograd.functional.hessian(lambda atoms: (atoms[first] - atoms[second]).norm(dim=1).sum(), atoms)
    assert_close(ops.hessian(lambda atoms: F.pdist(atoms).sum(), atoms, point_dims=2), expected)
    assert_close(ops.hessian(lambda atoms: torch.cdist(atoms, atoms).sum() / 2, atoms, point_dims=2), expected)
    assert_close(ops.grad(ops.grad(F.pdist(atoms), atoms)[0, 0], atoms), expected[0, 0])


@pytest.mark.parametrize("count", [4, ROWS])
@pytest.mark.parametrize("operator", ["taylor", "jacobian", "grad"])
def test_a_near_centre_in_many_dimensions(operator, count):
    centres = 3 + torch.rand(4, 32)
    x = (centres[:1] + 1e-3 * torch.rand(count, 32)).requires_grad_()
    mode = {"compute_mode": "donot_use_mm_for_euclid_dist"} if count > 25 else {}

    def distance(x):
        return torch.cdist(x, centres, **mode)[:, 0]

    slope = {
        "taylor": lambda: d(ops.taylor(distance, x, 1), x),
        "jacobian": lambda: ops.jacobian(distance, x),
        "grad": lambda: ops.grad(distance(x), x),
    }[operator]()
    assert_close(slope, F.normalize(x.detach() - centres[:1]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, math.inf])
def test_distances_with_ties_and_zeros(p):
    x = torch.cartesian_prod(*[torch.arange(2.0)] * 3).requires_grad_()
    assert_close(
        *(d(call(lambda x: torch.cdist(x, x.detach()[:3], p), x), x) for call in (taylor, lambda fn, x: fn(x)))
    )


def taylor(fn, x):
    return ops.taylor(fn, x, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cdist(x, x.detach()[:30] + 0.1),
        lambda x: torch.cdist(x, x.detach()[:3].float() + 0.1, 3),
        lambda x: F.layer_norm(x, [32], torch.ones(32)),
        lambda x: F.instance_norm(x.view(-1, 2, 16) - 3) + 5,
        lambda x: torch.logaddexp(x, -x),
        lambda x: torch.polar(x, x).real,
    ],
)
def test_under_autocast(fn, dtype):
    x = (3 + 0.3 * torch.randn(50, 32)).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(taylor(fn, x), fn(x), rtol=max(1e-3, torch.finfo(dtype).eps), atol=1e-3)


class RoundingProducts(TorchDispatchMode):
    """As a GPU does if TF32 is allowed."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and args[0].dtype == torch.float32:
            args = [factor.half().float() for factor in args]
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "function", [torch.linalg.inv, lambda a: torch.linalg.slogdet(a)[1], lambda a: torch.linalg.solve(a, a.cos())]
)
def test_solvers_keep_their_precision_when_products_may_round(function):
    def fn(x):
        return function((x[:, None] * x[..., None]).sin() + 4 * torch.eye(3))

    expected = stock_laplacian(lambda x: fn(x).reshape(ROWS, -1), rows())
    torch.set_float32_matmul_precision("high")
    try:
        with forward_only(), RoundingProducts():
            got = ops.laplacian(fn, rows().float())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(got.reshape(ROWS, -1).double(), expected.detach(), rtol=1e-5, atol=2e-5)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_fused_rms_norm"), reason="this torch has no fused RMS norm")
@pytest.mark.parametrize("eps", [None, 0.1])
def test_the_fused_rms_norm_of_a_gpu(eps):
    weight, x = rows(1)[0], rows()
    result, scale = RULES["_fused_rms_norm"].composite(x, [3], weight, eps)
    assert_close((result, x * scale), (F.rms_norm(x, [3], weight, eps), F.rms_norm(x, [3], None, eps)))
    assert_close(_written_out.rms_norm(x, [3], weight, eps), result)


@pytest.mark.parametrize(
    "function",
    [lambda w: F.layer_norm(w, (3,)), lambda w: torch.cdist(w, 2 * w), lambda w: torch.logaddexp(w, -w)],
    ids=["layer norm", "cdist", "logaddexp"],
)
def test_grad_leaves_alone_a_freed_part_that_it_does_not_pass(function):
    x, scale = rows(4).requires_grad_(), function(rows(3, seed=2).requires_grad_())[0]
    scale.sum().backward()
    assert_close(ops.grad(scale * x.sin(), x), scale * x.cos())
