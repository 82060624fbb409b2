"""Layer norm runs on torch's fused kernels for low orders, and its higher derivatives are right all the same."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_inputgrad import ops
from lightning_inputgrad._upstream import torch_private
from tests.ops.oracle import d, derivatives_from, has_node, on_engines, rows, stock_partial

pytestmark = on_engines("shipped")
COLUMNS, EPS = 8, 0.01


def by_hand(h, shape, weight, bias, eps):
    dims = tuple(range(-len(shape), 0))
    normalized = (h - h.mean(dims, keepdim=True)) / (h.var(dims, correction=0, keepdim=True) + eps).sqrt()
    return normalized if weight is None else normalized * weight + bias


class Network:
    def __init__(self, affine="frozen", shape=(6,)):
        self.matrix, self.shape = rows(COLUMNS, 6, seed=2).requires_grad_(), shape
        self.weight, self.bias = (None, None) if affine == "none" else rows(2, 6, seed=3).view(2, *shape).unbind()
        self.leaves = [self.matrix]
        if affine == "trainable":
            self.leaves += [self.weight.requires_grad_(), self.bias.requires_grad_()]

    def __call__(self, x, norm=F.layer_norm):
        h = (x @ self.matrix).sin().view(-1, *self.shape)
        for _ in range(2):
            h = norm(h, self.shape, self.weight, self.bias, EPS).tanh()
        return h.flatten(1)[:, :2]

    def reference(self, x):
        return self(x, by_hand)


def points():
    return rows(4, COLUMNS).requires_grad_()


def is_fused(result):
    return has_node(result, torch_private.LAYER_NORM_NODE)


@pytest.mark.parametrize(
    ("affine", "wanted", "expected"),
    [("frozen", 2, True), ("frozen", 3, False), ("trainable", 1, True), ("trainable", 2, False), ("none", 1, True)],
)
def test_it_is_fused_unless_a_third_derivative_is_likely(affine, wanted, expected):
    assert is_fused(ops.taylor(Network(affine), points(), wanted)) == expected


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize("affine", ["none", "frozen", "trainable"])
def test_four_derivatives_where_one_was_announced(affine, shape):
    net, x = Network(affine, shape), points()
    got, expected = (derivatives_from(y, [x, *net.leaves], 4) for y in (ops.taylor(net, x, 1), net.reference(x)))
    assert_close(got, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("operator", ["jacobian", "hessian", "nested", "grad inside", "grad of taylor", "checkpoint"])
def test_gradients_of_the_operators(operator):
    net, x = Network(), points()
    got, index = {
        "jacobian": lambda: (ops.jacobian(net, x)[..., 1], (1,)),
        "hessian": lambda: (ops.hessian(net, x)[..., 0, 1], (0, 1)),  # whose backward passes run as one batch
        "nested": lambda: (ops.laplacian(partial(ops.laplacian, net, dims=0), x, 1), (0, 0, 1, 1)),
        "grad inside": lambda: (ops.laplacian(lambda x: stock_partial(net, x, (0,)), x, 1), (0, 1, 1)),
        "grad of taylor": lambda: (ops.grad(ops.taylor(net, x, 1)[:, 0], x)[:, :1], (0,)),
        "checkpoint": lambda: (checkpoint(ops.laplacian, net, x, 1, use_reentrant=False), (1, 1)),
    }[operator]()
    expected = stock_partial(net.reference, x, index)[:, : got.shape[1]]
    assert_close(*(derivatives_from(result, [x, net.matrix], 2) for result in (got, expected)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("batched_pass", range(3))
@pytest.mark.parametrize("by_vmap", [False, True])
def test_a_batched_backward_pass(batched_pass, by_vmap):
    def fourth(y):
        for number in range(4):
            pull = partial(torch.autograd.grad, y, x, create_graph=True)
            if number != batched_pass:
                y = d(y.sin(), x)
                continue
            seeds = rows(3, y.numel()).view(3, *y.shape)
            (batch,) = torch.vmap(pull)(seeds) if by_vmap else pull(seeds, is_grads_batched=True)
            y = batch.square().sum(0)
        return y

    net, x = Network(), points()
    assert_close(fourth(ops.taylor(net, x, 1)), fourth(net.reference(x)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("shape", [(2, 4), (2, 2, 2)])
def test_instance_norm_is_fused_as_a_layer_norm_of_each_channel(shape, has_weights):
    x, weights = points(), [part.requires_grad_() for part in rows(2, 2).unbind()] if has_weights else []
    got = ops.taylor(lambda x: F.instance_norm(x.view(-1, *shape), None, None, *weights, eps=EPS), x, 1)
    expected = by_hand(x.view(-1, 2, 4), (4,), *([part[:, None] for part in weights] or [None, None]), EPS)
    assert is_fused(got)
    assert_close(*(derivatives_from(y.flatten(1), [x, *weights], 4) for y in (got, expected)), rtol=1e-6, atol=1e-6)


def test_instance_norm_of_a_single_number_is_refused_as_in_torch():
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        ops.jacobian(lambda x: F.instance_norm(x[..., None]), points())


def test_the_graph_is_freed_without_the_garbage_collector():
    net, x = Network(), points()
    gc.disable()
    try:
        result = d(d(ops.taylor(net, x, 2), x).sin(), x)
        alive = weakref.ref(net.matrix)
        del net, result
        assert alive() is None
    finally:
        gc.enable()
