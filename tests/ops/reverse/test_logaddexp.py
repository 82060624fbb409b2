"""`logaddexp` has right derivatives of any order, whether torch's kernel computes it or it is written out."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from tests.ops.oracle import COUNTS, d, derivatives_from, has_node, rows, stock_partial


def by_hand(first, second):
    return (first.exp() + second.exp()).log()


ROUTES = {
    "fused": torch.logaddexp,
    "written out": partial(checkpoint, torch.logaddexp, use_reentrant=False),
}
ON_BOTH_ROUTES = pytest.mark.parametrize("route", ROUTES)


@ON_BOTH_ROUTES
def test_torchs_kernel_serves_where_a_hook_can_correct_it(route):
    bound = nn.Parameter(rows(1))
    result = ops.taylor(lambda x: ROUTES[route](x, bound), rows(4).requires_grad_(), 2)
    assert has_node(result, torch_private.LOGADDEXP_NODE) == (route == "fused")


@ON_BOTH_ROUTES
@COUNTS
@pytest.mark.parametrize(
    "operands",
    [
        lambda x, weight: (x, weight * x.sin()),
        lambda x, weight: (x[:, :1], weight),
        lambda x, weight: (weight[0, 0], x),
        lambda x, weight: (x * weight, torch.zeros((), dtype=x.dtype)),
        lambda x, weight: (x, x),
        lambda x, weight: (x * weight, (x * weight).detach() + 0 * x),
    ],
    ids=["alike", "both broadcast", "a number", "a constant", "one tensor", "a tie"],
)
def test_four_derivatives_where_one_was_announced(operands, count, route):
    x, weight = rows(count).requires_grad_(), nn.Parameter(rows(1, seed=2))
    got, expected = ops.taylor(lambda x: ROUTES[route](*operands(x, weight)), x, 1), by_hand(*operands(x, weight))
    leaves = [x, weight]
    assert_close(*(derivatives_from(y + weight * x, leaves, 4) for y in (got, expected)), rtol=1e-6, atol=1e-6)


def test_batched_backward_passes():
    x, bound = 1000 * rows(4, 8), rows(1, 8, seed=2)
    got = ops.hessian(lambda x: torch.logaddexp(x, bound).sum(1), x)
    assert_close(got, torch.diag_embed((x - bound).sigmoid() * (bound - x).sigmoid()))


def test_a_derivative_inside_fn():
    def slope(x):
        return d(torch.logaddexp(x, -x), x)

    x = torch.tensor([[-1000], [0], [0.5], [1000]], dtype=torch.float64)
    assert_close(ops.jacobian(slope, x)[..., 0], stock_partial(torch.tanh, x, (0,)))


@ON_BOTH_ROUTES
@COUNTS
def test_a_far_tail_keeps_its_digits(count, route):
    x = rows(count, 1) - 100
    value, slope = ops.partials(lambda x: ROUTES[route](x, 0 * x).log(), x, [(), (0,)])
    assert_close((value, slope), (x, torch.ones_like(x)))


@ON_BOTH_ROUTES
@COUNTS
@pytest.mark.parametrize("infinity", [-math.inf, math.inf])
def test_equal_infinities_that_a_mask_hides_spoil_nothing(infinity, count, route):
    x, shift = rows(count, 2), torch.tensor([0, infinity], dtype=torch.float64)
    value, _, laplacian = ops.derivatives(lambda x: ROUTES[route](x + shift, shift - x)[:, 0], x)
    assert_close((value, laplacian), (by_hand(x, -x)[:, 0], 1 - x[:, 0].tanh() ** 2))


@ON_BOTH_ROUTES
def test_values_that_are_not_finite(route):
    pairs = torch.cartesian_prod(*[torch.tensor([-math.inf, -3e38, 0, 3e38, math.inf, math.nan])] * 2)
    got = ops.taylor(lambda x: ROUTES[route](*x.unbind(1)), pairs.requires_grad_(), 1)
    assert_close(got, torch.logaddexp(*pairs.unbind(1)), equal_nan=True)


@ON_BOTH_ROUTES
def test_grad_corrects_a_finished_graph(route):
    x = torch.tensor([-1000, -0.5, 0, 1000], dtype=torch.float64, requires_grad=True)
    slope = ops.grad(ROUTES[route](x, -x), x)
    second = ops.grad(slope, x)
    assert_close((slope, second, ops.grad(second, x)), (x.tanh(), d(x.tanh(), x), d(d(x.tanh(), x), x)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_grad_trains_an_operand_that_is_broadcast(dtype):
    x, bound = rows(4).requires_grad_(), nn.Parameter(rows(1, seed=2).to(dtype))
    got, expected = ops.grad(torch.logaddexp(x, bound), x), (x - bound).sigmoid()
    assert_close(*(derivatives_from(y, [x, bound], 2) for y in (got, expected)), rtol=1e-5, atol=1e-5)
