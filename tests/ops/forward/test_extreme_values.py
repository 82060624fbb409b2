"""The engines agree on masks, infinities and saturation."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_inputgrad import ops
from lightning_inputgrad.ops._reverse.safe_kernels import SafeKernels
from tests.ops.oracle import (
    ROWS,
    forward_only,
    mlp,
    rows,
    stock_laplacian,
    with_gradients,
)

KEEP = torch.tensor([True, True, False])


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
    with SafeKernels():  # stock torch, but for the kernels whose own tests follow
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

    x = torch.linspace(0, 0.3, ROWS)[:, None]
    x[0] = 0.501  # if all points were saturated, the call would be left to autograd
    with forward_only():
        assert ops.partials(gate, x, [(0, 0, 0, 0)])[0][1:].abs().max() < 1e-3


def test_a_steep_softplus_keeps_its_tail_where_no_sum_drowns_it():
    x = torch.linspace(-0.7, -0.4, ROWS)[:, None]
    with forward_only():
        assert_close(ops.jacobian(lambda x: F.softplus(x, beta=100).log(), x), torch.full((ROWS, 1, 1), 100.0))
